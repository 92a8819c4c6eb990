"""Calls that block, and driver processes that crash or freeze."""

import os
import signal
import subprocess
import time
from itertools import pairwise

import anyio
import psutil
import pytest

import gpustream
from gpustream.backoff import Backoff
from gpustream.drivers import supervisor
from gpustream.watch.engine import WatchRequest
from gpustream.watch.feed import Feed
from tests.standins import nvml as codes
from tests.support.agent import driver_processes
from tests.support.waiting import eventually, until


def ups(watch):
    return [sample.values["up"] for sample in watch.latest()]


def of_gpu(samples, index):
    return [sample for sample in samples if sample.tags["index"] == str(index)]


async def test_a_blocked_gpu_goes_down_while_the_others_keep_reporting(nvml):
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.02) as watch:
        [process] = driver_processes()
        threads = process.num_threads()
        nvml.gpus[1].blocked.value = 1
        await until(lambda: ups(watch) == [1, 0, 1])
        cursor = watch.since().cursor
        await until(lambda: len(of_gpu(watch.since(cursor), 1)) >= 5)
        assert {tuple(s.values.items()) for s in of_gpu(watch.since(cursor), 1)} == {(("up", 0),)}
        assert len(of_gpu(watch.since(cursor), 2)) >= 4

        nvml.gpus[1].blocked.value = 0
        await until(lambda: ups(watch) == [1, 1, 1])
        await until(lambda: process.num_threads() <= threads)
        for index in range(3):
            assert all(a.time_us < b.time_us for a, b in pairwise(of_gpu(watch.since(), index)))


async def test_a_hang_shows_without_waiting_for_the_next_poll(nvml):
    async with gpustream.connect("nvml") as gpus:
        nvml.gpus[0].blocked.value = nvml.gpus[2].blocked.value = 1
        async with gpus.watch(interval=3600) as watch:
            assert ups(watch) == [0, 1, 0]


async def test_what_was_read_before_a_hang_is_not_reported_after_it(nvml):
    gpu = nvml.gpus[0]
    gpu.delay_ms.value = 4200
    async with gpustream.connect("nvml") as gpus:
        watch = await gpus.watch(["sm_clock_mhz", "power_watts"], gpus=0, interval=0.3)
        gpu.delay_ms.value, gpu.sm_clock.value = 0, 345
        await until(lambda: ups(watch) == [1])
    assert {sample.values.get("sm_clock_mhz") for sample in watch.since()} == {None, 345}


@pytest.mark.parametrize("delay_ms", [300, 900])
async def test_a_slow_gpu_is_still_up_and_slows_no_other(nvml, delay_ms):
    nvml.gpus[0].delay_ms.value = delay_ms
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.02) as watch:
        await until(lambda: len(of_gpu(watch.since(), 0)) >= 3)
        samples = watch.since()
    assert all(sample.values["up"] for sample in samples)
    assert len(of_gpu(samples, 1)) > 2 * len(of_gpu(samples, 0))


async def test_a_crash_is_down_until_the_driver_is_back_with_the_same_ids(nvml, caplog):
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.02) as watch:
        ids = [sample.tags["id"] for sample in watch.latest()]
        nvml.node.init.code = codes.NO_DRIVER
        nvml.gpus[0].crash.value = 1
        await until(lambda: sum(s.values == {"up": 0} for s in watch.since()) >= 9)
        nvml.gpus[0].crash.value = 0
        await until(lambda: "driver is not loaded" in caplog.text)

        nvml.node.count.value, nvml.node.removed.value, nvml.node.init.code = 2, 1, 0
        await until(lambda: sum(ups(watch)) == 2)
        up = {sample.tags["id"]: sample.values["up"] for sample in watch.latest()}
    assert up == dict(zip(ids, [0, 1, 1], strict=True))
    assert "the driver process was killed (Aborted)" in caplog.text


async def test_a_watch_stays_with_its_gpu_when_the_indexes_change(nvml):
    async with gpustream.connect("nvml") as gpus, gpus.watch(gpus=[1], interval=0.02) as watch:
        nvml.node.count.value, nvml.node.removed.value = 2, 1
        driver_processes()[0].kill()
        await until(lambda: watch.latest()[0].tags["index"] == "0")
        await watch.update(interval=0.01)
    assert {sample.tags["id"] for sample in watch.since()} == {codes.uuid(1)}


