from collections import Counter

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpustream
import gpustream.plugin
from gpustream.watch.history import SampleHistory
from tests.standins.nvml import uuid
from tests.support.records import sample
from tests.support.waiting import PATIENCE, until


def identities(samples):
    return [(sample.tags["id"], sample.time_us) for sample in samples]


def test_every_public_name_exists():
    for module in (gpustream, gpustream.plugin):
        assert all(getattr(module, name) for name in module.__all__)


async def test_field_groups():
    async with gpustream.connect("simulated") as gpus:
        groups = gpus.field_groups
        made = groups.create("heat", ["dcgm_fi_dev_gpu_temp", 155, "RDC_FI_GPU_TEMP"])
        assert made.members == ("temperature_celsius", "power_watts")
        assert groups.get("heat") == made
        assert groups.list() == list(groups) == [made]
        with pytest.raises(gpustream.DuplicateName, match="'heat' exists already"):
            groups.create("heat", ["up"])
        with pytest.raises(gpustream.DuplicateName, match="meaning of its own"):
            groups.create("default", ["up"])
        with pytest.raises(gpustream.UnknownName, match="did you mean 'power_watts'"):
            groups.create("typo", ["power_wats"])
        with pytest.raises(gpustream.UnknownName, match="did you mean 'heat'"):
            groups.get("heta")
        with pytest.raises(ValueError, match="no field"):
            groups.create("empty", [])
        assert len(groups) == 1

        async with gpus.watch("heat", interval=0.01) as watch:
            groups.delete("heat")
            assert "heat" not in groups
            watch.since_last_call()
            await watch.wait_new()
            assert list(watch.latest()[0].values) == ["up", "temperature_celsius", "power_watts"]
        with pytest.raises(gpustream.UnknownName):
            groups.delete("heat")


async def test_entity_groups_take_indexes_uuids_and_addresses(nvml):
    async with gpustream.connect("nvml") as gpus:
        groups = gpus.entity_groups
        for name, members in {
            "index": [2, "0"],
            "uuid": [uuid(2).upper(), uuid(0).removeprefix("GPU-")],
            "address": ["00000000:1C:00.0", "1a:00"],
        }.items():
            assert groups.create(name, members).members == (uuid(2), uuid(0))
        with pytest.raises(gpustream.UnknownName, match="no GPU '3'; this node has 0"):
            groups.create("absent", [3])
        async with gpus.watch("power_watts", gpus=groups.get("uuid")) as watch:
            assert [sample.tags["index"] for sample in watch.latest()] == ["0", "2"]
    assert nvml.gpus[1].power.calls == 0


async def test_since_last_call_gives_every_poll_exactly_once(nvml):
    async with gpustream.connect("nvml") as gpus:
        seen = []
        async with gpus.watch("power_watts", gpus=0, interval=0.01) as watch:
            # Any number of polls may be on their way, but after a lost one this never catches up.
            with anyio.fail_after(PATIENCE):
                while len(seen) < max(30, polls := nvml.gpus[0].power.calls):
                    await watch.wait_new()
                    seen += watch.since_last_call()
                    assert watch.since_last_call() == []
        assert seen == watch.since()
        assert len(set(identities(seen))) == len(seen)
    assert len(seen) == polls


async def test_watches_share_a_poll_but_not_fields_pace_or_cursor(nvml):
    async with gpustream.connect("nvml") as gpus:
        fast = await gpus.watch("power_watts", gpus=0, interval=0.02)
        slow = await gpus.watch(["power_watts", "sm_clock_mhz"], gpus=0, interval=0.07)
        twin = await gpus.watch("power_watts", gpus=0, interval=0.02)
        for watch in (slow, twin):
            watch.since_last_call()
        await until(lambda: slow.statistics().samples > 8)
        # Polls may be on their way, but watches that did not share them would never catch up.
        await until(lambda: nvml.gpus[0].power.calls < fast.statistics().samples + 8)
        fast_samples, slow_samples = fast.since_last_call(), slow.since_last_call()

        assert set(identities(slow_samples)) < set(identities(fast_samples))
        assert set(identities(twin.since_last_call())) <= set(identities(fast_samples))
        assert {tuple(sample.values) for sample in fast_samples} == {("up", "power_watts")}
        assert all("sm_clock_mhz" in sample.values for sample in slow_samples)
        assert nvml.gpus[0].sm_clock.calls < nvml.gpus[0].power.calls

        fast.unwatch()
        twin.unwatch()
        slow.since_last_call()
        await slow.wait_new()
        assert fast.since_last_call() == []


