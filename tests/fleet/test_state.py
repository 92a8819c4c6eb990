"""The state topic and the consumer group, against the real broker."""

import json
import signal

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    ConfigResource,
    ResourcePatternType,
    ResourceType,
)

from tests.support import broker
from tests.support.agent import gpustream, json_lines
from tests.support.fleet import agents_alert, changes, firing_in, fresh
from tests.support.records import at, sample
from tests.support.servers import unique_name

HOT = {"name": "hot", "field": "temperature_celsius", "above": 85}
HOSTS = [f"n{number}" for number in range(60)]


def threshold(*rules):
    return [{"type": "threshold", "rules": rules}]


def poll(second, celsius, hosts=HOSTS, gpus=8):
    return [
        sample(second, g, host, temperature_celsius=celsius) for host in hosts for g in range(gpus)
    ]


def of_rule(copy, rule):
    return [alert for alert in copy.records("alert") if alert["tags"]["rule"] == rule]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_480_alerts_and_their_history_outlast_a_restart(fleet, number):
    fleet.send(poll(0, 90.0))
    first = fleet.start(transforms=threshold(HOT))
    first.wait_for(lambda: fleet.committed() == 480)
    before = firing_in(first)
    first.stop(number)
    fleet.wait_until_reading(second := fleet.start(transforms=threshold(HOT)))
    history = gpustream("alerts", "--history", "--json", "--socket", second.socket).stdout
    assert len(before) == len(json_lines(history)) == 480 and firing_in(second) == before
    fleet.send(poll(1, 50.0))
    second.wait_for(lambda: fleet.committed() == 960)
    assert sorted(changes(second.records())) == sorted((each, "recovered") for each in before)


def test_the_topic_is_compacted_and_each_host_says_which_offset_it_belongs_to(fleet, kafka):
    fleet.send(poll(0, 90.0, ["n1"]))
    copy = fleet.start(transforms=threshold(HOT))
    copy.wait_for(lambda: fleet.committed() == 8)
    host = fleet.state()["host", "stdout", "n1"]
    assert (host["v"], host["offsets"], len(host["alerts"])) == (1, {fleet.topic: 8}, 8)
    assert all(int(dict(m.headers())["generation"]) > 0 for m in kafka.messages(fleet.state_topic))
    admin, resource = AdminClient(kafka.settings), ConfigResource("topic", fleet.state_topic)
    assert (
        admin.describe_configs([resource])[resource].result(60)["cleanup.policy"].value == "compact"
    )
    copy.wait_for(lambda: not any(kind == "note" for kind, _, _ in fleet.state()))


def test_a_state_topic_that_is_not_compacted_is_reported(fleet, kafka):
    kafka.create_topic(fleet.state_topic)
    copy = fleet.start()
    [alert] = copy.wait_for(lambda: of_rule(copy, "storage_down"))
    assert "--add-config cleanup.policy=compact" in alert["values"]["message"]


def test_a_state_topic_that_is_deleted_is_created_and_filled_again(fleet, kafka):
    fleet.send(poll(0, 90.0, ["n1"]))
    copy = fleet.start(transforms=threshold(HOT))
    copy.wait_for(lambda: fleet.committed() == 8)
    kafka.delete_topic(fleet.state_topic)
    copy.wait_for(lambda: kafka.partitions(fleet.state_topic))
    copy.wait_for(lambda: ("host", "stdout", "n1") in fleet.state())


@pytest.fixture
def restricted(kafka):
    """Return the options of a user who may create no topic, and a function that denies it more."""
    admin, user = AdminClient(kafka.settings), f"User:{broker.USER}"

    def rule(kind, name, operation, permission):
        binding = AclBinding(
            kind, name, ResourcePatternType.LITERAL, user, "*", operation, permission
        )
        admin.create_acls([binding])[binding].result(60)

    def deny(topic, operation):
        rule(ResourceType.TOPIC, topic, AclOperation.ALL, AclPermissionType.ALLOW)
        rule(ResourceType.TOPIC, topic, operation, AclPermissionType.DENY)

    rule(ResourceType.BROKER, "kafka-cluster", AclOperation.CREATE, AclPermissionType.DENY)
    sasl = {"username": broker.USER, "password": broker.PASSWORD}
    yield {"brokers": kafka.addresses["SASL"], "sasl": sasl}, deny
    every = AclBindingFilter(
        ResourceType.ANY,
        None,
        ResourcePatternType.ANY,
        user,
        None,
        AclOperation.ANY,
        AclPermissionType.ANY,
    )
    admin.delete_acls([every])[every].result(60)


