"""Which stored results are whose, among the steps that send a service the same kind of request.

A service's fingerprint has no column names, so that renaming one costs nothing. Yet two steps of a
job must not share results, and adding one must not take another's. So each has a number, which it
keeps while its columns stay. A step with other columns takes the latest number that is free.
"""

from collections.abc import Sequence

from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.storage.checksums import digest

Numbers = dict[str, list[tuple[str, int]]]
"""By a service's fingerprint: the columns of each step that has had it, and that step's number."""


def number_services(steps: Sequence[Identity], numbers: Numbers) -> None:
    """Add its number to the fingerprint of each service's step, and bring `numbers` up to date."""
    alike: dict[str, list[Identity]] = {}
    for step in steps:
        if step.step.service:
            alike.setdefault(step.fingerprint, []).append(step)
    for fingerprint, own in alike.items():
        columns = {step: digest(step.keying.columns, step.keying.outputs) for step in own}
        free, taken = list(numbers.get(fingerprint, ())), {}
        for step in own:
            if same := next((pair for pair in free if pair[0] == columns[step]), None):
                free.remove(same)
                taken[step] = same[1]
        for step in own:
            if step not in taken:
                taken[step] = free.pop(0)[1] if free else len(taken)
            step.fingerprint = digest(fingerprint, taken[step])
        numbers[fingerprint] = [*((columns[step], taken[step]) for step in own), *free]
