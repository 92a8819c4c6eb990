"""A real HTTP proxy on loopback."""

import socket

from tests.support import prerequisites
from tests.support.servers import Server


class Tinyproxy(Server):
    def __init__(self, folder, *settings):
        super().__init__(folder)
        self._settings = settings

    def command(self):
        lines = [f"Port {self.port}", "Listen 127.0.0.1", "LogLevel Connect", *self._settings]
        (self.folder / "tinyproxy.conf").write_text("\n".join(lines) + "\n")
        return [prerequisites.program("tinyproxy"), "-d", "-c", "tinyproxy.conf"]

    def answers(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        return True

    def requests(self):
        """Return the method and the target of each request that it was sent."""
        lines = (self.folder / "server.log").read_text().splitlines()
        return [tuple(line.split()[-3:-1]) for line in lines if "Request (file descriptor" in line]
