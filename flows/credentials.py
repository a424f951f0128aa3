"""Storage keys and secret arguments from Prefect blocks. Only a block's name is ever a parameter."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prefect.blocks.system import Secret
from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from prefect_chunks.engine.options import Options
from prefect_chunks.storage.errors import UsageError

_TYPES = ("aws-credentials", "minio-credentials", "secret")
_FIELDS = {
    "aws_access_key_id": "key",
    "aws_secret_access_key": "secret",
    "aws_session_token": "token",
    "minio_root_user": "key",
    "minio_root_password": "secret",
    "profile_name": "profile",
}


class _SecretText(str):
    """Text for the transform, which the version and every message treat as a secret."""

    def get_secret_value(self) -> str:
        return str.__str__(self)


def with_credentials(options: Options) -> Options:
    """The options with the contents of the blocks that they name."""
    shared = _revealed(options.storage_options)
    own = _revealed(options.source_storage_options)
    return replace(
        options,
        fn_kwargs=_revealed(options.fn_kwargs),
        storage_options=_block_options(options.credentials) | shared,
        source_storage_options=_block_options(options.source_credentials) | own,
    )


def _revealed(values: dict[str, Any]) -> dict[str, Any]:
    def reveal(value: Any) -> Any:
        if isinstance(value, Secret):
            return _SecretText(text) if isinstance(text := value.get(), str) else text
        return (
            _revealed(value)
            if type(value) is dict and Secret in map(type, value.values())
            else value
        )

    return {name: reveal(value) for name, value in values.items()}


def _block_options(reference: str | None) -> dict[str, Any]:
    """fsspec options from a block. Its data is read as it is, so prefect-aws is not needed."""
    if not reference:
        return {}
    kind, _, name = reference.rpartition("/")
    with get_client(sync_client=True) as client:
        for slug in [kind] if kind else _TYPES:
            with suppress(ObjectNotFound):
                data = client.read_block_document_by_name(name, slug, include_secrets=True).data
                return (
                    _from_secret(data["value"], reference) if slug == "secret" else _from_aws(data)
                )
    raise UsageError(
        f"Prefect has no block {reference!r}. Save an AwsCredentials, MinIOCredentials or Secret "
        "block first, and name it like 'aws-credentials/prod'."
    )


def _from_secret(value: Any, reference: str) -> dict[str, Any]:
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise UsageError(
            f"The block {reference!r} must hold a JSON object of storage options, such as "
            '{"key": "...", "secret": "..."}.'
        )
    return value


def _from_aws(data: dict[str, Any]) -> dict[str, Any]:
    options = {ours: data[theirs] for theirs, ours in _FIELDS.items() if data.get(theirs)}
    client = data.get("aws_client_parameters") or {}
    settings = {name: client.get(name) for name in ("endpoint_url", "verify")}
    settings["region_name"] = data.get("region_name")
    options["client_kwargs"] = {k: v for k, v in settings.items() if v is not None}
    if client.get("config"):
        options["config_kwargs"] = client["config"]
    return options
