"""One `chat` step's request: what is sent for a row, and what a reply is worth and costs."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from pydantic import BaseModel, ValidationError

from prefect_chunks.engine.steps.service import plain
from prefect_chunks.llm.prices import Prices
from prefect_chunks.llm.provider import Json, Provider, Reply
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import ChunksError, FinalError, UsageError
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
        given = self.base_url or os.environ.get(self._variable("BASE_URL"))
        return (given or self.kind.default_address).strip().rstrip("/")

    def _variable(self, name: str) -> str:
        return f"{self.kind.name.upper()}_{name}"

    @property
    def fingerprint(self) -> str:
        """It takes the schema from pydantic and not from the SDK, so that an upgrade costs nothing."""
        model = self.response_format
        schema = json.dumps(model.model_json_schema()) if model else None  # Fields' order matters.
        parameters = json.loads(msgspec.json.encode(self.parameters), parse_float=_number)
        return digest(self.kind.name, redact(self.address), parameters, schema)

    @cached_property
    def provider(self) -> Provider:
        if not self.address.lower().startswith(("http://", "https://")):
            raise UsageError(
                f"chat's address {redact(self.address)!r} does not start with http:// or https://, so "
                f"it sent nothing. Correct base_url or {self._variable('BASE_URL')}."
            )
        settings, variable = dict(self.settings), self._variable("API_KEY")
        key = settings.get("api_key") or os.environ.get(variable, "")
        if key != key.strip():  # As when it was read from a file. No header can hold a line break.
            settings["api_key"] = key.strip()
        if not (key or os.environ.get(self._variable("AUTH_TOKEN"))):
            if self.address == self.kind.default_address:
                raise UsageError(f"chat has no key, so it sent nothing. Set {variable}.")
            settings["api_key"] = "none"  # A local server needs no key, but the SDK insists on one.
        return self.kind(self.address, settings)

    @cached_property
    def prices(self) -> Prices:
        return Prices(self.kind.name, self.address, self.parameters["model"], self.given_prices)

    @cached_property
    def sent_parameters(self) -> Json:
        model, own = self.response_format, self.parameters
        return own | self.provider.format_of(model, own) if model else own

    def body(self, messages: Any) -> Json:
        if isinstance(messages, str):
            return self.provider.body(self.sent_parameters, [{"role": "user", "content": messages}])
        are_turns = isinstance(messages, list | tuple) and all(
            isinstance(turn, dict) and turn.get("role") for turn in messages
        )
        if not (messages and are_turns):
            raise FinalError(
                f"Column {self.input!r} must be text, or a list of turns that each have a role and "
                f"content, not {messages!r:.80}."
            )
        return self.provider.body(self.sent_parameters, plain(messages))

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


def _number(text: str) -> float:
    """So that `0.0` counts as `0`."""
    return int(number) if (number := float(text)).is_integer() else number


def digest_of(messages: Any) -> str:
    """Raises `FinalError` for what JSON cannot hold."""
    try:
        return digest(plain(messages))
    except (TypeError, ValueError, msgspec.EncodeError) as error:
        raise FinalError(f"The messages cannot be sent as JSON: {error}.") from None


def invalid(error: ValidationError) -> InvalidReplyError:
    problems = (
        f"{'.'.join(map(str, problem['loc'])) or 'the reply'}: {problem['msg']}"
        for problem in error.errors()[:3]
    )
    return InvalidReplyError(f"The reply is no valid {error.title} ({'; '.join(problems)}).")
