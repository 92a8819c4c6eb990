"""How jobs begin and end, and the events and alerts that name them."""

import gc
import tracemalloc

import pytest

from gpustream.events import info_event
from gpustream.faults.catalog import fault_event
from gpustream.jobs.job_events import job_stop, job_tags
from tests.support.jobs import ended, run, started, stopped
from tests.support.records import at, sample, tags, transform

HOT = "{type: threshold, rules: [{name: hot, field: temperature_celsius, above: 85}]}"


def load(seconds, gpu=0, util=50.0, **more):
    return [sample(t, gpu, up=1, gpu_util_percent=util, power_watts=100.0, **more) for t in seconds]


def xid(seconds, code, gpu=0):
    return fault_event(at(seconds), tags(gpu), "xid", str(code), {})


def of_kind(output, kind):
    return [record for record in output if record.kind == kind]


def story(output):
    return [
        (r.tags["id"], r.values["state"], r.values["duration_seconds"], r.values.get("reason"))
        for r in of_kind(output, "job")
    ]


def test_a_job_is_reported_at_its_start_at_intervals_and_once_at_its_end():
    notices = [started(5, "a"), started(6, "a"), stopped(130, "a"), stopped(131, "a")]
    assert story(run([*load(range(200)), *notices, stopped(3, "never")])) == [
        ("a", "running", 0, None),
        ("a", "running", 55, None),
        ("a", "running", 115, None),
        ("a", "ended", 125, "stopped"),
    ]


def test_a_recording_gives_the_same_records_again_and_not_twice():
    output = run([*load(range(200)), started(5, "a"), stopped(130, "a")])
    assert of_kind(run(output, is_sorted=True), "job") == of_kind(output, "job")


@pytest.mark.parametrize("place", [0, 5, 11])
def test_a_restart_is_a_gap_however_early_its_event_comes(place):
    node = {"host": "n1", "entity": "node", "id": "n1"}
    records = load([*range(11), *range(20, 31)])
    records.insert(place, info_event(at(20.1), "restart", node, "", {"since_us": at(19)}))
    stream = [started(0, "a"), *records, stopped(30, "a")]
    values = ended(run(stream, is_sorted=True))["a"]
    assert (values["energy_joules"], round(values["coverage_percent"])) == (2000, 67)


def test_a_requeued_job_is_another_though_its_stop_was_lost():
    notices = [started(1, "a", attempt=0), started(11, "a", attempt=1)]
    notices += [stopped(12, "a", attempt=0), stopped(31, "a", attempt=1)]
    finals = [one for one in story(run([*load(range(40)), *notices])) if one[1] == "ended"]
    assert finals == [("a", "ended", 10, "replaced"), ("a", "ended", 20, "stopped")]


def test_a_requeued_job_is_stopped_by_the_count_of_its_next_run():
    notices = [started(1, "a", attempt=0), stopped(11, "a", attempt=1)]
    notices += [started(20, "a", attempt=1), stopped(25, "a", attempt=1)]
    finals = [one for one in story(run([*load(range(40)), *notices])) if one[1] == "ended"]
    assert finals == [("a", "ended", 10, "stopped"), ("a", "ended", 5, "stopped")]


def test_a_job_that_is_never_stopped_expires_unless_something_still_sees_it():
    notices = [started(0, "forgotten", "0"), started(0, "pod", "1", origin="kubelet")]
    stream = [*load(range(0, 200, 5)), *load(range(0, 200, 5), 1), *notices]
    found = ended(run(stream, transform("{type: jobs, expire_after: 119s}")))
    assert {job: (v["reason"], v["duration_seconds"]) for job, v in found.items()} == {
        "forgotten": ("expired", 120)
    }


def test_a_hooks_job_outlives_its_processes_and_keeps_its_gpus():
    notices = [started(1, "a", "0"), started(2, "a", "0,1", origin="cgroup")]
    notices += [job_stop(at(5), job_tags("n1", "a", {}), "cgroup", is_final=True), stopped(9, "a")]
    values = ended(run([*load(range(12)), *load(range(12), 1), *notices]))["a"]
    assert (values["duration_seconds"], values["devices"]) == (8, "GPU-0")


def test_a_job_ends_though_its_gpu_gives_no_more_samples():
    jobs = transform("{type: jobs}")
    output = run([*load(range(11)), started(0, "a"), stopped(20, "a")], jobs)
    assert ended(output + jobs.advance(at(21), "n1")) == {}
    values = ended(jobs.advance(at(30), "n1"))["a"]
    assert (values["gpu_seconds"], values["coverage_percent"]) == (20, 50)


