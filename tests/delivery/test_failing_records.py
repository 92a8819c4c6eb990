"""A record that a server always fails holds up no other, and a server that is down loses none."""

import itertools
import random

import anyio
import pytest

from gpustream import GpustreamError, plugin
from gpustream.backoff import Backoff
from gpustream.delivery import pacing
from gpustream.sinks.base import Blocked, DeadLetterOptions, PartlyRejected
from gpustream.storage import set_aside
from gpustream.storage.queue import BATCH_BYTES
from tests.support.agent import json_lines
from tests.support.records import alert, event, sample
from tests.support.scripted import Recorder, Script, make, running, stall
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def _short_pauses(timings):
    timings.sink_backoff = Backoff(0.001, 0.005)
    timings.drain = 0.05
    timings.suspect_write_grace = 0.01


async def answer_500(records):
    raise plugin.Retry("HTTP 500")


async def crash(records):
    raise KeyError("a plugin's mistake")


def failing_on(poison, how=answer_500, most_at_once=None, **options):
    async def trouble(records):
        if any(record in poison for record in records):
            await how(records)

    sink = Recorder(trouble=trouble, flush_interval=0, **options)
    sink.most_at_once = most_at_once
    return sink


def life(name, seconds):
    return alert(seconds, alert_id=name), alert(seconds + 1, state="resolved", alert_id=name)


@pytest.mark.parametrize("how", [answer_500, crash, stall])
@pytest.mark.parametrize("most_at_once", [1, None])
async def test_other_alerts_pass_and_a_resolution_waits_for_its_firing(how, most_at_once):
    first, second, third = life("a", 0), life("b", 2), life("c", 4)
    sink = failing_on(poison := [first[0]], how, most_at_once, timeout=0.02)
    async with running(make(Script([*first, *second, *third], ends=False), sink)) as agent:
        await until(lambda: len(sink.records) == 4)
        assert sorted(sink.records, key=lambda one: one.time_us) == [*second, *third]
        poison.clear()
        await until(lambda: not agent.counts()["sink"].queued)
    for own in (first, second, third):
        assert tuple(record for record in sink.records if record in own) == own


async def test_a_page_passes_a_long_run_of_alerts_that_all_fail():
    poison = [alert(n, alert_id=f"p{n}") for n in range(200)]
    sink = failing_on(poison, most_at_once=1)
    async with running(make(Script([*poison, alert(999)], ends=False), sink)):
        await until(lambda: sink.records)
        assert (sink.records, sink.calls.count("write") < 30) == ([alert(999)], True)


async def test_a_new_alert_ends_the_wait_for_a_record_that_hangs():
    sink, source = failing_on([alert(0)], stall, 1, timeout=0.02), Script([alert(0)], ends=False)
    async with running(make(source, sink)) as agent:
        await until(lambda: sink.calls.count("write") > 1)
        agent.pipeline.sinks.deliveries[0]._caller.pacing._timeout = 3600
        writes = sink.calls.count("write")
        await until(lambda: sink.calls.count("write") > writes)
        await source.push(alert(1, alert_id="new"))
        await until(lambda: sink.records)


