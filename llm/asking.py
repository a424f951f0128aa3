"""The function of a `chat` step. It returns the reply as the model wrote it."""

import asyncio
import gc
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import msgspec

from prefect_chunks.engine.execution.spending import spend
from prefect_chunks.engine.steps.service import Outstanding, Service
from prefect_chunks.llm.batches import Batches
from prefect_chunks.llm.provider import Json, Reply
from prefect_chunks.llm.request import Request, digest_of
from prefect_chunks.llm.unused import Unused
from prefect_chunks.storage.errors import ChunksError, FinalError, StorageError, UsageError

_OBJECTS_A_COLLECTION = 50_000


@dataclass(frozen=True, repr=False)
class Chat(Service):
    request: Request
    batch: bool
    unused: Unused | None = None
    failed: Mapping[str, str] = field(default_factory=dict)
    """By the digest of its messages, why a request has no reply from this run's batches."""

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.request.outputs

    def __fingerprint__(self) -> str:
        return self.request.fingerprint

    def require_price(self) -> None:
        if not replace(self.request).prices.are_known:
            raise UsageError(
                f"budget cannot be kept, because the price of {self.request.parameters['model']!r} "
                "is not known. Nothing was run. Give chat prices=(input, output), in dollars a "
                "million tokens."
            )

    def cost_like(self, results: Sequence[Sequence[Any]]) -> float | None:
        prices, costs = replace(self.request).prices, []
        for result in results:
            match result:  # A step that was no chat before has other results.
                case _, {"input_tokens": int(), "output_tokens": int()} as usage:
                    costs.append(prices.of(usage, self.batch))
        return fmean(costs) if costs else None

    @contextmanager
    def session(self, outstanding: Outstanding) -> Iterator[Chat]:
        request = replace(self.request, base_url=self.request.address)  # With clients of its own.
        unused = Unused(outstanding.notes)
        batches = Batches(request, outstanding, unused)
        if not (outstanding.count or batches.pending):
            yield replace(self, request=request, unused=unused)
            return
        provider = request.provider
        with _collecting_seldom(), closing(provider):
            # Whatever is wrong with the set-up shows here, before a request and not after its reply.
            _ = provider.sdk, request.sent_parameters, request.prices.are_known
            unused.revive(request, outstanding)
            batches.run(submit=self.batch)
            yield replace(self, request=request, unused=unused, failed=batches.errors)

    async def __call__(self, value: Any) -> Json:
        request, messages, unused = self.request, digest_of(value), self.unused
        body = request.body(value)
        if unused is None:
            raise UsageError("chat(...) is a step for a job. To try it, run the job with limit=1.")
        if self.batch:
            raise FinalError(self.failed.get(messages, "No batch has answered it. Run again."))
        content = msgspec.json.encode(body)
        reply = await self._send(content)
        spend(cost := request.cost(reply, len(content), batch=False))
        if reply.problem:
            raise FinalError(reply.problem)
        if fault := request.fault(reply):
            await asyncio.to_thread(unused.keep, messages, reply, cost)
            raise fault
        if messages in unused.stored:
            with suppress(StorageError):  # A file too many is no reason to lose the reply.
                await asyncio.to_thread(unused.drop, messages)
        return request.row(reply)

    async def _send(self, content: bytes) -> Reply:
        """Through the SDK's plain `post`: its typed methods take longer than all the rest of a call."""
        provider = self.request.provider
        address = provider.address + provider.path  # Whole, which spares the SDK joining the two.
        try:
            received = await provider.live.post(address, content=content, cast_to=bytes)
        except provider.sdk.APIConnectionError as error:  # It calls a closed port a timeout.
            cause = str(error.__cause__ or "") or error.message
            raise ChunksError(f"No reply from {provider.address}: {cause}") from None
        try:
            return provider.reply(json.loads(received))
        except AttributeError, LookupError, TypeError, ValueError:
            raise ChunksError(
                f"{provider.address} did not answer as {provider.name}'s API does. Check base_url. "
                f"It sent {received[:200]!r}."
            ) from None


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Have the garbage collector wait for more new objects.

    At its usual pace, the requests in flight live through so many collections that they set off full
    ones, which take a quarter of the run's time.
    """
    usual = gc.get_threshold()[0]
    if not 0 < usual < _OBJECTS_A_COLLECTION:  # The user has chosen, or another run is doing this.
        yield
        return
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(usual)