async def test_a_gpu_that_fails_to_open_again_comes_back_under_its_id(nvml):
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.02) as watch:
        nvml.gpus[1].handle.code = codes.UNKNOWN
        driver_processes()[0].kill()
        await until(lambda: ups(watch) == [1, 0, 1])
        nvml.gpus[1].handle.code = 0
        await until(lambda: ups(watch) == [1, 1, 1])
    assert {sample.tags["id"] for sample in of_gpu(watch.since(), 1)} == {codes.uuid(1)}


async def test_a_gpu_that_cannot_say_who_it_is_gives_no_values_as_another(nvml):
    gpu = nvml.gpus[1]
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.02) as watch:
        nvml.node.count.value, nvml.node.removed.value = 2, 1
        gpu.sm_clock.value, gpu.uuid.code, gpu.pci.code = 345, codes.UNKNOWN, codes.UNKNOWN
        driver_processes()[0].kill()
        await until(lambda: nvml.node.init.calls == 2 and 0 < sum(ups(watch)) < 3)
        gpu.uuid.code = gpu.pci.code = 0
        await until(lambda: sum(ups(watch)) == 2)
    its_own = [s for s in watch.since() if s.values.get("sm_clock_mhz") == 345]
    assert {sample.tags["id"] for sample in its_own} == {codes.uuid(1)}


async def test_a_watch_gets_no_other_gpu_while_a_change_of_places_is_on_its_way(nvml):
    late = nvml.gpus[1]
    async with (
        gpustream.connect("nvml") as gpus,
        gpus.watch(gpus=[0], interval=0.02) as watch,
        gpus.watch(gpus=[2], interval=0.02) as last,
    ):
        feed = Feed(gpus.engines, [WatchRequest((codes.uuid(0),), ("up",), 0.02)])
        nvml.node.count.value, nvml.node.removed.value, late.handle.code = 2, 1, codes.UNKNOWN
        driver_processes()[0].kill()
        await until(lambda: last.latest()[0].tags["index"] == "1" and ups(last) == [1])
        cursor = last.since().cursor
        await until(lambda: len(last.since(cursor)) > 5)  # so the plan has reached the child
        calls, late.handle.code = late.gpu_util.calls, 0
        eventually(lambda: late.gpu_util.calls > calls + 3)  # holds up the event loop
        await until(lambda: gpus.engines[0].gpus[0]["id"] == codes.uuid(1))
        cursor = watch.since().cursor
        await until(lambda: len(watch.since(cursor)) > 5)
        fed = [record for record in await feed.take() if record.kind == "sample"]
    assert {sample.tags["id"] for sample in (*watch.since(), *fed)} == {codes.uuid(0)}


async def test_a_slow_watch_gets_a_late_gpu_at_once_and_a_pipeline_its_last_word(nvml):
    nvml.gpus[1].handle.code = codes.UNKNOWN
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=3600) as watch:
        feed = Feed(gpus.engines, [WatchRequest(("1",), ("up",), 3600)])
        fed = await feed.take()
        nvml.gpus[1].handle.code = 0
        await until(lambda: ups(watch) == [1, 1, 1])
        with anyio.fail_after(30):
            fed += await feed.take()
    assert [(sample.tags["id"], sample.values["up"]) for sample in fed] == [("1", 0), ("1", 1)]


def test_a_gpu_that_hangs_at_the_start_costs_no_other_and_its_alert_ends(nvml, start):
    nvml.gpus[1].blocked.value = 1
    agent = start(
        sources=[{"type": "nvml", "interval": "50ms", "gpus": [1, 2]}],
        transforms=[{"type": "threshold", "rules": [{"name": "down", "field": "up", "below": 1}]}],
        sinks=[{"type": "stdout"}],
    )
    agent.wait_for(lambda: agent.records("alert"))
    nvml.gpus[1].blocked.value = 0
    agent.wait_for(lambda: any(r["tags"]["id"] == codes.uuid(1) for r in agent.records()))
    assert agent.stop() == 0
    assert [(a["tags"]["id"], a["values"]["state"]) for a in agent.records("alert")][:2] == [
        ("1", "firing"),
        ("1", "resolved"),
    ]
    samples = agent.records("sample")
    assert all(r["values"]["up"] for r in samples if r["tags"]["index"] == "2")
    assert {tuple(r["values"]) for r in samples if r["tags"]["id"] == "1"} == {("up",)}
    assert nvml.node.init.calls == 1


