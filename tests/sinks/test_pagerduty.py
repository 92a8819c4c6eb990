"""Tests the `pagerduty` sink against a stand-in that follows the Events API's published rules."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.records import Record
from gpustream.sinks.base import Rejected, Unavailable
from gpustream.sinks.pagerduty import event_for
from tests.support.agent import gpustream
from tests.support.logs import append, xid
from tests.support.protocol_servers import ROUTING_KEY, PagerDuty
from tests.support.records import alert, at, tags
from tests.support.sinks import built_sink


@pytest.fixture
def service():
    with PagerDuty() as service:
        yield service


def test_a_fault_opens_one_alert_through_an_outage_and_clear_resolves_it(service, start, tmp_path):
    service.answers = [(500, b""), (503, b"")]
    append(log := tmp_path / "kern.log", xid(79))
    agent = start(
        on_call_guide="https://wiki.test/on-call",
        sources=[{"type": "kernel_log", "path": log, "from": "start"}],
        transforms=[{"type": "health"}],
        sinks=[{"type": "pagerduty", "url": service.url, "routing_key": ROUTING_KEY}],
    )
    [(key, event)] = agent.wait_for(lambda: dict(service.open)).items()
    assert "Xid 79" in event["payload"]["summary"]
    assert event["payload"]["summary"].endswith("What to do: drain the node, and reboot it.")
    assert event["payload"]["severity"] == "critical"
    assert event["links"] == [{"href": "https://wiki.test/on-call#xid", "text": "Runbook"}]
    assert "pagerduty" in gpustream("status").stdout
    assert gpustream("clear", key).returncode == 0
    agent.wait_for(lambda: not service.open)
    assert service.opened == [key]


async def test_a_wrong_key_keeps_the_alert_and_is_not_shown(service):
    async with built_sink(type="pagerduty", url=service.url, routing_key="hunter2hunter2") as sink:
        with pytest.raises(Unavailable, match="check `routing_key`"):
            await sink.write([alert(0)])
        service.answers = [(400, b'{"errors": ["bad event for hunter2hunter2"]}'), (429, b"")]
        with pytest.raises(Rejected, match="bad event") as raised:
            await sink.write([alert(0)])
        assert "hunter2" not in str(raised.value)
        with pytest.raises(Unavailable) as throttled:
            await sink.write([alert(0)])
        assert throttled.value.after == 30


@given(st.text(), st.integers(1, 3000), st.sampled_from(["info", "critical", "odd"]))
def test_any_alert_fits_the_limits(text, times, severity):
    long = text * times
    about = tags(host=f"n{long}", severity=severity, pod=long)
    values = {"state": "firing", "message": long, "action": "reboot_node"}
    event = event_for(Record("alert", at(0), about, values))
    assert len(event["dedup_key"]) <= 255
    assert len(event["payload"]["summary"].encode()) <= 1024
    assert event["payload"]["summary"].endswith("reboot it.")
    assert event["payload"]["severity"] in ("info", "warning", "critical")


async def test_a_sign_in_page_is_no_delivery(service):
    service.answers = [(200, b"<!DOCTYPE html><title>Sign in</title>")]
    async with built_sink(type="pagerduty", url=service.url, routing_key=ROUTING_KEY) as sink:
        with pytest.raises(Unavailable, match="web page"):
            await sink.write([alert(0)])
