"""Jobs while the agent is stalled, down, or back with another pipeline."""

import asyncio
import json
import re
import signal
import threading
import time
import urllib.parse

from pytest import approx

from gpustream.jobs.job_events import job_start, job_stop, job_tags
from gpustream.node import now_us
from gpustream.records import Record
from gpustream.runtime import job_inbox as inbox_module
from tests.jobs.test_hooks import slurm
from tests.support.agent import gpustream
from tests.support.jobs import LOAD, finals, job, leave_note, start_agent
from tests.support.prerequisites import ROOT
from tests.support.records import write_recording
from tests.support.servers import fetch, unique_name

SIMULATED = {"type": "simulated", "count": 4, "values": LOAD, "interval": "100ms"}
STDOUT = {"type": "stdout", "flush_interval": "0"}


def test_a_stall_moves_no_charge_from_one_job_to_the_next(start, tmp_path):
    agent = start_agent(start)
    slurm("prolog", tmp_path)
    agent.process.send_signal(signal.SIGSTOP)
    try:
        before = time.time()
        slurm("epilog", tmp_path, SLURM_JOB_RESTART_COUNT="1")
        gave_up = time.time()
        slurm("prolog", tmp_path, SLURM_JOB_RESTART_COUNT="1")
        slurm("prolog", tmp_path, "2", SLURM_JOB_ID="8")
    finally:
        agent.process.send_signal(signal.SIGCONT)
    [first] = agent.wait_for(lambda: finals(agent))
    end = first["values"]["start_us"] / 1e6 + first["values"]["duration_seconds"]
    assert before < end < gave_up
    # The requests that the hooks gave up on arrive too, and must not end the job's second run.
    assert len(job("list", "--running")) == 2
    [second] = job("stop", "7")
    assert (second["values"]["attempt"], second["values"]["duration_seconds"] > 2) == (1, True)
    assert second["values"]["coverage_percent"] == approx(100)


def test_notes_from_before_a_boot_give_their_jobs_bills(start, tmp_path):
    start_agent(start).stop()
    inbox = tmp_path / "state/inbox"
    for verb, ago, name in (("start", 90, "a"), ("start", 80, "b"), ("stop", 60, "a")):
        leave_note(inbox, verb, ago, name, "an earlier boot", devices=[str(int(name == "b"))])
    agent = start_agent(start)
    agent.wait_for(lambda: len(finals(agent)) == 2)
    bills = {
        f["tags"]["id"]: (f["values"]["reason"], f["values"]["duration_seconds"])
        for f in finals(agent)
    }
    assert bills == {"a": ("stopped", approx(30, abs=5)), "b": ("reboot", approx(20, abs=5))}


def test_more_jobs_than_can_run_at_once_come_out_of_the_inbox(start, tmp_path):
    (inbox := tmp_path / "state/inbox").mkdir(parents=True)
    for number in range(1100):
        leave_note(inbox, "start", 2200 - 2 * number, f"j{number}", "an earlier boot")
        leave_note(inbox, "stop", 2199 - 2 * number, f"j{number}", "an earlier boot")
    agent = start_agent(start)
    agent.wait_for(lambda: len(finals(agent)) == 1100)


def test_a_restart_before_the_inbox_is_emptied_bills_no_job_twice(start, tmp_path):
    (inbox := tmp_path / "state/inbox").mkdir(parents=True)
    for number in range(700):
        leave_note(inbox, "start", 1400 - 2 * number, f"j{number}", "an earlier boot")
        leave_note(inbox, "stop", 1399 - 2 * number, f"j{number}", "an earlier boot")
    agent = start_agent(start)
    agent.wait_for(lambda: finals(agent))
    agent.stop()
    ids = [final["tags"]["id"] for final in finals(agent)]
    agent = start_agent(start)
    agent.wait_for(lambda: not any(inbox.iterdir()))
    agent.stop()
    assert sorted(ids + [final["tags"]["id"] for final in finals(agent)]) == sorted(
        f"j{number}" for number in range(700)
    )


def test_an_inbox_at_which_hooks_give_up_raises_an_alert(start, tmp_path):
    (inbox := tmp_path / "state/inbox").mkdir(parents=True)
    leave_note(inbox, "stop", 0, "7")
    [note] = inbox.iterdir()
    for number in range(9_999):
        (inbox / f"{number}.json").hardlink_to(note)
    agent = start_agent(start)
    [alert] = agent.wait_for(lambda: agent.records("alert"))
    assert alert["tags"]["rule"] == "jobs_uncounted"


def test_a_restart_without_the_transform_ends_its_jobs_once(start):
    agent = start_agent(start)
    job("start", "a")
    agent.wait_for_samples(8)
    agent.stop()
    seen = []
    for transforms in ([{"type": "jobs", "name": "renamed"}], [], []):
        agent = start(state_dir="state", sources=[SIMULATED], transforms=transforms, sinks=[STDOUT])
        agent.wait_for_samples(4)
        agent.stop()
        seen.append(
            [(f["values"]["reason"], f["values"]["energy_joules"] > 0) for f in finals(agent)]
        )
    assert seen == [[], [("removed", True)], []]


