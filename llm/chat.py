"""`chat`, which makes the step that asks a model and, for a typed reply, the step that parses it."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ValidationError

from prefect_chunks.engine.options import OF_STEPS
from prefect_chunks.engine.steps.definition import Step, step
from prefect_chunks.llm.anthropic import Anthropic
from prefect_chunks.llm.asking import Chat
from prefect_chunks.llm.openai import OpenAI
from prefect_chunks.llm.provider import Provider
from prefect_chunks.llm.request import Request, invalid
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import ChunksError, UsageError
from prefect_chunks.storage.redact import secrets_in

DEFAULTS = {"concurrency": 32, "retries": 5, "timeout": 600}
_PROVIDERS: dict[str, type[Provider]] = {"openai": OpenAI, "anthropic": Anthropic}
_OF_STEP = ("name", "workers", "concurrency", "retries", "timeout", "rate_limit", "remove_columns")
_OF_CLIENT = {
    "api_key": "api_key",
    "extra_headers": "default_headers",
    "extra_query": "default_query",
}
_REFUSED = {
    **dict.fromkeys(set(OF_STEPS) - {*_OF_STEP, "version"}, "it sends one request for each row"),
    **dict.fromkeys(("budget", "max_errors", "limit"), "that is an option of the job"),
    **dict.fromkeys(("stream", "tools", "functions"), "it keeps one whole text for each row"),
    "n": "for several samples, repeat the row",
    "messages": "they come from the column that `input` names",
    "max_retries": "use retries",
    "version": "its results count by the request alone; to ask again, use redo or refresh",
}


def chat(
    model: str,
    *,
    input: str = "messages",
    output: str = "reply",
    response_format: type[BaseModel] | Mapping[str, Any] | None = None,
    batch: bool = False,
    provider: str = "openai",
    base_url: str | None = None,
    prices: Sequence[float] | None = None,
    **options: Any,
) -> Step:
    """A step that sends column `input`, text or a list of turns, and adds `output` and its usage.

    Results count by the request alone: provider, address, model, parameters and response schema.
    With `batch`, the provider's batch API gives the same results for half the price. `prices` is
    dollars a million tokens, (in, out). `options` are a step's, or else go into the request.
    """
    if not isinstance(model, str | os.PathLike):
        raise UsageError(
            'chat makes a step of a model\'s name. In the list, write chat("gpt-4o-mini").'
        )
    if not (isinstance(input, str) and isinstance(output, str)):
        raise UsageError(
            "input and output each name one column. To send several, join them in a function before chat."
        )
    if provider not in _PROVIDERS:
        raise UsageError(
            f"provider is 'openai' or 'anthropic', not {provider!r}. For a server that speaks "
            "OpenAI's API, give its base_url."
        )
    if refused := [name for name in options if name in _REFUSED]:
        raise UsageError(f"chat takes no {refused[0]}: {_REFUSED[refused[0]]}.")
    options = {name: value for name, value in options.items() if value is not None}
    own = {name: options.pop(name) for name in _OF_STEP if name in options}
    settings = {to: value for name, to in _OF_CLIENT.items() if (value := options.pop(name, None))}
    if hasattr(settings.get("api_key"), "get_secret_value"):
        settings["api_key"] = settings["api_key"].get_secret_value()
    if not isinstance(key := settings.get("api_key", ""), str):
        raise UsageError(f"api_key takes text, not a {type(key).__name__}.")
    kind, extra = _PROVIDERS[provider], options.pop("extra_body", {})
    parameters = {**kind.required, **options, **extra, "model": os.fspath(model)}
    if isinstance(response_format, Mapping):
        parameters["response_format"], response_format = dict(response_format), None
    elif response_format and not (
        isinstance(response_format, type) and issubclass(response_format, BaseModel)
    ):
        raise UsageError(f"response_format takes a pydantic model, not {response_format!r}.")
    try:
        digest(parameters)
    except TypeError as error:
        raise UsageError(f"chat's options cannot be sent as JSON: {error}.") from None

    request = Request(
        kind, base_url, settings, parameters, response_format, _checked(prices), input, output
    )
    asking = step(Chat(request, batch), input_columns=[input], **{"name": "chat", **own})
    parsing = None
    if response_format:
        how = {
            "batched": True,
            "independent": True,
            "workers": 0,
            "concurrency": None,
            "retries": 0,
        }
        parse = Parse(response_format, output)
        parsing = step(parse, name=f"parse_{output}", input_columns=[output], **how)
    secrets = tuple(secrets_in([settings, {"api_key": key.strip()}, base_url]))
    return replace(asking, defaults=DEFAULTS, secrets=secrets, then=parsing)


def _checked(prices: Any) -> tuple[float, float] | None:
    match prices:
        case None:
            return None
        case [int() | float(), int() | float()] if all(0 <= one < math.inf for one in prices):
            return float(prices[0]), float(prices[1])
    raise UsageError(f"prices is dollars a million tokens, as (input, output), not {prices!r}.")


@dataclass(frozen=True)
class Parse:
    """A step of its own, so that an edited validator runs again on the stored replies."""

    model: type[BaseModel]
    column: str

    def __fingerprint__(self) -> Any:
        return [self.model, self.column]

    def __call__(self, texts: list[str]) -> dict[str, list[Any]]:
        try:
            return {self.column: [self.model.model_validate_json(text) for text in texts]}
        except ValidationError as error:
            raise ChunksError(
                f"{invalid(error)} An earlier validator took it. To ask the model again, publish "
                "with max_errors, and redo the errors of the chat step."
            ) from None
