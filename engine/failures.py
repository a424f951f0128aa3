"""What went wrong in a chunk: rows that are set aside, or the problem that ends it."""

import bisect
import json
from collections.abc import Sequence

from prefect_chunks.engine.ledger import Failure
from prefect_chunks.engine.station import Station, explain
from prefect_chunks.sources.records import Malformed, Records
from prefect_chunks.storage.redact import redact


class Failures:
    """Rows are named by their number in the chunk."""

    def __init__(self, station: Station, chunk_name: str) -> None:
        self.problem = ""
        """Why the chunk cannot finish."""
        self.count = 0
        """Failed calls and malformed records."""
        self.set_aside: dict[int, Failure] = {}
        self._station, self._name = station, chunk_name
        self._firsts: list[int] = []
        self._records: list[Records] = []

    def watch(self, first: int, records: Records) -> None:
        """Learn where the rows from number `first` on come from."""
        self._records.append(records)
        self._firsts.append(first)

    def forget_records(self) -> None:
        """Free the input, once none of the rows so far can fail any more."""
        self._records, self._firsts = [], []

    def _locate(self, row: int) -> tuple[Records, int]:
        at = bisect.bisect_right(self._firsts, row) - 1
        return self._records[at], int(row - self._firsts[at])

    def reject(self, rows: Sequence[int], error: Exception) -> None:
        """Set aside the rows of one failed call, or fail the chunk if the run has had too many."""
        setup = self._station.setup
        self.count += 1
        if self._station.board.add_errors() > setup.options.max_errors:
            return self.fail(error, rows)
        line, trace = explain(error, setup.secrets)
        for row in rows:
            records, index = self._locate(row)
            (value,) = records.slice(index, index + 1).rows()
            text = value.text if isinstance(value, Malformed) else json.dumps(value, default=str)
            self.set_aside[row] = Failure(
                records.place(index), line, redact(text, setup.secrets), trace
            )
            trace = ""  # A batch's first row has it.

    def fail(self, error: BaseException, rows: Sequence[int] = ()) -> None:
        where = ""
        if len(rows):
            records, index = self._locate(rows[0])
            batch = f"the batch of {len(rows)} rows from " if len(rows) > 1 else ""
            where = f" at {batch}{records.place(index)}"
        line, trace = explain(error, self._station.setup.secrets)
        self.problem = self.problem or f"{self._name} failed{where}: {line}\n{trace}".strip()
