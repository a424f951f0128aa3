"""What to say about an option that we do not have, above all those of `datasets.Dataset.map`."""

from collections.abc import Collection, Iterable
from dataclasses import fields
from difflib import get_close_matches

from prefect_chunks.engine.options import Options
from prefect_chunks.storage.errors import UsageError

_OF_JOBS = [option.name for option in fields(Options)]
_INSTEAD = {
    "function": "Pass the function as transform, the second argument",
    "num_proc": "Use workers, which is one a core by default",
    "desc": "Progress shows the step's name: use step(function, name=...)",
    "with_rank": "Use gpus=N, which shows each worker one GPU, so that its device is always 'cuda'",
    "drop_last_batch": "Return [] for a batch that is shorter than batch_size",
    "keep_in_memory": "Use an output such as 'memory://name'",
    "load_from_cache_file": "Stored results are reused unless refresh=True",
    "cache_file_name": "Results are stored in output, the third argument",
    "suffix_template": "The files in output are named for you; `prefect-chunks export` writes shards",
    "writer_batch_size": "Use chunk_size, the rows that are held and written together",
    "new_fingerprint": "Use version, which stands in for the hash of the code",
    "disable_nullable": "Every column may hold nulls; features sets the types",
    "try_original_type": "A replaced column keeps its type if no value changes; features sets another",
    "on_mixed_types": "Use features={name: datasets.Json()} for a column of mixed types",
}


def require_known(given: Iterable[str], known: Collection[str] = _OF_JOBS) -> None:
    """Raise a `UsageError` for the first option that is not `known`, which names the one to use."""
    for name in given:
        if name in known:
            continue
        if name in _INSTEAD:
            raise UsageError(f"{name} is an option of datasets.map only. {_INSTEAD[name]}.")
        if name in _OF_JOBS:
            raise UsageError(f"A step has no option {name!r}. Give it to the job.")
        (nearest,) = get_close_matches(name, known, n=1, cutoff=0)
        raise UsageError(f"There is no option {name!r}. The nearest is {nearest!r}.")
