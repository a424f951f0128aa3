"""`chat`: a step that asks a language model, live or through a batch API."""
