"""When a copy's sinks are held, because it may have lost its partitions during a freeze."""

import asyncio

from gpustream.runtime.fleet.freezes import FreezeWatch
from tests.support.waiting import until


def test_a_hold_lasts_from_the_moment_of_waking_until_the_ownership_is_known(caplog):
    answers = iter([True, False, True])
    watch = FreezeWatch("kafka", lambda: next(answers))
    watch.check(100)
    assert watch.is_holding(112)
    watch.check(112)
    assert watch.is_holding(113) and "frozen for 12 s" in caplog.text
    watch.check(113)
    assert not watch.is_holding(113)


def test_an_ordinary_rebalance_holds_no_sink():
    watch = FreezeWatch("kafka", lambda: False)
    for now in range(100, 130):
        watch.check(now)
        assert not watch.is_holding(now)


def test_a_hold_lasts_30_seconds_if_the_brokers_never_answer():
    watch, held = FreezeWatch("kafka", lambda: False), []
    for now in (100, *range(112, 200)):
        watch.check(now)
        held += [now] * watch.is_holding(now)
    assert held == list(range(112, 142))


async def test_a_watch_checks_by_itself_until_it_is_stopped():
    checks = []
    watch = FreezeWatch("kafka", lambda: checks.append(None))
    watch.start()
    await until(lambda: len(checks) > 1)
    later = asyncio.get_running_loop().time() + 60
    assert watch.is_holding(later)
    watch.stop()
    assert not watch.is_holding(later)
