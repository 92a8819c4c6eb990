"""Stand-ins for an OTLP receiver and for PagerDuty, which follow their published rules."""

import gzip
import json

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)

from tests.support.fronts import Front

ROUTING_KEY = "R0123456789ABCDEF0123456789ABCDE"


class Scripted(Front):
    """This gives the `answers` first, each a status and a body, and then accepts what is valid."""

    def __init__(self):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers, self.posts = [], []

    def take(self, path, body, content_type):
        self.posts.append(body)
        return self.answers.pop(0) if self.answers else self.accept(path, body, content_type)

    def accept(self, path, body, content_type):
        return 204, b""


class OtlpReceiver(Scripted):
    """`points` and `logs` are flat dicts, in OTLP's JSON spelling, with their attributes."""

    def __init__(self):
        super().__init__()
        self.points, self.logs, self.paths = [], [], ["/v1/metrics", "/v1/logs"]

    def accept(self, path, body, content_type):
        if path not in self.paths:
            return 404, b"404 page not found"
        if content_type != "application/x-protobuf":
            return 415, b""
        if path == "/v1/logs":
            request = MessageToDict(ExportLogsServiceRequest.FromString(gzip.decompress(body)))
            for resource in request.get("resourceLogs", ()):
                for log in resource["scopeLogs"][0]["logRecords"]:
                    self.logs.append(_attributes(resource["resource"]) | _attributes(log) | log)
            return 200, b""
        request = MessageToDict(ExportMetricsServiceRequest.FromString(gzip.decompress(body)))
        for resource in request.get("resourceMetrics", ()):
            for metric in resource["scopeMetrics"][0]["metrics"]:
                data = metric.get("gauge") or metric["sum"]
                about = {"name": metric["name"], "unit": metric.get("unit", "")}
                about |= {"is_sum": "sum" in metric, "is_monotonic": data.get("isMonotonic", False)}
                for point in data["dataPoints"]:
                    value = float(point.get("asDouble", point.get("asInt")))
                    attributes = _attributes(resource["resource"]) | _attributes(point)
                    self.points.append(attributes | point | about | {"value": value})
        return 200, b""


class PagerDuty(Scripted):
    """`open` has the alerts that are open, and `opened` every key that has opened one."""

    def __init__(self):
        super().__init__()
        self.open, self.opened = {}, []

    def accept(self, path, body, content_type):
        event = json.loads(body)
        if path != "/v2/enqueue":
            return 404, b""
        if event["routing_key"] != ROUTING_KEY:
            return 400, b"Invalid routing key"
        key = event["dedup_key"]
        if len(key) > 255 or len(body) > 512_000 or not _is_valid(event):
            return 400, b'{"status":"invalid event","message":"Event object is invalid"}'
        if event["event_action"] == "resolve":
            self.open.pop(key, None)
        elif key not in self.open:
            self.open[key] = event
            self.opened.append(key)
        return 202, b'{"status":"success","message":"Event processed"}'


def _is_valid(event):
    if event["event_action"] == "resolve":
        return True
    payload = event["payload"]
    is_named = payload["source"] and 0 < len(payload["summary"]) <= 1024
    return is_named and payload["severity"] in ("critical", "error", "warning", "info")


def _attributes(message):
    pairs = message.pop("attributes", None) if "timeUnixNano" in message else message["attributes"]
    return {pair["key"]: next(iter(pair["value"].values())) for pair in pairs or ()}
