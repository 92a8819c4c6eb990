"""The commit point with a disk behind it, and sources that fail."""

import asyncio
import sqlite3
import threading
import time

import anyio
import pytest

from gpustream import node
from gpustream.backoff import Backoff
from gpustream.faults.catalog import fault_event
from gpustream.records import Record
from gpustream.runtime.checkpoint import Checkpointer
from gpustream.storage.database import Database
from gpustream.storage.spool.files import SpoolFiles
from tests.support.records import alert, sample, tags, transform
from tests.support.scripted import Recorder, Script, make, refuse, running, stall
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def _short_pauses(timings):
    timings.tick = 0.01
    timings.save_interval = 0.02
    timings.disk_probation = 0.1
    timings.source_backoff = Backoff(0.01, 30)
    timings.source_probation = 0.05


def xid(code):
    return fault_event(time.time_ns() // 1000, tags(), "xid", str(code), {})


def monitor(folder, *batches, ends=True, **options):
    sink = Recorder(records=("alert",), **options)
    health = [transform("{type: health}")]
    return make(Script(*batches, ends=ends), sink, transforms=health, state_dir=folder), sink


def story(sink):
    return [(r.tags["rule"], r.values.get("reason", "firing")) for r in sink.records]


async def test_a_reboot_resolves_what_fired_before_it(tmp_path, monkeypatch):
    agent, before = monitor(tmp_path, [xid(79)])
    await agent.run()
    monkeypatch.setattr(node, "boot_id", lambda: "another")
    monkeypatch.setattr(node, "boot_time_us", lambda: time.time_ns() // 1000)
    agent, after = monitor(tmp_path)
    await agent.run()
    assert story(before) + story(after) == [("xid", "firing"), ("xid", "reset")]
    assert agent.operations.alert_history() == before.records + after.records


async def test_no_sink_sees_an_alert_before_the_disk_has_it(tmp_path, monkeypatch, timings):
    timings.alert_waits_for_disk = 60
    written, write = {}, Database.write

    def slowly(self, changes):
        time.sleep(0.05)
        write(self, changes)
        written.update(changes)

    async def look(records):
        assert b"xid/48" in written["transform/health"]
        [file] = (tmp_path / "spool/sink").glob("*.urgent")
        assert written[f"spool/sink/{file.name}"]
        assert b"firing" in file.read_bytes()

    monkeypatch.setattr(Database, "write", slowly)
    agent, sink = monitor(tmp_path, [xid(48)], trouble=look)
    await agent.run()
    assert sink.calls == ["open", "write", "close"]


async def test_a_busy_disk_gets_the_time_that_the_sinks_have_left_at_a_stop(
    tmp_path, monkeypatch, timings
):
    timings.drain = 60
    monkeypatch.setattr("gpustream.runtime.agent._LAST_SAVE_SECONDS", 0.01)
    write, unfinished = Database.write, []

    def slowly(self, changes):
        unfinished.append(changes)
        time.sleep(0.2)
        write(self, changes)
        unfinished.pop()

    monkeypatch.setattr(Database, "write", slowly)
    await monitor(tmp_path, [xid(48)])[0].run()
    assert unfinished == []


async def test_no_sink_sees_a_window_before_the_disk_knows_that_it_is_closed(
    tmp_path, monkeypatch, timings
):
    timings.alert_waits_for_disk = 60
    written, write, known = {}, Database.write, []

    def slowly(self, changes):
        time.sleep(0.05)
        write(self, changes)
        written.update(changes)

    async def look(records):
        known.append(b"222.0" in written.get("transform/aggregate", b""))

    monkeypatch.setattr(Database, "write", slowly)
    source = Script([sample(1, power_watts=111.0), sample(75, power_watts=222.0)], ends=False)
    sink, means = (
        Recorder(trouble=look, flush_interval=0),
        transform("{type: aggregate, every: 1m}"),
    )
    timings.tick = 3600
    async with running(make(source, sink, transforms=[means], state_dir=tmp_path)):
        await until(lambda: known)
    assert (known[0], sink.records[0].values) == (True, {"power_watts": 111.0})


async def test_a_nearly_full_disk_is_nothing_to_a_sink_without_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(SpoolFiles, "require_room", lambda *_: pytest.fail("it asked for room"))
    agent, sink = monitor(tmp_path, [xid(48), sample(0, up=1)])
    await agent.run()
    assert story(sink) == [("xid", "firing")]


async def test_a_disk_that_hangs_holds_up_no_alert(tmp_path, monkeypatch):
    freed = threading.Event()
    monkeypatch.setattr(Database, "write", lambda self, changes: freed.wait())
    agent, sink = monitor(tmp_path, [xid(48)], ends=False)
    async with running(agent):
        await until(lambda: sink.records)
        freed.set()


async def test_a_full_disk_is_a_warning_and_is_caught_up_with(tmp_path, monkeypatch):
    def full(self, changes):
        raise sqlite3.OperationalError("database or disk is full")

    agent, sink = monitor(tmp_path, [xid(48)], ends=False)
    async with running(agent):
        with monkeypatch.context() as patch:
            patch.setattr(Database, "write", full)
            await until(lambda: len(sink.records) == 2)
        await until(lambda: len(sink.records) == 3)
    assert story(sink)[1:] == [("storage_down", "firing"), ("storage_down", "recovered")]
    agent, sink = monitor(tmp_path, [xid(48)])
    await agent.run()
    assert (sink.records, agent.pipeline.alerts()[0].values["count"]) == ([], 2)


async def test_a_nearly_full_disk_is_one_warning_though_the_sink_keeps_up(tmp_path, monkeypatch):
    def nearly_full(self, margin=1.0):
        looks.append(margin)
        raise OSError("nearly full")

    looks, sink = [], Recorder(flush_interval=0)
    monkeypatch.setattr(SpoolFiles, "require_room", nearly_full)
    agent = make(Script([sample(0, up=1)], ends=False), sink, state_dir=tmp_path)
    async with running(agent):
        await until(lambda: len(sink.records) >= 2 and len(looks) > 30)
    assert [r.values["state"] for r in sink.records if r.kind == "alert"] == ["firing"]


async def test_samples_are_written_to_disk_only_if_their_sink_is_late(
    tmp_path, monkeypatch, timings
):
    async def poll():
        skipped.append(100)
        await source.push(sample(len(skipped), up=1))

    loop, skipped, source, sink = asyncio.get_running_loop(), [], Script(ends=False), Recorder()
    monkeypatch.setattr(loop, "time", lambda: time.monotonic() + sum(skipped))
    timings.save_interval = 90
    timings.idle_save_interval = 10_000
    timings.drain = 0.01
    timings.tick = 10_000
    agent = make(source, sink, state_dir=tmp_path)
    monkeypatch.setattr(Checkpointer, "is_due", lambda self: False)
    async with running(agent):
        await agent.started.wait()
        await anyio.wait_all_tasks_blocked()  # or the first save would find the first sample
        for _ in range(3):
            await poll()
            await until(lambda: len(sink.records) == len(skipped))
        assert not (tmp_path / "spool").exists()
        sink.trouble = stall
        await poll()
        skipped.append(90)
        await until(lambda: list(tmp_path.glob("spool/sink/*.samples")))


async def test_a_sample_waits_only_if_another_may_join_it(monkeypatch):
    async def note(records):
        batches.append([record.time_us for record in records])

    loop, now, batches = asyncio.get_running_loop(), 0, []
    monkeypatch.setattr(loop, "time", lambda: time.monotonic() + now)
    polls = {second: sample(second, up=1) for second in (0, 300, 600, 1600, 1700, 2500)}
    agent = make(source := Script(ends=False), Recorder(trouble=note, flush_interval=1000))
    async with running(agent):
        await agent.started.wait()
        for now, record in polls.items():
            await source.push(record)
            if now in (600, 1600, 2500):
                await until(lambda last=record.time_us: batches and batches[-1][-1] == last)
    assert list(map(len, batches)) == [3, 1, 2]


async def test_a_state_that_can_only_be_read_late_is_not_lost(tmp_path):
    await monitor(tmp_path, [xid(79)])[0].run()
    (lock := tmp_path / "lock").unlink()
    lock.mkdir()
    agent, sink = monitor(tmp_path, [xid(48)], ends=False)
    async with running(agent):
        await until(lambda: len(sink.records) == 2)
        assert "before the start is unknown" in agent.operations.blind_spots()[0]
        lock.rmdir()
        await until(lambda: len(sink.records) == 3)
    agent, sink = monitor(tmp_path)
    await agent.run()
    assert (sink.records, {a.tags["code"] for a in agent.pipeline.alerts()}) == ([], {"48", "79"})


async def test_a_state_from_the_future_blinds_no_rule(tmp_path):
    def failed(hours, flag):
        return Record(
            "sample",
            time.time_ns() // 1000 + hours * 3600 * 10**6,
            tags(),
            {"row_remap_failed": flag},
        )

    await monitor(tmp_path, [failed(8, 0)])[0].run()
    agent, sink = monitor(tmp_path, ends=False)
    async with running(agent):
        await until(lambda: sink.calls)
        await agent.pipeline.config.sources[0].push(failed(0, 1))
    assert story(sink) == [("row_remap_failed", "firing")]


async def test_what_a_sink_took_of_a_batch_is_not_sent_again(tmp_path, timings):
    timings.drain = 0.01
    alerts = [alert(n, alert_id=f"a{n}") for n in range(3)]

    async def only_one(records):
        if first.records:
            await refuse(records)

    first, second = Recorder(trouble=only_one), Recorder()
    first.most_at_once = 1
    async with running(make(Script(alerts, ends=False), first, state_dir=tmp_path)):
        await until(lambda: first.calls.count("write") > 1)
    await make(Script(), second, state_dir=tmp_path).run()
    assert first.records + second.records == alerts


async def test_a_source_that_fails_is_opened_again_where_it_was():
    class Flaky(Script):
        async def open(self, context):
            positions.append(context.position)

    positions, sink = [], Recorder(flush_interval=0)
    flaky = Flaky([sample(0, up=1)], OSError("once"), OSError("twice"), ends=False, name="flaky")
    async with running(make([flaky, Script(ends=False)], sink)):
        await until(lambda: len(sink.records) == 3)
    assert positions == [None, 2, 2]
    firing, resolved = (record for record in sink.records if record.kind == "alert")
    assert firing.values["message"] == "flaky: OSError: once"
    assert (firing.tags["id"], resolved.values["reason"]) == ("flaky", "recovered")
