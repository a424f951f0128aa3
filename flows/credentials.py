"""Storage keys and secret arguments from Prefect blocks. Only a block's name is ever a parameter."""

import json
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import is_
from typing import Any

from prefect.blocks.system import Secret
from prefect.client.orchestration import get_client
from prefect.exceptions import ObjectNotFound

from prefect_chunks.engine.execution.failures import explain
from prefect_chunks.engine.options import Options
from prefect_chunks.storage.errors import ChunksError, RunFailedError, UsageError
from prefect_chunks.storage.redact import SecretText, redact

_TYPES = ("aws-credentials", "minio-credentials", "secret")
_BLOCK_NAME = re.compile(rf"(({'|'.join(_TYPES)})/)?[a-z0-9-]+")
_ADVICE = (
    "Save an AwsCredentials, MinIOCredentials or Secret block, and name it like "
    "'aws-credentials/prod'."
)
_FIELDS = {
    "aws_access_key_id": "key",
    "aws_secret_access_key": "secret",
    "aws_session_token": "token",
    "minio_root_user": "key",
    "minio_root_password": "secret",
    "profile_name": "profile",
}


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


@contextmanager
def errors_without(secrets: Iterable[str]) -> Iterator[None]:
    """Replace an error that shows a secret, since Prefect logs and stores it with its causes."""
    try:
        yield
    except Exception as error:
        known, text = set(secrets), "".join(traceback.format_exception(error))
        if redact(text, known) == text:
            raise
        kind = type(error) if isinstance(error, ChunksError) else RunFailedError
        raise kind("\n".join(explain(error, known)).strip()) from None


def _revealed(value: Any, secret: bool = False) -> Any:
    """The value with each `Secret` block opened. One that holds none is returned as it is."""
    if isinstance(value, Secret):
        return _revealed(value.get(), secret=True)
    if type(value) is dict:
        items = {key: _revealed(item, secret) for key, item in value.items()}
        return value if all(map(is_, items.values(), value.values(), strict=True)) else items
    if type(value) is list:
        entries = [_revealed(item, secret) for item in value]
        return value if all(map(is_, entries, value, strict=True)) else entries
    return SecretText(value) if secret and isinstance(value, str) else value


def is_block_name(value: object) -> bool:
    return isinstance(value, str) and bool(_BLOCK_NAME.fullmatch(value))


def _block_options(reference: str | None) -> dict[str, Any]:
    """fsspec options from a block. Its data is read as it is, so prefect-aws is not needed."""
    if not reference:
        return {}
    if not is_block_name(reference):
        raise UsageError(f"credentials is the name of a Prefect block, not its keys. {_ADVICE}")
    kind, _, name = reference.rpartition("/")
    with get_client(sync_client=True) as client:
        for slug in [kind] if kind else _TYPES:
            with suppress(ObjectNotFound):
                data = client.read_block_document_by_name(name, slug, include_secrets=True).data
                return (
                    _from_secret(data["value"], reference) if slug == "secret" else _from_aws(data)
                )
    raise UsageError(f"Prefect has no block {reference!r}. {_ADVICE}")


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
    settings = {name: client.get(name) for name in ("endpoint_url", "verify", "api_version")}
    settings["region_name"] = data.get("region_name")
    if client.get("verify_cert_path") and settings["verify"] is not False:
        settings["verify"] = str(client["verify_cert_path"])
    options["client_kwargs"] = {k: v for k, v in settings.items() if v is not None}
    if client.get("use_ssl") is False:
        options["use_ssl"] = False
    if client.get("config"):
        options["config_kwargs"] = client["config"]
    if data.get("assume_role_arn"):
        role = {"RoleArn": data["assume_role_arn"], **(data.get("assume_role_kwargs") or {})}
        options["assume_role"] = {k: v for k, v in role.items() if v is not None}
    return options
