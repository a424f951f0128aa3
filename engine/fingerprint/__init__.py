"""What the results of a step depend on beside their rows. docs/fingerprint.md has the rules."""
