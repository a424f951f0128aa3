"""Values as Arrow columns and back, and the schemas that hold them all without loss."""
