"""The event loop of async calls: one for a process, since clients are bound to their first loop."""

import asyncio
import os
import socket
import threading
import weakref
from contextlib import suppress
from typing import Any


class Loop(asyncio.SelectorEventLoop):
    """Ends httpx's connections when no step is left, so that its clients work in another loop."""

    def __init__(self) -> None:
        super().__init__()
        self.users = weakref.WeakSet[object]()
        self._pooled = weakref.WeakSet[asyncio.Transport]()

    async def create_connection(self, *args: Any, **kwargs: Any) -> Any:
        transport, protocol = await super().create_connection(*args, **kwargs)
        if _is_of_httpx(protocol):
            self._pooled.add(transport)
        return transport, protocol

    async def release(self, user: object) -> None:
        self.users.discard(user)
        for transport in [] if self.users else list(self._pooled):
            transport.abort()
        await asyncio.sleep(0)  # The sockets close in the loop's next round.


def _is_of_httpx(protocol: object) -> bool:
    """Its pool replaces a connection that has ended. Other clients may not."""
    return type(protocol).__module__.startswith("anyio.")


def end_idle_connections() -> None:
    """Those of a notebook's loop, which the run blocks: a call on one would be sent and then fail."""
    with suppress(RuntimeError):  # No loop is running in this thread.
        for transport in list(getattr(asyncio.get_running_loop(), "_transports", {}).values()):
            if _is_of_httpx(transport.get_protocol()) and not transport.is_reading():
                with suppress(OSError):
                    transport.get_extra_info("socket").shutdown(socket.SHUT_RDWR)


_loops: dict[int, Loop] = {}
_starting = threading.Lock()


def event_loop() -> Loop:
    with _starting:
        if (pid := os.getpid()) not in _loops:
            _loops[pid] = loop = Loop()
            threading.Thread(target=loop.run_forever, name="prefect-chunks", daemon=True).start()
        return _loops[pid]
