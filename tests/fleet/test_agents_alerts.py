"""How a copy keeps its list of the agents' alerts true, against the real broker."""

import json
import time

import msgspec

from gpustream.formats import jsonl
from tests.support.agent import gpustream
from tests.support.fleet import agents_alert, beat, changes, firing_in, fresh
from tests.support.records import sample

SILENT = [{"type": "threshold", "rules": [{"name": "silent", "absent": "2s"}]}]


def check(copy):
    return gpustream("alerts", "--check", "--socket", copy.socket).stdout.split(":")[0]


def written(kafka, topic):
    return [json.loads(message.value()) for message in kafka.messages(topic)]


def test_a_group_that_starts_at_the_end_is_unknown_until_it_has_heard_from_the_hosts(fleet):
    fleet.send([missed := agents_alert("n1", "a")])
    fleet.wait_until_reading(copy := fleet.start({"from": "latest"}))
    assert check(copy) == "UNKNOWN"
    fleet.send([beat("n1", missed)])
    copy.wait_for(lambda: check(copy) == "CRITICAL")
    fleet.send([agents_alert("n1", "a", "resolved")])
    # The copy's list changes before its sink is written to.
    copy.wait_for(lambda: check(copy) == "OK" and len(copy.records("alert")) >= 2)
    assert changes(copy.records()) == [("a", "firing"), ("a", "resolved")]


def test_the_alert_of_a_reinstalled_node_is_lost_but_that_is_not_written_to_kafka(fleet, kafka):
    relay = {"type": "kafka", "brokers": kafka.address, "topic": kafka.create_topic()}
    others = [agents_alert("n1", "b", origin="errors"), agents_alert("n1", "c", origin=None)]
    sent = [agents_alert("n1", "a"), *others, beat("n1", is_complete=False)]
    fleet.send(sent)
    copy = fleet.start(sinks=[{"type": "stdout"}, relay])
    copy.wait_for(lambda: fleet.committed() == 4)
    assert firing_in(copy) == {"a", "b", "c"}
    fleet.send(after_reinstalling := [beat("n1")])
    copy.wait_for(lambda: fleet.committed() == 5)
    assert changes(copy.records())[3:] == [("a", "lost")]
    relayed = [message.value() for message in kafka.messages(relay["topic"])]
    assert relayed == list(map(jsonl.encode, sent + after_reinstalling))


def test_a_write_that_is_repeated_neither_ends_nor_fires_an_alert(fleet):
    one_write = [beat("n1"), agents_alert("n1", "a")]
    another = [agents_alert("n1", "b"), agents_alert("n1", "b", "resolved")]
    fleet.send(one_write * 2 + another * 2)
    copy = fleet.start()
    copy.wait_for(lambda: fleet.committed() == 8)
    assert changes(copy.records()) == [("a", "firing"), ("b", "firing"), ("b", "resolved")]


def test_an_operator_can_forget_an_alert_only_if_no_heartbeat_will_end_it(fleet):
    alive = agents_alert("n1", "aaaa")
    long_interval = beat("n1", alive).with_values(beat("n1").values | {"interval_seconds": 600.0})
    fleet.send([alive, long_interval, agents_alert("n2", "bbbb", origin=None)])
    copy = fleet.start()
    copy.wait_for(lambda: fleet.committed() == 3)
    refused = gpustream("clear", "aaaa", "--socket", copy.socket)
    assert refused.returncode == 1 and "clear it there" in refused.stderr
    assert gpustream("clear", "bbbb", "--socket", copy.socket).returncode == 0
    assert copy.stop() == 0
    fleet.wait_until_reading(second := fleet.start())
    assert firing_in(second) == {"aaaa"}
    assert changes(fleet.records("alert"))[2:] == [("bbbb", "cleared")]


def test_a_filter_applies_to_what_a_relayed_heartbeat_lists(fleet, kafka):
    relay = {"type": "kafka", "brokers": kafka.address, "topic": kafka.create_topic()}
    alerts = [agents_alert("n1", "a"), agents_alert("n1", "b", severity="warning")]
    fleet.send([beat("n1", *alerts), beat("n2")])
    only_n1 = [{"type": "filter", "keep": {"tags": {"host": "n1"}}}]
    copy = fleet.start(sinks=[relay | {"min_severity": "critical", "transforms": only_n1}])
    copy.wait_for(lambda: fleet.committed() == 2)
    firing, heartbeat = written(kafka, relay["topic"])
    assert heartbeat["records"] == [firing] and changes([firing]) == [("a", "firing")]


def test_a_sink_on_the_sources_topic_publishes_only_the_copys_alerts(fleet, kafka):
    # The brokers have another address here, so only they can say that it is the same cluster.
    back = {"type": "kafka", "brokers": kafka.addresses["PROXIED"], "topic": fleet.topic}
    fleet.send([fresh("n1", up=1), agents_alert("n1", "a")])
    copy = fleet.start(transforms=SILENT, sinks=[{"type": "stdout"}, back], heartbeat_interval="1s")

    def heartbeats():
        return [each for each in written(kafka, fleet.topic) if each["kind"] == "heartbeat"]

    first, *_ = copy.wait_for(lambda: len(found := heartbeats()) >= 3 and found)
    [silent] = first["records"]
    assert (first["tags"]["host"], first["tags"]["entity"]) == ("n1", "component")
    assert silent["values"]["origin"] == first["tags"]["origin"] == f"fleet:{fleet.group}"
    once = [("a", "firing"), *changes([silent])]
    assert changes(written(kafka, fleet.topic)) == changes(copy.records()) == once
    assert len(copy.records("sample")) == 1


def test_the_alert_of_a_dead_host_cannot_be_cleared(fleet):
    fleet.send([fresh("n1", up=1)])
    copy = fleet.start(transforms=SILENT)
    copy.wait_for(lambda: copy.records("alert"))
    refused = gpustream("clear", "--socket", copy.socket)
    assert refused.returncode == 1 and "the host is silent" in refused.stderr


def test_a_host_is_forgotten_after_a_day_but_its_agents_alerts_only_after_a_month(fleet):
    def days_ago(days, record):
        return msgspec.structs.replace(
            record, time_us=time.time_ns() // 1000 - days * 86_400 * 10**6
        )

    fleet.send([days_ago(31, agents_alert("n1", "month"))], as_of_then=True)
    copy = fleet.start(transforms=SILENT)
    copy.wait_for(copy.records)
    records = [agents_alert("n2", "days"), sample(0, host="n3", up=1)]
    fleet.send([days_ago(2, record) for record in records], as_of_then=True)

    def saved_hosts():
        return {name for kind, _, name in fleet.state() if kind == "host"}

    copy.wait_for(lambda: len(copy.records("alert")) == 5 and saved_hosts() == {"n2"})
    assert firing_in(copy) == {"days"}
    assert [reason for _, reason in changes(copy.records())].count("expired") == 2


def test_job_list_says_where_jobs_are_counted(fleet):
    fleet.wait_until_reading(copy := fleet.start())
    assert "run this on the job's node" in gpustream("job", "list", "--socket", copy.socket).stderr


def test_the_groups_own_alerts_are_passed_over_among_samples_too(fleet):
    fleet.send(
        [sample(0, up=1), agents_alert("n1", "a", origin=f"fleet:{fleet.group}"), sample(1, up=1)]
    )
    copy = fleet.start()
    copy.wait_for(lambda: fleet.committed() == 3)
    assert [record["kind"] for record in copy.records()] == ["sample"] * 2
