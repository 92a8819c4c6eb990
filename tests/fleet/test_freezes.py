"""When a copy's sinks must wait, because it may have lost its partitions during a freeze."""

import pytest

from gpustream.runtime.fleet.freezes import FreezeWatch


@pytest.fixture
def watch():
    watch = FreezeWatch()
    watch.note_running(100, is_ownership_known=True)
    return watch


def test_the_sinks_wait_from_the_moment_of_waking_until_the_ownership_is_known(watch):
    assert watch.must_sinks_wait(112)
    watch.note_running(112, is_ownership_known=False)
    assert watch.must_sinks_wait(113)
    watch.note_running(113, is_ownership_known=True)
    assert not watch.must_sinks_wait(113)


def test_they_do_not_wait_in_an_ordinary_rebalance(watch):
    for now in range(101, 130):
        watch.note_running(now, is_ownership_known=False)
        assert not watch.must_sinks_wait(now)


def test_they_wait_for_30_seconds_at_most_if_the_source_fails(watch):
    watch.note_running(112, is_ownership_known=False)
    watch.stop()
    assert watch.must_sinks_wait(141) and not watch.must_sinks_wait(142)


def test_the_time_without_a_connection_is_no_freeze(watch):
    watch.stop()
    watch.note_running(200, is_ownership_known=False)
    assert not watch.must_sinks_wait(200)
