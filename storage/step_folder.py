"""A folder of training checkpoints, each a file or a folder that is listed whole or not at all.

    checkpoint_<step>[_<YYYYMMDD_HHMMSS>]<suffix>    ours, or another program's
    .checkpoints/<name>.json                         we saved it: its files and its metrics
    .checkpoints/<name>.<owner>.pending              it is being put in place or deleted
    .checkpoints/<owner>.staging/                    a save is writing here

A marker names the files to clear away if its owner never returns, and hides their checkpoint. The
commit is emptying it, not deleting it, so that saving works where deletes are refused.
"""

import os
import re
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from prefect_chunks.storage.checksums import digest, read_cache, to_checked_json
from prefect_chunks.storage.errors import StorageError
from prefect_chunks.storage.folder import Folder, Stat, open_folder
from prefect_chunks.storage.local import sync_folder

OURS = ".checkpoints"
_TIME = "%Y%m%d_%H%M%S"
_OWNER = r"(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-(?P<time>\d+)-[0-9a-f]{8}"
_PENDING = re.compile(rf"(?P<name>[^/]+)\.{_OWNER}\.pending")
_STAGING = re.compile(rf"(prefect-chunks-)?{_OWNER}\.staging")
_ABANDONED_SECONDS = 24 * 3600
_to_clear: set[str] = set()  # Markers of this process that it has finished with.


@dataclass(frozen=True)
class Name:
    text: str
    step: int
    time: datetime | None

    @property
    def order(self) -> tuple[int, float, str]:
        return self.step, self.time.timestamp() if self.time else float("-inf"), self.text


class Record(msgspec.Struct):
    stamps: dict[str, str]
    """Each file as we left it. Empty once the checkpoint has been deleted."""
    metrics: str
    """JSON, in Python's dialect, which has NaN and Infinity."""


class Pending(msgspec.Struct):
    paths: list[str]
    deleting: bool = False
    keep_metrics: bool = False

    def hides(self, present: Iterable[str]) -> bool:
        """A checkpoint on its way out stays listed until it has lost a file."""
        return set(self.paths) != set(present) if self.deleting else bool(self.paths)


@dataclass
class Listing:
    files: dict[Name, dict[str, str]]
    """The stamp of each file of each whole checkpoint, lowest step first."""
    records: list[Name]
    pending: dict[str, Name]


def _host() -> str:
    return digest(socket.gethostname())[:8]


def _owner() -> str:
    return f"{_host()}-{os.getpid()}-{int(time.time())}-{secrets.token_hex(4)}"


def _is_abandoned(owner: re.Match[str]) -> bool:
    """Its process has ended. From another machine that cannot be seen, so a day has to pass."""
    if owner["host"] == _host():
        try:
            os.kill(int(owner["pid"]), 0)
        except ProcessLookupError:
            return True
        except PermissionError:
            pass
    return time.time() - int(owner["time"]) > _ABANDONED_SECONDS


