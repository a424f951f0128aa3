"""Resumable, sharded batches for training."""
