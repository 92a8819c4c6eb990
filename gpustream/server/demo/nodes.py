"""Makes up the demo's nodes, and their GPUs' readings."""

import math
import random
import uuid
from dataclasses import dataclass, field

from gpustream.records import Record, Value

NODES, GPUS_ON_A_NODE, _NODES_IN_A_RACK = 64, 8, 4
DEAD_PORT = 2
SIMULATED = {"simulated": "true"}
_BUSES = ("18", "2a", "3a", "5d", "9a", "ab", "ba", "db")
_MEMORY_BYTES, _LIMIT_WATTS, _IDLE_WATTS = 80 << 30, 700.0, 72.0


@dataclass(eq=False)
class Node:
    """This is one made-up node."""

    name: str
    rack: str
    gpus: list[dict[str, str]]
    """These are the tags of its GPUs."""
    began_us: int
    """The jobs' pauses are timed from the demo's start, so that every run looks the same."""
    job_tags: dict[str, str] = field(default_factory=dict)
    load: float = 0.0
    """Its job keeps the GPUs this busy, from 0 to 1."""
    alerts: list[Record] = field(default_factory=list)
    stalled_us: float = math.inf
    """Its job has hung at this time."""
    port_down_us: float = math.inf
    """Its third port has gone down at this time."""
    is_slow: bool = False

    def port_samples(self, time_us: int) -> list[Record]:
        """Return a sample of the port of each GPU."""
        samples = []
        for index in range(len(self.gpus)):
            is_down = index == DEAD_PORT and time_us >= self.port_down_us
            values: dict[str, Value] = {
                "port_active": int(not is_down),
                "port_link_downs": int(is_down),
            }
            values |= {} if is_down else {"port_rate_gbps": 400.0}
            samples.append(Record("sample", time_us, self.port_tags(index), values))
        return samples

    def port_tags(self, index: int) -> dict[str, str]:
        """Return the tags of the port that serves a GPU."""
        tags = {"entity": "port", "id": f"mlx5_{index}/1", "link_layer": "InfiniBand"}
        return self.tags | tags | {"role": "compute", "serves_index": str(index)}

    @property
    def tags(self) -> dict[str, str]:
        return {"host": self.name, "entity": "node", "id": self.name} | SIMULATED

    def samples(self, time_us: int, rng: random.Random) -> list[Record]:
        """Return a sample of each GPU, which shows its job and the faults that it has by then."""
        # A training job pauses every 13 minutes or so, to write a checkpoint.
        seconds = (time_us - self.began_us) / 1e6
        phase = (seconds + 97 * int(self.job_tags.get("job_id", 0))) % 800
        load = self.load * (0.25 if phase < 35 else 1 + 0.02 * math.sin(phase / 40))
        past = [alert.tags for alert in self.alerts if alert.time_us <= time_us]
        samples = []
        for tags in self.gpus:
            faults = {each.get("code") or each["rule"] for each in past if each["id"] == tags["id"]}
            values = self._values(tags, load, faults, rng)
            if time_us >= self.stalled_us and self.load:
                values |= {"gpu_util_percent": 100.0, "memory_util_percent": 0.0}
                values |= {"power_watts": 131.0 + rng.random(), "temperature_celsius": 41.0}
            elif self.is_slow and self.load:
                values |= {"sm_clock_mhz": 1110, "power_watts": 0.6 * float(values["power_watts"])}
            samples.append(Record("sample", time_us, tags | self.job_tags, values))
        return samples

    def _values(
        self, tags: dict[str, str], load: float, faults: set[str], rng: random.Random
    ) -> dict[str, Value]:
        if "79" in faults:
            return {"up": 0}
        busy = min(load * rng.uniform(0.98, 1.02), 1.0)
        is_braked = "slowdown" in faults
        watts = _IDLE_WATTS + busy * (_LIMIT_WATTS - 110) * (0.35 if is_braked else 1)
        return {
            "up": 1,
            "gpu_util_percent": round(100 * busy, 1),
            "memory_util_percent": round(52 * busy, 1),
            "memory_used_bytes": round(_MEMORY_BYTES * (0.55 + 0.4 * self.load) * bool(self.load)),
            "memory_total_bytes": _MEMORY_BYTES,
            "power_watts": round(watts + rng.uniform(-4, 4), 1),
            "power_limit_watts": _LIMIT_WATTS,
            "sm_clock_mhz": 495 if is_braked else 1980 if self.load else 345,
            "temperature_celsius": round(
                27 + watts / 16 + int(tags["serial"]) % 9 + rng.random(), 1
            ),
        }


def make_nodes(began_us: int, rng: random.Random) -> list[Node]:
    """Return the nodes, which are idle and healthy."""
    nodes = []
    for number in range(NODES):
        name = f"sim{number + 1:02}"
        gpus = [
            {
                "host": name,
                "entity": "gpu",
                "index": str(index),
                "vendor": "nvidia",
                "id": f"GPU-{uuid.UUID(int=rng.getrandbits(128))}",
                "model": "Simulated H100",
                "pci": f"0000:{_BUSES[index]}:00.0",
                "serial": str(1650000000000 + rng.randrange(10**7)),
            }
            | SIMULATED
            for index in range(GPUS_ON_A_NODE)
        ]
        nodes.append(Node(name, f"r{number // _NODES_IN_A_RACK + 1:02}", gpus, began_us))
    return nodes
