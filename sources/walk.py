"""Finding the files of a folder or a pattern, entering no folder that cannot hold a match."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import translate

from prefect_chunks.storage.errors import SourceError, StorageError
from prefect_chunks.storage.folder import Folder, Stat, stat_of
from prefect_chunks.storage.names import MARKER, STATE

Children = dict[str, Stat | None]  # A folder has no `Stat`.
Found = Iterator[tuple[str, Stat]]
MAGIC = re.compile(r"[*?]|\[.+\]")
_SPLITS = "dataset_dict.json"
_TABLE_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
_ICEBERG_LOG = re.compile(r".*\.metadata\.json(\.gz)?")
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
        self.splits: dict[str, str] = {}
        """By name, the split of each file found in a saved dataset that has splits."""
        self.marked: set[str] = set()
        """Those of them that a job published."""

    def children(self, prefix: str) -> Children:
        if prefix not in self._known and not prefix.startswith(tuple(self._whole)):
            try:
                with self.root.attempt("read", prefix):
                    entries = self._local(prefix) if self.root.is_local else self._remote(prefix)
                    self._known[prefix] = dict(entries)
            except FileNotFoundError:
                if prefix:
                    raise SourceError(
                        f"{self._place(prefix)} is part of the source, but cannot be found. It is "
                        "a broken link, or was just removed. Restore or remove it, and run again."
                    ) from None
        found = self._known.setdefault(prefix, {})
        return {name: stat for name, stat in found.items() if prefix + name not in self._excluded}

    def _place(self, prefix: str) -> str:
        return self.root.place(prefix.rstrip("/"))

    def _local(self, prefix: str) -> Iterator[tuple[str, Stat | None]]:
        with suppress(NotADirectoryError), os.scandir(self.root.path(prefix)) as entries:
            for entry in entries:
                if entry.is_file():
                    if stat := self.root.stat(prefix + entry.name):
                        yield entry.name, stat
                elif entry.is_symlink():  # A broken one passes for a folder, and fails if entered.
                    if not self._loops(prefix, entry.path):
                        yield entry.name, None
                elif entry.is_dir():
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

    def fetch_whole(self, prefix: str) -> None:
        """An object store lists a whole tree in fewer requests than its folders one by one."""
        if self.root.is_local or prefix.startswith(tuple(self._whole)):
            return
        self._whole.append(prefix)
        folder = self.root.sub(prefix.rstrip("/")) if prefix else self.root
        for name, stat in folder.list().items():
            *folders, file = name.split("/")
            at = prefix
            for part in folders:
                self._known.setdefault(at, {})[part] = None
                at += f"{part}/"
            self._known.setdefault(at, {})[file] = stat

    def _inside(self, prefix: str, name: str) -> Children:
        """The children of a subfolder, which need not exist."""
        return (
            self.children(f"{prefix}{name}/") if self.children(prefix).get(name, 0) is None else {}
        )

    def _is_job(self, prefix: str) -> bool:
        folder, _, marker = MARKER.partition("/")
        return marker in self._inside(prefix, folder)

    def _refuse_table(self, prefix: str) -> None:
        """A table format keeps files whose rows were replaced or deleted, and a log that says so."""
        kinds = [kind for log, kind in _TABLE_LOGS.items() if log in self.children(prefix)]
        if any(map(_ICEBERG_LOG.fullmatch, self._inside(prefix, "metadata"))):
            kinds.append("an Iceberg")
        if kinds:
            raise SourceError(
                f"{self._place(prefix)} is {kinds[0]} table, whose files also hold deleted and "
                "replaced rows. Read it with its own library, and pass the Arrow table or a "
                "generator of rows as the source."
            )

    def refuse_part_of_table(self) -> None:
        """The root may be a table's partition, or the `data` folder of an Iceberg table."""
        above, _, name = self.root.url.rstrip("/").rpartition("/")
        if ("=" in name or name == "data") and above and not above.endswith("/"):
            parent = Tree(type(self.root)(above, self.root.options), ())
            with suppress(StorageError):  # Access may be limited to the source itself.
                parent._refuse_table("")
                parent.refuse_part_of_table()

    def _visible(self, prefix: str) -> Children:
        """In order, without hidden files, markers and the folders of jobs."""
        children = self.children(prefix)
        return {
            name: children[name]
            for name in sorted(children, key=natural)
            if not is_ignored(name, children[name])
            and (children[name] or not self._is_job(f"{prefix}{name}/"))
            and not (name == "_results" and self._is_job(prefix))
        }

    def files(self, prefix: str = "") -> Found:
        """Every file in natural order, but of a saved dataset only its data, in its order."""
        self.fetch_whole(prefix)
        self._refuse_table(prefix)
        children = self._visible(prefix)
        if _SPLITS in children:
            yield from self._saved_splits(prefix)
            return
        if children.get(STATE) and (names := self._data_files(prefix)) is not None:
            yield from self._listed(prefix, names)
            return
        if self._is_job(prefix):
            raise SourceError(
                f"{self._place(prefix)} is the folder of a job that has published nothing yet. "
                "Run that job to its end first."
            )
        for name, stat in children.items():
            yield from [(prefix + name, stat)] if stat else self.files(f"{prefix}{name}/")

    def _saved_splits(self, prefix: str) -> Found:
        try:
            splits = list(json.loads(self.root.read(prefix + _SPLITS))["splits"])
        except ValueError, KeyError, TypeError:
            place = self.root.place(prefix + _SPLITS)
            raise SourceError(f"{place} is damaged. Save the dataset again.") from None
        for split in splits:
            if split not in self.children(prefix):
                raise SourceError(
                    f"{self._place(f'{prefix}{split}')} is missing, although {_SPLITS} lists it. "
                    "Copy the dataset again, or name the folder of one split."
                )
            for name, stat in self.files(f"{prefix}{split}/"):
                self.splits[name] = split
                yield name, stat

    def _data_files(self, prefix: str) -> list[str] | None:
        text = self.root.read(prefix + STATE)
        if b'"_data_files"' not in text:
            return None
        try:
            entries = json.loads(text)["_data_files"]
            splits = {prefix + e["filename"]: e["split"] for e in entries if "split" in e}
            self.splits |= splits
            self.marked.update(splits)
            return [str(entry["filename"]) for entry in entries]
        except ValueError, KeyError, TypeError:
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
            self.fetch_whole(prefix)
            if rest in ([], ["*"]):
                yield from self.files(prefix)
                return
            yield from self.matches(rest, prefix)
            for name, stat in self._visible(prefix).items():
                if stat is None:
                    yield from self.matches(parts, f"{prefix}{name}/")
            return
        self._refuse_table(prefix)
        children = self.children(prefix)
        names = [part] if part in children else self._matching(part, prefix, last=not rest)
        for name in sorted(names, key=natural):
            if (stat := children[name]) is None:
                below = f"{prefix}{name}/"
                yield from self.matches(rest, below) if rest else self.files(below)
            elif not rest:
                yield prefix + name, stat

    def _matching(self, part: str, prefix: str, last: bool) -> list[str]:
        """A job's folder counts only if the pattern is aimed at it, as `runs/shard-*` is."""
        children, fits = self.children(prefix), re.compile(translate(part)).match
        hidden = part.startswith(".")
        names = [n for n in children if fits(n) and (hidden or not is_ignored(n, children[n]))]
        if last and part != "*":
            return names
        others = [n for n in names if children[n] or not self._is_job(f"{prefix}{n}/")]
        return (others or names) if last else others


def is_ignored(name: str, stat: Stat | None) -> bool:
    return bool((_IGNORED_FILE if stat else _IGNORED_FOLDER).fullmatch(name))
