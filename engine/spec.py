"""A job as the user asked for it, checked and with its defaults settled. Nothing is written here.

A plain job over files gets this far without importing Arrow, which `unchanged` relies on.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.engine.options import Options
from prefect_chunks.engine.steps.definition import Step, resolve
from prefect_chunks.engine.steps.importing import require_not_loading
from prefect_chunks.sources.listing import list_inputs, paths_of, peeked
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.access import chooser, is_export, job_folder, options_for
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import NoFilesError, NotPublishedError, UsageError
from prefect_chunks.storage.folder import Folder, open_folder, open_parent
from prefect_chunks.storage.names import MARKER, SCRATCH
from prefect_chunks.storage.redact import secrets_in

if TYPE_CHECKING:
    from prefect_chunks.storage.versions import Manifest


@dataclass(repr=False)
class JobSpec:
    source: Any
    steps: list[Step]
    fingerprints: list[Fingerprint]
    """Of each step, all taken before any call can change a value."""
    output: str
    options: Options

    @classmethod
    def of(cls, source: Any, transform: Any, output: Any, options: Options) -> "JobSpec":
        require_not_loading()
        features = {}
        if len(options.features):
            from prefect_chunks.storage.columns.features import as_json

            features = as_json(options.features)
        steps = resolve(transform, options)
        codes = [Fingerprint(step.calls, step.kwargs) for step in steps]
        steps = [
            replace(step, in_order=bool(code.carried) and not step.options.independent)
            for step, code in zip(steps, codes, strict=True)
        ]
        source = peeked(source) if isinstance(source, Iterator) else source
        return cls(source, steps, codes, os.fspath(output), replace(options, features=features))

    @cached_property
    def folder(self) -> Folder:
        places = [self.output, self.options.checkpoints]
        own = options_for(self.output, self.options.storage_options, places, self.paths)
        return job_folder(self.output, own)

    @cached_property
    def paths(self) -> list[Any]:
        """Of the source. Empty if that holds rows."""
        return paths_of(self.source)

    @property
    def is_export(self) -> bool:
        return is_export(self.output)

    @property
    def is_in_memory_storage(self) -> bool:
        """Whether it uses `memory://`, which no other process can see."""
        return "memory://" in str([self.output, self.options.checkpoints, self.paths])

    @cached_property
    def secrets(self) -> frozenset[str]:
        given = [vars(self.options), self.output, self.paths, [s.given for s in self.steps]]
        found = [own.secrets for own in self.fingerprints] + [set(s.secrets) for s in self.steps]
        return frozenset(secrets_in(given)).union(*found)

    def refuse_foreign_export(self) -> None:
        """Before any call: a file that has no job beside it cannot be ours to replace."""
        parent, name = open_parent(self.output, self.folder.options)
        if self.is_export and parent.stat(name) and not self.folder.stat(MARKER):
            raise UsageError(
                f"{parent.place(name)} is a file that prefect-chunks did not write. Nothing was "
                "changed. Move it, or choose another output."
            )

    @property
    def own_folders(self) -> list[Folder]:
        """Where the job writes."""
        others = self.output, self.options.checkpoints or self.output
        return [self.folder, *map(open_folder, others)]

    def appends(self, head: "Manifest | None") -> bool:
        """A job that has appended goes on doing so, unless `force` comes without `append`."""
        return self.options.append or bool(head and head.append and not self.options.force)

    @cached_property
    def inputs(self) -> list[Input]:
        """As they were when first listed. A generator gives its rows only once."""
        return self.list_inputs()

    def list_inputs(self) -> list[Input]:
        """Once a job that appends has a version, its source may match no file."""
        try:
            return self._list_inputs(missing_ok=False)
        except NoFilesError:
            from prefect_chunks.storage.versions import read_manifest

            with suppress(NotPublishedError):
                if not self.options.limit and self.appends(read_manifest(self.folder)):
                    return self._list_inputs(missing_ok=True) or list_inputs([])
            raise

    def _list_inputs(self, missing_ok: bool) -> list[Input]:
        options, first = self.options, self.steps[0].options
        whole = first.batch_size if first.batched and not first.independent else 1
        places = [] if options.source_storage_options else [self.output, options.checkpoints]
        given = options.source_storage_options or options.storage_options
        return list_inputs(
            self.source,
            format=options.format or None,
            read_options=options.read_options,
            options_of=chooser(given, places, self.paths),
            exclude=[folder.url for folder in self.own_folders],
            limit=options.limit and -(-options.limit // whole) * whole,
            batch_format=first.batch_format if self.steps[0].functions else None,
            missing_ok=missing_ok,
        )

    def local_scratch(self, checkpoints: Folder) -> Folder:
        """A local folder for unpacked input and downloads, which the job's next run also cleans."""
        if checkpoints.is_local:
            return checkpoints.sub(SCRATCH)
        name = f"prefect-chunks-{os.getuid()}-{digest(str(self.folder))}"
        return open_folder(os.path.join(tempfile.gettempdir(), name))
