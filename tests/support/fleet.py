"""A topic that nodes write to, and the copies of gpustream that read it."""

import json
import time

from confluent_kafka import Consumer, Producer, TopicPartition

from gpustream.formats import heartbeat, jsonl
from gpustream.records import Record
from tests.support.agent import Agent, gpustream, json_lines, write_pipeline
from tests.support.records import tags
from tests.support.servers import unique_name
from tests.support.status import figures

PARTITIONS = 4


def fresh(host, gpu=0, **values):
    return Record("sample", time.time_ns() // 1000, tags(gpu, host), values)


def agents_alert(host, alert_id, state="firing", origin="agent", severity="critical"):
    """Return an alert as a node's agent sends it. One of 0.1.0 has no origin."""
    values = {"alert_id": alert_id, "state": state, "since_us": 1, "message": "Xid 79"}
    values |= {"origin": origin} if origin else {}
    own_tags = tags(0, host, rule="xid", severity=severity)
    return Record("alert", 1 + (state == "resolved"), own_tags, values)


def beat(host, *alerts, origin="agent", is_complete=True):
    values = {"status": "ok", "alerts_complete": int(is_complete), "interval_seconds": 0.5}
    own_tags = {"host": host, "entity": "node", "id": host, "origin": origin}
    return heartbeat.build(time.time_ns() // 1000, own_tags, values, list(alerts), [])


def firing_in(*copies):
    """Return the ids of the alerts that these copies list."""
    answers = (gpustream("alerts", "--json", "--socket", copy.socket).stdout for copy in copies)
    return {alert["values"]["alert_id"] for text in answers for alert in json_lines(text)}


def changes(records):
    """Return the id of each alert among these, with its state or else its reason."""
    values = (record["values"] for record in records if record["kind"] == "alert")
    return [(each["alert_id"], each.get("reason", each["state"])) for each in values]


class Fleet:
    def __init__(self, kafka, folder, topic=None, partitions=PARTITIONS):
        self.topic = kafka.create_topic(topic, partitions=partitions, retention_ms=-1)
        self.partitions, self._kafka = partitions, kafka
        self.group = unique_name()
        self.source = {"type": "kafka", "brokers": kafka.address, "topic": self.topic}
        self.source["group"] = self.group
        self.copies, self._folder = [], folder
        self.state_topic = f"{self.group}-state"
        self._looker = None
        self.reconnect()

    def reconnect(self):
        """Make the test's own clients forget the topic as it was."""
        settings = self._kafka.settings
        self._producer = Producer(settings | {"partitioner": "murmur2", "enable.idempotence": True})
        if self._looker:
            self._looker.close()
        self._looker = Consumer(settings | {"group.id": self.group})

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._looker.close()
        for copy in self.copies:
            copy.process.kill()
            copy.process.wait()

    def send(self, records, as_of_then=False):
        """Records, or bytes from the host n1. `as_of_then` dates each message as its record."""
        for one in records:
            if isinstance(one, Record):
                when = {"timestamp": one.time_us // 1000} if as_of_then else {}
                self._producer.produce(self.topic, jsonl.encode(one), one.tags["host"], **when)
            else:
                self._producer.produce(self.topic, one, "n1")
        assert self._producer.flush(60) == 0

    def start(self, source=None, **pipeline):
        (folder := self._folder / f"copy{len(self.copies)}").mkdir()
        pipeline = {"sinks": [{"type": "stdout"}], "host": "consumer", "socket": "sock"} | pipeline
        options = {key: each for key, each in (self.source | (source or {})).items() if each}
        path = write_pipeline(folder, sources=[options], **pipeline)
        self.copies.append(copy := Agent(path))
        copy.path, copy.socket = path, folder / "sock"
        return copy

    def wait_until_reading(self, *copies):
        """Wait until these share all partitions, and have read them to their ends."""

        def is_settled():
            own = [figures(copy.socket).get("source/kafka", {"problem": 1}) for copy in copies]
            shares = [one.get("lag_records") == 0 and one["assigned_partitions"] for one in own]
            return all(shares) and sum(shares) == self.partitions

        copies[0].wait_for(is_settled)

    def committed(self):
        partitions = [TopicPartition(self.topic, number) for number in range(self.partitions)]
        return sum(max(one.offset, 0) for one in self._looker.committed(partitions, 60))

    def state(self):
        """Return what compaction would leave of the state topic, by kind, sink and name."""
        messages = self._kafka.messages(self.state_topic)
        latest = {tuple(json.loads(message.key())[2:]): message.value() for message in messages}
        return {key[1:]: json.loads(value) for key, value in latest.items() if value}

    def records(self, kind):
        return [record for copy in self.copies for record in copy.records(kind)]
