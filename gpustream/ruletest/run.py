"""Runs one test through a pipeline's transforms, in record time, and compares the alerts."""

from typing import NamedTuple

from gpustream.config.model import PipelineConfig
from gpustream.records import Record
from gpustream.ruletest import inputs
from gpustream.ruletest.cases import Case, Expected
from gpustream.runtime.chain import TransformChain
from gpustream.runtime.steps import Advance, Finish
from gpustream.units import microseconds
from gpustream.watch.selectors import names_gpu


class Result(NamedTuple):
    """This holds a test's alerts, and how they differ from those that were expected."""

    alerts: list[Record]
    unexpected: list[Record]
    missing: list[Expected]


def run(case: Case, pipeline: PipelineConfig) -> Result:
    """Run one test on a pipeline whose transforms have not yet seen any record.

    Raise GpustreamError if the test's input cannot be used.
    """
    watched = [source.fields() for source in pipeline.sources]
    fields = None if None in watched else {"up"}.union(*filter(None, watched))
    chain = TransformChain(pipeline.transforms)
    hosts = {pipeline.host: None}
    output: list[Record] = []
    now_us = inputs.START_US
    for record in inputs.records(case, pipeline.host, fields):
        passed = []
        if record.time_us > now_us:
            now_us = record.time_us
            passed = chain.process([], Advance(dict.fromkeys(hosts, now_us - 1)))
        hosts[record.tags["host"]] = None
        passed += chain.process([record.with_tags(pipeline.tags)])
        output += (emitted for emitted in passed if emitted.kind == "alert")
    end_us = max(now_us, inputs.START_US + microseconds(case.until or 0))
    output += chain.process([], Advance(dict.fromkeys(hosts, end_us)))
    output += chain.process([], Finish())
    alerts = [record for record in output if record.kind == "alert"]
    pairs = _pair(case.expect, alerts)
    unexpected = [alert for at, alert in enumerate(alerts) if at not in pairs]
    missing = [wanted for at, wanted in enumerate(case.expect) if at not in pairs.values()]
    return Result(alerts, unexpected, missing)


def _pair(expected: tuple[Expected, ...], alerts: list[Record]) -> dict[int, int]:
    """Pair as many alerts with expectations as possible. Return each paired alert's expectation.

    Both are given by position. An earlier pair is moved if need be, so that a vague expectation
    never takes the only alert that fits an exact one.
    """
    fitting = [
        [at for at, alert in enumerate(alerts) if _fits(wanted, alert)] for wanted in expected
    ]
    pairs: dict[int, int] = {}

    def place(number: int, tried: set[int]) -> bool:
        for at in sorted(fitting[number], key=pairs.__contains__):
            if at not in tried:
                tried.add(at)
                if at not in pairs or place(pairs[at], tried):
                    pairs[at] = number
                    return True
        return False

    for number in range(len(expected)):
        place(number, set())
    return pairs


def _fits(expected: Expected, alert: Record) -> bool:
    """Return whether an alert has everything that the expectation names."""
    facts = {**alert.tags, **alert.values}
    for name, wanted in vars(expected).items():
        if wanted is None:
            continue
        if name == "at":
            # Records that would have the same time are moved apart by microseconds, so this is
            # compared only to the millisecond.
            fits = abs(alert.time_us - inputs.START_US - microseconds(wanted)) < 1000
        elif name == "gpu":
            fits = wanted == alert.tags["id"] or names_gpu(wanted, alert.tags)
        elif name == "message":
            fits = wanted in str(facts.get(name, ""))
        else:
            fits = facts.get(name) == wanted
        if not fits:
            return False
    return True
