"""One `chat` step's request: what is sent for a row, and what a reply is worth and costs."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from pydantic import BaseModel, ValidationError

from prefect_chunks.engine.execution.diagnosis import FinalError
from prefect_chunks.llm.prices import Prices
from prefect_chunks.llm.provider import Json, Provider, Reply
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import ChunksError, UsageError
from prefect_chunks.storage.redact import redact

_BYTES_A_TOKEN = 3  # English has about 4, so estimates are on the high side.
_LONGEST_GUESS = 4096


class InvalidReplyError(ChunksError):
    """A reply does not fit `response_format`."""


@dataclass(frozen=True, repr=False)
class Request:
    kind: type[Provider]
    base_url: str | None
    settings: Json
    """The client's own, such as its key. They are no part of the fingerprint."""
    parameters: Json
    response_format: type[BaseModel] | None
    given_prices: tuple[float, float] | None
    input: str
    output: str

    @property
    def address(self) -> str:
        variable = os.environ.get(f"{self.kind.name.upper()}_BASE_URL")
        return (self.base_url or variable or self.kind.default_address).rstrip("/")

    @property
    def fingerprint(self) -> str:
        """It takes the schema from pydantic and not from the SDK, so that an upgrade costs nothing."""
        model = self.response_format
        schema = json.dumps(model.model_json_schema()) if model else None  # Fields' order matters.
        return digest(self.kind.name, redact(self.address), self.parameters, schema)

    @cached_property
    def provider(self) -> Provider:
        settings, prefix = dict(self.settings), self.kind.name.upper()
        has_key = "api_key" in settings or any(
            os.environ.get(f"{prefix}_{name}") for name in ("API_KEY", "AUTH_TOKEN")
        )
        if not has_key and self.address == self.kind.default_address:
            raise UsageError(f"chat has no key, so it sent nothing. Set {prefix}_API_KEY.")
        if not has_key:
            settings["api_key"] = "none"  # A local server needs no key, but the SDK insists on one.
        return self.kind(self.address, settings)

    @cached_property
    def prices(self) -> Prices:
        return Prices(self.kind(self.address, {}), self.parameters["model"], self.given_prices)

    @cached_property
    def sent_parameters(self) -> Json:
        model, own = self.response_format, self.parameters
        return own | self.provider.format_of(model, own) if model else own

    def body(self, messages: Any) -> Json:
        if isinstance(messages, str):
            return self.provider.body(self.sent_parameters, [{"role": "user", "content": messages}])
        are_turns = isinstance(messages, list) and all(
            isinstance(turn, dict) and turn.get("role") for turn in messages
        )
        if not (messages and are_turns):
            raise FinalError(
                f"Column {self.input!r} must be text, or a list of turns that each have a role and "
                f"content, not {messages!r:.80}."
            )
        return self.provider.body(self.sent_parameters, _without_nulls(messages))

    @property
    def outputs(self) -> tuple[str, str]:
        return self.output, f"{self.output}_usage"

    def row(self, reply: Reply) -> Json:
        usage = {name: reply.usage.get(name) for name in ("input_tokens", "output_tokens")}
        return dict(zip(self.outputs, (reply.text, usage), strict=True))

    def fault(self, reply: Reply) -> InvalidReplyError | None:
        """Why to ask again. A bug in a validator is no reason: the parsing step reports that."""
        try:
            if self.response_format:
                self.response_format.model_validate_json(reply.text)
        except ValidationError as error:
            return invalid(error)
        except Exception:
            return None
        return None

    def cost(self, reply: Reply, sent_bytes: int, batch: bool) -> float:
        """By the length of the texts if the server counted no tokens, so that a budget still holds."""
        guess = _tokens(sent_bytes, len(reply.text.encode()) // _BYTES_A_TOKEN)
        return self.prices.of(reply.usage or guess, batch)

    def estimate(self, sent_bytes: int, usual: float | None) -> float:
        """What a request will cost in a batch. Until some have, each is taken to use all its tokens."""
        limits = (self.parameters.get(name) for name in ("max_completion_tokens", "max_tokens"))
        longest = 0 if usual else next(filter(None, limits), _LONGEST_GUESS)
        return max(usual or 0, self.prices.of(_tokens(sent_bytes, longest), batch=True))


def _tokens(sent_bytes: int, received: int) -> dict[str, int]:
    return {"input_tokens": sent_bytes // _BYTES_A_TOKEN, "output_tokens": received}


def _without_nulls(value: Any) -> Any:
    """A Parquet or Arrow column gives each turn its neighbours' keys, as nulls that providers refuse."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def digest_of(messages: Any) -> str:
    """Raises `FinalError` for what JSON cannot hold."""
    try:
        return digest(messages)
    except (TypeError, ValueError, msgspec.EncodeError) as error:
        raise FinalError(f"The messages cannot be sent as JSON: {error}.") from None


def invalid(error: ValidationError) -> InvalidReplyError:
    problems = (
        f"{'.'.join(map(str, problem['loc'])) or 'the reply'}: {problem['msg']}"
        for problem in error.errors()[:3]
    )
    return InvalidReplyError(f"The reply is no valid {error.title} ({'; '.join(problems)}).")
