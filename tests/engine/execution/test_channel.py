"""Messages between the flow's process and a worker."""

import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from prefect_chunks.engine.execution.channel import Channel


def exchange(talk):
    """What arrives, when `talk` is given the other end of a socket."""
    (ours, theirs), heard = socket.socketpair(), []
    handlers = [lambda *message: heard.append(message)] * 2
    listener = threading.Thread(target=Channel(theirs).listen, args=handlers, daemon=True)
    listener.start()
    with ours:
        talk(ours)
    listener.join(60)
    assert not listener.is_alive()
    return heard


def test_large_messages_from_many_threads_arrive_whole():
    messages = [(n, pa.py_buffer(bytes([n]) * (n << 17)), [str(n)] * 9999) for n in range(20)]

    def talk(end):
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(Channel(end).send, *zip(*messages, strict=True)))

    assert sorted(exchange(talk)) == messages


def test_a_message_that_cannot_be_pickled_leaves_the_channel_usable():
    def talk(end):
        channel = Channel(end)
        with pytest.raises(RuntimeError, match=r"cannot pickle.*workers=0"):
            channel.send(0, bytes(1 << 20), threading.Lock())
        channel.send(1, "next")

    assert exchange(talk) == [(1, "next")]


@pytest.mark.parametrize(
    ("call", "cause"), [(int, "ValueError"), (os.stat, "FileNotFound"), (sys.exit, "SystemExit")]
)
def test_a_message_that_cannot_be_unpickled_is_reported_by_its_number(call, cause):
    class Odd:
        def __reduce__(self):
            return call, ("nothing",)

    def talk(end):
        Channel(end).send(7, Odd())
        Channel(end).send(8, "next")

    (number, error), following = exchange(talk)
    assert (number, following) == (7, (8, "next"))
    assert cause in str(error)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_message_that_is_cut_off_anywhere_is_dropped():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Channel(ours).send(*(message := (1, pa.py_buffer(b"rows"))))
        whole = theirs.recv(1 << 16)
    for size in range(len(whole)):
        assert exchange(lambda end, size=size: end.sendall(whole + whole[:size])) == [message]
