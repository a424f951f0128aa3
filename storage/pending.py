"""What a job knows about money beside its results: the latest run's dollars, and steps' own notes."""

import re

import msgspec

from prefect_chunks.storage.checksums import read_cache, to_checked_json
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.job import Job

DOLLARS = "_versions/dollars.json"
WAITING = re.compile(r"_pending/[0-9a-f]{12}/waiting-[0-9a-f]+\.json")
"""A note on work that a service still has. Its `summary` says which."""
UNUSED = re.compile(r"_pending/[0-9a-f]{12}/unused-[0-9a-f]+\.json")
"""A note with answers that were paid for and did not become results."""


class Dollars(msgspec.Struct, frozen=True):
    spent: float = 0
    projected: float = 0
    saved: float = 0


class _Waiting(msgspec.Struct):
    summary: str


def notes_folder(folder: Folder, fingerprint: str) -> Folder:
    return folder.sub(f"_pending/{fingerprint[:12]}")


def waiting_for(job: Job) -> list[str]:
    notes = (
        read_cache(job.folder, name, _Waiting) for name in filter(WAITING.fullmatch, job.files)
    )
    return sorted(note.summary for note in notes if note)


def read_dollars(job: Job) -> Dollars | None:
    return read_cache(job.folder, DOLLARS, Dollars) if DOLLARS in job.files else None


def write_dollars(job: Job, dollars: Dollars) -> None:
    job.folder.write(DOLLARS, [to_checked_json(dollars)])