async def test_polling_stops_with_the_last_watch(nvml):
    async with gpustream.connect("nvml") as gpus:
        async with gpus.watch("power_watts", interval=0.01):
            pass
        async with gpus.watch("sm_clock_mhz", interval=0.01) as other:
            calls = nvml.gpus[0].power.calls
            await until(lambda: other.statistics().samples > 30)
    assert nvml.gpus[0].power.calls == calls


async def test_update_keeps_the_history_and_the_cursor():
    async with gpustream.connect("simulated") as gpus:
        watch = await gpus.watch("power_watts", gpus=[0], interval=3600)
        await watch.update(fields="sm_clock_mhz", gpus=[1], interval=0.01)
        await until(lambda: watch.statistics().samples > 3)
        first, *later = watch.since_last_call()
        assert (first.tags["index"], list(first.values)) == ("0", ["up", "power_watts"])
        assert {(s.tags["index"], *s.values) for s in later} == {("1", "up", "sm_clock_mhz")}

        with pytest.raises(ValueError, match="interval"):
            await watch.update(keep_samples=5, interval=0)
        assert watch.statistics().keep_samples is None
        await watch.update(keep_samples=2)
        assert watch.statistics().kept == 1 + 2


async def test_what_expires_unread_is_counted():
    async with gpustream.connect("simulated") as gpus:
        watch = await gpus.watch("up", gpus=[0, 1], interval=0.01, keep_samples=3)
        await until(lambda: watch.statistics().samples >= 20)
        samples = watch.since_last_call()
        statistics = watch.statistics()
    assert len(samples) == statistics.kept == 6
    assert samples.missed == statistics.missed == statistics.samples + statistics.skipped - 6
    assert statistics.read_seconds > 0


async def test_latest_outlives_the_history():
    async with gpustream.connect("simulated") as gpus:
        watch = await gpus.watch(interval=3600, keep_age=0.001)
        await until(lambda: watch.statistics().kept == 0)
        assert len(watch.latest()) == 8
    assert watch.latest() == []
    assert len(watch.statistics().gpus) == 8


async def test_a_watch_entered_twice_runs_until_the_outer_block_ends():
    async with gpustream.connect("simulated") as gpus:
        async with gpus.watch() as watch:
            async with watch:
                pass
            assert len(watch.latest()) == 8
        assert watch.latest() == []


async def test_a_closed_watch_wakes_whoever_waits():
    async with gpustream.connect("simulated") as gpus:
        watch = await gpus.watch(interval=3600)
        watch.since_last_call()

        async def wait():
            with pytest.raises(gpustream.WatchClosed):
                await watch.wait_new()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait)
            await anyio.wait_all_tasks_blocked()
            watch.unwatch()
    with pytest.raises(gpustream.GpustreamError):
        await gpus.watch()


async def test_the_callers_exception_comes_back_as_it_was():
    with pytest.raises(KeyError):
        async with gpustream.connect("simulated"):
            raise KeyError


async def test_an_unknown_driver():
    with pytest.raises(gpustream.UnknownName, match="did you mean 'nvml'"):
        async with gpustream.connect("nvlm"):
            pass


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 2, "read"]), st.integers(0, 4))),
    st.none() | st.integers(1, 10),
    st.none() | st.integers(1, 5),
)
def test_each_sample_is_returned_once_or_counted_as_missed(steps, keep_age, keep_samples):
    history, now, cursor, unread = SampleHistory(keep_age, keep_samples), 0, 0, []
    added = Counter()
    for number, (step, wait) in enumerate([*steps, ("read", 0)]):
        now += wait
        if step != "read":
            record = sample(number, gpu=step, up=1)
            history.add([record], now)
            added[step] += 1
            unread.append((record, now, step, added[step]))
            continue
        expected = [
            record
            for record, arrived, gpu, rank in unread
            if (keep_age is None or now - arrived <= keep_age)
            and (keep_samples is None or added[gpu] - rank < keep_samples)
        ]
        samples = history.since(cursor, now)
        assert (samples, samples.missed) == (expected, len(unread) - len(expected))
        cursor, unread = samples.cursor, []
