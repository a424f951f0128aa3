"""The event loop of async calls: one for a process, since clients are bound to their first loop."""

import asyncio
import os
import threading
import weakref
from typing import Any


class Loop(asyncio.SelectorEventLoop):
    """Ends httpx's connections when no step is left, so that its clients work in another loop."""

    def __init__(self) -> None:
        super().__init__()
        self.users = weakref.WeakSet[object]()
        self._pooled = weakref.WeakSet[asyncio.Transport]()

    async def create_connection(self, *args: Any, **kwargs: Any) -> Any:
        transport, protocol = await super().create_connection(*args, **kwargs)
        if type(protocol).__module__.startswith("anyio."):  # Other clients may not connect again.
            self._pooled.add(transport)
        return transport, protocol

    async def release(self, user: object) -> None:
        self.users.discard(user)
        for transport in [] if self.users else list(self._pooled):
            transport.abort()
        await asyncio.sleep(0)  # The sockets close in the loop's next round.


_loops: dict[int, Loop] = {}
_starting = threading.Lock()


def event_loop() -> Loop:
    with _starting:
        if (pid := os.getpid()) not in _loops:
            _loops[pid] = loop = Loop()
            threading.Thread(target=loop.run_forever, name="prefect-chunks", daemon=True).start()
        return _loops[pid]
