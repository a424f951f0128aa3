"""A job's plan. A step can be planned only once the step before it is stored."""

import copy
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from prefect_chunks.engine.chunks import format_1
from prefect_chunks.engine.chunks.model import Chunk, Output, first_rows, in_batches, output_of
from prefect_chunks.engine.execution.chunk import ChunkTask
from prefect_chunks.engine.execution.executor import Executor
from prefect_chunks.engine.planning import shrinking
from prefect_chunks.engine.planning.appending import Appended, find_appended, require_same_splits
from prefect_chunks.engine.planning.columns import columns_to_fill
from prefect_chunks.engine.planning.history import StepHistory, StepRecord
from prefect_chunks.engine.planning.identity import Identity, identify
from prefect_chunks.engine.planning.marks import mark_steps
from prefect_chunks.engine.planning.origins import Origins
from prefect_chunks.engine.planning.services import cost_today
from prefect_chunks.engine.planning.source import PlanCache, cut_source
from prefect_chunks.engine.planning.step_plan import StepPlan, find_stored, look_up
from prefect_chunks.engine.planning.store import ResultStore
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.steps.keys import Keying
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.checksums import digest, read_cache, to_checked_json
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.ledger import Ledger
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.versions import CLAIMS, DIGESTS, PLAN, RECEIPTS

Known = dict[str, tuple[str, str]]


