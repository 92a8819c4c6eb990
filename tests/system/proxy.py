"""Passes loopback connections on, and resets them on request."""

import contextlib
import select
import socket
import struct
import threading


class Proxy:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.target = None
        self._generation = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        """Each connection ends at its next bytes, so in the middle of a request or an answer."""
        self._generation += 1

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._pass_on, args=(client,), daemon=True).start()

    def _pass_on(self, client):
        generation = self._generation
        with client, socket.socket() as server, contextlib.suppress(OSError):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            server.connect(("127.0.0.1", self.target))
            while True:
                [source, *_], _, _ = select.select([client, server], [], [])
                if not (data := source.recv(65536)):
                    return
                is_doomed = generation != self._generation
                if (
                    source is client or not is_doomed
                ):  # the server has it, and the client never hears
                    (server if source is client else client).sendall(data)
                if is_doomed:
                    return
