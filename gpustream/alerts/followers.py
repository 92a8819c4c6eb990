"""Streams firings and resolutions to the clients of `gpustream alerts --follow`."""

import contextlib
from collections.abc import Iterator

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from gpustream.records import Record

_MOST_UNREAD = 10_000


class Followers:
    """This never waits for a follower. The stream of one that falls far behind ends."""

    def __init__(self) -> None:
        self._streams: set[MemoryObjectSendStream[Record]] = set()

    @contextlib.contextmanager
    def follow(self) -> Iterator[MemoryObjectReceiveStream[Record]]:
        """Stream each record that is told from now on."""
        send, receive = anyio.create_memory_object_stream[Record](_MOST_UNREAD)
        self._streams.add(send)
        with send, receive:
            try:
                yield receive
            finally:
                self._streams.discard(send)

    def tell(self, record: Record) -> None:
        """Give a firing or a resolution to every follower."""
        for stream in list(self._streams):
            try:
                stream.send_nowait(record)
            except anyio.WouldBlock:
                self._streams.remove(stream)
                stream.close()
