"""S3: one request an operation, each with a deadline.

s3fs's conveniences are avoided on purpose. They expand patterns, cache listings, take a failure
for absence, swallow refused deletes, and commit a file whose writer raised.
"""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from prefect_chunks.storage.errors import StorageError
from prefect_chunks.storage.folder import Folder, Stat

_SLOWEST_BYTES_PER_SECOND = 256 << 10
_UPLOAD_PART = 64 << 20
_READ_BLOCK = 16 << 20


class S3Folder(Folder):
    def _filesystem_options(self) -> dict[str, Any]:
        config = {"max_pool_connections": 32, **self.options.get("config_kwargs", {})}
        return {**super()._filesystem_options(), "config_kwargs": config}

    def _deadline(self, size: int) -> float:
        patience = self.options.get("config_kwargs", {}).get("read_timeout", 15)
        return float(2 * patience + size / _SLOWEST_BYTES_PER_SECOND)

    def _address(self, name: str) -> dict[str, Any]:
        bucket, _, key = self.path(name).removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}

    def _call(self, method: str, size: int = 0, **arguments: Any) -> Any:
        fs, _ = self.locate("")
        return fs.call_s3(method, timeout=self._deadline(size), **arguments)

    def list(self, start: str = "") -> dict[str, Stat]:
        bucket, key = self._address("").values()
        prefix = key + "/" if key else ""
        found: dict[str, Stat] = {}
        page: dict[str, Any] = {}
        while True:
            with self.attempt("list", ""):
                reply = self._call("list_objects_v2", Bucket=bucket, Prefix=prefix + start, **page)
            for item in reply.get("Contents", []):
                if not item["Key"].endswith("/"):
                    found[item["Key"][len(prefix) :]] = Stat(item["Size"], item["ETag"])
            if not reply.get("IsTruncated"):
                return found
            page = {"ContinuationToken": reply["NextContinuationToken"]}

    def stat(self, name: str) -> Stat | None:
        with suppress(FileNotFoundError), self.attempt("read", name):
            reply = self._call("head_object", **self._address(name))
            return Stat(reply["ContentLength"], reply["ETag"])
        return None

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if end is not None and end <= start:
            return b""
        fs, path = self.locate(name)
        deadline = self._deadline(_READ_BLOCK if end is None else end - start)
        with self.attempt("read", name):
            try:
                return bytes(fs.cat_file(path, start=start, end=end, timeout=deadline))
            except OSError as error:
                if _code(error) == "InvalidRange":  # The range starts past the end.
                    return b""
                if _code(error) == "NoSuchBucket":
                    raise OSError(str(error)) from None
                raise

    def open(self, name: str) -> Any:
        found = self.stat(name)
        if found is None:
            raise FileNotFoundError(f"{self.place(name)} does not exist")
        return io.BufferedReader(_Ranges(self, name, found.size), 1 << 20)

    def write(self, name: str, data: Iterable[Any]) -> None:
        blocks = _blocks(data)
        first, second = next(blocks), next(blocks, None)
        with self.attempt("write", name):
            if second is None:
                self._call("put_object", len(first), Body=first, **self._address(name))
            else:
                self._upload(name, chain([first, second], blocks))

    def _upload(self, name: str, blocks: Iterable[bytes]) -> None:
        address = self._address(name)
        address["UploadId"] = self._call("create_multipart_upload", **address)["UploadId"]
        try:
            parts = []
            for number, block in enumerate(blocks, 1):
                sent = self._call(
                    "upload_part", len(block), Body=block, PartNumber=number, **address
                )
                parts.append({"PartNumber": number, "ETag": sent["ETag"]})
            whole = {"Parts": parts}
            self._call("complete_multipart_upload", _UPLOAD_PART, MultipartUpload=whole, **address)
        except BaseException:
            with suppress(Exception):
                self._call("abort_multipart_upload", **address)
            raise

    def swap(self, name: str, data: bytes, expected: Stat | None) -> Stat | None:
        condition: dict[str, Any] = (
            {"IfMatch": expected.stamp} if expected else {"IfNoneMatch": "*"}
        )
        failure: StorageError | None = None
        try:
            with self.attempt("write", name):
                try:
                    reply = self._call("put_object", Body=data, **self._address(name), **condition)
                    return Stat(len(data), reply["ETag"])
                except OSError as error:
                    lost = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
                    if _code(error) not in lost:
                        raise
        except StorageError as error:
            failure = error
        # A write whose reply was lost fails, or is refused on retry, although it landed.
        found = self.stat(name)
        with suppress(FileNotFoundError):
            if found and self.read(name) == data:
                return found
        if failure:
            raise failure
        return None

    def copy(self, origin: Folder, origin_name: str, name: str) -> None:
        if isinstance(origin, S3Folder) and origin.options == self.options:
            with suppress(Exception):  # Too large for one request, or refused between buckets.
                source = origin._address(origin_name)
                self._call("copy_object", _UPLOAD_PART, CopySource=source, **self._address(name))
                return
        super().copy(origin, origin_name, name)

    def delete(self, names: Sequence[str]) -> None:
        bucket = self._address("")["Bucket"]
        for start in range(0, len(names), 1000):
            keys = [{"Key": self._address(name)["Key"]} for name in names[start : start + 1000]]
            with self.attempt("delete from", ""):
                request = {"Objects": keys, "Quiet": True}
                reply = self._call("delete_objects", Bucket=bucket, Delete=request)
                if refused := [e for e in reply.get("Errors", []) if e["Code"] != "NoSuchKey"]:
                    raise PermissionError(f"{refused[0]['Code']} for {refused[0]['Key']}")


class _Ranges(io.RawIOBase):
    """An object as a seekable file, read through the folder's deadlines and errors."""

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self._folder, self._name, self._size, self._position = folder, name, size, 0
        self._start, self._held = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        at = self._position - self._start
        if not 0 <= at < len(self._held):
            # A reader that keeps going gets ever larger ranges, since each costs a round trip.
            ahead = min(2 * len(self._held), _READ_BLOCK) if at == len(self._held) else 0
            end = min(self._size, self._position + max(len(buffer), ahead))
            self._held = memoryview(self._folder.read(self._name, self._position, end))
            self._start, at = self._position, 0
        data = self._held[at : at + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        start, self._position = self._position, self._size
        return self._folder.read(self._name, start, self._size)


def _blocks(data: Iterable[Any]) -> Iterator[bytes]:
    """The same bytes in equal blocks, of which the last is shorter. There is always one."""
    pending = bytearray()
    for buffer in data:
        pending += memoryview(buffer)
        while len(pending) > _UPLOAD_PART:
            yield bytes(memoryview(pending)[:_UPLOAD_PART])
            del pending[:_UPLOAD_PART]
    yield bytes(pending)


def _code(error: OSError) -> str | None:
    code: str | None = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    return code
