"""A step's input in chunks: describing them, reading their rows, and matching keys with stored results."""