def test_a_copy_that_may_not_create_the_topic_delivers_and_says_what_to_run(
    fleet, kafka, restricted
):
    options, deny = restricted
    deny(fleet.state_topic, AclOperation.CREATE)
    fleet.send(poll(0, 90.0, ["n1"]))
    copy = fleet.start(options, transforms=threshold(HOT))
    copy.wait_for(lambda: fleet.committed() == 8)
    [alert] = copy.wait_for(lambda: of_rule(copy, "storage_down"))
    command = f"--create --topic {fleet.state_topic} --partitions 4 --replication-factor 1 --config"
    assert command in alert["values"]["message"] and len(of_rule(copy, "hot")) == 8
    kafka.create_topic(fleet.state_topic, 4, cleanup_policy="compact")
    copy.wait_for(lambda: len(of_rule(copy, "storage_down")) == 2)
    assert copy.stop() == 0
    fleet.wait_until_reading(second := fleet.start(options, transforms=threshold(HOT)))
    assert len(firing_in(second)) == 8 and len(of_rule(copy, "hot")) == 8


@pytest.mark.parametrize("operation", [AclOperation.WRITE, AclOperation.READ])
def test_a_copy_that_may_not_use_the_topic_leaves_no_alert_firing(
    fleet, kafka, restricted, operation
):
    options, deny = restricted
    kafka.create_topic(fleet.state_topic, 4, cleanup_policy="compact")
    deny(fleet.state_topic, operation)
    fleet.send(poll(0, 90.0, ["n1"], gpus=1))
    copy = fleet.start(options, transforms=threshold(HOT))
    copy.wait_for(lambda: fleet.committed() == 1)
    [alert] = copy.wait_for(lambda: of_rule(copy, "storage_down"))
    assert "kafka-acls.sh" in alert["values"]["message"]
    assert copy.stop() == 0
    assert [state for _, state in changes(of_rule(copy, "hot"))] == ["firing", "removed"]


def test_the_alerts_of_a_killed_copy_are_resolved_by_the_next(fleet, receiver):
    # The receiver keeps the first copy from ever completing a checkpoint.
    receiver.statuses += [503] * 10_000
    sinks = [{"type": "stdout"}, {"type": "webhook", "url": receiver.url}]
    pipeline = {"transforms": threshold({"name": "silent", "absent": "2s"}), "sinks": sinks}
    fleet.send([b"{", fresh("n1", up=1)])
    first = fleet.start(**pipeline)
    first.wait_for(lambda: of_rule(first, "silent") and of_rule(first, "records_lost"))
    first.stop(signal.SIGKILL)
    fleet.send([fresh("n1", up=1)])
    receiver.statuses.clear()
    second = fleet.start(**pipeline)
    ids = {alert_id for alert_id, _ in changes(first.records())}
    for records in (second.records, lambda: receiver.bodies):
        second.wait_for(
            lambda r=records: {i for i, state in changes(r()) if state != "firing"} >= ids
        )


def test_a_copy_that_was_frozen_sends_nothing_more_of_what_it_has_lost(fleet):
    pipeline = {"transforms": threshold(HOT)}
    fleet.wait_until_reading(first := fleet.start(**pipeline))
    first.process.send_signal(signal.SIGSTOP)
    fleet.send(poll(0, 90.0, gpus=1))
    second = fleet.start(**pipeline)
    second.wait_for(lambda: fleet.committed() == 60)
    first.process.send_signal(signal.SIGCONT)
    fleet.wait_until_reading(first, second)
    fleet.send(poll(1, 50.0, gpus=1))
    first.wait_for(lambda: fleet.committed() == 120)
    told = changes(fleet.records("alert"))
    assert len(told) == len(set(told)) == 120 and not firing_in(first, second)


def test_a_copy_that_was_frozen_does_not_page_for_what_its_heir_has_resolved(fleet, receiver):
    pipeline = {"sinks": [{"type": "stdout"}, {"type": "webhook", "url": receiver.url}]}
    receiver.statuses += [503] * 10_000  # This keeps the firing in the first copy's queue.
    fleet.wait_until_reading(first := fleet.start(**pipeline))
    fleet.send([agents_alert("n1", "a")])
    first.wait_for(lambda: len(receiver.statuses) < 10_000)
    first.process.send_signal(signal.SIGSTOP)
    fleet.send([agents_alert("n1", "a", "resolved")])
    second = fleet.start(**pipeline)
    second.wait_for(lambda: ("a", "resolved") in changes(second.records()))
    receiver.statuses.clear()
    second.wait_for(lambda: fleet.committed() == 2)
    first.process.send_signal(signal.SIGCONT)
    fleet.wait_until_reading(first, second)
    assert first.stop() == 0
    assert dict(changes(receiver.bodies))["a"] == "resolved"


def test_a_copy_that_is_killed_while_its_topic_is_gone_has_its_earlier_alerts_resolved(
    fleet, kafka
):
    fleet.send([b"{"])
    first = fleet.start()
    [(old_id, _)] = changes(first.wait_for(first.records))
    first.wait_for(fleet.committed)
    kafka.delete_topic(fleet.topic)
    first.wait_for_log("no longer exists")
    first.process.kill()
    kafka.create_topic(fleet.topic, 3)
    second = fleet.start()
    second.wait_for(lambda: (old_id, "removed") in changes(second.records()))


