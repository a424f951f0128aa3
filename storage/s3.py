"""S3: one request an operation, repeated through an outage as s3_client.py describes.

s3fs's conveniences are avoided on purpose. They expand patterns, cache listings, take a failure
for absence, swallow refused deletes, and commit a file whose writer raised.
"""

import io
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from itertools import chain
from typing import Any

from prefect_chunks.storage.errors import StorageError, UsageError
from prefect_chunks.storage.folder import Folder, Stat
from prefect_chunks.storage.s3_client import Endpoint, code_of, status_of, with_role

_SLOWEST_BYTES_PER_SECOND = 256 << 10
_UPLOAD_PART = 64 << 20
_READ_BLOCK = 16 << 20
_CONDITIONS = "PREFECT_CHUNKS_CONDITIONAL_WRITES"
_endpoints: dict[tuple[str | None, str], Endpoint] = defaultdict(Endpoint)


class S3Folder(Folder):
    def __getstate__(self) -> tuple[dict[str, Any], bool]:
        """A worker that starts during an outage has to know that the address is right."""
        return vars(self), self._endpoint.answered

    def __setstate__(self, state: tuple[dict[str, Any], bool]) -> None:
        vars(self).update(state[0])
        self._endpoint.answered |= state[1]

    @property
    def _endpoint(self) -> Endpoint:
        client = self.options.get("client_kwargs") or {}
        url = self.options.get("endpoint_url") or client.get("endpoint_url")
        return _endpoints[url, self._address("")["Bucket"]]

    def _filesystem_options(self) -> dict[str, Any]:
        config = {"max_pool_connections": 32, **self.options.get("config_kwargs", {})}
        return with_role({**super()._filesystem_options(), "config_kwargs": config})

    def _deadline(self, size: int) -> float:
        patience = self.options.get("config_kwargs", {}).get("read_timeout", 15)
        return float(2 * patience + size / _SLOWEST_BYTES_PER_SECOND)

    def _address(self, name: str) -> dict[str, Any]:
        bucket, _, key = self.path(name).removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}

    def _request(self, method: str, size: int = 0, **arguments: Any) -> Any:
        """One try. The deadline allows for sending `size` bytes, and ends with the reply's head."""
        from fsspec.asyn import sync

        fs, _ = self.locate("")
        reply = fs.call_s3(method, timeout=self._deadline(size), **arguments)
        if body := reply.get("Body"):  # However long it is, it fails only on silence.
            reply["Body"] = sync(fs.loop, _download, body)
        return reply

    def _call(self, method: str, size: int = 0, **arguments: Any) -> Any:
        return self._endpoint.patiently(partial(self._request, method, size, **arguments))

    def list(self, start: str = "") -> dict[str, Stat]:
        bucket, key = self._address("").values()
        prefix = key + "/" if key else ""
        # S3 Express lists only prefixes that end in a slash.
        asked = prefix + (start[: start.rfind("/") + 1] if bucket.endswith("--x-s3") else start)
        found: dict[str, Stat] = {}
        page: dict[str, Any] = {}
        while True:
            with self.attempt("list", ""):
                reply = self._call("list_objects_v2", Bucket=bucket, Prefix=asked, **page)
            for item in reply.get("Contents", []):
                if item["Key"].startswith(prefix + start) and not item["Key"].endswith("/"):
                    found[item["Key"][len(prefix) :]] = Stat(item["Size"], item["ETag"])
            if not reply.get("IsTruncated"):
                return found
            page = {"ContinuationToken": reply["NextContinuationToken"]}

    def _get(self, method: str, name: str, **arguments: Any) -> Any:
        """A HEAD or a GET, which raises `FileNotFoundError` only if there is no such file."""
        try:
            return self._call(method, **self._address(name), **arguments)
        except OSError as error:
            if code_of(error) == "NoSuchBucket":
                raise OSError(str(error)) from None
            if status_of(error) == 403 and self._is_no_file(name):
                raise FileNotFoundError from None
            raise

    def _is_no_file(self, name: str) -> bool:
        """Whether a listing shows that a forbidden key is absent, or the name of a folder.

        A policy for `data/*` forbids asking for the key `data`, and may forbid absent keys too.
        """
        bucket, key = self._address(name).values()

        def first(prefix: str) -> str | None:
            reply = self._call("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
            return next((item["Key"] for item in reply.get("Contents", [])), None)

        with suppress(OSError):
            return bool(first(key) != key)
        with suppress(OSError):
            return first(key + "/") is not None
        return False

    def stat(self, name: str) -> Stat | None:
        with suppress(FileNotFoundError), self.attempt("read", name):
            reply = self._get("head_object", name)
            return Stat(reply["ContentLength"], reply["ETag"])
        return None

    def age(self, name: str) -> float | None:
        with suppress(FileNotFoundError), self.attempt("read", name):
            reply = self._get("head_object", name)
            if now := reply["ResponseMetadata"]["HTTPHeaders"].get("date"):
                # Both times are in whole seconds, so the difference may be one too many.
                age: float = (parsedate_to_datetime(now) - reply["LastModified"]).total_seconds()
                return min(age - 1, time.monotonic() - self._endpoint.failed_at)
        return None

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        if end is not None and end <= start:
            return b""
        wanted = f"bytes={start}-{'' if end is None else end - 1}"
        with self.attempt("read", name):
            try:
                return bytes(self._get("get_object", name, Range=wanted)["Body"])
            except OSError as error:
                if code_of(error) == "InvalidRange":  # The range starts past the end.
                    return b""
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
                self._request("abort_multipart_upload", **address)
            raise

    def swap(self, name: str, data: bytes, expected: Stat | None) -> Stat | None:
        if not _uses_conditions():
            return super().swap(name, data, expected)
        failure: StorageError | None = None
        was_bare = self._endpoint.bare_etags
        try:
            if written := self._put_if(name, data, expected):
                return written
        except StorageError as error:
            failure = error
        found = self.stat(name)
        if expected and found == expected and not failure:  # It refused a condition that holds.
            if was_bare:
                self._endpoint.bare_etags = False
                raise self._unsafe("refuses conditional writes whose condition holds")
            self._endpoint.bare_etags = True
            return self.swap(name, data, expected)
        # A write whose reply was lost fails, or is refused on retry, although it landed.
        with suppress(FileNotFoundError):
            if found and self.read(name) == data:
                return found
        if failure:
            raise failure
        return None

    def _put_if(self, name: str, data: bytes, expected: Stat | None) -> Stat | None:
        request = {"Body": data, **self._address(name)}
        if expected is None:
            request["IfNoneMatch"] = "*"
        else:
            request["IfMatch"] = expected.stamp.strip('"' if self._endpoint.bare_etags else "")
        with self.attempt("write", name):
            try:
                return Stat(len(data), self._call("put_object", **request)["ETag"])
            except OSError as error:
                if status_of(error) == 501:
                    raise self._unsafe("does not support conditional writes") from None
                if status_of(error) == 412 or code_of(error) == "NoSuchKey":
                    return None
                raise

    def check_swaps(self, name: str, data: bytes) -> None:
        stale = Stat(0, f'"{"0" * 32}"')
        if _uses_conditions() and any(self._put_if(name, data, wrong) for wrong in (None, stale)):
            raise self._unsafe("ignores the condition of a conditional write")

    def _unsafe(self, fault: str) -> UsageError:
        return UsageError(
            f"The store of {self} {fault}, so two runs could overwrite each other there. What is "
            "stored is safe. Put the output on another store or, if only one run of this job ever "
            f"starts at a time, set {_CONDITIONS}=0."
        )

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


async def _download(body: Any) -> Any:
    try:
        return await body.read()
    finally:
        body.close()


def _uses_conditions() -> bool:
    return os.environ.get(_CONDITIONS) != "0"
