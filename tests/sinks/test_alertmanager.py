"""The `alertmanager` sink against the real server: no alert is left firing or ended too soon."""

import json
import signal
import time
from contextlib import asynccontextmanager
from datetime import datetime
from pathlib import Path

import anyio
import pytest

from gpustream.config import loader
from gpustream.records import Record
from gpustream.sinks.current import CurrentState
from tests.support import scripted
from tests.support.agent import gpustream, write_pipeline
from tests.support.fronts import Gateway
from tests.support.logs import append, xid
from tests.support.records import tags
from tests.support.servers import Alertmanager
from tests.support.status import figures
from tests.support.waiting import eventually, until

HOUR = 3600


@pytest.fixture
def alertmanager(tmp_path, receiver):
    with Alertmanager(tmp_path, receiver.url) as server:
        yield server


def change(alert_id, state, severity="critical"):
    now_us = round(time.time() * 1e6)
    values = {"alert_id": alert_id, "state": state, "message": alert_id, "since_us": now_us - 10**7}
    return Record("alert", now_us, tags(rule="hot", severity=severity), values)


def build(url, **options):
    pipeline = {
        "sources": [{"type": "replay", "path": __file__}],
        "sinks": [{"type": "alertmanager", "url": url, **options}],
    }
    return loader.parse(json.dumps(pipeline).encode(), Path("test.yaml")).sinks[0].sink


class Rig:
    """A sink and its resender. As in a pipeline, the resender sees a record before the sink."""

    def __init__(self, sink):
        self.sink, self.view, self.current = sink, sink.view(), CurrentState(None)

    async def send(self, *records):
        self.current.update(list(records))
        await self.sink.write(list(records))


@asynccontextmanager
async def running(url, **options):
    rig = Rig(build(url, **options))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rig.view.serve, rig.current)
        await rig.sink.open()
        try:
            yield rig
        finally:
            await rig.sink.close()
            tasks.cancel_scope.cancel()


def seconds_left(server):
    """Return how long each alert that the server holds would fire if it heard no more."""
    now = time.time_ns() / 1e9
    return [datetime.fromisoformat(one["endsAt"]).timestamp() - now for one in server.alerts()]


def notified(receiver):
    return [one["status"] for body in receiver.bodies for one in body["alerts"]]


async def test_an_alert_that_ends_recurs_and_ends_in_one_batch_only_lingers(alertmanager):
    async with running(alertmanager.url, linger="100s") as rig:
        await rig.send(change("a", "firing"))
        await rig.send(change("a", "resolved"), change("b", "firing"), change("b", "resolved"))
    [left] = seconds_left(alertmanager)
    assert 30 < left <= 100


def test_a_lingering_alert_ends_although_the_agent_was_killed(
    alertmanager, receiver, start, tmp_path
):
    (log := tmp_path / "kern.log").touch()
    agent = start(
        sources=[{"type": "kernel_log", "path": log, "from": "start"}],
        transforms=[{"type": "health"}],
        sinks=[
            {"type": "alertmanager", "url": alertmanager.url, "linger": "3s", "timeout": "500ms"},
            {"type": "stdout"},
        ],
    )
    append(log, xid(48))
    agent.wait_for(lambda: notified(receiver))
    alertmanager.freeze()
    gpustream("clear")
    append(log, xid(48))
    agent.wait_for(lambda: len(agent.records("alert")) == 3)
    gpustream("clear")
    alertmanager.thaw()
    # The server works off the posts that timed out, and can hold no alert between two of them.
    agent.wait_for(lambda: figures().get("alertmanager", {}).get("records_queued") == 0)
    agent.wait_for(lambda: all(left < HOUR / 2 for left in seconds_left(alertmanager)))
    agent.stop(signal.SIGKILL)
    eventually(lambda: notified(receiver)[-1] == "resolved" and not alertmanager.alerts())


