"""Runs each fault of `sink_chaos` once."""

from tests.system import sink_chaos


def test_nothing_is_lost_and_nobody_is_paged_twice(tmp_path):
    sink_chaos.run(tmp_path, len(sink_chaos.KINDS), seed=1)
