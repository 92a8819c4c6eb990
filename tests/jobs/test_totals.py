"""Known loads give the known totals."""

import itertools

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from gpustream.formats import jsonl
from gpustream.records import Record
from tests.support.jobs import ended, run, started, stopped
from tests.support.records import at, sample, tags, transform

GIB = 1 << 30


def steady(seconds, gpu=0, watts=300.0, util=80.0, **more):
    """A GPU whose counter has run since long before."""
    return [
        sample(
            t,
            gpu,
            up=1,
            power_watts=watts,
            energy_joules=1e6 + watts * t,
            gpu_util_percent=util,
            **more,
        )
        for t in seconds
    ]


def own(name, seconds, gpu=0, **values):
    return Record("event", at(seconds), tags(gpu, event=name, severity="info"), values)


def node_event(name, seconds, **values):
    return Record(
        "event", at(seconds), {"host": "n1", "entity": "node", "id": "n1", "event": name}, values
    )


def restarted(old):
    new = transform("{type: jobs}")
    new.restore(msgspec.json.decode(msgspec.json.encode(old.snapshot())))
    new.restore_archive(msgspec.json.decode(msgspec.json.encode(list(old.archive().values()))))
    return new


def test_every_figure_of_a_job_on_two_gpus_of_different_sizes():
    def small(t):
        return sample(
            t,
            1,
            up=1,
            power_watts=100.0,
            gpu_util_percent=0.0 if t <= 30 else 40.0,
            memory_used_bytes=(22 if t == 50 else 23 if t > 110 else 1) * GIB,
            memory_total_bytes=24 * GIB,
            clock_event_reasons=4 if 40 < t <= 50 else 1,
            ecc_correctable_errors=5 + 2 * (t > 60),
            ecc_uncorrectable_errors=1 + (t > 70) + 9 * (t > 111),
        )

    large = steady(
        range(120), memory_used_bytes=20 * GIB, memory_total_bytes=80 * GIB, clock_event_reasons=0
    )
    jobs = transform("{type: jobs}")
    xids = [own("xid", t, count=2) for t in (5, 20, 115)]
    notices = [started(10, "a", "0,GPU-1", user="ann"), stopped(110, "a")]
    output = run([*large, *map(small, range(120)), *steady(range(120), 2), *xids, *notices], jobs)
    assert ended(output)["a"] == {
        "state": "ended",
        "start_us": at(10),
        "gpus": 2,
        "duration_seconds": 100,
        "gpu_seconds": 200,
        "energy_joules": 40_000,
        "power_avg_watts": 400,
        "gpu_util_avg_percent": (80 * 100 + 40 * 80) / 200,
        "gpu_util_p95_percent": 80,
        "idle_seconds": 10,
        "memory_peak_bytes": 22 * GIB,
        "throttled_seconds": 5,
        "ecc_errors": 3,
        "xids": 2,
        "coverage_percent": 100,
        "devices": "GPU-0,GPU-1",
        "reason": "stopped",
    }
    [report] = jobs.reports(at(200))
    assert report.job.tags == {
        "host": "n1",
        "entity": "job",
        "id": "a",
        "job_id": "a",
        "user": "ann",
    }
    assert [
        (row.values["memory_peak_bytes"] // GIB, row.values["memory_total_bytes"] // GIB)
        for row in report.devices
    ] == [(20, 80), (22, 24)]
    for record in (report.job, *report.devices):
        assert jsonl.encode(jsonl.decode(jsonl.encode(record))) == jsonl.encode(record)


def test_a_job_between_two_samples_pays_for_its_own_seconds():
    [values] = ended(
        run([*steady(range(0, 91, 30)), started(31, "a"), stopped(33.5, "a")])
    ).values()
    assert (values["energy_joules"], values["gpu_util_avg_percent"]) == (750, 80)
    assert "memory_peak_bytes" not in values


def test_the_mean_is_by_time_and_not_by_sample():
    quick, slow = steady(range(11), util=100.0), steady(range(20, 101, 10), util=10.0)
    values = ended(run([*quick, *slow, started(0, "a"), stopped(100, "a")]))["a"]
    assert (values["gpu_util_avg_percent"], values["gpu_util_p95_percent"]) == (19, 100)


def test_what_was_not_measured_is_absent():
    bare = [sample(t, up=1) for t in range(10)]
    values = ended(run([*bare, started(1, "a"), stopped(8, "a")]))["a"]
    assert values.keys() == {
        *("state", "start_us", "gpus", "duration_seconds", "gpu_seconds"),
        *("xids", "coverage_percent", "devices", "reason"),
    }


@pytest.mark.parametrize("counter_every", [1, 10])
def test_a_counter_that_is_reset(counter_every):
    def one(t):
        counter = {"energy_joules": 300.0 * (t - 44.5) if t > 44 else 1e6 + 300.0 * t}
        return sample(t, up=1, power_watts=300.0, **({} if t % counter_every else counter))

    values = ended(run([*map(one, range(130)), started(15, "a"), stopped(115, "a")]))["a"]
    assert values["energy_joules"] == approx(30_000, rel=0.01)


def test_a_lost_gpu_is_not_idle_and_its_counter_tells_what_it_used():
    down = [sample(t, up=0) for t in range(21, 70)]
    stream = [
        *steady(range(21)),
        *down,
        *steady(range(70, 101)),
        started(0, "a"),
        stopped(100, "a"),
    ]
    values = ended(run(stream))["a"]
    assert (values["coverage_percent"], values["idle_seconds"]) == (50, 0)
    assert (values["gpu_util_avg_percent"], values["energy_joules"]) == (80, 30_000)


@pytest.mark.parametrize("has_counter", [True, False])
def test_a_restart_loses_only_the_time_in_between(has_counter):
    def some(seconds):
        return [
            s.with_values({k: v for k, v in s.values.items() if has_counter or "energy" not in k})
            for s in steady(seconds)
        ]

    run([*some(range(41)), started(0, "a")], jobs := transform("{type: jobs}"))
    values = ended(run([*some(range(50, 102)), stopped(100, "a")], restarted(jobs)))["a"]
    assert (values["duration_seconds"], values["gpu_seconds"]) == (100, 100)
    assert (values["coverage_percent"], values["power_avg_watts"]) == (90, 300)
    assert values["energy_joules"] == (30_000 if has_counter else 27_000)


def test_energy_is_not_guessed_where_a_gpu_changed_hands_unseen():
    run([*steady(range(11)), started(0, "a")], jobs := transform("{type: jobs}"))
    later = [stopped(50, "a"), started(50, "b"), *steady(range(90, 102)), stopped(100, "b")]
    for values in ended(run(later, restarted(jobs))).values():
        assert (values["gpu_seconds"], values["energy_joules"], values["coverage_percent"]) == (
            50,
            3000,
            20,
        )


def test_a_reboot_ends_a_job_once_where_it_was_last_seen():
    run([*steady(range(41)), started(0, "a")], jobs := transform("{type: jobs}"))
    later = [node_event("boot", 500, since_us=at(450), boot_id="b"), *steady(range(501, 510))]
    values = ended(run([*later, stopped(505, "a")], jobs := restarted(jobs)))["a"]
    assert (values["reason"], values["duration_seconds"]) == ("reboot", 40)
    again = run([started(0, "a"), stopped(40, "a"), *steady(range(510, 520))], restarted(jobs))
    assert [record for record in again if record.kind == "job"] == []


def test_a_step_of_the_clock_changes_no_total():
    step = node_event("clock_step", -3549.5, step_us=-3600 * 10**6)
    after = [
        msgspec.structs.replace(s, time_us=s.time_us - 3600 * 10**6) for s in steady(range(51, 102))
    ]
    stream = [
        started(0, "a"),
        *steady(range(51)),
        step,
        *after[:-1],
        stopped(-3499.5, "a"),
        after[-1],
    ]
    values = ended(run(stream, is_sorted=True))["a"]
    assert (values["start_us"], values["duration_seconds"]) == (at(0), 100.5)
    assert values["energy_joules"] == 300 * 100.5


def test_a_week_on_sixteen_gpus_takes_no_more_room_than_a_day():
    jobs, joules, sizes = transform("{type: jobs, every: 1h}"), 0.0, {}
    jobs.process([started(0, "week")])
    for step in range(7 * 288 + 1):
        util = float(step % 101)
        joules += 300 * (100 + 5 * util) * bool(step)
        values = {"up": 1, "energy_joules": joules, "gpu_util_percent": util}
        output = jobs.process([sample(300 * step, gpu, **values) for gpu in range(16)])
        sizes[step] = len(msgspec.json.encode(jobs.snapshot())) if step % 288 == 0 else 0
    values = ended(output + jobs.process([stopped(7 * 86400, "week")]))["week"]
    assert (values["gpus"], values["gpu_seconds"]) == (16, 16 * 7 * 86400)
    assert values["energy_joules"] == approx(16 * joules)
    assert values["gpu_util_avg_percent"] == approx(50, rel=0.01)
    assert values["gpu_util_p95_percent"] == approx(95, abs=1)
    assert sizes[7 * 288] < 1.1 * sizes[288]


def test_two_jobs_side_by_side_and_two_on_one_gpu():
    notices = [started(0, "alone", "1"), started(0, "a", "0"), started(40, "b", "0")]
    notices += [stopped(60, "a"), stopped(100, "b"), stopped(100, "alone")]
    memory = {"memory_used_bytes": GIB}
    found = ended(
        run([*steady(range(102), **memory), *steady(range(102), 1, 50.0, 10.0), *notices])
    )
    assert {job: (v["energy_joules"], v["gpu_seconds"]) for job, v in found.items()} == {
        "a": (15_000, 50),
        "b": (15_000, 50),
        "alone": (5000, 100),
    }
    assert found["a"]["gpu_util_avg_percent"] == approx((80 * 40 + 40 * 20) / 60)


def test_the_processes_of_jobs_that_share_a_gpu_decide_the_split():
    def process(t, pid, job, util, gib):
        own = {"entity": "process", "id": f"GPU-0/{pid}", "parent": "GPU-0", "job_id": job}
        values = {"process_util_percent": util, "process_memory_bytes": gib * GIB}
        return Record("sample", at(t), tags(process_id=str(pid), **own), values)

    busy = [(1, "a", 30.0, 2), (2, "a", 30.0, 3), (3, "b", 20.0, 7)]
    stream = steady(range(12), memory_used_bytes=12 * GIB)
    stream += [process(t, *one) for t in range(12) for one in busy]
    stream += [started(1, "a"), started(1, "b"), stopped(11, "a"), stopped(11, "b")]
    found = ended(run([*stream, own("xid", 5, count=1, pid=3)]))
    names = "energy_joules", "gpu_util_avg_percent", "gpu_seconds", "memory_peak_bytes", "xids"
    assert [found["a"][name] for name in names] == [2250, 60, 5, 5 * GIB, 0]
    assert [found["b"][name] for name in names] == [750, 20, 5, 7 * GIB, 1]


def slices(seconds, entity, profiles):
    number = "gpu_instance_id" if entity == "mig" else "partition_id"
    busy = "graphics_active_percent" if entity == "mig" else "gpu_util_percent"
    return [
        Record(
            "sample",
            at(t),
            tags(entity=entity, id=f"S-{n}", parent="GPU-0", profile=profile, **{number: str(n)}),
            {"up": 1, busy: 10.0 * n, "memory_used_bytes": n * GIB},
        )
        for t in seconds
        for n, profile in enumerate(profiles, start=1)
    ]


@pytest.mark.parametrize(
    ("entity", "profiles", "parts"),
    [("mig", ["3g.40gb", "1g.10gb"], (3 / 7, 1 / 7)), ("partition", ["QPX"] * 4, (1 / 4, 1 / 4))],
)
def test_a_slice_pays_its_part_of_the_gpu(entity, profiles, parts):
    stream = [*steady(range(12), watts=700.0), *slices(range(12), entity, profiles)]
    stream += [started(1, "a", "s-1"), started(1, "b", "0.2"), stopped(11, "a"), stopped(11, "b")]
    found = ended(run([*stream, *[own("xid", 5, count=1, gpu_instance=2)] * (entity == "mig")]))
    for number, (job, part) in enumerate(zip("ab", parts, strict=True), start=1):
        assert found[job]["energy_joules"] == approx(7000 * part)
        assert found[job]["gpu_seconds"] == approx(10 * part)
        assert found[job]["gpu_util_avg_percent"] == 10 * number
        assert found[job]["memory_peak_bytes"] == number * GIB
    assert (found["a"]["xids"], found["b"]["xids"]) == (0, entity == "mig")


@settings(max_examples=60)
@given(
    st.lists(st.floats(0, 700), min_size=20, max_size=20),
    st.lists(
        st.tuples(st.integers(1, 170), st.integers(1, 190), st.sampled_from(["0", "0.1", "0.2"])),
        max_size=5,
    ),
    st.booleans(),
)
def test_jobs_never_add_up_to_more_than_the_gpu(watts, spans, events_overtake):
    counter = list(itertools.accumulate(watts))
    samples = [sample(t, up=1, energy_joules=joules) for t, joules in enumerate(counter)]
    samples = sorted(
        samples + slices(range(20), "mig", ["4g.40gb", "3g.40gb"]), key=lambda r: r.time_us
    )
    notices, held = [], set()
    for number, (start, length, device) in enumerate(spans):
        end = min(start + length, 185)
        notices += [started(start / 10, str(number), device), stopped(end / 10, str(number))]
        held |= set(range(start, end))
    found = ended(run(notices + samples, is_sorted=events_overtake))
    assert len(found) == len(spans)
    most = sum(watts[tenth // 10 + 1] / 10 for tenth in held)
    joules = sum(values["energy_joules"] for values in found.values())
    seconds = sum(values["gpu_seconds"] for values in found.values())
    assert joules <= most + 1e-3
    assert seconds <= len(held) / 10 + 1e-3
    if all(device == "0" for *_, device in spans):
        assert (joules, seconds) == (approx(most, abs=1e-3), approx(len(held) / 10, abs=1e-3))