def test_a_reload_that_leaves_an_alert_out_ends_it(alertmanager, receiver, start, tmp_path):
    """The sink would not be given the alert's resolution either."""
    (log := tmp_path / "kern.log").touch()
    append(log, xid(48))
    sink = {"type": "alertmanager", "url": alertmanager.url}
    pipeline = {
        "sources": [{"type": "kernel_log", "path": log, "from": "start"}],
        "transforms": [{"type": "health", "xids": {"48": "warning"}}],
    }
    agent = start(**pipeline, sinks=[sink])
    agent.wait_for(lambda: notified(receiver))
    write_pipeline(tmp_path, **pipeline, sinks=[sink | {"min_severity": "critical"}])
    assert gpustream("reload").returncode == 0
    agent.wait_for(lambda: notified(receiver) == ["firing", "resolved"])
    assert receiver.bodies[-1]["alerts"][0]["annotations"]["reason"] == "removed"


async def test_a_reload_that_changes_nothing_ends_no_alert(alertmanager):
    async with running(alertmanager.url) as old:
        await old.send(firing := change("a", "firing"))
    alertmanager.stop()
    alertmanager.start()
    new = Rig(build(alertmanager.url))
    new.view.inherit(old.view)
    new.current.update([firing])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(new.view.serve, new.current)
        await until(alertmanager.alerts)
        tasks.cancel_scope.cancel()
    assert seconds_left(alertmanager)[0] > HOUR


async def test_an_ended_alert_lingers_when_a_batch_ends_between_its_records(alertmanager):
    firing, resolution = change("a", "firing"), change("a", "resolved")
    async with running(alertmanager.url, linger="100s") as rig:
        rig.current.update([firing, resolution])
        await rig.sink.write([firing])
        await rig.sink.write([resolution])
    [left] = seconds_left(alertmanager)
    assert 30 < left <= 100


@pytest.mark.parametrize("in_one_batch", [False, True])
async def test_a_late_resolution_does_not_end_a_later_alert(alertmanager, in_one_batch):
    late, later = change("a", "resolved"), change("b", "firing")
    async with running(alertmanager.url) as rig:
        await rig.send(change("a", "firing"))
        rig.current.update([late, later])
        for batch in [[later, late]] if in_one_batch else [[later], [late]]:
            await rig.sink.write(batch)
        assert [one["annotations"]["alert_id"] for one in alertmanager.alerts()] == ["b"]
        assert seconds_left(alertmanager)[0] > HOUR / 2
        await rig.send(change("b", "resolved"))
        assert alertmanager.alerts() == []


@pytest.mark.parametrize("is_forgotten", [False, True])
async def test_a_copy_that_has_lost_a_host_does_not_end_its_next_alert(alertmanager, is_forgotten):
    async with (
        running(alertmanager.url, resend_interval="1s") as old,
        running(alertmanager.url) as new,
    ):
        await old.send(change("a", "firing"))
        await old.send(change("a", "resolved"))
        if is_forgotten:
            old.view.forget(["n1"])
        await new.send(change("b", "firing"))
        if is_forgotten:
            await anyio.sleep(2.5)
            assert [one["annotations"]["alert_id"] for one in alertmanager.alerts()] == ["b"]
        else:  # This shows that the repeated resolution would end it.
            await until(lambda: not alertmanager.alerts())


async def test_a_late_resolution_does_not_cut_a_later_alerts_linger_short(alertmanager):
    late = change("a", "resolved")
    async with running(alertmanager.url, linger="100s") as rig:
        await rig.send(change("a", "firing"))
        rig.current.update([late])
        await rig.send(change("b", "firing"), change("b", "resolved"))
        await rig.sink.write([late])
    assert [one["annotations"]["alert_id"] for one in alertmanager.alerts()] == ["b"]