class Plan:
    def __init__(
        self, spec: JobSpec, job: Job, inputs: Sequence[Input], generation: str, executor: Executor
    ) -> None:
        self.spec, self.job, self.generation, self.executor = spec, job, generation, executor
        self.inputs = inputs
        self.appended: Appended | None = None
        """The published rows whose input has gone, if the job appends."""
        self.last = self._read(PLAN, PlanCache) or PlanCache()
        """What the last run left."""
        self.known = self._read(DIGESTS, Known) or {}
        self.history = StepHistory.read(job)
        self._written: dict[str, Any] = {PLAN: self.last, DIGESTS: dict(self.known)}
        self._written_history = copy.deepcopy(self.history)
        self._started_generation = job.generation()

        self.steps = identify(spec, inputs, generation, self.known)
        mark_steps(self.steps, self.history.marks)
        for step in self.steps:
            step.beside = {s.step.name: s.fingerprint for s in self.steps if s is not step}
        self.source = cut_source(
            inputs,
            spec.options.chunk_size,
            self.steps[0].keying.batch_size,
            executor.workers,
            self.last,
            executor.scratch,
            executor.map,
        )
        self.source.cache.generation = self.last.generation if spec.options.limit else generation
        self.store = ResultStore(job, [step.fingerprint for step in self.steps], executor.map)
        self.origins = Origins.of(self.source, executor)
        self._complete_history()

    def _read[T](self, name: str, kind: type[T]) -> T | None:
        return read_cache(self.job.folder, name, kind) if name in self.job.files else None

    def _complete_history(self) -> None:
        """Add what no run wrote down: a job in format 1, and the reads of a run that did not end."""
        records = self.history.records
        if not records and (fingerprint := format_1.latest_fingerprint(self.job)):
            records.append(
                StepRecord("", 0, fingerprint, self.job.generation(), Keying(None, format=1))
            )
        for step in self.steps:
            for record in self.history.of(step)[:1]:
                for saved in self.store.recent(record.fingerprint) if record.run else ():
                    if f"-{record.run}-" in saved.name:
                        record.reads = saved.section.reads | record.reads

    @property
    def needs_upgrade(self) -> bool:
        """Whether the latest calls are in format 1, and the user has not said what to do with them."""
        latest = self.history.records[-1:]
        old = any(r.keying.format == 1 and r.generation == self.generation for r in latest)
        return old and not any(step.fingerprint in self.history.accepted for step in self.steps)

    def first_chunks(self) -> list[Chunk]:
        chunks, limit = self._batched(self.source.chunks, self.steps[0]), self.spec.options.limit
        return first_rows(chunks, limit, bool(self.steps[0].keying.batch_size)) if limit else chunks

    def next_chunks(self, plan: StepPlan, finished: Sequence[StoredChunk]) -> list[Chunk]:
        """The input of the step after this one, whose chunks are stored as `finished`."""
        step, later = plan.identity.step, self.steps[plan.identity.position + 1 :]
        remove, is_chain = tuple(step.options.remove_columns), len(step.functions) > 1
        needs_files = any(other.keying.batch_size for other in later)

        def chunk_of(pair: tuple[Chunk, StoredChunk]) -> Chunk:
            return output_of(
                Output(*pair, remove, is_chain), Ledger.read(pair[1]) if needs_files else None
            )

        readers = max(saved.folder.readers for saved in finished) if needs_files else 0
        chunks = ahead(chunk_of, zip(plan.chunks, finished, strict=True), readers)
        return self._batched(list(chunks), later[0])

    @staticmethod
    def _batched(chunks: list[Chunk], step: Identity) -> list[Chunk]:
        return in_batches(chunks, step.keying.batch_size) if step.keying.batch_size else chunks

    def of_step(self, step: Identity, chunks: list[Chunk]) -> StepPlan:
        removed = sorted(step.step.options.remove_columns), sorted(self.spec.options.remove_columns)
        form, withheld = (step is self.steps[-1], removed), self._withheld
        plan = find_stored(step, chunks, form, self.store, self.history, withheld)
        if plan.todo and step.step.functions:
            look_up(plan, self.store, self.history, withheld, self.executor, self._readable)
        return plan

    @cached_property
    def _withheld(self) -> Any:
        """The ids of the results that no row gets: those discarded, and those of appended rows."""
        retired = self.history.retired_ids
        return np.append(retired, self.appended.withheld) if self.appended else retired

    def columns_to_fill(self, plan: StepPlan) -> tuple[str, ...]:
        return columns_to_fill(plan, self.executor, self._readable)

    def input_digest(self, step: Identity) -> str:
        """Changes with the source, the earlier steps, and what those have read since the last publish."""
        before, store = self.steps[: step.position], self.store
        edited = {
            (name, own.digest_of(name))
            for own in before
            for saved in store.recent(own.fingerprint)
            if not store.is_published(saved)
            for name in own.changed(own.counted(saved.section.reads))
        }
        source = [chunk.content for chunk in self.source.chunks]
        return digest(source, [own.fingerprint for own in before], sorted(edited))

    def usual_cost(self, step: Identity) -> float | None:
        """The dollars a call of a step's stored results, or else of its latest earlier version's."""
        earlier = (self.store.recent(r.fingerprint) for r in self.history.of(step))
        for chunks in chain([self.store.everything(step.fingerprint)], earlier):
            if calls := sum(saved.section.calls for saved in chunks):
                today = cost_today(service, chunks) if (service := step.step.service) else None
                return today or sum(saved.section.cost for saved in chunks) / calls
        return None

    def _readable(self, chunk: Chunk) -> Chunk:
        return chunk.with_inputs(self.source.readable)

    def label(self, step: Identity, text: str, separator: str = ": ") -> str:
        """The text, after the step's name if the job has several."""
        return f"{step.step.name}{separator}{text}" if len(self.steps) > 1 else text

    def chunk_name(self, plan: StepPlan, number: int) -> str:
        return self.label(plan.identity, f"chunk {number}", " ")

    def task(self, plan: StepPlan, number: int) -> ChunkTask:
        chunk, name = self._readable(plan.chunks[number]), self.chunk_name(plan, number)
        hits = plan.hits.get(number, [])
        return ChunkTask(number, name, plan.keys[number], chunk, plan.indices[number], hits)

    def check_input(self) -> None:
        """Raise if a run must not start on this input."""
        self._refuse_own_export()
        self._find_gone_rows()

    def _refuse_own_export(self) -> None:
        """An export that was saved among the input would add its rows once more with every round."""
        if not any(map(RECEIPTS.fullmatch, self.job.files)):
            return
        from prefect_chunks.storage.export.receipts import exported_by

        files = [(own.folder, own.name, own.size) for own in self.inputs if own.folder]
        if 0 < len(found := list(exported_by(self.job.folder, files))) < len(files):
            raise UsageError(
                f"The source includes {found[0]}, which is an export of this job, so its rows would be "
                "there twice. Nothing was changed. Move that file, or narrow the source with a pattern."
            )

    def _find_gone_rows(self) -> None:
        """Raise unless the rows whose input has gone can stay, or few enough of them go."""
        job, options = self.job, self.spec.options
        if options.limit:
            return
        if self.spec.appends(job.history.head):
            claims = self._written[CLAIMS] = self._read(CLAIMS, dict[str, bytes]) or {}
            intact = self.store.inventory.intact
            self.appended = find_appended(job, self.origins, claims, intact, options.force)
            require_same_splits(self.appended, self.source.chunks)
        elif job.history.head and not options.force:
            shrinking.refuse_shrinking(job.folder, job.history.head, self.origins)

    @cached_property
    def _claims(self) -> dict[str, bytes]:
        """Worked out once, since a run that waits for a batch writes at every look at it."""
        assert self.appended
        return self.appended.claims_to_keep(self.store, [step.fingerprint for step in self.steps])

    def write(self) -> None:
        """Store what the next run should know, as far as it has changed."""
        if self.generation != self._started_generation:
            self.job.start_generation(self.generation, trial=bool(self.spec.options.limit))
            self._started_generation = self.generation
        records: dict[str, Any] = {PLAN: self.source.cache, DIGESTS: dict(self.known)}
        if self.appended:
            records[CLAIMS] = self._claims
        for name, value in records.items():
            if value != self._written[name]:
                self.job.folder.write(name, [to_checked_json(value)])
                self._written[name] = value
        self.write_history()

    def write_history(self) -> None:
        if self.history != self._written_history:
            self.history.write(self.job)
            self._written_history = copy.deepcopy(self.history)
