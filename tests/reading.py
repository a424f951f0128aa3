"""Reading a source the way the planner and its workers do, for the tests of formats."""

import pickle
import tempfile

import msgspec

from prefect_chunks.sources import formats
from prefect_chunks.sources.listing import list_inputs
from prefect_chunks.sources.model import Cut, Piece
from prefect_chunks.sources.records import table_of_records
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.tables import to_python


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


def columns_of(source, size=None, **options):
    """The values of each column, once all pieces are joined into one table."""
    table = table_of_records([(records, None) for records in records_of(source, size, **options)])
    return {name: to_python(table[name]) for name in table.column_names}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
