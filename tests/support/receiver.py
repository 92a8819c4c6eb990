"""A local server that takes webhooks."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.bodies, self.pings = [], [], []
        self.lock = threading.Lock()
        self.statuses = []
        """The next answers. After those it takes everything."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        with self.server.lock:  # Tests pair each request with its body.
            self.server.requests.append(self)
            if status == 200:
                self.server.bodies.append(body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(f"you asked for {self.path} as {self.headers['Authorization']}".encode())

    def do_HEAD(self):
        self.server.pings.append(self.path)
        self.send_response(404)
        self.end_headers()

    def log_message(self, *arguments):
        pass
