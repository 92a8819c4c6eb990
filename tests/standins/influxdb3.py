"""A stand-in for InfluxDB 3 Core. No real one has been run beside it.

Its behaviour and its messages follow influxdata/influxdb at 3.10, and at 3.0 where that differs:
`influxdb3_server/src/http.rs`, `influxdb3_write/src/write_buffer` and the catalog's errors.

- A write is answered at the next flush of the write-ahead log, once a second. One with no good line
  is answered at once.
- A body may hold 10 MiB, before and after gzip.
- /write and /api/v2/write store nothing if one line is bad. /api/v3/write_lp stores the good lines
  and names every bad one, with no cap on their number.
- The first value of a column fixes its type for good. Any write, even an empty one, creates its
  database.

It parses only well-formed lines whose fields have plain names, as gpustream writes them.
"""

import gzip
import json
import re
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

TOKEN = "apiv3_stand-in"
_NAME_IS_INVALID = (
    "invalid character in database or rp name: must be ASCII, "
    "containing only letters, numbers, underscores, or hyphens"
)
_LINE = re.compile(rb"((?:[^ \\]++|\\.)++) (.+) (\d+)")
_FIELD = re.compile(r'([^=,]+)=("(?:[^"\\]|\\.)*"|[^,]+)')
_INDEX = re.compile(rb",index=(\d+)")
_DIGITS = b"0123456789.-+"


class _Refused(Exception):
    """Its arguments are the status on the version's own API, the message, and any `data`."""


