"""What tells a step's results from those of any other: its code, its options and what it read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.engine.fingerprint.digests import Digests
from prefect_chunks.engine.fingerprint.reads import is_declared
from prefect_chunks.engine.fingerprint.scope import Scope
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.steps.definition import Step
from prefect_chunks.engine.steps.keys import Keying
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.checksums import digest


@dataclass(repr=False, eq=False)
class Identity:
    step: Step
    position: int
    following: int
    """How many steps of the job come before it, and after it."""
    code: Fingerprint
    keying: Keying
    digests: Digests
    settings: dict[str, str]
    """The options that shape results, by name."""
    fingerprint: str = ""
    beside: dict[str, str] = field(default_factory=dict)
    """The job's other steps, by name, with their fingerprints."""
    _now: dict[str, str] = field(default_factory=dict)

    @property
    def pinned(self) -> str | None:
        return self.step.options.version

    @property
    def code_version(self) -> str:
        """The value of `version` that stands for the step's code."""
        return self.pinned or self.code.code_version

    def digest_of(self, name: str) -> str:
        """What a file or variable held when this run first asked."""
        if name not in self._now:
            self._now[name] = self.digests.of(name)
        return self._now[name]

    def changed(self, reads: Mapping[str, str]) -> list[str]:
        return [name for name, found in reads.items() if self.digest_of(name) != found]

    def counted(self, reads: Mapping[str, str]) -> dict[str, str]:
        """Those of a step's reads that its results depend on. `version` stands in for most."""
        return {
            name: found
            for name, found in reads.items()
            if is_declared(name) or not (self.pinned or self.digests.is_written(name))
        }


def identify(
    spec: JobSpec, inputs: Sequence[Input], generation: str, known: dict[str, tuple[str, str]]
) -> list[Identity]:
    """`known` is the job's cache of the digests of files, to which more are added."""
    files = [
        found.folder.path(found.name) for found in inputs if found.folder and found.folder.is_local
    ]
    ignored = [*files, *(folder.url for folder in spec.own_folders if folder.is_local)]
    identities = []
    for position, (step, code) in enumerate(zip(spec.steps, spec.fingerprints, strict=True)):
        options, keying = step.options, Keying.of(step)
        scope = Scope(code, options.depends_on, ignored, spec.options.storage_options)
        digests = Digests(scope, known)
        settings: dict[str, Any] = {
            "batched": options.batched,
            "batch_size": keying.batch_size,
            "batch_format": options.batch_format,
            "input_columns": [] if step.service else options.input_columns,
            "with_indices": options.with_indices,
            "depends_on": sorted(scope.declared),
        }
        following, texts = len(spec.steps) - position - 1, {k: str(v) for k, v in settings.items()}
        identity = Identity(step, position, following, code, keying, digests, texts)
        values = identity.code_version, code.arguments_version, list(settings.values()), generation
        identity.fingerprint = digest(values)
        identities.append(identity)
    return identities
