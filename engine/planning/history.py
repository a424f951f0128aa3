"""What a job remembers of its steps: the code that has run, what was accepted, and what to redo.

No stored result depends on this record. Without it a run cannot say what changed, calls again for
accepted results that it has not copied yet, forgets a `redo` that it has not carried out, tells
like steps apart by their order, and knows a pinned step by its name.
"""

from typing import Any

import msgspec
import numpy as np

from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.engine.planning.marks import Marked
from prefect_chunks.engine.steps.keys import Keying
from prefect_chunks.storage.checksums import read_cache, to_checked_json
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.parts import Section
from prefect_chunks.storage.versions import STEPS

_MOST_RECORDS = 200


class StepRecord(msgspec.Struct):
    """One version of a step that a run has started."""

    name: str
    position: int
    fingerprint: str
    generation: str
    keying: Keying
    pinned: str | None = None
    code: dict[str, str] = {}
    settings: dict[str, str] = {}
    """Its arguments and options. These and `code` are digests by label, to say what changed."""
    libraries: dict[str, str] = {}
    reads: dict[str, str] = {}
    finished: bool = False
    run: str = ""
    """While it is not finished, the part of its checkpoints' names that stands for the run."""
    functions: int | None = None
    following: int = 0
    """How many functions it had, if that is known, and how many steps came after it."""
    beside: dict[str, str] = {}
    """The job's other steps, by name, with their fingerprints."""

    @property
    def was_stopped(self) -> bool:
        """Whether a run only noted this version, and stopped to ask before its first call."""
        return not (self.run or self.finished)

    def has_functions_of(self, identity: Identity) -> bool:
        """Whether the step is known to have as many functions, or might in format 1."""
        return self.functions in (None, len(identity.step.functions))

    def is_laid_out_as(self, identity: Identity) -> bool:
        """Whether no work can have moved into the step, or out of it into a later one."""
        return self.has_functions_of(identity) and self.following == identity.following


class Acceptance(msgspec.Struct):
    """Results of other code that count as a step's own."""

    fingerprint: str
    keying: Keying
    reads: dict[str, tuple[str, str]] = {}
    """For each file or variable that had changed: its digest in those results, and when accepted."""
    input: str = ""
    """If their keys lack a column that the step now reads, a digest of its input when accepted."""
    is_tentative: bool = False
    """Whether it is dropped unless the next plan of the step uses some of them."""

    def covers(self, section: Section, identity: Identity) -> bool:
        reads = identity.counted(section.reads)
        return section.fingerprint == self.fingerprint and all(
            self.reads.get(name) == (reads[name], identity.digest_of(name))
            for name in identity.changed(reads)
        )


class StepHistory(msgspec.Struct):
    records: list[StepRecord] = []
    """The latest last."""
    trials: list[StepRecord] = []
    """Since the last full run. Their code is never the one that `accept` takes."""
    accepted: dict[str, list[Acceptance]] = {}
    """By the fingerprint that took them over."""
    accepting: list[str] = []
    """The steps that `accept` has named for the next run. An empty name means whichever changed."""
    retired: bytes = b""
    """The ids of the results that `redo` has discarded."""
    keys: list[str] = []
    """Of the chunks that the latest run has planned, to say how far it has come."""
    last_step: str = ""
    run: str = ""
    """For `load(partial=True)`: the fingerprint whose chunks are the output, and the latest run that
    had work to do, as in its checkpoints' names."""
    marks: list[Marked] = []
    removed: list[str] | None = None
    """The names in `remove_columns` when a run last published."""

    @classmethod
    def read(cls, job: Job) -> StepHistory:
        return (read_cache(job.folder, STEPS, cls) if STEPS in job.files else None) or cls()

    def write(self, job: Job) -> None:
        job.folder.write(STEPS, [to_checked_json(self)])

    @property
    def retired_ids(self) -> Any:
        return np.frombuffer(self.retired, "<u8")

    def of(self, identity: Identity, trials: bool = False) -> list[StepRecord]:
        """A step's records, the latest first: those of its name, or of a lost name in its place."""
        name = identity.step.name

        def is_its(record: StepRecord) -> bool:
            is_lost = record.name not in identity.beside and record.position == identity.position
            is_renamed = record.fingerprint in identity.beside.values()
            return record.name == name or (is_lost and not is_renamed and name not in record.beside)

        return list(filter(is_its, reversed(self.trials if trials else self.records)))

    def note(
        self,
        identity: Identity,
        generation: str,
        run: str,
        reads: dict[str, str],
        finished: bool,
        is_trial: bool = False,
    ) -> None:
        """Make today's version the step's latest. A pinned one stays as it was when it was pinned."""
        step, code = identity.step, identity.code
        record = StepRecord(
            step.name,
            identity.position,
            identity.fingerprint,
            generation,
            identity.keying,
            identity.pinned,
            code.code,
            code.arguments | identity.settings,
            code.libraries,
            reads,
            finished,
            "" if finished else run,
            len(step.functions),
            identity.following,
            identity.beside,
        )
        if is_trial:
            self.trials = [*(old for old in self.trials if not is_todays(old, identity)), record]
            return
        same = [old for old in self.records if is_todays(old, identity)]
        if same and identity.pinned:
            record.code, record.reads = same[-1].code, reads | same[-1].reads
        self.records = [*(old for old in self.records if old not in same), record][-_MOST_RECORDS:]


def is_todays(record: StepRecord, identity: Identity) -> bool:
    """Whether a record is of the step's present code, and of the files that it reads as they are."""
    same_code = record.fingerprint == identity.fingerprint
    return same_code and not identity.changed(identity.counted(record.reads))
