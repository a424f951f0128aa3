"""TFRecord files of `Example` or `SequenceExample`. A feature is always a list, as it is stored.

length | checksum of the length | data | checksum of the data
"""

import dataclasses
import struct
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from msgspec.structs import replace

from prefect_chunks.sources import framing
from prefect_chunks.sources.model import LARGEST_RECORD, Cut, Input, Piece
from prefect_chunks.sources.records import Malformed, Records, Row
from prefect_chunks.sources.unpacking import plain_copy
from prefect_chunks.sources.watching import watched
from prefect_chunks.storage.folder import Folder

_HEADER = struct.Struct("<QI")
_CHECKSUM = 4
_COMPRESSIONS = {b"\x1f\x8b": "gzip"}
_COMPRESSIONS |= dict.fromkeys([b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"], "zlib")
# TensorFlow's messages as they are on the wire, where a map is a list of entries and an `Example`
# is a `SequenceExample` without feature lists. Fields are numbered in order; `*` repeats one.
_MESSAGES = {
    "BytesList": {"value": "*bytes"},
    "FloatList": {"value": "*float"},
    "Int64List": {"value": "*int64"},
    "Feature": {"bytes_list": "BytesList", "float_list": "FloatList", "int64_list": "Int64List"},
    "FeatureEntry": {"key": "string", "value": "Feature"},
    "Features": {"entries": "*FeatureEntry"},
    "FeatureList": {"features": "*Feature"},
    "FeatureListEntry": {"key": "string", "value": "FeatureList"},
    "FeatureLists": {"entries": "*FeatureListEntry"},
    "SequenceExample": {"context": "Features", "feature_lists": "FeatureLists"},
}


@cache
def example_class() -> Any:
    """Built in a pool of its own, so that importing TensorFlow as well causes no clash."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (name, declared) in enumerate(fields.items(), 1):
            field, kind = message.field.add(name=name, number=number), declared.lstrip("*")
            field.label = field.LABEL_OPTIONAL if kind == declared else field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


def masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _frame(data: bytes, final: bool) -> framing.Spans:
    bounds, at = [0], 0
    while at + _HEADER.size <= len(data):
        length, expected = _HEADER.unpack_from(data, at)
        if masked_crc(data[at : at + 8]) != expected:
            raise framing.BrokenError(
                at,
                "a record's length does not match its checksum. The file is damaged, or is no "
                "TFRecord. Copy it again, or name its real format with format=.",
            )
        if length > LARGEST_RECORD:
            raise framing.too_long(at)
        if (end := at + _HEADER.size + length + _CHECKSUM) > len(data):
            break
        bounds.append(at := end)
    if final and at < len(data):
        raise framing.BrokenError(at, "the file ends inside a record. Copy it again.")
    edges = np.array(bounds)
    return framing.Spans(edges[:-1], edges[1:], at)


def _values(feature: Any) -> list[Any] | None:
    kinds = feature.ListFields()
    return kinds[0][1].value[:] if kinds else None


def _row(record: memoryview) -> Row | Malformed:
    data = bytes(record[_HEADER.size : -_CHECKSUM])
    if masked_crc(data) != int.from_bytes(record[-_CHECKSUM:], "little"):
        return Malformed.of("the record does not match its checksum", data)
    try:
        example = example_class().FromString(data)
        if len(UnknownFieldSet(example)):
            raise DecodeError
    except DecodeError:
        return Malformed.of("the record is not an Example or a SequenceExample", data)
    row: Row = {entry.key: _values(entry.value) for entry in example.context.entries}
    for entry in example.feature_lists.entries:
        if entry.key in row:
            return Malformed.of(f"{entry.key!r} names both a feature and a feature list", data)
        row[entry.key] = list(map(_values, entry.value.features))
    return dict(sorted(row.items()))  # Writers store features in any order.


class Examples(framing.Framed):
    def rows(self) -> list[Row | Malformed]:
        return list(map(_row, self.each()))


def frame_of(source: Input, head: bytes) -> tuple[framing.Frame, int]:
    return _frame, 0


def unpack(source: Input, cut: Cut, scratch: Folder) -> Input:
    """TensorFlow compresses with GZIP or ZLIB on request, and leaves the file's name as it is."""
    head = source.read(0, _HEADER.size)
    if len(head) == _HEADER.size and masked_crc(head[:8]) == _HEADER.unpack(head)[1]:
        return source
    if not (compression := _COMPRESSIONS.get(head[:2])):
        return source
    watch = partial(watched, source, frame_of)
    return plain_copy(dataclasses.replace(source, compression=compression), scratch, watch)


def scan(source: Input, cut: Cut) -> Iterator[Piece]:
    first = 0
    for piece in framing.pieces(framing.blocks(source, _frame, unit="byte"), cut):
        yield replace(piece, first=first)
        first += piece.rows


def read(source: Input, piece: Piece) -> Records:
    data = source.read_piece(piece)
    records = Examples(data, _frame(data, True), source.place, piece.first)
    records.place = lambda index: f"{source.place}, record {piece.first + index + 1}"
    return records
