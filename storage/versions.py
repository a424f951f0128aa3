"""Published versions. Replacing `state.json` is the only commit.

Data files are written first, then the version's manifest, then `state.json`, which names the
manifests that are kept. So a crash can leave unused files, but never a version without its data.
"""

import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec
import pyarrow as pa

from prefect_chunks.storage.checksums import (
    FORMAT,
    digest,
    from_checked_json,
    read_cache,
    require_known_format,
    to_checked_json,
)
from prefect_chunks.storage.errors import (
    DamageError,
    LeaseLostError,
    NotPublishedError,
    UsageError,
)
from prefect_chunks.storage.folder import Folder, Stat
from prefect_chunks.storage.names import STATE
from prefect_chunks.storage.parts import Part, Section, StoredChunk
from prefect_chunks.storage.retention import highest

INFO = "dataset_info.json"
STAMPS = "_versions/stamps.json"
PLAN = "_versions/plan.json"
STEPS = "_versions/steps.json"
DIGESTS = "_versions/digests.json"
CLAIMS = "_versions/claims.json"
MANIFEST = re.compile(r"_versions/(\d{6,})-[0-9a-f]{16}\.json")
DATA = re.compile(r"(data/part|data/cast|_results/step)-[0-9a-f]{24}\.arrow")
ORIGINS = re.compile(r"_versions/source-[0-9a-f]{16}\.json")
RECEIPTS = re.compile(r"_versions/export-[0-9a-f]{16}\.json")
_OURS = "_prefect_chunks"


class File(msgspec.Struct, omit_defaults=True):
    name: str
    part: Part
    cast: File | None = None
    """The same rows after `features`, and with their media's bytes. Readers get that file; later
    runs reuse this one."""

    @property
    def split(self) -> str:
        return self.part.sections[0].split

    @property
    def shown(self) -> File:
        return self.cast or self


class Manifest(msgspec.Struct):
    version: int
    created: datetime
    files: list[File]
    features: str = ""
    """The hash of the `features` that were applied."""
    generation: str = ""
    run: str = ""
    computed: int = 0
    """The latest version that came from a run. It is lower than `version` after a rollback."""
    origin: str = "run"
    earlier: list[list[File]] = []
    """For each step before the last, the files of its results."""
    append: bool = False
    """Whether later runs keep the rows whose input has gone."""

    @property
    def origins(self) -> str:
        """The file that lists the pieces of this version's source."""
        return f"_versions/source-{self.fingerprint}.json"

    @property
    def sections(self) -> list[Section]:
        """The chunks of every step."""
        return [s for files in self.steps for file in files for s in file.part.sections]

    @property
    def steps(self) -> list[list[File]]:
        return [*self.earlier, self.files]

    @property
    def stored(self) -> list[File]:
        """Every file that this version needs."""
        casts = (file.cast for file in self.files if file.cast)
        return [*(file for files in self.steps for file in files), *casts]

    @property
    def schema(self) -> pa.Schema:
        return self.files[0].shown.part.schema

    @property
    def fingerprint(self) -> str:
        """Equal for two versions only if they have the same rows."""
        return digest([file.shown.name for file in self.files])[:16]

    @property
    def splits(self) -> list[str]:
        """Their names in order, or only "" if the output has none."""
        return list(dict.fromkeys(file.split for file in self.files))

    def only(self, split: str) -> Manifest:
        """This version with the output of one split."""
        return msgspec.structs.replace(self, files=[f for f in self.files if f.split == split])

    def total(self, count: str) -> int:
        """The output's `rows`, the source's `inputs`, or the `calls` or `errors` of all steps."""
        steps = {"rows": [self.files], "inputs": self.steps[:1]}.get(count, self.steps)
        return sum(getattr(s, count) for files in steps for f in files for s in f.part.sections)

    def saved(self, folder: Folder) -> list[StoredChunk]:
        """The chunks as readers see them, in order."""
        return [s for file in self.files for s in file.shown.part.saved(folder, file.shown.name)]

    def by_step(self, folder: Folder) -> list[list[StoredChunk]]:
        """Each step's chunks with their ledgers, the last one's from before `features`."""
        return [[s for f in files for s in f.part.saved(folder, f.name)] for files in self.steps]

    def results(self, folder: Folder) -> list[StoredChunk]:
        return [saved for chunks in self.by_step(folder) for saved in chunks]


def new_data_name(kind: str = "data/part") -> str:
    return f"{kind}-{secrets.token_hex(12)}.arrow"


def _number(name: str) -> int:
    return int(name.removeprefix("_versions/").partition("-")[0])


def kept_numbers(folder: Folder) -> list[int]:
    with suppress(FileNotFoundError):
        return list(map(_number, kept_names(folder)))
    return []


