"""Runs amd-smi, and translates its values into gpustream's fields and units."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gpustream.doctor.tool import Query, Tool, ToolFailed, ToolGpu, quantity
from gpustream.drivers.amdsmi.device import ALL_ONES
from gpustream.drivers.protocol import Tags
from gpustream.fields.catalog import CATALOG
from gpustream.records import Value

# A bare `amd-smi metric` also reads the XGMI error status, and reading that clears it.
_METRIC_FLAGS = (
    *("--usage", "--power", "--clock", "--temperature", "--pcie", "--ecc", "--ecc-blocks"),
    *("--fan", "--energy", "--mem-usage"),
)
_STATIC_FLAGS = ("--asic", "--bus", "--vbios", "--ifwi", "--limit", "--driver", "--board")
# Either flag gives the state of each XGMI port. The first that the installed version has is used.
_LINK_FLAGS = ("--source-status", "--link-status")
_XGMI_PORTS = 8
_NO_FLAGS = "lists none of the usual flags"
_START_OF_JSON = re.compile(r"^[\[{]", re.MULTILINE)
# This maps a PCIe link's speed, in GT/s, to its generation.
_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}
# The tool's MB are 2^20 bytes.
_BYTES, _CELSIUS, _WATTS = {"MB": 2**20}, {"C": 1, "\N{DEGREE SIGN}C": 1}, {"W": 1}
_PERCENT, _MHZ = {"%": 1}, {"MHz": 1}

_Values = dict[str, Value | None]


class AmdSmi(Tool):
    """This queries AMD's `amd-smi`, with whichever of the usual flags the installed version has."""

    name = "amd-smi"

    def __init__(self, seconds: float, only: list[Tags] | None) -> None:
        super().__init__(seconds, only)
        # ROCm does not put its programs on the PATH.
        rocm = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"
        self.path = self.path or shutil.which(self.name, path=f"{rocm}/bin")
        self._addresses: dict[int, str] = {}
        self._flags: dict[str, list[str]] = {}

    def queries(self) -> list[Query]:
        return [
            partial(self._query, "list", (), lambda row: {"device_uuid": _text(row, "uuid")}),
            partial(self._query, "static", _STATIC_FLAGS, static_values),
            partial(self._query, "metric", _METRIC_FLAGS, metric_values),
            partial(_if_offered, partial(self._query, "bad-pages", (), bad_page_values)),
            partial(_if_offered, partial(self._query, "xgmi", _LINK_FLAGS, link_counts)),
        ]

    async def _query(
        self, command: str, flags: tuple[str, ...], values_of: Callable[[Any], _Values]
    ) -> list[ToolGpu]:
        """Run one of the tool's commands, and return each GPU with the values from `values_of`."""
        if command not in ("list", "static") and not self._addresses:
            return []  # `list` and `static` have both failed, and that is already reported.
        if flags and command not in self._flags:
            # The flags differ by version, and a virtual machine has fewer.
            offered = re.findall(r"--[\w-]+", await self.run(command, "--help"))
            if not (known := [flag for flag in flags if flag in offered]):
                raise ToolFailed(f"`amd-smi {command} --help` {_NO_FLAGS}")
            self._flags[command] = known[:1] if flags is _LINK_FLAGS else known
        names = [gpu.get("pci", gpu["index"]) for gpu in self.only or ()]
        selection = ["--gpu", *names] if names else []
        text = await self.run(command, *self._flags.get(command, ()), "--json", *selection)
        return self.parsed(partial(self._parse, values_of), text, command)

    def _parse(self, values_of: Callable[[Any], _Values], text: str) -> list[ToolGpu]:
        """Return the GPUs in a command's JSON output, and remember each index's PCI address."""
        gpus = []
        for row in rows_of(text):
            # Only `list` and `static` say which GPU has which index. A partition is listed like a
            # GPU, at the same address but for the function. Only a GPU's first partition is used.
            address = (_text(row, "bdf", "bus.bdf") or "").lower()
            if address and address[:-1] not in (seen[:-1] for seen in self._addresses.values()):
                self._addresses[row["gpu"]] = address
            if row["gpu"] in self._addresses:
                gpus.append(gpu := ToolGpu(pci=self._addresses[row["gpu"]]))
                gpu.add({"pci_address": address or None} | values_of(row))
                for port, state in link_states(row).items():
                    gpu.add({"link_active": state}, f"link {port}")
        if not gpus:
            raise ValueError("it gives the address of no GPU")
        return gpus


