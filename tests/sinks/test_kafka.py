"""Against Apache's broker, read back through librdkafka."""

import asyncio
import gc
import json

import anyio
import psutil
import pytest
from confluent_kafka import Producer

from gpustream.errors import GpustreamError
from gpustream.formats import jsonl, line
from gpustream.net.kafka import SaslOptions
from gpustream.net.tls import TlsOptions
from gpustream.options import Secret
from gpustream.records import Record
from gpustream.sinks.base import Retry
from gpustream.sinks.kafka.sink import Kafka, KafkaOptions
from tests.support.agent import gpustream, write_pipeline
from tests.support.broker import PASSWORD, USER
from tests.support.records import alert, at, event, sample, tags, write_recording
from tests.support.servers import unique_name
from tests.support.strategies import AWKWARD
from tests.support.waiting import until


async def send(kafka, records, listener="PLAIN", **options):
    sink = Kafka(KafkaOptions(brokers=(kafka.addresses[listener],), **{"timeout": 30} | options))
    try:
        await sink.open()
        await sink.write(records)
    finally:
        await sink.close()


def values(kafka, topic):
    return [message.value() for message in kafka.messages(topic)]


def first_batch(kafka, topic):
    """The codec and producer id in the header of the first batch on the broker's disk."""
    header = next((kafka.folder / f"data/{topic}-0").glob("*.log")).read_bytes()[:61]
    return header[22] & 7, int.from_bytes(header[43:51], signed=True)


@pytest.mark.parametrize(
    ("codec", "name"), list(enumerate(["none", "gzip", "snappy", "lz4", "zstd"]))
)
async def test_records_arrive_in_order_compressed_and_idempotent(kafka, codec, name):
    topic = kafka.create_topic()
    records = [sample(t, up=1, note="".join(AWKWARD)) for t in range(3000)]
    await send(kafka, records, topic=topic, compression=name)
    assert values(kafka, topic) == [jsonl.encode(record) for record in records]
    assert json.loads(values(kafka, topic)[0])["values"]["note"] == "".join(AWKWARD)
    stored_codec, producer_id = first_batch(kafka, topic)
    assert stored_codec == codec
    assert producer_id >= 0


async def test_line_protocol_and_a_topic_per_kind(kafka):
    topics = {"alert": kafka.create_topic(), "default": kafka.create_topic()}
    await send(kafka, [sample(0, up=1), alert(1), event(2)], topic=topics, format="line")
    assert values(kafka, topics["alert"]) == [line.encode(alert(1))]
    assert values(kafka, topics["default"]) == [line.encode(sample(0, up=1)), line.encode(event(2))]


async def test_hosts_go_to_the_partitions_that_java_would_choose(kafka):
    ours, theirs = kafka.create_topic(partitions=7), kafka.create_topic(partitions=7)
    hosts = [f"nöde-{number}" for number in range(40)]
    await send(kafka, [sample(0, host=host, up=1) for host in hosts], topic=ours)
    peer = Producer({"bootstrap.servers": kafka.address, "partitioner": "murmur2"})
    for host in hosts:
        peer.produce(theirs, b"", key=host)
    assert peer.flush(60) == 0
    placed = [{m.key().decode(): m.partition() for m in kafka.messages(t)} for t in (ours, theirs)]
    assert placed[0] == placed[1]
    assert placed[0].keys() == set(hosts)


def security(kafka, tls=None, mechanism=None, password=PASSWORD):
    files = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"}
    options = {}
    if tls is not None:
        options["tls"] = TlsOptions(**{key: kafka.folder / files[key] for key in tls})
    if mechanism:
        options["sasl"] = SaslOptions(mechanism=mechanism, username=USER, password=Secret(password))
    return options


@pytest.mark.parametrize(
    ("listener", "tls", "mechanism"),
    [
        ("TLS", ["ca"], None),
        ("MUTUAL", ["ca", "cert", "key"], None),
        ("SASL", None, "PLAIN"),
        ("SASL", None, "SCRAM-SHA-256"),
        ("SASLTLS", ["ca"], "SCRAM-SHA-512"),
    ],
)
async def test_tls_and_sasl(kafka, listener, tls, mechanism):
    topic = kafka.create_topic()
    await send(kafka, [alert(0)], listener, topic=topic, **security(kafka, tls, mechanism))
    assert values(kafka, topic) == [jsonl.encode(alert(0))]