class InfluxDb3(ThreadingHTTPServer):
    def __init__(self, version="3.10.1", flush_seconds=1.0, keeps_lines=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.version, self.flush_seconds, self.keeps_lines = version, flush_seconds, keeps_lines
        self.most_bytes, self.most_databases, self.most_tables = 10 << 20, 5, 2000
        self.most_columns = 500
        self.refuses_an_eighth = False
        """Whether the lines of every eighth GPU are refused, as if they could not be parsed."""
        self.blocked_paths = set()
        """What a proxy in front of it would answer with 404."""
        self.databases = {}
        """The type of each column, by database and table."""
        self.lines = []
        self.sample_count = 0
        """How many of the stored lines are samples of GPUs, and not alerts about the refusals."""
        self.requests = Counter()
        """By path."""
        self.last_request = 0.0
        """In monotonic time."""
        self.flushes = []
        """For each flush that had anything to write, how many lines each waiting request had."""
        self.may_flush = lambda waiting: True
        """A test can hold the flush back until enough requests are waiting."""
        self.lock = threading.Condition()
        self._waiting, self._is_running = [], True
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        threading.Thread(target=self._flush_forever, daemon=True).start()

    def __exit__(self, *exc_info):
        self._is_running = False
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that is killed in the middle of a request is no fault of the server's."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    @property
    def sink(self):
        return {"type": "influxdb", "url": self.url, "bucket": "gpus", "token": TOKEN}

    def declare(self, database, table, **types):
        columns = self.databases.setdefault(database, {}).setdefault(table, {})
        columns |= {name: f"field::{kind}" for name, kind in types.items()}

    def write(self, database, body, accept_partial):
        if not re.fullmatch(r"[A-Za-z0-9][\w/-]*", database, re.ASCII):
            raise _Refused(400, _NAME_IS_INVALID, None)
        good, bad, verdicts = [], [], {}
        with self.lock:
            if database not in self.databases and len(self.databases) >= self.most_databases:
                limit = f"Adding a new database would exceed limit of {self.most_databases}"
                raise _Refused(422, f"{limit} databases", None)
            tables = {
                name: dict(one) for name, one in self.databases.setdefault(database, {}).items()
            }
            for number, line in enumerate(body.splitlines(), 1):
                # Lines that differ only in their digits get one verdict, which keeps this quick.
                if (shape := line.translate(None, _DIGITS)) not in verdicts:
                    verdicts[shape] = self._check(line, tables)
                index = self.refuses_an_eighth and _INDEX.search(line)
                is_marked = index and int(index[1]) % 8 == 7
                if not (reason := "No fields were provided" if is_marked else verdicts[shape]):
                    good.append(line)
                    continue
                quoted = line.decode()[: None if self.version.startswith("3.0.") else 20]
                bad.append(
                    {"error_message": reason, "line_number": number, "original_line": quoted}
                )
                if not accept_partial:
                    raise _Refused(400, f"line protocol parse failed: {reason}", bad[0])
            self.databases[database] = tables
            if good:
                self._waiting.append(good)
                flush = len(self.flushes)
                self.lock.wait_for(lambda: len(self.flushes) > flush)
        if bad:
            is_limit = any(one["error_message"].startswith("Update to schema") for one in bad)
            raise _Refused(422 if is_limit else 400, "partial write of line protocol occurred", bad)
        if not good:
            raise _Refused(400, "incoming write was empty")

    def _check(self, line, tables):
        """Return why the line is refused, or add its columns to `tables`."""
        table, types = _columns(line)
        if table not in tables and len(tables) >= self.most_tables:
            return (
                "Update to schema would exceed number of tables limit: attempted to create table "
                f"but already have {len(tables)} table(s) (limit: {self.most_tables})"
            )
        columns = tables.setdefault(table, {})
        for name, kind in types:
            if name not in columns and len(columns) >= self.most_columns:
                limit = f"per table limit of {self.most_columns} columns"
                return f"Update to schema would exceed number of columns {limit}"
            if columns.setdefault(name, kind) != kind:
                return (
                    f"invalid column type for column '{name}', "
                    f"expected iox::column_type::{columns[name]}, got iox::column_type::{kind}"
                )
        return None

    def _flush_forever(self):
        while self._is_running:
            time.sleep(self.flush_seconds - time.monotonic() % self.flush_seconds)
            with self.lock:
                if self._waiting and self.may_flush(self._waiting):
                    for lines in self._waiting:
                        self.lines += lines if self.keeps_lines else ()
                        self.sample_count += sum(line.startswith(b"gpu,") for line in lines)
                    self.flushes.append(list(map(len, self._waiting)))
                    self._waiting = []
                    self.lock.notify_all()


def _columns(line):
    series, fields, _ = (part.decode() for part in _LINE.fullmatch(line).groups())
    table, *tags = re.split(r"(?<!\\),", series)
    types = [(tag.partition("=")[0], "tag") for tag in tags]
    for name, text in _FIELD.findall(fields):
        types.append((name, "field::" + {'"': "string", "i": "integer"}.get(text[-1], "float")))
    return table, types


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        server, url = self.server, urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests[url.path] += 1
        server.last_request = time.monotonic()
        if url.path in server.blocked_paths:
            return self._send(404, "Not Found")
        if self.headers.get("Authorization") not in (f"Token {TOKEN}", f"Bearer {TOKEN}"):
            return self._send(401, {"error": "the request was not authenticated"})
        if url.path == "/ping":
            return self._ping()
        if url.path == "/query":
            return self._show_field_keys(query["db"])
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        try:
            if len(body) > server.most_bytes:
                too_large = f"max request size ({server.most_bytes} bytes) exceeded"
                raise _Refused(500 if self._is_old else 413, too_large)
            is_own_api = url.path == "/api/v3/write_lp"
            accept_partial = is_own_api and query.get("accept_partial") != "false"
            server.write(query.get("db") or query["bucket"], body, accept_partial)
        except _Refused as refusal:
            return self._refuse(url.path, *refusal.args)
        return self._send(204, "")

    def do_GET(self):
        self.do_POST()

    @property
    def _is_old(self):
        return self.server.version.startswith("3.0.")

    def _refuse(self, path, status, message, *data):
        if path == "/api/v2/write" and not self._is_old:
            if status == 413:
                return self._send(413, {"code": "request too large", "message": message})
            prefix = "" if message == _NAME_IS_INVALID else "write buffer error: "
            return self._send(400, {"code": "invalid", "message": prefix + message})
        if data and isinstance(data[0], dict):
            message = "parsing failed for write_lp endpoint"
        return self._send(status, {"error": message, "data": data[0]} if data else message)

    def _ping(self):
        version = self.server.version
        headers = {"X-Influxdb-Build": "Core", "X-Influxdb-Version": version}
        self._send(200, {"version": version, "revision": "0"}, {} if self._is_old else headers)

    def _show_field_keys(self, database):
        series = [
            {
                "name": table,
                "columns": ["fieldKey", "fieldType"],
                "values": [[name, kind[7:]] for name, kind in columns.items() if kind != "tag"],
            }
            for table, columns in self.server.databases[database].items()
        ]
        self._send(200, {"results": [{"statement_id": 0, "series": series}]})

    def _send(self, status, content, headers=None):
        body = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass
