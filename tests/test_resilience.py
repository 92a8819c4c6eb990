"""The whole agent through what goes wrong around it. tests/system has the long rounds."""

import signal
import sys
from itertools import pairwise

import pytest

from tests.standins import nvml as codes
from tests.standins.build import compile_library
from tests.support import prerequisites
from tests.support.agent import driver_processes, gpustream, json_lines, write_pipeline
from tests.support.logs import append, xid
from tests.support.records import alert, sample, write_recording
from tests.support.servers import free_port, unique_name
from tests.support.status import figures

STDOUT = {"type": "stdout"}
FAST = {"type": "nvml", "interval": "100ms"}


@pytest.fixture
def monitor(nvml, start):
    nvml.healthy()
    at_once = {"gpu_lost": {"keep_for": 0}, "driver_hung": {"keep_for": 0}}
    health = {"type": "health", "expect_gpus": 3, "rules": at_once}
    agent = start(state_dir="state", sources=[FAST], transforms=[health], sinks=[STDOUT])
    agent.wait_for_samples(6)
    return agent


def story(agent):
    return [
        (a["tags"]["rule"], a["tags"].get("index"), a["values"].get("reason", "firing"))
        for a in agent.records("alert")
    ]


def latest_ups(agent):
    return list({r["tags"]["id"]: r["values"]["up"] for r in agent.records("sample")}.values())


def test_one_hung_gpu_is_its_own_alert_and_all_together_are_the_nodes(nvml, monitor):
    for hung, rule in (([nvml.gpus[1]], ("gpu_lost", "1")), (nvml.gpus, ("driver_hung", None))):
        before = len(story(monitor))
        for gpu in hung:
            gpu.blocked.value = 1
        monitor.wait_for(lambda n=before: len(story(monitor)) > n)
        monitor.wait_for(lambda hung=hung: latest_ups(monitor).count(0) == len(hung))
        monitor.wait_for_samples(75)
        for gpu in hung:
            gpu.blocked.value = 0
        monitor.wait_for(lambda n=before: len(story(monitor)) > n + 1 and all(latest_ups(monitor)))
        assert story(monitor)[before:] == [(*rule, "firing"), (*rule, "recovered")]
    assert len(latest_ups(monitor)) == 3


def test_a_gpu_that_crashes_the_driver_is_set_aside_and_tried_again(nvml, monitor):
    nvml.gpus[1].crash.value = 1
    monitor.wait_for(lambda: latest_ups(monitor) == [1, 0, 1] and len(story(monitor)) > 1)
    nvml.gpus[1].crash.value = 0
    monitor.wait_for(lambda: ("gpu_lost", "1", "recovered") in story(monitor))
    assert story(monitor)[0] == ("driver_crash", None, "firing")
    # The resolution can overtake the sample that caused it.
    monitor.wait_for(lambda: latest_ups(monitor) == [1, 1, 1])


def test_a_release_frees_the_gpus_and_raises_nothing(nvml, monitor):
    assert gpustream("release").returncode == 0
    assert driver_processes(monitor.process.pid) == []
    nvml.node.init.code = codes.NO_DRIVER
    monitor.wait_for(lambda: figures()["agent/pipeline"]["uptime_seconds"] > 8)
    assert "released" in gpustream("alerts", "--check").stdout
    nvml.node.init.code = 0
    assert gpustream("resume").stdout == "Watching the GPUs.\n"
    monitor.wait_for_samples(30)
    assert gpustream("release", "--for", "1s").returncode == 0
    monitor.wait_for(lambda: len(monitor.records("event")) == 4)
    monitor.wait_for_samples(3)
    assert [event["tags"]["event"] for event in monitor.records("event")] == [
        "release",
        "resume",
    ] * 2
    assert (story(monitor), {r["values"]["up"] for r in monitor.records("sample")}) == ([], {1})


def test_a_driver_that_hangs_as_it_opens_holds_up_no_reload_and_no_release(nvml, start, tmp_path):
    (log := tmp_path / "kern.log").touch()
    source = {"type": "kernel_log", "path": log, "from": "start"}
    agent = start(sources=[source], sinks=[STDOUT])
    agent.wait_for(figures)
    nvml.node.blocked.value = 1
    write_pipeline(tmp_path, sources=[FAST, source | {"user_lines": True}], sinks=[STDOUT])
    assert gpustream("reload").returncode == 0
    append(log, xid(79))
    agent.wait_for(lambda: agent.records("event"))
    assert gpustream("release").returncode == 0
    assert driver_processes(agent.process.pid) == []
    nvml.node.blocked.value = 0
    gpustream("resume")
    agent.wait_for_samples(3)
    assert story(agent) == []
    write_pipeline(tmp_path, sources=[FAST | {"gpus": [9]}, source], sinks=[STDOUT])
    failed = gpustream("reload")
    assert (failed.returncode, "there is no GPU '9'" in failed.stderr) == (1, True)


