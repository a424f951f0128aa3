"""Splitting whole rows into columns, with Arrow's parser."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv

from prefect_chunks.sources.csv.dialect import Dialect

# Arrow reads long cells four times as fast once it has seen this many, and forgets with each text.
_CELLS_TO_LEARN, _FEWEST_ROWS_TO_LEARN = 32_768, 512
_FILLER = "·".encode() * 6  # Long enough to count, and no delimiter or quote.
_LONG_CELL = 64


def split(
    text: Any, rows: int, width: int, dialect: Dialect, types: Sequence[pa.DataType] = ()
) -> list[pa.Array]:
    """The columns as text, or already in their `types` where that is quicker.

    Raises `ArrowInvalid` unless the text is UTF-8, and each of its rows has `width` cells.
    """
    numbers = list(map(str, range(width)))
    if not rows:
        return [pa.array([], pa.string()) for _ in numbers]
    filler = dialect.delimiter.join([_FILLER] * width) + b"\n"
    fillers = max(_CELLS_TO_LEARN // width, _FEWEST_ROWS_TO_LEARN)
    if len(text) < max(4 * fillers * len(filler), _LONG_CELL * rows * width):
        fillers = 0
    if fillers or not types:
        types = [pa.string()] * width
    # Arrow would drop a first cell's U+FEFF, and can take a last blank cell for a quoted one.
    text = dialect.unspaced(b"".join([b"\n", filler * fillers, text, b"\n"]))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(text)),
        pyarrow.csv.ReadOptions(  # In a single block, quoted newlines need no option.
            use_threads=False, block_size=len(text) + 1, column_names=numbers
        ),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter.decode(), quote_char=dialect.quote.decode() or False
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict(zip(numbers, types, strict=True)),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return [column.chunk(0)[fillers:] for column in table.combine_chunks()]
