"""The user's steps: their options, what they are given, and what they return."""
