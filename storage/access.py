"""Opening a job's places, each with its own storage options. Those for one protocol reach no other."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Folder, Url, open_folder

_HOP = re.compile(r"(?:^|::)([a-z][a-z0-9+]*)(?=://|::)")
_ALIASES = {"s3a": "s3", "gcs": "gs", "az": "abfs", "https": "http"}
_LOCAL = {"", "file", "local", "memory"}
_AWS_KEYS = {"key", "secret", "profile", "assume_role", "config_kwargs", "s3_additional_kwargs"}
_AWS_SETTINGS = {"anon", "endpoint_url", "client_kwargs", "requester_pays", "use_ssl"}
_NOT_LIKE_S3 = {"hf", "http", "gs", "abfs", "github"}


def _hops(url: Url) -> list[str]:
    """The protocols of a URL, which has several if it is chained. The last is the store's."""
    return _HOP.findall(os.fspath(url)) or [""]


def _protocol(url: Url) -> str:
    name = _hops(url)[-1]
    return _ALIASES.get(name, name)


def _remote(urls: Iterable[Url | None]) -> list[str]:
    return [p for p in dict.fromkeys(_protocol(url) for url in urls if url) if p not in _LOCAL]


def _is_protocol(name: str) -> bool:
    from fsspec import available_protocols, registry

    return name in registry or name in available_protocols()


def _owner(names: set[str], places: list[str], sources: list[str]) -> str | None:
    """The protocol that options with these names were given for."""
    if names & _AWS_KEYS:
        alike = [protocol for protocol in places + sources if protocol not in _NOT_LIKE_S3]
        return "s3" if "s3" in alike or not alike else alike[0]
    if places or len(sources) < 2:
        return next(iter(places + sources), None)
    if "s3" in sources and names & _AWS_SETTINGS:
        return "s3"
    raise UsageError(
        f"The sources are on {' and '.join(sources)}, and the storage options {sorted(names)} could "
        f"be for either. Put them under their protocol, as in {{{sources[0]!r}: {{...}}}}."
    )


def options_for(
    url: Url,
    options: Mapping[str, Any] | None,
    places: Sequence[Url | None] = (),
    sources: Sequence[Url] = (),
) -> dict[str, Any]:
    """Those of the options that are meant for `url`.

    Options under a protocol's name are that protocol's, and AWS keys are S3's. Any others are for
    the first remote one of the job's `places`, or else for its `sources`, or else for `url`.
    """
    if not options or not _remote([url]):
        return {}
    named = {k: v for k, v in options.items() if isinstance(v, Mapping) and _is_protocol(k)}
    plain = {k: v for k, v in options.items() if k not in named}
    protocol, hops = _protocol(url), _hops(url)
    if plain and _owner(set(plain), _remote(places), _remote([*sources, url])) != protocol:
        plain = {}
    if len(hops) > 1:  # fsspec hands each hop the options under its name.
        return plain | {name: own for name, own in named.items() if name in hops}
    for name, own in named.items():
        if _ALIASES.get(name, name) == protocol:
            plain |= own
    return plain


def chooser(
    options: Mapping[str, Any] | None, places: Sequence[Url | None], sources: Sequence[Url]
) -> Callable[[Url], dict[str, Any]]:
    """`options_for`, for any of a long list of sources."""
    one_of_each = list({_protocol(url): url for url in sources}.values())
    return lambda url: options_for(url, options, places, one_of_each)


def is_export(output: Url) -> bool:
    """Whether an output is one file, as opposed to a dataset's folder."""
    return open_folder(output).url.lower().endswith((".parquet", ".jsonl", ".csv"))


def job_folder(output: Url, options: Mapping[str, Any] | None = None) -> Folder:
    """The folder of the job that has this output. An export's job stands beside the file."""
    options = options_for(output, options)
    folder = open_folder(output, options)
    if is_export(output):
        return open_folder(folder.url + ".chunks", options)
    return folder
