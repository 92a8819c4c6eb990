"""A heartbeat's place among a queue's alerts."""

import math

from hypothesis import given
from hypothesis import strategies as st

from gpustream.storage.queue import Queue
from tests.support.fleet import agents_alert, beat
from tests.support.records import event


def write_once(queue):
    """Return the next batch, in the order of priority that a delivery has."""
    if heartbeats := queue.next_heartbeats(100):
        queue.heartbeats.remove(heartbeats)
        return heartbeats
    lanes = [queue.alerts, queue.events] if queue.can_merge(math.inf, 100) else [queue.next_lane()]
    queue.settle(written=len(batch := queue.take(lanes, 2)))
    return batch


@given(st.lists(st.sampled_from(["alert", "event", "n1", "n2", "write"]), max_size=40))
def test_a_heartbeat_is_sent_between_the_alerts_that_it_came_between(steps):
    queue, given_records, written = Queue(1 << 20), [], []
    for commit, step in enumerate(steps):
        if step == "write":
            written += write_once(queue)
            continue
        made = {"alert": agents_alert("n1", str(commit)), "event": event(commit)}
        given_records.append(record := made.get(step) or beat(step))
        queue.put([record], commit, now=0)
    before_the_end = len(written)
    while batch := write_once(queue):
        written += batch
    order = {id(record): number for number, record in enumerate(given_records)}
    places = [order[id(record)] for record in written if record.kind != "event"]
    assert places == sorted(places) and queue.counts.queued == 0 and not queue.heartbeats
    assert queue.counts.written == steps.count("alert") + steps.count("event")
    for host in {"n1", "n2"}.intersection(steps):
        beats = [r for r in given_records if r.kind == "heartbeat" and r.tags["host"] == host]
        assert any(record is beats[-1] for record in written)
        assert sum(any(r is each for each in beats) for r in written[before_the_end:]) <= 1
