"""Simulates GPUs under a training load. A seed and the time since the start fix every value."""

import math
import random
import re
import time
from typing import NamedTuple

from gpustream.drivers.amdsmi.driver import AmdSmi
from gpustream.drivers.nvml.driver import Nvml
from gpustream.drivers.protocol import (
    Driver,
    DriverEvent,
    GpuLost,
    Part,
    Parts,
    Readout,
    Status,
    Tags,
    Values,
    link_tags,
)

_FALLEN_OFF_THE_BUS = 79
_THERMAL_SLOWDOWN = 0x20
_STALLED_COUNTERS = {"energy_joules", "interconnect_tx_bytes", "interconnect_rx_bytes"}
# A training step computes, then waits for the other GPUs.
_STEP_SECONDS = 7.3
_COMPUTE_SHARE = 0.85
_WARM_UP_SECONDS = 6.0
_LINK_BYTES_PER_SECOND = 4 * 10**9
# These fields are 0 on a healthy GPU. A field that is neither here nor in `_Gpu.values` is reported
# as unsupported.
_USUALLY_ZERO = re.compile(
    r".*(_errors|_pending|_failed|_throttle_\w+|_replays|_recoveries_\w+|coder_util_percent)"
    r"|(retired_pages|remapped_rows)(_\w*correctable)?|clock_event_reasons|recovery_action"
    r"|performance_state|pending_pages|mig_enabled|vgpu_licensed"
    r"|interconnect_links_down|sram_threshold_exceeded|memory_unrepairable"
)


class _Model(NamedTuple):
    """This holds the specifications of a simulated GPU model, and the fields that it gives."""

    name: str
    memory_mib: int
    limit_watts: float
    sm_mhz: int
    memory_mhz: int
    fields: frozenset[str]
    links: int


_MODELS = {
    "nvidia": _Model("Simulated NVIDIA H100", 81559, 700.0, 1980, 2619, frozenset(Nvml.fields), 18),
    "amd": _Model("Simulated AMD MI300X", 196592, 750.0, 2100, 1300, frozenset(AmdSmi.fields), 7),
}


class _Fault(NamedTuple):
    """This is a fault that strikes one GPU, `at` seconds after the start.

    `ecc` is a number of uncorrectable errors to add. The others are the seconds for which each
    state lasts. The source, and not the driver, acts on `port`.
    """

    at: float
    gpu: int
    xid: int | None
    lost: float
    hang: float
    ecc: int
    slow: float = 0
    stall: float = 0
    link: float = 0
    port: float = 0


