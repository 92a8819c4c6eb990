"""Today's agent carries on from the state folders that the first release wrote."""

import os
import pty
from pathlib import Path

import pytest
from pytest import approx

from tests.compatibility.released import read_records, stopped_at
from tests.standins import nvml as nvml_standin
from tests.support.agent import gpustream, json_lines
from tests.support.logs import append, xid
from tests.support.receiver import Receiver
from tests.support.status import figures

FIRING = read_records("busy-node/alerts.jsonl")
BACKLOG = read_records("busy-node/backlog.jsonl")
JOBS = {job["tags"]["id"]: job for job in read_records("busy-node/jobs.jsonl")}
STOPPED_US = stopped_at("busy-node") * 1_000_000
# GPU 2 of the pipeline is lost for this long after the start, so it is back before the first poll.
BRIEFLY = "1ms"
# Rules that were added since may fire as they see fit. `gpu_lost` is silent behind the Xid 79.
RELEASED_RULES = {"gpu_lost", "ecc_when_cool", "replays", *(a["tags"]["rule"] for a in FIRING)}


@pytest.fixture
def busy_node(upgrade, receiver, monkeypatch):
    """Starts the agent. Its sink `backlog` delivers to `receiver`."""
    with Receiver() as picky:
        monkeypatch.setenv("BACKLOG_URL", receiver.url)
        monkeypatch.setenv("PICKY_URL", picky.url)
        run = upgrade("busy-node")
        run.picky = picky
        yield run


def ask(*command):
    done = gpustream(*command, "--json")
    assert done.returncode == 0, done.stderr
    return json_lines(done.stdout)


def of_released_rules(records):
    return [one for one in records if one["tags"].get("rule") in RELEASED_RULES]


def alert_ids(alerts):
    return sorted(alert["values"]["alert_id"] for alert in alerts)


def stored_ids(*rules):
    ids = alert_ids(alert for alert in FIRING if alert["tags"]["rule"] in rules)
    assert ids
    return ids


def resolved_ids(records, reason):
    return alert_ids(one for one in records if one["values"].get("reason") == reason)


def ended_jobs(agent):
    ended = [job for job in agent.records("job") if job["values"]["state"] == "ended"]
    by_id = {job["tags"]["id"]: job["values"] for job in ended}
    assert len(by_id) == len(ended), "a job has ended twice"
    return by_id


def hourly_records(kind):
    return [one for one in json_lines(Path("hourly.jsonl").read_text()) if one["kind"] == kind]


def assert_same_records(today, released):
    """Tags and values may have been added, and messages reworded."""
    assert len(today) == len(released)
    for new, old in zip(today, released, strict=True):
        assert (new["kind"], new["time_us"]) == (old["kind"], old["time_us"])
        assert new["tags"].items() >= old["tags"].items()
        assert (new["values"] | {"message": ""}).items() >= (
            old["values"] | {"message": ""}
        ).items()


def test_alerts_keep_firing_under_their_ids_and_nothing_fires_again(busy_node, machine):
    machine.resume("busy-node")
    agent = busy_node()
    agent.wait_for_samples(3 * 7)  # which is longer than `gpu_lost` waits
    assert alert_ids(of_released_rules(ask("alerts"))) == alert_ids(FIRING)
    history = of_released_rules(ask("alerts", "--history"))
    assert_same_records(history, read_records("busy-node/history.jsonl"))
    assert agent.stop() == 0
    assert of_released_rules(agent.records("alert") + hourly_records("alert")) == []


def test_alerts_resolve_once_and_the_suppressed_one_then_fires(busy_node, machine):
    machine.resume("busy-node", seconds_later=2 * 3600)
    Path("missing.log").touch()
    agent = busy_node(TEMPERATURE=60, LOST=BRIEFLY)
    recovered = stored_ids("hot", "source_down")
    agent.wait_for(lambda: resolved_ids(agent.records("alert"), "recovered") == recovered)
    agent.wait_for(lambda: resolved_ids(agent.records("alert"), "quiet"))
    assert gpustream("clear", *stored_ids("xid", "ecc_uncorrectable")).returncode == 0
    assert agent.stop() == 0

    alerts = of_released_rules(agent.records("alert"))
    assert resolved_ids(alerts, "recovered") == recovered
    assert resolved_ids(alerts, "quiet") == stored_ids("app_errors")
    assert resolved_ids(alerts, "cleared") == stored_ids("xid", "ecc_uncorrectable")
    of_the_sink = [one for one in hourly_records("alert") if one["tags"]["rule"] == "sink_hot"]
    assert (
        resolved_ids(of_the_sink, "recovered") == alert_ids(of_the_sink) == stored_ids("sink_hot")
    )
    [uncovered] = [alert for alert in alerts if alert["values"]["state"] == "firing"]
    assert (uncovered["tags"]["rule"], uncovered["values"]["count"]) == ("ecc_when_cool", 2)
    assert uncovered["values"]["since_us"] < STOPPED_US