@pytest.mark.parametrize("ahead", [1.5, 20 * 60, -20 * 60])
async def test_a_wrong_clock_on_the_node_changes_no_outcome(alertmanager, monkeypatch, ahead):
    async with running(alertmanager.url) as rig:
        await rig.send(change("a", "firing"))
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + ahead)
        await rig.send(change("a", "resolved"))
        assert alertmanager.alerts() == []
        await rig.send(change("b", "firing"), change("b", "resolved"))
    [left] = seconds_left(alertmanager)
    assert 300 < left < 365


@pytest.mark.parametrize(
    ("severity", "options", "hours"),
    [("critical", {}, 72), ("warning", {}, 24), ("critical", {"expire_after": "2h"}, 2)],
)
async def test_an_alert_outlasts_its_agent(alertmanager, severity, options, hours):
    async with running(alertmanager.url, **options) as rig:
        await rig.send(change("a", "firing", severity))
    assert round(seconds_left(alertmanager)[0] / HOUR) == hours
    assert "agent stopped reporting" in alertmanager.alerts()[0]["annotations"]["if_resolved"]


async def test_a_true_resolution_is_not_called_an_expiry(alertmanager, receiver):
    async with running(alertmanager.url) as rig:
        await rig.send(change("a", "firing"))
        await until(lambda: notified(receiver))
        await rig.send(change("a", "resolved"))
    await until(lambda: notified(receiver) == ["firing", "resolved"])
    annotations = receiver.bodies[-1]["alerts"][0]["annotations"]
    assert "resolved_at" in annotations
    assert "if_resolved" not in annotations


async def test_a_server_that_is_away_is_noticed_with_nothing_firing(alertmanager):
    async with running(alertmanager.url, resend_interval="100ms") as rig:
        alertmanager.stop()
        await until(lambda: "Connection refused" in (rig.view.problem or ""))
        alertmanager.start()
        await until(lambda: rig.view.problem is None)
    assert alertmanager.alerts() == []


async def test_a_member_that_was_away_is_logged_and_later_gets_the_resolution(
    alertmanager, receiver, caplog, monkeypatch
):
    """The receiver plays the second member. It is away for longer than resolutions are repeated."""
    monkeypatch.setattr("gpustream.sinks.alertmanager.cluster._REPEAT_SECONDS", 0)
    caplog.set_level("INFO")
    receiver.statuses = [429] * 10_000
    async with running([alertmanager.url, receiver.url], resend_interval="100ms") as rig:
        await rig.send(change("a", "resolved"))
        seen = len(receiver.requests)
        await until(lambda: len(receiver.requests) > seen + 2)
        assert rig.view.problem is None
        assert caplog.text.count("one member of the cluster is away") == 1
        receiver.statuses = []
        await until(lambda: [] in receiver.bodies)
    [[resolution]] = filter(None, receiver.bodies)
    assert "resolved_at" in resolution["annotations"]
    assert f"{receiver.url} answers again" in caplog.text


@pytest.mark.parametrize("status", [400, 500])
async def test_one_alert_that_the_server_fails_does_not_stop_the_resending(receiver, status):
    async with running(receiver.url, resend_interval="1h") as rig:
        # The answers are to both alerts, to an empty list, and to the first alert alone.
        receiver.statuses = [status, 200, status]
        rig.current.update([change("bad", "firing", "warning"), change("good", "firing")])
        await until(lambda: any(receiver.bodies))
    assert [one["annotations"]["alert_id"] for one in receiver.bodies[-1]] == ["good"]


async def test_a_server_that_takes_over_half_the_timeout_is_written_to_and_reminded(alertmanager):
    with Gateway(alertmanager.port) as slow:
        slow.delay = 0.25
        sink = build(f"http://127.0.0.1:{slow.server_port}", timeout="400ms", resend_interval="1s")
        source = scripted.Script([change("a", "firing")], ends=False)
        async with scripted.running(scripted.make(source, sink)) as agent:
            [route] = agent.pipeline.sinks.running
            await until(lambda: agent.counts()["alertmanager"].written and not route.problem())
