"""The `kafka` source, against the real broker."""

import json
import signal

import jsonschema
import pytest

from gpustream.formats import jsonl
from gpustream.records import KINDS, Record
from tests.support import broker
from tests.support.agent import gpustream, json_lines, write_pipeline
from tests.support.fleet import fresh
from tests.support.records import alert, at, event, sample
from tests.support.scraping import Endpoint
from tests.support.servers import free_port, unique_name
from tests.support.status import figures
from tests.support.waiting import eventually

HOSTS = [f"n{number}" for number in range(12)]
HOT = {"name": "hot", "field": "temperature_celsius", "above": 85, "for": "5s"}


def alert_of(host):
    one = alert(0, alert_id=host)
    return Record("alert", one.time_us, one.tags | {"host": host}, one.values)


def threshold(*rules):
    return [{"type": "threshold", "rules": rules}]


def test_bad_messages_are_counted_and_what_is_new_passes_through(fleet):
    newer = json.loads(jsonl.encode(sample(1, up=1, flux_webers=2.5))) | {"trace": {"id": [1]}}
    newer["tags"]["rack"] = "r1"
    good = [sample(0, up=1), json.dumps(newer, indent=1).encode(), alert(2)]
    good.append(jsonl.encode(sample(4, up=1)).replace(b'"sample"', b'"forecast"'))
    bad = [b"{", None, b"\xff", b'{"v":2}', jsonl.encode(sample(3, note="x" * 2000))]
    fleet.send([*bad, *good])
    copy = fleet.start({"max_message_size": "2000B"}, tags={"site": "a"})
    copy.wait_for(lambda: fleet.committed() == 9)
    newer["tags"]["site"] = "a"
    assert copy.records("sample")[1:] == [newer]
    # The copy may or may not have raised its own alert about the skipped messages by now.
    relayed = [each for each in copy.records("alert") if each["tags"]["rule"] != "records_lost"]
    assert [each["values"] for each in relayed] == [alert(2).values]
    assert figures(copy.socket)["source/kafka"]["records_skipped"] == 5
    assert f"{fleet.topic}/" in copy.log and "at offset 0" in copy.log


