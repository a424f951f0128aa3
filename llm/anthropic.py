"""Anthropic's messages and message batches."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, ClassVar

import msgspec
from pydantic import BaseModel

from prefect_chunks.llm.provider import CUT_OFF, Batch, BatchState, Json, Provider, Refusal, Reply
from prefect_chunks.storage.errors import UsageError

_STATUS = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


class Anthropic(Provider):
    name, client_name = "anthropic", "Anthropic"
    default_address, path = "https://api.anthropic.com", "/v1/messages"
    required: ClassVar[Json] = {"max_tokens": 4096}
    most_requests, most_bytes = 100_000, 250_000_000

    def format_of(self, model: type[BaseModel], parameters: Json) -> Json:
        if _has_free_keys(model.model_json_schema()):  # The SDK would ask for an empty object.
            raise UsageError(
                f"{model.__name__} has a dict, which Anthropic's replies would always leave empty, so "
                "chat sent nothing. Use a model with named fields, or a list of keys and values."
            )
        schema = {"type": "json_schema", "schema": self.sdk.transform_schema(model)}
        return {"output_config": {**parameters.get("output_config", {}), "format": schema}}

    def body(self, parameters: Json, turns: list[Json]) -> Json:
        """Turns with the role `system` join the parameter of that name."""
        own = [turn["content"] for turn in turns if turn["role"] == "system"]
        body = parameters | {"messages": [turn for turn in turns if turn["role"] != "system"]}
        if own:
            parts = filter(None, [parameters.get("system"), *own])
            lists = ([{"type": "text", "text": p}] if isinstance(p, str) else p for p in parts)
            body["system"] = [block for blocks in lists for block in blocks]
        return body

    def reply(self, body: Json) -> Reply:
        reason = body.get("stop_reason")
        reply = Reply("".join(part["text"] for part in body["content"] if part["type"] == "text"))
        if reason == "refusal":
            reply.problem = "The model refused."
        elif reason == "max_tokens":
            reply.problem = CUT_OFF
        elif reason not in ("end_turn", "stop_sequence"):
            reply.problem = f"The model gave no whole text (stop_reason is {reason!r})."
        if counted := body.get("usage"):
            read = counted.get("cache_read_input_tokens") or 0
            written = counted.get("cache_creation_input_tokens") or 0
            reply.usage = {
                "input_tokens": (counted.get("input_tokens") or 0) + read + written,
                "output_tokens": counted.get("output_tokens") or 0,
                "cache_read_tokens": read,
                "cache_write_tokens": written,
            }
        return reply

    def line(self, ticket: str, body: Json) -> bytes:
        return msgspec.json.encode({"custom_id": ticket, "params": body}) + b"\n"

    def prepare(self, batch: Batch, lines: Sequence[bytes]) -> None:
        for newest in self.client.messages.batches.list(limit=1).data:
            batch.reference, batch.since = newest.id, newest.created_at.timestamp()

    def create(self, batch: Batch, lines: Sequence[bytes]) -> str:
        requests = list(map(msgspec.json.decode, lines))
        return str(self.once.messages.batches.create(requests=requests).id)

    def find(self, batch: Batch, known: Collection[str]) -> tuple[str, list[str]]:
        """A batch has no label. Until it ends and shows its tickets, only its size tells."""
        batches, possible = self.client.messages.batches, []
        for other in batches.list(limit=100):  # Newest first.
            if other.id == batch.reference or other.created_at.timestamp() < batch.since:
                break
            size = sum(other.request_counts.to_dict().values())
            if size != len(batch.requests) or other.id in known:
                continue
            if other.processing_status != "ended":
                possible.append(other.id)
            elif other.results_url and not other.archived_at:
                results = batches.results(other.id)
                ticket = next(iter(results)).custom_id
                results.close()
                if ticket in batch.requests:
                    return other.id, []
        return "", possible

    def state(self, batch: Batch) -> BatchState:
        found = self.client.messages.batches.retrieve(batch.id)
        if found.processing_status != "ended":
            return BatchState("running")
        return BatchState("cancelled" if found.request_counts.canceled else "ended")

    def results(self, batch: Batch, state: BatchState) -> Iterator[tuple[str, Reply | Refusal]]:
        for entry in self.client.messages.batches.results(batch.id):
            result = entry.result.to_dict(warnings=False)
            if result["type"] == "succeeded":
                yield entry.custom_id, self.reply(result["message"])
            elif result["type"] == "errored":
                error = result["error"]["error"]
                yield entry.custom_id, Refusal(_STATUS.get(error["type"], 500), str(error))
            else:
                yield entry.custom_id, Refusal(408, result["type"])

    def discard(self, batch: Batch) -> None:
        """The requests were in the body, so nothing was uploaded."""


def _has_free_keys(schema: Any) -> bool:
    if isinstance(schema, dict):
        is_free = schema.get("type") == "object" and "properties" not in schema
        return is_free or _has_free_keys(list(schema.values()))
    return isinstance(schema, list) and any(map(_has_free_keys, schema))
