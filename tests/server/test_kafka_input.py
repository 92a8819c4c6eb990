"""Checks the server behind a real Kafka broker."""

import time

from confluent_kafka import Producer

from gpustream.formats import jsonl
from tests.support.broker import KafkaBroker
from tests.support.cluster_server import beat, ending, fault, reading


def produce(kafka, topic, *records):
    producer = Producer({"bootstrap.servers": kafka.address})
    for record in records:
        value = record if isinstance(record, bytes) else jsonl.encode(record)
        producer.produce(topic, value, key="n1" if value is record else record.tags["host"])
    assert producer.flush(30) == 0


def test_it_carries_on_after_a_kill_and_pages_only_for_what_is_still_firing(serve, kafka, receiver):
    topic, over, firing = kafka.create_topic(partitions=3), fault("n1"), fault("n2", code="48")
    produce(kafka, topic, over, b"junk", reading("n1", 0), ending(over), firing, beat("n2", firing))
    server = serve(
        {"type": "webhook", "url": receiver.url},
        kafka={"brokers": kafka.address, "topic": topic},
        group_wait="200ms",
    )
    server.wait_for(lambda: "Xid 48" in str(receiver.bodies) and "skipped" in str(receiver.bodies))
    assert "Xid 79" not in str(receiver.bodies)
    server.kill()
    produce(kafka, topic, ending(firing), beat("n1"), beat("n2"))
    server.start()
    server.wait_for(lambda: server.statuses() == {"n1": "ok", "n2": "ok"})
    assert len(server.history("rule=xid")) == 4
    server.wait_for(lambda: "Xid 48; it is over" in str(receiver.bodies))


def test_an_outage_of_the_broker_is_no_hosts_silence(serve, tmp_path):
    (folder := tmp_path / "kafka").mkdir()
    with KafkaBroker(folder) as kafka:
        topic = kafka.create_topic(partitions=2)
        server = serve(kafka={"brokers": kafka.address, "topic": topic})
        server.wait_for(lambda: server.request("/health").status == 200)
        produce(kafka, topic, beat("n1", interval=1), beat("n2", interval=1))
        server.wait_for(lambda: server.statuses() == {"n1": "ok", "n2": "ok"})
        kafka.stop()
        server.wait_for(lambda: server.request("/health").status == 503)
        time.sleep(5)
        assert server.history("rule=host_silent") == []
        assert server.statuses() == {"n1": "unknown", "n2": "unknown"}
        kafka.start()
        produce(kafka, topic, beat("n1"))
        server.wait_for(lambda: server.statuses() == {"n1": "ok", "n2": "silent"})
        assert len(server.history("rule=host_silent")) == 1
