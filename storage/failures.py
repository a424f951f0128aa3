"""The rows that `max_errors` set aside, as ledgers hold them."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec
import pyarrow as pa

from prefect_chunks.storage.access import job_folder
from prefect_chunks.storage.folder import Url
from prefect_chunks.storage.ledger import Failure, Ledger
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.versions import read_manifest

if TYPE_CHECKING:
    from datasets import Dataset


def failures_in(chunks: Iterable[StoredChunk]) -> Iterable[Failure]:
    for saved in chunks:
        if saved.section.errors:
            yield from Ledger.read(saved).failures


def load_errors(
    url: Url, version: int | None = None, *, storage_options: Mapping[str, Any] | None = None
) -> "Dataset":
    """The rows that `max_errors` set aside: `place`, `error`, `input` (JSON), `traceback`, `step`."""
    folder = job_folder(url, storage_options)
    return failures_as_dataset(failures_in(read_manifest(folder, version).results(folder)))


def failures_as_dataset(failures: Iterable[Failure]) -> "Dataset":
    from datasets import Dataset

    schema = pa.schema([(name, pa.large_string()) for name in Failure.__struct_fields__])
    return Dataset(pa.Table.from_pylist(msgspec.to_builtins(list(failures)), schema))
