"""The `rdc` dialect: the names, units and label of RDC's Prometheus plugin."""

import logging

from gpustream.fields.rdc import RdcField, gpu_indexes
from gpustream.formats.prometheus.dialect import Dialect, Present
from gpustream.formats.prometheus.text import Page, labels
from gpustream.records import Record

logger = logging.getLogger(__name__)

# RDC's short labels, where they are not its name without the prefix.
_LABELS = {
    "TARGET_GRAPHICS_VERSION": "gfx",
    "NUM_OF_COMPUTE_UNITS": "compute_units",
    "GPU_PARTITION_COUNT": "partition_count",
    "GPU_MEMORY_ACTIVITY": "gpu_mem_util",
    "GPU_MEMORY_MAX_BANDWIDTH": "gpu_mem_max_bandwidth",
    "GPU_MEMORY_CUR_BANDWIDTH": "gpu_mem_cur_bandwidth",
    "TENSOR_ACTIVE_PERCENT": "tensor_percent",
    "SM_ACTIVE": "valubusy",
    "VMFAULT": "vm_page_fault_total",
    "THERMAL_THROTTLE": "thermal_throt_total",
    "PRE_RESET": "gpu_pre_reset_total",
    "POST_RESET": "gpu_post_reset_total",
}
_PREFIXES = ("RDC_FI_PROF_", "RDC_FI_", "RDC_HEALTH_", "RDC_EVNT_NOTIF_")
_AS_INFO = ("gpu_count", "dev_name", "oam_id", "uuid")
# The plugin rescales these five, and leaves the rest in RDC's units.
DIVISORS = {
    "gpu_memory_usage": 10**6,
    "gpu_memory_total": 10**6,
    "power_usage": 10**6,
    "gpu_clock": 10**6,
    "gpu_temp": 1000,
}


class Rdc(Dialect):
    def __init__(self, fields: tuple[RdcField, ...], indexes: tuple[str, ...] | None) -> None:
        self._fields = {metric_name(one.name): one for one in fields}
        self._indexes = indexes
        self._missed: set[str] = set()
        self._numbered: tuple[list[dict[str, str]], dict[tuple[str, str], int]] = [], {}
        self._seen: dict[tuple[str, ...], dict[str, str]] = {}
        """Each place's latest GPU, so that one that goes silent renumbers no other."""

    def fields(self) -> dict[str, str]:
        return {one.field.name: one.name for one in self._fields.values() if one.field}

    def write(self, page: Page, present: Present) -> None:
        devices = self._devices(present.samples)
        for name, one in self._fields.items():
            is_counter = one.event or (one.field and one.field.nature == "counter")
            full_name = f"{name}_info" if name in _AS_INFO else name
            family = page.family(full_name, "counter" if is_counter else "gauge", name)
            for own, sample, parts in devices:
                if one.event and sample.tags["entity"] == "gpu":
                    totals = present.tally.totals.items()
                    mine = (t for key, t in totals if key[0] == sample.series)
                    family[labels(own)] = sum(t.count for t in mine if one.is_about(t.latest))
                elif (value := one.value(sample, parts)) is None:
                    continue
                elif name in _AS_INFO:
                    family[labels(own | {"gpu_label": str(value)})] = 1
                elif not isinstance(value, str):
                    family[labels(own)] = value / DIVISORS[name] if name in DIVISORS else value

    def _devices(self, samples: list[Record]) -> list[tuple[dict[str, str], Record, list[Record]]]:
        gpus = [sample.tags for sample in samples if sample.tags["entity"] == "gpu"]
        if gpus != self._numbered[0]:
            self._seen |= {(t["host"], t.get("vendor", ""), t.get("index", "")): t for t in gpus}
            self._numbered = gpus, gpu_indexes([*self._seen.values(), *gpus])
        indexes = self._numbered[1]
        hosts = {sample.tags["host"] for sample in samples}
        devices = []
        for sample in samples:
            tags = sample.tags
            if tags["entity"] == "gpu":
                index = str(indexes[tags["host"], tags["id"]])
            elif tags["entity"] == "partition" and self._indexes:
                index = f"g{tags.get('index')}.{tags.get('partition_id')}"
            else:
                continue
            if self._indexes is None or index in self._indexes:
                own = {"gpu_index": index, "simulated": tags.get("simulated", "")}
                own |= {"host": tags["host"]} if len(hosts) > 1 else {}
                parts = [part for part in samples if part.tags.get("parent") == tags["id"]]
                devices.append((own, sample, parts))
        served = {own["gpu_index"] for own, _, _ in devices}
        for index in set(self._indexes or ()) - served - self._missed if gpus else ():
            self._missed.add(index)
            logger.warning("prometheus: no GPU with the gpu_index %s gives samples", index)
        return devices


def metric_name(name: str) -> str:
    short = next(name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix))
    return _LABELS.get(short) or short.removesuffix("_KB").lower()
