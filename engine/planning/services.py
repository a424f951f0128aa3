"""Planning the steps that call a service: which stored results are whose, and what more would cost.

A service's fingerprint has no column names, so that renaming one costs nothing. Yet two steps of a
job must not share results, and adding one must not take another's. So each has a number, which it
keeps while its columns stay. A step with other columns takes the latest number that is free.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.engine.steps.service import Service
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.columns.exact import values_of
from prefect_chunks.storage.errors import DamageError
from prefect_chunks.storage.ledger import Results
from prefect_chunks.storage.parts import StoredChunk

_CHUNKS_SAMPLED, _CALLS_A_CHUNK = 8, 500
Numbers = dict[str, list[tuple[str, int]]]
"""By a service's fingerprint: the columns of each step that has had it, and that step's number."""


def number_services(steps: Sequence[Identity], numbers: Numbers) -> None:
    """Add its number to the fingerprint of each service's step, and bring `numbers` up to date."""
    alike: dict[str, list[Identity]] = {}
    for step in steps:
        if step.step.service:
            alike.setdefault(step.fingerprint, []).append(step)
    for fingerprint, own in alike.items():
        columns = {step: digest(step.keying.columns, step.keying.outputs) for step in own}
        free, taken = list(numbers.get(fingerprint, ())), {}
        for step in own:
            if same := next((pair for pair in free if pair[0] == columns[step]), None):
                free.remove(same)
                taken[step] = same[1]
        for step in own:
            if step not in taken:
                taken[step] = free.pop(0)[1] if free else len(taken)
            step.fingerprint = digest(fingerprint, taken[step])
        numbers[fingerprint] = [*((columns[step], taken[step]) for step in own), *free]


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
