"""Checks `job_stalled` and `job_gpu_idle` on one node."""

import msgspec
import pytest

from gpustream.records import Record
from tests.support.agent import gpustream, json_lines
from tests.support.jobs import ended, leave_note, run, started, stopped
from tests.support.records import at, sample, transform

WORKING = {"gpu_util_percent": 97.0, "memory_util_percent": 45.0, "power_watts": 600.0}
WAITING = {"gpu_util_percent": 100.0, "memory_util_percent": 0.0, "power_watts": 130.0}
IDLE = {"gpu_util_percent": 0.0, "memory_util_percent": 0.0, "power_watts": 70.0}
COMPUTING = WAITING | {"power_watts": 590.0}


def stream(*phases):
    """Each phase is its seconds, and the values of each GPU, or a function of the time for them."""
    records, first = [started(0, "7")], 0
    for seconds, gpus in phases:
        for second in range(first + 5, first + seconds + 5, 5):
            values = gpus(second) if callable(gpus) else gpus
            records += (sample(second, gpu, **{"up": 1} | each) for gpu, each in enumerate(values))
        first += seconds
    return [*records, stopped(first - 1, "7")]


def alerts(output, rule="job_stalled"):
    return [each for each in output if each.kind == "alert" and each.tags["rule"] == rule]


def test_a_hang_fires_after_ten_minutes_names_its_suspect_and_is_counted():
    output = run(
        stream((300, [WORKING] * 4), (2580, [WAITING, IDLE, WAITING, WAITING]), (60, [WORKING] * 4))
    )
    firing, resolution = alerts(output)
    assert (firing.time_us, firing.values["since_us"], resolution.time_us) == (
        at(900),
        at(300),
        at(2885),
    )
    assert (firing.values["suspect"], firing.tags["severity"]) == ("GPU-1", "warning")
    assert "130 W against 600 W" in firing.values["message"]
    totals = ended(output)["7"]
    assert (totals["stalled_seconds"], totals["idle_seconds"]) == (2580 * 3 / 4, 2580 / 4)
    assert alerts(output, "job_gpu_idle") == []


@pytest.mark.parametrize(
    "later",
    [
        [(540, [IDLE, WAITING]), (60, [WORKING] * 2), (540, [IDLE, WAITING])],
        [(1800, [COMPUTING] * 2)],
        [(1800, [WORKING, WAITING])],
        [(1800, [IDLE] * 2)],
        [(1800, [WAITING | {"sm_clock_mhz": 500}] * 2)],
        [(1800, lambda second: [WAITING | {"power_watts": 130.0 + second % 30 * 8}] * 2)],
        [(1800, lambda second: [WAITING | {"interconnect_tx_bytes": second * 10**9}] * 2)],
        [(1800, [{"gpu_util_percent": 100.0, "power_watts": 130.0}] * 2)],
    ],
    ids=[
        "checkpoints",
        "compute",
        "one works",
        "idle",
        "throttled",
        "uneven",
        "sending",
        "unknown",
    ],
)
def test_these_are_no_hangs(later):
    output = run(stream((300, [WORKING | {"sm_clock_mhz": 1980}] * 2), *later))
    assert alerts(output) == [] and "stalled_seconds" not in ended(output)["7"]


def test_a_job_that_has_never_drawn_more_is_not_judged():
    assert alerts(run(stream((3600, [WAITING] * 2)))) == []


@pytest.mark.parametrize(("serves", "count"), [("GPU-0", 0), ("GPU-9", 2)])
def test_traffic_on_the_jobs_own_port_shows_progress(serves, count):
    tags = {"host": "n1", "entity": "port", "id": "mlx5_0/1", "serves": serves}
    ports = [
        Record("sample", at(s), tags, {"port_tx_bytes": s * 10**9, "port_rx_bytes": 0})
        for s in range(2, 1200, 5)
    ]
    assert len(alerts(run(stream((300, [WORKING]), (900, [WAITING])) + ports))) == count


