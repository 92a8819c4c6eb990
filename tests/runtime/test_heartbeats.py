"""The heartbeats of a running agent."""

import json

import pytest

from gpustream import __version__
from gpustream.runtime.heartbeat_samples import HeartbeatSamples
from tests.support.agent import gpustream, json_lines, write_pipeline
from tests.support.fleet import beat
from tests.support.records import at, sample, write_recording

FAULTY = {"type": "simulated", "count": 2, "interval": "100ms", "faults": [{"gpu": 1, "xid": 48}]}
LISTENER = {"type": "stdout", "records": ["alert", "heartbeat"]}
QUICK = {"name": "agent", "host": "n1", "heartbeat_interval": "300ms"}


def listed(heartbeat, kind):
    return [record for record in heartbeat["records"] if record["kind"] == kind]


def test_it_repeats_what_is_firing_until_the_stop(start, tmp_path):
    agent = start(
        **QUICK,
        socket=(socket := tmp_path / "sock"),
        tags={"cluster": "a"},
        sources=[FAULTY],
        transforms=[{"type": "health"}, {"type": "jobs"}],
        sinks=[LISTENER],
    )
    agent.wait_for(
        lambda: gpustream("job", "start", "7", "--gpus", "0", "--socket", socket).returncode == 0
    )
    seen = len(agent.records("heartbeat"))
    agent.wait_for(lambda: len(agent.records("heartbeat")) >= seen + 3)
    assert agent.stop() == 0
    *_, usual, last = agent.records("heartbeat")
    [alert] = agent.records("alert")
    assert usual["tags"] == {
        "host": "n1",
        "entity": "node",
        "id": "n1",
        "origin": "agent",
        "cluster": "a",
    }
    assert usual["values"] == {
        "status": "critical",
        "alerts_complete": 1,
        "interval_seconds": 0.3,
        "gpus": 2,
        "version": __version__,
    }
    assert listed(usual, "alert") == listed(last, "alert") == [alert]
    assert alert["values"]["origin"] == "agent" and "origin" not in alert["tags"]
    assert [each["tags"].get("job_id") for each in listed(usual, "sample")] == ["7", None]
    assert agent.records()[-1] == last and last["values"] == usual["values"] | {"status": "stopped"}


@pytest.mark.parametrize(("transforms", "status"), [([{"type": "health"}], "ok"), ([], "unknown")])
def test_its_status_is_that_of_a_health_check(start, transforms, status):
    agent = start(
        **QUICK, sources=[FAULTY | {"faults": []}], transforms=transforms, sinks=[LISTENER]
    )

    def after_the_first_poll():
        return [each for each in agent.records("heartbeat")[3:] if len(listed(each, "sample")) == 2]

    values = agent.wait_for(after_the_first_poll)[-1]["values"]
    assert values["status"] == status and ("no rules" in values.get("blind", "")) == (
        status != "ok"
    )


def test_it_lists_nothing_that_the_sinks_filter_drops(start):
    hidden = [
        {"type": "filter", "drop": {"tags": {"index": "1"}}, "keep": {"fields": ["power_watts"]}}
    ]
    sinks = [LISTENER | {"transforms": hidden}]
    agent = start(**QUICK, sources=[FAULTY], transforms=[{"type": "health"}], sinks=sinks)

    def after_the_fault():
        # The fault can come before the first poll, and until then there is nothing to list.
        beats = agent.records("heartbeat")
        return [b for b in beats if b["values"]["status"] == "critical" and b.get("records")]

    [only] = agent.wait_for(lambda: after_the_fault()[1:])[0]["records"]
    assert (only["tags"]["index"], only["values"].keys()) == ("0", {"up", "power_watts"})


def test_kafka_gets_them_with_headers_and_other_sinks_do_not(start, kafka):
    topics = {"sample": kafka.create_topic(), "default": kafka.create_topic()}
    sinks = [{"type": "stdout"}, {"type": "kafka", "brokers": kafka.address, "topic": topics}]
    agent = start(**QUICK, sources=[FAULTY], transforms=[{"type": "health"}], sinks=sinks)
    agent.wait_for(lambda: agent.records("alert") and kafka.messages(topics["sample"]))
    assert agent.stop() == 0 and not agent.records("heartbeat")
    headers = {
        topic: {tuple(m.headers()) for m in kafka.messages(name)} for topic, name in topics.items()
    }
    critical = ("severity", b"critical")
    assert headers == {
        "sample": {(("kind", b"sample"),)},
        "default": {
            (("kind", b"heartbeat"),),
            (("kind", b"event"), critical),
            (("kind", b"alert"), critical),
        },
    }
    assert (
        json.loads(kafka.messages(topics["default"])[-1].value())["values"]["status"] == "stopped"
    )


def test_a_sink_that_fails_on_heartbeats_still_gets_the_alerts(start, receiver):
    receiver.statuses += [500]
    sink = {"type": "webhook", "url": receiver.url, "records": ["alert", "heartbeat"]}
    source = FAULTY | {"faults": [{"at": "1s", "gpu": 1, "xid": 48}]}
    agent = start(**QUICK, sources=[source], transforms=[{"type": "health"}], sinks=[sink])
    agent.wait_for(lambda: any(body["kind"] == "alert" for body in receiver.bodies))
    assert agent.stop() == 0 and "records_lost" not in json.dumps(receiver.bodies)


@pytest.mark.parametrize("options", [{"records": ["alert"]}, {"format": "line"}])
def test_validate_warns_of_alerts_without_heartbeats(tmp_path, options):
    sinks = [{"type": "kafka", "brokers": "k", "topic": "t"} | options]
    path = write_pipeline(tmp_path, sources=[FAULTY], transforms=[{"type": "health"}], sinks=sinks)
    done = gpustream("validate", path)
    assert done.returncode == 0 and "alerts go without heartbeats" in done.stderr


def test_a_replay_makes_none_and_repeats_none_and_an_unknown_kind_is_no_loss(tmp_path):
    path = write_recording(tmp_path / "in.jsonl", [sample(0, up=1), beat("n1"), sample(1, up=1)])
    path.write_text(
        path.read_text() + path.read_text().splitlines(True)[0].replace("sample", "forecast")
    )
    sinks = [{"type": "stdout", "records": ["sample", "heartbeat"]}]
    done = gpustream(
        "run", write_pipeline(tmp_path, sources=[{"type": "replay", "path": path}], sinks=sinks)
    )
    assert (
        done.returncode == 0
        and [each["kind"] for each in json_lines(done.stdout)] == ["sample"] * 2
    )


def test_a_gpus_samples_are_summed_up():
    samples = HeartbeatSamples("n1")
    for second in range(100):
        values = {
            "power_watts": float(second),
            "sm_clock_mhz": 1000 + second % 2 * 10,
            "pcie_replays": 1,
        }
        samples.add(
            [
                sample(second, up=1, interconnect_tx_bytes=second, **values),
                sample(second, host="n2", up=1),
            ]
        )
    samples.add([sample(100, up=0)])
    [summary] = samples.take(oldest_us=0)
    assert summary.time_us == at(100)
    assert summary.values == {
        "up": 0,
        "interconnect_tx_bytes": 99,
        "power_watts": 49.5,
        "sm_clock_mhz": 1005,
    }
    assert samples.take(oldest_us=at(100)) == [summary] and samples.take(oldest_us=at(101)) == []
