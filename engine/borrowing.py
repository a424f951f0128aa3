"""Reading the stored results that a chunk was lent. One that cannot be read is simply called again."""

from contextlib import suppress
from typing import Any

import numpy as np

from prefect_chunks.engine.blocks import call_keys
from prefect_chunks.engine.ledger import Ledger, Results
from prefect_chunks.engine.merging import kept_columns
from prefect_chunks.engine.planning import Chunk
from prefect_chunks.engine.reuse import Index, Loan
from prefect_chunks.engine.station import Setup
from prefect_chunks.storage.errors import DamageError
from prefect_chunks.storage.parts import inspect_part


class Borrowed:
    def __init__(self, loans: list[Loan], calls: int, setup: Setup) -> None:
        self._results = [results for loan in loans if (results := _read(loan, setup))]
        keys: Any = np.zeros((calls, 2), "<u8")
        for results in self._results:
            keys[results.positions] = results.calls["key"]
        self._keys, self._used = keys.tobytes(), np.zeros(calls, bool)

    def covers(self, position: int, key: bytes) -> bool:
        """Whether this call has a result here. The index that lent it compared only half the key."""
        self._used[position] = found = self._keys[16 * position : 16 * position + 16] == key
        return bool(found)

    def results(self) -> list[Results]:
        """Those that `covers` has vouched for."""
        chosen = ((r, np.flatnonzero(self._used[r.positions])) for r in self._results)
        return [
            Results(r.positions[i], r.calls[i], r.shapes, r.rows_of(i)) for r, i in chosen if len(i)
        ]


def _read(loan: Loan, setup: Setup) -> Results | None:
    with suppress(DamageError, FileNotFoundError):
        holder, remove = loan.holder, setup.options.remove_columns
        ledger, table = (
            Ledger.decode(holder.read(holder.section.ledger)),
            holder.mapped(setup.cache),
        )
        # A column that was handed back and then removed is gone, should it now be wanted.
        whole = [set(kept_columns(s, remove)) <= set(table.column_names) for s in ledger.shapes]
        calls = ledger.calls[loan.indices]
        usable = np.array(whole)[calls["shape"]] | (calls["rows"] == 0)
        if usable.any():
            return Results.stored(ledger, table, loan.indices[usable], loan.positions[usable])
    return None


def with_own_calls(loans: list[Loan], chunk: Chunk, setup: Setup, prefix: str) -> list[Loan]:
    """The loans, and what this run's earlier attempts at the chunk saved under `prefix`."""
    folder = setup.checkpoints
    found = [(name, inspect_part(folder, name)) for name in folder.list(prefix)]
    own = [s for name, i in found if i.intact and i.part for s in i.part.saved(folder, name)]
    if not own:
        return loans
    wanted = np.ones(chunk.calls(setup.options), bool)
    for loan in loans:
        wanted[loan.positions] = False
    index = Index(own, [loan.holder for loan in loans])
    return loans + index.lend(call_keys(chunk, setup.options), wanted)