@pytest.mark.parametrize("on_this_machine", [False, True], ids=["at once", "today"])
def test_a_reboot_ends_the_faults_and_the_jobs(busy_node, machine, on_this_machine):
    Path("mapping/1").unlink()
    if not on_this_machine:  # whose real clock and boot id differ from the fixture's anyway
        machine.resume("busy-node", rebooted=True)
    agent = busy_node(LOST=BRIEFLY)
    agent.wait_for_samples(6)
    assert agent.stop() == 0
    faults = stored_ids("xid", "ecc_uncorrectable")
    assert resolved_ids(agent.records("alert"), "reset") == faults
    ended = ended_jobs(agent)
    assert (ended["running"]["reason"], ended["mapped"]["reason"]) == ("reboot", "reboot")
    assert ended["running"]["energy_joules"] >= JOBS["running"]["values"]["energy_joules"]


def test_jobs_go_on_with_their_totals(busy_node, machine):
    machine.resume("busy-node")
    Path("mapping/1").unlink()
    agent = busy_node(MEMORY=1000)
    agent.wait_for_samples(9)
    [latest] = ask("job", "show", "running")[:1]
    assert gpustream("job", "stop", "running").returncode == 0
    listed = [job for job in ask("job", "list") if job["tags"]["id"] in ("first", "second")]
    assert_same_records(listed, [JOBS["first"], JOBS["second"]])
    assert agent.stop() == 0

    ended, before = ended_jobs(agent), JOBS["running"]["values"]
    assert ended.keys() == {"running", "mapped", "7001"}
    assert latest["tags"].items() >= JOBS["running"]["tags"].items()
    assert ended["running"]["start_us"] == before["start_us"]
    assert ended["running"]["memory_peak_bytes"] == before["memory_peak_bytes"]
    assert ended["running"]["energy_joules"] > before["energy_joules"] + 200
    # The `jobs` source remembers when it last saw this one, which has gone in the meantime.
    assert ended["mapped"]["duration_seconds"] == approx(10.253, abs=0.001)
    assert ended["mapped"]["ecc_errors"] == 2


def test_a_hooks_notes_are_taken_up_with_their_own_times(busy_node, machine):
    machine.resume("busy-node", seconds_later=0)
    agent = busy_node()
    job = agent.wait_for(lambda: ended_jobs(agent).get("7001"))
    assert (job["start_us"], job["attempt"], job["reason"]) == (1766635272878986, 0, "stopped")
    assert job["duration_seconds"] == approx(0.553411)
    assert job["devices"] == JOBS["mapped"]["values"]["devices"]
    [tags] = [job["tags"] for job in ask("job", "list") if job["tags"]["id"] == "7001"]
    assert (tags["user"], tags["scheduler"]) == ("di", "slurm")


def test_baselines_and_the_open_window_span_the_upgrade(busy_node, machine):
    machine.resume("busy-node", seconds_later=60)
    agent = busy_node(REPLAYS=150, TEMPERATURE=95, POWER=100)
    agent.wait_for_samples(6)
    assert agent.stop() == 0

    def of_gpu_0(records):
        return [one for one in records if one["tags"].get("index") == "0"]

    last = of_gpu_0(one for one in BACKLOG if one["kind"] == "sample")[-1]
    first = of_gpu_0(agent.records("sample"))[0]
    seconds = (first["time_us"] - last["time_us"]) / 1e6
    assert first["values"]["pcie_replays_rate"] == approx(50 / seconds)
    assert first["values"]["temperature_celsius_derivative"] == approx(5 / seconds)
    [grown] = [a for a in of_gpu_0(agent.records("alert")) if a["tags"]["rule"] == "replays"]
    assert grown["values"]["count"] == 50

    assert hourly_records("sample") == [], "the window is still open"
    new = len(of_gpu_0(agent.records("sample")))
    machine.resume("busy-node", seconds_later=3700)
    busy_node().wait_for(lambda: hourly_records("sample"))
    [window] = hourly_records("sample")
    old = len(of_gpu_0(one for one in BACKLOG if one["kind"] == "sample"))
    assert window["values"]["power_watts"] == approx((300 * old + 100 * new) / (old + new))
    assert (window["values"]["power_watts_min"], window["values"]["power_watts_max"]) == (100, 300)


