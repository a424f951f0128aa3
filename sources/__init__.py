"""Listing, cutting and reading inputs, with one module a format."""
