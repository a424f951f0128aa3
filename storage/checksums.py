"""Checksums, and JSON documents that carry one along with the format number."""

from contextlib import suppress
from typing import Any

import msgspec
import xxhash

from prefect_chunks.storage.errors import DamageError, NewerFormatError
from prefect_chunks.storage.folder import Folder

FORMAT = 2


class _Envelope(msgspec.Struct):
    format: int
    checksum: str = ""
    body: msgspec.Raw = msgspec.Raw(b"null")


def checksum(data: Any) -> str:
    """The 128-bit hash of any buffer, in hex."""
    return xxhash.xxh3_128_hexdigest(data)


def digest(*values: Any) -> str:
    """The hash of JSON-like values."""
    return checksum(msgspec.json.encode(values, order="deterministic"))


def require_known_format(number: int, place: str) -> None:
    if number > FORMAT:
        raise NewerFormatError(
            f"{place} is stored in format {number}, and this release reads up to format {FORMAT}. "
            "Nothing was changed. Upgrade prefect-chunks to use it."
        )


def to_checked_json(value: Any) -> bytes:
    body = msgspec.json.encode(value)
    return msgspec.json.encode(_Envelope(FORMAT, checksum(body), msgspec.Raw(body)))


def from_checked_json[T](data: bytes, kind: type[T], place: str) -> T:
    """Read what `to_checked_json` wrote.

    Raises:
        DamageError: The bytes are not what was written.
        NewerFormatError: A later release wrote them.
    """
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        require_known_format(envelope.format, place)
        if checksum(envelope.body) == envelope.checksum:
            return msgspec.json.decode(envelope.body, type=kind)
    except msgspec.DecodeError, UnicodeDecodeError:
        pass
    raise DamageError(f"{place} is damaged: it does not match its checksum.")


def read_cache[T](folder: Folder, name: str, kind: type[T]) -> T | None:
    """A checksummed file that only saves time, so that losing it is harmless."""
    with suppress(FileNotFoundError, DamageError):
        return from_checked_json(folder.read(name), kind, folder.place(name))
    return None
