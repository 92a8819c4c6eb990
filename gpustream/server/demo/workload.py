"""Makes up the demo's jobs."""

import random
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from gpustream.records import Record, Value
from gpustream.server.demo.nodes import GPUS_ON_A_NODE, SIMULATED, Node

_HOUR_US = 3_600_000_000
# The nodes are divided once into groups of these sizes, and each job has one whole group.
_GROUP_SIZES = (16, 8, 8, 4, 4, 4, 4, 2, 2, 2, 2, *[1] * 8)


class _Owner(NamedTuple):
    user: str
    account: str
    load: float
    idle_share: float


_OWNERS = (
    _Owner("pretrain", "foundation", 0.96, 0.03),
    _Owner("finetune", "foundation", 0.86, 0.08),
    _Owner("vision", "perception", 0.78, 0.12),
    _Owner("speech", "perception", 0.68, 0.15),
    _Owner("folding", "biology", 0.90, 0.05),
    _Owner("evals", "foundation", 0.45, 0.32),
    _Owner("notebooks", "research", 0.08, 0.81),
)


@dataclass
class Job:
    """This is one made-up job."""

    id: str
    owner: _Owner
    nodes: list[Node]
    start_us: int
    end_us: int

    @property
    def tags(self) -> dict[str, str]:
        """The records of its GPUs have these tags."""
        return {"job_id": self.id, "user": self.owner.user, "scheduler": "slurm"}

    def records(self, now_us: int) -> list[Record]:
        """Return each node's record of the job, as it stands at this time."""
        time_us, owner = min(now_us, self.end_us), self.owner
        seconds, watts = (time_us - self.start_us) / 1e6, GPUS_ON_A_NODE * (72 + 590 * owner.load)
        values: dict[str, Value] = {"state": "running", "start_us": self.start_us}
        values |= {"duration_seconds": seconds, "gpus": GPUS_ON_A_NODE}
        values |= {
            "gpu_seconds": GPUS_ON_A_NODE * seconds,
            "idle_seconds": seconds * owner.idle_share,
        }
        values |= {"energy_joules": watts * seconds, "power_avg_watts": watts}
        values |= {"gpu_util_avg_percent": 100 * owner.load, "coverage_percent": 100.0}
        values |= {"memory_peak_bytes": round((44 + 32 * owner.load) * 2**30)}
        if time_us == self.end_us:
            values |= {"state": "ended", "reason": "stopped"}
        tags = self.tags | {"entity": "job", "id": self.id, "account": owner.account}
        tags |= {"partition": "large" if len(self.nodes) > 4 else "batch"} | SIMULATED
        return [
            Record(
                "job",
                time_us,
                tags | {"host": node.name},
                values
                | {"devices": ",".join(gpu["id"] for gpu in node.gpus)}
                | self._stall(node, time_us),
            )
            for node in self.nodes
        ]

    def _stall(self, node: Node, time_us: int) -> dict[str, Value]:
        is_stalled = self.start_us < node.stalled_us < time_us
        return {"stalled_seconds": (time_us - node.stalled_us) / 1e6} if is_stalled else {}


def make_jobs(nodes: list[Node], now_us: int, days: int, rng: random.Random) -> list[Job]:
    """Return the jobs from this many days ago until as many ahead, in the order of their starts."""
    jobs, first, span_us = [], 0, days * 24 * _HOUR_US
    for size in _GROUP_SIZES:
        group, first = nodes[first : first + size], first + size
        time_us = now_us - span_us
        while time_us < now_us + span_us:
            owner = rng.choice(
                _OWNERS[:2] if size > 4 else _OWNERS[1:-1] if size > 2 else _OWNERS[2:]
            )
            length_us = round(rng.uniform(2, 14) * size**0.5 * _HOUR_US)
            jobs.append(Job("", owner, group, time_us, time_us + length_us))
            time_us += length_us + round(rng.expovariate(size**2 / 3) * _HOUR_US)
    jobs.sort(key=lambda job: job.start_us)
    for job, number in zip(jobs, count(48_000), strict=False):
        job.id = str(number)
    return jobs
