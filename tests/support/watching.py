"""Looking at GPUs through the library, as a program would."""

import gpustream
from tests.support.waiting import until


def merged(samples):
    """By entity and the end of the id: the tags, and each field's newest value."""
    found = {}
    for sample in samples:
        key = sample.tags["entity"], sample.tags["id"].rpartition("-")[2].lstrip("0") or "0"
        found[key] = sample.tags, found.get(key, ({}, {}))[1] | sample.values
    return found


async def survey(driver, fields, waiting_for=(), polls=3, **options):
    """After some polls, and once some sample has had each of the fields in `waiting_for`."""
    async with gpustream.connect(driver) as gpus, gpus.watch(fields, interval=0.2, **options) as w:
        first = w.latest()[0].series
        await until(lambda: sum(sample.series == first for sample in w.since()) >= polls)
        await until(lambda: {name for s in w.since() for name in s.values} >= set(waiting_for))
        return merged(w.since())


def of(watch, entity):
    return [sample for sample in watch.latest() if sample.tags["entity"] == entity]
