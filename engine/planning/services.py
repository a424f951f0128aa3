"""What more calls of a service would cost."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefect_chunks.engine.steps.service import Service
from prefect_chunks.storage.columns.exact import values_of
from prefect_chunks.storage.errors import DamageError
from prefect_chunks.storage.ledger import Results
from prefect_chunks.storage.parts import StoredChunk

_CHUNKS_SAMPLED, _CALLS_A_CHUNK = 8, 500


def cost_today(service: Service, chunks: Sequence[StoredChunk]) -> float | None:
    """Of a call, by a sample of results that may have been bought at other prices."""
    sample: list[Sequence[Any]] = []
    with_calls = [saved for saved in chunks if saved.section.calls]
    for saved in with_calls[:: -(-len(with_calls) // _CHUNKS_SAMPLED)]:
        with suppress(DamageError, FileNotFoundError):
            results = Results.read(saved)
            table = results.table.slice(0, _CALLS_A_CHUNK)
            returned = results.ledger.shapes[0].columns if results.ledger.shapes else ()
            names = [name for name in returned if name in table.column_names]
            sample += zip(*(values_of(table.field(n), table[n]) for n in names), strict=True)
    return service.cost_like(sample)
