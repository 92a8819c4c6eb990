"""Says what each field and tag is called in OpenTelemetry.

A GPU's field has a name from the semantic conventions for hardware only where that name means the
same. For example, `memory_util_percent` is a share of time, so it is not
`hw.gpu.memory.utilization`, which is the share of the memory in use.
"""

from functools import lru_cache
from typing import Literal, NamedTuple

from gpustream.fields import lookup
from gpustream.fields.internal import INTERNAL_COUNTERS
from gpustream.fields.quantities import unit_of


class Instrument(NamedTuple):
    """This describes the metric that a field's values are points of."""

    name: str
    kind: Literal["gauge", "counter", "up_down_counter"]
    unit: str
    description: str
    attributes: tuple[tuple[str, str], ...] = ()
    """These tell the field's points from those of other fields in the same metric."""
    divisor: int = 1


def _utilization(task: str) -> Instrument:
    about = "The share of time for which the GPU was busy with a task"
    return Instrument("hw.gpu.utilization", "gauge", "1", about, (("hw.gpu.task", task),), 100)


def _errors(kind: str) -> Instrument:
    return Instrument("hw.errors", "counter", "{error}", "ECC errors", (("error.type", kind),))


def _temperature(place: str) -> Instrument:
    return Instrument(
        "hw.temperature", "gauge", "Cel", "The temperature", (("hw.sensor_location", place),)
    )


_OF_A_GPU = {
    "gpu_util_percent": _utilization("general"),
    "encoder_util_percent": _utilization("encoder"),
    "decoder_util_percent": _utilization("decoder"),
    "memory_used_bytes": Instrument(
        "hw.gpu.memory.usage", "up_down_counter", "By", "Memory in use"
    ),
    "memory_total_bytes": Instrument("hw.gpu.memory.limit", "up_down_counter", "By", "All memory"),
    "memory_used_percent": Instrument(
        "hw.gpu.memory.utilization", "gauge", "1", "The share of the memory in use", divisor=100
    ),
    "power_watts": Instrument("hw.power", "gauge", "W", "The power drawn"),
    "energy_joules": Instrument("hw.energy", "counter", "J", "The energy used"),
    "ecc_correctable_errors": _errors("corrected"),
    "ecc_uncorrectable_errors": _errors("uncorrected"),
    "temperature_celsius": _temperature("gpu"),
    "memory_temperature_celsius": _temperature("memory"),
}
_UNITS = {"bytes": "By", "bytes_per_second": "By/s", "seconds": "s", "percent": "%"}
_UNITS |= {"celsius": "Cel", "watts": "W", "joules": "J", "mhz": "MHz", "gbps": "Gbit/s"}
_KUBERNETES = {"namespace": "k8s.namespace.name", "pod": "k8s.pod.name"}
_KUBERNETES |= {"container": "k8s.container.name", "pod_uid": "k8s.pod.uid"}
_HARDWARE = {"id": "hw.id", "entity": "hw.type", "model": "hw.model", "vendor": "hw.vendor"}
_HARDWARE |= {"serial": "hw.serial_number"}
_HARDWARE |= {"driver_version": "hw.driver_version", "vbios_version": "hw.firmware_version"}

INFO = Instrument("gpustream.device_info", "gauge", "", "A device's names and versions")


@lru_cache(maxsize=4096)
def instrument_of(field: str, is_gpu: bool) -> Instrument:
    """Return the metric of a field. A MIG instance's memory is part of its GPU's, so only a whole
    GPU gets the hardware names, or their sums would count it twice."""
    if is_gpu and field in _OF_A_GPU:
        return _OF_A_GPU[field]
    known = lookup.described(field)
    is_counter = known.nature == "counter" if known else field in INTERNAL_COUNTERS
    unit, about = _UNITS.get(unit_of(field) or "", ""), known.description if known else ""
    return Instrument(f"gpustream.{field}", "counter" if is_counter else "gauge", unit, about)


def attributes_of(tags: dict[str, str]) -> dict[str, str]:
    """Return a record's tags as attributes. The host is left out, since the resource has it."""
    is_gpu = tags["entity"] == "gpu"
    names = _KUBERNETES | _HARDWARE if is_gpu else _KUBERNETES
    attributes = {names.get(tag, tag): text for tag, text in tags.items() if tag != "host"}
    if is_gpu and "index" in tags:
        attributes["hw.name"] = f"GPU {tags['index']}"
    return attributes
