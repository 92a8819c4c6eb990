"""Accepts the connections of one listener, and takes them in groups while very many are coming.

Each heartbeat of a large cluster comes on a connection of its own. To wake up for each one costs
far more CPU than to answer a dozen in a row, and a heartbeat can well wait for some milliseconds.
"""

import socket
from collections import deque

import anyio
import anyio.lowlevel

_BUSY_CONNECTIONS_PER_SECOND = 100
_GATHER_SECONDS = 0.04
_RETRY_SECONDS = 0.01


class Acceptor:
    """This accepts each connection at once, except that a busy listener lets several gather."""

    def __init__(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._accepted_at: deque[float] = deque(maxlen=_BUSY_CONNECTIONS_PER_SECOND)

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
