from collections import defaultdict
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from gpustream.drivers.inventory import Inventory
from gpustream.drivers.schedule import PollRequest, Schedule

MS = 1_000_000


def request(key, interval_ms, fields=("power",), gpus=("a",)):
    return PollRequest(key, gpus, fields, interval_ms * MS)


def simulate(requests, until_ms, lateness=(0,)):
    """The times in ms at which each request was polled."""
    schedule, now, polls = Schedule(), 0, defaultdict(list)
    schedule.replace(requests)
    for step in range(100_000):
        for key in {r.id for due in schedule.take(now).values() for r in due}:
            polls[key].append(now / MS)
        now += round(schedule.delay(now) * 1e9) + lateness[step % len(lateness)] * MS
        if now >= until_ms * MS:
            return polls
    raise AssertionError("the schedule spins")


@given(st.integers(10, 500), st.lists(st.integers(0, 9), min_size=1))
def test_late_wakeups_never_add_up(interval, lateness):
    [polls] = simulate([request(0, interval)], interval * 100, lateness).values()
    assert [time // interval for time in polls] == list(range(100))


def test_missed_ticks_are_skipped():
    assert simulate([request(0, 100)], 700, lateness=(0, 250, 0, 0, 0))[0] == [
        0,
        100,
        450,
        500,
        600,
    ]


@given(st.lists(st.integers(10, 400), min_size=2, max_size=5))
def test_a_shared_field_is_read_only_at_the_fastest_pace(intervals):
    polls = simulate([request(*pair) for pair in enumerate(intervals)], 8000)
    fastest = min(intervals)
    assert sorted({time for times in polls.values() for time in times}) == [
        *range(0, 8000, fastest)
    ]
    for key, interval in enumerate(intervals):
        assert abs(len(polls[key]) - 8000 / interval) < 2
        assert all(abs(b - a - interval) <= fastest for a, b in pairwise(polls[key]))


def test_requests_that_share_nothing_keep_their_exact_pace():
    requests = [request(0, 300), request(1, 500, fields=("heat",)), request(2, 700, gpus=("b",))]
    assert simulate(requests, 1500) == {
        0: [0, 300, 600, 900, 1200],
        1: [0, 500, 1000],
        2: [0, 700, 1400],
    }


def test_a_newcomer_is_polled_at_once_and_then_joins_the_grid():
    schedule, old, new = Schedule(), request(0, 1000), request(1, 1000)
    schedule.replace([old])
    schedule.take(0)
    schedule.replace([old, new])
    assert schedule.take(990 * MS) == {"a": [new]}
    assert schedule.take(1000 * MS) == {"a": [old]}
    assert schedule.take(2000 * MS) == {"a": [old, new]}
    schedule.replace([])
    assert schedule.delay(2001 * MS) is None


def ids(known, found):
    inventory = Inventory()
    for gpus in (known, found):
        inventory.update(gpus, unattached=[at for at, tags in enumerate(gpus) if not tags])
    return [gpu["id"] for gpu in inventory.gpus]


def test_ids_survive_reopening():
    a, b = {"id": "A", "pci": "1"}, {"id": "B", "pci": "2"}
    assert ids([a, b], [b]) == ["B", "A"], "a GPU that has gone is still listed"
    assert ids([a, b], [a, {}]) == ["A", "B"], "one that cannot say its UUID keeps it"
    assert ids([a, b], [{"pci": "2"}]) == ["B", "A"]
    assert ids([a, {}], [a, b]) == ["A", "B"], "one that can at last takes its place"
    assert ids([a, b], [a, {"id": "C", "pci": "2"}]) == ["A", "C"], "and so does a replacement"
    assert ids([a, {"pci": "2"}], [a, b]) == ["A", "2"], "but not once it was read without"
    assert ids([a, {"pci": "2"}], [a, {}]) == ["A", "2"]
