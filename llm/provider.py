"""What `chat` needs from a provider's API, in words that are the same for all."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent import futures
from functools import cached_property
from importlib import import_module
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec
from pydantic import BaseModel

from prefect_chunks.engine.execution.loop import event_loop
from prefect_chunks.storage.errors import UsageError

Json = dict[str, Any]
CUT_OFF = "The reply was cut off at the token limit. Raise max_tokens."
_BATCH_RETRIES = 5  # Of the SDK, for requests that are safe to repeat.
_CLOSING_SECONDS = 2.0


class Reply(msgspec.Struct):
    text: str
    problem: str = ""
    """Why the text is no whole answer."""
    usage: dict[str, int] = {}
    """Tokens by the names of genai-prices. Empty if the server counted none."""

    def __post_init__(self) -> None:
        try:
            self.text.encode()
        except UnicodeEncodeError:  # Half of a surrogate pair, which no column can hold.
            self.text, self.problem = "", "The reply is not valid Unicode."


class Refusal(NamedTuple):
    """A request of a batch that has no reply. An expired one has the status 408."""

    status: int
    message: str


class Batch(msgspec.Struct):
    """The note that is stored before a batch is created, and stays until its replies are saved."""

    token: str
    requests: dict[str, str]
    """By ticket, the digest of the messages."""
    estimate: float
    begun: float = 0
    since: float = 0
    """A time by the provider's clock that is no later than the batch's creation."""
    reference: str = ""
    """The provider's name for the uploaded file, or for the newest batch before this one."""
    id: str = ""
    summary: str = ""


class BatchState(NamedTuple):
    kind: Literal["running", "ended", "cancelled", "queue full", "failed"]
    message: str = ""
    files: Sequence[str] = ()


def library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UsageError(f"chat needs the extra: install prefect-chunks[llm]. {error}.") from None


class Provider(ABC):
    name: ClassVar[str]
    client_name: ClassVar[str]
    default_address: ClassVar[str]
    path: ClassVar[str]
    required: ClassVar[Json] = {}
    """Defaults for the parameters without which the provider refuses a request."""
    most_requests: ClassVar[int]
    most_bytes: ClassVar[int]

    def __init__(self, address: str, settings: Mapping[str, Any]) -> None:
        self.address, self._settings = address, settings

    def __reduce__(self) -> Any:
        return type(self), (self.address, self._settings)

    @property
    def sdk(self) -> Any:
        return library(self.name)

    @cached_property
    def live(self) -> Any:
        """The step's `retries` and `timeout` stand in for its own, which the run could not count."""
        make = getattr(self.sdk, f"Async{self.client_name}")
        timeout = self.sdk.Timeout(None, connect=self.sdk.DEFAULT_TIMEOUT.connect)
        how = {"max_retries": 0, "timeout": timeout, "http_client": self.sdk.DefaultAioHttpClient()}
        return make(base_url=self.address, **how, **self._settings)

    @cached_property
    def client(self) -> Any:
        make = getattr(self.sdk, self.client_name)
        return make(base_url=self.address, max_retries=_BATCH_RETRIES, **self._settings)

    @property
    def once(self) -> Any:
        """For creating a batch. No SDK sends an idempotency key, so a retry could buy it twice."""
        return self.client.with_options(max_retries=0)

    def close(self) -> None:
        if "client" in vars(self):
            self.client.close()
        if "live" in vars(self):
            closing = asyncio.run_coroutine_threadsafe(self.live.close(), event_loop())
            futures.wait([closing], _CLOSING_SECONDS)

    @abstractmethod
    def format_of(self, model: type[BaseModel], parameters: Json) -> Json:
        """The parameters that ask for JSON in this model's schema."""

    @abstractmethod
    def body(self, parameters: Json, turns: list[Json]) -> Json: ...

    @abstractmethod
    def reply(self, body: Json) -> Reply: ...

    @abstractmethod
    def line(self, ticket: str, body: Json) -> bytes:
        """One request of a batch."""

    @abstractmethod
    def prepare(self, batch: Batch, lines: Sequence[bytes]) -> None:
        """Do all that is free before creating the batch, and set its `since` and `reference`."""

    @abstractmethod
    def create(self, batch: Batch, lines: Sequence[bytes]) -> str:
        """Returns the provider's id."""

    @abstractmethod
    def find(self, batch: Batch, known: Collection[str]) -> tuple[str, list[str]]:
        """For a batch whose creation was not confirmed: its id, or else those that it may have."""

    @abstractmethod
    def state(self, batch: Batch) -> BatchState: ...

    @abstractmethod
    def results(self, batch: Batch, state: BatchState) -> Iterator[tuple[str, Reply | Refusal]]:
        """By ticket, in any order."""

    @abstractmethod
    def discard(self, batch: Batch) -> None:
        """Delete what `prepare` uploaded."""
