"""The `alertmanager` and `webhook` sinks."""

import json

import pytest

from gpustream.formats import jsonl
from gpustream.sinks.webhook import slack
from tests.support.agent import gpustream
from tests.support.logs import append, xid
from tests.support.records import alert, event, sample, write_recording
from tests.support.servers import Alertmanager, free_port


@pytest.fixture
def alertmanager(tmp_path, receiver):
    with Alertmanager(tmp_path, receiver.url) as server:
        yield server


def notified(receiver):
    return [(a["labels"]["code"], a["status"]) for body in receiver.bodies for a in body["alerts"]]


def monitor(tmp_path, **sink):
    (log := tmp_path / "kern.log").touch()
    return log, {
        "tags": {"data.centre": "west"},
        "sources": [{"type": "kernel_log", "path": log, "from": "start"}],
        "transforms": [{"type": "health"}],
        "sinks": [{"type": "alertmanager", **sink}, {"type": "stdout"}],
    }


def test_an_alert_reaches_the_receiver_is_resent_and_resolves(
    alertmanager, receiver, start, tmp_path
):
    urls = [f"http://127.0.0.1:{free_port()}", alertmanager.url]
    log, pipeline = monitor(tmp_path, url=urls, resend_interval="200ms")
    append(log, xid(13), xid(119))
    agent = start(**pipeline)
    agent.wait_for(lambda: notified(receiver))
    [page] = receiver.bodies[0]["alerts"]
    expected = {"alertname": "xid", "severity": "critical", "code": "119", "data_centre": "west"}
    assert page["labels"].items() >= expected.items()
    assert page["annotations"]["action"] == "reset_gpu"
    assert page["annotations"]["summary"].startswith("Xid 119")

    agent.stop()
    alertmanager.stop()
    alertmanager.start()
    assert alertmanager.alerts() == []
    agent = start(**pipeline)
    agent.wait_for(lambda: len(notified(receiver)) == 2)
    assert gpustream("clear").returncode == 0
    agent.wait_for(lambda: notified(receiver)[-1] == ("119", "resolved"))
    assert alertmanager.alerts() == []


def test_an_alert_that_came_and_went_during_an_outage_is_told(
    alertmanager, receiver, start, tmp_path
):
    alertmanager.stop()
    log, pipeline = monitor(tmp_path, url=alertmanager.url, linger="3s")
    append(log, xid(48))
    agent = start(**pipeline)
    agent.wait_for(lambda: agent.records("alert"))
    gpustream("clear")
    alertmanager.start()
    agent.wait_for(lambda: notified(receiver) == [("48", "firing"), ("48", "resolved")])


def replay_to(start, tmp_path, records, status=0, **sink):
    path = write_recording(tmp_path / "recording.jsonl", records)
    agent = start(sources=[{"type": "replay", "path": path}], sinks=[{"type": "webhook", **sink}])
    assert agent.finish() == status
    return agent


def test_a_webhook_gets_each_alert_once_through_failures(receiver, start, tmp_path):
    alerts = [alert(n, alert_id=f"a{n}") for n in range(4)]
    receiver.statuses = [200, 503, 404, 200, 400]
    agent = replay_to(
        start,
        tmp_path,
        [sample(0, up=1), event(0), *alerts],
        status=1,
        url=f"{receiver.url}/hooks/s3cret-path?key=s3cret-key",
        token="s3cret-token",
        headers={"X-Team": "gpus"},
    )
    assert receiver.bodies == [json.loads(jsonl.encode(alerts[n])) for n in (0, 1, 3)]
    headers = receiver.requests[0].headers
    assert (headers["Authorization"], headers["X-Team"]) == ("Bearer s3cret-token", "gpus")
    assert "HTTP 503: you asked for" in agent.log
    assert "1 rejected" in agent.log
    assert "s3cret" not in agent.log


def test_slack_text_stays_text(receiver, start, tmp_path):
    record = alert(0, process="<!channel> @here & [a](http://b)\n", action="reset_gpu")
    replay_to(start, tmp_path, [record], url=receiver.url, format="slack")
    [body] = receiver.bodies
    assert body == json.loads(slack.encode(record))
    assert body["text"].startswith(
        "CRITICAL on n1 gpu 0: hot\nWhat to do: stop the work on the GPU"
    )
    assert "&lt;!channel&gt; @\u200bhere &amp; [a]\u200b(http://b)\\n" in body["text"]
    assert body["mrkdwn"] is False
