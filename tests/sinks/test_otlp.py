"""Tests the `otlp` sink's names, and its handling of each kind of answer."""

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)

from gpustream.fields.catalog import FIELDS
from gpustream.records import Record
from gpustream.sinks.base import Blocked, PartlyRejected, Rejected, Unavailable
from tests.support.agent import gpustream, write_pipeline
from tests.support.protocol_servers import OtlpReceiver
from tests.support.records import alert, at, event, sample, tags
from tests.support.sinks import built_sink


@pytest.fixture
def collector():
    with OtlpReceiver() as collector:
        yield collector


@pytest.fixture
async def sink(collector):
    async with built_sink(type="otlp", url=collector.url) as sink:
        yield sink


async def test_a_hardware_name_is_used_only_where_it_means_the_same(sink, collector):
    values = {"gpu_util_percent": 93.0, "memory_util_percent": 41.0, "memory_used_bytes": 5 << 30}
    values |= {"energy_joules": 7.5, "ecc_uncorrectable_errors": 2, "temperature_celsius": 60.0}
    instance = tags(entity="mig", id="MIG-1", parent="GPU-0")
    await sink.write(
        [sample(0, **values), Record("sample", at(0), instance, {"memory_used_bytes": 1})]
    )
    found = {
        p["name"]: (p["value"], p["unit"], p["is_sum"], p["is_monotonic"]) for p in collector.points
    }
    assert found == {
        "hw.gpu.utilization": (0.93, "1", False, False),
        "gpustream.memory_util_percent": (41, "%", False, False),
        "hw.gpu.memory.usage": (5 << 30, "By", True, False),
        "hw.energy": (7.5, "J", True, True),
        "hw.errors": (2, "{error}", True, True),
        "hw.temperature": (60, "Cel", False, False),
        "gpustream.memory_used_bytes": (1, "By", False, False),
    }
    [errors] = [point for point in collector.points if point["name"] == "hw.errors"]
    wanted = {"hw.id": "GPU-0", "hw.type": "gpu", "error.type": "uncorrected", "host.name": "n1"}
    assert errors.items() >= (wanted | {"timeUnixNano": str(at(0) * 1000)}).items()


async def test_every_field_is_a_series_of_its_own(sink, collector):
    numbers = {field.name: field.type(1) for field in FIELDS if field.type is not str}
    await sink.write([sample(0, **numbers | {"cpu_affinity_0": 2**64 - 1}, driver_version="570")])
    keys = "name", "hw.gpu.task", "error.type", "hw.sensor_location"
    assert len({tuple(map(point.get, keys)) for point in collector.points}) == len(numbers) + 1
    assert collector.points[-1]["hw.driver_version"] == "570"


async def test_a_counter_starts_again_only_when_it_falls_even_after_a_retry(sink, collector):
    await sink.write([sample(0, energy_joules=50.0)])
    collector.answers = [(503, b"")]
    batch = [sample(t, energy_joules=joules) for t, joules in ((1, 60.0), (2, 3.0), (3, 9.0))]
    with pytest.raises(Unavailable):
        await sink.write(batch)
    await sink.write(batch)
    starts = [int(point["startTimeUnixNano"]) // 1000 for point in collector.points]
    assert starts == [at(0), at(0), at(2), at(2)]


async def test_events_and_alerts_are_logs(sink, collector):
    await sink.write([alert(1, action="reset_gpu"), alert(2, state="resolved"), event(3)])
    assert [(log["eventName"], log["severityNumber"]) for log in collector.logs] == [
        ("gpustream.alert", "SEVERITY_NUMBER_ERROR"),
        ("gpustream.alert", "SEVERITY_NUMBER_INFO"),
        ("gpustream.event", "SEVERITY_NUMBER_WARN"),
    ]
    wanted = {
        "body": {"stringValue": "hot"},
        "action": "reset_gpu",
        "rule": "hot",
        "alert_id": "a1",
    }
    assert collector.logs[0].items() >= wanted.items()


@pytest.mark.parametrize(
    ("statuses", "error"),
    [
        ((429, 502, 503, 504, 401, 403), Unavailable),
        ((400, 409, 500, 501), PartlyRejected),
        ((413,), Rejected),
        ((404,), Blocked),
    ],
)
async def test_only_what_the_protocol_allows_is_sent_again(sink, collector, statuses, error):
    for status in statuses:
        collector.answers = [(status, b"no")]
        with pytest.raises(error, match=f"HTTP {status}: no"):
            await sink.write([sample(0, up=1), sample(1, up=1)])


async def test_a_partial_success_is_a_loss_and_a_warning_is_not(sink, collector, caplog):
    def answer(count):
        partial = {"rejected_data_points": count, "error_message": "too many labels"}
        return 200, ExportMetricsServiceResponse(partial_success=partial).SerializeToString()

    collector.answers = [(200, b""), answer(1), answer(0)]
    with pytest.raises(PartlyRejected, match=r"refused 1 data points.*too many labels") as raised:
        await sink.write([alert(0), sample(0, up=1)])
    assert list(raised.value.positions) == [1]
    await sink.write([sample(1, up=1)])
    assert "the receiver warns: too many labels" in caplog.text


def test_validate_says_what_to_write_for_a_store_without_logs(collector, tmp_path):
    collector.paths.remove("/v1/logs")
    sink = {"type": "otlp", "url": collector.url}
    path = write_pipeline(tmp_path, sources=[{"type": "simulated"}], sinks=[sink])
    assert "set `records: [sample]`" in gpustream("validate", "--connect", path).stdout
    path = write_pipeline(
        tmp_path, sources=[{"type": "simulated"}], sinks=[sink | {"records": ["sample"]}]
    )
    assert gpustream("validate", "--connect", path).returncode == 0
