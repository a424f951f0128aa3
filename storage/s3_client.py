"""Requests to S3: each has a deadline, and is repeated through an outage.

A refusal, such as a wrong key or a missing bucket, is never repeated. Nor is silence from an
endpoint that has never answered, since that is more likely a wrong address than an outage.
"""

import json
import math
import os
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_CODES = {"ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "SlowDown"}
_LONGEST_WAIT = 2.0


@dataclass
class Endpoint:
    """What this process has learnt about the server of one bucket."""

    answered: bool = False
    given_up: bool = False
    """An outage has outlasted the limit. Until it ends, no other request waits for it again."""
    failed_at: float = -math.inf
    """When a request last met an outage, by `time.monotonic`."""
    bare_etags: bool = False
    """It takes the ETag of a condition only without quotes, as Ceph does."""

    def patiently[T](self, request: Callable[[], T]) -> T:
        """Make a request that is safe to repeat, until it is answered or the outage is too long."""
        deadline, wait = math.inf, 0.1
        while True:
            is_last = time.monotonic() >= deadline
            try:
                reply = request()
            except Exception as error:
                self.answered |= status_of(error) is not None
                if not _may_pass(error):
                    self.given_up &= status_of(error) is None
                    raise
                self.failed_at = time.monotonic()
                self.given_up |= is_last
                if self.given_up or not self.answered:
                    raise
                deadline = min(deadline, self.failed_at + _outage_seconds())
                time.sleep(random.uniform(wait / 2, wait))
                wait = min(2 * wait, _LONGEST_WAIT)
            else:
                self.answered, self.given_up = True, False
                return reply


def _outage_seconds() -> float:
    return float(os.environ.get("PREFECT_CHUNKS_OUTAGE_SECONDS", 60))


def _response(error: BaseException) -> Any:
    """The server's reply, which s3fs keeps on the cause of its own error."""
    return getattr(error.__cause__, "response", None) or {}


def code_of(error: BaseException) -> str | None:
    code: str | None = _response(error).get("Error", {}).get("Code")
    return code


def status_of(error: BaseException) -> int | None:
    status: int | None = _response(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status


def _may_pass(error: Exception) -> bool:
    from aiohttp import ClientError
    from botocore import exceptions, parsers

    broken = (
        TimeoutError,
        ClientError,
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
    )
    return (
        isinstance(error, broken)
        or status_of(error) in _PASSING_STATUSES
        or code_of(error) in _PASSING_CODES
    )


def with_role(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options for s3fs, in which a session that renews its own keys stands for `assume_role`."""
    rest = dict(options)
    if role := rest.pop("assume_role", None):
        keys = [rest.pop(name, None) for name in ("profile", "key", "secret", "token")]
        region = rest.get("client_kwargs", {}).get("region_name")
        rest["session"] = _role_session(os.getpid(), json.dumps(role), region, *keys)
    return rest


@cache
def _role_session(pid: int, role: str, region: str | None, profile: str | None, *keys: Any) -> Any:
    """One session a process and role, so that its requests share the role's temporary keys."""
    from aiobotocore.credentials import AioDeferredRefreshableCredentials
    from aiobotocore.session import AioSession

    names = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    login = dict(zip(names, keys, strict=True))
    arguments = {"RoleSessionName": "prefect-chunks", **json.loads(role)}

    async def assume() -> dict[str, str]:
        async with AioSession(profile=profile).create_client("sts", region, **login) as sts:
            try:
                granted = (await sts.assume_role(**arguments))["Credentials"]
            except sts.exceptions.ClientError as error:
                cause = f"the role {arguments['RoleArn']} was not granted: {error}"
                raise PermissionError(cause) from error
        return {
            "access_key": granted["AccessKeyId"],
            "secret_key": granted["SecretAccessKey"],
            "token": granted["SessionToken"],
            "expiry_time": granted["Expiration"].isoformat(),
        }

    class Renewed(AioDeferredRefreshableCredentials):  # type: ignore[misc]
        # By default, keys that last 15 minutes would be renewed before every request.
        _advisory_refresh_timeout, _mandatory_refresh_timeout = 300, 120

    session = AioSession(profile=profile)
    session._credentials = Renewed(assume, "assume-role")
    return session
