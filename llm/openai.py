"""OpenAI's chat completions and batches, which many other servers speak too."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

import msgspec
from pydantic import BaseModel

from prefect_chunks.llm.provider import CUT_OFF, Batch, BatchState, Json, Provider, Refusal, Reply

_ENDPOINT = "/v1/chat/completions"
_TOKEN = "prefect_chunks"
_WHOLE = (None, "stop", "eos", "eos_token", "stop_sequence", "end_turn")


class OpenAI(Provider):
    name, client_name = "openai", "OpenAI"
    default_address, path = "https://api.openai.com/v1", "/chat/completions"
    most_requests, most_bytes = 50_000, 195_000_000

    def format_of(self, model: type[BaseModel], parameters: Json) -> Json:
        schema = self.sdk.pydantic_function_tool(model)["function"]["parameters"]
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", model.__name__)[:64]
        described = {"name": name, "schema": schema, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": described}}

    def body(self, parameters: Json, turns: list[Json]) -> Json:
        own = {name: value for name, value in parameters.items() if name != "system"}
        system = [{"role": "system", "content": parameters["system"]}] if own != parameters else []
        return own | {"messages": [*system, *turns]}

    def reply(self, body: Json) -> Reply:
        choice, counted = body["choices"][0], body.get("usage") or {}
        message, reason = choice["message"], choice.get("finish_reason")
        reply = Reply(message.get("content") or "")
        if message.get("refusal") or reason == "content_filter":
            reply.problem = f"The model refused: {message.get('refusal') or reason}"
        elif reason == "length":
            reply.problem = CUT_OFF
        elif reason not in _WHOLE or not isinstance(message.get("content"), str):
            reply.problem = f"The model gave no whole text (finish_reason is {reason!r})."
        if counted:
            cached = (counted.get("prompt_tokens_details") or {}).get("cached_tokens")
            reply.usage = {
                "input_tokens": counted.get("prompt_tokens") or 0,
                "output_tokens": counted.get("completion_tokens") or 0,
                "cache_read_tokens": cached or 0,
            }
        return reply

    def line(self, ticket: str, body: Json) -> bytes:
        request = {"custom_id": ticket, "method": "POST", "url": _ENDPOINT, "body": body}
        return msgspec.json.encode(request) + b"\n"

    def prepare(self, batch: Batch, lines: Sequence[bytes]) -> None:
        content = f"{_TOKEN}-{batch.token}.jsonl", b"".join(lines)
        file = self.client.files.create(file=content, purpose="batch")
        batch.reference, batch.since = file.id, file.created_at

    def create(self, batch: Batch, lines: Sequence[bytes]) -> str:
        created = self.once.batches.create(
            input_file_id=batch.reference,
            endpoint=_ENDPOINT,
            completion_window="24h",
            metadata={_TOKEN: batch.token},
        )
        return str(created.id)

    def find(self, batch: Batch, known: Collection[str]) -> tuple[str, list[str]]:
        for other in self.client.batches.list(limit=100):  # Newest first.
            if other.input_file_id == batch.reference:
                return other.id, []
            if other.created_at < batch.since - 3600:  # Their servers' clocks may differ.
                break
        return "", []

    def state(self, batch: Batch) -> BatchState:
        found = self.client.batches.retrieve(batch.id)
        files = list(filter(None, [found.output_file_id, found.error_file_id]))
        if found.status == "failed":
            errors = (found.errors and found.errors.data) or []
            is_full = any(error.code == "token_limit_exceeded" for error in errors)
            message = "; ".join(str(error.message) for error in errors[:3])
            return BatchState("queue full" if is_full else "failed", message, files)
        if found.status == "cancelled":
            return BatchState("cancelled", files=files)
        return BatchState(
            "ended" if found.status in ("completed", "expired") else "running", "", files
        )

    def results(self, batch: Batch, state: BatchState) -> Iterator[tuple[str, Reply | Refusal]]:
        for file in state.files:
            # As bytes: text would also be split at a U+2028 inside a reply.
            for line in filter(None, self.client.files.content(file).content.splitlines()):
                result = json.loads(line)
                ticket, response = result["custom_id"], result.get("response")
                if not response:
                    yield ticket, Refusal(408, str(result.get("error")))
                elif response["status_code"] == 200:
                    yield ticket, self.reply(response["body"])
                else:
                    yield ticket, Refusal(response["status_code"], str(response.get("body")))

    def discard(self, batch: Batch) -> None:
        with suppress(self.sdk.APIError):  # The provider deletes it after 30 days.
            self.once.files.delete(batch.reference)
