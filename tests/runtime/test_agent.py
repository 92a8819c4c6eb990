"""The runner and the delivery layer, between scripted sources and sinks."""

import math
import time

import anyio
import pytest

from gpustream import GpustreamError, plugin
from gpustream.backoff import Backoff
from gpustream.records import Record
from gpustream.sinks.base import BufferOptions
from gpustream.storage.queue import Counts
from tests.support.records import alert, at, event, sample, tags, transform
from tests.support.scripted import Recorder, Script, make, refuse, running, stall
from tests.support.waiting import until


def batches(count, size=1):
    return [[sample(n * size + i, up=1) for i in range(size)] for n in range(count)]


@pytest.fixture(autouse=True)
def _short_pauses(timings):
    timings.sink_backoff = Backoff(0.001, 0.01)
    timings.sink_relapse_log = 0.01


@pytest.mark.parametrize("trouble", [refuse, stall])
async def test_a_dead_sink_holds_up_nothing_and_catches_up(trouble, caplog):
    source, healthy = Script(*batches(20), ends=False), Recorder(flush_interval=0)
    dead = Recorder("dead", trouble, flush_interval=0, timeout=0.02)
    async with running(make(source, dead, healthy)):
        await until(lambda: len(healthy.records) == 20 and dead.calls.count("write") > 5)
        assert source.safe == []
        dead.trouble = None
        await until(lambda: dead.records == healthy.records)
    assert source.safe[-1] == 0
    assert dead.calls[:4] == ["open", "write", "close", "open"]
    assert caplog.text.count("will keep trying") == 1


async def test_a_second_outage_is_logged_too(caplog):
    async def flapping(records):
        if sink.calls.count("write") != 2:
            await refuse(records)

    sink = Recorder(trouble=flapping, flush_interval=0)
    async with running(make(Script([alert(0), sample(0, up=1)], ends=False), sink)):
        await until(lambda: sink.calls.count("write") > 20)
        assert caplog.text.count("will keep trying") == 2
        sink.trouble = None


async def test_an_alert_does_not_wait_for_the_batch_and_a_stop_flushes_it():
    sink = Recorder(flush_interval=3600)
    async with running(make(Script([sample(0, up=1)], [alert(1)], ends=False), sink)):
        await until(lambda: sink.records)
        assert sink.records == [alert(1)]
    assert sink.records == [alert(1), sample(0, up=1)]


async def test_a_rejection_is_narrowed_to_its_records_even_through_an_outage():
    [records] = batches(1, 300)
    poison = [records[0], records[177]]

    async def picky(batch):
        if len(sink.calls) % 7 == 0:
            raise plugin.Retry("busy")
        if any(record in poison for record in batch):
            raise plugin.Rejected("no")

    agent = make(Script(records), sink := Recorder(trouble=picky))
    await agent.run()
    assert sink.records == [record for record in records if record not in poison]
    assert agent.counts() == {"sink": Counts(received=300, written=298, rejected=2)}


async def test_an_alert_does_not_wait_for_rejections_to_be_narrowed():
    narrowing = anyio.Event()

    class Late(Script):
        async def read(self):
            if len(self.batches) == 1:
                await narrowing.wait()
            return await super().read()

    async def no_samples(records):
        narrowing.set()
        if records[0].kind == "sample":
            raise plugin.Rejected("no")
        writes_before_it.append(sink.calls.count("write"))

    writes_before_it, sink = [], Recorder(trouble=no_samples, flush_interval=0)
    await make(Late(*batches(1, 300), [alert(0)]), sink).run()
    assert sink.records == [alert(0)]
    assert writes_before_it[0] < 10 < 300 < sink.calls.count("write")


async def test_a_server_that_asks_for_a_pause_gets_it_even_at_a_stop(timings):
    timings.drain = 0.3

    async def busy(records):
        raise plugin.Retry("busy", after=3600)

    patient, other = Recorder("patient", busy), Recorder("other", refuse)
    async with running(make(Script([alert(0)], ends=False), patient, other)):
        await until(lambda: other.calls.count("write") > 5)
    assert patient.calls == ["open", "write", "close"]


async def test_a_batch_too_large_for_the_deadline_is_split():
    async def slow_link(batch):
        if len(batch) > 100:
            await anyio.sleep_forever()

    [records] = batches(1, 300)
    await make(Script(records), sink := Recorder(trouble=slow_link, timeout=0.01)).run()
    assert sink.records == records


async def test_a_live_source_never_waits_and_the_loss_is_counted(timings, caplog):
    timings.drain = 0.05
    timings.tick = 3600  # A tick would add the alert about the loss before the records are counted.
    source = Script([alert(0)], *batches(200), ends=False)
    sink = Recorder(trouble=refuse, buffer=BufferOptions(max_size=4096))
    async with running(make(source, sink)) as agent:
        await until(lambda: agent.counts()["sink"].received == 201)
    counts = agent.counts()["sink"]
    assert counts.dropped > 150
    assert counts.dropped + counts.queued == 202, "the last is the alert that tells of it"
    assert caplog.text.count("is full") == 1
    assert (
        f"{counts.dropped:,} dropped, 0 rejected and {counts.queued:,} left unsent" in caplog.text
    )


async def test_a_recording_waits_rather_than_drops():
    source = Script(*batches(50, 10), live=False)
    sink = Recorder(trouble=refuse, buffer=BufferOptions(max_size=4096))
    async with running(make(source, sink)):
        await until(lambda: sink.calls.count("write") > 5)
        assert len(source.batches) > 40
        sink.trouble = None
        await until(lambda: len(sink.records) == 500)
    assert sink.records == batches(1, 500)[0]


