"""The `influxdb` sink against a stand-in for InfluxDB 3 Core."""

import time
from contextlib import asynccontextmanager

import pytest

from benchmarks import traffic
from gpustream.errors import GpustreamError
from gpustream.formats import line
from gpustream.options import Secret
from gpustream.sinks.base import PartlyRejected, Rejected, Retry, Unavailable
from gpustream.sinks.influxdb.options import InfluxOptions
from gpustream.sinks.influxdb.sink import InfluxDb
from tests.standins.influxdb3 import TOKEN, InfluxDb3
from tests.support.records import alert, sample, write_recording

V2, V3 = "/api/v2/write", "/api/v3/write_lp"


@pytest.fixture(params=["3.10.1", "3.0.0"])
def server(request):
    with InfluxDb3(request.param, flush_seconds=0.01) as server:
        yield server


def build(server, bucket="gpus", token=TOKEN):
    return InfluxDb(InfluxOptions(url=server.url, bucket=bucket, token=Secret(token)))


@asynccontextmanager
async def opened(server, **options):
    await (sink := build(server, **options)).open()
    try:
        yield sink
    finally:
        await sink.close()


async def refused(sink, records):
    with pytest.raises(PartlyRejected) as raised:
        await sink.write(records)
    return sorted(raised.value.positions), str(raised.value)


async def test_the_largest_batch_is_stored_by_one_flush(server):
    records = [traffic.sample(gpu, 0) for gpu in range(11_000)]
    server.may_flush = lambda waiting: sum(map(len, waiting)) == len(records)
    async with opened(server) as sink:
        await sink.write(records)
    assert sum(map(len, server.lines)) > server.most_bytes
    assert sorted(server.lines) == sorted(map(line.encode, records))
    assert server.requests == {V2: len(server.flushes[0])}


async def test_refused_lines_cost_no_more_requests(server):
    """The server holds as a field what one GPU in eight has as a tag."""
    server.declare("gpus", "gpu", note="string")
    records = [sample(t, gpu, up=1) for t in range(100) for gpu in range(8)]
    records = [one.with_tags({"note": "x"}) if one.tags["index"] == "7" else one for one in records]
    async with opened(server) as sink:
        for _ in range(2):
            positions, reason = await refused(sink, records)
            assert positions == list(range(7, 800, 8))
            assert "invalid column type for column 'note'" in reason
    assert server.flushes == [[700], [700]]
    assert server.requests == {V2: 1, "/ping": 1, V3: 2}


async def test_a_field_of_another_type_is_left_out_and_its_record_counted(server):
    server.declare("gpus", "gpu", power_watts="integer")
    records = [sample(0, up=1), sample(1, up=1, power_watts=1.5), sample(2, power_watts=2.5)]
    async with opened(server) as sink:
        assert (await refused(sink, records))[0] == [1, 2]
        assert server.lines == [line.encode(sample(t, up=1)) for t in (0, 1)]
        before = server.requests.total()
        positions, reason = await refused(sink, [sample(86_400, up=1, power_watts=1.5)])
    assert positions == [0] and reason.endswith("its other values were written")
    assert server.lines[-1] == line.encode(sample(86_400, up=1))
    assert server.requests.total() == before + 1


async def test_a_field_is_written_again_once_the_database_is_mended(server, monkeypatch):
    monkeypatch.setattr("gpustream.sinks.influxdb.conflicts._REMEMBERED_SECONDS", -1)
    server.declare("gpus", "gpu", power_watts="integer")
    async with opened(server) as sink:
        await refused(sink, [record := sample(0, up=1, power_watts=1.5)])
        server.databases.clear()
        await sink.write([record])
    assert server.lines[-1] == line.encode(record)


@pytest.mark.parametrize(
    ("options", "limits", "said"),
    [
        ({"bucket": "gpu.telemetry"}, {}, "invalid character in database.*choose another"),
        ({"token": "wrong"}, {}, "401.*check the credentials"),
        ({}, {"most_databases": 0}, "limit of 0 databases"),
    ],
)
async def test_a_refusal_of_the_set_up_rejects_nothing(server, options, limits, said):
    vars(server).update(limits)
    async with opened(server, **options) as sink:
        with pytest.raises(Unavailable, match=said):
            await sink.write([sample(0, up=1)])
        with pytest.raises(Unavailable, match=said):
            await sink.ping()
    with pytest.raises(GpustreamError, match=said):
        await build(server, **options).probe("n1")


async def test_a_table_that_cannot_be_made_rejects_nothing(server):
    server.most_tables = 1
    server.declare("gpus", "gpu", up="float")
    async with opened(server) as sink:
        with pytest.raises(Unavailable, match="number of tables"):
            await sink.write([sample(0, up=1), alert(0)])


async def test_a_full_table_rejects_a_record_only_if_it_takes_others(server):
    server.most_columns = 5
    fits, too_wide = sample(0, up=1), sample(1, up=1, power_watts=1.0)
    async with opened(server) as sink:
        assert (await refused(sink, [fits, too_wide]))[0] == [1]
        with pytest.raises(Retry, match="number of columns"):
            await sink.write([too_wide])


async def test_requests_shrink_to_a_smaller_limit(server):
    server.most_bytes = 100_000
    records = [traffic.sample(gpu, 0) for gpu in range(150)]
    async with opened(server) as sink:
        with pytest.raises(Rejected, match="max request size"):
            await sink.write(records)
        await sink.write(records)
    assert len(server.lines) == 150


async def test_a_proxy_that_blocks_the_newer_path_leaves_the_older_one(server):
    server.blocked_paths = {V3}
    server.declare("gpus", "gpu", up="float")
    async with opened(server) as sink:
        with pytest.raises(Rejected, match="invalid column type"):
            await sink.write([sample(0, up=1)])
        await sink.write([sample(0, power_watts=1.0)])
    assert len(server.lines) == 1


async def test_an_idle_sink_makes_one_empty_write(server):
    async with opened(server) as sink:
        for _ in range(3):
            await sink.ping()
    assert server.requests == {V2: 1, "/ping": 3}


async def test_the_probe_compares_the_types(server):
    server.declare("gpus", "gpu", power_watts="float")
    assert await build(server).probe("n1") == "it may write to 'gpus'"
    server.declare("gpus", "gpu_alert", value="string")
    with pytest.raises(GpustreamError, match=r"gpu_alert\.value as string, not float"):
        await build(server).probe("n1")


def test_an_agent_gives_each_flush_over_7000_records_with_an_eighth_refused(start, tmp_path):
    """The server flushes once a second, so this is the speed that a backlog can be sent at."""
    records = [traffic.sample(gpu, poll) for poll in range(40) for gpu in range(800)]
    recording = write_recording(tmp_path / "in.jsonl", records)
    with InfluxDb3() as server:
        server.refuses_an_eighth = True
        # On a busy machine, the requests of one write could fall on either side of a flush.
        server.may_flush = lambda waiting: time.monotonic() - server.last_request > 0.5
        sink = server.sink | {"timeout": "1m"}
        agent = start(sources=[{"type": "replay", "path": recording}], sinks=[sink])
        agent.finish()
    assert "0 dropped, 4000 rejected" in agent.log.replace(",000", "000")
    samples = [one for one in server.lines if one.startswith(b"gpu,")]
    assert sorted(samples) == sorted(line.encode(r) for r in records if r.tags["index"] != "7")
    assert max(map(sum, server.flushes)) >= 7000
    assert server.requests.total() < 40
