"""A stand-in for the APIs of OpenAI and Anthropic on loopback, which counts what it is asked.

As a script, `python provider.py PORT SECONDS` serves replies that each take that long.
"""

import asyncio
import json
import re
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

TOKENS_IN, TOKENS_OUT = 1000, 100
_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}


@dataclass
class Said:
    """A reply that ends otherwise than normally: `cut` or `refused`."""

    text: str
    end: str


@dataclass
class Failed:
    """An error. In a batch, the status 408 stands for a request that expired."""

    status: int
    code: str = ""
    headers: dict = field(default_factory=dict)


@dataclass
class Batch:
    id: str
    kind: str
    requests: list
    created: float
    fields: dict
    status: str = "in_progress"
    results: list = field(default_factory=list)


def text_of(body):
    return body["messages"][-1]["content"]


class Provider:
    def __init__(self):
        self.answer = lambda body: text_of(body).upper()
        """Gives a text, a `Said` or a `Failed`."""
        self.intercept = lambda event: None
        """Hears `before create`, `after create` and so on. A `Failed` that it returns is sent."""
        self.live, self.batched, self.keys = [], [], set()
        """The bodies of all requests, and the keys that they came with."""
        self.batches, self.files, self.uploads = [], {}, 0
        self.seconds, self.running, self.most_running, self.capacity = 0, 0, 0, None
        self.holding, self.most_requests, self.queue = False, 50_000, None
        """While `holding`, batches do not end. `queue` is how many requests OpenAI may hold."""

    def asked(self):
        """The texts of the requests since the last time, live or in batches, sorted."""
        bodies, self.live, self.batched = self.live + self.batched, [], []
        return sorted(map(text_of, bodies))

    def application(self):
        app = web.Application(middlewares=[self._intercepting], client_max_size=256 << 20)
        routes = [
            ("POST", "/v1/chat/completions", self._complete, "live"),
            ("POST", "/v1/messages", self._complete, "live"),
            ("POST", "/v1/files", self._upload, "upload"),
            ("GET", "/v1/files/{id}/content", self._content, "results"),
            ("DELETE", "/v1/files/{id}", self._delete, "delete"),
            ("GET", "/v1/messages/batches/{id}/results", self._results, "results"),
        ]
        for root in ("/v1/batches", "/v1/messages/batches"):
            routes += [("POST", root, self._create, "create"), ("GET", root, self._list, "list")]
            routes.append(("GET", root + "/{id}", self._retrieve, "poll"))
        self._events = {handler: event for _, _, handler, event in routes}
        app.add_routes([web.route(*route[:3]) for route in routes])
        return app

    @web.middleware
    async def _intercepting(self, request, handler):
        event = self._events.get(request.match_info.handler, "other")
        self.keys.add(request.headers.get("x-api-key") or request.headers.get("Authorization"))
        await request.read() if event != "upload" else None
        if failed := self.intercept(f"before {event}"):
            return _error(failed)
        response = await handler(request)
        failed = self.intercept(f"after {event}")
        if failed and not failed.status:  # The reply is lost on its way.
            request.transport.abort()
        return _error(failed) if failed and failed.status else response

    async def _complete(self, request):
        body, kind = await request.json(), _kind(request)
        if not body["messages"]:
            return _error(Failed(400))
        self.live.append(body)
        if self.capacity is not None and self.running >= self.capacity:
            return _error(Failed(429, "rate_limit_exceeded", {"retry-after-ms": "5"}))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(self.seconds)
        self.running -= 1
        said = self._checked(kind, body)
        return (
            _error(said)
            if isinstance(said, Failed)
            else web.json_response(_reply(kind, body, said))
        )

    def _checked(self, kind, body):
        roles = {turn["role"] for turn in body["messages"]}
        has_null = any(None in turn.values() for turn in body["messages"])
        if has_null or (kind == "anthropic" and ("system" in roles or "max_tokens" not in body)):
            return Failed(400)
        return self.answer(body)

    async def _upload(self, request):
        form = await request.post()
        self.uploads += 1
        self.files[name := f"file-{self.uploads}"] = form["file"].file.read()
        return web.json_response({"id": name, "object": "file", "created_at": int(time.time())})

    async def _content(self, request):
        return web.Response(body=self.files[request.match_info["id"]])

    async def _delete(self, request):
        self.files.pop(request.match_info["id"], None)
        return web.json_response({"deleted": True})

    async def _create(self, request):
        kind, fields = _kind(request), await request.json()
        if kind == "openai":
            lines = map(json.loads, self.files[fields["input_file_id"]].splitlines())
            requests = [(line["custom_id"], line["body"]) for line in lines]
        else:
            requests = [(one["custom_id"], one["params"]) for one in fields.pop("requests")]
        names = {name for name, _ in requests if re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name)}
        if not 0 < len(requests) == len(names) <= self.most_requests:
            return _error(Failed(400))
        queued = sum(len(b.requests) for b in self.batches if b.status == "in_progress")
        batch = self.add(kind, requests, fields)
        if self.queue is not None and queued + len(requests) > self.queue:
            batch.status = "failed"
            fields["errors"] = {"data": [{"code": "token_limit_exceeded", "message": "Full."}]}
        else:
            self.batched += [body for _, body in requests]
        return web.json_response(self._shown(batch))

    def add(self, kind, requests, fields):
        self.batches.append(
            Batch(f"batch_{len(self.batches)}", kind, requests, time.time(), fields)
        )
        return self.batches[-1]

    def end(self, batch, cancel_after=None):
        """Answer a batch's requests, or only the first ones, and list the results in another order."""
        for number, (name, body) in enumerate(batch.requests):
            is_cancelled = cancel_after is not None and number >= cancel_after
            said = Failed(408, "canceled") if is_cancelled else self._checked(batch.kind, body)
            batch.results.insert(
                0, (isinstance(said, Failed), _result(batch.kind, name, body, said))
            )
        for field_name, wanted in (("output_file_id", False), ("error_file_id", True)):
            if lines := [line for failed, line in batch.results if failed == wanted]:
                batch.fields[field_name] = name = f"{batch.id}-{field_name}"
                self.files[name] = _json_lines(lines)
        has_expired = "batch_expired" in str(batch.results)
        batch.status = "cancelled" if cancel_after else "expired" if has_expired else "completed"

    def _shown(self, batch):
        if batch.kind == "openai":
            return {
                "id": batch.id,
                "status": batch.status,
                "created_at": int(batch.created),
            } | batch.fields
        counts = dict.fromkeys(("succeeded", "errored", "canceled", "expired"), 0)
        for _, line in batch.results:
            counts[line["result"]["type"]] += 1
        has_ended = batch.status != "in_progress"
        return {
            "id": batch.id,
            "processing_status": "ended" if has_ended else "in_progress",
            "request_counts": counts | {"processing": 0 if has_ended else len(batch.requests)},
            "created_at": datetime.fromtimestamp(batch.created, UTC).isoformat(),
            "results_url": f"{self.url}/v1/messages/batches/{batch.id}/results"
            if has_ended
            else None,
        }

    def _advanced(self, batch):
        if batch.status == "in_progress" and not self.holding:
            self.end(batch)
        return batch

    def _found(self, request):
        for batch in self.batches:
            if batch.id == request.match_info["id"]:
                return self._advanced(batch)
        raise web.HTTPNotFound

    async def _retrieve(self, request):
        return web.json_response(self._shown(self._found(request)))

    async def _results(self, request):
        return web.Response(body=_json_lines(line for _, line in self._found(request).results))

    async def _list(self, request):
        """Newest first, in pages of two so that clients must turn them."""
        own = [self._advanced(b) for b in reversed(self.batches) if b.kind == _kind(request)]
        ids, query = [batch.id for batch in own], request.query
        after = query.get("after") or query.get("after_id")
        rest = own[ids.index(after) + 1 :] if after else own
        page = rest[: min(2, int(query.get("limit", 20)))]
        more = {"has_more": len(rest) > len(page), "last_id": page[-1].id if page else None}
        return web.json_response({"data": list(map(self._shown, page))} | more)


