"""Works out the node condition `GPUProblem`, and writes it.

Remediation controllers drain a node once the condition has been true for some time. So it is true
only for a fault that was seen, and its transition time moves only when its status does. It is false
only while the agent can see its GPUs, and is written again now and then, in case someone has
removed it.
"""

import math
import re
import time
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from gpustream.formats import advice, text
from gpustream.records import (
    SEVERITIES,
    Record,
    Severity,
    action_rank,
    is_fault_of_node,
)
from gpustream.sinks.kubernetes.node_api import NodeApi
from gpustream.wording import counted, printable, shorten

TYPE = "GPUProblem"
_REWRITE_SECONDS = 300.0
# A message can hold a figure that keeps changing, which must not keep the API server busy.
_MESSAGE_SECONDS = 10.0
_MOST_NAMED = 3


class Condition(NamedTuple):
    """This is what the condition should say."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str


STOPPED = Condition("Unknown", "AgentStopped", "gpustream has stopped, so nothing watches the GPUs")


def condition_for(alerts: list[Record], blind_spots: list[str], severity: Severity) -> Condition:
    """Return the condition of a node, given its firing alerts and what its agent cannot see."""
    # The agent's own troubles are no fault of a GPU. Those that blind it are among the blind spots.
    faults = [each for each in alerts if is_hardware_fault(each)]
    faults.sort(key=lambda each: (-each.rank, -action_rank(each.values), each.time_us))
    if severe := [each for each in faults if each.rank >= SEVERITIES.index(severity)]:
        action = max((each.values for each in severe), key=action_rank).get("action", "none")
        named = "; ".join(shorten(describe(each), 250) for each in severe[:_MOST_NAMED])
        more = f"; and {len(severe) - _MOST_NAMED} more" if len(severe) > _MOST_NAMED else ""
        what = f" What to do: {advice.words_of_action(action)}." if action != "none" else ""
        return Condition("True", reason_of(severe[0]), f"action={action}: {named}{more}.{what}")
    if blind_spots:
        why = shorten(printable("; ".join(blind_spots)), 900)
        return Condition("Unknown", "CannotSeeGPUs", f"a fault could be going unnoticed: {why}")
    if faults:
        warnings = f"{counted(len(faults), 'warning')}, such as {shorten(describe(faults[0]), 250)}"
        return Condition("False", "OnlyWarnings", f"no critical fault, but {warnings}")
    return Condition("False", "NoFault", "gpustream sees no fault")


def is_hardware_fault(alert: Record) -> bool:
    """Return whether an alert says that the node's hardware or driver has a problem."""
    return bool(alert.rank) and is_fault_of_node(alert) and alert.tags["entity"] != "component"


def reason_of(alert: Record) -> str:
    """Return an alert's rule and code as one word in camel case, such as `Xid79` or `GpuLost`."""
    words = re.findall(
        r"[A-Za-z0-9]+", f"{alert.tags.get('rule', '')} {alert.tags.get('code', '')}"
    )
    return "".join(word[0].upper() + word[1:] for word in words)[:100] or "Alert"


def describe(alert: Record) -> str:
    """Return an alert's place and message, as one line."""
    return printable(f"{text.subject(alert.tags)}: {alert.values.get('message', '')}")


def timestamp(seconds: float) -> str:
    """Format a time as Kubernetes does."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class ConditionWriter:
    """This patches the condition alone, so those of other writers stay as they are."""

    def __init__(self) -> None:
        self._written: Condition | None = None
        """This is None until a write has succeeded, and after one whose result is unknown."""
        self._written_at = -math.inf

    async def update(self, node: NodeApi, wanted: Condition) -> None:
        """Write the condition, if it has changed or has not been written for a long time."""
        age = time.monotonic() - self._written_at
        is_alike = self._written and self._written[:2] == wanted[:2]
        if is_alike and age < (_REWRITE_SECONDS if self._written == wanted else _MESSAGE_SECONDS):
            return
        # The server is asked each time, as it may have the status from before a restart.
        conditions = (await node.read("/status")).get("status", {}).get("conditions") or []
        old: dict[str, Any] = next((each for each in conditions if each.get("type") == TYPE), {})
        now = timestamp(time.time())
        since = old.get("lastTransitionTime") if old.get("status") == wanted.status else None
        times = {"lastHeartbeatTime": now, "lastTransitionTime": since or now}
        self._written = None
        await node.patch(
            "/status", {"status": {"conditions": [{"type": TYPE} | wanted._asdict() | times]}}
        )
        self._written, self._written_at = wanted, time.monotonic()
