"""The result store: finished calls by fingerprint, in versions, checkpoints or kept files."""

from collections.abc import Collection

from prefect_chunks.storage.inventory import Inventory, ParallelMap, take_inventory
from prefect_chunks.storage.job import CHECKPOINT, Job
from prefect_chunks.storage.kept import chunks_in, kept_chunks, kept_files
from prefect_chunks.storage.parts import StoredChunk


class ResultStore:
    """As it was when the run took the job. Each fingerprint's files are checked once."""

    def __init__(self, job: Job, fingerprints: Collection[str], map_all: ParallelMap) -> None:
        self._job, self._map_all = job, map_all
        self.inventory: Inventory = take_inventory(job, fingerprints, map_all)
        self._checked = dict.fromkeys(fingerprints, self.inventory.saved)
        self._kept: dict[str, list[StoredChunk]] = {}
        head = job.history.head
        self.published = head.results(job.folder) if head else []
        """The chunks of every step of the current version."""
        self._published_ledgers = {saved.section.ledger.checksum for saved in self.published}

    def is_published(self, saved: StoredChunk) -> bool:
        return saved.section.ledger.checksum in self._published_ledgers

    def is_pending(self, saved: StoredChunk) -> bool:
        return saved.folder is self._job.checkpoints

    def chunks(self, fingerprint: str) -> list[StoredChunk]:
        """What versions and checkpoints hold, the current version first."""
        if fingerprint not in self._checked:
            self._checked[fingerprint] = take_inventory(
                self._job, [fingerprint], self._map_all
            ).saved
        return [s for s in self._checked[fingerprint] if s.section.fingerprint == fingerprint]

    def everything(self, fingerprint: str) -> list[StoredChunk]:
        """`chunks`, and then the kept results."""
        if fingerprint not in self._kept:
            self._kept[fingerprint] = kept_chunks(self._job, [fingerprint])
        return self.chunks(fingerprint) + self._kept[fingerprint]

    def add(self, saved: StoredChunk) -> None:
        """Let later look-ups find calls that this run has stored outside any chunk."""
        self.everything(saved.section.fingerprint)
        self._kept[saved.section.fingerprint].append(saved)

    def _checkpoints(self, fingerprint: str) -> list[str]:
        matches = filter(None, map(CHECKPOINT.fullmatch, self._job.pending))
        return [match[0] for match in matches if match[2] == fingerprint[:12]]

    def has_results(self, fingerprint: str) -> bool:
        """By names and manifests alone."""
        sections = (s for manifest in self._job.history.kept.values() for s in manifest.sections)
        return (
            any(section.fingerprint == fingerprint and section.calls for section in sections)
            or bool(self._checkpoints(fingerprint))
            or any(f"-{fingerprint[:12]}-" in name for name in kept_files(self._job))
        )

    def recent(self, fingerprint: str) -> list[StoredChunk]:
        """What the current version and the checkpoints hold, by their footers alone."""
        job, names = self._job, self._checkpoints(fingerprint)
        pending = chunks_in(job.checkpoints, [(name, job.pending[name]) for name in names])
        return [s for s in (*self.published, *pending) if s.section.fingerprint == fingerprint]