def test_from_latest_skips_the_past_once(fleet):
    fleet.send([sample(0, up=1)])
    fleet.wait_until_reading(first := fleet.start({"from": "latest"}))
    assert first.stop() == 0
    fleet.send([sample(1, up=1)])
    second = fleet.start({"from": "latest"})
    second.wait_for(second.records)
    assert [one["time_us"] for one in fleet.records("sample")] == [at(1)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_windows_rates_and_alerts_go_on_in_the_next_copy(fleet, number):
    def seconds(start, end):
        def heat(host, second):
            return 90.0 if {"n0": second < 300, "n1": 203 <= second < 300}.get(host) else 50.0

        return [
            sample(
                s,
                host=h,
                energy_joules=100.0 * s,
                power_watts=float(s),
                temperature_celsius=heat(h, s),
            )
            for s in range(start, end)
            for h in HOSTS
        ]

    pipeline = {
        "transforms": [{"type": "rate"}, *threshold(HOT), {"type": "aggregate", "every": "10s"}]
    }
    fleet.send(seconds(0, 205), as_of_then=True)
    first = fleet.start(**pipeline)
    first.wait_for(lambda: len(first.records("sample")) == 20 * 12 and first.records("alert"))
    first.wait_for(fleet.committed)
    first.stop(number)
    fleet.send(seconds(205, 311), as_of_then=True)
    second = fleet.start(**pipeline)

    def windows():
        return {jsonl.encode(jsonl.decode(json.dumps(one))) for one in fleet.records("sample")}

    second.wait_for(lambda: len(windows()) >= 31 * 12 and len(second.records("alert")) >= 3)
    for one in fleet.records("sample"):
        end = (one["time_us"] - at(0)) / 1e6
        assert one["values"]["power_watts"] == pytest.approx(end - 5.5)
        assert one["values"]["energy_joules_rate"] == 100
    alerts = {}
    for one in fleet.records("alert"):
        key = one["tags"]["host"], one["values"]["alert_id"]
        alerts.setdefault(key, {})[one["values"]["state"]] = one["time_us"]
    assert sorted((host, *times.values()) for (host, _), times in alerts.items()) == [
        ("n0", at(5), at(300)),
        ("n1", at(208), at(300)),
    ]
    assert number == signal.SIGKILL or len(fleet.records("alert")) == 4


def test_a_copy_joins_and_nothing_is_repeated_or_forgotten(fleet):
    pipeline = {"transforms": [{"type": "rate"}]}
    fleet.wait_until_reading(first := fleet.start(**pipeline))
    theirs = map(alert_of, HOSTS)
    fleet.send([*theirs, *(sample(0, host=host, energy_joules=0.0) for host in HOSTS)])
    first.wait_for(lambda: len(first.records()) == 24)
    second = fleet.start(**pipeline)
    fleet.wait_until_reading(first, second)
    fleet.send([sample(1, host=host, energy_joules=7.0) for host in HOSTS])
    first.wait_for(lambda: fleet.committed() == 36)
    rates = [one["values"].get("energy_joules_rate") for one in fleet.records("sample")]
    assert rates == [None] * 12 + [7] * 12 and len(fleet.records("alert")) == 12
    for copy in (first, second):
        firing = json_lines(gpustream("alerts", "--json", "--socket", copy.socket).stdout)
        own = {one["tags"]["host"] for one in copy.records("sample") if one["time_us"] == at(1)}
        assert own and {one["tags"]["host"] for one in firing} == own


def test_a_silent_host_is_noticed_by_the_clock_and_its_return_by_another_copy(fleet):
    pipeline = {"transforms": threshold({"name": "silent", "absent": "2s"})}
    fleet.send([fresh("n1", up=1)])
    first = fleet.start(**pipeline)
    [firing] = first.wait_for(lambda: first.records("alert"))
    assert first.stop() == 0
    fleet.wait_until_reading(second := fleet.start(**pipeline))
    assert second.records() == []
    fleet.send([fresh("n1", up=1)])
    ended = second.wait_for(lambda: second.records("alert"))[0]
    assert (ended["tags"], ended["values"]["state"]) == (firing["tags"], "resolved")
    assert ended["values"]["alert_id"] == firing["values"]["alert_id"]


def test_lag_is_not_silence(fleet):
    def is_heard(second, host):
        return host != "n3" or not 100 <= second < 200

    fleet.send([sample(s, host=h, up=1) for s in range(400) for h in HOSTS if is_heard(s, h)])
    copy = fleet.start(transforms=threshold({"name": "silent", "absent": "1m"}))
    copy.wait_for(lambda: fleet.committed() == 4700)
    told = [(one["tags"]["id"], one["time_us"]) for one in copy.records("alert")]
    assert told == [("n3", at(159)), ("n3", at(200))]


def test_over_tls_with_a_password(fleet, kafka):
    fleet.send([sample(0, up=1)])
    sasl = {"mechanism": "SCRAM-SHA-512", "username": broker.USER, "password": broker.PASSWORD}
    secure = {"brokers": kafka.addresses["SASLTLS"], "tls": {"ca": kafka.folder / "ca.pem"}}
    copy = fleet.start(secure | {"sasl": sasl})
    copy.wait_for(lambda: copy.records("sample"))


def test_it_waits_for_a_topic_unless_it_is_required(fleet, kafka):
    patient = fleet.start({"topic": (topic := unique_name())})
    hasty = fleet.start({"brokers": f"127.0.0.1:{free_port()}", "required": True})
    assert hasty.finish() == 1 and "no broker answers at" in hasty.log
    patient.wait_for_log("does not exist")
    kafka.create_topic(topic)
    states = patient.wait_for(lambda: len(found := patient.records("alert")) == 2 and found)
    assert [one["tags"]["rule"] for one in states] == ["source_down"] * 2


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"transforms": [{"type": "health"}]}, "belongs on the agents"),
        ({"transforms": [{"type": "jobs"}]}, "belongs on the agents"),
        ({"transforms": [{"type": "absent"}]}, "in the `rules` of a `threshold`"),
        (
            {"sources": [{"type": "kafka", "brokers": "k", "topic": "t"}, {"type": "auto"}]},
            "only `internal`",
        ),
    ],
)
def test_what_does_not_go_with_it(tmp_path, more, said):
    source = {"type": "kafka", "brokers": "k", "topic": "t"}
    pipeline = {"sources": [source], "sinks": [{"type": "stdout"}]} | more
    done = gpustream("validate", write_pipeline(tmp_path, **pipeline))
    assert done.returncode == 2 and said in done.stderr


