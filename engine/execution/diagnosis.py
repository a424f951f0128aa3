"""What an error from a service means for the run, whichever client raised it."""

import email.utils
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from prefect_chunks.storage.errors import FinalError, InexactError

_PROVIDER_SDKS = {"openai", "anthropic", "groq", "cerebras", "together"}
_NO_MONEY = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_not_active"
    r"|_spend_limit_(exceeded|reached)|credit balance is too low"
)
_AWS_THROTTLED = re.compile(r"Throttl|SlowDown|(Throughput|Limit)Exceeded|TooManyRequests")
Kind = Literal["transient", "throttled", "final", "fatal"]


@dataclass(frozen=True)
class Diagnosis:
    kind: Kind
    """A `throttled` call is retried and slows its step. `final` ends a call, and `fatal` the run."""
    wait: float = 0
    """The seconds that the service asked for."""


def diagnose(error: BaseException) -> Diagnosis:
    if isinstance(error, FinalError | InexactError):
        return Diagnosis("final")
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore, for which a 400 can mean what a 429 does.
        about, code = response.get("ResponseMetadata", {}), response.get("Error", {}).get("Code")
        status = 429 if _AWS_THROTTLED.search(str(code)) else about.get("HTTPStatusCode")
        headers = about.get("HTTPHeaders")
    else:
        names = ("status_code", "status")
        found = (getattr(holder, name, None) for holder in (error, response) for name in names)
        status = next((value for value in found if isinstance(value, int)), None)
        headers = getattr(response, "headers", None) or getattr(error, "headers", None)
    wait = _wait(headers, getattr(error, "retry_after", None))
    if status is None and not wait and error.__cause__:
        return diagnose(error.__cause__)
    packages = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    body = str(getattr(error, "body", "")) if packages & _PROVIDER_SDKS else None
    return Diagnosis(kind_of(status or 0, body), wait)


def kind_of(status: int, provider_body: str | None) -> Kind:
    """`provider_body` is None unless a model provider answered: a website's 401 is one page's."""
    if not 400 <= status < 500 or status in (408, 409):
        return "transient"
    if provider_body is not None and (401 <= status <= 404 or _NO_MONEY.search(provider_body)):
        return "fatal"
    return "throttled" if status == 429 else "final"


def _wait(headers: Any, otherwise: Any) -> float:
    named = {str(k).lower(): v for k, v in headers.items()} if hasattr(headers, "items") else {}
    with suppress(KeyError, ValueError):
        return max(0.0, float(named["retry-after-ms"]) / 1000)
    value = named.get("retry-after", otherwise)
    with suppress(TypeError, ValueError):
        return max(0.0, float(value))
    with suppress(AttributeError, TypeError, ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return 0