@pytest.mark.parametrize("step", [-3600, 3600])
def test_a_step_of_the_clock_breaks_neither_polls_nor_rates(start, tmp_path, monkeypatch, step):
    prerequisites.program("cc")
    compile_library(library := tmp_path / "clock.so", "clock.c")
    (offset := tmp_path / "offset").write_bytes(bytes(8))
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("CLOCK_STANDIN", str(offset))
    source = {"type": "simulated", "count": 1, "values": {"power_watts": 300}, "interval": "200ms"}
    agent = start(sources=[source], transforms=[{"type": "rate"}], sinks=[STDOUT])
    agent.wait_for_samples(3)
    with offset.open("r+b") as file:
        file.write(step.to_bytes(8, sys.byteorder, signed=True))
    agent.wait_for_samples(8)
    [event] = agent.records("event")
    assert round(event["values"]["step_us"] / 1e6) == step
    rates = [record["values"].get("energy_joules_rate") for record in agent.records("sample")]
    assert rates.count(None) == 2
    assert [rate for rate in rates if rate] == pytest.approx([300] * (len(rates) - 2), rel=0.5)


def test_a_reload_keeps_queues_rates_and_alerts(start, tmp_path, receiver):
    (log := tmp_path / "kern.log").touch()
    hook = {"type": "webhook", "url": f"http://127.0.0.1:{free_port()}"}
    pipeline = {
        "sources": [
            {"type": "simulated", "count": 1, "interval": "100ms"},
            {"type": "kernel_log", "path": log, "from": "start"},
        ],
        "transforms": [{"type": "rate"}, {"type": "health"}],
        "sinks": [STDOUT, hook],
    }
    append(log, xid(48), xid(119))
    agent = start(**pipeline)
    agent.wait_for(lambda: len(story(agent)) == 2)

    write_pipeline(tmp_path, **pipeline | {"sinks": [{"type": "stdot"}]})
    agent.process.send_signal(signal.SIGHUP)
    agent.wait_for_log("did you mean 'stdout'")
    assert "stdot" in gpustream("status").stdout
    write_pipeline(tmp_path, **pipeline, host="another")
    refused = gpustream("reload")
    assert (refused.returncode, "takes a restart" in refused.stderr) == (2, True)

    pipeline["sources"][1]["user_lines"] = True
    pipeline["transforms"] = [{"type": "rate", "fields": "energy_joules"}, {"type": "health"}]
    pipeline["transforms"][1]["xids"] = {"119": "off"}
    hook["url"] = receiver.url
    write_pipeline(tmp_path, **pipeline, tags={"new": "tag"})
    assert gpustream("reload").stdout == "Reloaded.\n"
    append(log, xid(48), xid(92))
    agent.wait_for(lambda: len(receiver.bodies) == 4)
    agent.wait_for_samples(3)
    assert receiver.bodies == agent.records("alert")
    assert [reason for _, _, reason in story(agent)] == ["firing", "firing", "removed", "firing"]
    assert len(agent.records("event")) == 4
    samples = agent.records("sample")
    assert all("energy_joules_rate" in record["values"] for record in samples[1:])
    assert all(a["time_us"] < b["time_us"] for a, b in pairwise(samples))
    assert samples[-1]["tags"]["new"] == "tag"
    assert "reload_error" not in figures()["agent/pipeline"]


def test_a_reload_lets_go_of_a_driver_that_is_no_longer_used(monitor, tmp_path):
    [old] = driver_processes(monitor.process.pid)
    write_pipeline(tmp_path, state_dir="state", sources=[{"type": "simulated"}], sinks=[STDOUT])
    assert gpustream("reload").returncode == 0
    monitor.wait_for(lambda: old not in driver_processes(monitor.process.pid))
    monitor.wait_for(lambda: "simulated" in monitor.records()[-1]["tags"])


