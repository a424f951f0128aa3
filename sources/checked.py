"""Ranges of a file that read only as they did when their checksums were taken."""

import io
from bisect import bisect_right, insort
from functools import lru_cache, partial

import xxhash

from prefect_chunks.sources.model import Input
from prefect_chunks.storage.checksums import checksum

_BLOCK = 1 << 20
_Blocks = dict[int, bytes | tuple[int, str]]
"""By where each starts: its bytes, or its end and checksum."""


class Checked(io.RawIOBase):
    """Remote bytes are kept. Local ones are read again and compared, so that few are held."""

    def __init__(self, source: Input) -> None:
        self._source, self._position = source, 0
        self._starts: list[int] = []
        self._blocks: _Blocks = {}
        self._block = lru_cache(4)(partial(_block, source, self._blocks))

    def admit(self, start: int, end: int) -> str:
        """Make a range readable, and return its checksum."""
        assert self._source.folder
        hasher, local = xxhash.xxh3_128(), self._source.folder.is_local
        step = _BLOCK if local else max(1, end - start)
        for at in range(start, end, step):
            hasher.update(data := self._source.read(at, stop := min(end, at + step)))
            self._blocks[at] = (stop, checksum(data)) if local else data
            insort(self._starts, at)
        return hasher.hexdigest()

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, 1 << 62)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        parts, end = [], self._position + size
        while self._position < end and (count := bisect_right(self._starts, self._position)):
            start = self._starts[count - 1]
            if not (part := memoryview(self._block(start))[self._position - start : end - start]):
                break
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)


def _block(source: Input, blocks: _Blocks, start: int) -> bytes:
    block = blocks[start]
    return block if isinstance(block, bytes) else source.read_checked(start, *block)
