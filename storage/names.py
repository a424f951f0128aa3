"""Names that listing a source needs too. It imports nothing, so that listing does not load Arrow."""

STATE = "state.json"
MARKER = "_versions/job.json"
USUAL = ("train", "validation", "test")
"""The names of splits that `datasets` knows, in their order."""
