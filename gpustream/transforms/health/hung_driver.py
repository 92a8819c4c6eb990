"""Tells a hung driver from a lost GPU, so that one hang pages once and not once for each GPU.

Both look the same in one GPU's samples: `up: 0`. If all the GPUs of a driver went down together,
this raises `driver_hung` on the node, which suppresses their `gpu_lost` alerts. Until that is
known, a down GPU's samples are kept from the rules, or `gpu_lost` would fire first.
"""

from gpustream.alerts.defaults import DEFAULT_RULES, HUNG, NOT_ANSWERING
from gpustream.alerts.engine import RuleEngine
from gpustream.records import Record
from gpustream.transforms.health.sampled_gpus import SampledGpus
from gpustream.units import microseconds


class HungDriver:
    """This evaluates the rule `driver_hung`, whose field no sample has."""

    def __init__(self, engine: RuleEngine) -> None:
        self._engine = engine
        # The decision is made just before `gpu_lost` would fire.
        lost = next(rule for rule in (*engine.rules, *DEFAULT_RULES) if rule.name == "gpu_lost")
        self._lost_after_us = microseconds(lost.for_ or 0)

    def examine(self, sampled: SampledGpus, sample: Record) -> bool:
        """Evaluate the rule on a GPU's sample. Return whether the other rules may see the
        sample."""
        host, gpu, is_down = sample.tags["host"], sample.tags["id"], sample.values.get("up") == 0
        states = self._engine.states
        node = states[host, "node", host]
        hung = node.alerts.get(HUNG.name)
        if hung and not hung.recovery:
            has_returned = sampled.has_returned(gpu, gpus_reported_lost(self._engine, host))
            if has_returned or is_down:
                self._evaluate(sampled, sample.time_us, has_returned)
            return True
        if not is_down:
            if rule_state := node.rule_states.get(HUNG.name):
                rule_state.since_us = None
            return True
        if gpu in (lost := gpus_reported_lost(self._engine, host)):
            return True
        verdict = sampled.verdict(gpu, self._lost_after_us, lost)
        if verdict == "together":
            self._evaluate(sampled, sample.time_us, is_driver_up=False)
        # The GPU's first down sample is let through, since it only starts the wait of `gpu_lost`.
        lost_state = states[sample.series].rule_states.get("gpu_lost")
        return verdict != "too soon" or not lost_state or lost_state.since_us is None

    def _evaluate(self, sampled: SampledGpus, time_us: int, is_driver_up: bool) -> None:
        sample = Record("sample", time_us, sampled.tags, {HUNG.own_field: int(is_driver_up)})
        self._engine.evaluate(HUNG.name, sample)


def gpus_reported_lost(engine: RuleEngine, host: str) -> set[str]:
    """Return the ids of the host's GPUs for which a critical alert says that they do not answer."""
    return {
        alert.tags["id"]
        for state in engine.states.of(host)
        for alert in state.alerts.values()
        if alert.tags["entity"] == "gpu" and alert.tags["severity"] == "critical"
        if alert.fired_us is not None and not alert.names().isdisjoint(NOT_ANSWERING)
    }
