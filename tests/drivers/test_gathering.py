"""Quick polls that reach the agent a few at a time."""

from contextlib import asynccontextmanager

import anyio
import pytest

from gpustream.pipeline import config
from gpustream.watch.engine import Want
from gpustream.watch.feed import Feed
from gpustream.watch.pool import open_pool
from tests.support.agent import write_pipeline
from tests.support.waiting import PATIENCE, until

POWER = Want(None, ("power_watts",), 0.02)


@asynccontextmanager
async def gathering():
    async with open_pool("n1") as pool:
        pool.let_gather(True)
        yield Feed(engines := await pool.open("nvml"), [POWER]), engines


async def until_batches(feed, has_the_size):
    """Three in a row, which a busy machine would hardly make by chance."""
    sizes = [None] * 3
    with anyio.fail_after(PATIENCE):
        while not all(size and has_the_size(size) for size in sizes[-3:]):
            sizes.append(sum(one.tags["index"] == "0" for one in await feed.take()))


async def test_polls_gather_unless_a_program_watches_too(nvml):
    async with gathering() as (feed, engines):
        await until_batches(feed, lambda polls: polls > 5)
        program = Feed(engines, ())
        program.feeds_pipeline = False
        engines[0].subscribe(program, [POWER])
        await until_batches(feed, lambda polls: polls == 1)


async def test_what_has_gathered_is_not_kept_by_a_poll_that_hangs(nvml):
    async with gathering() as (feed, _):
        await until(lambda: nvml.gpus[2].power.calls > 20)
        for gpu in nvml.gpus:
            gpu.blocked.value = 1
        records = []
        await until(lambda: records.extend(feed.take_nowait()) or not records[-1].values["up"])
        given = [one for one in records if one.values["up"] and one.tags["index"] == "2"]
        assert 0 <= nvml.gpus[2].power.calls - len(given) <= 1, "but for the call that hangs"


@pytest.mark.parametrize(
    ("sinks", "expected"),
    [
        ([{"type": "file", "path": "out"}], True),
        ([{"type": "file", "path": "out"}, {"type": "stdout"}], False),
        ([{"type": "prometheus"}], False),
    ],
)
def test_only_sinks_that_batch_let_polls_gather(tmp_path, sinks, expected):
    path = write_pipeline(tmp_path, sources=[{"type": "simulated"}], sinks=sinks)
    assert config.load(path).is_unhurried is expected
