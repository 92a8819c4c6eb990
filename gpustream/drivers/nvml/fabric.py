"""Reads the health of a GPU's NVLinks taken together, and of the fabric that they join.

Each link costs the driver a request to the GPU's firmware, and an H100 has 18 links. So these calls
are made every few seconds, and the polls in between repeat their answers.
"""

import ctypes
import math
from collections.abc import Iterable
from functools import cache, partial
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from gpustream.drivers import pci
from gpustream.drivers.device_cache import SLOW_SECONDS, cached_call
from gpustream.drivers.nvml.device import Device, classify
from gpustream.drivers.nvml.links import link_count, link_states
from gpustream.drivers.protocol import Status
from gpustream.drivers.table import Call, FieldCall, Pick, Table, attempt, in_64_bits, read_fields

_ALL_LINKS = 0xFFFFFFFF
_MOST_PORTS = 18
_LINKS_TO_SWITCHES = (147, 0)
_IN_PROGRESS, _COMPLETED = 2, 3
# This maps NVML's error codes to DCGM's. Any other code becomes DCGM's -8, "NVML error".
_DCGM_CODES = {0: 0, 2: -1, 3: -6, 4: -17, 6: -14, 10: -11, 15: -18, 16: -19, 23: -49}
# These export models are sold with only this many of their chip's links in use.
_REDUCED_MODELS, _REDUCED_LINKS = ("A800", "H800"), 8

# Before NVLink5, each field has an id for one link, and an older id for all links together. On
# Hopper the older ids succeed but stay at 0 (DataDog/datadog-agent#55966), so they are only the
# fallback.
_NVLINK4_ERRORS = {
    "nvlink_crc_flit_errors": (163, 38),
    "nvlink_crc_data_errors": (None, 45),
    "nvlink_replay_errors": (161, 52),
    "nvlink_recovery_errors": (162, 59),
}
_NVLINK5_ERRORS = {
    "nvlink_rx_errors": 208,
    "nvlink_symbol_errors": 221,
    "nvlink_recoveries_successful": 213,
    "nvlink_recoveries_failed": 214,
}


def _count_ports(device: Device) -> int | Status:
    """Return how many NVLink ports the GPU has.

    NVML's own count may leave out links that are down, so the ports beyond it are queried too.
    """
    reported = link_count(device)
    if isinstance(reported, Status) and reported is not Status.UNSUPPORTED:
        return reported
    count = 0 if isinstance(reported, Status) else reported
    ask = partial(device.nvml.nvmlDeviceGetNvLinkState, device.handle)
    while count < _MOST_PORTS and not isinstance(attempt(partial(ask, count), classify), Status):
        count += 1
    return count or Status.UNSUPPORTED


_link_count = cached_call(_count_ports, math.inf)


class _Links(NamedTuple):
    """This counts a GPU's links. `down` is UNSUPPORTED if some ports are not meant to be up."""

    up: int
    down: int | Status


def _links(device: Device) -> _Links | Status:
    """Count the links that are up, and those that are down although they should be up."""
    if isinstance(count := _link_count(device), Status):
        return count
    states = link_states(device, count)
    # On some boards a port that is down is "not supported". Any other refusal hides its state.
    why = _worst(state for state in states if isinstance(state, Status))
    if why is not Status.UNSUPPORTED:
        return why
    up, down = states.count(1), states.count(0)
    if not _is_wired_to_a_fabric(device, up):
        return _Links(up, Status.UNSUPPORTED)
    if any(model in device.tags.get("model", "") for model in _REDUCED_MODELS):
        down = min(down, max(_REDUCED_LINKS - up, 0))
    return _Links(up, down)


def _is_wired_to_a_fabric(device: Device, links_up: int) -> bool:
    """Return whether every port should be up. On a PCIe card, ports with no bridge are down."""
    # A virtual machine with one GPU of a larger board has that GPU's links turned off.
    if not links_up and device.nvml.nvmlDeviceGetCount() == 1:
        return False
    state = read_fields(TABLE, ("fabric_state",), device, classify).values.get("fabric_state")
    if isinstance(state, int) and (links_up or state >= _IN_PROGRESS):
        return True
    return bool(_has_switches(device))


