"""The right to change a job, held by one run at a time.

On local disk it is a file lock, which the system frees when its holder dies. Elsewhere it is a key
that is written conditionally, renewed, and taken over once it has not been renewed for a while.
That while is measured on one clock, the store's or else the observer's, since hosts' clocks differ.
"""

import fcntl
import math
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from prefect_chunks.storage.checksums import read_cache, to_checked_json
from prefect_chunks.storage.errors import LeaseLostError, StorageError, UsageError
from prefect_chunks.storage.folder import Folder, Stat
from prefect_chunks.storage.names import LEASE
from prefect_chunks.storage.versions import fence


class _Claim(msgspec.Struct):
    token: str
    expires: float
    """By its holder's clock, so to others it only marks each renewal. 0 once it is released."""
    seconds: float = 60
    """How long it lasts without being renewed."""


_first_seen: dict[str, tuple[_Claim, float]] = {}


def _seconds() -> float:
    return float(os.environ.get("PREFECT_CHUNKS_LEASE_SECONDS", 60))


def _lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_locked(path: Path) -> bool | None:
    """Whether a live process has locked this file. None if there is no such file."""
    try:
        with path.open("rb") as file:
            return not _lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError, PermissionError:
        return None


def _witness(token: str) -> Path:
    """A file that a remote lease's holder locks, so that its host can tell when it has died."""
    return Path(tempfile.gettempdir(), f"prefect-chunks-{token}.lock")


def _has_died(claim: _Claim) -> bool:
    return _is_locked(_witness(claim.token)) is False


def _is_live(folder: Folder, claim: _Claim) -> bool:
    if not claim.expires or _has_died(claim):
        return False
    age = folder.age(LEASE)
    if age is None:
        if folder.url not in _first_seen or _first_seen[folder.url][0] != claim:
            _first_seen[folder.url] = claim, time.monotonic()
        age = time.monotonic() - _first_seen[folder.url][1]
    return age < claim.seconds


def holder(folder: Folder) -> str | None:
    """The token of the run that holds the job's lease."""
    if folder.is_local:
        path = Path(folder.path(LEASE))
        return path.read_text() if _is_locked(path) else None
    claim = read_cache(folder, LEASE, _Claim)
    return claim.token if claim and _is_live(folder, claim) else None


class Lease:
    """A lease on local disk, which cannot be lost while this process lives."""

    expires = math.inf

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.token = secrets.token_hex(16)
        self.waited = False
        with folder.attempt("write", LEASE):
            self._descriptor = os.open(self._lock_file(), os.O_RDWR | os.O_CREAT, 0o666)

    def _lock_file(self) -> Path:
        path = Path(self.folder.path(LEASE))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def take(self) -> bool:
        with self.folder.attempt("lock", LEASE):
            if taken := _lock(self._descriptor):
                os.pwrite(self._descriptor, self.token.encode(), 0)
        return taken

    def check(self) -> None:
        """Raise `LeaseLostError` if the lease is known to be lost. Quick enough to poll."""

    def confirm(self) -> None:
        """Prove to storage that the lease is still ours, before a commit or a delete."""

    def release(self) -> None:
        with suppress(OSError):  # A mount without locks, which `take` has reported.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # Also for children that inherited it.
        os.close(self._descriptor)


class _RemoteLease(Lease):
    def __init__(self, folder: Folder) -> None:
        super().__init__(folder)
        _lock(self._descriptor)
        self._stat: Stat | None = None
        self._writing = threading.Lock()
        self._released = threading.Event()

    def _lock_file(self) -> Path:
        return _witness(self.token)

    def _claim(self, expires: float) -> bytes:
        return to_checked_json(_Claim(self.token, expires, _seconds()))

    def _write(self, expires: float, expected: Stat | None) -> bool:
        self._stat = self.folder.swap(LEASE, self._claim(expires), expected)
        self.expires = expires if self._stat else 0
        return self._stat is not None

    def _read(self) -> tuple[Stat | None, _Claim | None]:
        seen = self.folder.stat(LEASE)
        return seen, read_cache(self.folder, LEASE, _Claim) if seen else None

    def _rewrite(self, expires: float) -> bool:
        """Replace our own claim, expired or not, unless another run has taken its place."""
        if self._stat and self._stat.stamp and self._write(expires, self._stat):
            return True
        # A renewal may have landed although its reply was lost in an outage.
        seen, claim = self._read()
        if not claim or claim.token != self.token:
            self._stat, self.expires = None, 0
            return False
        return self._write(expires, seen)

    def take(self) -> bool:
        seen, claim = self._read()
        if claim and _is_live(self.folder, claim):
            return False
        if not self._write(time.time() + _seconds(), seen):
            return False
        if claim and _has_died(claim):
            _witness(claim.token).unlink(missing_ok=True)
        elif claim and claim.expires:
            fence(self.folder)  # Its holder may only be paused, one step before its commit.
        # Learn now, before any call is paid for, whether the store can renew and commit safely.
        self.confirm()
        self.folder.check_swaps(LEASE, self._claim(self.expires))
        threading.Thread(target=self._renew, daemon=True).start()
        return True

    def _renew(self) -> None:
        with suppress(LeaseLostError):
            while not self._released.wait(_seconds() / 4):
                with suppress(StorageError, UsageError):  # `check` tries again when it expires.
                    self.confirm()

    def check(self) -> None:
        if time.time() > self.expires:
            self.confirm()

    def confirm(self) -> None:
        with self._writing:
            if self._released.is_set() or not self._rewrite(time.time() + _seconds()):
                raise LeaseLostError(
                    f"Another run took over {self.folder} while this one was paused or cut off. "
                    "This run has stopped without changing the output, and that one has its work."
                )

    def release(self) -> None:
        self._released.set()
        # If this fails, the unlocked witness speaks for us.
        with self._writing, suppress(StorageError, UsageError):
            if self._stat:
                self._rewrite(0)
            self._stat = None
            _witness(self.token).unlink(missing_ok=True)
        super().release()


@contextmanager
def hold(folder: Folder, say: Callable[[str], None]) -> Iterator[Lease]:
    """Hold the job's lease, waiting for as long as another run has it."""
    lease = Lease(folder) if folder.is_local else _RemoteLease(folder)
    try:
        while not lease.take():
            if not lease.waited:
                say(f"Another run is working on {folder}. Waiting for it to end.")
            lease.waited = True
            time.sleep(0.1 if folder.is_local else 0.5)
        yield lease
    finally:
        lease.release()
