"""Lists the default rules for what the `rdma` source reads, with their diagnoses.

A port counts only once it has been seen active, which leaves out uncabled and spare ports.
"""

from gpustream.alerts.conditions.diagnosis import Diagnosis, DiagnosisRule, Evidence
from gpustream.alerts.rules import Rule
from gpustream.records import Severity

_HOUR_US = 3_600_000_000
# After a boot, a port waits for its link and then for the subnet manager.
_START_UP_SECONDS, _DOWN_SECONDS = 300, 10
_DROPS_AN_HOUR = 3
# This many errors of one kind within an hour raise `port_errors`.
_ERRORS_AN_HOUR = {
    "port_integrity_errors": 1,
    "port_buffer_overruns": 1,
    "port_recoveries": 5,
    "port_symbol_errors": 120,
    "port_rx_errors": 600,
}
_WHY_DOWN = {
    0: "has vanished, with its device",
    2: "has a link, but the subnet manager has not configured it",
    3: "has a link, but the subnet manager has not activated it",
}
_LOST = ("any:pcie_error", "any:gpu_lost", "any:xid/79", "any:gpu_missing")


def _port_down(seen: Evidence) -> Diagnosis | None:
    is_active = int(seen.values["port_active"])
    if seen.values.get("port_state") == 0 and "port_down" not in seen.state.best:
        # Only a port that has been active is reported as vanished, perhaps under a new name.
        seen.baselines.of(seen.state, 1, with_peers=False)
    if is_active >= seen.baselines.of(seen.state, is_active, with_peers=False).value:
        return None
    what = _WHY_DOWN.get(int(seen.values.get("port_state", 1)), "is down")
    severity: Severity = "warning" if seen.state.tags.get("role") == "other" else "critical"
    wait = _DOWN_SECONDS if seen.rule_state.was_healthy else None
    return Diagnosis(f"{_name(seen)} {what}", severity, "none", "port_active", wait, True)


def _port_flapping(seen: Evidence) -> Diagnosis | None:
    """Count the drops by the counter, and by the port's state, as the counter can be full."""
    was_active, is_active = _note_activity(seen)
    counted = _rise(seen, "port_link_downs")
    # A rise while the port was down already belongs to the drop that has been counted.
    drops = max(counted, int(not is_active)) if was_active else 0
    if _total_of_the_hour(seen, drops) < _DROPS_AN_HOUR:
        return None
    message = f"{_name(seen)} has lost its link {_DROPS_AN_HOUR} times or more within an hour"
    return Diagnosis(message, "warning", "none", "port_active")


def _port_errors(seen: Evidence) -> Diagnosis | None:
    """Add up each counter's rise as a share of its limit."""
    was_active, is_active = _note_activity(seen)
    shares = {name: _rise(seen, name) / limit for name, limit in _ERRORS_AN_HOUR.items()}
    # A link that goes down or comes up makes errors as it does so.
    if _rise(seen, "port_link_downs", "errors/") or not (was_active and is_active):
        shares = dict.fromkeys(shares, 0.0)
    worst = max(shares, key=shares.__getitem__)
    if _total_of_the_hour(seen, sum(shares.values())) < 0.999:
        return None
    message = f"{_name(seen)} has had too many errors within an hour, mostly {worst}"
    return Diagnosis(seen.rule_state.finding or message, "warning", "none", "port_active")


def _port_slow(seen: Evidence) -> Diagnosis | None:
    rate = int(seen.values["port_rate_gbps"])
    # Only ports that serve GPUs are alike. One for storage may well be slower.
    usual = seen.baselines.of(seen.state, rate, seen.state.tags.get("role") == "compute")
    if rate >= usual.value:
        return None
    whose = "used to run" if usual.is_own else "the node's other ports run"
    message = f"{_name(seen)} runs at {rate} Gb/s, but {whose} at {usual.value}"
    return Diagnosis(message, "warning", "none", "port_rate_gbps", can_be_accepted=True)


def _note_activity(seen: Evidence) -> tuple[bool, bool]:
    """Return whether the port was active in the last sample, and whether it is in this one."""
    was_active, is_active = seen.rule_state.was_active, bool(seen.values["port_active"])
    seen.rule_state.was_active = is_active
    return was_active, is_active


def _name(seen: Evidence) -> str:
    tags = seen.state.tags
    served = f", which serves GPU {tags['serves_index']}," if "serves_index" in tags else ""
    return f"the port {tags['id']}{served}"


def _rise(seen: Evidence, field: str, prefix: str = "") -> int:
    """Return how much a counter has risen since the last sample. A fall means it was zeroed."""
    if not isinstance(count := seen.values.get(field), int):
        return 0
    counts = seen.state.last_counts
    before, counts[prefix + field] = counts.get(prefix + field, count), count
    return max(count - before, 0)


def _total_of_the_hour(seen: Evidence, amount: float) -> float:
    """Add an amount to the rule's window of the last hour, and return all that is in it."""
    state, now = seen.rule_state, seen.rule_state.compared_us
    window = [entry for entry in state.growth or () if entry[0] > now - _HOUR_US]
    if amount and window and now - window[-1][0] < _HOUR_US // 60:
        window[-1] = window[-1][0], window[-1][1] + amount
    elif amount:
        window.append((now, amount))
    state.growth = window or None
    return sum(amount for _, amount in window)


WINDOWED_RULES = ("port_flapping", "port_errors")
"""These rules remember the last hour, which a restart of the agent must not wipe."""
# fmt: off
RDMA_SOURCE_RULES = (
    DiagnosisRule(name="port_down", diagnose=_port_down, any_of=("port_active",), on="port",
                  for_=_START_UP_SECONDS, keep_for=30),
    DiagnosisRule(name="port_flapping", diagnose=_port_flapping, any_of=("port_active",),
                  on="port", unless=("port_down",)),
    DiagnosisRule(name="port_errors", diagnose=_port_errors, any_of=("port_active",), on="port",
                  unless=("port_down", "port_flapping")),
    DiagnosisRule(name="port_slow", diagnose=_port_slow, any_of=("port_rate_gbps",), on="port",
                  for_=30, unless=("port_down", "port_flapping")),
    # A port above several GPUs counts for each of them, so the first alert stands for all.
    Rule(name="aer_fatal", field="aer_fatal_errors", entity=("pcie",), increase=1, within=3600,
         message="a fatal PCIe error was counted on the way to this GPU",
         unless=(*_LOST, "any:aer_fatal")),
    Rule(name="host_memory", field="host_memory_uncorrectable_errors", entity=("node",), increase=1,
         within=3600, until="reset", severity="critical", action="contact_support",
         message="the host's own memory has had an uncorrectable error"),
)
# fmt: on
