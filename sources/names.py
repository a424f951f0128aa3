"""What a file's name says about it, and which read options each format takes."""

import codecs
import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

import msgspec

from prefect_chunks.storage.errors import UsageError

_ENDINGS = {
    "jsonl": "jsonl ndjson jsonlines",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet pq",
    "arrow": "arrow arrows feather ipc",
    "tfrecord": "tfrecord tfrecords tfrec",
    "webdataset": "tar",
    "xlsx": "xlsx xlsm",
    "text": "txt text md markdown mdx rst adoc org tex bib html htm xhtml xml svg log srt vtt eml "
    "py pyi pyx ipynb js mjs cjs jsx ts tsx vue css scss c h cc cpp cxx hpp cs cu java kt scala go "
    "rs rb php pl lua r jl swift m dart hs ml ex exs erl clj sh bash zsh ps1 bat sql proto tf "
    "yaml yml toml ini cfg conf cmake diff patch",
    "bytes": "pdf doc docx odt rtf ppt pptx epub png jpg jpeg gif webp bmp tif tiff heic avif ico "
    "wav mp3 flac ogg opus m4a aac mp4 mov mkv webm avi",
    "lines": "",
    "pickle": "",  # Loading a pickle runs code, so no extension selects it.
}
EXTENSIONS = {kind: tuple(f".{end}" for end in ends.split()) for kind, ends in _ENDINGS.items()}
DOCUMENTS = {"text", "bytes"}
_FORMATS = {end: kind for kind, ends in _ENDINGS.items() for end in ends.split()}
_FORMATS |= dict.fromkeys(["readme", "license", "notice", "makefile", "dockerfile"], "text")
_COMPRESSIONS = {
    "gz": "gzip",
    "gzip": "gzip",
    "zst": "zstd",
    "zstd": "zstd",
    "bz2": "bz2",
    "xz": "xz",
    "zlib": "zlib",
    "zz": "zlib",
}
_ALIASES = [
    (re.compile(r"\.tgz$"), ".tar.gz"),
    (re.compile(r"(\.(parquet|pq|arrow|feather))\.(snappy|br|brotli|lz4)$"), r"\1"),
]
_SHARD = re.compile(r"(?:_(tfrecords?))?-\d+-of-\d+$")
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)(\.(md|txt|rst|cff))?"
    r"|dataset_infos?\.json|features\.json",
    re.IGNORECASE,
)

_TEXT: dict[str, Any] = {"encoding": str}
_CSV = {
    **_TEXT,
    "delimiter": str,
    "quote": str | None,
    "decimal": Literal[".", ","],
    "thousands": Literal[",", ".", " ", "'"],
    "null_values": list[str],
    "skip_rows": int,
    "column_names": list[str],
    "column_types": dict[str, Literal["string", "int64", "float64"]],
    "pad": bool,
    "drop_rows": list[Literal["units", "total"]],
}
_OPTIONS = {"jsonl": _TEXT, "json": _TEXT, "text": _TEXT, "lines": _TEXT, "csv": _CSV, "tsv": _CSV}
_OPTIONS["xlsx"] = {"sheet": str | list[str]}
_OPTIONS["xlsx"] |= {
    name: _CSV[name] for name in ("skip_rows", "column_names", "null_values", "drop_rows")
}


def describe(name: str) -> tuple[str | None, str]:
    """The format, if the name tells it, and the compression."""
    name = name.rpartition("/")[2].lower()
    for ending, meaning in _ALIASES:
        name = ending.sub(meaning, name)
    stem, dot, end = name.rpartition(".")
    compression = _COMPRESSIONS.get(end, "") if dot else ""
    name = stem if compression else name
    if "-of-" in name:
        name = _SHARD.sub(lambda match: f".{match[1]}" if match[1] else "", name)
    return _FORMATS.get(name.rpartition(".")[2]), compression


def is_description(name: str) -> bool:
    """Whether a file, such as a README, is about the data that stands beside it."""
    return bool(_DESCRIPTION.fullmatch(name.rpartition("/")[2]))


def require_format(format: str | None) -> None:
    if format is not None and format not in EXTENSIONS:
        raise UsageError(f"There is no format {format!r}. Choose from {', '.join(EXTENSIONS)}.")


def options_by_format(options: Mapping[str, Any], formats: Collection[str]) -> dict[str, Any]:
    """The options that each format takes. One that none of them takes is an error."""
    known = {name: kind for format in formats for name, kind in _OPTIONS.get(format, {}).items()}
    checked = {}
    for name, value in options.items():
        if name not in known:
            raise UsageError(
                f"read_options has {name!r}, which does not apply to {', '.join(sorted(formats))}. "
                + (f"Choose from {', '.join(known)}." if known else "Leave it out.")
            )
        try:
            checked[name] = msgspec.convert(value, known[name])
            if name == "encoding":
                codecs.lookup(value)
            if name in ("delimiter", "quote") and value and len(value.encode()) != 1:
                raise ValueError("expected one ASCII character")
        except (ValueError, LookupError) as error:
            raise UsageError(f"read_options[{name!r}] cannot be {value!r}: {error}.") from None
    return {f: {k: v for k, v in checked.items() if k in _OPTIONS.get(f, {})} for f in formats}
