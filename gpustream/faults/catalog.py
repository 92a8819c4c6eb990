"""Says what each fault means: its severity, its likely cause, and the action that it calls for.

The codes in xid.csv, and most of their actions, come from NVIDIA's Xid catalog. The codes in
sxid.csv come from its Fabric Manager guide. A language model assigned every cause and severity, the
other actions, and all of others.csv. docs/reference/faults.md lists the rows.
"""

import csv
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gpustream.events import (
    BOOT,
    CLEAR,
    CLOCK_STEP,
    INVENTORY,
    JOB_START,
    JOB_STOP,
    RELEASE,
    RESTART,
    RESUME,
)
from gpustream.records import Action, Record, Severity, Value

_TITLES = {"xid": "Xid", "sxid": "SXid"}


class FaultInfo(NamedTuple):
    """This is what one fault code means. It is a row of one of the CSV tables."""

    summary: str
    cause: str
    """This is `hardware`, `driver` or `app`, or `info` for a report that is not a fault."""
    severity: Severity
    action: Action


UNKNOWN = FaultInfo("unknown code", "driver", "warning", "none")


@cache
def table() -> dict[str, dict[str, FaultInfo]]:
    """Return the meaning of every known fault, keyed by event name and then by code."""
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
    """Return the event names that a rule can match: the faults', and the agent's own."""
    control = BOOT, CLEAR, CLOCK_STEP, RELEASE, RESUME, RESTART, JOB_START, JOB_STOP
    return [*table(), *control, "log_overrun", INVENTORY, "jobs_uncounted"]


def fault_info(event: str, code: str) -> FaultInfo:
    """Return the meaning of a fault, or `UNKNOWN` if the tables do not have its code."""
    return table().get(event, {}).get(code, UNKNOWN)


def is_resolved_by_start(event: str, code: str, started: str) -> bool:
    """Return whether a successful start resolves the fault that has this event name and code.

    `started` says what has started, `gpu` or `driver`. It is the code of a `started` event.
    """
    if started == "gpu":
        # amdsmi still lists a GPU that did not wake from sleep, so attaching it proves nothing.
        has_not_started = event == "init_failed" and code != "resume"
        return has_not_started or (event, code) == ("pcie_error", "link_down")
    # Loading the driver initialises every GPU again, but it brings no GPU back to the bus.
    is_lasting = code in ("gpu_lost", "uvm_fatal")
    return event in ("driver_mismatch", "driver_error", "init_failed") and not is_lasting


def apply_fatal_flag(known: FaultInfo, word: str) -> FaultInfo:
    """Return a fault's meaning, corrected by the word Fatal or Nonfatal in the driver's report."""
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
    """Return the event for a fault, with the message, severity and action that the tables give.

    Pass `stated` to override the tables, where the report's text says more than its code does.
    """
    summary, _, severity, action = stated or fault_info(event, code)
    message = f"{_TITLES[event]} {code}: {summary}" if event in _TITLES else summary
    kind = {"event": event, "code": code} if code else {"event": event}
    usual: dict[str, Value] = {"message": message, "action": action, "count": 1}
    return Record("event", time_us, tags | kind | {"severity": severity}, usual | values)