def test_a_hang_outlives_a_restart_of_the_agent():
    records, before, after = (
        stream((300, [WORKING]), (900, [WAITING])),
        transform("{type: jobs}"),
        transform("{type: jobs}"),
    )
    run(records[:120], before)
    after.restore(msgspec.json.decode(msgspec.json.encode(before.snapshot())))
    after.restore_archive([msgspec.json.decode(each) for each in before.archive().values()])
    assert alerts(run(records[120:], after))[0].time_us == at(900)


def test_gpus_that_a_job_leaves_unused_are_named_once():
    output = run(stream((2000, [WORKING, IDLE, IDLE]), (60, [WORKING] * 3)))
    firing, resolution = alerts(output, "job_gpu_idle")
    assert (firing.values["devices"], resolution.values["reason"]) == ("GPU-1,GPU-2", "recovered")


def test_a_simulated_stall_is_found_by_a_running_agent(start, tmp_path):
    # The job must be seen at work before the stall, and `gpustream job start` could come too late.
    (inbox := tmp_path / "state/inbox").mkdir(parents=True)
    leave_note(inbox, "start", 0, "7")
    faults = [{"at": "6s", "gpu": 1, "stall": True}]
    agent = start(
        state_dir="state",
        sources=[{"type": "simulated", "count": 4, "interval": "100ms", "faults": faults}],
        transforms=[{"type": "jobs", "stall_for": "1s"}],
        sinks=[{"type": "stdout"}],
    )
    assert "GPU 1 is idle" in agent.wait_for(lambda: agent.records("alert"))[0]["values"]["message"]
    evidence = json_lines(gpustream("report", "7", "--json").stdout)
    assert "job_stalled" in {each["tags"].get("rule") for each in evidence}


@pytest.mark.parametrize(
    "odd",
    [
        WAITING | {"memory_util_percent": 3.0},
        WAITING | {"power_watts": 200.0},
        {"gpu_util_percent": 100.0, "memory_util_percent": 0.0},
        {"gpu_util_percent": 100.0},
        {"up": 0},
    ],
)
def test_one_odd_reading_neither_hides_nor_ends_a_hang(odd):
    def hung(second):
        return [odd if second % 240 == 0 and (second > 900 or "up" not in odd) else WAITING] * 2

    firing, ending = alerts(run(stream((300, [WORKING] * 2), (2100, hung))))
    assert (firing.time_us, ending.values["reason"]) == (at(900), "expired")


@pytest.mark.parametrize(
    "later",
    [
        WAITING | {"power_watts": 400.0},
        WAITING | {"power_watts": 380.0, "power_limit_watts": 700.0},
        {"gpu_util_percent": 93.0, "memory_util_percent": 2.0, "power_watts": 150.0},
    ],
)
def test_lighter_work_after_heavy_work_is_no_hang(later):
    assert alerts(run(stream((300, [WORKING] * 2), (1800, [later] * 2)))) == []


def test_traffic_counts_even_if_it_comes_in_a_watch_of_its_own():
    links = [
        sample(t + 1, gpu, up=1, interconnect_tx_bytes=t * 10**10)
        for t in range(0, 2000, 5)
        for gpu in (0, 1)
    ]
    assert alerts(run([*stream((300, [WORKING] * 2), (1700, [WAITING] * 2)), *links])) == []


def test_a_stall_cannot_be_cleared_and_ends_once_its_gpus_are_shared():
    jobs, records = transform("{type: jobs}"), stream((300, [WORKING] * 2), (1200, [WAITING] * 2))
    [firing] = alerts(run(records[:-1], jobs))
    assert "no progress" in jobs.rule_engine.why_not_clearable(firing, at(1501))
    later = [sample(t, gpu, up=1, **WORKING) for t in (1505, 1510, 1515) for gpu in (0, 1)]
    [ending] = alerts(run([started(1502, "8"), *later], jobs))
    assert ending.values["reason"] == "expired"
