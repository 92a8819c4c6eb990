"""The guide's consumer keeps a true table, with real agents and with awkward streams."""

import shutil
import signal
import time

from gpustream.formats import heartbeat, jsonl
from tests.support.fleet import agents_alert, beat
from tests.support.guide_consumer import Table


def table_after(*records):
    table = Table()
    for record in records:
        table.add(jsonl.encode(record))
    return table


def test_it_starts_late_and_sees_a_node_reinstalled(start, kafka, tmp_path):
    topic = kafka.create_topic()
    gpus = {"type": "simulated", "count": 2}
    pipeline = {"host": "n1", "state_dir": "state", "heartbeat_interval": "300ms"}
    pipeline["transforms"] = [{"type": "health"}]
    pipeline["sinks"] = [
        {"type": "stdout"},
        {"type": "kafka", "brokers": kafka.address, "topic": topic},
    ]
    agent = start(sources=[gpus | {"faults": [{"gpu": 1, "xid": 79}]}], **pipeline)
    agent.wait_for(lambda: any(b'"kind":"alert"' in m.value() for m in kafka.messages(topic)))
    [alert] = agent.wait_for(lambda: agent.records("alert"))
    alert_id = alert["values"]["alert_id"]
    kafka.delete_records(topic)
    with Table().follow(kafka.address, topic) as table:
        agent.wait_for(lambda: table.ids() == {alert_id})
        assert table.nodes["n1"]["values"]["status"] == "critical"
        agent.stop(signal.SIGKILL)
        shutil.rmtree(tmp_path / "state")
        start(sources=[gpus], **pipeline).wait_for(lambda: not table.ids())
    assert table.reports == [(alert_id, "firing"), (alert_id, "lost")]


def test_repeated_writes_change_nothing():
    first = [beat("n1"), agents_alert("n1", "a"), agents_alert("n1", "b")]
    second = [beat("n1", *first[1:]), agents_alert("n1", "b", "resolved")]
    table = table_after(*first, *first, *second, *second)
    assert table.reports == [("a", "firing"), ("b", "firing"), ("b", "resolved")]


def test_a_heartbeat_ends_only_the_alerts_of_its_own_origin_and_only_if_it_is_complete():
    others = agents_alert("n1", "b", origin="errors"), agents_alert("n1", "c", origin=None)
    alerts = agents_alert("n1", "a"), *others, agents_alert("n2", "d")
    assert table_after(*alerts, beat("n1", is_complete=False)).ids() == set("abcd")
    assert table_after(*alerts, beat("n1")).ids() == set("bcd")
    only_ids = heartbeat.build(1, beat("n1").tags, beat("n1").values, [alerts[0]], [], 300)
    assert table_after(*alerts, only_ids).ids() == set("abcd")


def test_a_copys_alert_about_itself_ends_when_that_copy_is_heard_no_more(monkeypatch):
    of_copy = agents_alert("copy", "a", origin="fleet:g/1f")
    table = table_after(of_copy, agents_alert("n1", "b", origin="fleet:g"), beat("n1"))
    assert table.ids() == {"a", "b"}
    later = time.monotonic() + 100
    monkeypatch.setattr(time, "monotonic", lambda: later)
    table.add(jsonl.encode(beat("n1")))
    assert table.ids() == {"b"}
