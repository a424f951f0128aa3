"""Everything that is kept: atomic files, checkpoints, schemas, versions, the lease, exports."""
