"""Accepts the connections of one listener, and takes them in groups while very many are coming.

Each heartbeat of a large cluster comes on a connection of its own. To wake up for each one costs
far more CPU than to answer a dozen in a row, and a heartbeat can well wait for some milliseconds.
"""

import socket
from collections import deque

import anyio
import anyio.lowlevel

_BUSY_CONNECTIONS_A_SECOND = 100
_GATHER_SECONDS = 0.04
_RETRY_SECONDS = 0.01


class Acceptor:
    """A listener that is not busy has each connection accepted as soon as it comes."""

    def __init__(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._accepted_at: deque[float] = deque(maxlen=_BUSY_CONNECTIONS_A_SECOND)

    async def accept(self) -> socket.socket:
        """Wait for the next connection, and return it."""
        await anyio.lowlevel.checkpoint()  # The earlier connections must get their turn too.
        while True:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                if self._is_busy():
                    await anyio.sleep(_GATHER_SECONDS)
                await anyio.wait_readable(self._listener)
            except OSError:  # The client has hung up, or no descriptor is free.
                await anyio.sleep(_RETRY_SECONDS)
            else:
                self._accepted_at.append(anyio.current_time())
                return connection

    def _is_busy(self) -> bool:
        times = self._accepted_at
        return len(times) == times.maxlen and anyio.current_time() - times[0] < 1.0
