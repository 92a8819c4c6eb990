"""What each fault means: how bad it is, whose doing, and what to do next.

The codes and actions in xid.csv follow NVIDIA's Xid catalog, and those in sxid.csv its Fabric
Manager guide. Causes, severities and all of others.csv are model-labelled.
"""

import csv
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gpustream.records import Action, Record, Severity, Value

_TITLES = {"xid": "Xid", "sxid": "SXid"}


class FaultInfo(NamedTuple):
    summary: str
    cause: str
    """hardware, driver, app or info."""
    severity: Severity
    action: Action


UNKNOWN = FaultInfo("unknown code", "driver", "warning", "none")


@cache
def table() -> dict[str, dict[str, FaultInfo]]:
    """By event and code."""
    events: dict[str, dict[str, FaultInfo]] = {}
    for name in ("xid", "sxid", "others"):
        with Path(__file__).with_name(f"{name}.csv").open(encoding="utf-8", newline="") as file:
            rows: list[Any] = list(csv.DictReader(file))
        for row in rows:
            events.setdefault(row.get("event", name), {})[row["code"]] = FaultInfo(
                row["short_name"], row["cause_class"], row["severity"], row["action"]
            )
    return events


def event_names() -> list[str]:
    own = "boot", "clear", "clock_step", "release", "resume", "restart", "job_start", "job_stop"
    return [*table(), *own, "log_overrun", "inventory", "jobs_uncounted"]


def fault_info(event: str, code: str) -> FaultInfo:
    return table().get(event, {}).get(code, UNKNOWN)


def is_mended_by_a_start(event: str, code: str, started: str) -> bool:
    """Whether the event `started`, with the code `started`, shows that this fault is over."""
    if started == "gpu":
        # amdsmi still lists a GPU that did not wake, so to have attached it proves nothing.
        has_not_started = event == "init_failed" and code != "resume"
        return has_not_started or (event, code) == ("pcie_error", "link_down")
    # Loading the driver initialises every GPU again, but that brings none back to the bus.
    is_lasting = code in ("gpu_lost", "uvm_fatal")
    return event in ("driver_mismatch", "driver_error", "init_failed") and not is_lasting


def as_stated(known: FaultInfo, word: str) -> FaultInfo:
    """By the driver's own Fatal or Nonfatal."""
    if word != "Fatal":
        return known._replace(severity="warning", action="none")
    if known.severity == "critical":
        return known
    return known._replace(severity="critical", action="reset_gpu")


def as_info(event: Record, message: str, action: Action = "none") -> Record:
    """Return a copy of a fault's event that raises no alert. `message` says why it need not."""
    values = event.values | {"message": message, "action": action}
    return Record("event", event.time_us, event.tags | {"severity": "info"}, values)


def fault_event(
    time_us: int,
    tags: dict[str, str],
    event: str,
    code: str,
    values: dict[str, Value],
    stated: FaultInfo | None = None,
) -> Record:
    """`stated` is for a fault whose own text says more than its code does."""
    summary, _, severity, action = stated or fault_info(event, code)
    message = f"{_TITLES[event]} {code}: {summary}" if event in _TITLES else summary
    kind = {"event": event, "code": code} if code else {"event": event}
    usual: dict[str, Value] = {"message": message, "action": action, "count": 1}
    return Record("event", time_us, tags | kind | {"severity": severity}, usual | values)