class _Gpu:
    """This is one simulated GPU. The values in `pinned` override the simulated ones."""

    def __init__(self, model: _Model, seed: str, pinned: Values) -> None:
        generator = random.Random(seed)
        self._model, self._pinned = model, pinned
        self._busy_watts = model.limit_watts * generator.uniform(0.84, 0.93)
        self._waiting_watts = model.limit_watts * generator.uniform(0.3, 0.36)
        self._hot_celsius = generator.uniform(68, 77)
        self._phase = generator.uniform(0, math.tau)
        self._used_mib = int(model.memory_mib * generator.uniform(0.8, 0.9))
        self._first_joules = float(generator.randrange(10**6, 10**8))

    def values(self, elapsed: float) -> Values:
        """Return the GPU's values at `elapsed` seconds after the start."""
        model = self._model
        steps, into_step = divmod(elapsed, _STEP_SECONDS)
        compute_seconds = _STEP_SECONDS * _COMPUTE_SHARE
        busy = into_step < compute_seconds
        busy_seconds = steps * compute_seconds + min(into_step, compute_seconds)
        ripple = math.sin(1.7 * elapsed + self._phase)
        watts = (self._busy_watts if busy else self._waiting_watts) + 12 * ripple
        joules = (
            self._busy_watts * busy_seconds
            + self._waiting_watts * (elapsed - busy_seconds)
            + 12 / 1.7 * (math.cos(self._phase) - math.cos(1.7 * elapsed + self._phase))
        )
        if "power_watts" in self._pinned:
            watts = float(self._pinned["power_watts"])
            joules = watts * elapsed
        cooling = (self._hot_celsius - 38) * math.exp(-elapsed / _WARM_UP_SECONDS)
        celsius = float(round(self._hot_celsius - cooling + ripple))
        sent = int(elapsed * _LINK_BYTES_PER_SECOND)
        simulated: Values = {
            "gpu_util_percent": float(round((98 if busy else 35) + 2 * ripple)),
            "memory_util_percent": float(round((58 if busy else 9) + 4 * ripple)),
            "memory_used_bytes": self._used_mib << 20,
            "memory_free_bytes": (model.memory_mib - self._used_mib) << 20,
            "memory_total_bytes": model.memory_mib << 20,
            "power_watts": round(watts, 3),
            "power_instant_watts": round(watts, 3),
            "power_limit_watts": model.limit_watts,
            "energy_joules": round(self._first_joules + joules, 3),
            "temperature_celsius": celsius,
            "memory_temperature_celsius": celsius + 6,
            "sm_clock_mhz": model.sm_mhz,
            "memory_clock_mhz": model.memory_mhz,
            "pcie_link_width": 16,
            "pcie_link_max_width": 16,
            "pcie_link_generation": 5,
            "pcie_link_max_generation": 5,
            "interconnect_links_up": model.links,
            "fabric_state": 3,
            "persistence_mode": 1,
            "power_limit_requested_watts": model.limit_watts,
            "memory_reserved_bytes": 0,
            "memory_used_percent": round(100 * self._used_mib / model.memory_mib, 3),
            "graphics_active_percent": round((97 if busy else 33) + 2 * ripple, 3),
            "sm_active_percent": round((81 if busy else 12) + 3 * ripple, 3),
            "sm_occupancy_percent": round((42 if busy else 5) + 2 * ripple, 3),
            "tensor_active_percent": round(56 + 4 * ripple, 3) if busy else 0.0,
            "dram_active_percent": round((47 if busy else 7) + 3 * ripple, 3),
            "pcie_tx_bytes_per_second": round(4e7 + 1e7 * ripple, 0),
            "pcie_rx_bytes_per_second": round(3e8 + 1e8 * ripple, 0),
            "interconnect_tx_bytes": sent * model.links,
            "interconnect_rx_bytes": sent * model.links,
            "interconnect_bytes_per_second": 2.0 * model.links * _LINK_BYTES_PER_SECOND,
            "link_active": 1,
            "link_tx_bytes": sent,
            "link_rx_bytes": sent,
            "link_bytes_per_second": 2.0 * _LINK_BYTES_PER_SECOND,
            "process_memory_bytes": self._used_mib << 20,
            "process_util_percent": float(round((98 if busy else 35) + 2 * ripple)),
            "device_name": model.name,
            **dict.fromkeys(("driver_version", "vbios_version", "board_part_number"), "simulated"),
        }
        return {name: simulated[name] for name in simulated.keys() & model.fields} | self._pinned


