"""What the UI's list of runs shows of a run: its name, and the name of its final state."""

from collections.abc import Iterator, Mapping
from typing import Any

from coolname.data import config as word_lists
from prefect.client.schemas import State
from prefect.states import Completed

from prefect_chunks.engine.result import Result
from prefect_chunks.flows.parameters import name_of
from prefect_chunks.flows.report import title_of
from prefect_chunks.storage.redact import redact


def run_name(current: str, parameters: Mapping[str, Any]) -> str:
    """A name such as `ask → answers`, unless someone has chosen the `current` one."""
    if current and not _is_random(current):
        return current
    steps = (step.rpartition(":")[2] for step in name_of(parameters["transform"]).split(" then "))
    transform = " then ".join(steps)
    output = redact(str(parameters["output"])).partition("?")[0].rstrip("/").rpartition("/")[2]
    name = f"{'concatenate' if transform == 'none' else transform} → {output}"
    return f"trial: {name}" if parameters.get("limit") else name


def _is_random(name: str) -> bool:
    """Prefect keeps no record of who named a run. Its own names are an adjective and an animal."""
    first, _, last = name.partition("-")
    return first in _words("adj_any") and last in _words("subj")


def _words(name: str) -> Iterator[str]:
    entry: Any = word_lists.get(name, {})
    yield from entry.get("words", ())
    yield from map("-".join, entry.get("phrases", ()))
    for inner in entry.get("lists", ()):
        yield from _words(inner)


def final_state(result: Result) -> State[Result] | Result:
    """What the flow returns. Prefect hands the caller the result either way."""
    name = "Trial" if result.version is None else "Completed"
    if result.errors:
        name += "WithErrors"
    if name == "Completed":
        return result
    return Completed(name=name, message=f"{title_of(result)}.", data=result)
