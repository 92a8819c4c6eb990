"""Builds OTLP's requests from records, with OpenTelemetry's own message classes."""

from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.metrics.v1 import metrics_pb2

from gpustream import __version__
from gpustream.formats import text
from gpustream.node import now_us
from gpustream.records import SEVERITIES, Record, Series, Value, is_resolved
from gpustream.sinks.otlp import names
from gpustream.sinks.otlp.names import Instrument

_SEVERITY_NUMBERS = (
    logs_pb2.SEVERITY_NUMBER_INFO,
    logs_pb2.SEVERITY_NUMBER_WARN,
    logs_pb2.SEVERITY_NUMBER_ERROR,
)
_INT64 = range(-(2**63), 2**63)
_MOST_COUNTERS = 1_000_000

CounterStarts = dict[tuple[Series, str], tuple[int, float]]
"""This holds when each counter was first seen or last fell, and its latest value."""


def metrics_request(samples: list[Record], starts: CounterStarts) -> tuple[bytes, CounterStarts]:
    """Return the encoded request, and what to add to `starts` once it has been accepted."""
    request, new_starts = ExportMetricsServiceRequest(), CounterStarts()
    for host, of_host in _by_host(samples).items():
        resource = request.resource_metrics.add()
        resource.resource.attributes.extend(_resource_attributes(host))
        scope = resource.scope_metrics.add(scope={"name": "gpustream", "version": __version__})
        metrics: dict[str, Any] = {}
        for sample in of_host:
            _add_sample(scope, metrics, sample, starts, new_starts)
    if len(starts) > _MOST_COUNTERS:  # Processes and instances come and go.
        starts.clear()
    return request.SerializeToString(), new_starts


def logs_request(records: list[Record]) -> bytes:
    """Return the encoded request, with one log record for each event, alert and job report."""
    request, observed_ns = ExportLogsServiceRequest(), now_us() * 1000
    for host, of_host in _by_host(records).items():
        resource = request.resource_logs.add()
        resource.resource.attributes.extend(_resource_attributes(host))
        scope = resource.scope_logs.add(scope={"name": "gpustream", "version": __version__})
        for record in of_host:
            rank = record.rank if "severity" in record.tags and not is_resolved(record) else 0
            values = dict(record.values)
            scope.log_records.add(
                time_unix_nano=record.time_us * 1000,
                observed_time_unix_nano=observed_ns,
                severity_number=_SEVERITY_NUMBERS[rank],
                severity_text=SEVERITIES[rank],
                event_name=f"gpustream.{record.kind}",
                body=_any_value(values.pop("message", "") or text.content(record)),
                attributes=_attributes(values | names.attributes_of(record.tags)),
            )
    return bytes(request.SerializeToString())


def _add_sample(
    scope: Any,
    metrics: dict[str, Any],
    sample: Record,
    starts: CounterStarts,
    new_starts: CounterStarts,
) -> None:
    """Add a point for each of a sample's numbers, and one for all of its texts."""
    is_gpu, time_ns = sample.tags["entity"] == "gpu", sample.time_us * 1000
    attributes = _attributes(names.attributes_of(sample.tags))
    texts = {}
    for field, value in sample.values.items():
        if isinstance(value, str):
            texts[field] = value
            continue
        instrument = names.instrument_of(field, is_gpu)
        point = _points(scope, metrics, instrument).add(
            time_unix_nano=time_ns, attributes=attributes
        )
        if instrument.attributes:
            point.attributes.extend(_attributes(dict(instrument.attributes)))
        if instrument.divisor == 1 and isinstance(value, int) and value in _INT64:
            point.as_int = value
        else:
            point.as_double = value / instrument.divisor
        if instrument.kind != "gauge":
            # When a driver's counter began is unknown. OTLP says so by a start that equals the
            # first point's time, so that no receiver takes the whole count for a rise.
            key = sample.series, field
            start_ns, last = new_starts.get(key) or starts.get(key) or (time_ns, value)
            if time_ns < start_ns or (instrument.kind == "counter" and value < last):
                start_ns = time_ns
            point.start_time_unix_nano, new_starts[key] = start_ns, (start_ns, value)
    if texts:
        described = _attributes(names.attributes_of(texts | sample.tags))
        _points(scope, metrics, names.INFO).add(
            time_unix_nano=time_ns, attributes=described, as_int=1
        )


def _points(scope: Any, metrics: dict[str, Any], instrument: Instrument) -> Any:
    """Return the list of a metric's points, and add the metric to the scope if it is new."""
    if (points := metrics.get(instrument.name)) is None:
        metric = scope.metrics.add(
            name=instrument.name, unit=instrument.unit, description=instrument.description
        )
        if instrument.kind != "gauge":
            metric.sum.is_monotonic = instrument.kind == "counter"
            metric.sum.aggregation_temporality = metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
        data = metric.gauge if instrument.kind == "gauge" else metric.sum
        points = metrics[instrument.name] = data.data_points
    return points


def _by_host(records: Iterable[Record]) -> dict[str, list[Record]]:
    by_host: dict[str, list[Record]] = {}
    for record in records:
        by_host.setdefault(record.tags["host"], []).append(record)
    return by_host


def _resource_attributes(host: str) -> list[KeyValue]:
    # Prometheus makes its label `instance` from the service's instance, and drops `host.name`.
    return _attributes(
        {"service.name": "gpustream", "service.instance.id": host, "host.name": host}
    )


def _attributes(pairs: Mapping[str, Value]) -> list[KeyValue]:
    return [KeyValue(key=name, value=_any_value(value)) for name, value in pairs.items()]


def _any_value(value: Value) -> AnyValue:
    if isinstance(value, str):
        return AnyValue(string_value=value)
    if isinstance(value, int) and value in _INT64:
        return AnyValue(int_value=value)
    return AnyValue(double_value=value)
