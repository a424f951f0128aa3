"""The command line's grammar. Each command imports only what it needs, so most answer at once."""

import argparse
import ast
import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from prefect_chunks.engine.options import ESSENTIALS, Options
from prefect_chunks.storage.errors import ChunksError, UsageError

_ACCESS = ("storage_options", "credentials", "checkpoints")
_COMMANDS = {
    "run": "Do a job, or what is left of it.",
    "serve": "Run a job on a schedule, and from the Prefect UI.",
    "plan": "Say what a run would reuse and compute, and why. Nothing is called or stored.",
    "status": "Say what is published, and how far the latest run has come.",
    "show": "Print a dataset's schema and first rows, or the rows that were set aside.",
    "diff": "Print the rows that were added, changed and removed since an earlier version.",
    "accept": "Have the next run keep a step's results although its code or files have changed.",
    "redo": "Discard a step's results for some rows, so that the next run calls for them.",
    "versions": "List the kept versions.",
    "rollback": "Publish a kept version again, as a new version.",
    "export": "Write a version as Parquet, JSON Lines or CSV.",
    "verify": "Check every stored file against its checksums.",
    "clean": "Remove files that no kept version needs.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


class _Entries(argparse.Action):
    """Collects a dict from JSON objects and from `name=value` pairs."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        name, equals, text = values.partition("=")
        if values.lstrip().startswith("{") or not equals:
            entries = _json_or_text(values)
        else:
            entries = {name: _json_or_text(text)}
        if not isinstance(entries, dict):
            parser.error(f"{option_string} takes name=value, or a whole dict in quotes")
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | entries)


def _json_or_text(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError):  # A dict as an error message spells it.
        return ast.literal_eval(text) if text.startswith("{'") else text
    return text


def _add_options(parser: argparse.ArgumentParser, names: Sequence[str] = ()) -> None:
    for option in fields(Options):
        if names and option.name not in names:
            continue
        origin, inner = get_origin(option.type), get_args(option.type)
        how: dict[str, Any]
        if option.type is bool:
            how = {"action": "store_true"}
        elif origin is dict:
            how = {"action": _Entries, "metavar": "NAME=VALUE"}
        elif origin is list:
            how = {"action": "extend", "type": lambda text: text.split(","), "metavar": "A,B"}
        elif origin is Literal:
            how = {"choices": inner}
        else:
            kind: Any = inner[0] if inner else option.type
            how = {"type": kind, "metavar": "TEXT" if kind is str else "N"}
        default = (
            f" Default: {option.default}." if type(option.default) in (int, float, str) else ""
        )
        flag, text = "--" + option.name.replace("_", "-"), option.metadata["help"] + default
        parser.add_argument(flag, help=text, default=argparse.SUPPRESS, **how)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="prefect-chunks",
        description="Map a function over a dataset, and never pay for a finished call twice.",
        epilog="Exit codes: 0 for success, 1 for a failure or damage, 2 for a wrong argument.",
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    made = {n: commands.add_parser(n, help=text, description=text) for n, text in _COMMANDS.items()}
    for name, command in made.items():
        is_job = name in ("run", "serve", "plan")
        for essential, text in ESSENTIALS.items():
            if is_job or essential == "output":
                count = "+" if essential == "source" else None
                command.add_argument(essential, metavar=essential.upper(), help=text, nargs=count)
        _add_options(command, () if is_job else _ACCESS)
        if name != "serve":
            command.add_argument("--json", action="store_true", help="Print JSON.")

    made["run"].add_argument("--direct", action="store_true", help="Run without Prefect.")
    for name in ("accept", "redo"):
        made[name].add_argument("--step", metavar="NAME", help="Needed if several could be meant.")
    made["accept"].add_argument(
        "--cancel", action="store_true", help="Take back an accept that no run has carried out."
    )
    made["redo"].add_argument(
        "--where",
        action="append",
        default=[],
        metavar="CONDITION",
        help="COLUMN=VALUE, or a function of a row as module:name. If repeated, all must hold.",
    )
    made["redo"].add_argument("--errors", action="store_true", help="The rows that were set aside.")
    schedule = made["serve"].add_mutually_exclusive_group()
    schedule.add_argument("--cron", help="A schedule such as '0 2 * * *', in UTC.")
    schedule.add_argument("--interval", type=float, metavar="SECONDS", help="Time between runs.")
    made["serve"].add_argument("--name", help="The deployment's name. Default: the output's.")
    made["show"].add_argument("--rows", type=int, default=5, metavar="N", help="Default: 5.")
    made["show"].add_argument(
        "--partial", action="store_true", help="Show the rows that an unfinished run has saved."
    )
    made["diff"].add_argument("--since", type=int, metavar="N", help="Default: the version before.")
    made["diff"].add_argument(
        "--key", type=lambda text: text.split(","), metavar="A,B", help="Columns that name a row."
    )
    made["diff"].add_argument(
        "--rows", type=int, metavar="N", help="Default: 10, or all of them with --json."
    )
    made["show"].add_argument("--errors", action="store_true", help="Show the rows set aside.")
    made["rollback"].add_argument(
        "number",
        type=int,
        nargs="?",
        metavar="VERSION",
        help="Default: the one before the current.",
    )
    _add_options(made["rollback"], ["keep_versions"])
    made["export"].add_argument(
        "target", metavar="TARGET", help="A .parquet, .jsonl or .csv file, or a folder for shards."
    )
    made["export"].add_argument(
        "--shard-size", metavar="SIZE", help="For a folder. Default: 500MB."
    )
    for name in ("show", "diff", "export"):
        made[name].add_argument(
            "--version", dest="number", type=int, metavar="N", help="Default: the current one."
        )
    made["clean"].add_argument("--dry-run", action="store_true", help="Only say what would go.")
    made["clean"].add_argument(
        "--unpublished",
        action="store_true",
        help="Also remove finished work that is not published.",
    )
    made["clean"].add_argument(
        "--results", action="store_true", help="Also remove the results that no kept version uses."
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parser().parse_args(argv)
        from prefect_chunks import commands

        return int(getattr(commands, arguments.command)(arguments) or 0)
    except ChunksError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("Stopped. Finished work is saved: run the same command to resume.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