def _kind(request):
    return "anthropic" if request.path.startswith("/v1/messages") else "openai"


def _json_lines(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode(
        errors="backslashreplace"
    )


def _error_body(failed):
    kind = _ERROR_TYPES.get(failed.status, "api_error")
    return {"type": "error", "error": {"type": kind, "code": failed.code, "message": failed.code}}


def _error(failed):
    return web.json_response(_error_body(failed), status=failed.status, headers=failed.headers)


def _reply(kind, body, said):
    text, end = (said, "") if isinstance(said, str) else (said.text, said.end)
    common = {"id": "reply", "model": body["model"]}
    if kind == "anthropic":
        return common | {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "text", "text": text}],
            "stop_reason": {"": "end_turn", "cut": "max_tokens", "refused": "refusal"}[end],
            "usage": {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT},
        }
    message = {"content": None, "refusal": text} if end == "refused" else {"content": text}
    choice = {"index": 0, "finish_reason": "length" if end == "cut" else "stop"}
    usage = {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT}
    return common | {
        "object": "chat.completion",
        "created": 0,
        "choices": [choice | {"message": {"role": "assistant", **message}}],
        "usage": usage | {"total_tokens": TOKENS_IN + TOKENS_OUT},
    }


def _result(kind, name, body, said):
    failed = said if isinstance(said, Failed) else None
    if kind == "anthropic":
        if failed and failed.status == 408:
            result = {"type": failed.code or "expired"}
        elif failed:
            result = {"type": "errored", "error": _error_body(failed)}
        else:
            result = {"type": "succeeded", "message": _reply(kind, body, said)}
        return {"custom_id": name, "result": result}
    if failed and failed.status == 408:
        return {"custom_id": name, "response": None, "error": {"code": "batch_expired"}}
    content = _error_body(failed) if failed else _reply(kind, body, said)
    response = {"status_code": failed.status if failed else 200, "body": content}
    return {"custom_id": name, "response": response, "error": None}


@contextmanager
def serving():
    """A `Provider` in a thread. Its `environment` points both SDKs at it."""
    provider, loop = Provider(), asyncio.new_event_loop()
    runner = web.AppRunner(provider.application(), shutdown_timeout=0.1, access_log=None)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start())
    provider.url = url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    provider.environment = {"OPENAI_BASE_URL": f"{url}/v1", "ANTHROPIC_BASE_URL": url}
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield provider
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


if __name__ == "__main__":
    alone = Provider()
    alone.seconds = float(sys.argv[2])
    application = alone.application()

    async def count(_):
        return web.json_response(len(alone.asked()))

    application.router.add_get("/count", count)
    web.run_app(application, host="127.0.0.1", port=int(sys.argv[1]), backlog=1024, access_log=None)