def test_an_agent_that_keeps_no_state_ends_its_jobs_as_it_stops(start):
    source = SIMULATED | {"duration": "1h"}
    agent = start(sources=[source], transforms=[{"type": "jobs"}], sinks=[STDOUT])
    agent.wait_for_samples(4)
    job("start", "a")
    agent.stop()
    assert [final["values"]["reason"] for final in finals(agent)] == ["interrupted"]


def test_a_sinks_own_alert_names_its_job_and_expires_if_it_sees_only_that_job(start):
    busy = {"type": "threshold", "rules": [{"name": "busy", "field": "power_watts", "above": 1}]}
    only_a = {"type": "filter", "keep": {"tags": {"job_id": "a"}}}
    sinks = [STDOUT | {"transforms": [only_a, busy]}]
    jobs = {"type": "jobs", "tag_samples": True}
    agent = start(state_dir="state", sources=[SIMULATED], transforms=[jobs], sinks=sinks)
    agent.wait_for(lambda: gpustream("job", "start", "a", "--gpus", "1").returncode == 0)
    agent.wait_for_samples(3)
    job("stop", "a")
    firing, resolved = agent.wait_for(lambda: len(a := agent.records("alert")) == 2 and a)
    assert (firing["tags"]["job_id"], resolved["values"]["reason"]) == ("a", "expired")


def test_a_sinks_own_rule_names_the_job_though_samples_do_not(nvml, start):
    rule = {"name": "slow", "field": "sm_clock_mhz", "below": 200, "for": "1s"}
    sinks = [STDOUT | {"transforms": [{"type": "threshold", "rules": [rule]}]}]
    source = {"type": "nvml", "interval": "100ms"}
    agent = start(state_dir="state", sources=[source], transforms=[{"type": "jobs"}], sinks=sinks)
    agent.wait_for(lambda: gpustream("job", "start", "a").returncode == 0)
    nvml.gpus[0].sm_clock.value = 100
    assert agent.wait_for(lambda: agent.records("alert"))[0]["tags"]["job_id"] == "a"


def test_the_manuals_query_gives_each_users_usage(start, tmp_path, influxd):
    [query] = re.findall(
        r"^```sql\n(.*?)^```", (ROOT / "docs/reference/jobs.md").read_text(), re.M | re.S
    )
    begin_us, records = now_us() - 7200 * 10**6, []
    jobs = {"a": ("ann", "0,1", 0, 1800), "b": ("bob", "2", 0, 900), "c": ("ann", "2", 900, 2700)}
    for name, (user, gpus, first, last) in jobs.items():
        tags = job_tags("n1", name, {"user": user})
        records.append(job_start(begin_us + first * 10**6 + 1, tags, "command", [gpus]))
        records.append(job_stop(begin_us + last * 10**6, tags, "command", is_final=True))
    for seconds in range(0, 2720, 10):
        for index in "012":
            tags = {"host": "n1", "entity": "gpu", "id": f"GPU-{index}", "index": index}
            values = {"up": 1, "power_watts": 500.0}
            records.append(Record("sample", begin_us + seconds * 10**6, tags, values))
    path = write_recording(tmp_path / "r.jsonl", sorted(records, key=lambda r: r.time_us))
    sink = {"type": "influxdb", "url": influxd.url, "database": (database := unique_name())}
    agent = start(
        sources=[{"type": "replay", "path": path}], transforms=[{"type": "jobs"}], sinks=[sink]
    )
    assert agent.finish() == 0
    form = urllib.parse.urlencode({"q": query, "db": database})
    [result] = json.loads(fetch(f"{influxd.url}/query?{form}", b""))["results"]
    usage = {one["tags"]["user"]: tuple(one["values"][0][1:]) for one in result["series"]}
    assert usage == {"ann": approx((1.5, 0.75)), "bob": approx((0.25, 0.125))}


async def test_a_slow_inbox_is_waited_for_and_a_hung_one_is_not(tmp_path, monkeypatch):
    for number in range(8):
        leave_note(tmp_path, "stop", number, str(number))
    read_note, is_answering = inbox_module._read_note, threading.Event()

    def slowly(path):
        time.sleep(0.2)
        return read_note(path)

    monkeypatch.setattr(inbox_module, "_read_note", slowly)
    notes = await inbox_module.JobInbox(tmp_path).read()
    assert [note.request.job_id for note in notes] == list("76543210")

    monkeypatch.setattr(
        inbox_module, "_read_note", lambda path: is_answering.wait() and read_note(path)
    )
    try:
        assert await inbox_module.JobInbox(tmp_path).read() == []
    finally:
        is_answering.set()


async def test_a_pause_of_the_agent_is_not_taken_for_a_hung_inbox(tmp_path, monkeypatch):
    leave_note(tmp_path, "start", 0, "7")
    loop, read_note = asyncio.get_running_loop(), inbox_module._read_note
    has_resumed = threading.Event()

    def pause():
        time.sleep(1.2)
        loop.call_later(0.05, has_resumed.set)

    def across_the_pause(path):
        loop.call_soon_threadsafe(pause)
        has_resumed.wait()
        return read_note(path)

    monkeypatch.setattr(inbox_module, "_read_note", across_the_pause)
    assert len(await inbox_module.JobInbox(tmp_path).read()) == 1
