"""Encodes a request of Prometheus's remote write 1.0.

Prometheus publishes no Python classes, so its four messages are declared here to protobuf, with the
field numbers of the specification.
"""

import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import cramjam
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

HEADERS = {
    "content-type": "application/x-protobuf",
    "content-encoding": "snappy",
    "x-prometheus-remote-write-version": "0.1.0",
}
_STALE_MARKER = 0x7FF0000000000002

# Each field's number is its position. A sample's value is a double, and is declared as its 64 bits,
# because the stale marker is one particular NaN, which a float need not preserve.
_MESSAGES: dict[str, dict[str, Any]] = {
    "Label": {"name": FieldDescriptorProto.TYPE_STRING, "value": FieldDescriptorProto.TYPE_STRING},
    "Sample": {"bits": FieldDescriptorProto.TYPE_FIXED64, "time": FieldDescriptorProto.TYPE_INT64},
    "TimeSeries": {"labels": "Label", "samples": "Sample"},
    "WriteRequest": {"timeseries": "TimeSeries"},
}


def _message_classes() -> dict[str, Any]:
    file = FileDescriptorProto(name="remote_write.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (key, kind) in enumerate(fields.items(), start=1):
            if isinstance(kind, str):
                repeated = FieldDescriptorProto.LABEL_REPEATED
                message.field.add(name=key, number=number, type_name=kind, label=repeated)
            else:
                message.field.add(name=key, number=number, type=kind)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
        for name in _MESSAGES
    }


_CLASSES = _message_classes()
_as_bytes, _as_bits = struct.Struct("<d").pack, struct.Struct("<Q").unpack


class Point(NamedTuple):
    """This is one sample of one series."""

    series: bytes
    """This is what `encode_labels` has returned for the series."""
    time_ms: int
    value: float | None
    """None says that the series has ended."""


def encode_labels(labels: Mapping[str, str]) -> bytes:
    """Return a series with no samples. Its labels are sorted, and none is empty."""
    pairs = [{"name": name, "value": value} for name, value in sorted(labels.items()) if value]
    return bytes(_CLASSES["TimeSeries"](labels=pairs).SerializeToString())


def encode_request(points: Iterable[Point]) -> bytes:
    """Return the body of a request. Each series' points must be in the order of their times."""
    request, samples_of = _CLASSES["WriteRequest"](), {}
    for labels, time_ms, value in points:
        if labels not in samples_of:
            (series := request.timeseries.add()).MergeFromString(labels)
            samples_of[labels] = series.samples
        bits = _STALE_MARKER if value is None else _as_bits(_as_bytes(value))[0]
        samples_of[labels].add(bits=bits, time=time_ms)
    return bytes(cramjam.snappy.compress_raw(request.SerializeToString()))
