"""A job as the user asked for it, checked and with its defaults settled. Nothing is written here."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from prefect_chunks.engine.options import Options
from prefect_chunks.engine.transform.drift import undrifted
from prefect_chunks.engine.transform.steps import Step, resolve
from prefect_chunks.engine.transform.version import Recipe, recipe_of
from prefect_chunks.sources.listing import is_paths, list_inputs
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.access import chooser, options_for
from prefect_chunks.storage.cleanup import SCRATCH
from prefect_chunks.storage.columns.features import as_json
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Folder, open_folder, open_parent
from prefect_chunks.storage.job import MARKER
from prefect_chunks.storage.redact import secrets_in
from prefect_chunks.storage.sealed import digest
from prefect_chunks.storage.versions import GENERATION_PART, is_export, job_folder

ASYNC_CONCURRENCY = 16


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _concurrency(options: Options, steps: list[Step]) -> int | None:
    waits = any(step.waits for step in steps)
    return options.concurrency or (ASYNC_CONCURRENCY if waits else None)


def worker_count(options: Options, steps: list[Step]) -> int:
    concurrency = _concurrency(options, steps)
    if options.workers is not None:
        return min(options.workers, concurrency or options.workers)
    return 0 if concurrency else 1 if any(step.is_class for step in steps) else cores()


@dataclass(repr=False)
class Request:
    source: Any
    steps: list[Step]
    output: str
    options: Options

    @classmethod
    def of(cls, source: Any, transform: Any, output: Any, options: Options) -> "Request":
        features = as_json(options.features) if len(options.features) else {}
        steps = resolve(transform, options.fn_kwargs)
        return cls(source, steps, os.fspath(output), replace(options, features=features))

    @cached_property
    def folder(self) -> Folder:
        places = [self.output, self.options.checkpoints]
        own = options_for(self.output, self.options.storage_options, places, self._paths)
        return job_folder(self.output, own)

    @property
    def _paths(self) -> list[Any]:
        several = isinstance(self.source, list | tuple)
        return [] if not self.names_files else list(self.source) if several else [self.source]

    @property
    def is_export(self) -> bool:
        return is_export(self.output)

    def refuse_foreign_export(self) -> None:
        """Before any call: a file that has no job beside it cannot be ours to replace."""
        parent, name = open_parent(self.output, self.folder.options)
        if self.is_export and parent.stat(name) and not self.folder.stat(MARKER):
            raise UsageError(
                f"{parent.place(name)} is a file that prefect-chunks did not write. Nothing was "
                "changed. Move it, or choose another output."
            )

    @property
    def functions(self) -> list[Callable[..., Any]]:
        return [step.function for step in self.steps]

    @cached_property
    def secrets(self) -> frozenset[str]:
        return frozenset(
            [*secrets_in([vars(self.options), self._places]), *self.raw_recipe.secrets]
        )

    @cached_property
    def _places(self) -> list[Any]:
        return [self.output, self.options.checkpoints, self.source if self.names_files else None]

    @cached_property
    def names_files(self) -> bool:
        return is_paths(self.source)

    @cached_property
    def raw_recipe(self) -> Recipe:
        return recipe_of(self.functions, self.options.fn_kwargs)

    @cached_property
    def recipe(self) -> Recipe:
        return undrifted(self.raw_recipe, self.functions)

    @property
    def code_version(self) -> str:
        """The value of `version` that stands for this run's code."""
        return self.options.version or self.recipe.code_version

    def parts(self, generation: str) -> dict[str, str]:
        """All that a call's result depends on, other than its input, by name."""
        options = self.options
        batching = ("batched", "batch_size", "batch_format") if options.batched else ("batched",)
        return {
            **self.recipe.arguments,
            **{name: str(getattr(options, name)) for name in batching},
            "version": self.code_version,
            GENERATION_PART: generation,
        }

    def work(self, generation: str) -> str:
        return digest(self.parts(generation))

    @property
    def concurrency(self) -> int | None:
        return _concurrency(self.options, self.steps)

    def workers(self) -> int:
        if "memory://" in str(self._places):
            return 0  # No other process can see it.
        return worker_count(self.options, self.steps)

    def list_inputs(self) -> list[Input]:
        options = self.options
        own = [
            self.folder,
            open_folder(self.output),
            open_folder(options.checkpoints or self.output),
        ]
        places = [] if options.source_storage_options else [self.output, options.checkpoints]
        given = options.source_storage_options or options.storage_options
        return list_inputs(
            self.source,
            format=options.format or None,
            read_options=options.read_options,
            options_of=chooser(given, places, self._paths),
            exclude=[folder.url for folder in own],
        )

    def local_scratch(self, checkpoints: Folder) -> Folder:
        """A local folder for unpacked input and downloads, which the job's next run also cleans."""
        if checkpoints.is_local:
            return checkpoints.sub(SCRATCH)
        name = f"prefect-chunks-{os.getuid()}-{digest(str(self.folder))}"
        return open_folder(os.path.join(tempfile.gettempdir(), name))