@pytest.mark.parametrize("order", [1, -1])
def test_events_and_alerts_name_the_job_wherever_the_transform_stands(order):
    transforms = [transform(text) for text in ("{type: jobs}", HOT, "{type: health}")][::order]
    notices = [started(1, "a", "0", user="ann"), started(1, "b", "1,2"), started(1, "c", "2")]
    stream = [*load(range(5)), *load([5], temperature_celsius=90.0), *notices, stopped(6, "a")]
    stream += [one for gpu in (1, 2, 3) for one in load(range(9), gpu)]
    late = [*load([7, 8]), xid(5.5, 48), xid(6.5, 13)]
    output = run(stream + [xid(3, 79, gpu) for gpu in (1, 2, 3)], *transforms)
    output += run(late, *transforms, is_sorted=True)

    def named(kind):
        return {
            (r.tags["index"], r.tags.get("code"), r.tags.get("job_id") or r.tags.get("job_ids"))
            for r in of_kind(output, kind)
            if r.tags["entity"] == "gpu"
        }

    faults = {("1", "79", "b"), ("2", "79", "b,c"), ("3", "79", None), ("0", "48", "a")}
    assert named("event") == faults | {("0", "13", None)}
    assert named("alert") == faults | {("0", None, "a")}
    assert not any("job_id" in record.tags for record in of_kind(output, "sample"))


def test_samples_can_have_their_jobs_tags():
    stream = [*load(range(4)), started(0.5, "a", user="ann"), stopped(2.5, "a")]
    samples = of_kind(run(stream, transform("{type: jobs, tag_samples: true}")), "sample")
    assert [(s.tags.get("job_id"), s.tags.get("user")) for s in samples] == [
        (None, None),
        *[("a", "ann")] * 2,
        (None, None),
    ]


def test_a_job_that_leaves_all_its_gpus_idle_for_half_an_hour():
    seconds = range(0, 4500, 10)
    stream = [sample(t, 0, up=1, gpu_util_percent=90.0 * (t == 2000)) for t in seconds]
    stream += [*load(seconds, 1, util=0.0), *load(seconds, 2, util=0.0), *load(seconds, 3)]
    stream += [started(0, "idle", "0,1"), started(0, "half", "2,3"), stopped(4000, "idle")]
    alerts = of_kind(run(stream), "alert")
    assert {(a.tags["job_id"], a.tags["rule"], a.tags["severity"]) for a in alerts} == {
        ("idle", "job_idle", "info"),
        ("half", "job_gpu_idle", "info"),
    }
    alerts = [alert for alert in alerts if alert.tags["rule"] == "job_idle"]
    assert [(a.time_us, a.values.get("reason")) for a in alerts] == [
        (at(1810), None),
        (at(2000), "recovered"),
        (at(3810), None),
        (at(4000), "expired"),
    ]


def test_application_xids_across_jobs_point_at_the_gpu():
    stream = [one for gpu in (0, 1) for one in load(range(0, 100, 5), gpu)]
    stream += [started(0, "a"), stopped(20, "a"), started(30, "b"), stopped(50, "b")]
    stream += [xid(5, 31), xid(6, 31), xid(7, 13, 1), xid(25, 31), xid(35, 48, 1), xid(40, 13)]
    output = run([*stream, *load([86400 + 41])])
    firing, resolved = of_kind(output, "alert")
    assert firing.time_us == at(40)
    assert [firing.tags[tag] for tag in ("id", "rule", "severity", "job_id")] == [
        *("GPU-0", "xid_across_jobs", "warning", "b")
    ]
    assert firing.values["message"].endswith("within 1d: a, b")
    assert resolved.values["reason"] == "quiet"


def test_a_thousand_short_jobs_leave_memory_flat_and_the_history_capped():
    jobs, health = transform("{type: jobs, history: 50}"), transform("{type: health}")

    def some(numbers):
        for n in numbers:
            notices = [started(3 * n, f"job-{n:04}"), stopped(3 * n + 1.5, f"job-{n:04}")]
            assert len(ended(run([*load(range(3 * n, 3 * n + 3)), *notices], jobs, health))) == 1
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = some(range(200)), some(range(200, 1000))
    finally:
        tracemalloc.stop()
    assert late - early < 8000  # ten bytes a job
    assert [r.job.tags["id"] for r in jobs.reports(0)] == [f"job-{n:04}" for n in range(950, 1000)]
    assert len(jobs.archive()) == 50
