"""Asking an agent over HTTP, and reading its metrics with the official client's parser."""

import http.client
import json
from collections import namedtuple

from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import free_port

Answer = namedtuple("Answer", "status headers body")
JSON = {"Content-Type": "application/json"}


def series_of(text):
    """By name: each series' labels and value. Each must appear once."""
    found = {}
    # The parser would add _total to a counter's name.
    plain = "\n".join(line for line in text.split("\n") if not line.startswith("# TYPE"))
    for family in text_string_to_metric_families(plain):
        for sample in family.samples:
            assert sample.labels not in [labels for labels, _ in found.get(sample.name, ())]
            found.setdefault(sample.name, []).append((sample.labels, sample.value))
    return found


def types_of(text):
    return dict(line.split()[2:] for line in text.split("\n") if line.startswith("# TYPE"))


class Endpoint:
    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"

    def ask(self, path, method="GET", body=None, headers=None, tls=None):
        kind = http.client.HTTPSConnection if tls else http.client.HTTPConnection
        connection = kind("127.0.0.1", self.port, timeout=30, **{"context": tls} if tls else {})
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def json(self, path, method="GET", content=None):
        answer = self.ask(path, method, content and json.dumps(content), JSON)
        return answer.status, json.loads(answer.body)

    def health(self, **options):
        try:
            return self.ask("/health", **options).status
        except ConnectionError:
            return None

    def text(self):
        try:
            return self.ask("/metrics").body.decode()
        except ConnectionError:
            return ""

    def series(self, name):
        return series_of(self.text()).get(name, [])

    def values(self, name):
        return [value for _, value in self.series(name)]
