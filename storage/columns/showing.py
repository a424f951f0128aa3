"""Rows for a printout or a report, which no value can fail."""

from typing import Any

import pyarrow as pa

from prefect_chunks.storage.columns.tables import to_python


def rows_to_show(table: pa.Table) -> list[dict[str, Any]]:
    """`to_rows`, with Arrow's own text for a value that Python cannot hold, such as the year 50000."""

    def shown(cell: pa.ChunkedArray) -> Any:
        try:
            return to_python(cell)[0]
        except OverflowError, ValueError:
            return " ".join(cell.combine_chunks().to_string().split())[1:-1].strip()

    names = table.column_names
    return [{name: shown(table[name].slice(at, 1)) for name in names} for at in range(len(table))]