async def test_a_pause_of_both_processes_is_no_outage(nvml, monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 4.0)
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.02) as watch:
        [process] = driver_processes()
        process.suspend()
        await anyio.sleep(0.1)
        time.sleep(4.1)  # noqa: ASYNC251 - the agent's own pause
        await anyio.sleep(0.1)
        process.resume()
        cursor = watch.since().cursor
        await until(lambda: len(watch.since(cursor)) > 9)
    assert all(sample.values["up"] for sample in watch.since())
    assert nvml.node.init.calls == 1


async def test_a_frozen_process_is_replaced(nvml, monkeypatch):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 2.5)
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.02) as watch:
        [frozen] = driver_processes()
        frozen.suspend()
        await until(lambda: any(sample.values == {"up": 0} for sample in watch.since()))
        await until(lambda: ups(watch) == [1, 1, 1])
        assert not frozen.is_running()


async def test_when_every_watched_gpu_is_unreadable_the_driver_is_opened_again(nvml):
    async with gpustream.connect("nvml") as gpus, gpus.watch(gpus=[0, 1], interval=0.1):
        for gpu in nvml.gpus:
            gpu.power.code = codes.MISMATCH
        await until(lambda: nvml.node.init.calls == 2)


async def test_a_driver_that_hangs_while_opening_is_given_up(nvml, monkeypatch):
    monkeypatch.setattr(supervisor, "OPEN_SECONDS", 1.0)
    nvml.node.blocked.value = 1
    with pytest.raises(gpustream.DriverUnavailable, match="no answer for 1 s"):
        async with gpustream.connect("nvml"):
            pass
    assert not driver_processes()


async def test_nothing_is_left_behind(nvml):
    descriptors = psutil.Process().num_fds()
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.01) as watch:
        nvml.gpus[0].blocked.value = 1
        # A count of calls cannot show the hang, as the call that hangs may already be counted.
        await until(lambda: ups(watch) == [0, 1, 1])
    assert not driver_processes()
    assert psutil.Process().num_fds() <= descriptors  # an earlier test's may have been collected


async def test_nor_when_the_stop_comes_as_the_driver_is_opened_again(nvml, monkeypatch):
    with anyio.CancelScope() as scope:
        async with gpustream.connect("nvml") as gpus:
            monkeypatch.setattr(gpus.engines[0], "on_opened", lambda *_: scope.cancel())
            driver_processes()[0].kill()
            await anyio.sleep_forever()
    assert not driver_processes()


def test_the_driver_process_dies_with_the_agent_even_in_a_call(nvml, start):
    nvml.node.blocked.value = 1
    agent = start(sources=[{"type": "nvml"}], sinks=[{"type": "stdout"}])
    agent.wait_for(lambda: nvml.node.init.calls)
    [child] = driver_processes(agent.process.pid)
    os.kill(agent.process.pid, signal.SIGKILL)
    eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


async def test_a_gpu_that_answers_only_a_new_process_comes_back_with_no_gap_for_others(
    nvml, monkeypatch
):
    monkeypatch.setattr(supervisor, "SECOND_PROCESS_BACKOFF", Backoff(0.3, 600.0))
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.05) as watch:
        [old] = driver_processes()
        nvml.gpus[1].dead_for.value = old.pid
        await until(lambda: ups(watch) == [1, 0, 1])
        await until(lambda: ups(watch) == [1, 1, 1])
        assert old not in driver_processes()
        assert {sample.tags["index"] for sample in watch.since() if not sample.values["up"]} == {
            "1"
        }


async def test_processes_that_cannot_be_killed_do_not_pile_up(nvml, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "SILENCE_SECONDS", 2.0)
    monkeypatch.setattr(supervisor, "_REOPEN_BACKOFF", Backoff(0.1, 0.1))
    with monkeypatch.context() as patch:
        async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.05) as watch:
            patch.setattr(supervisor, "OPEN_SECONDS", 1.0)
            patch.setattr(subprocess.Popen, "kill", lambda self: None)
            nvml.node.blocked.value = 1
            driver_processes()[0].suspend()
            await until(lambda: "cannot be killed" in caplog.text)
            stuck = driver_processes()
            assert (len(stuck), ups(watch)) == (2, [0, 0, 0])
            patch.undo()
            nvml.node.blocked.value = 0
            stuck[0].kill()
            await until(lambda: ups(watch) == [1, 1, 1])
