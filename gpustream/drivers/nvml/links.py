"""A GPU's NVLinks, one by one."""

from functools import lru_cache
from typing import Any

from gpustream.drivers.nvml.device import Device, Entries, Key, classify, total_of
from gpustream.drivers.protocol import Parts, Status, link_tags
from gpustream.drivers.table import attempt, gather, in_64_bits

_COUNT = (91, 0)
_MOST_LINKS = 64
# The ids to add up and their unit, best first.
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


def read(gpu: Device, fields: tuple[str, ...]) -> Parts:
    count = attempt(lambda: total_of(gpu.field_values((_COUNT,)), (_COUNT,)), classify)
    if type(count) is Status or not 0 < count <= _MOST_LINKS:
        return Parts(
            [], dict.fromkeys(fields, count if type(count) is Status else Status.UNSUPPORTED)
        )
    keys = _keys(fields, count)
    entries = attempt(lambda: gpu.field_values(keys), classify) if keys else Entries()
    links = (
        (link_tags(link), {name: _value(gpu, entries, name, link) for name in fields})
        for link in range(count)
    )
    return gather(links, keep_empty=False)


@lru_cache(maxsize=64)
def _keys(fields: tuple[str, ...], count: int) -> tuple[Key, ...]:
    ids = {one for name in fields for ids, _ in _COUNTERS.get(name, ()) for one in ids}
    return tuple((one, link) for one in sorted(ids) for link in range(count))


def _value(gpu: Device, entries: Entries | Status, name: str, link: int) -> Any:
    if name == "link_active":
        return attempt(lambda: gpu.nvml.nvmlDeviceGetNvLinkState(gpu.handle, link), classify)
    if isinstance(entries, Status):
        return entries
    for ids, unit in _COUNTERS[name]:
        total = total_of(entries, tuple((one, link) for one in ids))
        if type(total) is not Status and type(total := in_64_bits(total * unit)) is not Status:
            return gpu.per_second(name, link, total) if name.endswith("_second") else total
        if total is not Status.UNSUPPORTED:
            break
    return total