def test_a_copy_that_was_taken_for_dead_raises_its_alert_about_itself_anew(fleet):
    fleet.send([b"{"])
    first = fleet.start()
    [(old_id, _)] = changes(first.wait_for(first.records))
    first.wait_for(fleet.committed)
    first.process.send_signal(signal.SIGSTOP)
    second = fleet.start()
    assert changes(second.wait_for(second.records)) == [(old_id, "removed")]
    first.process.send_signal(signal.SIGCONT)
    first.wait_for(lambda: len(first.records()) == 3)
    _, ended, (new_id, state) = changes(first.records())
    assert ended == (old_id, "removed") and state == "firing" and firing_in(first) == {new_id}


def test_an_operator_can_rewind_the_group(fleet, kafka):
    fleet.send(
        [agents_alert("n1", "a"), *poll(0, 90.0, ["n1"], gpus=2), *poll(1, 90.0, ["n1"], gpus=2)]
    )
    first = fleet.start(transforms=threshold(HOT))
    first.wait_for(lambda: fleet.committed() == 5)
    before = firing_in(first)
    assert first.stop() == 0
    tool = Consumer(kafka.settings | {"group.id": fleet.group})
    tool.commit(offsets=[TopicPartition(fleet.topic, 2, 3)], asynchronous=False)
    tool.close()
    second = fleet.start(transforms=threshold(HOT))
    second.wait_for(lambda: fleet.committed() == 5)
    assert [each["time_us"] for each in second.records()] == [at(1)] * 2
    assert firing_in(second) == before


def test_pipelines_with_no_group_each_get_every_record(fleet):
    copies = [fleet.start({"group": None}, name=unique_name()) for _ in range(2)]
    fleet.send(poll(0, 50.0, gpus=1))
    for copy in copies:
        copy.wait_for(lambda copy=copy: len(copy.records("sample")) == 60)


def test_a_pipeline_with_other_sinks_takes_no_partition_until_the_group_is_free(fleet, tmp_path):
    store = {"type": "file", "path": tmp_path / "store.jsonl"}
    fleet.wait_until_reading(production := fleet.start(sinks=[{"type": "stdout"}, store]))
    other = fleet.start()
    other.wait_for_log("give it its own `group`")
    fleet.send(poll(0, 50.0, gpus=1))
    production.wait_for(lambda: fleet.committed() == 60)
    assert not other.records("sample") and production.stop() == 0
    fleet.send(poll(1, 50.0, gpus=1))
    other.wait_for(lambda: len(other.records("sample")) == 60)
    assert other.stop() == 0
    # The store's position has been kept, so it loses nothing by having been left out.
    again = fleet.start(sinks=[{"type": "stdout"}, store])
    again.wait_for(lambda: len(json_lines(store["path"].read_text())) == 120)
    assert not again.records("sample")


def test_a_reload_changes_rules_sinks_and_tags_and_a_new_pager_is_told_what_is_firing(
    fleet, receiver
):
    warm = HOT | {"name": "warm", "above": 60}
    fleet.send([agents_alert("n2", "a"), *poll(0, 90.0, ["n1"], gpus=1)])
    copy = fleet.start(transforms=threshold(HOT, warm))
    copy.wait_for(lambda: fleet.committed() == 2)
    pipeline = json.loads(copy.path.read_text()) | {
        "transforms": threshold(HOT),
        "tags": {"site": "a"},
    }
    pipeline["sinks"].append({"type": "webhook", "url": receiver.url})
    copy.path.write_text(json.dumps(pipeline))
    assert gpustream("reload", "--socket", copy.socket).returncode == 0
    fleet.send(poll(1, 50.0, ["n1"], gpus=1))
    copy.wait_for(lambda: fleet.committed() == 3)
    assert [state for _, state in changes(of_rule(copy, "warm"))] == ["firing", "removed"]
    assert sorted(changes(receiver.bodies)) == sorted(
        [("a", "firing"), *changes(of_rule(copy, "hot"))]
    )
    assert copy.records("sample")[-1]["tags"]["site"] == "a" and not of_rule(copy, "source_down")


def test_a_hosts_resolutions_are_not_repeated_to_alertmanager_once_it_has_moved(fleet, receiver):
    sinks = [{"type": "alertmanager", "url": receiver.url, "resend_interval": "1s"}]
    fleet.wait_until_reading(first := fleet.start(sinks=sinks))
    for count, state in ((60, "firing"), (120, "resolved")):
        fleet.send([agents_alert(host, host, state) for host in HOSTS])
        first.wait_for(lambda count=count: fleet.committed() == count)
    fleet.wait_until_reading(first, fleet.start(sinks=sinks))
    seen = len(receiver.bodies)
    first.wait_for(lambda: len(receiver.bodies) > seen + 6)
    assert 0 < max(map(len, receiver.bodies[-4:])) < 60
