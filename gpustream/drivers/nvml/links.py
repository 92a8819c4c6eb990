"""Reads the state, the traffic and the errors of each of a GPU's NVLinks."""

from functools import lru_cache
from typing import Any

from gpustream.drivers.nvml.device import Device, Entries, Key, classify, total_of
from gpustream.drivers.protocol import Parts, Status, link_tags
from gpustream.drivers.table import attempt, collect_parts, in_64_bits

_COUNT = (91, 0)
_STATE = 165
_MOST_LINKS = 64
# Each field has one or more choices, best first: the field ids to add up, and the size of their
# unit.
_COUNTERS: dict[str, tuple[tuple[tuple[int, ...], int], ...]] = {
    "link_tx_bytes": (((138,), 1024), ((202,), 1)),
    "link_rx_bytes": (((139,), 1024), ((204,), 1)),
    "link_bytes_per_second": (((138, 139), 1024), ((202, 204), 1)),
    "link_replay_errors": (((161,), 1),),
    "link_recovery_errors": (((162,), 1),),
    "link_crc_errors": (((163,), 1),),
    "link_rx_errors": (((208,), 1),),
    "link_symbol_errors": (((221,), 1),),
    "link_recoveries_successful": (((213,), 1),),
    "link_recoveries_failed": (((214,), 1),),
}
FIELDS = ("link_active", *_COUNTERS)


def link_count(gpu: Device) -> int | Status:
    """Return how many NVLink ports the GPU has, connected or not."""
    count: int | Status = attempt(lambda: gpu.field_values((_COUNT,))[_COUNT], classify)
    return count if isinstance(count, Status) or 0 < count <= _MOST_LINKS else Status.UNSUPPORTED


def link_states(gpu: Device, count: int) -> list[int | Status]:
    """Return 1 for each port that is up and 0 for each that is down. Some ports refuse to say."""
    keys = tuple((_STATE, link) for link in range(count))
    entries = attempt(lambda: gpu.field_values(keys), classify)
    if not isinstance(entries, Status) and any(type(state) is int for state in entries.values()):
        # Only this field id tells a link that sleeps to save power from one that is down.
        return [s if isinstance(s, Status) else int(s != 0) for s in entries.values()]
    return [
        attempt(lambda: gpu.nvml.nvmlDeviceGetNvLinkState(gpu.handle, link), classify)  # noqa: B023
        for link in range(count)
    ]


def read(gpu: Device, fields: tuple[str, ...]) -> Parts:
    """Return a sample of these fields for each link that gives any of them."""
    if isinstance(count := link_count(gpu), Status):
        return Parts([], dict.fromkeys(fields, count))
    keys = _keys(fields, count)
    entries = attempt(lambda: gpu.field_values(keys), classify) if keys else Entries()
    states = link_states(gpu, count) if "link_active" in fields else []

    def value(name: str, link: int) -> Any:
        return states[link] if name == "link_active" else _counter(gpu, entries, name, link)

    links = (
        (link_tags(link), {name: value(name, link) for name in fields}) for link in range(count)
    )
    return collect_parts(links, keep_empty=False)


@lru_cache(maxsize=64)
def _keys(fields: tuple[str, ...], count: int) -> tuple[Key, ...]:
    """Return the field ids and scopes that these fields need, for `count` links."""
    ids = {field_id for name in fields for ids, _ in _COUNTERS.get(name, ()) for field_id in ids}
    return tuple((field_id, link) for field_id in sorted(ids) for link in range(count))


def _counter(gpu: Device, entries: Entries | Status, name: str, link: int) -> Any:
    """Return one link's value of a field, from the first set of ids that the GPU supports."""
    if isinstance(entries, Status):
        return entries
    for ids, unit in _COUNTERS[name]:
        total = total_of(entries, tuple((field_id, link) for field_id in ids))
        if type(total) is not Status and type(total := in_64_bits(total * unit)) is not Status:
            return gpu.per_second(name, link, total) if name.endswith("_second") else total
        if total is not Status.UNSUPPORTED:
            break
    return total
