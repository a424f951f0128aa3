"""Which split each file of a source belongs to, by the names that `datasets` recognises."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from prefect_chunks.sources.model import Input
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.names import USUAL

OPTION = "splits"
_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "dev", "val"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]+")
_PARTITION = re.compile(r"[^/]*=[^/]*")  # Such a folder becomes a column.
_NAME = re.compile(r"\w+(\.\w+)*")
_SHARD = re.compile(rf"({_NAME.pattern})-\d{{5}}-of-\d{{5}}[^/]*\.[^/]*")
_REMEDY = (
    "Name each split's files, as in {'train': 'a/*.csv', 'test': 'b.csv'}, or read all of them as "
    f"one with read_options={ {OPTION: False} }."
)


def _by_words(text: str) -> str:
    found = {_WORDS[word] for word in _BETWEEN_WORDS.split(text.lower()) if word in _WORDS}
    return found.pop() if len(found) == 1 else ""


def _by_shard(name: str) -> str:
    return match[1] if (match := _SHARD.fullmatch(name)) else ""


def of_paths(paths: Sequence[str]) -> list[str]:
    """The split of each path below a source, or "". All are "" unless they name several splits."""
    folders, _, names = zip(*(path.rpartition("/") for path in paths), strict=True)
    shards = list(map(_by_shard, names))
    readings = [
        shards if set(folders) == {"data"} else [],
        [_by_words(_PARTITION.sub("", folder)) for folder in folders],
        list(map(_by_words, names)),
        shards if set(shards) & set(USUAL) else [],
    ]
    several = [splits for splits in readings if len(set(splits) - {""}) > 1]
    return min(several, key=lambda splits: splits.count(""), default=[""] * len(paths))


def by_name(source: Mapping[Any, Any]) -> dict[str, Any]:
    """A mapping as the sources of its splits. Raises if it is rather a row, or holds columns."""
    named = {str(name): value for name, value in source.items()}
    has_no_column = all(
        isinstance(value, str | os.PathLike) or hasattr(value, "column_names")
        for value in named.values()
    )
    if not named or not (has_no_column or any(map(_by_words, named))):
        raise SourceError(
            f"The source is a {type(source).__name__} with the keys {list(named)[:5]}, which do "
            "not look like splits, such as 'train'. For columns, pass a DataFrame or a list of dicts."
        )
    return named


def in_order(inputs: Sequence[Input]) -> list[Input]:
    """The inputs of each split together, the usual splits first. A lone split counts as none."""
    names = list(dict.fromkeys(source.split for source in inputs))
    if len(names) == 1:
        return [replace(source, split="") if source.split else source for source in inputs]
    if stray := next((source for source in inputs if not source.split), None):
        raise SourceError(
            f"The source has the splits {', '.join(filter(None, names))}, but {stray.place} does "
            f"not belong to one of them. No call was made. {_REMEDY}"
        )
    if odd := [name for name in names if not _NAME.fullmatch(name)]:
        raise SourceError(
            f"A split cannot be named {odd[0]!r}, which load_dataset would not find. Use letters, "
            "digits and underscores."
        )
    order = [*USUAL, *names]
    return sorted(inputs, key=lambda source: order.index(source.split))


def only(inputs: Sequence[Input], name: str) -> list[Input]:
    """The inputs of what was given for one split. If that has splits itself, it stands for one."""
    found = dict.fromkeys(source.split for source in inputs)
    if any(found) and name not in found:
        raise SourceError(
            f"What is given as the split {name!r} has the splits {', '.join(found)}. {_REMEDY}"
        )
    return [replace(source, split=name) for source in inputs if source.split in ("", name)]


def merging_notice(paths: Sequence[str]) -> tuple[str, ...]:
    """For entries that the user listed one by one, and that are therefore read as one."""
    if names := list(filter(None, dict.fromkeys(of_paths(paths)))):
        return (
            f"The listed files look like the splits {', '.join(names)}, and are read as one. To "
            "keep them apart, give their folder, a quoted pattern, or a dict by split name.",
        )
    return ()
