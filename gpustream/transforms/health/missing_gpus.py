"""Evaluates the rule `gpu_missing`: the node has fewer GPUs than it should.

There are three kinds of evidence. `expect_gpus` gives a number. An `inventory` event names a GPU
that this machine has had, or that is on its bus, and that the driver does not list. And a GPU that
was unusable when the node rebooted is missing until it gives a sample again.

The GPUs that are known to be missing are kept with the node's other state, so the alert outlasts a
restart. It is on the node, because a missing GPU's index now belongs to another GPU.
"""

from collections.abc import Collection

from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.rules import Rule
from gpustream.alerts.state import Alert, RuleState, SeriesState
from gpustream.records import Record, Value
from gpustream.transforms.health.sampled_gpus import SECOND_US, SampledGpus
from gpustream.units import microseconds

_IDENTITY = ("id", "model", "serial", "pci")
_MOST_NAMED = 8
# After a boot, a GPU that merely gives no sample may still be starting.
_UNCONFIRMED_SECONDS = 90


class MissingGpus:
    """This keeps the list of missing GPUs in the node's state, and fires one alert for all."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        self.rule, self._lifecycle = rule, lifecycle
        self._expected = int(rule.below or 0)

    def note_missing(self, node: SeriesState, gpu_tags: dict[str, str], is_confirmed: bool) -> None:
        """Add a GPU to the missing ones. `is_confirmed` means that its driver does not list it."""
        node.missing[gpu_tags["id"]] = {tag: gpu_tags[tag] for tag in _IDENTITY if tag in gpu_tags}
        node.is_missing_confirmed |= is_confirmed

    def note_sample(self, node: SeriesState, sample: Record) -> None:
        """Take this GPU off the list, and any that it has replaced at the same PCI address."""
        node.missing.pop(sample.tags["id"], None)
        is_new = not self._lifecycle.states[sample.series].is_sampled
        for name, gpu in list(node.missing.items()):
            if gpu.get("pci", "") == sample.tags.get("pci") and (is_new or name == gpu["pci"]):
                del node.missing[name]

    def note_boot(self, node: SeriesState, unusable: list[SeriesState]) -> None:
        """Treat the GPUs that were unusable before a reboot as missing, until each gives a
        sample."""
        for gpu in unusable:
            self.note_missing(node, gpu.tags, is_confirmed=False)
        node.is_missing_confirmed = False
        node.reboot_did_not_help = bool(node.missing) or self.rule.name in node.alerts
        node.rule_states.pop(self.rule.name, None)

    def needs_evaluation(self, node: SeriesState) -> bool:
        """Return False for a node of which nothing is expected or pending, which is the usual
        case."""
        return bool(self._expected or node.missing or node.reboot_did_not_help or node.alerts)

    def evaluate(
        self,
        node: SeriesState,
        sampled: SampledGpus,
        time_us: int,
        lost: Collection[str],
        at_once: bool,
    ) -> None:
        """Fire, update or resolve the alert.

        The GPUs in `lost` have their own alerts, so they do not make this one fire. With `at_once`,
        the rule's `for` is skipped.
        """
        rule, lifecycle, name = self.rule, self._lifecycle, self.rule.name
        alert, rule_state = node.alerts.get(name), node.rule_states.setdefault(name, RuleState())
        accounted_for = () if alert else lost
        present = max(len(sampled.present().union(accounted_for)), sampled.listed)
        absent = [gpu for gpu in node.missing.values() if gpu["id"] not in accounted_for]
        expected = self._expected or present + len(absent)
        if present >= expected:
            rule_state.since_us = None
            if self._expected or not node.missing:
                node.missing, node.reboot_did_not_help = {}, False
            if alert:
                lifecycle.resolve_all(
                    node, [name], time_us, "recovered", "no GPU is missing any more"
                )
            return
        values = self._values(present, expected, absent, node.reboot_did_not_help)
        if alert and alert.values.get("action") == values.get("action"):
            if sampled.has_whole_poll():
                alert.values |= values
                lifecycle.apply_rule_settings(alert)
            lifecycle.renew(node, name, time_us)
            return
        since_us = rule_state.since_us = (
            time_us if rule_state.since_us is None else rule_state.since_us
        )
        is_certain = self._expected or node.is_missing_confirmed
        wait = max(rule.for_ or 0, 0 if is_certain else _UNCONFIRMED_SECONDS)
        if time_us - since_us < microseconds(wait) and not at_once:
            return
        if alert:
            lifecycle.resolve_all(node, [name], time_us, "reset", "the node has rebooted")
        rule_state.since_us, node.tags = None, sampled.tags
        tags = sampled.tags | {"rule": name, "severity": rule.severity or "warning"}
        alert = Alert(tags, {"since_us": since_us} | values, "recovered", time_us, gap_us=SECOND_US)
        alert.can_be_accepted = not self._expected
        lifecycle.begin(node, name, alert, rule.unless)
        # No sample will ever resolve a missing GPU's own alerts, and the index that they show now
        # belongs to another GPU.
        for gpu in (lifecycle.states[tags["host"], "gpu", entry["id"]] for entry in absent):
            keys = [key for key, other in gpu.alerts.items() if other.until == "recovered"]
            lifecycle.resolve_superseded(gpu, keys, time_us)

    def blind_spot(self, node: SeriesState, sampled: SampledGpus | None) -> str | None:
        """Return why the node cannot be called healthy, even if the alert has not fired yet."""
        if self._expected:
            present = len(sampled.present()) if sampled and sampled.is_counted else self._expected
            is_short = present < self._expected
            return f"only {present} of {self._expected} GPUs give samples" if is_short else None
        return f"no sample from {_describe(list(node.missing.values()))}" if node.missing else None

    def _values(
        self, present: int, expected: int, absent: list[dict[str, str]], reboot_did_not_help: bool
    ) -> dict[str, Value]:
        rule, action = self.rule, self.rule.action
        message = f"only {present} of {expected} GPUs are present"
        message += f"; missing: {_describe(absent)}" if absent else ""
        if reboot_did_not_help and action == "reboot_node":
            action, message = "contact_support", f"{message}; a reboot has not helped"
        values: dict[str, Value] = {"message": rule.message or message}
        values |= {"field": rule.own_field, "value": float(present)}
        if absent:
            values["devices"] = ",".join(gpu["id"] for gpu in absent)
        return values | {"action": action} if action else values


def _describe(gpus: list[dict[str, str]]) -> str:
    """Name GPUs as a technician would look for them: by model, serial and PCI address."""
    named = []
    for gpu in gpus[:_MOST_NAMED]:
        words = [gpu.get("model", "the GPU")]
        if "serial" in gpu:
            words.append(f"with serial {gpu['serial']}")
        elif gpu["id"] != gpu.get("pci"):
            words.append(f"with id {gpu['id']}")
        named.append(" ".join(words) + (f" at {gpu['pci']}" if "pci" in gpu else ""))
    return ", ".join([*named, "and more"] if len(gpus) > _MOST_NAMED else named)
