"""What the real InfluxDB 1.x refuses: which records it costs, and how many requests."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.formats import line
from gpustream.net.http import Answer
from gpustream.records import Record
from gpustream.sinks.base import PartlyRejected, Unavailable
from gpustream.sinks.influxdb.answers import WriteRefusal
from gpustream.sinks.influxdb.options import InfluxOptions
from tests.sinks.test_influxdb import opened
from tests.support.agent import gpustream, write_pipeline
from tests.support.records import sample, tags
from tests.support.servers import Influxd, fetch, unique_name

DAY = 86_400


@pytest.fixture
def database(influxd):
    influxd.query(f"CREATE DATABASE {(name := unique_name())}")
    return name


def seed(server, database, *records, policy=""):
    fetch(f"{server.url}/write?db={database}&rp={policy}", line.encode_lines(records))


async def refused(server, database, records):
    """Return the positions of the rejected records, and how many requests the write took."""

    def requests():
        statistics = json.loads(fetch(server.url + "/debug/vars")).values()
        own = (one for one in statistics if isinstance(one, dict) and one.get("name") == "httpd")
        return next(own)["values"]["writeReq"]

    before = requests()
    async with opened(url=server.url, database=database) as sink:
        with pytest.raises(PartlyRejected) as raised:
            await sink.write(records)
    return sorted(raised.value.positions), requests() - before


@pytest.mark.parametrize("new", [0, 500])
async def test_records_older_than_the_retention_take_one_request(influxd, new):
    influxd.query(f"CREATE DATABASE {(database := unique_name())} WITH DURATION 1h")
    now_us = int(time.time()) * 10**6
    ages = [n if n % 2 and n < 2 * new else DAY + n for n in range(3000)]
    records = [Record("sample", now_us - age * 10**6, tags(), {"up": 1}) for age in ages]
    old = [position for position, age in enumerate(ages) if age >= DAY]
    assert await refused(influxd, database, records) == (old, 1)
    assert len(influxd.query("SELECT up FROM gpu", database)) == new


async def test_a_field_of_another_type_costs_only_that_field(influxd, database):
    seed(influxd, database, Record("sample", sample(0).time_us, tags(9), {"a": 1, "b": "text"}))
    records = [sample(t, up=1, a=0.5, b=0.5) if t % 8 else sample(t, up=1) for t in range(3000)]
    positions, requests = await refused(influxd, database, records)
    assert positions == [t for t in range(3000) if t % 8]
    assert requests == 3
    assert len(influxd.query("SELECT up FROM gpu", database)) == 3000


async def test_a_conflict_in_one_shard_costs_nothing_in_another(influxd, database):
    seed(influxd, database, sample(0, 9, a=1))
    records = [sample(days * DAY + t, up=1, a=0.5) for t in range(50) for days in (0, 30)]
    assert (await refused(influxd, database, records))[0] == list(range(0, 100, 2))
    assert len(influxd.query("SELECT a::float FROM gpu WHERE index = '0'", database)) == 50


async def test_a_series_over_the_limit_is_found_in_few_requests(tmp_path, monkeypatch):
    monkeypatch.setenv("INFLUXDB_DATA_MAX_SERIES_PER_DATABASE", "7")
    with Influxd(tmp_path) as server:
        server.query("CREATE DATABASE d")
        seed(server, "d", *(sample(0, gpu, up=1) for gpu in range(7)))
        records = [sample(t, gpu, up=1) for t in range(375) for gpu in range(8)]
        assert await refused(server, "d", records) == (list(range(7, 3000, 8)), 7)


async def test_a_missing_retention_policy_is_no_fault_of_the_records(influxd, database):
    async with opened(url=influxd.url, database=database, retention_policy="absent") as sink:
        with pytest.raises(Unavailable, match="check `retention_policy`"):
            await sink.write([sample(0, up=1)])


def test_validate_finds_a_field_of_another_type(influxd, database, tmp_path):
    influxd.query(f"CREATE RETENTION POLICY other ON {database} DURATION INF REPLICATION 1")
    influxd.query(f"CREATE RETENTION POLICY mixed ON {database} DURATION INF REPLICATION 1")
    point = b"gpu power_watts=%b %d\n"
    fetch(f"{influxd.url}/write?db={database}", point % (b"1i", 0))
    fetch(
        f"{influxd.url}/write?db={database}&rp=mixed", point % (b"1i", 0) + point % (b"1", 10**18)
    )
    sink = {"type": "influxdb", "url": influxd.url, "database": database}
    sinks = [
        sink | {"name": "conflict"},
        sink | {"name": "alerts", "records": ["alert"]},
        sink | {"name": "without", "transforms": [{"type": "filter", "keep": {"fields": ["up"]}}]},
        sink | {"name": "other", "retention_policy": "other"},
        sink | {"name": "mixed", "retention_policy": "mixed"},
    ]
    path = write_pipeline(tmp_path, sources=[{"type": "simulated"}], sinks=sinks)
    done = gpustream("validate", "--connect", "--json", path)
    trials = {one.get("name"): one for one in map(json.loads, done.stdout.splitlines())}
    assert done.returncode == 1, done.stdout
    assert "gpu.power_watts as integer, not float" in trials["conflict"]["detail"]
    verdicts = [(trials[one["name"]]["works"], trials[one["name"]]["is_proven"]) for one in sinks]
    assert verdicts == [(False, True), (True, True), (True, True), (True, True), (True, False)]


_WORDS = ["partial write: ", " dropped=", "7", "points beyond retention policy", '"', "é", "\n"]
_TEXT = st.lists(st.sampled_from(_WORDS)).map("".join)
_BAD_LINE = st.fixed_dictionaries({"line_number": st.integers(), "error_message": _TEXT})
_JSON = st.fixed_dictionaries({"error": _TEXT, "data": st.lists(_BAD_LINE) | _BAD_LINE | st.none()})


@given(st.integers(200, 599), st.binary() | (_JSON.map(json.dumps) | _TEXT).map(str.encode))
def test_any_answer_gives_a_short_error(status, body):
    refusal = WriteRefusal(Answer(status, {}, body), InfluxOptions(url="http://i", database="d"))
    assert str(refusal.error()).startswith(f"HTTP {status}")
    assert len(refusal.message) < 320
    assert refusal.too_old in (0, refusal.dropped)
