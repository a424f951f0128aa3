"""Refusing a compressed file while it is unpacked, before its copy can fill the disk."""

import codecs
from collections.abc import Callable, Iterable, Iterator

from prefect_chunks.sources.framing import (
    LARGEST_HEAD,
    Frame,
    checked_spans,
    count_lines,
    next_size,
)
from prefect_chunks.sources.model import Input

FrameOf = Callable[[Input, bytes], tuple[Frame, int]]
"""From a file's first bytes, its frame and the offset from which that applies."""


def watched(source: Input, frame_of: FrameOf, content: Iterable[bytes]) -> Iterator[bytes]:
    """A file's bytes as they are unpacked, up to a record that `scan` would refuse."""
    unit = "byte" if source.format == "tfrecord" else "line"
    held, frame, wanted, offset, lines = bytearray(), None, LARGEST_HEAD, 0, 0
    for block in content:
        yield block
        held += block
        if len(held) < wanted:
            continue
        if frame is None:
            frame, offset = frame_of(source, bytes(held))
            if not offset and unit == "line" and held.startswith(codecs.BOM_UTF8):
                offset = len(codecs.BOM_UTF8)
            lines = count_lines(bytes(held[:offset]), 0, offset)
            del held[:offset]
        data = bytes(held)
        used = checked_spans(source, frame, data, False, unit, offset, lines).used
        offset, lines = offset + used, lines + count_lines(data, 0, used)
        del held[:used]
        wanted = next_size(len(held))
