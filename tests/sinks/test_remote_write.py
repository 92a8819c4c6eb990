"""Tests `remote_write` against the real Prometheus and VictoriaMetrics."""

import json
import time
import urllib.parse
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from gpustream.formats import heartbeat
from gpustream.formats.prometheus.native import Native
from gpustream.formats.prometheus.text import labels, parse_labels
from gpustream.records import Record
from gpustream.sinks.base import PartlyRejected, Unavailable
from gpustream.sinks.remote_write import host_series
from tests.support.agent import gpustream, json_lines, write_pipeline
from tests.support.fleet import beat
from tests.support.protocol_servers import Scripted
from tests.support.records import tags
from tests.support.servers import Prometheus, VictoriaMetrics, fetch, free_port, unique_name
from tests.support.sinks import built_sink
from tests.support.waiting import eventually

RECEIVER = "--web.enable-remote-write-receiver"


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with Prometheus(tmp_path_factory.mktemp("prometheus"), {}, RECEIVER) as server:
        yield server


def stored(server, selector):
    """Return the times, in milliseconds, and the values of the one series that matches."""
    if isinstance(server, VictoriaMetrics):
        parts = server.export(selector)
        return {
            t: v for part in parts for t, v in zip(part["timestamps"], part["values"], strict=True)
        }
    query = urllib.parse.urlencode({"query": f"{selector}[1h]"})
    found = json.loads(fetch(f"{server.url}/api/v1/query?{query}"))["data"]["result"]
    return {round(t * 1000): float(v) for series in found for t, v in series["values"]}


def ago(seconds, host, kind="sample", about=None, **values):
    time_us = (int(time.time()) - seconds) * 10**6
    return Record(kind, time_us, tags(host=host, **about or {}), values)


