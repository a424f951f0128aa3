"""Reading the stored results that the plan found for a chunk. One that is unreadable is called again."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from prefect_chunks.engine.chunks.blocks import Block, call_count, keys_of_chunk
from prefect_chunks.engine.chunks.index import Hit, Index
from prefect_chunks.engine.chunks.model import Chunk
from prefect_chunks.engine.execution.context import StepConfig
from prefect_chunks.engine.steps.keys import Keying
from prefect_chunks.storage.columns.exact import values_of
from prefect_chunks.storage.errors import DamageError
from prefect_chunks.storage.ledger import CALL, Results, Shape, rows_of
from prefect_chunks.storage.parts import inspect_part

_OF_INPUT = ["key", "origin", "inputs"]


class Reused:
    """A chunk's stored results, each confirmed against its row and then given that row's key."""

    def __init__(
        self, hits: Sequence[Hit], count: int, config: StepConfig, remove: Collection[str]
    ) -> None:
        self._config = config
        self._found = [(hit, r) for hit in hits if (r := _read(hit, config.cache, remove))]
        self._stored_keys = np.zeros((count, 2), "<u8")
        self._has: dict[Keying, Any] = {}
        for hit, results in self._found:
            self._stored_keys[results.positions] = results.ledger.calls["key"]
            self._has.setdefault(hit.keying, np.zeros(count, bool))[results.positions] = True
        self._entries = np.zeros(count if self._found else 0, CALL)
        self._used = np.zeros(count, bool)
        self._rows: dict[int, Any] = {}
        """By position, the whole input of a call whose result other code made."""

    def missing(self, block: Block) -> list[int]:
        """The numbers of the block's calls that have no stored result."""
        positions = block.positions
        if not self._found or not len(positions):
            return list(range(len(positions)))
        for keying, has in self._has.items():
            if has[positions].any():  # The plan compared only half of each key.
                keys = (block if keying == block.keying else block.keyed(keying)).entries["key"]
                same = has[positions] & (keys == self._stored_keys[positions]).all(axis=1)
                self._used[positions[same]] = True
                if keying != block.keying:
                    whole = block.keyed(Keying(None, keying.batch_size)).values
                    self._rows.update(zip(positions.tolist(), whole, strict=True))
        self._entries[positions] = block.entries
        return np.flatnonzero(~self._used[positions]).tolist()

    def results(self) -> list[Results]:
        """Those that `missing` has confirmed."""
        confirmed = []
        for hit, found in self._found:
            used = self._used[found.positions]
            if not used.any():
                continue
            results = found if used.all() else found.select(np.flatnonzero(used))
            results.ledger.calls[_OF_INPUT] = self._entries[results.positions][_OF_INPUT]
            if hit.keying.outputs and self._config.keying.outputs:
                results = _renamed(results, self._config.keying.outputs)
            elif hit.keying != self._config.keying:
                results = self._for_todays_columns(results)
            confirmed.append(results)
        return confirmed

    def _for_todays_columns(self, results: Results) -> Results:
        """Accepted results without the input that they only hand on, which their new keys omit."""
        keying, ledger, table = self._config.keying, results.ledger, results.table
        inputs = [self._rows[position] for position in results.positions.tolist()]
        counts = ledger.calls["rows"]
        regrouped = (counts != ledger.calls["inputs"]) & bool(keying.batch_size)
        given = dict.fromkeys(name for one in inputs for name in one)

        def input_values(name: str) -> list[Any]:
            if keying.batch_size:
                return [value for batch in inputs for value in batch.get(name, ())]
            return [row.get(name) for row, n in zip(inputs, counts, strict=True) for _ in range(n)]

        handed_on = {
            field.name
            for field in table.schema
            if keying.columns is not None and field.name not in keying.columns
            if field.name in given and not regrouped.any()
            if _are_equal(values_of(field, table[field.name]), input_values(field.name))
        }

        def narrowed(shape: Shape, is_regrouped: bool) -> Shape:
            dropped = shape.dropped
            if dropped is None and handed_on:
                dropped = tuple(name for name in given if name not in shape.columns)
            columns = tuple(name for name in shape.columns if name not in handed_on)
            return Shape(columns, shape.echoed, dropped, shape.regrouped or is_regrouped)

        shapes = [narrowed(shape, flag) for shape in ledger.shapes for flag in (False, True)]
        shape_of_row = 2 * ledger.shape_of_row + np.repeat(regrouped, counts)
        changed = replace(results, ledger=replace(ledger, shapes=shapes, shape_of_row=shape_of_row))
        return changed.select(np.arange(len(counts)))


def _renamed(results: Results, names: tuple[str, ...]) -> Results:
    shapes = [shape._replace(columns=names) for shape in results.ledger.shapes]
    table = results.table.rename_columns(list(names))
    return replace(results, ledger=replace(results.ledger, shapes=shapes), table=table)


def _are_equal(stored: Any, given: Any) -> bool:
    """Whether a stored value is the given one, but for the widening that storing it may have done."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return all(_are_equal(stored.get(name), given.get(name)) for name in {*stored, *given})
    if isinstance(stored, list) and isinstance(given, list | tuple | np.ndarray):
        return len(stored) == len(given) and all(map(_are_equal, stored, given, strict=True))
    return (stored == given) is True or (stored != stored and given != given)


def _read(hit: Hit, cache: str | None, remove: Collection[str]) -> Results | None:
    with suppress(DamageError, FileNotFoundError):
        stored = Results.read(hit.saved, cache)
        ledger, present = stored.ledger, set(stored.table.column_names)
        # A column that was handed back and then removed is gone, should it now be wanted.
        lacking = np.array([not present.issuperset(s.kept(remove)) for s in ledger.shapes], bool)
        usable = np.ones(len(hit.indices), bool)
        if lacking.any():
            rows = lacking[ledger.shape_of_row[rows_of(ledger.calls, hit.indices)]]
            call_of_row = np.repeat(np.arange(len(usable)), ledger.calls["rows"][hit.indices])
            usable[call_of_row[rows]] = False
        order = np.flatnonzero(usable)[np.argsort(hit.positions[usable])]
        if len(order):
            return replace(stored.select(hit.indices[order]), positions=hit.positions[order])
    return None


def with_own_calls(
    hits: list[Hit], chunk: Chunk, index: int, config: StepConfig, prefix: str
) -> list[Hit]:
    """The hits, and what this run's earlier attempts at the chunk saved under `prefix`."""
    folder, keying = config.checkpoints, config.keying
    found = [(name, inspect_part(folder, name)) for name in folder.list(prefix)]
    own = [s for name, i in found if i.intact and i.part for s in i.part.saved(folder, name)]
    if not own:
        return hits
    wanted = np.ones(call_count(chunk, keying), bool)
    for hit in hits:
        wanted[hit.positions] = False
    stored = Index(own, [hit.saved for hit in hits], np.empty(0, np.uint64), lambda *_: True)
    keys = keys_of_chunk(keying, config.cache, (chunk, index))
    return hits + stored.match([(keys.keys, keys.origins, wanted)], keying)[0]
