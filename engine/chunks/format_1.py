"""Taking over the calls that format 1 stored.

Its hash of the code cannot be computed any more, so a run cannot tell whether those calls are of
today's code. It stops until the user says so with `accept`, and then finds them by their old keys.
"""

import shlex
from typing import Any

import xxhash

from prefect_chunks.engine.chunks.rows import Rows, SourceRows
from prefect_chunks.engine.steps.keys import Keying
from prefect_chunks.sources.blobs import pickled, pickled_rows
from prefect_chunks.sources.records import Malformed, Parsed
from prefect_chunks.storage.checksums import digest, read_cache
from prefect_chunks.storage.errors import UpgradeError
from prefect_chunks.storage.job import CHECKPOINT, Job
from prefect_chunks.storage.kept import chunks_in
from prefect_chunks.storage.versions import PLAN


def latest_fingerprint(job: Job) -> str | None:
    """Of the code that last made calls for this job, if it stored them in format 1."""
    files = [file for file in job.pending.items() if CHECKPOINT.fullmatch(file[0])]
    one_of_each = {name.split("-")[1]: (name, stat) for name, stat in files}
    head = job.history.head
    sections = [*(head.sections if head else ())]
    sections += [saved.section for saved in chunks_in(job.checkpoints, one_of_each.values())]
    found = [s.fingerprint for s in sections if s.format == 1 and (s.calls or not head)]
    if not found:
        return None
    parts = (read_cache(job.folder, PLAN, dict[str, Any]) or {}).get("recipe", {})
    hashed = {
        name: part for name, part in parts.items() if not name.startswith(("code: ", "columns: "))
    }
    return digest(hashed) if digest(hashed) in found else found[0]


def keys(rows: Rows, keying: Keying) -> list[bytes]:
    """The keys that format 1 gave a batch, or each of these rows."""
    if isinstance(rows, SourceRows):  # Format 1 read no partitions and no pandas index.
        rows = SourceRows([records.without_added() for records in rows.records])
        if keying.batch_size and len(rows.records) == 1:
            return [rows.records[0].key()]
    values = [row for row in rows.dicts(None) if type(row) is not Malformed or keying.batch_size]
    if keying.batch_size:
        return [Parsed.of(values, str).key()]
    blobs = (pickled_rows if rows.holds_objects else pickled)(values)
    return list(map(xxhash.xxh3_128_digest, blobs))


def stop(output: str) -> UpgradeError:
    return UpgradeError(
        f"{output} holds calls that an earlier release stored, and this one cannot tell whether "
        "today's code made them. No call was made and nothing was changed. If the code is the same, "
        f"keep them with `prefect-chunks accept {shlex.quote(output)}` or accept(output), and run "
        "again. To compute everything anew, pass refresh=True."
    )
