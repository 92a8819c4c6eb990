"""Jobs that end in unusual ways, the limits on jobs, and what a burst of them costs."""

import json
import sys

import msgspec
import pytest
from pytest import approx

from gpustream.jobs.job_events import MOST_JOBS, job_start, job_stop, job_tags
from gpustream.records import Record
from gpustream.runtime.chain import TransformChain
from tests.jobs.test_lives import HOT, load, of_kind, story
from tests.support.jobs import ended, run, started, stopped
from tests.support.records import at, transform

SLURM, PBS = {"scheduler": "slurm"}, {"scheduler": "pbs"}


def finals(output):
    return [(name, seconds, why) for name, _, seconds, why in story(output) if why]


def exclusive(seconds, job, devices):
    tags = job_tags("n1", job, SLURM)
    return job_start(at(seconds), tags, "command", [devices], is_exclusive=True)


def step(begin, end, job="7"):
    stop = job_stop(at(end), job_tags("n1", job, SLURM), "cgroup", reason="step_ended")
    return [started(begin, job, "0", "cgroup", **SLURM), stop]


def test_a_job_that_has_its_gpu_alone_ends_the_forgotten_one_and_no_other():
    notices = [exclusive(1, "forgotten", "GPU-0"), exclusive(2, "beside", "1")]
    notices += [exclusive(11, "next", "0"), stopped(21, "next")]
    output = run([*load(range(30)), *load(range(30), 1), *notices])
    assert finals(output) == [("forgotten", approx(10), "abandoned"), ("next", 10, "stopped")]
    assert ended(output)["next"]["energy_joules"] == approx(1000)
    assert "shared_seconds" not in ended(output)["next"]


def test_a_bill_says_for_how_long_the_job_shared():
    notices = [started(0, "a"), started(4, "b"), stopped(7, "b"), stopped(10, "a")]
    values = ended(run([*load(range(12)), *notices]))["a"]
    assert (values["shared_seconds"], values["gpu_seconds"]) == (3, 8.5)


def test_steps_are_one_job_that_ends_with_the_last_of_them():
    output = run([*load(range(0, 1500, 5)), *step(10, 20), *step(300, 310), *step(1000, 1010, "8")])
    assert finals(output) == [("7", 300, "stopped")]
    values = ended(output)["7"]
    assert (values["gpu_seconds"], values["energy_joules"]) == (300, approx(2000, abs=500))


def test_a_job_between_steps_is_over_when_another_gets_its_gpu():
    output = run([*load(range(60)), *step(10, 20), *step(30, 35, "8"), *step(40, 45)])
    assert finals(output) == [("7", 10, "stopped"), ("8", 5, "stopped")]


def test_a_pbs_job_is_one_under_its_cgroups_id_and_its_hooks():
    notices = [started(1, "9[0].server", "0", **PBS), started(1, "9[1].server", "1", **PBS)]
    notices += [started(2, "9", "0", "cgroup", **PBS), started(2, "9.2", "1", "cgroup", **PBS)]
    notices += [stopped(8, "9.2", "cgroup"), stopped(11, "9[0].server"), stopped(11, "9[1].server")]
    process = {"host": "n1", "entity": "process", "id": "GPU-1/5", "parent": "GPU-1"}
    notices.append(Record("sample", at(3), process | {"job_id": "9.2"}, {"up": 1}))
    output = run([*load(range(15)), *load(range(15), 1), *notices])
    totals = {name: values["gpu_seconds"] for name, values in ended(output).items()}
    assert totals == {"9[0].server": 10, "9[1].server": 10}
    assert [r.tags["job_id"] for r in output if r.tags["entity"] == "process"] == ["9[1].server"]


def test_a_pbs_job_that_its_cgroup_showed_first_is_not_billed_twice():
    notices = [started(1, "9", "0", "cgroup", **PBS), started(4, "9.server", "0,1", **PBS)]
    notices += [started(6, "9", "0,1", "cgroup", **PBS), stopped(11, "9.server")]
    output = run([*load(range(15)), *load(range(15), 1), *notices])
    totals = {name: values["gpu_seconds"] for name, values in ended(output).items()}
    assert totals == {"9": approx(3), "9.server": approx(14)}


@pytest.mark.parametrize("is_filtered", [True, False])
def test_an_alert_expires_with_a_job_only_if_its_samples_cease_with_it(is_filtered):
    only_anns = [transform("{type: filter, keep: {tags: {user: ann}}}")] * is_filtered
    transforms = [transform("{type: jobs, tag_samples: true}"), *only_anns, transform(HOT)]
    stream = [started(1, "a", user="ann"), stopped(10, "a")]
    output = run([*stream, *load(range(1, 60), temperature_celsius=90.0)], *transforms)
    reasons = [alert.values.get("reason") for alert in of_kind(output, "alert")]
    assert reasons == [None, *["expired"] * is_filtered]


def test_the_limit_on_jobs_raises_one_alert_and_counts_only_those_that_run():
    notices = [started(1, f"j{n}") for n in range(MOST_JOBS + 3)]
    notices += [stopped(2, "j0"), started(3, "late")]
    output = run([*load([0]), *notices], jobs := transform("{type: jobs}"))
    [alert] = of_kind(output, "alert")
    assert (alert.tags["rule"], alert.tags["severity"]) == ("jobs_uncounted", "warning")
    assert "'j1024' is not counted" in alert.values["message"]
    assert [firing.values["count"] for firing in jobs.alerts()] == [3]
    assert story(output)[-1][0] == "late"


def restored(chain):
    state = json.loads(msgspec.json.encode(chain.state()))
    other = TransformChain([jobs := transform("{type: jobs}")])
    other.restore(state, {jobs: [other.key_of(jobs)]})
    return jobs


def test_starts_and_stops_since_the_last_sample_are_stored():
    chain = TransformChain([jobs := transform("{type: jobs}")])
    for record in [*load([0]), started(0.5, "a"), *load([1])]:
        chain.process([record])
    for record in [started(1.2, "b"), started(1.3, "c"), stopped(1.4, "a"), *load([2, 3])]:
        chain.state()
        chain.process([record])
        assert restored(chain).reports(at(3)) == jobs.reports(at(3))


def work_for_a_burst(count):
    """Return the calls made, and the bytes that change in the state, for `count` starts.

    Each is saved, as the agent does before it answers. The clock ticks after every 50, and the save
    after a tick, which has every job, is left out of the bytes. One sample follows them all.
    """
    chain, calls, written, stored = TransformChain([transform("{type: jobs}")]), [0], 0, {}

    def note(*_):
        calls[0] += 1

    chain.process(load([0]))
    before = sys.getprofile()
    sys.setprofile(note)
    try:
        for number in range(count):
            chain.process([started(0.1 + number / 1000, f"j{number}")])
            state = chain.state()
            if number % 50:
                written += sum(len(v) for k, v in state.items() if v != stored.get(k))
            stored = state
            if number % 50 == 49:
                chain.transforms[0].advance(at(0), "n1")
        chain.process(load([1]))
    finally:
        sys.setprofile(before)
    return calls[0], written


def test_the_work_for_a_burst_of_starts_grows_with_their_number_and_no_faster():
    few, many = work_for_a_burst(100), work_for_a_burst(400)
    assert many[0] < 5 * few[0]
    assert many[1] < 5 * few[1]