class StepFolder:
    def __init__(self, folder: Folder, suffix: str) -> None:
        self.folder, self.ours, self.suffix = folder, folder.sub(OURS), suffix
        self._name = re.compile(
            rf"checkpoint_([0-9]+)(?:_([0-9]{{8}}_[0-9]{{6}}))?{re.escape(suffix)}"
        )

    def parse(self, text: str) -> Name | None:
        if match := self._name.fullmatch(text):
            with suppress(ValueError):  # Not a date.
                when = datetime.strptime(match[2], _TIME).replace(tzinfo=UTC) if match[2] else None
                return Name(text, int(match[1]), when)
        return None

    def name(self, step: int, when: datetime | None = None) -> Name:
        stamp = f"_{when:{_TIME}}" if when else ""
        return Name(f"checkpoint_{step}{stamp}{self.suffix}", step, when)

    def listing(self) -> Listing:
        groups: dict[str, dict[str, str]] = {}
        for path, stat in self.folder.list("checkpoint_").items():
            groups.setdefault(path.partition("/")[0], {})[path] = _stamp(stat)
        notes = self.ours.list("checkpoint_")  # Second, because a marker precedes its files.
        pending = self._pending(notes)
        markers = self.ours.each(lambda note: read_cache(self.ours, note, Pending), pending)
        for name, marker in zip(pending.values(), markers, strict=True):
            if marker is None or marker.hides(groups.get(name.text, {})):
                groups.pop(name.text, None)
        records = (note.removesuffix(".json") for note in notes if note.endswith(".json"))
        whole = {name: groups[name.text] for name in self._in_order(groups)}
        return Listing(whole, self._in_order(records), pending)

    def _pending(self, notes: Iterable[str]) -> dict[str, Name]:
        return {
            note: name
            for note in notes
            if (match := _PENDING.fullmatch(note)) and (name := self.parse(match["name"]))
        }

    def _in_order(self, texts: Iterable[str]) -> list[Name]:
        return sorted(filter(None, map(self.parse, texts)), key=lambda name: name.order)

    def record(self, name: Name) -> Record | None:
        return read_cache(self.ours, f"{name.text}.json", Record)

    def _staging_home(self) -> tuple[Path, str]:
        """On local disk a save is staged on the same filesystem, so that a rename commits it."""
        if self.folder.is_local:
            return Path(self.ours.url), ""
        return Path(tempfile.gettempdir()), "prefect-chunks-"

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty local folder for the length of the block."""
        home, prefix = self._staging_home()
        path = home / f"{prefix}{_owner()}.staging"
        with self.folder.attempt("write to", ""):
            path.mkdir(0o700, parents=True)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
            self.ours.remove_empty()

    def commit(self, staged: Path, step: int, stamped: bool, metrics: str) -> Name:
        """Put a staged file or folder in place, under a name that nothing else has."""
        origin = open_folder(staged.parent)
        tails = [path.removeprefix(staged.name) for path in origin.list()]
        name, marker = self._claim(step, stamped, tails)
        paths = [name.text + tail for tail in tails]
        try:
            if self.folder.is_local:
                self._move(staged, name)
            else:
                self.folder.each(
                    lambda tail: self.folder.copy(origin, staged.name + tail, name.text + tail),
                    tails,
                )
            stats = self.folder.each(self.folder.stat, paths)
            if None in stats:
                raise StorageError(
                    f"A file of {self.folder.place(name.text)} vanished as it was being saved, so "
                    "this step has no checkpoint. Earlier ones are safe. Save it again."
                )
            stamps = {path: _stamp(stat) for path, stat in zip(paths, stats, strict=True) if stat}
            self.ours.write(f"{name.text}.json", [to_checked_json(Record(stamps, metrics))])
            self.ours.write(marker, [to_checked_json(Pending([]))])
            _to_clear.add(marker)
        except BaseException:
            with suppress(StorageError):
                self.clear(name, marker)
            raise
        return name

    def _claim(self, step: int, stamped: bool, tails: Sequence[str]) -> tuple[Name, str]:
        """Mark a free name as ours. If the step exists, a timestamp orders the new one after it."""
        while True:
            listing = self.listing()
            dated = [name for name in listing.records if name.time]
            taken = [*listing.files, *listing.pending.values(), *dated]
            rivals = [name for name in taken if name.step == step]
            times = [rival.time + timedelta(seconds=1) for rival in rivals if rival.time]
            now = datetime.now(UTC).replace(microsecond=0)
            name = self.name(step, max([now, *times]) if rivals or stamped else None)
            marker = self._mark(name, Pending([]))
            # Of two saves that want one name, at least one sees the other here and steps back.
            others = [n for m, n in self._pending(self.ours.list(name.text)).items() if m != marker]
            if name not in others and not self._exists(name):
                self.ours.write(
                    marker, [to_checked_json(Pending([name.text + tail for tail in tails]))]
                )
                return name, marker
            self.ours.delete([marker])
            stamped = True
            time.sleep(secrets.randbelow(1000) / 1000)

    def _exists(self, name: Name) -> bool:
        return bool(self.folder.stat(name.text) or self.folder.sub(name.text).list())

    def _mark(self, name: Name, pending: Pending) -> str:
        marker = f"{name.text}.{_owner()}.pending"
        self.ours.write(marker, [to_checked_json(pending)])
        return marker

    def _move(self, staged: Path, name: Name) -> None:
        with self.folder.attempt("write", name.text):
            for path in [*staged.rglob("*"), staged]:
                sync_folder(str(path))
            staged.rename(self.folder.path(name.text))
            sync_folder(self.folder.url)

    def delete(self, name: Name, paths: Iterable[str], keep_metrics: bool) -> None:
        """Delete these files of a checkpoint. It is never listed in part."""
        self.clear(name, self._mark(name, Pending(list(paths), True, keep_metrics)))

    def clear(self, name: Name, marker: str) -> None:
        """Delete the files that a marker names, and then the marker."""
        _to_clear.add(marker)
        pending = read_cache(self.ours, marker, Pending)
        if pending and (paths := pending.paths):
            self.folder.delete(paths)
            if self.folder.is_local:  # With the empty folders that were saved inside it.
                inner = Path(self.folder.path(name.text))
                empty = (f"{path.relative_to(inner)}/" for path in inner.rglob("*"))
                self.folder.sub(name.text).remove_empty(empty)
            record = self.record(name)
            if pending.keep_metrics and record and record.metrics != "{}":
                self.ours.write(f"{name.text}.json", [to_checked_json(Record({}, record.metrics))])
            else:
                self.ours.delete([f"{name.text}.json"])
        self.ours.delete([marker])
        _to_clear.discard(marker)

    def leftovers(self) -> Iterator[tuple[Name, str]]:
        """The markers that nobody is working under any more."""
        for marker, name in self._pending(self.ours.list("checkpoint_")).items():
            owner = _PENDING.fullmatch(marker)
            if marker in _to_clear or (owner and _is_abandoned(owner)):
                yield name, marker

    def clear_staging(self) -> None:
        """Remove what killed saves had written."""
        for path in self._staging_home()[0].glob("*.staging"):
            if (owner := _STAGING.fullmatch(path.name)) and _is_abandoned(owner):
                shutil.rmtree(path, ignore_errors=True)


def _stamp(stat: Stat) -> str:
    return stat.stamp or str(stat.size)
