"""Against real servers, read back by query."""

import os
import random
import re
import urllib.parse
from contextlib import asynccontextmanager

import pytest
import trustme

from gpustream.formats.line import BACKSLASH_STAND_IN
from gpustream.net.tls import TlsOptions
from gpustream.options import Secret
from gpustream.records import Record
from gpustream.sinks.base import Retry
from gpustream.sinks.influxdb.options import InfluxOptions
from gpustream.sinks.influxdb.sink import InfluxDb
from tests.support.agent import gpustream, write_pipeline
from tests.support.records import alert, at, event, sample, tags, write_recording
from tests.support.servers import Influxd, fetch, rows_of, unique_name
from tests.support.strategies import AWKWARD
from tests.support.waiting import eventually


class OneX:
    has_strings = True

    def __init__(self, server):
        self._server, self._database = server, unique_name()
        self.options = {"url": server.url, "database": self._database}

    def rows(self, measurement, host):
        query = f"SELECT * FROM {measurement} WHERE host = '{host}'"
        return self._server.query(query, self._database)


class Victoria:
    """Keeps numbers only, with times in milliseconds."""

    has_strings = False

    def __init__(self, server):
        self._server = server
        self.options = {"url": server.url, "org": "lab", "bucket": "gpus", "token": "t"}

    def rows(self, measurement, host):
        rows = {}
        for series in self._server.export(f'{{host="{host}"}}'):
            labels = series["metric"]
            kind, field = re.fullmatch(
                r"(gpu_alert|gpu_event|gpu)_(.*)", labels.pop("__name__")
            ).groups()
            for time, value in zip(series["timestamps"], series["values"], strict=True):
                if kind == measurement:
                    rows.setdefault((time, labels["id"]), {"time": time * 1000, **labels})[
                        field
                    ] = value
        return [rows[key] for key in sorted(rows)]


class External:
    """Any real 2.x or 3, read through the InfluxQL endpoint that both have."""

    has_strings = True

    def __init__(self):
        settings = ("url", "org", "bucket", "token")
        self.options = {
            key: os.environ.get(f"GPUSTREAM_TEST_INFLUX_{key.upper()}") for key in settings
        }

    def rows(self, measurement, host):
        form = {
            "db": self.options["bucket"],
            "epoch": "u",
            "q": f"SELECT * FROM {measurement} WHERE host = '{host}'",
        }
        url = f"{self.options['url']}/query?{urllib.parse.urlencode(form)}"
        token = self.options["token"]
        return rows_of(fetch(url, headers={"Authorization": f"Token {token}"} if token else {}))


SERVERS = ["influxd", "victoria_metrics"] + ["external"] * (
    "GPUSTREAM_TEST_INFLUX_URL" in os.environ
)


@pytest.fixture(params=SERVERS)
def store(request):
    if request.param == "external":
        return External()
    return {"influxd": OneX, "victoria_metrics": Victoria}[request.param](
        request.getfixturevalue(request.param)
    )


def replay(folder, records, status=0, **sink):
    recording = write_recording(folder / "in.jsonl", records)
    sources = [{"type": "replay", "path": recording}]
    done = gpustream(
        "run", write_pipeline(folder, sources=sources, sinks=[{"type": "influxdb"} | sink])
    )
    assert done.returncode == status, done.stderr
    return done.stderr


def stored(store, measurement, host, count):
    return eventually(lambda: len(rows := store.rows(measurement, host)) >= count and rows)


def test_samples_events_and_alerts_arrive(store, tmp_path):
    host = unique_name()
    records = [
        *(sample(t, up=1, power_watts=612.437 + t, memory_used_bytes=2**33 + t) for t in range(3)),
        event(1),
        alert(1, value=90.5),
        alert(2, state="resolved", value=70.0),
    ]
    records = [Record(r.kind, r.time_us, r.tags | {"host": host}, r.values) for r in records]
    assert "WARNING" not in replay(tmp_path, records, **store.options)
    assert stored(store, "gpu", host, 3) == [
        {"time": record.time_us, **record.tags, **record.values} for record in records[:3]
    ]
    assert [row["count"] for row in stored(store, "gpu_event", host, 1)] == [1]
    alerts = stored(store, "gpu_alert", host, 2)
    assert [(row["rule"], row["value"]) for row in alerts] == [("hot", 90.5), ("hot", 70.0)]
    if store.has_strings:
        assert [row["state"] for row in alerts] == ["firing", "resolved"]


