"""Reading a source the way the planner and its workers do, for the tests of formats."""

import os
import pickle
import tempfile

import msgspec
import pyarrow as pa
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from prefect_chunks.sources import formats
from prefect_chunks.sources.listing import list_inputs
from prefect_chunks.sources.model import Cut, Piece
from prefect_chunks.sources.records import table_of_records
from prefect_chunks.storage.columns.tables import to_python
from prefect_chunks.storage.folder import open_folder

QUICK = settings(
    max_examples=int(os.environ.get("EXAMPLES", 60)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TEXT = st.text('a1 ,;"\\{}[]\n\r\t#é\u2028\ufeff\0😀', max_size=6)
SCALARS = [
    st.none(),
    st.booleans(),
    st.integers(-5, 5),
    st.sampled_from([2**53 + 1, -(2**53) - 1, 2**63 + 1, -(2**63) - 1, 2**64, 10**40]),
    st.floats(allow_nan=False, allow_infinity=False),
    TEXT | st.sampled_from(["2023-05-06T07:08:09-03:00", "2023-05-06", "007", "NaN"]),
]
KEYS = st.sampled_from(["a", "b", "c"])
JSON_VALUES = st.recursive(
    st.one_of(SCALARS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
# Values that share a shape, as a real column's do. Wholly random ones would all be kept as JSON.
SHAPES = st.recursive(
    st.lists(st.sampled_from(SCALARS), min_size=1, max_size=2).map(st.one_of),
    lambda inner: (
        inner.map(lambda items: st.lists(items, max_size=3))
        | inner.map(lambda values: st.none() | values)
        | st.dictionaries(KEYS, inner).map(st.fixed_dictionaries)
        | st.dictionaries(KEYS, inner).map(lambda own: st.fixed_dictionaries({}, optional=own))
    ),
    max_leaves=4,
)


def json_rows(min_size=0):
    shaped = st.dictionaries(KEYS, SHAPES, min_size=1).map(st.fixed_dictionaries)
    row = shaped | st.just(st.dictionaries(KEYS, JSON_VALUES))
    return row.flatmap(lambda rows: st.lists(rows, min_size=min_size, max_size=8))


def same(found, expected):
    """Equal, except that an absent key may have become a null, and that True is not 1."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return all(same(found.get(key), expected.get(key)) for key in {*found, *expected})
    if isinstance(found, list) and isinstance(expected, list):
        return len(found) == len(expected) and all(map(same, found, expected, strict=True))
    return found == expected and isinstance(found, bool) == isinstance(expected, bool)


def planned(source, scratch, cut=None, **options):
    """Each unpacked input with each of its pieces, after the trip that both take to a worker."""
    cut = cut or Cut()
    for listed in list_inputs(source, **options):
        unpacked = formats.unpack(listed, cut, open_folder(scratch))
        for piece in formats.scan(unpacked, cut):
            stored = msgspec.json.decode(msgspec.json.encode(piece), type=Piece)
            assert formats.content(listed, stored) == formats.content(unpacked, piece)
            yield pickle.loads(pickle.dumps(formats.narrow(unpacked, stored))), stored


def records_of(source, size=None, **options):
    with tempfile.TemporaryDirectory() as scratch:
        found = []
        for narrowed, piece in planned(source, scratch, Cut(rows=size), **options):
            found.append(formats.read(narrowed, piece))
            assert len(found[-1]) == piece.rows
        return found


def rows_of(source, size=None, **options):
    return [row for records in records_of(source, size, **options) for row in records.rows()]


def notices_of(source, **options):
    with tempfile.TemporaryDirectory() as scratch:
        pairs = planned(source, scratch, **options)
        return sorted({notice for pair in pairs for notice in formats.notices(*pair)})


def columns_of(source, size=None, **options):
    """The values of each column, once all pieces are joined into one table."""
    table = table_of_records([(records, None) for records in records_of(source, size, **options)])
    return {name: to_python(table[name]) for name in table.column_names}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_stream(table, path, rows=None, **options):
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table, rows)
