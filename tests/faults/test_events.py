"""Tests how bursts are merged, and how a driver's event is paired with the log's line."""

import math

from hypothesis import given
from hypothesis import strategies as st

from gpustream.faults.bursts import BurstMerger
from gpustream.faults.catalog import fault_event
from gpustream.faults.dedup import WAIT_SECONDS, FaultDeduplicator
from gpustream.faults.driver_events import DriverEventBuffer
from tests.support.records import at, sample, tags


def xid(seconds, code=13, gpu=0):
    return fault_event(at(seconds), tags(gpu), "xid", str(code), {})


def test_ten_a_second_pass_and_the_rest_follow_as_one():
    bursts = BurstMerger()
    passed = [event for n in range(500) for event in bursts.add(xid(n / 1000), now=7)]
    assert [event.values["count"] for event in passed] == [1] * 10
    assert bursts.add(xid(0.6, code=79), 7) == [xid(0.6, code=79)]
    assert bursts.add(xid(0.6, gpu=1), 7) == [xid(0.6, gpu=1)]
    assert (bursts.due(), bursts.take(7.9)) == (8, [])
    assert [event.values["count"] for event in bursts.take(8)] == [490]


def test_a_backlog_read_at_once_is_no_burst():
    bursts = BurstMerger()
    assert all(bursts.add(xid(n), now=7) == [xid(n)] for n in range(50))


@given(
    st.lists(st.tuples(st.sampled_from([0, 0, 0, 0.001, 0.4]), st.integers(13, 14)), max_size=99)
)
def test_merging_loses_no_count_and_repeats_no_identity(steps):
    bursts, out, now = BurstMerger(), [], 0
    for pause, code in steps:
        now += pause
        out += bursts.add(xid(now, code), now) + bursts.take(now)
    out += bursts.take(math.inf)
    assert sum(event.values["count"] for event in out) == len(steps)
    assert len({(event.time_us, event.tags["code"]) for event in out}) == len(out)


def gate_with_a_log():
    deduplicator = FaultDeduplicator()
    deduplicator.logs = 1
    return deduplicator, DriverEventBuffer(deduplicator)


def test_with_no_log_nothing_waits():
    assert DriverEventBuffer(FaultDeduplicator()).add_records([xid(0)], 5) == [xid(0)]


def test_the_drivers_event_waits_for_the_logs_line_and_samples_do_not():
    deduplicator, buffer = gate_with_a_log()
    assert buffer.add_records([xid(0, 48), xid(0, 63), sample(0, up=1)], 5) == [sample(0, up=1)]
    assert deduplicator.is_news_from_log(xid(0.1, 48), 5.1)
    assert buffer.due() == 5 + WAIT_SECONDS
    assert buffer.add_records([], buffer.due()) == [xid(0, 63)]


def test_a_late_line_is_a_duplicate_but_a_later_one_is_a_new_fault():
    deduplicator, buffer = gate_with_a_log()
    assert buffer.add_records([xid(0), xid(0, gpu=1)], 0) + buffer.add_records([], 1) == [
        xid(0),
        xid(0, gpu=1),
    ]
    assert not deduplicator.is_news_from_log(xid(2), 2)
    assert deduplicator.is_news_from_log(xid(2), 2)
    assert deduplicator.is_news_from_log(xid(60, gpu=1), 60)


def test_the_end_of_a_reset_is_a_duplicate_of_its_failure():
    deduplicator, buffer = gate_with_a_log()
    assert deduplicator.is_news_from_log(fault_event(0, tags(), "gpu_reset", "failed", {}), 0)
    assert (
        buffer.add_records([fault_event(0, tags(), "gpu_reset", "ended", {})], 0) + buffer.flush(0)
        == []
    )