def as_stored(text, in_tag):
    """What docs/reference/records.md promises."""
    if in_tag:
        text = re.sub(r"\\+(?=[, =]|\Z)", lambda run: BACKSLASH_STAND_IN * len(run[0]), text)
    controls = r"[\x00-\x1f\x7f\u2028]" if in_tag else r"[\x00-\x08\x0a-\x1f\x7f\u2028]"
    return re.sub(controls, lambda control: repr(control[0])[1:-1], text)


def test_any_text_arrives_as_text_and_never_as_another_point(store, tmp_path):
    host, dice = unique_name(), random.Random(1)
    texts = [f"a\ngpu,host={host} up=666i", "a\\", "a\\,b=c", 'say "hi', "C:\\new\\dir", "# x"]
    texts += [
        "".join(dice.choices([*AWKWARD, "\\", '"'], k=dice.randint(1, 8))) for _ in range(600)
    ]
    records = [
        Record("sample", at(n), tags(host=host, note=text), {"up": n, "said": text})
        for n, text in enumerate(texts)
    ]
    assert "WARNING" not in replay(tmp_path, records, **store.options)
    rows = stored(store, "gpu", host, len(texts))
    assert [row["up"] for row in rows] == list(range(len(texts)))
    for row, text in zip(rows, texts, strict=True):
        tag = as_stored(text, in_tag=True)
        assert row["note"] in (tag, tag.replace("\\\\", "\\"))
        assert not store.has_strings or row["said"] == as_stored(text, in_tag=False)


def test_a_type_conflict_costs_only_its_own_record(influxd, tmp_path):
    store = OneX(influxd)
    records = [sample(t, own="text" if t == 13 else t) for t in range(40)]
    log = replay(tmp_path, records, status=1, **store.options)
    assert [row["own"] for row in store.rows("gpu", "n1")] == [t for t in range(40) if t != 13]
    assert "field type conflict" in log
    assert "39 written, 0 dropped, 1 rejected" in log


def test_an_integer_that_is_too_large_for_its_field_is_stored_as_text(influxd, tmp_path):
    store = OneX(influxd)
    records = [sample(0, pcie_replays=2**63), sample(1, pcie_replays=2**63 - 1)]
    replay(tmp_path, records, **store.options)
    assert store.rows("gpu", "n1") == [
        {"time": at(0), "pcie_replays_text": str(2**63), **tags()},
        {"time": at(1), "pcie_replays": 2**63 - 1, **tags()},
    ]


def test_a_databases_name_stays_a_name(influxd, tmp_path):
    name = f'{unique_name()}"; CREATE DATABASE "smuggled'
    replay(tmp_path, [sample(0, up=1)], url=influxd.url, database=name)
    names = {row["name"] for row in influxd.query("SHOW DATABASES")}
    assert name in names
    assert "smuggled" not in names


@asynccontextmanager
async def opened(**options):
    sink = InfluxDb(InfluxOptions(**options))
    await sink.open()
    try:
        yield sink
    finally:
        await sink.close()


async def test_a_missing_database_is_waited_for(influxd):
    async with opened(url=influxd.url, database="absent", create_database=False) as sink:
        with pytest.raises(Retry, match="404: database not found"):
            await sink.write([sample(0, up=1)])


async def test_passwords_and_tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "s.pem"
    )
    settings = f'auth-enabled = true\nhttps-enabled = true\nhttps-certificate = "{tmp_path}/s.pem"'
    with Influxd(tmp_path, settings, ca=ca) as server:
        server.query("CREATE USER admin WITH PASSWORD 'pä:ss' WITH ALL PRIVILEGES")
        server.credentials = {"u": "admin", "p": "pä:ss"}
        good = {"url": server.url, "username": "admin", "password": Secret("pä:ss")}
        good |= {"database": "d", "tls": TlsOptions(ca=ca)}
        for change, said in [
            ({"password": Secret("wrong")}, "401.*check the credentials"),
            ({"tls": TlsOptions()}, "certificate verify failed"),
            ({"tls": TlsOptions(), "url": server.url.replace("https", "http")}, "HTTPS server"),
        ]:
            async with opened(**good | change) as sink:
                with pytest.raises(Retry, match=said):
                    await sink.write([sample(0, up=1)])
        for time, tls in enumerate([TlsOptions(ca=ca), TlsOptions(verify=False)]):
            async with opened(**good | {"tls": tls}) as sink:
                await sink.write([sample(time, up=1)])
        assert len(server.query("SELECT * FROM gpu", "d")) == 2
