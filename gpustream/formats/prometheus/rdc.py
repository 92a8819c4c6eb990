"""Implements the `rdc` dialect, with the names, units and label of RDC's Prometheus plugin."""

import logging

from gpustream.fields.rdc import RdcField, gpu_indexes
from gpustream.formats.prometheus.dialect import Dialect, ScrapeInput
from gpustream.formats.prometheus.text import Page, labels
from gpustream.records import Record

logger = logging.getLogger(__name__)

# The plugin names a metric after its field, without the prefix. These are the exceptions.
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
    """This dialect serves the chosen RDC fields, for the chosen GPUs and partitions."""

    def __init__(self, fields: tuple[RdcField, ...], indexes: tuple[str, ...] | None) -> None:
        self._fields = {metric_name(metric.name): metric for metric in fields}
        self._indexes = indexes
        self._missed: set[str] = set()
        """These indexes match no GPU, and that has been logged."""
        self._numbered: tuple[list[dict[str, str]], dict[tuple[str, str], int]] = [], {}
        self._seen: dict[tuple[str, ...], dict[str, str]] = {}
        """This holds the last GPU seen at each host, vendor and index, so that a GPU that stops
        giving samples does not renumber the others."""

    def fields(self) -> dict[str, str]:
        return {metric.field.name: metric.name for metric in self._fields.values() if metric.field}

    def write(self, page: Page, present: ScrapeInput) -> None:
        devices = self._devices(present.samples)
        for name, metric in self._fields.items():
            is_counter = metric.event or (metric.field and metric.field.nature == "counter")
            full_name = f"{name}_info" if name in _AS_INFO else name
            family = page.family(full_name, "counter" if is_counter else "gauge", name)
            for device_labels, sample, parts in devices:
                if metric.event and sample.tags["entity"] == "gpu":
                    totals = present.tally.totals.items()
                    of_this_gpu = (total for key, total in totals if key[0] == sample.series)
                    family[labels(device_labels)] = sum(
                        total.count for total in of_this_gpu if metric.is_about(total.latest)
                    )
                elif (value := metric.value(sample, parts)) is None:
                    continue
                elif name in _AS_INFO:
                    family[labels(device_labels | {"gpu_label": str(value)})] = 1
                elif not isinstance(value, str):
                    family[labels(device_labels)] = (
                        value / DIVISORS[name] if name in DIVISORS else value
                    )

    def _devices(self, samples: list[Record]) -> list[tuple[dict[str, str], Record, list[Record]]]:
        """Return the labels, the sample and the parts' samples of each device that is served."""
        gpus = [sample.tags for sample in samples if sample.tags["entity"] == "gpu"]
        if gpus != self._numbered[0]:
            self._seen |= {
                (gpu["host"], gpu.get("vendor", ""), gpu.get("index", "")): gpu for gpu in gpus
            }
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
                device_labels = {"gpu_index": index, "simulated": tags.get("simulated", "")}
                if len(hosts) > 1:
                    device_labels["host"] = tags["host"]
                parts = [part for part in samples if part.tags.get("parent") == tags["id"]]
                devices.append((device_labels, sample, parts))
        served = {device_labels["gpu_index"] for device_labels, _, _ in devices}
        if not gpus:
            return devices
        for index in set(self._indexes or ()) - served - self._missed:
            self._missed.add(index)
            logger.warning("prometheus: no GPU with the gpu_index %s gives samples", index)
        return devices


def metric_name(name: str) -> str:
    """Return the name under which RDC's Prometheus plugin serves one of RDC's fields."""
    short = next(name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix))
    return _LABELS.get(short) or short.removesuffix("_KB").lower()