async def _if_offered(query: Query) -> list[ToolGpu]:
    """Run a query, and return no GPUs if the tool lacks its command.

    That is not a failure, since a virtual machine or an older version has fewer commands.
    """
    try:
        return await query()
    except ToolFailed as failure:
        if re.search(f"Command .* is (not supported|invalid)|{_NO_FLAGS}", str(failure)):
            return []
        raise


def rows_of(text: str) -> list[dict[str, Any]]:
    """Return one row for each GPU in the tool's JSON output, or raise ValueError if there is none.

    ROCm 6 prints a list of rows, and ROCm 7 puts that list under a key such as `gpu_data`.
    """
    rows, end = [], 0
    # Warnings, such as that the user is not in the group `render`, can come before the JSON.
    # Some versions of `xgmi` print two documents.
    while start := _START_OF_JSON.search(text, end):
        document, end = json.JSONDecoder().raw_decode(text, start.start())
        if isinstance(document, dict) and "gpu" not in document:
            lists = (value for value in document.values() if isinstance(value, list))
            document = [row for listed in lists for row in listed]
        rows += document if isinstance(document, list) else [document]
    if not (rows := [row for row in rows if type(_at(row, "gpu")) is int]):
        raise ValueError(f"it lists no GPU: {' '.join(text.split())[:120]!r}")
    return rows


def _at(row: Any, path: str) -> Any:
    """Return the value at a dotted path, or None if it is absent, as when its section is "N/A"."""
    for key in path.split("."):
        row = row.get(key) if isinstance(row, dict) else None
    return row


def _text(row: Any, *paths: str) -> str | None:
    """Return the first text at any of these paths that is neither empty nor "N/A"."""
    texts = (text.strip() for path in paths if isinstance(text := _at(row, path), str))
    return next((text for text in texts if text not in ("", "N/A")), None)


def _number(row: Any, path: str, units: Mapping[str, float] | None = None) -> int | float | None:
    """Return the number at a path, scaled by its unit. A bare number has the first of `units`."""
    found, sizes = _at(row, path), dict(units or {"": 1})
    if isinstance(found, dict):
        found = f"{found.get('value')} {found.get('unit')}"
    number = quantity(str(found), sizes | {"": next(iter(sizes.values()))})
    # Some versions print the all-ones value with which the library says "unsupported".
    return None if number in ALL_ONES else number


def _reading(row: Any, units: Mapping[str, float] | None, *paths: str) -> int | float | None:
    """Return the first reading at any of these paths that is not 0, which an absent sensor
    gives."""
    return next(filter(None, (_number(row, path, units) for path in paths)), None)


def _percent(row: Any, path: str) -> int | float | None:
    """Return the percentage at a path, or None if it is absent or over 100."""
    number = _number(row, path, _PERCENT)
    return number if number is not None and number <= 100 else None