def kept_names(folder: Folder) -> list[str]:
    """The manifests that `state.json` names, oldest first."""
    place, content = folder.place(STATE), folder.read(STATE)
    foreign = False
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        state = json.loads(content)
        foreign = _OURS not in state and not DATA.search(str(state))
        ours = state.pop(_OURS)
        require_known_format(ours["format"], place)
        if ours["checksum"] == digest(state, ours["kept"]):
            return list(ours["kept"])
    if foreign and "_data_files" in state:
        raise UsageError(
            f"{folder} holds a dataset that prefect-chunks did not write. Nothing was changed. "
            "Choose another output, or open it with datasets.load_from_disk."
        )
    raise DamageError(f"{place} is damaged. Run the job again: it repairs this without any call.")


def read_manifest(folder: Folder, version: int | None = None) -> Manifest:
    """A kept version, by default the current one."""
    names: dict[int, str] = {}
    with suppress(FileNotFoundError):
        names = {_number(name): name for name in kept_names(folder)}
    if not names and folder.stat(STEPS):
        raise NotPublishedError(
            f"Nothing is published at {folder}, because no run has finished. Its saved rows can be "
            "read with load(..., partial=True) or `prefect-chunks show --partial`."
        )
    if not names:
        raise NotPublishedError(
            f"Nothing is published at {folder}. Check the path, or run the job to its end."
        )
    if version is not None and version not in names:
        raise NotPublishedError(
            f"{folder} has no version {version}. It keeps {', '.join(map(str, names))}; "
            "raise keep_versions to keep more."
        )
    name = names[max(names) if version is None else version]
    return from_checked_json(folder.read(name), Manifest, folder.place(name))


def _lost_generation(folder: Folder) -> str | None:
    """The generation of a version without a manifest. Not every `state.json` has it."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return str(json.loads(folder.read(STATE))[_OURS]["generation"])
    plan = read_cache(folder, PLAN, dict[str, Any]) or {}
    in_format_1 = plan.get("recipe", {}).get("the generation (refresh)")
    return plan.get("generation", in_format_1)  # type: ignore[no-any-return]


@dataclass
class History:
    """The kept versions of a job, as far as they can be read."""

    folder: Folder
    state: Stat | None
    kept: dict[str, Manifest] = field(default_factory=dict)
    number: int = 0
    """The current version's number, even if its manifest is damaged."""
    generation: str = ""
    """The current version's generation, likewise."""
    damage: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, folder: Folder, listing: Mapping[str, Stat]) -> History:
        history = cls(folder, folder.stat(STATE) if STATE in listing else None)
        names = sorted(filter(MANIFEST.fullmatch, listing), key=_number)
        if STATE in listing:
            try:
                names = kept_names(folder)
            except DamageError:
                history.damage.append(STATE)
        elif names and _number(names[-1]) > 1:
            history.damage.append(STATE)
        else:
            names = []  # A first commit that never happened.
        for name in {_number(name): name for name in names}.values():
            history.number = _number(name)
            if manifest := read_cache(folder, name, Manifest):
                history.kept[name] = manifest
            else:
                history.damage.append(name)
        head = history.head
        history.generation = head.generation if head else ""
        if history.damage and not (head and head.version == history.number):
            lost = _lost_generation(folder)
            history.generation = history.generation if lost is None else lost
        return history

    @property
    def head(self) -> Manifest | None:
        """The newest version that can be read."""
        return max(self.kept.values(), key=lambda manifest: manifest.version, default=None)

    def commit(self, manifest: Manifest, keep: int) -> None:
        """Make `manifest` the current version, unless another run has committed meanwhile."""
        name = f"_versions/{manifest.version:06}-{secrets.token_hex(8)}.json"
        self.folder.write(name, [to_checked_json(manifest)])
        manifests = {**self.kept, name: manifest}
        kept = highest(manifests, keep, _number)
        state = self.folder.swap(STATE, _state(manifest, kept), self.state)
        if state is None:
            raise LeaseLostError(
                f"Another run published to {self.folder} first, so this one published nothing. "
                "Finished work is kept. Run again."
            )
        self.state, self.number, self.damage = state, manifest.version, []
        self.generation = manifest.generation
        self.kept = {name: manifests[name] for name in kept}


def fence(folder: Folder) -> None:
    """Change `state.json` but not its meaning, so that a commit prepared before now is refused."""
    while True:
        seen = folder.stat(STATE)
        content = folder.read(STATE) + b"\n" if seen else _signed({}, [])
        if folder.swap(STATE, content, seen):
            return


def _state(manifest: Manifest, kept: list[str]) -> bytes:
    """What `datasets.load_from_disk` needs, and our own entry."""
    state: dict[str, Any] = {
        "_data_files": [
            {"filename": file.shown.name} | ({"split": file.split} if file.split else {})
            for file in manifest.files
        ],
        "_fingerprint": manifest.fingerprint,
        "_split": None,
        "_format_type": None,
        "_format_kwargs": {},
        "_format_columns": None,
        "_output_all_columns": False,
    }
    return _signed(state, kept, generation=manifest.generation)


def _signed(state: dict[str, Any], kept: list[str], **hints: str) -> bytes:
    ours = {"format": FORMAT, "kept": kept, "checksum": digest(state, kept), **hints}
    return json.dumps({**state, _OURS: ours}, indent=1).encode()
