"""A copy takes over a partition from the note that the first release left with its offset."""

import asyncio
import json

from aiokafka import AIOKafkaConsumer, TopicPartition

from gpustream.formats import jsonl
from tests.compatibility.released import read_records, read_text
from tests.support.agent import gpustream, json_lines
from tests.support.fleet import Fleet
from tests.support.records import sample
from tests.support.servers import unique_name

PARTITION_OF_N1 = 2


def ids_by_rule(alerts):
    return sorted((alert["tags"]["rule"], alert["values"]["alert_id"]) for alert in alerts)


async def commit_released_offset(kafka, fleet, group):
    offset = json.loads(read_text("kafka/offset.json"))
    partition = TopicPartition(fleet.topic, PARTITION_OF_N1)
    settings = {"bootstrap_servers": kafka.address, "group_id": group}
    async with AIOKafkaConsumer(**settings, enable_auto_commit=False) as consumer:
        consumer.assign([partition])
        await consumer.commit({partition: (offset["offset"], offset["metadata"])})


def test_the_alerts_in_the_note_keep_their_ids_and_resolve_once(kafka, tmp_path):
    firing = read_records("kafka/alerts.jsonl")
    messages = read_text("kafka/messages.jsonl").splitlines()
    with Fleet(kafka, tmp_path) as fleet:
        # With their own times, the first messages are too old for the copy to read them again.
        # So the note is the only place where it can find the ids.
        fleet.send(map(jsonl.decode, messages), as_of_then=True)
        asyncio.run(commit_released_offset(kafka, fleet, fleet.group))
        fleet.send([still_hot := sample(1200, temperature_celsius=90.0)], as_of_then=True)
        copy = fleet.start(**json.loads(read_text("kafka/pipeline.json")))
        copy.wait_for(lambda: copy.records("sample"))
        listed = gpustream("alerts", "--json", "--socket", copy.socket)
        assert ids_by_rule(json_lines(listed.stdout)) == ids_by_rule(firing)

        fleet.send([cool := sample(1260, temperature_celsius=50.0)], as_of_then=True)
        copy.wait_for(lambda: len(copy.records("alert")) >= 2)
        assert copy.stop() == 0

    assert [one["time_us"] for one in copy.records("sample")] == [still_hot.time_us, cool.time_us]
    own = [alert for alert in firing if alert["tags"]["rule"] != "from_agent"]
    assert ids_by_rule(copy.records("alert")) == ids_by_rule(own)
    assert {alert["values"]["state"] for alert in copy.records("alert")} == {"resolved"}


def test_pipelines_with_no_group_take_over_only_the_alerts_that_they_have_rules_for(
    kafka, tmp_path
):
    firing = read_records("kafka/alerts.jsonl")
    messages = read_text("kafka/messages.jsonl").splitlines()
    with Fleet(kafka, tmp_path) as fleet:
        fleet.send(map(jsonl.decode, messages), as_of_then=True)
        asyncio.run(commit_released_offset(kafka, fleet, "gpustream"))
        fleet.send([sample(1200, temperature_celsius=90.0)], as_of_then=True)
        pipeline = json.loads(read_text("kafka/pipeline.json")) | {"name": unique_name()}
        upgraded = fleet.start({"group": None}, **pipeline)
        unrelated = fleet.start({"group": None}, name=unique_name())
        for copy in (upgraded, unrelated):
            copy.wait_for(lambda copy=copy: copy.records("sample"))
            assert "where gpustream 0.1.0 left the group 'gpustream'" in copy.log
            assert len(copy.records("sample")) == 1 and not copy.records("alert")
        listed = gpustream("alerts", "--json", "--socket", upgraded.socket)
        assert ids_by_rule(json_lines(listed.stdout)) == ids_by_rule(firing)