def metric_values(row: Any) -> _Values:
    """Return the fields in one GPU's row of `amd-smi metric`."""
    values: _Values = {
        "gpu_util_percent": _percent(row, "usage.gfx_activity"),
        "memory_util_percent": _percent(row, "usage.umc_activity"),
        "fan_speed_percent": _percent(row, "fan.usage"),
        "power_watts": _reading(row, _WATTS, "power.socket_power"),
        "energy_joules": _reading(row, {"J": 1}, "energy.total_energy_consumption"),
        "temperature_celsius": _reading(row, _CELSIUS, "temperature.edge", "temperature.hotspot"),
        "memory_temperature_celsius": _reading(row, _CELSIUS, "temperature.mem"),
        "sm_clock_mhz": _reading(row, _MHZ, "clock.gfx_0.clk"),
        "memory_clock_mhz": _reading(row, _MHZ, "clock.mem_0.clk"),
        "pcie_link_width": _reading(row, None, "pcie.width"),
        "pcie_link_generation": _GENERATIONS.get(_number(row, "pcie.speed", {"GT/s": 1}) or 0),
        "pcie_replays": _number(row, "pcie.replay_count"),
    }
    if _number(row, "mem_usage.total_vram", _BYTES):
        for kind in ("total", "used", "free"):
            values[f"memory_{kind}_bytes"] = _number(row, f"mem_usage.{kind}_vram", _BYTES)
    blocks = _at(row, "ecc_blocks")
    if not isinstance(blocks, dict):
        blocks = {}
    for kind in ("correctable", "uncorrectable"):
        counts = {
            block.lower(): count
            for block in blocks
            if (count := _number(blocks[block], f"{kind}_count")) is not None
        }
        for block, count in counts.items():
            name = f"xgmi_{kind}_errors" if block == "xgmi_wafl" else f"ecc_{block}_{kind}_errors"
            values[name] = count if name in CATALOG else None
        # A board without ECC also gives a total of 0, so that counts only if it lists some blocks.
        total = _number(row, f"ecc.total_{kind}_count")
        values[f"ecc_{kind}_errors"] = total if total or counts else None
    return values


def static_values(row: Any) -> _Values:
    """Return the fields in one GPU's row of `amd-smi static`."""

    def hexadecimal(path: str) -> int | None:
        text = _text(row, path) or ""
        return int(text, 16) if re.fullmatch(r"0x(?!f{4})[0-9a-f]+", text.lower()) else None

    def unless_blank(path: str, prefix: str = "") -> str | None:
        text = _text(row, path)
        return text if text and text.removeprefix(prefix).strip("0fF ") else None

    limit = _reading(row, _WATTS, "limit.socket_power", "limit.ppt0.socket_power_limit")
    slowdown = ("limit.slowdown_edge_temperature", "limit.slowdown_hotspot_temperature")
    return {
        "device_name": _text(row, "asic.market_name"),
        "pci_device_id": hexadecimal("asic.device_id"),
        "pci_revision": hexadecimal("asic.rev_id"),
        "asic_serial": unless_blank("asic.asic_serial", "0x"),
        "gfx_target": unless_blank("asic.target_graphics_version", "gfx"),
        "oam_id": _number(row, "asic.oam_id"),
        "compute_units": _reading(row, None, "asic.num_compute_units"),
        "board_serial": unless_blank("board.product_serial"),
        "driver_version": _text(row, "driver.version"),
        "vbios_version": _text(row, "vbios.version", "ifwi.version"),
        "pcie_link_max_width": _reading(row, None, "bus.max_pcie_width"),
        "power_limit_watts": limit,
        "power_limit_requested_watts": limit,
        "slowdown_temperature_celsius": _reading(row, _CELSIUS, *slowdown),
    }


def link_states(row: Any) -> dict[int, int]:
    """Return 1 for each XGMI port that is up, and 0 for each that is down, by port number.

    The tool prints U for up, D for down, and X for a port that is not in use.
    """
    states = row.get("link_status")
    if not isinstance(states, list):
        return {}
    return {port: int(state == "U") for port, state in enumerate(states) if state in ("U", "D")}


def link_counts(row: Any) -> _Values:
    """Return the numbers of XGMI links that are up and down, if the row lists every port.

    Some versions print only as many ports as there are GPUs.
    """
    if not (states := list(link_states(row).values())) or len(row["link_status"]) < _XGMI_PORTS:
        return {}
    return {"interconnect_links_up": states.count(1), "interconnect_links_down": states.count(0)}


def bad_page_values(row: Any) -> _Values:
    """Return the fields in one GPU's row of `amd-smi bad-pages`."""

    def count(pages: Any) -> int | None:
        """Count the pages, which the tool gives as a list, as a lone page or as a sentence."""
        if isinstance(pages, list | dict):
            return len(pages) if isinstance(pages, list) else 1
        return 0 if str(pages).startswith("No bad pages") else None

    retired, pending, unreservable = (count(row.get(k)) for k in ("retired", "pending", "un_res"))
    if retired is None or pending is None or unreservable is None:
        return {}
    return {
        "retired_pages": retired + pending + unreservable,
        "pending_pages": pending,
        "page_retirement_pending": int(pending > 0),
    }
