"""What is stored, and what is left to call."""
