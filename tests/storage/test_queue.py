from hypothesis import given
from hypothesis import strategies as st

from gpustream.storage.queue import Queue
from gpustream.storage.store import Position, Store
from gpustream.timings import Timings
from tests.support.queues import take
from tests.support.records import alert, event, sample

MAKERS = {"sample": lambda time: sample(time, up=1), "event": event, "alert": alert}


def drain(queue):
    records = []
    while batch := take(queue):
        queue.settle(len(batch), 0)
        records += batch
    return records


def test_samples_wait_for_a_batch_and_alerts_overtake_them():
    queue = Queue(1 << 20)
    assert queue.due(1.0) is None
    queue.put([sample(0, up=1)], 1, now=50.0)
    assert queue.due(1.0) == 51.0
    queue.put([event(1), sample(2, up=1), alert(3)], 2, now=50.5)
    assert queue.due(1.0) < 50
    assert drain(queue) == [event(1), alert(3), sample(0, up=1), sample(2, up=1)]


def test_the_oldest_samples_go_first_and_alerts_last():
    queue = Queue(4096)
    for time, kind in enumerate(["alert", "event"] + ["sample"] * 50):
        queue.put([MAKERS[kind](time)], time + 1, 0)
        queue.drop_overflow()
    kept = queue.counts.queued - 2
    assert 0 < kept < 50
    assert drain(queue) == [alert(0), event(1), *(sample(t, up=1) for t in range(52 - kept, 52))]

    for time, kind in enumerate(["alert"] + ["event", "sample"] * 50):
        queue.put([MAKERS[kind](time)], time + 1, 0)
        queue.drop_overflow()
    first, *rest = drain(queue)
    assert (first, rest[-1]) == (alert(0), event(99))


def test_nothing_else_is_dropped_for_samples_that_are_being_written():
    queue = Queue(2048)
    queue.put([sample(time, up=1) for time in range(100)], 1, 0)
    take(queue)
    queue.put([event(0), alert(0)], 2, 0)
    assert queue.drop_overflow() == 0


def test_a_lane_that_is_held_lets_the_other_go():
    queue = Queue(1 << 20)
    queue.put([alert(0), sample(0, up=1)], 1, now=50.0)
    assert take(queue, 50.0) == [alert(0)]
    queue.settle()
    queue.alerts.held_until = 55.0
    assert queue.due(1.0) == 51.0
    assert take(queue, 51.0) == [sample(0, up=1)]
    queue.settle(1, 0)
    assert queue.due(1.0) == 55.0


@given(
    st.lists(
        st.lists(st.sampled_from(list(MAKERS)), max_size=8) | st.tuples(*[st.integers(0, 9)] * 2)
    )
)
def test_the_counts_balance_and_order_holds(steps):
    queue, clock, out, batch = Queue(3000), iter(range(10**6)), [], []
    for step in steps:
        if isinstance(step, list):
            queue.put([MAKERS[kind](next(clock)) for kind in step], 1, 0)
            queue.drop_overflow()
        elif batch:
            written = min(step[0], len(batch))
            queue.settle(written, min(step[1], len(batch) - written))
            out, batch = out + batch[:written], []
        else:
            batch = take(queue)
    queue.settle(0, 0)
    counts, queued = queue.counts, queue.counts.queued
    assert counts.received == counts.written + queued + counts.dropped + counts.rejected
    assert counts.written == len(out)
    rest = drain(queue)
    assert (len(rest), queue.size) == (queued, 0)
    for is_sample in (True, False):
        times = [r.time_us for r in out + rest if (r.kind == "sample") is is_sample]
        assert times == sorted(set(times))


async def test_a_position_is_safe_once_every_sink_is_past_it():
    store, safe = Store(None, Timings()), []
    fast, slow = Queue(1 << 20), Queue(1 << 20)
    store.use([fast, slow])
    for position, records in enumerate([[sample(0, up=1)], [alert(1)], []]):
        store.commit([(fast, records), (slow, records)], Position(position, safe.append), 0)
    drain(fast)
    slow.settle(len(take(slow)), 0)
    store.on_progress()
    assert safe == [], "the alert has overtaken the sample"
    drain(slow)
    store.on_progress()
    assert safe == [0, 1, 2]
