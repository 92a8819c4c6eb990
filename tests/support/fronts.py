"""HTTP servers that can be slow, and can fail every request that holds a certain record."""

import contextlib
import http.client
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Front(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.delay = 0.0
        """The seconds between taking a request's records and saying so."""
        self.poisons = {}
        """By the bytes that it fails on: the status that it answers, or None for no answer."""
        self.failures = 0
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # the agent hangs up at its deadline, and when it is killed


class Pager(Front):
    """A webhook's server."""

    def __init__(self):
        super().__init__()
        self.records = []

    def take(self, path, body, content_type):
        self.records.append(json.loads(body))
        return 200, b""


class Gateway(Front):
    """Passes requests on to a real server, as a reverse proxy does."""

    def __init__(self, port):
        super().__init__()
        self._port = port

    def take(self, path, body, content_type):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as server:
            try:
                server.request("POST", path, body, {"Content-Type": content_type})
                answer = server.getresponse()
                return answer.status, answer.read()
            except (OSError, http.client.HTTPException):
                return 502, b"bad gateway"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        front, length = self.server, int(self.headers["Content-Length"])
        if len(body := self.rfile.read(length)) < length:
            return
        statuses = [status for text, status in list(front.poisons.items()) if text in body]
        if statuses:
            front.failures += 1
            if statuses[0] is None:
                self.rfile.read(1)  # until the agent hangs up
                return
            status, answer = statuses[0], b"it does not like this"
        else:
            status, answer = front.take(self.path, body, self.headers.get("Content-Type", ""))
            time.sleep(front.delay)
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *arguments):
        pass
