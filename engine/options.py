"""The options of a job, declared once for the flow, the UI's form and the command line."""

import os
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from prefect_chunks.storage.errors import UsageError

ESSENTIALS = {
    "source": "The input: a file, folder, glob or URL, such as s3://bucket/questions/*.jsonl.",
    "transform": "A function or a list of steps, as module:name or file.py:name. 'none' concatenates.",
    "output": "Where the dataset goes: a folder or URL, or a .parquet, .jsonl or .csv file.",
}
INHERITED = ("workers", "concurrency", "retries", "timeout")
"""The options that an explicit step takes from its job, unless it has its own."""
_OF_CALLS = ("batched", "batch_size", "batch_format", "independent", "input_columns")
OF_FUNCTIONS = (*_OF_CALLS, "with_indices", "gpus", "version", "depends_on")
"""The options of a job that describe only its plain functions."""
OF_STEPS = (*OF_FUNCTIONS, *INHERITED, "fn_kwargs", "remove_columns", "rate_limit")
_PERIODS = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60}
_PERIODS |= {"h": 3600, "hour": 3600, "d": 86400, "day": 86400}


def _option(default: Any, help: str, least: float | None = None) -> Any:
    about = {"help": help, "least": least}
    if isinstance(default, dict | list):
        return field(default_factory=type(default), metadata=about, repr=False)
    return field(default=default, metadata=about)


@dataclass
class Options:
    batched: bool = _option(False, "Call the transform with batches instead of single rows.")
    batch_size: int = _option(1000, "Rows a batch.", 1)
    batch_format: Literal["dict", "pandas", "arrow"] = _option(
        "dict", "What a batch is: a dict of lists, a DataFrame or an Arrow table."
    )
    independent: bool = _option(
        False,
        "Each row of a batch gives one row, whatever the others are: results are kept by row.",
    )
    input_columns: list[str] = _option([], "Columns whose values are the function's arguments.")
    with_indices: bool = _option(False, "Also pass the row's index, or a batch's list of indices.")
    fn_kwargs: dict[str, Any] = _option({}, "Extra keyword arguments for the transform.")
    remove_columns: list[str] = _option([], "Input columns to leave out of the output.")
    features: dict[str, Any] = _option({}, "Types for output columns by name, such as float32.")
    chunk_size: int | None = _option(None, "Rows a chunk. Automatic if not set.", 1)
    workers: int | None = _option(
        None, "Worker processes: one a core if not set. 0 uses the flow's own process.", 0
    )
    gpus: int | None = _option(None, "Show each worker one of this many GPUs, in turn.", 1)
    concurrency: int | None = _option(None, "Calls in flight, for work that waits on a service.", 1)
    retries: int | None = _option(
        None, "Repeats of a failed call. If not set, 0, or 5 for chat.", 0
    )
    timeout: float | None = _option(None, "Seconds after which an async call is given up.", 1e-6)
    rate_limit: str | None = _option(None, "The most calls for the whole run, such as 600/minute.")
    max_errors: int = _option(0, "Failed calls to set aside before the run fails.", 0)
    budget: float | None = _option(None, "Dollars at which this run stops and keeps its work.", 0.0)
    limit: int | None = _option(
        None, "Try only this many rows and publish nothing. The full run reuses the calls.", 1
    )
    version: str | None = _option(
        None, "Stands in for the hash of the transform's code: results are reused while it stays."
    )
    depends_on: list[str] = _option(
        [], "Files, folders or URLs that the function reads in a way that cannot be seen."
    )
    append: bool = _option(False, "Keep published rows whose input has gone, as from an inbox.")
    refresh: bool = _option(False, "Compute every row again, although results are stored.")
    force: bool = _option(False, "Publish even if more than half of the previous input has gone.")
    checkpoints: str | None = _option(None, "A folder or URL for checkpoints, if not the output.")
    keep_checkpoints: bool = _option(False, "Leave the checkpoints after a successful run.")
    keep_versions: int = _option(2, "How many published versions to keep.", 1)
    keep_results: float = _option(30, "Days to keep results that no kept version uses.", 0.0)
    format: str | None = _option(None, "The input's format, if its extension does not tell.")
    read_options: dict[str, Any] = _option({}, "How to read the input: delimiter, encoding, types.")
    storage_options: dict[str, Any] = _option({}, "fsspec options, such as endpoint_url.")
    credentials: str | None = _option(
        None, "The name of a Prefect block with storage keys, such as aws-credentials/prod."
    )
    source_storage_options: dict[str, Any] = _option(
        {}, "fsspec options for the source, if they differ from the output's."
    )
    source_credentials: str | None = _option(
        None, "The Prefect block with keys for the source, if they differ from the output's."
    )
    cluster: str | None = _option(None, "A Dask (tcp://...) or Ray (ray://...) cluster to run on.")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, least = getattr(self, option.name), option.metadata["least"]
            if value is None and callable(option.default_factory):
                setattr(self, option.name, option.default_factory())
            elif least is not None and not (value is None and option.default is None):
                kind = int if isinstance(least, int) else float
                if not hasattr(value, "__index__" if kind is int else "__float__") or value < least:
                    wanted = (
                        f"a whole number from {least}" if kind is int else f"at least {least:g}"
                    )
                    raise UsageError(f"{option.name} must be {wanted}, not {value!r}.")
                setattr(self, option.name, kind(value))
        if self.batch_format not in ("dict", "pandas", "arrow"):
            raise UsageError(f"batch_format is dict, pandas or arrow, not {self.batch_format!r}.")
        if self.batch_format != "dict" and not self.batched:
            raise UsageError(f"batch_format={self.batch_format!r} needs batched=True.")
        if self.independent and not self.batched:
            raise UsageError("independent=True needs batched=True. Single rows are independent.")
        for name in ("remove_columns", "input_columns", "depends_on"):
            given = getattr(self, name)
            items = [given] if isinstance(given, str | os.PathLike) else given
            setattr(self, name, [os.fspath(i) if isinstance(i, os.PathLike) else i for i in items])
        self.checkpoints = os.fspath(self.checkpoints) if self.checkpoints else None
        self.version = None if self.version in (None, "") else str(self.version)
        parse_rate(self.rate_limit)


def parse_rate(text: str | None) -> tuple[float, float] | None:
    """`"600/minute"` as calls and seconds."""
    if text in (None, ""):
        return None
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:/|per)\s*(\d*)\s*([a-z]+)\s*", str(text).lower())
    period = match and _PERIODS.get(match[3], _PERIODS.get(match[3].removesuffix("s")))
    if not match or not period or not float(match[1]) or match[3] == "ms":
        raise UsageError(f"rate_limit is like '600/minute' or '10/second', not {text!r}.")
    return float(match[1]), period * float(match[2] or 1)