@cached_call
def _has_switches(device: Device) -> bool:
    """Return whether the node has NVSwitches. An A100 reports no other evidence of a fabric."""
    links = device.field_values((_LINKS_TO_SWITCHES,))[_LINKS_TO_SWITCHES]
    return (type(links) is int and links > 0) or pci.has_nvswitch()


def _nvlink4_errors(device: Device) -> dict[str, int | Status] | Status:
    """Return each error counter of NVLink4 and earlier, summed over the GPU's links."""
    if (count := _link_count(device)) is Status.UNSUPPORTED:
        # An old driver that cannot count the links may still have the totals.
        count = 0
    elif isinstance(count, Status):
        return count
    keys = [(total, 0) for _, total in _NVLINK4_ERRORS.values()]
    keys += [
        (link_field, link)
        for link_field, _ in _NVLINK4_ERRORS.values()
        if link_field
        for link in range(count)
    ]
    entries = device.field_values(tuple(keys))
    # A link that goes down stops answering. Its last count stays in the sum, which would
    # otherwise fall, and then seem to grow when the link came back.
    device.link_errors.update({key: n for key, n in entries.items() if type(n) is int})
    found: dict[str, int | Status] = {}
    for name, (link_field, total) in _NVLINK4_ERRORS.items():
        link_keys = [(link_field, link) for link in range(count)] if link_field else []
        if any(type(entries[key]) is int for key in link_keys):
            found[name] = in_64_bits(sum(device.link_errors.get(key, 0) for key in link_keys))
        elif (why := _worst(entries[key] for key in link_keys)) is not Status.UNSUPPORTED:
            found[name] = why
        else:
            found[name] = entries[total, 0]
    return found


def _nvlink5_errors(device: Device) -> dict[str, int | Status]:
    """Return each error counter of NVLink5, which NVML itself sums over the GPU's links."""
    entries = device.field_values(
        tuple((field_id, _ALL_LINKS) for field_id in _NVLINK5_ERRORS.values())
    )
    return dict(zip(_NVLINK5_ERRORS, entries.values(), strict=True))


def _worst(refusals: Iterable[Any]) -> Status:
    """Return the first reason that is more than "unsupported", if there is one."""
    return next((why for why in refusals if why is not Status.UNSUPPORTED), Status.UNSUPPORTED)


@cache
def info_call(version: int) -> Call:
    """Return the call for this version of NVML's struct of facts about the fabric."""
    suffix, function = (f"_v{version}", "V") if version > 1 else ("", "")

    def call(device: Device) -> Any:
        info = getattr(device.nvml, f"c_nvmlGpuFabricInfo{suffix}_t")()
        ask = getattr(device.nvml, f"nvmlDeviceGetGpuFabricInfo{function}")
        ask(device.handle, ctypes.byref(info))
        return info if info.state else Status.UNSUPPORTED

    return cached_call(call, SLOW_SECONDS)


def routes(pick: Pick) -> tuple[FieldCall, ...]:
    """Return the routes to a value in NVML's fabric struct, with the newer version first."""
    return FieldCall(info_call(2), pick), FieldCall(info_call(1), pick)


def _fabric_state(info: Any) -> int:
    """Return the fabric's state in DCGM's numbering: 3 is success, 4 failure and 5 unknown."""
    if info.state == _COMPLETED:
        return 4 if info.status else 3
    return int(info.state) if info.state < _COMPLETED else 5


def _fabric_error(info: Any) -> int | Status:
    """Return DCGM's error code for the GPU's registration with the fabric, once that has ended."""
    return _DCGM_CODES.get(info.status, -8) if info.state == _COMPLETED else Status.WAITING


def _slow(call: Call, pick: Pick) -> tuple[FieldCall, ...]:
    """Return a route whose call is made only every few seconds."""
    return (FieldCall(cached_call(call, SLOW_SECONDS), pick),)


TABLE: Table = {
    "interconnect_links_up": _slow(_links, attrgetter("up")),
    "interconnect_links_down": _slow(_links, attrgetter("down")),
    **{name: _slow(_nvlink4_errors, itemgetter(name)) for name in _NVLINK4_ERRORS},
    **{name: _slow(_nvlink5_errors, itemgetter(name)) for name in _NVLINK5_ERRORS},
    "fabric_state": routes(_fabric_state),
    "fabric_error_code": routes(_fabric_error),
    "fabric_health_mask": routes(attrgetter("healthMask")),
}
