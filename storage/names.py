"""Names that a run needs before it loads Arrow."""

STATE = "state.json"
MARKER = "_versions/job.json"
LEASE = "_versions/lease"
LAST_RUN = "_versions/last-run.json"
SCRATCH = "scratch"
USUAL = ("train", "validation", "test")
"""The names of splits that `datasets` knows, in their order."""