@pytest.mark.parametrize(
    ("listener", "settings", "said"),
    [
        ("TLS", {"tls": []}, "certificate verify failed"),
        ("TLS", {}, "`tls` or `sasl`"),
        ("SASL", {}, "`tls` or `sasl`"),
        ("SASL", {"mechanism": "PLAIN", "password": "hunter2"}, "Invalid username or password"),
    ],
)
async def test_a_failed_connection_says_why(kafka, listener, settings, said):
    with pytest.raises(GpustreamError, match=said) as raised:
        await send(kafka, [alert(0)], listener, topic="t", **security(kafka, **settings))
    assert "hunter2" not in str(raised.value)


async def test_a_missing_topic_is_named(kafka):
    with pytest.raises(Retry, match="'absent' does not exist"):
        await send(kafka, [alert(0)], topic="absent", timeout=2)


@pytest.mark.parametrize(("missing", "other"), [("sample", "alert"), ("alert", "sample")])
def test_a_missing_topic_holds_up_only_its_own_lane(kafka, start, missing, other):
    topics = {missing: unique_name(), other: kafka.create_topic()}
    agent = start(
        sources=[{"type": "simulated", "count": 1, "faults": [{"at": "1s", "lost": True}]}],
        transforms=[{"type": "threshold", "rules": [{"name": "r", "field": "up", "below": 1}]}],
        sinks=[{"type": "kafka", "brokers": kafka.address, "topic": topics, "timeout": "5s"}],
    )
    agent.wait_for_log(f"{topics[missing]!r} does not exist; will keep trying")
    before = len(values(kafka, topics[other])) if other == "sample" else 0
    agent.wait_for(lambda: len(values(kafka, topics[other])) > before)
    kafka.create_topic(topics[missing])
    agent.wait_for(lambda: values(kafka, topics[missing]))
    assert agent.stop() == 0
    assert "left unsent" not in agent.log


async def test_a_missing_topic_is_named_before_it_is_needed(kafka, caplog):
    topics = {"sample": kafka.create_topic(), "alert": "absent"}
    await send(kafka, [sample(0, up=1)], topic=topics, timeout=5)
    assert "'absent' does not exist" in caplog.text


@pytest.mark.parametrize("size", [2_000_000, 50_000], ids=["for the sink", "for the topic"])
def test_a_record_that_is_too_large_costs_only_itself(kafka, tmp_path, size):
    topic = kafka.create_topic(max_message_bytes=10_000)
    records = [sample(t, up=1) for t in range(9)]
    large = Record("sample", at(4.5), tags(), {"note": "x" * (size // 2)})
    recording = write_recording(tmp_path / "in.jsonl", [*records[:5], large, *records[5:]])
    sink = {"type": "kafka", "brokers": kafka.address, "topic": topic, "compression": "none"}
    sources = [{"type": "replay", "path": recording}]
    done = gpustream("run", write_pipeline(tmp_path, sources=sources, sinks=[sink]))
    assert "9 written, 0 dropped, 1 rejected" in done.stderr
    assert values(kafka, topic) == [jsonl.encode(record) for record in records]


async def test_a_producer_stuck_on_a_frozen_broker_is_abandoned_whole(kafka, caplog):
    topic = kafka.create_topic()
    tasks, sockets = asyncio.all_tasks(), psutil.Process().net_connections()
    sink = Kafka(KafkaOptions(brokers=(kafka.address,), topic=topic, timeout=3600))
    await sink.open()
    await sink.write([alert(0)])
    kafka.freeze()
    try:
        with anyio.move_on_after(0.3):
            await sink.write([sample(t, up=1) for t in range(5000)])
        await sink.close()
        await until(lambda: asyncio.all_tasks() == tasks)
        assert len(psutil.Process().net_connections()) <= len(sockets)
    finally:
        kafka.thaw()
    gc.collect()
    assert not [record for record in caplog.records if record.name == "asyncio"]
