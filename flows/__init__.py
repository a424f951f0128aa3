"""The parent flow."""
