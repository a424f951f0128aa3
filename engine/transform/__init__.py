"""The user's function: what it is, how it is called, and its version."""
