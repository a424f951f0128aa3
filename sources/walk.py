"""Finding the files of a folder or a pattern, entering no folder that cannot hold a match."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import translate

from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder, Stat, stat_of
from prefect_chunks.storage.versions import STATE

Children = dict[str, Stat | None]  # A folder has no `Stat`.
Found = Iterator[tuple[str, Stat]]
MAGIC = re.compile(r"[*?]|\[.+\]")
_SPLITS = "dataset_dict.json"
_IGNORED_FILE = re.compile(
    r"\..*|~\$.*|_(SUCCESS|(common_)?metadata|(started|committed)_\w+)|.*_\$folder\$"
    r"|Thumbs\.db|desktop\.ini|.*\.[0-9a-f]{8}\.tmp"
)
_IGNORED_FOLDER = re.compile(
    r"\..*|__MACOSX|__pycache__|_temporary|_checkpoints|_versions"
    r"|(?i:.*\.(parquet|jsonl|csv)\.chunks)"
)


def natural(name: str) -> list[Sequence[str | int]]:
    """A sort key that puts 2 before 10, and keeps each folder's files together."""
    return [
        key
        for part in name.split("/")
        for key in (
            [int(p) if i % 2 else p for i, p in enumerate(re.split("([0-9]+)", part))],
            [part],
        )
    ]


class Tree:
    """The files below a folder. Each prefix is empty or ends in a slash."""

    def __init__(self, root: Folder, exclude: Sequence[str]) -> None:
        self.root = root
        base = (os.path.realpath(root.url) if root.is_local else root.url).rstrip("/") + "/"
        self._excluded = {url.removeprefix(base) for url in exclude if url.startswith(base)}
        self._known: dict[str, Children] = {}
        self._whole: list[str] = []

    def children(self, prefix: str) -> Children:
        if prefix not in self._known and not prefix.startswith(tuple(self._whole)):
            with suppress(FileNotFoundError), self.root.attempt("read", prefix):
                entries = self._local(prefix) if self.root.is_local else self._remote(prefix)
                self._known[prefix] = dict(entries)
        found = self._known.setdefault(prefix, {})
        return {name: stat for name, stat in found.items() if prefix + name not in self._excluded}

    def _local(self, prefix: str) -> Iterator[tuple[str, Stat | None]]:
        with suppress(NotADirectoryError), os.scandir(self.root.path(prefix)) as entries:
            for entry in entries:
                if entry.is_file():
                    if stat := self.root.stat(prefix + entry.name):
                        yield entry.name, stat
                elif entry.is_dir() and not (
                    entry.is_symlink() and self._loops(prefix, entry.path)
                ):
                    yield entry.name, None

    def _loops(self, prefix: str, link: str) -> bool:
        """Whether a link leads back to a folder that we came through, or above it."""
        target = os.path.join(os.path.realpath(link), "")
        way = ["", *(prefix[: slash.start()] for slash in re.finditer("/", prefix))]
        return any((os.path.realpath(self.root.path(p)) + "/").startswith(target) for p in way)

    def _remote(self, prefix: str) -> Iterator[tuple[str, Stat | None]]:
        fs, path = self.root.locate(prefix.rstrip("/"))
        for info in fs.ls(path, detail=True):
            if info["name"].strip("/") != path.strip("/"):
                name = info["name"].rstrip("/").rpartition("/")[2]
                yield name, None if info["type"] == "directory" else stat_of(info)

    def _fetch_whole(self, prefix: str) -> None:
        """An object store lists a whole tree in fewer requests than its folders one by one."""
        if self.root.is_local or prefix.startswith(tuple(self._whole)):
            return
        self._whole.append(prefix)
        for name, stat in self.root.sub(prefix.rstrip("/")).list().items():
            *folders, file = name.split("/")
            at = prefix
            for folder in folders:
                self._known.setdefault(at, {})[folder] = None
                at += f"{folder}/"
            self._known.setdefault(at, {})[file] = stat

    def _visible(self, prefix: str) -> Children:
        children = self.children(prefix)
        return {
            name: children[name]
            for name in sorted(children, key=natural)
            if not _ignored(name, children[name])
        }

    def files(self, prefix: str = "") -> Found:
        """Every file in natural order, but of a saved dataset only its data, in its order."""
        self._fetch_whole(prefix)
        children = self._visible(prefix)
        if _SPLITS in children:
            place = self.root.place(prefix.rstrip("/"))
            splits = [name for name, stat in children.items() if stat is None] or ["train"]
            raise SourceError(
                f"{place} is a DatasetDict with the splits {', '.join(splits)}. "
                f"Name one, such as {place}/{splits[0]}."
            )
        if children.get(STATE) and (names := self._data_files(prefix)) is not None:
            yield from self._listed(prefix, names)
            return
        for name, stat in children.items():
            yield from [(prefix + name, stat)] if stat else self.files(f"{prefix}{name}/")

    def _data_files(self, prefix: str) -> list[str] | None:
        text = self.root.read(prefix + STATE)
        if b'"_data_files"' not in text:
            return None
        try:
            return [str(entry["filename"]) for entry in json.loads(text)["_data_files"]]
        except (ValueError, KeyError, TypeError):
            place = self.root.place(prefix + STATE)
            raise SourceError(f"{place} is damaged. Save the dataset again.") from None

    def _listed(self, prefix: str, names: Sequence[str]) -> Found:
        folders: dict[str, Mapping[str, Stat | None]] = {}
        for name in names:
            folder, slash, file = (prefix + name).rpartition("/")
            if folder not in folders:
                folders[folder] = self.children(folder + slash)
            # The dataset may have been published again since it was listed.
            if not (stat := folders[folder].get(file) or self.root.stat(prefix + name)):
                raise SourceError(
                    f"{self.root.place(prefix + name)} is missing, although {STATE} lists it. "
                    "Copy or save the dataset again."
                )
            yield prefix + name, stat

    def matches(self, parts: Sequence[str], prefix: str = "") -> Found:
        """The files of a pattern, given as its parts. A folder that matches is taken whole."""
        part, rest = parts[0], parts[1:]
        if part == "**":
            self._fetch_whole(prefix)
            if rest in ([], ["*"]):
                yield from self.files(prefix)
                return
            yield from self.matches(rest, prefix)
            for name, stat in self._visible(prefix).items():
                if stat is None:
                    yield from self.matches(parts, f"{prefix}{name}/")
            return
        children = self.children(prefix)
        if part in children:
            names = [part]
        else:
            fits, hidden = re.compile(translate(part)).match, part.startswith(".")
            names = [n for n in children if fits(n) and (hidden or not _ignored(n, children[n]))]
        for name in sorted(names, key=natural):
            if (stat := children[name]) is None:
                below = f"{prefix}{name}/"
                yield from self.matches(rest, below) if rest else self.files(below)
            elif not rest:
                yield prefix + name, stat


def _ignored(name: str, stat: Stat | None) -> bool:
    return bool((_IGNORED_FILE if stat else _IGNORED_FOLDER).fullmatch(name))