class Simulated(Driver):
    """This driver gives simulated readings and faults, and needs no GPU.

    Its options are `count`, `on_a_host`, `vendor`, `seed`, `identity`, `values`, `faults` and
    `origin`. `origin` is the monotonic time at which the simulation began. The agent keeps it, so
    that a new process carries on where the last one stopped.
    """

    vendor = "simulated"
    fields = frozenset().union(*(model.fields for model in _MODELS.values()))

    def open(self) -> str:
        options = self.options
        self._model = _MODELS[options["vendor"]]
        self._gpus = [
            _Gpu(self._model, f"{options['seed']}/{index}", options["values"])
            for index in range(options["count"])
        ]
        zeros = filter(_USUALLY_ZERO.fullmatch, self._model.fields)
        self._zeros: Values = {n: 0.0 if n.endswith(("_percent", "_seconds")) else 0 for n in zeros}
        self._latest: dict[int, Values] = {}
        self._faults = [_Fault(**fault) for fault in options["faults"]]
        self._xids_to_come = sorted(
            (fault.at, fault.gpu, fault.xid)
            for fault in self._faults
            if fault.xid is not None and not (options["restarted"] and fault.at < self._elapsed())
        )
        return "no real GPU is read"

    def _elapsed(self) -> float:
        origin: float = self.options["origin"]
        return time.monotonic() - origin

    def entities(self) -> list[Tags]:
        return [self._identify(index) for index in range(len(self._gpus))]

    def _identify(self, index: int) -> Tags:
        """Return the tags of a GPU, which are the same in every run with the same options."""
        options = self.options
        generator = random.Random(f"{options['identity']}/{options['seed']}/{index}")
        uuid = "-".join(generator.randbytes(size).hex() for size in (4, 2, 2, 2, 6))
        return {
            "id": f"GPU-{uuid}" if options["vendor"] == "nvidia" else uuid,
            "vendor": options["vendor"],
            "model": self._model.name,
            "pci": f"{index // 8:04x}:{0x1A + 0x10 * (index % 8):02x}:00.0",
            "serial": str(generator.randrange(10**12, 2 * 10**12)),
            "simulated": "true",
        }

    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        time_ns, elapsed = time.time_ns(), self._elapsed()
        began_ns = time.perf_counter_ns()
        everything = self._latest[position] = self._zeros | self._gpus[position].values(elapsed)
        for fault in self._faults:
            if fault.stall or fault.slow or fault.link:
                everything |= self._effects(fault, position, elapsed, everything)
            if fault.gpu != position or elapsed < fault.at:
                continue
            if elapsed < fault.at + fault.hang:
                time.sleep(min(fault.at + fault.hang - elapsed, 86400))
                return self.read(position, fields)
            lost = fault.lost or (math.inf if fault.xid == _FALLEN_OFF_THE_BUS else 0)
            if elapsed < fault.at + lost:
                raise GpuLost("it has fallen off the bus (simulated)")
            errors = int(everything.get("ecc_uncorrectable_errors", 0))
            everything["ecc_uncorrectable_errors"] = errors + fault.ecc
        return Readout(
            time_ns,
            {name: everything[name] for name in fields if name in everything},
            {name: Status.UNSUPPORTED for name in fields if name not in everything},
            [(fields, time.perf_counter_ns() - began_ns)] if fields else [],
        )

    def _effects(self, fault: _Fault, position: int, elapsed: float, usual: Values) -> Values:
        """Return the values that a slow GPU, a stalled job or a dead link changes on a GPU."""
        model, on_a_host = self._model, self.options["on_a_host"]
        since, is_own = elapsed - fault.at, fault.gpu == position
        changes: Values = {}
        if since >= 0 and fault.stall and fault.gpu // on_a_host == position // on_a_host:
            is_idle = is_own and on_a_host > 1
            watts = model.limit_watts * (0.1 if is_idle else 0.19)
            if since < fault.stall:
                changes |= {
                    "gpu_util_percent": 0.0 if is_idle else 100.0,
                    "memory_util_percent": 0.0,
                }
                changes["power_watts"] = round(watts + math.sin(elapsed + position), 3)
                changes["interconnect_bytes_per_second"] = 0.0
            # The counters have lost what they would have counted during the stall.
            first, last = map(
                self._gpus[position].values, (fault.at, min(elapsed, fault.at + fault.stall))
            )
            for name in usual.keys() & _STALLED_COUNTERS:
                lost = float(last[name]) - float(first[name])
                lost -= watts * min(since, fault.stall) if name == "energy_joules" else 0
                changes[name] = type(usual[name])(float(usual[name]) - lost)
        if is_own and 0 <= since < fault.slow:
            changes |= {"sm_clock_mhz": model.sm_mhz * 5 // 9, "temperature_celsius": 89.0}
            changes["clock_event_reasons"] = _THERMAL_SLOWDOWN
        if is_own and 0 <= since < fault.link:
            changes |= {"interconnect_links_up": model.links - 1, "interconnect_links_down": 1}
        return {name: value for name, value in changes.items() if name in usual}

    def parts(self, position: int, fields: tuple[str, ...]) -> Parts:
        everything, found = self._latest[position], Parts([], {})
        pid = str(40_000 + position)
        process = {"entity": "process", "id": f"/{pid}", "parent": "", "process_id": pid}
        for prefix in ("link_", "process_"):
            if asked := [name for name in fields if name.startswith(prefix)]:
                values = {name: everything[name] for name in asked if name in everything}
                found.statuses.update(
                    {n: None if n in values else Status.UNSUPPORTED for n in asked}
                )
                links = map(link_tags, range(self._model.links))
                entities = links if prefix == "link_" else [process | {"process_name": "train"}]
                found.parts.extend(Part(tags, values) for tags in entities)
        return found

    def listen(self, position: int) -> None:
        return None

    def wait_events(self, seconds: float) -> list[DriverEvent]:
        delay = self._xids_to_come[0][0] - self._elapsed() if self._xids_to_come else math.inf
        time.sleep(max(0, min(delay, seconds)))
        if delay > seconds:
            return []
        _, gpu, xid = self._xids_to_come.pop(0)
        return [DriverEvent(gpu, time.time_ns() // 1000, "xid", str(xid), {})]

    def close(self) -> None:
        self._gpus.clear()
