"""What each command does. A function returns the exit code, or None for success."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, fields
from itertools import islice
from typing import Any

import msgspec

from prefect_chunks.display import print_fields, print_json, print_rows, print_table
from prefect_chunks.engine.options import Options
from prefect_chunks.storage.access import is_export, job_folder
from prefect_chunks.storage.cleanup import find_garbage, keep_results_of, remove
from prefect_chunks.storage.columns.showing import rows_to_show
from prefect_chunks.storage.columns.tables import concat, conform
from prefect_chunks.storage.diff import diff as diff_of
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.job import open_job
from prefect_chunks.storage.kept import kept_files
from prefect_chunks.storage.partial import saved_rows
from prefect_chunks.storage.pending import UNUSED
from prefect_chunks.storage.publish import roll_back
from prefect_chunks.storage.status import find_job
from prefect_chunks.storage.status import status as status_of
from prefect_chunks.storage.status import verify as find_damage
from prefect_chunks.storage.versions import read_manifest
from prefect_chunks.storage.wording import counted


def _given(arguments: Namespace) -> dict[str, Any]:
    return {f.name: getattr(arguments, f.name) for f in fields(Options) if f.name in arguments}


def _job_arguments(arguments: Namespace) -> dict[str, Any]:
    source = arguments.source[0] if len(arguments.source) == 1 else arguments.source
    essentials = {"source": source, "transform": arguments.transform, "output": arguments.output}
    return essentials | _given(arguments)


def _options(arguments: Namespace) -> Options:
    options = Options(**_given(arguments))
    if not (options.credentials or options.source_credentials):
        return options
    from prefect_chunks.flows.credentials import with_credentials

    return with_credentials(options)


def _folder(arguments: Namespace) -> Folder:
    return job_folder(arguments.output, _options(arguments).storage_options)


def _access(arguments: Namespace) -> dict[str, Any]:
    options = _options(arguments)
    return {"storage_options": options.storage_options, "checkpoints": options.checkpoints}


def _print(arguments: Namespace, values: dict[str, Any]) -> None:
    (print_json if arguments.json else print_fields)(values)


def _say(message: str) -> None:
    print(message, file=sys.stderr)


def run(arguments: Namespace) -> None:
    if arguments.direct:
        from prefect_chunks.direct import map_direct

        result = map_direct(**_job_arguments(arguments))
    else:
        from prefect_chunks.deployments.serving import map_chunks
        from prefect_chunks.flows.quiet import plain_console

        plain_console()
        result = map_chunks(**_job_arguments(arguments))
    values = {f.name: getattr(result, f.name) for f in fields(result) if f.repr}
    values["steps"] = {name: asdict(counts) for name, counts in result.steps.items()}
    if result.version is None:
        table = concat([saved.table() for saved in result._access.trial[-1]])
        values["trial"] = rows_to_show(table.slice(0, min(result.rows, 100)))
    if arguments.json:
        print_json(values)
    else:
        print_rows(values.get("trial", []))


def serve(arguments: Namespace) -> None:
    from prefect_chunks.deployments.serving import serve_job

    name = arguments.name or arguments.output.rstrip("/").rpartition("/")[2]
    serve_job(name, _job_arguments(arguments), arguments.cron, arguments.interval)


def plan(arguments: Namespace) -> None:
    from prefect_chunks.engine.dry_run import plan as dry_run

    options: dict[str, Any] = vars(_options(arguments)) | {
        "credentials": None,
        "source_credentials": None,
    }
    found = asdict(dry_run(**_job_arguments(arguments) | options))
    if arguments.json:
        return print_json(found)
    steps, exact = found.pop("steps"), found.pop("exact")
    print_fields(found)
    if len(steps) > 1:
        print()
        rows = (
            [name, f"{own['calls']:,}", f"{own['calls_reused']:,}"] for name, own in steps.items()
        )
        print_table(["step", "calls", "calls reused"], rows)
    if not exact:
        print("After the first step with calls to make, the counts are estimates.")


def accept(arguments: Namespace) -> None:
    from prefect_chunks.engine import corrections

    step, cancel = arguments.step, arguments.cancel
    corrections.accept(arguments.output, step, cancel=cancel, **_access(arguments))
    if arguments.json:
        return print_json({"step": step})
    if cancel:
        return print(f"The next run accepts nothing{f' for {step}' if step else ''}.")
    print(
        f"The next run keeps the latest results of {step or 'the step that has changed'}, "
        "whatever is edited until then."
    )


def redo(arguments: Namespace) -> None:
    from prefect_chunks.engine import corrections

    conditions = list(map(_condition, arguments.where))
    where = (lambda row: all(holds(row) for holds in conditions)) if conditions else None
    chosen = {"errors": arguments.errors, "step": arguments.step}
    count = corrections.redo(arguments.output, where, **chosen, **_access(arguments))
    if arguments.json:
        return print_json({"discarded": count})
    discarded = f"Discarded {counted(count, 'result')}, which the next run calls for."
    print(discarded if count else "No row that has input matches, so nothing was discarded.")


def _condition(text: str) -> Callable[[dict[str, Any]], Any]:
    from prefect_chunks.engine.steps.importing import imported

    column, equals, value = text.partition("=")
    if not (equals or ":" in text):
        raise UsageError(f"--where is like COLUMN=VALUE or file.py:function, not {text!r}.")

    def is_equal(row: dict[str, Any]) -> bool:
        if column not in row:
            raise UsageError(f"--where names {column!r}, but the columns are {list(row)}.")
        found = row[column]
        if isinstance(found, str):
            return value == found
        return value.removeprefix("=") in (json.dumps(found, default=str), str(found))

    condition: Callable[[dict[str, Any]], Any] = is_equal if equals else imported(text)
    return condition


def status(arguments: Namespace) -> None:
    _print(arguments, asdict(status_of(arguments.output, **_access(arguments))))


def show(arguments: Namespace) -> None:
    from prefect_chunks.storage.failures import failures_in

    folder, count = _folder(arguments), max(0, arguments.rows)
    if arguments.partial and _show_partial(arguments, count):
        return None
    manifest = read_manifest(folder, arguments.number)
    if arguments.errors:
        failures = failures_in(manifest.results(folder))
        found = msgspec.to_builtins(list(failures if arguments.json else islice(failures, count)))
        if arguments.json:
            return print_json(found)
        print(f"Version {manifest.version} has {manifest.total('errors'):,} rows set aside.")
        print_rows([{k: v for k, v in row.items() if k != "traceback"} for row in found])
        return _say_rest(manifest.total("errors") - len(found))
    rows: list[dict[str, Any]] = []
    for saved in manifest.saved(folder):
        if len(rows) < count and saved.section.rows:
            rows += rows_to_show(
                conform(saved.table().slice(0, count - len(rows)), manifest.schema)
            )
    _show(arguments, manifest.version, manifest.total("rows"), manifest.schema, rows)


def _show(arguments: Namespace, version: int | None, total: int, fields: Any, rows: Any) -> None:
    schema = {field.name: str(field.type) for field in fields}
    if arguments.json:
        return print_json({"version": version, "rows": total, "schema": schema, "first_rows": rows})
    title = f"Version {version}" if version else "Saved by an unfinished run"
    print(f"{title}: {counted(total, 'row')}\n")
    print_table(["column", "type"], schema.items())
    print()
    print_rows(rows)


def _show_partial(arguments: Namespace, count: int) -> bool:
    """Returns whether there is an unfinished run to show."""
    if arguments.errors or arguments.number is not None:
        raise UsageError("--partial shows saved rows. It goes with neither --errors nor --version.")
    if not (tables := saved_rows(find_job(arguments.output, **_access(arguments)))):
        return False
    table = concat([table for _, table in tables])
    _show(arguments, None, len(table), table.schema, rows_to_show(table.slice(0, count)))
    return True


def diff(arguments: Namespace) -> None:
    folder = _folder(arguments)
    version = read_manifest(folder, arguments.number).version
    since = version - 1 if arguments.since is None else arguments.since
    access: dict[str, Any] = {"version": version, "storage_options": folder.options}
    table = diff_of(folder.url, since, arguments.key, **access).data.table
    found = {own["values"]: own["counts"] for own in table.columns[-1].value_counts().to_pylist()}
    counts = {change: found.get(change, 0) for change in ("added", "changed", "removed")}
    most = arguments.rows if arguments.rows is not None else len(table) if arguments.json else 10
    rows = rows_to_show(table.slice(0, max(0, most)))
    if arguments.json:
        return print_json({"version": version, "since": since, **counts, "rows": rows})
    summary = ", ".join(f"{n:,} {change}" for change, n in counts.items() if n) or "no row differs"
    print(f"From version {since} to {version}: {summary}\n")
    print_rows(rows)
    _say_rest(len(table) - len(rows))


def _say_rest(count: int) -> None:
    if count:
        print(f"... and {count:,} more. --rows or --json prints them.")


def versions(arguments: Namespace) -> None:
    folder = _folder(arguments)
    read_manifest(folder)
    listed = [
        {
            "version": manifest.version,
            "created": manifest.created.isoformat(),
            "rows": manifest.total("rows"),
            "errors": manifest.total("errors"),
            "files": len(manifest.files),
            "origin": manifest.origin,
        }
        for manifest in find_job(folder.url, folder.options).history.kept.values()
    ]
    (print_json if arguments.json else print_rows)(listed)


def rollback(arguments: Namespace) -> None:
    from prefect_chunks.engine.corrections import restore

    folder, options = _folder(arguments), _options(arguments)
    read_manifest(folder, arguments.number)
    with open_job(folder, _say, options.checkpoints, options.storage_options) as (job, lease):
        kept = sorted(manifest.version for manifest in job.history.kept.values())
        if arguments.number is None and len(kept) < 2:
            raise UsageError(f"{folder} keeps no earlier version to roll back to.")
        # By default nothing is pruned, so that a rollback can itself be undone.
        keep = options.keep_versions if "keep_versions" in arguments else len(kept) + 1
        number = arguments.number or kept[-2]
        restore(job, read_manifest(folder, number))
        manifest = roll_back(job, lease, number, keep)
        job.list_again()
        unused = find_garbage(job).unused
        keep_results_of(job, unused, (), folder.each)
        remove(job, lease, unused, ())
        if is_export(arguments.output):
            from prefect_chunks.storage.export import export as write

            write(folder, manifest, arguments.output, options.storage_options)
    _print(
        arguments,
        {"version": manifest.version, "origin": manifest.origin, "rows": manifest.total("rows")},
    )


def export(arguments: Namespace) -> None:
    from prefect_chunks.storage.export import export as write

    folder = _folder(arguments)
    manifest, size = read_manifest(folder, arguments.number), arguments.shard_size
    access = _options(arguments).storage_options
    exported = write(folder, manifest, arguments.target, access, shard_size=size)
    _print(arguments, asdict(exported))


def verify(arguments: Namespace) -> int:
    options = _options(arguments)
    damaged = find_damage(find_job(arguments.output, options.storage_options, options.checkpoints))
    if arguments.json:
        print_json({"damaged": damaged})
    elif damaged:
        print_table(["damaged or missing"], zip(damaged), 2000)
        print("Run the job again: it redoes only the damaged parts.")
    else:
        print("Every stored file is whole.")
    return int(bool(damaged))


def clean(arguments: Namespace) -> None:
    options = _options(arguments)
    job = find_job(arguments.output, options.storage_options, options.checkpoints)
    holding = open_job(job.folder, _say, options.checkpoints, options.storage_options)
    with nullcontext((job, None)) if arguments.dry_run else holding as (job, lease):
        garbage = find_garbage(job)
        pending = garbage.spent | (garbage.unpublished if arguments.unpublished else {})
        answers = {name: stat for name, stat in job.files.items() if UNUSED.fullmatch(name)}
        unused = garbage.unused | (kept_files(job) | answers if arguments.results else {})
        places = {job.folder.place(name): stat.size for name, stat in unused.items()}
        places |= {job.checkpoints.place(name): stat.size for name, stat in pending.items()}
        kept = 0 if arguments.unpublished else len(garbage.unpublished)
        if arguments.json:
            print_json(
                {
                    "files": list(places),
                    "bytes": sum(places.values()),
                    "removed": bool(lease),
                    "unpublished_kept": kept,
                }
            )
        else:
            print(*places, sep="\n", end="\n" * bool(places))
            verb = "Removing" if lease else "Would remove"
            print(f"{verb} {counted(len(places), 'file')}, {sum(places.values()):,} bytes.")
            if kept:
                print(
                    f"Keeping {kept:,} files of unpublished work. --unpublished removes them too."
                )
        if lease:
            if not arguments.results:
                keep_results_of(job, unused, garbage.spent, job.folder.each)
            remove(job, lease, unused, pending)
            job.folder.remove_empty(answers)