def test_the_backlog_is_delivered_once_and_the_counts_go_on(busy_node, machine, receiver):
    machine.resume("busy-node")
    agent = busy_node()

    def is_a_new_sample(record):
        return record["kind"] == "sample" and record["time_us"] > STOPPED_US

    agent.wait_for(lambda: any(map(is_a_new_sample, receiver.bodies)))
    # A batch counts only once all of it is written, and it may hold both old and new samples.
    agent.wait_for(lambda: figures()["backlog"]["records_written"] >= len(BACKLOG))
    counts = figures()
    assert agent.stop() == 0
    delivered = [record for record in receiver.bodies if record not in agent.records()]
    assert delivered == BACKLOG
    assert counts["backlog"]["records_written"] >= len(BACKLOG)
    assert counts["backlog"]["records_dropped"] == 0
    assert counts["picky"]["records_rejected"] == 1


def test_dead_letters_are_added_to_and_can_be_replayed(busy_node, machine, start):
    machine.resume("busy-node")
    busy_node.picky.statuses = [400]
    agent = busy_node(REPLAYS=150)
    agent.wait_for(lambda: busy_node.picky.bodies)
    assert agent.stop() == 0
    source = {"type": "replay", "path": Path("state/rejected/picky.jsonl").absolute()}
    replay = start(sources=[source], sinks=[{"type": "stdout"}])
    assert replay.finish() == 0
    *old, new = replay.records()
    assert old == read_records("busy-node/state/rejected/picky.jsonl")
    assert new["time_us"] > STOPPED_US


def test_a_text_log_is_read_on_from_its_cursor(busy_node, machine):
    machine.resume("busy-node")
    append(Path("kern.log"), xid(31))
    agent = busy_node()

    def codes():
        return [one["tags"]["code"] for one in agent.records("event") if "code" in one["tags"]]

    agent.wait_for(lambda: "31" in codes())
    assert agent.stop() == 0
    assert codes() == ["31"]


@pytest.mark.parametrize(("rebooted", "codes"), [(False, ["43"]), (True, ["31", "43"])])
def test_a_cursor_in_kmsg_holds_until_a_reboot(upgrade, machine, rebooted, codes):
    run = upgrade("kmsg-cursor")
    machine.resume("kmsg-cursor", rebooted=rebooted)
    # Like /dev/kmsg, a terminal is a character device that gives one line at each read.
    writer, reader = pty.openpty()
    with os.fdopen(writer, "w") as kernel, os.fdopen(reader):
        Path("kmsg").symlink_to(os.ttyname(reader))
        print(f"4,500,1000000,-;{xid(31)}\n4,501,2000000,-;{xid(43)}", file=kernel, flush=True)
        agent = run()

        def read():
            return [one["tags"]["code"] for one in agent.records() if "code" in one["tags"]]

        agent.wait_for(lambda: "43" in read())
        assert agent.stop() == 0
    assert read() == codes


def test_a_gpu_that_is_lost_at_the_start_keeps_its_remembered_identity(upgrade, machine, nvml):
    run = upgrade("healthy-container")
    machine.resume("healthy-container")
    nvml.healthy().node.count.value = 2
    nvml.gpus[1].handle.code = nvml_standin.GPU_LOST
    agent = run()
    [lost] = agent.wait_for(
        lambda: [alert for alert in agent.records("alert") if alert["tags"]["rule"] == "gpu_lost"]
    )
    assert (lost["tags"]["id"], lost["tags"]["pci"]) == (nvml_standin.uuid(1), "0000:1b:00.0")
