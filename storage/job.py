"""A job's folder as a run finds it: whose it is, what is published, and where checkpoints go."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from prefect_chunks.storage.access import options_for
from prefect_chunks.storage.checksums import digest, read_cache, to_checked_json
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Folder, Stat, Url, open_folder
from prefect_chunks.storage.lease import Lease, hold
from prefect_chunks.storage.names import LEASE, MARKER, STATE
from prefect_chunks.storage.versions import History, kept_names

GENERATION = "generation.json"
_TRIAL = "trial:"
CHECKPOINTS = "_checkpoints"
# The latest computed version when it was written, the step's fingerprint, then the writer.
CHECKPOINT = re.compile(r"(\d+)-([0-9a-f]{12})-[0-9a-f]{8}-\d+-[0-9a-f]{8}\.(arrow|calls)")
PREVIEW = re.compile(r"preview-(\d+)-[0-9a-f]{12}-[0-9a-f]{8}-\d+-[0-9a-f]{8}\.rows")


class _Marker(msgspec.Struct):
    id: str
    """Names the job's own folder in a place for checkpoints that other jobs may share."""


@dataclass
class Job:
    folder: Folder
    files: dict[str, Stat]
    history: History
    checkpoints: Folder
    pending: dict[str, Stat]
    """The files in `checkpoints`."""
    id: str

    @classmethod
    def read(
        cls,
        folder: Folder,
        checkpoints: Url | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Job:
        """The job as it stands. Nothing is written."""
        files = _our_files(folder)
        marker = read_cache(folder, MARKER, _Marker) if MARKER in files else None
        job_id = marker.id if marker else digest(str(folder))[:16]
        place = folder.sub(CHECKPOINTS)
        if checkpoints:
            own = options_for(checkpoints, options, [folder.url])
            place = open_folder(checkpoints, own).sub(job_id)
        return cls(
            folder,
            files,
            History.read(folder, files),
            place,
            _pending(folder, files, place),
            job_id,
        )

    def list_again(self) -> None:
        self.files = self.folder.list()
        self.pending = _pending(self.folder, self.files, self.checkpoints)

    @property
    def computed(self) -> int:
        """The latest version that a run published."""
        return self.history.head.computed if self.history.head else 0

    @property
    def unfinished(self) -> bool:
        """Whether a run has left work since that version."""
        matches = map(CHECKPOINT.fullmatch, self.pending)
        return any(match and int(match[1]) >= self.computed for match in matches)

    def _started(self) -> str:
        return (GENERATION in self.pending and read_cache(self.checkpoints, GENERATION, str)) or ""

    def generation(self) -> str:
        """The generation that a run continues: an unpublished one, or else the published one."""
        started = self._started()
        return started if started and not started.startswith(_TRIAL) else self.history.generation

    def refreshed_generation(self, run: str) -> str:
        """A new generation, unless one is unpublished or this is a retry of the run that made one."""
        head, started = self.history.head, self._started().removeprefix(_TRIAL)
        published = self.history.generation
        if started and started != published:
            return started
        return published if head and head.run == run else secrets.token_hex(8)

    def start_generation(self, generation: str, trial: bool) -> None:
        """Record it, so that any later run continues it. Only a refresh continues a trial's."""
        self.checkpoints.write(GENERATION, [to_checked_json(_TRIAL * trial + generation)])

    def checkpoint_prefix(self, fingerprint: str, token: str) -> str:
        """How the names of one run's checkpoints for one step start."""
        return f"{self.computed}-{fingerprint[:12]}-{token[:8]}"


def _pending(folder: Folder, files: Mapping[str, Stat], checkpoints: Folder) -> dict[str, Stat]:
    if checkpoints.url != folder.path(CHECKPOINTS):
        return checkpoints.list()
    prefix = CHECKPOINTS + "/"
    return {
        name.removeprefix(prefix): stat for name, stat in files.items() if name.startswith(prefix)
    }


def _our_files(folder: Folder) -> dict[str, Stat]:
    if folder.is_local and folder.stat(""):
        raise UsageError(f"The output {folder} is a file. Nothing was changed. Name a folder.")
    files = folder.list()
    visible = [name for name in files if not name.startswith(".")]
    if visible and MARKER not in files and LEASE not in files:
        if STATE not in files:
            raise UsageError(
                f"The output {folder} holds files that prefect-chunks did not write, such as "
                f"{visible[0]}. Nothing was changed. Choose a new or empty folder."
            )
        kept_names(folder)  # Refuses a dataset that is not ours.
    return files


@contextmanager
def open_job(
    folder: Folder,
    say: Callable[[str], None],
    checkpoints: Url | None = None,
    options: Mapping[str, Any] | None = None,
) -> Iterator[tuple[Job, Lease]]:
    """The job, to be changed by the caller alone until the block ends."""
    if not folder.stat(MARKER):
        _our_files(folder)  # Before the lease leaves a trace in someone else's folder.
    with hold(folder, say) as lease:
        job = Job.read(folder, checkpoints, options)
        if MARKER not in job.files:
            folder.write(MARKER, [to_checked_json(_Marker(job.id))])
        yield job, lease