def test_all_that_an_agent_writes_fits_the_schema_and_passes_through(fleet, kafka, start, tmp_path):
    copy = fleet.start(sinks=[{"type": "stdout", "records": KINDS}])
    faults = [{"at": "0.3s", "gpu": 0, "xid": 79}, {"at": "0.3s", "gpu": 1, "ecc": 1}]
    gpus = {"type": "simulated", "count": 2, "fields": "all", "interval": "200ms", "faults": faults}
    agent = start(
        socket=(socket := tmp_path / "agent.sock"),
        sources=[gpus, {"type": "internal"}],
        transforms=[{"type": "rate"}, {"type": "health"}, {"type": "jobs", "every": "200ms"}],
        sinks=[{"type": "kafka", "brokers": kafka.address, "topic": fleet.topic}],
    )
    agent.wait_for(lambda: gpustream("job", "start", "7", "--socket", socket).returncode == 0)
    copy.wait_for(lambda: len({one["kind"] for one in copy.records()}) == 5)
    assert agent.stop() == 0
    written = [json.loads(message.value()) for message in kafka.messages(fleet.topic)]
    eventually(lambda: len(copy.records()) == len(written))
    assert sorted(map(json.dumps, copy.records())) == sorted(map(json.dumps, written))
    checker = jsonschema.Draft7Validator(json.loads(gpustream("schema", "record").stdout))
    for record in written:
        checker.validate(record)
    assert not checker.is_valid(written[0] | {"kind": "sample", "values": {"up": 0.5}})
    assert not checker.is_valid(written[0] | {"kind": "alert", "values": {"state": "firing"}})


def test_a_cleared_alert_stays_cleared_in_the_next_copy(fleet):
    pipeline = {"transforms": threshold({"name": "bad", "event": "xid", "until": "reset"})}
    fleet.send([event(0)])
    first = fleet.start(**pipeline)
    first.wait_for(lambda: first.records("alert"))
    assert gpustream("clear", "--socket", first.socket).returncode == 0
    assert first.stop() == 0
    fleet.send([sample(1, up=1)])
    second = fleet.start(**pipeline)
    second.wait_for(lambda: second.records("sample"))
    assert [one["values"]["state"] for one in fleet.records("alert")] == ["firing", "resolved"]


def test_what_a_stalled_sink_holds_of_a_lost_partition_is_not_sent_late(fleet, receiver):
    receiver.statuses += [503] * 10_000
    pipeline = {"sinks": [{"type": "webhook", "url": receiver.url}]}
    fleet.send([alert_of(host) for host in HOSTS])
    first = fleet.start(**pipeline)
    first.wait_for(lambda: figures(first.socket).get("webhook", {}).get("records_queued") == 12)
    fleet.wait_until_reading(first, fleet.start(**pipeline))
    receiver.statuses.clear()
    first.wait_for(lambda: fleet.committed() == 12)
    assert sorted(one["tags"]["host"] for one in receiver.bodies) == sorted(HOSTS)


def test_topics_must_have_as_many_partitions(fleet, kafka):
    copy = fleet.start({"topic": [fleet.topic, kafka.create_topic()]})
    copy.wait_for_log("differ in partitions")
    assert copy.stop() == 0
    assert [one["values"].get("reason") for one in copy.records("alert")] == [None, "removed"]


def test_views_show_only_this_copys_hosts(fleet):
    ends = Endpoint(), Endpoint()
    fleet.send([alert_of(host) for host in HOSTS])
    sinks = [[{"type": "prometheus", "listen": f"127.0.0.1:{end.port}"}] for end in ends]
    first = fleet.start(sinks=sinks[0])
    first.wait_for(lambda: fleet.committed() == 12)
    fleet.wait_until_reading(first, fleet.start(sinks=sinks[1]))
    hosts = [{tags["host"] for tags, _ in end.series("gpustream_alert")} for end in ends]
    assert all(hosts) and sorted([*hosts[0], *hosts[1]]) == sorted(HOSTS)
