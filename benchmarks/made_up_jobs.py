"""Makes up seeded training jobs, some of which hang or have a straggler, as a node would see them.

The behaviour follows public reports of hangs and stragglers, but no real recording. Many jobs are
healthy and only look odd: they checkpoint, are compute-bound, serve, or divide their work unevenly.
"""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple


class Model(NamedTuple):
    vendor: str
    limit_watts: float
    idle_watts: float
    spinning_watts: tuple[float, float]
    clock_mhz: int


MODELS = {
    "A100": Model("nvidia", 400, 55, (70, 100), 1410),
    "H100": Model("nvidia", 700, 72, (110, 165), 1980),
    "B200": Model("nvidia", 1000, 140, (190, 290), 1965),
    "MI300X": Model("amd", 750, 135, (170, 260), 2100),
}
WORKLOADS = ("training",) * 5 + ("compute_bound", "uneven", "serving", "phases")
HANGS = ("idle_rank", "idle_node", "xid", "port", "port_blip", "silent_node", "no_trace")
STRAGGLERS = ("slow_gpu", "slow_node", "hot_gpu", "power_limit", "slow_port")


@dataclass
class Gpu:
    share: float
    """This is its part of the work, where 1 is the most."""
    cooler_by: float
    clock_share: float
    spinning_watts: float


@dataclass
class MadeUpJob:
    """`fault` is one of HANGS or STRAGGLERS, or is empty."""

    rng: random.Random
    fault: str
    seconds: float = 3600.0
    gpus: dict[tuple[int, int], Gpu] = field(default_factory=dict)

    def __post_init__(self):
        rng = self.rng
        self.model_name = rng.choice(list(MODELS))
        self.model = MODELS[self.model_name]
        self.workload = rng.choice([w for w in WORKLOADS if not self.fault or w != "serving"])
        self.nodes, self.on_a_node = rng.choice([3, 4] if self.fault else [1, 2, 2, 3, 4]), 4
        self.power_share, self.memory_util = rng.uniform(0.55, 1.0), rng.uniform(15, 70)
        self.began = rng.uniform(900, 1800)
        self.culprit = rng.randrange(self.nodes), rng.randrange(self.on_a_node)
        self.strength = rng.uniform(0.5, 0.82)
        self.checkpoint_every, self.checkpoint_for = rng.uniform(900, 2400), rng.uniform(20, 420)
        self.spins_in_checkpoints = rng.random() < 0.6
        # A fault elsewhere, at some other time, must not be taken for the cause.
        self.decoy = (
            (rng.randrange(self.nodes), rng.uniform(0, 3600)) if rng.random() < 0.3 else None
        )
        for node in range(self.nodes):
            room = rng.gauss(0, 2.5)
            for index in range(self.on_a_node):
                share = rng.choice([0.55, 0.7, 1.0]) if self.workload == "uneven" else 1.0
                self.gpus[node, index] = Gpu(
                    share * rng.uniform(0.95, 1.03),
                    room + rng.gauss(0, 3),
                    rng.uniform(0.95, 1.0),
                    rng.uniform(*self.model.spinning_watts),
                )

    def is_hung(self, second):
        return self.fault in HANGS and second >= self.began

    def is_silent(self, node, second):
        return self.fault == "silent_node" and node == self.culprit[0] and second >= self.began

    def port_values(self, node, second):
        is_own = node == self.culprit[0] and second >= self.began - 2
        if is_own and self.fault == "port":
            return {"port_active": 0, "port_state": 1, "port_link_downs": 1}
        rate = 200.0 if is_own and self.fault == "slow_port" else 400.0
        downs = int(is_own and self.fault == "port_blip")
        return {"port_active": 1, "port_state": 4, "port_rate_gbps": rate, "port_link_downs": downs}

    def values(self, place, second):
        """Return one GPU's sample."""
        model, gpu, rng = self.model, self.gpus[place], self.rng
        util, memory, watts = self._activity(place, second)
        limit, clock = model.limit_watts, model.clock_mhz if util > 5 else 345
        if watts > 0.97 * limit:  # The driver lowers the clock to stay within the limit.
            clock *= gpu.clock_share * rng.uniform(0.8, 0.9)
            watts = limit * rng.uniform(0.97, 1.0)
        celsius = 30 + 45 * watts / limit - gpu.cooler_by
        is_node = place[0] == self.culprit[0] and second >= self.began and util > 5
        if is_node and (
            self.fault == "slow_node" or (place == self.culprit and self.fault in STRAGGLERS[:4])
        ):
            # It works without a pause, while its peers wait for it at each step.
            util, clock = 100.0, model.clock_mhz * self.strength
            watts = model.idle_watts + (watts - model.idle_watts) * self.strength
            celsius = 88.0 if self.fault == "hot_gpu" else 30 + 45 * watts / limit
            limit = limit * 0.55 if self.fault == "power_limit" else limit
        return {
            "up": 1,
            "gpu_util_percent": float(round(util)),
            "memory_util_percent": float(round(memory)),
            "power_watts": watts,
            "power_limit_watts": float(limit),
            "sm_clock_mhz": round(clock),
            "temperature_celsius": float(round(celsius)),
        }

    def _activity(self, place, second):
        """Return a GPU's utilisation, memory activity and power, before any limit."""
        model, gpu, rng = self.model, self.gpus[place], self.rng
        idle = 0.0, 0.0, model.idle_watts + rng.gauss(0, 1)
        if self.is_hung(second):
            has_stopped = place == self.culprit and self.fault in ("idle_rank", "xid")
            if has_stopped or (self.fault == "idle_node" and place[0] == self.culprit[0]):
                return idle
            cooling = 20 * math.exp((self.began - second) / 90)
            return 100.0, rng.choice([0, 0, 0, 1]), gpu.spinning_watts + cooling + rng.gauss(0, 2)
        if second < 60:
            return idle
        if self.workload == "serving":
            load = rng.random() ** 4
            return (
                100 * load**0.5,
                20 * load,
                model.idle_watts + 20 + 0.3 * load * model.limit_watts,
            )
        if second % self.checkpoint_every > self.checkpoint_every - self.checkpoint_for:
            is_waiting = self.spins_in_checkpoints and place != (0, 0)
            return (100.0, 0.0, gpu.spinning_watts + rng.gauss(0, 2)) if is_waiting else idle
        share, memory, noise = self.power_share * gpu.share, self.memory_util * gpu.share, 0.08
        is_late_phase = self.workload == "phases" and second % 2400 > 1200
        if self.workload == "compute_bound" or is_late_phase:
            share, memory, noise = share * (0.85 if is_late_phase else 1), rng.uniform(0, 2), 0.005
        watts = model.idle_watts + (1.08 * model.limit_watts - model.idle_watts) * share
        util = 100.0 if noise < 0.01 else min(100.0, rng.gauss(70 + 27 * gpu.share, 3))
        return util, max(0.0, memory * rng.gauss(1, 2 * noise)), watts * rng.gauss(1, noise)