@pytest.mark.parametrize("kind", [Prometheus, VictoriaMetrics])
def test_every_poll_and_alert_arrives_through_an_outage(kind, start, tmp_path):
    server = Prometheus(tmp_path, {}, RECEIVER) if kind is Prometheus else kind(tmp_path)
    faults = [{"at": "2s", "xid": 79}]
    agent = start(
        state_dir="state",
        sources=[{"type": "simulated", "count": 1, "interval": "100ms", "faults": faults}],
        transforms=[{"type": "health"}],
        sinks=[{"type": "remote_write", "url": server.url}, {"type": "stdout"}],
    )
    agent.wait_for(lambda: agent.records("alert"))
    with server:
        agent.wait_for(lambda: stored(server, "gpustream_up"))
        # VictoriaMetrics would lose the last second of what it has accepted if it were killed.
        stop, restart = (
            (server.stop, server.start) if kind is Prometheus else (server.freeze, server.thaw)
        )
        stop()
        agent.wait_for_samples(20)
        restart()
        polls = {r["time_us"] // 1000: r["values"]["up"] for r in agent.records("sample")}
        agent.wait_for(lambda: stored(server, "gpustream_up").items() >= polls.items())
        assert 1 in stored(server, 'gpustream_alert{code="79",job="gpustream"}').values()
        counts = stored(server, 'gpustream_events_total{code="79"}')
        assert [counts[at] for at in sorted(counts)][:2] == [0, 1]
        assert "rejected" not in agent.log


@pytest.mark.parametrize("dialect", ["gpustream", "dcgm", "rdc"])
def test_the_series_are_those_of_the_prometheus_sink_and_end_with_the_agent(
    dialect, prometheus, start
):
    host, address = unique_name(), f"127.0.0.1:{free_port()}"
    agent = start(
        host=host,
        sources=[{"type": "simulated", "count": 2, "interval": "200ms", "fields": "all"}],
        transforms=[{"type": "health"}, {"type": "jobs"}],
        sinks=[
            {"type": "remote_write", "url": prometheus.url, "dialect": dialect},
            {"type": "prometheus", "listen": address, "dialect": dialect},
            {"type": "stdout"},
        ],
    )
    agent.wait_for_samples(4)
    assert gpustream("job", "start", 'a "b"', "--gpus", "0").returncode == 0

    def difference():
        families = text_string_to_metric_families(fetch(f"http://{address}/metrics").decode())
        scraped = {
            # The parser adds `_total` to a counter whose name lacks it.
            (each.name.removesuffix("_total"), *sorted(each.labels.items()))
            for family in families
            for each in family.samples
        }
        pushed = set()
        for series, _ in prometheus.query(f'{{instance="{host}"}}'):
            name = series.pop("__name__").removesuffix("_total")
            del series["job"], series["instance"]
            pushed.add((name, *sorted(series.items())))
        assert len(scraped) > 10
        return scraped ^ pushed

    agent.wait_for_samples(20)
    assert eventually(lambda: not difference()), difference()
    agent.stop()
    assert prometheus.query(f'{{instance="{host}"}}') == []


@pytest.mark.parametrize("dialect", ["gpustream", "dcgm"])
def test_a_silenced_alert_has_its_label_until_the_silence_ends(dialect, prometheus, start):
    faults = [{"at": "100ms", "xid": 79}]
    pipeline = {
        "host": (host := unique_name()),
        "state_dir": "state",
        "sources": [{"type": "simulated", "count": 1, "interval": "200ms", "faults": faults}],
        "transforms": [{"type": "health"}],
        "sinks": [{"type": "remote_write", "url": prometheus.url, "dialect": dialect}],
    }

    def marks():
        found = prometheus.query(f'gpustream_alert{{host="{host}",code="79"}}')
        return [series.get("silenced", "") for series, _ in found]

    agent = start(**pipeline)
    agent.wait_for(lambda: marks() == [""])
    assert gpustream("silence", "--for", "1h", "--reason", "repair").returncode == 0
    agent.wait_for(lambda: marks() == ["true"])
    assert (agent.stop(), marks()) == (0, [])
    agent = start(**pipeline)
    assert agent.wait_for(marks) == ["true"]
    [silence] = json_lines(gpustream("silence", "--list", "--json").stdout)
    assert gpustream("silence", "--end", silence["id"]).returncode == 0
    agent.wait_for(lambda: marks() == [""])


async def test_alerts_are_not_counted_until_a_heartbeat_has_listed_them(prometheus):
    host, rule = unique_name(), {"rule": "xid", "severity": "critical"}
    counts = f'gpustream_alerts{{instance="{host}",severity="critical"}}'
    async with built_sink(is_live=True, type="remote_write", url=prometheus.url) as sink:
        await sink.write([ago(9, host, up=1)])
        assert stored(prometheus, counts) == {}
        await sink.write([beat(host, ago(60, host, "alert", rule, alert_id="a", state="firing"))])
        assert list(eventually(lambda: stored(prometheus, counts)).values()) == [1]


def has_alert_counts(points):
    return any(b"gpustream_alerts" in point.series and point.value is not None for point in points)


@pytest.mark.parametrize(
    ("first_records_age", "seconds_waited", "is_counted"),
    [(3600, 0, False), (30, 3600, False), (700, 700, True)],
    ids=["an old record", "an outage", "no heartbeats"],
)
def test_the_wait_for_a_heartbeat_ends_only_when_both_clocks_say_so(
    monkeypatch, first_records_age, seconds_waited, is_counted
):
    monkeypatch.setattr(host_series, "time", clock := SimpleNamespace(monotonic=lambda: 0.0))
    host = host_series.HostSeries(Native(), {}, True, 0, expects_heartbeats=True)
    host.add(ago(first_records_age, "n1", up=1))
    assert not has_alert_counts(host.end_poll())
    clock.monotonic = lambda: seconds_waited
    host.add(ago(0, "n1", up=1))
    assert has_alert_counts(host.end_poll()) == is_counted


def test_alerts_that_a_heartbeat_lists_by_id_alone_are_not_counted_as_none():
    host, rule = host_series.HostSeries(Native(), {}, True, 0, True), {"severity": "critical"}
    alert = ago(9, "n1", "alert", rule, alert_id="a", state="firing", message="x" * 2000)
    bare = beat("n1")
    short = heartbeat.build(bare.time_us, bare.tags, bare.values, [alert], [], largest_bytes=1000)
    assert heartbeat.contents_of(short)[:3] == ([], {"a"}, True)
    assert not has_alert_counts(host.add(short))
    assert has_alert_counts(host.add(beat("n1", alert)))


def test_it_is_refused_behind_a_server(tmp_path):
    sinks = [{"type": "remote_write", "url": "http://127.0.0.1:9/api/v1/write"}]
    path = write_pipeline(tmp_path, state_dir="state", sources=[{"type": "server"}], sinks=sinks)
    done = gpustream("validate", path)
    assert done.returncode != 0 and "the server passes on no heartbeats" in done.stderr


def test_the_series_of_an_agent_with_no_samples_end_with_it(prometheus, start, tmp_path):
    (log := tmp_path / "kern.log").touch()
    agent = start(
        host=(host := unique_name()),
        sources=[{"type": "kernel_log", "path": log}],
        transforms=[{"type": "health"}],
        sinks=[{"type": "remote_write", "url": prometheus.url}],
    )
    agent.wait_for(lambda: prometheus.query(f'{{instance="{host}"}}'))
    assert agent.stop() == 0
    assert prometheus.query(f'{{instance="{host}"}}') == []


async def test_a_value_that_turns_unknown_and_an_alert_that_ends_are_marked_stale(prometheus):
    host, rule = unique_name(), {"rule": "hot", "severity": "warning"}
    async with built_sink(type="remote_write", url=prometheus.url) as sink:
        firing = ago(9, host, "alert", rule, alert_id="a", state="firing")
        await sink.write([firing, ago(9, host, up=1, power_watts=70.0, fan_speed_percent=5.0)])
        names = {series["__name__"] for series, _ in prometheus.query(f'{{host="{host}"}}')}
        assert names >= {"gpustream_alert", "gpustream_power_watts"}
        await sink.write(
            [ago(5, host, "alert", rule, alert_id="a", state="resolved"), ago(5, host, up=0)]
        )
    names = {series["__name__"] for series, _ in prometheus.query(f'{{host="{host}"}}')}
    assert names == {"gpustream_up", "gpustream_device_info"}


async def test_only_what_is_too_old_is_lost_and_a_repeat_after_a_crash_is_no_loss(prometheus):
    host = unique_name()
    records = [ago(seconds, host, power_watts=float(seconds)) for seconds in (40, 30, 20, 10)]
    async with built_sink(type="remote_write", url=prometheus.url) as sink:
        await sink.write(records[:2])
    async with built_sink(type="remote_write", url=prometheus.url) as sink:
        await sink.write(records[:3])
    other = unique_name()
    async with built_sink(type="remote_write", url=prometheus.url) as sink:
        with pytest.raises(PartlyRejected, match="out of bounds") as raised:
            await sink.write([ago(86_400, other, power_watts=1.0), ago(5, other, power_watts=2.0)])
    assert list(raised.value.positions) == [0]
    assert list(stored(prometheus, f'gpustream_power_watts{{host="{host}"}}').values()) == [
        40,
        30,
        20,
    ]
    assert list(stored(prometheus, f'gpustream_power_watts{{host="{other}"}}').values()) == [2]


async def test_a_retry_has_the_same_points_and_a_refusal_is_never_sent_again():
    batch = [ago(9, "n1", "event", {"event": "xid", "severity": "info"}, count=1)]
    with Scripted() as server:
        async with built_sink(type="remote_write", url=server.url) as sink:
            server.answers = [(500, b""), (429, b""), (401, b""), (400, b"too many labels")]
            for _ in range(3):
                with pytest.raises(Unavailable):
                    await sink.write(batch)
            with pytest.raises(PartlyRejected, match="too many labels"):
                await sink.write(batch)
        assert server.posts == [server.posts[0]] * 4


def test_validate_finds_a_prometheus_that_takes_no_writes(prometheus, tmp_path):
    def validate(server):
        sinks = [{"type": "remote_write", "url": server.url}]
        return gpustream(
            "validate",
            "--connect",
            write_pipeline(tmp_path, sources=[{"type": "simulated"}], sinks=sinks),
        )

    assert validate(prometheus).returncode == 0
    with Prometheus(tmp_path, {}) as closed:
        assert "HTTP 404" in validate(closed).stdout


@given(st.text(st.sampled_from('ab\\"n\n,={}\N{SNOWMAN}'), min_size=1))
def test_a_label_is_read_back_as_it_was_written(text):
    assert parse_labels(labels({"a": text, "b": "1"})) == {"a": text, "b": "1"}


async def test_a_backlog_that_is_partly_stored_loses_nothing_behind_another_hosts_poll(prometheus):
    host = unique_name()
    records = [ago(seconds, host, power_watts=float(seconds)) for seconds in range(60, 0, -4)]
    async with built_sink(type="remote_write", url=prometheus.url) as sink:
        await sink.write(records[:3])
    async with built_sink(type="remote_write", url=prometheus.url) as sink:
        await sink.write([ago(1, unique_name(), up=1)])
        await sink.write(records)
    assert len(stored(prometheus, f'gpustream_power_watts{{host="{host}"}}')) == len(records)


async def test_no_new_records_are_taken_on_during_an_outage():
    with Scripted() as server:
        async with built_sink(type="remote_write", url=server.url) as sink:
            server.answers = [(503, b"")] * 20
            for seconds in range(20, 0, -1):
                with pytest.raises(Unavailable):
                    await sink.write([ago(seconds, "n1", up=1)])
            await sink.write([ago(0, "n1", up=1)])
        assert len(server.posts) == 22
