"""`StepCheckpoints`: a model's saved states, by training step.

Older checkpoints are deleted only after a new one is whole, and only if every file is as we saved
it. What another program wrote is listed, but never replaced, counted or deleted.
"""

import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from prefect_chunks.storage import retention
from prefect_chunks.storage.errors import ChunksError, UsageError
from prefect_chunks.storage.folder import Folder, Url, open_folder
from prefect_chunks.storage.step_folder import Listing, Name, Record, StepFolder

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class StepCheckpoint:
    step: int
    path: str
    """A local path or a URL."""
    timestamp: datetime | None
    """The one in the name, in UTC."""
    _folder: Folder = field(repr=False, compare=False)

    @contextmanager
    def local(self) -> Iterator[Path]:
        """A local path to the checkpoint. A remote one is downloaded for the block."""
        if self._folder.is_local:
            yield Path(self.path)
            return
        name = self.path.rpartition("/")[2]
        files = [f"{name}/{inner}" for inner in self._folder.sub(name).list()] or [name]
        with tempfile.TemporaryDirectory(prefix="prefect-chunks-") as scratch:
            local = open_folder(scratch)
            self._folder.each(lambda file: local.copy(self._folder, file, file), files)
            yield Path(scratch, name)


class StepCheckpoints:
    """Checkpoints named `checkpoint_<step>[_<YYYYMMDD_HHMMSS>]<suffix>` in one folder.

    Args:
        url: The folder, on local disk or S3.
        keep: How many of the highest steps to keep. By default nothing is deleted.
        keep_best: Also keep this many, by the lowest (`mode="min"`) or highest `metric`.
        keep_every: Also keep each step that is a multiple of this.
        timestamp: Put the time in every name.
    """

    def __init__(
        self,
        url: Url,
        keep: int | None = None,
        suffix: str = ".mdl",
        *,
        keep_best: int | None = None,
        metric: str | None = None,
        mode: Literal["min", "max"] = "min",
        keep_every: int | None = None,
        timestamp: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        for option, count in {
            "keep": keep,
            "keep_best": keep_best,
            "keep_every": keep_every,
        }.items():
            if count is not None:
                retention.require_keep(option, count)
        if keep is None and (keep_best or keep_every):
            raise UsageError(
                "keep_best and keep_every add to keep, and without keep nothing is deleted. "
                "Give keep too, such as keep=1."
            )
        if keep_best and not metric:
            raise UsageError("keep_best needs the name of a metric, such as metric='loss'.")
        if mode not in ("min", "max"):
            raise UsageError(f"mode={mode!r} is unknown. Use 'min' or 'max'.")
        if "/" in suffix or suffix[:1].isdigit():
            raise UsageError(f"suffix={suffix!r} may not hold a slash or begin with a digit.")
        self._stored = StepFolder(open_folder(url, storage_options), suffix)
        self._keep, self._keep_best, self._keep_every = keep, keep_best, keep_every
        self._metric, self._mode, self._timestamp = metric, mode, timestamp

    @contextmanager
    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Iterator[Path]:
        """Yield a local path at which to write one file or one folder.

        It becomes the step's checkpoint when the block ends. After an exception or a kill there is
        none, and an earlier checkpoint of the same step is still there.
        """
        if not isinstance(step, Integral) or step < 0:
            raise UsageError(f"The step {step!r} must be a whole number from 0 up.")
        encoded = self._encoded(metrics or {})
        self._stored.clear_staging()
        with self._stored.staging() as staging:
            path = staging / self._stored.name(int(step)).text
            yield path
            written = sorted(os.listdir(staging))
            if written != [path.name] or not open_folder(staging).list():
                raise UsageError(
                    f"Step {step} was not saved: the block must write a file, or a folder with "
                    f"files, at exactly the path it was given, {path.name}. It wrote "
                    f"{written or 'nothing'}. For several files, make that path a folder."
                )
            if link := next(filter(Path.is_symlink, staging.rglob("*")), None):
                raise UsageError(
                    f"Step {step} was not saved: {link.name} is a link, and what it points to "
                    "could change. Copy the file instead."
                )
            saved = self._stored.commit(path, int(step), self._timestamp, encoded)
        _or_warn(partial(self._prune, saved))

    def list(self) -> list[StepCheckpoint]:
        """The whole checkpoints, by step and then by the timestamp in the name."""
        return [self._entry(name) for name in self._stored.listing().files]

    def latest(self) -> StepCheckpoint | None:
        """The checkpoint of the highest step, or None if there is none."""
        return next(reversed(self.list()), None)

    def best(self) -> StepCheckpoint | None:
        """The checkpoint with the best `metric`, or None if none has it."""
        if not self._metric:
            raise UsageError("best() needs a metric: pass StepCheckpoints(..., metric='loss').")
        found = self._best(self._own(self._stored.listing()), 1)
        return self._entry(found[0]) if found else None

    def metrics(self) -> "pd.DataFrame":
        """A row for each step saved with metrics. `path` is missing where it has been deleted."""
        import pandas as pd

        listing = self._stored.listing()
        rows: dict[int, dict[str, Any]] = {}
        hidden = set(listing.pending.values()) - set(listing.files)
        names = [name for name in listing.records if name not in hidden]
        for name, record in self._records(names).items():
            rows.pop(name.step, None)  # The step was saved again.
            if values := json.loads(record.metrics):
                path = self._stored.folder.path(name.text) if name in listing.files else None
                rows[name.step] = {"step": name.step, **values, "path": path}
        frame = pd.DataFrame(rows.values(), columns=None if rows else ["step", "path"])
        return frame[[*frame.columns.drop("path"), "path"]]

    def _entry(self, name: Name) -> StepCheckpoint:
        folder = self._stored.folder
        return StepCheckpoint(name.step, folder.path(name.text), name.time, folder)

    def _encoded(self, metrics: Mapping[str, Any]) -> str:
        if self._keep_best and metrics and self._metric not in metrics:
            raise UsageError(
                f"The metrics {[*metrics]} lack {self._metric!r}, by which the best checkpoints "
                f"are kept. Nothing was saved. Add it, as None if this step did not measure it."
            )
        values = {}
        for name, value in metrics.items():
            with suppress(AttributeError, ValueError, RuntimeError):
                value = value.item()  # A NumPy scalar, or a tensor of one element.
            kinds = int | float | None if name == self._metric else int | float | str | None
            if name in ("step", "path") or not isinstance(value, kinds):
                raise UsageError(
                    f"The metric {name!r} is a {type(value).__name__}. Nothing was saved. Metrics "
                    "are single numbers, under names other than 'step' and 'path'."
                )
            values[str(name)] = value
        return json.dumps(values)

    def _records(self, names: Sequence[Name]) -> dict[Name, Record]:
        records = self._stored.folder.each(self._stored.record, names)
        return {name: record for name, record in zip(names, records, strict=True) if record}

    def _own(self, listing: Listing, step: int | None = None) -> dict[Name, Record]:
        """The checkpoints that are still as we saved them, in order; with `step`, only its."""
        names = [n for n in listing.records if n in listing.files and step in (None, n.step)]
        records = self._records(names)
        return {name: r for name, r in records.items() if r.stamps == listing.files[name]}

    def _best(self, own: Mapping[Name, Record], count: int) -> Sequence[Name]:
        def score(name: Name) -> Any:
            return json.loads(own[name].metrics).get(self._metric)

        return retention.best(own, count, score, self._mode)

    def _prune(self, saved: Name) -> None:
        for name, marker in self._stored.leftovers():
            _or_warn(partial(self._stored.clear, name, marker))
        listing = self._stored.listing()
        own = self._own(listing, None if self._keep else saved.step)
        own = {name: own[name] for name in own if name not in listing.pending.values()}
        newest = {name: own[name] for name in {name.step: name for name in own}.values()}
        kept = {
            saved,
            *retention.highest(newest, self._keep or len(newest), lambda name: name.order),
            *self._best(newest, self._keep_best or 0),
            *(name for name in newest if self._keep_every and name.step % self._keep_every == 0),
        }
        for name, record in own.items():
            if name not in kept:
                _or_warn(partial(self._stored.delete, name, record.stamps, name in newest))


def _or_warn(clean_up: Callable[[], None]) -> None:
    try:
        clean_up()
    except ChunksError as error:
        warnings.warn(
            f"The checkpoint was saved, but older files could not be deleted. The next save tries "
            f"again. {error}",
            RuntimeWarning,
            stacklevel=4,
        )
