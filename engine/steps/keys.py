"""What a call's key is made of: all that the function can tell apart, and nothing else."""

import msgspec

from prefect_chunks.engine.steps.columns import columns_read
from prefect_chunks.engine.steps.definition import Step
from prefect_chunks.storage.checksums import FORMAT


class Keying(msgspec.Struct, frozen=True):
    columns: tuple[str, ...] | None
    """None for all of them."""
    batch_size: int = 0
    """0 if results are kept by row."""
    batch_format: str = "dict"
    with_indices: bool = False
    format: int = FORMAT
    outputs: tuple[str, ...] = ()
    """The columns that a service returns. Its keys and results go by position, not by name."""

    @classmethod
    def of(cls, step: Step) -> Keying:
        options = step.options
        size = options.batch_size if options.batched and not options.independent else 0
        outputs = step.service.outputs if step.service else ()
        how = size, options.batch_format, options.with_indices
        return cls(columns_read(step), *how, outputs=outputs)