def test_a_backlog_outlives_a_kill_and_a_rename(start, influxd):
    dead = {"type": "influxdb", "url": f"http://127.0.0.1:{free_port()}", "database": unique_name()}
    sources = [{"type": "simulated", "count": 2, "interval": "100ms"}]
    agent = start(sources=sources, sinks=[dead, STDOUT])
    agent.wait_for_samples(10)
    early = {record["time_us"] for record in agent.records()}
    agent.wait_for_samples(60)
    agent.stop(signal.SIGKILL)

    agent = start(sources=sources, sinks=[dead | {"name": "renamed"}])
    agent.wait_for_log("no sink called 'influxdb', for which")
    # That is logged before the control socket opens.
    assert agent.wait_for(figures)["influxdb"]["records_queued"] >= len(early)
    assert "not in the pipeline any more" in gpustream("status").stdout
    agent.stop()

    agent = start(sources=sources, sinks=[dead | {"url": influxd.url}])
    stored = lambda: {row["time"] for row in influxd.query("SELECT up FROM gpu", dead["database"])}  # noqa: E731
    agent.wait_for(lambda: early <= stored())


def test_rejected_records_are_kept_capped_and_can_be_replayed(start, tmp_path, receiver):
    records = [alert(n, alert_id=f"a{n}") for n in range(40)]
    receiver.statuses = [400] * 39
    hook = {"type": "webhook", "url": receiver.url, "dead_letter": {"max_size": "4KiB"}}
    path = write_recording(tmp_path / "in.jsonl", records)
    agent = start(state_dir="state", sources=[{"type": "replay", "path": path}], sinks=[hook])
    assert agent.finish() == 1
    assert "not every record was delivered: the sink webhook did not get 39 records" in agent.log
    assert "are full at 4KiB, so the oldest" in agent.log
    kept = tmp_path / "state/rejected/webhook.jsonl"
    assert f"such records go to {kept}" in agent.log
    assert 2048 < sum(path.stat().st_size for path in kept.parent.iterdir()) <= 4096
    assert start(sources=[{"type": "replay", "path": kept}], sinks=[hook]).finish() == 0
    assert [body["values"]["alert_id"] for body in receiver.bodies][::-1][:2] == ["a38", "a37"]


def test_status_and_the_internal_source_give_the_same_figures(nvml, start):
    nvml.gpus[0].delay_ms.value = 20
    watches = [{"fields": ["power_watts"], "interval": "100ms"}]
    agent = start(
        sources=[{"type": "nvml", "watches": watches}, {"type": "internal", "interval": "200ms"}],
        sinks=[STDOUT, {"type": "kafka", "brokers": f"127.0.0.1:{free_port()}", "topic": "t"}],
    )
    agent.wait_for(lambda: figures().get("field/power_watts", {}).get("read_seconds", 0) > 0.1)
    agent.wait_for(lambda: figures()["kafka"]["failing"])
    agent.wait_for_samples(100)
    now = {r["tags"]["id"]: r["values"] for r in json_lines(gpustream("status", "--json").stdout)}
    sent = {r["tags"]["id"]: r["values"] for r in agent.records() if "role" in r["tags"]}
    # The flight recorder watches more fields for one poll, at the start.
    sent = {
        name: values
        for name, values in sent.items()
        if name in now or values.get("interval_seconds") != 3600
    }
    assert {name: set(values) for name, values in sent.items()} == {
        n: set(v) for n, v in now.items()
    }
    kafka, power, total = now["kafka"], now["field/power_watts"], now["fields/all"]
    assert kafka["records_in"] == kafka["records_queued"] > 0 < kafka["oldest_age_seconds"]
    assert (power["watchers"], power["interval_seconds"], total["watchers"]) == (2, 0.1, 2)
    assert 0.02 <= power["latest_read_seconds"] <= power["read_seconds"] <= total["read_seconds"]
    assert now["group/nvml/1"]["read_seconds"] == power["read_seconds"]
    assert now["agent/pipeline"]["resident_bytes"] > 10**7
    table = gpustream("status", "--fields").stdout
    assert kafka["last_error"] in table
    assert "\npower_watts " in table


def test_the_internal_source_keeps_no_run_going(start, tmp_path):
    path = write_recording(tmp_path / "in.jsonl", [sample(0, up=1)])
    sources = [{"type": "replay", "path": path}, {"type": "internal"}]
    assert start(sources=sources, sinks=[STDOUT]).finish() == 0
