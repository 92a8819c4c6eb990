"""A topic that nodes write to, and the copies of gpustream that read it."""

import time

from confluent_kafka import Consumer, Producer, TopicPartition

from gpustream.formats import jsonl
from gpustream.records import Record
from tests.support.agent import Agent, write_pipeline
from tests.support.records import tags
from tests.support.servers import unique_name
from tests.support.status import figures

PARTITIONS = 4


def fresh(host, gpu=0, **values):
    return Record("sample", time.time_ns() // 1000, tags(gpu, host), values)


class Fleet:
    def __init__(self, kafka, folder, topic=None):
        self.topic = kafka.create_topic(topic, partitions=PARTITIONS, retention_ms=-1)
        self.group = unique_name()
        self.source = {"type": "kafka", "brokers": kafka.address, "topic": self.topic}
        self.source["group"] = self.group
        self.copies, self._folder = [], folder
        settings = {"bootstrap.servers": kafka.address, "log_level": 0}
        own = {"partitioner": "murmur2", "enable.idempotence": True}
        self._producer = Producer(settings | own)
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
        path = write_pipeline(folder, sources=[self.source | (source or {})], **pipeline)
        self.copies.append(copy := Agent(path))
        copy.path, copy.socket = path, folder / "sock"
        return copy

    def wait_until_reading(self, *copies):
        """Until these share all partitions, and have warmed up."""

        def is_settled():
            own = [figures(copy.socket).get("source/kafka", {"problem": 1}) for copy in copies]
            shares = [0 if "problem" in one else one["assigned_partitions"] for one in own]
            return all(shares) and sum(shares) == PARTITIONS

        copies[0].wait_for(is_settled)

    def committed(self):
        partitions = [TopicPartition(self.topic, number) for number in range(PARTITIONS)]
        return sum(max(one.offset, 0) for one in self._looker.committed(partitions, 60))

    def records(self, kind):
        return [record for copy in self.copies for record in copy.records(kind)]
