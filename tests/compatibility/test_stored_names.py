"""A transform's saved state is found by `stored_as`, so that its class can be renamed."""

import pytest

from gpustream import plugin
from gpustream.config import registry
from tests.support.records import sample
from tests.support.scripted import Recorder, Script, make

RELEASED_NAMES = {
    "rate": "Rate",
    "derivative": "Derivative",
    "threshold": "Threshold",
    "health": "Health",
    "jobs": "Jobs",
    "cycle": "Cycle",
    "aggregate": "Aggregate",
    "filter": "Filter",
}


class Counter(plugin.Transform):
    total = 0

    def process(self, records):
        self.total += len(records)
        return records

    def snapshot(self):
        return self.total

    def restore(self, snapshot):
        self.total = snapshot


class RenamedCounter(Counter):
    stored_as = "Counter"


class OtherCounter(RenamedCounter):
    pass


async def count_one_more(transform_class, state_dir):
    counter = transform_class(plugin.TransformOptions(name="counter"))
    source = Script([sample(0, up=1)])
    await make(source, Recorder(), transforms=[counter], state_dir=state_dir).run()
    return counter.total


@pytest.mark.parametrize(
    ("before", "after"), [(Counter, RenamedCounter), (RenamedCounter, Counter)]
)
async def test_a_renamed_class_keeps_its_state(tmp_path, before, after):
    assert await count_one_more(before, tmp_path) == 1
    assert await count_one_more(after, tmp_path) == 2


async def test_a_subclass_does_not_take_up_the_state_of_its_parent(tmp_path):
    assert await count_one_more(RenamedCounter, tmp_path) == 1
    assert await count_one_more(OtherCounter, tmp_path) == 1


@pytest.mark.parametrize(("type_name", "stored_as"), RELEASED_NAMES.items())
def test_built_in_transforms_keep_their_released_names(type_name, stored_as):
    assert registry.find("transforms", type_name).stored_as == stored_as
