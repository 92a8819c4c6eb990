"""Makes up the demo's faults. The Xids have the meanings that gpustream's own tables give them."""

import random
from typing import NamedTuple

from gpustream.faults.catalog import fault_event
from gpustream.records import FIRING, JOB_STALLED, Record, Value
from gpustream.server.demo.nodes import DEAD_PORT, Node

ORIGIN = "agent"
MINUTE_US = 60_000_000
_DAY_US = 1440 * MINUTE_US
POWER_BRAKE = "power brake"
PASSING_XIDS = ("94", "94", "63")
"""These end by themselves."""
_HARDWARE_XIDS = ("48", "74", "79", "119")


class Fault(NamedTuple):
    """This is one made-up fault of a GPU."""

    node: Node
    gpu: int
    kind: str
    """This is an Xid's number, or POWER_BRAKE."""
    start_us: int
    length_us: int

    def records(self, job_tags: dict[str, str], rng: random.Random) -> list[Record]:
        """Return the fault's event, if it has one, and then its alert."""
        tags = self.node.gpus[self.gpu] | job_tags
        values: dict[str, Value] = {"alert_id": f"{rng.getrandbits(64):016x}", "state": FIRING}
        values |= {"since_us": self.start_us, "origin": ORIGIN}
        if self.kind == POWER_BRAKE:
            values["message"] = "the GPU is slowed down by the power supply's brake"
            tags |= {"rule": "slowdown", "severity": "warning"}
            return [Record("alert", self.start_us, tags, values)]
        event = fault_event(self.start_us, tags, "xid", self.kind, {})
        tags |= {"rule": "xid", "code": self.kind, "severity": event.tags["severity"]}
        return [event, Record("alert", self.start_us, tags, values | event.values)]

    def ending(self) -> tuple[str, str]:
        """Return the reason for which its alert ends, as one word and in a sentence."""
        if self.kind in _HARDWARE_XIDS:
            return "reset", "the node has rebooted"
        if self.kind == POWER_BRAKE:
            return "recovered", "this is no longer the case"
        return "quiet", "it has stopped recurring"


def port_down(node: Node, rng: random.Random) -> Record:
    """Return the alert on a node's dead port."""
    tags = node.port_tags(DEAD_PORT) | {"rule": "port_down", "severity": "critical"}
    message = f"the port {tags['id']}, which serves GPU {DEAD_PORT}, is down"
    return _firing(tags, int(node.port_down_us), 10_000_000, message, rng)


def job_stalled(node: Node, rng: random.Random) -> Record:
    """Return a node's own alert on its hung job."""
    tags = node.tags | node.job_tags | {"entity": "job", "id": node.job_tags["job_id"]}
    tags |= {"rule": JOB_STALLED, "severity": "warning"}
    return _firing(tags, int(node.stalled_us), 10 * MINUTE_US, "the job has made no progress", rng)


def _firing(
    tags: dict[str, str], since_us: int, wait_us: int, message: str, rng: random.Random
) -> Record:
    values: dict[str, Value] = {"alert_id": f"{rng.getrandbits(64):016x}", "state": FIRING}
    values |= {"since_us": since_us, "origin": ORIGIN, "message": message}
    return Record("alert", since_us + wait_us, tags, values)


def make_faults(nodes: list[Node], now_us: int, days: int, rng: random.Random) -> list[Fault]:
    """Return the faults of the past days and those that are firing now, the oldest first."""

    def past(node: Node, index: int, kind: str) -> Fault:
        start_us = now_us - rng.randrange(4 * 60 * MINUTE_US, days * _DAY_US)
        return Fault(node, index, kind, start_us, rng.randrange(10 * MINUTE_US, 180 * MINUTE_US))

    def firing(node: Node, index: int, kind: str, minutes_ago: int) -> Fault:
        return Fault(node, index, kind, now_us - minutes_ago * MINUTE_US, _DAY_US)

    faults = [
        past(rng.choice(nodes), rng.randrange(8), rng.choice(kinds))
        for kinds, number in ((PASSING_XIDS, 2 * days), (_HARDWARE_XIDS, days // 2))
        for _ in range(number)
    ]
    # A few GPUs keep failing in the same way.
    for node, index, kind, times in ((22, 3, "79", 5), (40, 6, "48", 3), (9, 1, "74", 3)):
        faults += (past(nodes[node], index, kind) for _ in range(times))
    faults += [firing(nodes[22], 3, "79", 14), firing(nodes[40], 6, "48", 41)]
    faults += (firing(node, index, POWER_BRAKE, 26) for node in nodes[32:36] for index in range(8))
    return sorted(faults, key=lambda fault: fault.start_us)