async def test_each_sink_gets_its_own_selection():
    records = [sample(0, x=1.0), event(1, "info"), alert(2, "warning"), sample(3, x=3.0), alert(4)]
    sinks = [
        Recorder("all"),
        Recorder("serious", min_severity="critical"),
        Recorder("events", records=("event",)),
        Recorder(
            "means", records=("sample",), transforms=[transform("{type: aggregate, every: 1m}")]
        ),
    ]
    await make(Script(records, live=False), *sinks).run()
    assert [len(sink.records) for sink in sinks] == [5, 3, 1, 1]
    assert sinks[3].records == [sample(60, x=2.0)]


async def test_tags_are_added_where_they_are_lacking():
    own = Record("sample", 1, tags(rack="own"), {"up": 1})
    await make(Script([own]), sink := Recorder(), tags={"rack": "r1", "row": "b"}).run()
    assert sink.records[0].tags == tags(rack="own", row="b")


async def test_the_clock_moves_time_for_a_live_source_that_is_silent():
    start = time.time_ns() // 1000 - 10**7
    counts = [Record("sample", start + n, tags(), {"x": n}) for n in (0, 1)]
    rule = transform("{type: threshold, rules: [{name: r, field: x, increase: 1, within: 2s}]}")
    sink = Recorder(records=("alert",))
    async with running(make(Script(counts, ends=False), sink, transforms=[rule])):
        await until(lambda: len(sink.records) == 2)
    assert sink.records[1].time_us == start + 2_000_001


def quiet_rule(within):
    rule = f"{{name: r, field: pcie_replays, increase: 1, within: {within}}}"
    return transform(f"{{type: threshold, rules: [{rule}]}}")


async def test_a_stall_does_not_resolve_what_the_backlog_keeps_firing():
    class Stalled(Script):
        async def read(self):
            if len(self.batches) == 2:  # They are filled now, so that a slow start cannot age them.
                start = time.time_ns() // 1000
                counts = [
                    Record("sample", start + n * 50_000, tags(), {"pcie_replays": n})
                    for n in range(28)
                ]
                self.batches = [counts[:2], counts[2:]]
            if len(self.batches) == 1:
                time.sleep(1.4)  # noqa: ASYNC251
                await anyio.sleep(0.05)  # the clock ticks before the backlog is read
            return await super().read()

    sink = Recorder(records=("alert",))
    await make(Stalled([], []), sink, transforms=[quiet_rule("200ms")]).run()
    assert [record.values["state"] for record in sink.records] == ["firing"]


@pytest.mark.parametrize("place", ["in the trunk", "under the sink"])
@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_a_rule_after_aggregate_waits_for_the_window(place, size):
    # GPU 0 grows in each window, but GPU 1 has moved time past its end before it is given out.
    records = [sample(t, 0, pcie_replays=t) for t in range(3, 63, 10)]
    records += [sample(t, 1, up=1) for t in range(90)]
    records.sort(key=lambda record: record.time_us)
    means, rule = transform("{type: aggregate, every: 10s}"), quiet_rule("11s")
    trunk, own = ([means, rule], []) if place == "in the trunk" else ([means], [rule])
    source = Script(*(records[n : n + size] for n in range(0, len(records), size)), live=False)
    await make(source, sink := Recorder(transforms=own, records=("alert",)), transforms=trunk).run()
    assert [record.time_us for record in sink.records] == [at(20), at(71)]


async def test_a_recording_moves_time_up_to_its_last_microsecond_only_at_its_end():
    first = [sample(0, pcie_replays=0), sample(1, pcie_replays=1), sample(3, gpu=1, up=1)]
    second = [sample(3, pcie_replays=2), sample(5, gpu=1, up=1)]
    sink = Recorder(records=("alert",))
    await make(Script(first, second, live=False), sink, transforms=[quiet_rule("2s")]).run()
    assert [record.time_us for record in sink.records] == [at(1), at(5)]


async def test_a_failed_source_ends_the_run_after_a_flush():
    agent = make(Script([sample(0, up=1)], OSError("broken")), sink := Recorder())
    with pytest.raises(GpustreamError, match="script: OSError: broken"):
        await agent.run()
    assert sink.records == [sample(0, up=1)]


async def test_a_plugins_mistakes_do_not_spread(caplog):
    class Faulty(plugin.Transform):
        def process(self, records):
            if records[0].kind == "alert":
                return records
            if records[0].values["up"] == 0:
                raise ZeroDivisionError
            return [records[0].with_values(records[0].values | {"x": math.nan}), object()]

    source = Script([sample(0, up=1), sample(1, up=[1])], [sample(2, up=0)])
    faulty = Faulty(plugin.TransformOptions(name="faulty"))
    await make(source, sink := Recorder(), transforms=[faulty]).run()
    assert sink.records[-2:] == [sample(0, up=1), sample(2, up=0)]
    assert {r.tags["id"] for r in sink.records[:-2]} == {"source/script", "transform/faulty"}
    assert "script: made a bad record" in caplog.text
    assert "faulty: made a bad record" in caplog.text


async def test_a_view_sees_the_present():
    class Look(plugin.View):
        current = None

        async def serve(self, current):
            self.current = current
            await anyio.sleep_forever()

    view, brief = Look(plugin.ViewOptions(name="a")), Look(plugin.ViewOptions(stale_after=1e-9))
    source = Script(
        [sample(0, up=1, x=1), sample(0, gpu=1, up=1, x=2), alert(0), alert(0, alert_id="a2")],
        [sample(1, up=1, y=3), sample(1, gpu=1, up=0), alert(1, state="resolved")],
    )
    await make(source, view, brief).run()
    assert view.current.samples() == [sample(1, up=1, x=1, y=3), sample(1, gpu=1, up=0)]
    assert view.current.alerts() == [alert(0, alert_id="a2")]
    assert brief.current.samples() == []
