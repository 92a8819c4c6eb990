"""A store that is down behind Kafka holds up no other sink, and loses nothing."""

import signal

import pytest

from tests.support.agent import gpustream
from tests.support.fleet import agents_alert, changes, firing_in, fresh
from tests.support.records import at, sample
from tests.support.servers import Influxd
from tests.support.status import figures

HOSTS = [f"n{number}" for number in range(12)]
HOT = {"name": "hot", "field": "temperature_celsius", "above": 85, "for": "5s"}
TRANSFORMS = [{"type": "rate"}, {"type": "threshold", "rules": [HOT]}]


def seconds(start, end):
    """Every host is hot from 100 s to 200 s, and from 300 s on."""
    return [
        sample(
            s,
            host=host,
            energy_joules=3.0 * s,
            temperature_celsius=90.0 - 40 * (s // 100 in (0, 2)),
        )
        for s in range(start, end)
        for host in HOSTS
    ]


@pytest.fixture
def store(tmp_path):
    """Return an InfluxDB that has not been started, whose sink has a queue of a few records."""
    (folder := tmp_path / "influxd").mkdir()
    server = Influxd(folder)
    server.sink = {
        "type": "influxdb",
        "url": server.url,
        "database": "d",
        "buffer": {"max_size": "16KiB"},
    }
    yield server
    server.stop()


def stored_alerts(store):
    return sorted(
        (row["alert_id"], row.get("reason", row["state"]))
        for row in store.query("SELECT * FROM gpu_alert", "d")
    )


@pytest.mark.parametrize("restart", [None, signal.SIGTERM, signal.SIGKILL])
def test_pages_go_on_and_the_store_catches_up(fleet, store, restart):
    pipeline = {
        "transforms": TRANSFORMS,
        "sinks": [store.sink, {"type": "stdout", "records": "alert"}],
    }
    fleet.send(seconds(0, 250), as_of_then=True)
    copy = fleet.start(**pipeline)
    copy.wait_for(lambda: len(copy.records("alert")) == 24)
    assert fleet.committed() == 0 and figures(copy.socket)["influxdb"]["lag_records"] > 1000
    if restart:
        copy.wait_for(
            lambda: (
                fleet.state().get(("host", "stdout", "n0"), {}).get("host", {}).get("time_us")
                == at(249)
            )
        )
        copy.stop(restart)
        copy = fleet.start(**pipeline)
    fleet.send(seconds(250, 400), as_of_then=True)
    copy.wait_for(lambda: len(set(changes(fleet.records("alert")))) == 36)
    store.start()
    copy.wait_for(lambda: fleet.committed() == 4800)
    copy.wait_for_log("influxdb is no longer behind")
    [counts] = store.query(
        "SELECT count(energy_joules) AS n, sum(energy_joules_rate) AS rates FROM gpu", "d"
    )
    assert (counts["n"], counts["rates"]) == (4800, 3 * (4800 - 12))
    assert stored_alerts(store) == sorted(set(changes(fleet.records("alert"))))
    assert restart == signal.SIGKILL or len(fleet.records("alert")) == 36


def test_the_store_gets_the_alerts_that_reading_again_would_not_give(fleet, store):
    rules = [
        {"name": "silent", "absent": "2s"},
        {"name": "bad", "field": "pcie_replays", "increase": 1, "within": "1h"},
    ]
    sinks = [store.sink, {"type": "stdout", "records": "alert"}]
    copy = fleet.start(transforms=[{"type": "threshold", "rules": rules}], sinks=sinks)
    fleet.send([fresh("n1", pcie_replays=0) for _ in range(2000)])
    copy.wait_for_log("influxdb is behind")
    copy.wait_for(lambda: copy.records("alert"))
    fleet.send([fresh("n1", pcie_replays=1), agents_alert("n1", "old", origin=None)])
    copy.wait_for(lambda: len(copy.records("alert")) >= 4)
    for rule in ("bad", "xid"):
        assert gpustream("clear", "--rule", rule, "--socket", copy.socket).returncode == 0
    copy.wait_for(lambda: len(copy.records("alert")) == 7)
    store.start()
    copy.wait_for(lambda: fleet.committed() == 2002)
    assert stored_alerts(store) == sorted(changes(copy.records())) and len(firing_in(copy)) == 1


def test_a_sinks_own_windows_and_rules_go_with_it(fleet, store):
    own = [{"type": "threshold", "rules": [HOT]}, {"type": "aggregate", "every": "2s"}]
    fleet.send(seconds(0, 401), as_of_then=True)
    copy = fleet.start(sinks=[{"type": "stdout"}, store.sink | {"transforms": own}])
    copy.wait_for(lambda: len(copy.records("sample")) == 401 * 12)
    store.start()
    copy.wait_for(lambda: fleet.committed() == 401 * 12)
    [counts] = store.query(
        f"SELECT count(energy_joules) AS n FROM gpu WHERE time <= {at(400)}000", "d"
    )
    assert counts["n"] == 200 * 12 and len(stored_alerts(store)) == 36
    assert len(firing_in(copy)) == 12 and not copy.records("alert")


def test_a_renamed_sink_keeps_its_backlog(fleet, store):
    fleet.send(seconds(0, 100))
    first = fleet.start(sinks=[{"type": "stdout"}, store.sink])
    first.wait_for(lambda: len(first.records("sample")) == 1200)
    assert first.stop() == 0
    store.start()
    second = fleet.start(sinks=[{"type": "stdout"}, store.sink | {"name": "store"}])
    second.wait_for(lambda: fleet.committed() == 1200)
    assert store.query("SELECT count(energy_joules) AS n FROM gpu", "d")[0]["n"] == 1200
    assert not second.records()