@pytest.mark.parametrize("seed", range(5))
async def test_samples_that_always_fail_go_to_the_dead_letters_and_no_other(tmp_path, seed):
    records = [sample(n // 8, gpu=n % 8, up=1) for n in range(400)]
    poison = [*random.Random(seed).sample(records[:-1], 11), records[-1]]
    sink = failing_on(poison, dead_letter=DeadLetterOptions(path=tmp_path / "dead"))
    await (agent := make(Script(records, live=False), sink)).run()
    assert sorted(sink.records, key=records.index) == [one for one in records if one not in poison]
    dead = {(r["time_us"], r["tags"]["id"]) for r in json_lines((tmp_path / "dead").read_text())}
    assert dead == {(one.time_us, one.tags["id"]) for one in poison}
    with pytest.raises(GpustreamError, match="the sink sink did not get 12 records"):
        agent.require_nothing_lost()


@pytest.mark.parametrize("lucky_write", [0, *range(3, 9)])
async def test_a_server_that_is_down_loses_nothing_however_long(timings, lucky_write):
    """One write that gets through can have a record set aside, but not given up."""

    async def all_but_once(records):
        if sink.calls.count("write") != lucky_write:
            await answer_500(records)

    timings.give_up_record_after = 0
    records, sink = [alert(0, alert_id="a"), alert(1, alert_id="b")], Recorder(trouble=all_but_once)
    sink.most_at_once = 1
    async with running(make(Script(records, ends=False), sink)) as agent:
        await until(lambda: sink.calls.count("write") > 50)
        sink.trouble = None
        await until(lambda: not agent.counts()["sink"].queued)
    assert sorted(sink.records, key=records.index) == records


async def test_a_record_is_given_up_in_the_end_and_its_resolution_is_sent(timings):
    timings.give_up_record_after = 0.05
    source = Script(list(first := life("a", 0)), ends=False)
    sink = failing_on([first[0]], most_at_once=1)
    async with running(make(source, sink)) as agent:
        await agent.started.wait()
        while first[1] not in sink.records:
            await source.push(sample(len(sink.calls), up=1))
            await anyio.sleep(0.005)
    assert (first[0] in sink.records, agent.counts()["sink"].rejected) == (False, 1)


async def test_records_that_hang_do_not_starve_the_others():
    async def hang(records):
        hangs.append(len(sink.records))
        await stall(records)

    hangs, events = [], [event(n) for n in range(300)]
    sink = failing_on(events[:3], hang, 1, timeout=0.05)
    async with running(make(Script(events, ends=False), sink)):
        await until(lambda: len(sink.records) == 297)
    assert len(hangs) < 100, "each attempt at one of the three was followed by only one other write"


async def test_what_is_set_aside_is_bounded(monkeypatch):
    monkeypatch.setattr(set_aside, "MOST_RECORDS", 5)
    records = [sample(n, up=1) for n in range(61)]
    sink = failing_on(records[1::2])
    async with running(make(Script(records, ends=False), sink)) as agent:
        await until(lambda: len([one for one in sink.records if one.kind == "sample"]) == 31)
        await until(lambda: agent.counts()["sink"].rejected >= 25)


async def test_what_is_set_aside_outlives_a_restart(tmp_path):
    first = life("a", 0)
    sink = failing_on([first[0]], most_at_once=1)
    agent = make(Script([*first, alert(5)], ends=False), sink, state_dir=tmp_path)
    async with running(agent):
        await until(lambda: agent.counts()["sink"].written)
    await make(Script(), again := Recorder(), state_dir=tmp_path).run()
    assert sink.records + again.records == [alert(5), *first]


async def test_a_position_is_not_safe_while_its_record_is_set_aside():
    sink = failing_on(poison := [sample(0, up=1)])
    source = Script([sample(0, up=1)], [sample(1, up=1)], ends=False)
    async with running(make(source, sink)) as agent:
        await until(lambda: agent.counts()["sink"].written)
        assert source.safe == []
        poison.clear()
        await until(lambda: source.safe == [1, 0])


async def test_a_server_that_is_slower_than_the_deadline_gets_everything():
    async def slowly(records):
        await anyio.sleep(0.05)

    sink = Recorder(trouble=slowly, timeout=0.04)
    await make(Script([*life("a", 0), sample(0, up=1)]), sink).run()
    assert len(sink.records) == 3


async def test_a_new_alert_overtakes_a_backlog_of_events():
    sink = Recorder()
    sink.most_at_once = 1
    await make(Script([*map(event, range(100)), alert(100)]), sink).run()
    assert sink.records == [alert(100), *map(event, range(100))]


async def test_events_that_are_blocked_hold_up_no_alert():
    async def no_events(records):
        if any(record.kind == "event" for record in records):
            raise Blocked("no such topic")

    sink = Recorder(trouble=no_events)
    async with running(make(Script([event(0), alert(1)], ends=False), sink)) as agent:
        await until(lambda: sink.records and agent.pipeline.sinks.running[0].problem())
    assert sink.records == [alert(1)]


async def test_a_server_that_names_the_bad_records_is_asked_once():
    async def all_but_one(records):
        raise PartlyRejected("no", [1])

    sink = Recorder(trouble=all_but_one)
    await (agent := make(Script([sample(n, up=1) for n in range(9)]), sink)).run()
    counts = agent.counts()["sink"]
    assert (sink.calls.count("write"), counts.written, counts.rejected) == (1, 8, 1)


@pytest.mark.parametrize("has_state", [False, True])
async def test_batches_grow_for_a_server_that_is_slow_to_answer(monkeypatch, tmp_path, has_state):
    async def note(records):
        sizes.append(len(records))

    monkeypatch.setattr(pacing, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(pacing, "_QUICK_SECONDS", 0)
    sizes, clock, text = [], itertools.count(), "x" * 4000
    batches = [[sample(next(clock), name=text) for _ in range(1500)] for _ in range(2)]
    sink = Recorder(trouble=note, timeout=600)
    await make(Script(*batches, live=False), sink, state_dir=tmp_path if has_state else None).run()
    assert sink.records == batches[0] + batches[1]
    assert sizes[0] * len(text) <= BATCH_BYTES < max(sizes) * len(text) / 3


async def test_a_page_is_the_first_thing_tried_after_one_of_several_alerts_hangs():
    poison = [alert(n, alert_id=f"p{n}") for n in range(3)]
    sink = failing_on(poison, stall, 1, timeout=0.05)

    async def note(records):
        tried.extend(records)
        await trouble(records)

    tried, trouble, sink.trouble = [], sink.trouble, note
    async with running(make(Script([*poison, alert(9)], ends=False), sink)):
        await until(lambda: sink.records)
    assert tried[:2] == [poison[0], alert(9)]


async def test_a_page_that_went_out_of_turn_is_not_repeated_after_a_restart(tmp_path):
    poison = [alert(n, alert_id=f"p{n}") for n in range(3)]
    first, second = failing_on(poison, most_at_once=1), Recorder()
    async with running(make(Script([*poison, alert(9)], ends=False), first, state_dir=tmp_path)):
        await until(lambda: first.records)
    await make(Script(), second, state_dir=tmp_path).run()
    assert (first.records, sorted(second.records, key=poison.index)) == ([alert(9)], poison)


async def test_a_fault_that_is_back_does_not_overtake_a_resolution_that_fails_briefly():
    async def five_times(records):
        if 2 <= sink.calls.count("write") <= 6:
            await answer_500(records)

    records, sink = [*life("a", 0), alert(5, alert_id="b")], Recorder(trouble=five_times)
    sink.most_at_once = 1
    await make(Script(records), sink).run()
    assert sink.records == records


async def test_a_record_that_is_withdrawn_during_a_pause_is_not_written_out_of_turn():
    async def ask_for_a_pause(records):
        if delivery.queue.counts.queued > 1:
            raise plugin.Retry("HTTP 429", after=0.2)

    sink = failing_on(
        alerts := [alert(0, alert_id="a"), alert(1, alert_id="b")], ask_for_a_pause, 1
    )
    async with running(make(source := Script(ends=False), sink)) as agent:
        [delivery] = agent.pipeline.sinks.deliveries
        await source.push(*alerts)
        await until(lambda: delivery._next_out_of_turn)
        agent.pipeline.sinks.withdraw({alerts[0].tags["host"]})
        await source.push(later := alert(2, alert_id="c"))
        await until(lambda: later in sink.records)
    assert sink.records == [later]
