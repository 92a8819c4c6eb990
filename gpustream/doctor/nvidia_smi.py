"""Reads nvidia-smi's values under gpustream's field names.

`--query-gpu` gives most of them quickly. The XML report adds those for which that has no name, and
`nvlink` adds those of the links.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from xml.etree import ElementTree

from gpustream.doctor.tool import Bits, Query, Tool, ToolFailed, ToolGpu, quantity
from gpustream.drivers.inventory import has_uuid
from gpustream.drivers.protocol import pci_address
from gpustream.records import Value

_Convert = Callable[[str], Value | None]


def _unit(name: str, size: float = 1) -> _Convert:
    return partial(quantity, units={name: size, "": size})


def _words(meanings: Mapping[str, int]) -> _Convert:
    return lambda text: meanings.get(text.lower())


def _text(text: str) -> str | None:
    """Errors such as `[Unknown Error]` have brackets in CSV, but not always in XML."""
    missing = r"|\[.*\]|N/A|Unknown.*|Not Supported|Insufficient .*|GPU is lost|GPU requires reset"
    return None if re.fullmatch(missing, text) else text


def _hexadecimal(text: str) -> int | None:
    return int(text, 16) if re.fullmatch(r"0x[0-9a-fA-F]+", text) else None


def _address(text: str) -> str | None:
    return pci_address(text) if re.fullmatch(r"[0-9a-fA-F]+:\w\w:\w\w\.\d", text) else None


def _device_id(text: str) -> int | None:
    return (_hexadecimal(text) or 0) >> 16 or None


def _positive(convert: _Convert) -> _Convert:
    """For readings where the driver gives 0 when it has no sensor."""
    return lambda text: convert(text) or None


_COUNT, _PERCENT, _MHZ, _WATTS = _unit(""), _unit("%"), _unit("MHz"), _unit("W")
_BYTES, _SECONDS, _CELSIUS = _unit("MiB", 2**20), _unit("us", 1e-6), _positive(_unit("C"))
_FLAG = _words({"no": 0, "yes": 1, "disabled": 0, "enabled": 1, "0": 0, "1": 1})
_RECOVERY = _words({"none": 0, "reset": 1, "reboot": 2, "drain p2p": 3, "drain and reset": 4})

# Each name of --query-gpu, with the field that it is compared with.
_COLUMNS: dict[str, tuple[str, _Convert]] = {
    "uuid": ("device_uuid", _text),
    "pci.bus_id": ("pci_address", _address),
    "name": ("device_name", _text),
    "serial": ("board_serial", _text),
    "count": ("node_gpus", _COUNT),
    "pci.device_id": ("pci_device_id", _device_id),
    "driver_version": ("driver_version", _text),
    "vbios_version": ("vbios_version", _text),
    "inforom.img": ("inforom_image_version", _text),
    "inforom.oem": ("inforom_oem_version", _text),
    "inforom.ecc": ("inforom_ecc_version", _text),
    "inforom.pwr": ("inforom_power_version", _text),
    "utilization.gpu": ("gpu_util_percent", _PERCENT),
    "utilization.memory": ("memory_util_percent", _PERCENT),
    "utilization.encoder": ("encoder_util_percent", _PERCENT),
    "utilization.decoder": ("decoder_util_percent", _PERCENT),
    "memory.total": ("memory_total_bytes", _BYTES),
    "memory.reserved": ("memory_reserved_bytes", _BYTES),
    "memory.used": ("memory_used_bytes", _BYTES),
    "memory.free": ("memory_free_bytes", _BYTES),
    "power.draw": ("power_watts", _WATTS),
    "power.draw.instant": ("power_instant_watts", _WATTS),
    "power.limit": ("power_limit_requested_watts", _positive(_WATTS)),
    "enforced.power.limit": ("power_limit_watts", _positive(_WATTS)),
    "temperature.gpu": ("temperature_celsius", _CELSIUS),
    "temperature.memory": ("memory_temperature_celsius", _CELSIUS),
    "fan.speed": ("fan_speed_percent", _PERCENT),
    "pstate": ("performance_state", _words({f"p{state}": state for state in range(16)})),
    "clocks.current.sm": ("sm_clock_mhz", _MHZ),
    "clocks.current.memory": ("memory_clock_mhz", _MHZ),
    "clocks_event_reasons.active": ("clock_event_reasons", _hexadecimal),
    "clocks_throttle_reasons.active": ("clock_event_reasons", _hexadecimal),
    "clocks_event_reasons_counters.sw_power_cap": ("power_throttle_seconds", _SECONDS),
    "clocks_event_reasons_counters.sync_boost": ("sync_boost_throttle_seconds", _SECONDS),
    "pcie.link.gen.current": ("pcie_link_generation", _positive(_COUNT)),
    "pcie.link.gen.max": ("pcie_link_max_generation", _positive(_COUNT)),
    "pcie.link.width.current": ("pcie_link_width", _positive(_COUNT)),
    "pcie.link.width.max": ("pcie_link_max_width", _positive(_COUNT)),
    "ecc.errors.corrected.volatile.total": ("ecc_correctable_errors", _COUNT),
    "ecc.errors.uncorrected.volatile.total": ("ecc_uncorrectable_errors", _COUNT),
    "ecc.errors.corrected.aggregate.total": ("ecc_correctable_lifetime_errors", _COUNT),
    "ecc.errors.uncorrected.aggregate.total": ("ecc_uncorrectable_lifetime_errors", _COUNT),
    "retired_pages.single_bit_ecc.count": ("retired_pages_correctable", _COUNT),
    "retired_pages.double_bit.count": ("retired_pages_uncorrectable", _COUNT),
    "retired_pages.pending": ("page_retirement_pending", _FLAG),
    "remapped_rows.correctable": ("remapped_rows_correctable", _COUNT),
    "remapped_rows.uncorrectable": ("remapped_rows_uncorrectable", _COUNT),
    "remapped_rows.pending": ("row_remap_pending", _FLAG),
    "remapped_rows.failure": ("row_remap_failed", _FLAG),
    "gpu_recovery_action": ("recovery_action", _RECOVERY),
    "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded": ("sram_threshold_exceeded", _FLAG),
    "inforom.checksum_validation": ("inforom_valid", _words({"valid": 1, "corrupted": 0})),
    "persistence_mode": ("persistence_mode", _FLAG),
    "mig.mode.current": ("mig_enabled", _FLAG),
}
_OTHER_COLUMNS = ("ecc.mode.current", "fabric.state", "fabric.status")

_ELEMENTS: dict[str, tuple[str, _Convert]] = {
    "product_brand": ("device_brand", _text),
    "pci/replay_counter": ("pcie_replays", _COUNT),
    "temperature/gpu_temp_slow_threshold": ("slowdown_temperature_celsius", _CELSIUS),
    "ecc_errors/aggregate/sram_threshold_exceeded": ("sram_threshold_exceeded", _FLAG),
    "ecc_errors/channel_repair_pending": ("channel_repair_pending", _FLAG),
    "ecc_errors/tpc_repair_pending": ("tpc_repair_pending", _FLAG),
    "ecc_errors/unrepairable_memory": ("memory_unrepairable", _FLAG),
    "remapped_rows/remapped_row_corr": ("remapped_rows_correctable", _COUNT),
    "remapped_rows/remapped_row_unc": ("remapped_rows_uncorrectable", _COUNT),
    "remapped_rows/remapped_row_pending": ("row_remap_pending", _FLAG),
    "remapped_rows/remapped_row_failure": ("row_remap_failed", _FLAG),
}
_MIG_ELEMENTS: dict[str, tuple[str, _Convert]] = {
    "device_attributes/shared/multiprocessor_count": ("compute_units", _COUNT),
    "fb_memory_usage/total": ("memory_total_bytes", _BYTES),
    "fb_memory_usage/used": ("memory_used_bytes", _BYTES),
    "fb_memory_usage/free": ("memory_free_bytes", _BYTES),
}
# Each of these is two bits of fabric_health_mask, in this order.
_FABRIC_HEALTH = (
    "bandwidth",
    "route_recovery_in_progress",
    "route_unhealthy",
    "access_timeout_recovery",
)
_FABRIC_VERDICTS = {"true": 1, "degraded": 1, "false": 2, "full": 2}

# Each label of `nvlink`, with the link's field and the GPU's field for the sum over its links.
_LINK_COUNTERS = {
    "replay errors": ("link_replay_errors", "nvlink_replay_errors"),
    "recovery errors": ("link_recovery_errors", "nvlink_recovery_errors"),
    "crc errors": ("link_crc_errors", "nvlink_crc_flit_errors"),
    "rx errors": ("link_rx_errors", "nvlink_rx_errors"),
    "symbol errors": ("link_symbol_errors", "nvlink_symbol_errors"),
    "link recovery successful events": (
        "link_recoveries_successful",
        "nvlink_recoveries_successful",
    ),
    "link recovery failed events": ("link_recoveries_failed", "nvlink_recoveries_failed"),
    "data tx": ("link_tx_bytes", "interconnect_tx_bytes"),
    "data rx": ("link_rx_bytes", "interconnect_rx_bytes"),
}


class NvidiaSmi(Tool):
    name = "nvidia-smi"
    _columns: list[str] | None = None
    _with_a_link_down: frozenset[str | None] = frozenset()

    def queries(self) -> list[Query]:
        return [
            self._query_gpus,
            partial(self._query_links, "-s"),
            partial(self._query_links, "-e"),
            partial(self._query_links, "-gt", "d"),
            self._query_xml,
        ]

    def _selection(self) -> list[str]:
        """One lost GPU can fail a whole run, unless it is left out."""
        names = (gpu["id"] if has_uuid(gpu) else gpu["index"] for gpu in self.only or ())
        return ["-i", ",".join(names)] if self.only else []

    async def _query_gpus(self) -> list[ToolGpu]:
        if not self._columns:
            # One name that this version lacks would fail the whole query.
            self._columns = known_columns(await self.run("--help-query-gpu"))
        if "uuid" not in self._columns:
            raise ToolFailed("`nvidia-smi --help-query-gpu` does not list the names of fields")
        query = f"--query-gpu={','.join(self._columns)}"
        text = await self.run(query, "--format=csv,noheader", *self._selection())
        return self.parsed(partial(parse_csv, self._columns), text, "--query-gpu")

    async def _query_xml(self) -> list[ToolGpu]:
        return self.parsed(parse_xml, await self.run("-q", "-x", *self._selection()), "-q -x")

    async def _query_links(self, *flags: str) -> list[ToolGpu]:
        text = await self.run("nvlink", *flags, *self._selection())
        gpus = self.parsed(parse_links, text, "nvlink")
        for gpu in gpus:
            if any(name == "link_active" and not up for (_, name), up in gpu.values.items()):
                self._with_a_link_down |= {gpu.uuid}
            elif flags != ("-s",) and gpu.uuid in self._with_a_link_down:
                # The tool leaves out a link that is down, whose count is still in the GPU's sums.
                gpu.values = {key: value for key, value in gpu.values.items() if key[0]}
        return gpus


def known_columns(help_text: str) -> list[str]:
    headings = (line for line in help_text.splitlines() if line.startswith('"'))
    known = {name for line in headings for name in re.findall(r'"([\w.]+)"', line)}
    return [name for name in (*_COLUMNS, *_OTHER_COLUMNS) if name in known]


def parse_csv(columns: list[str], text: str) -> list[ToolGpu]:
    # Warnings, such as that of a corrupted InfoROM, come on lines of their own among the rows.
    rows = [line.split(",") for line in text.splitlines()]
    if not (rows := [row for row in rows if len(row) == len(columns)]):
        raise ValueError(f"it has no row of {len(columns)} values: {text.strip()[:80]!r}")
    return [_from_row(dict(zip(columns, map(str.strip, row), strict=True))) for row in rows]


def _from_row(row: dict[str, str]) -> ToolGpu:
    gpu = ToolGpu(_text(row["uuid"]), _address(row.get("pci.bus_id", "")))
    gpu.is_ecc_off = row.get("ecc.mode.current") == "Disabled"
    values = {name: to(row[column]) for column, (name, to) in _COLUMNS.items() if column in row}
    if values.get("memory_total_bytes") == 0:  # The GPU shares the host's memory.
        values = {name: one for name, one in values.items() if not name.endswith("_bytes")}
    pages = [values.get(f"retired_pages_{kind}") for kind in ("correctable", "uncorrectable")]
    if isinstance(pages[0], int) and isinstance(pages[1], int):
        values["retired_pages"] = pages[0] + pages[1]
    gpu.add(values)
    gpu.add(_fabric(row.get("fabric.state", ""), row.get("fabric.status", "")))
    return gpu


def _fabric(state: str, status: str) -> dict[str, int | None]:
    if state != "Completed":
        return {"fabric_state": {"Not Started": 1, "In Progress": 2}.get(state)}
    if status == "Success":
        return {"fabric_state": 3, "fabric_error_code": 0}
    return {"fabric_state": 4 if status.strip("[]") not in ("", "N/A") else None}


def parse_xml(text: str) -> list[ToolGpu]:
    # A process can have a name that makes the XML invalid.
    text = re.sub(r"<processes>.*?</processes>", "", text, flags=re.DOTALL)
    try:
        root = ElementTree.fromstring(text[max(0, text.find("<nvidia_smi_log")) :])
    except ElementTree.ParseError as error:
        raise ValueError(f"it is not XML ({error})") from None
    return [_from_element(element) for element in root.findall("gpu")]


def _from_element(element: ElementTree.Element) -> ToolGpu:
    def text_at(path: str, within: ElementTree.Element = element) -> str:
        return within.findtext(path, "").strip()

    gpu = ToolGpu(_text(text_at("uuid")), _address(element.get("id", "")))
    gpu.add({name: to(text_at(path)) for path, (name, to) in _ELEMENTS.items()})
    gpu.add(_fabric(text_at("fabric/state"), text_at("fabric/status")))
    value = known = 0
    for place, item in enumerate(_FABRIC_HEALTH):
        if verdict := _FABRIC_VERDICTS.get(text_at(f"fabric/health/{item}").lower()):
            value, known = value | verdict << 2 * place, known | 3 << 2 * place
    gpu.add({"fabric_health_mask": Bits(value, known) if known else None})
    instances = set()
    for mig in element.findall("mig_devices/mig_device"):
        # Compute instances share the memory of their GPU instance, which gpustream counts once.
        if (instance := text_at("gpu_instance_id", mig)) not in instances:
            instances.add(instance)
            values = {name: to(text_at(path, mig)) for path, (name, to) in _MIG_ELEMENTS.items()}
            gpu.add(values, f"MIG {instance}.{text_at('compute_instance_id', mig)}")
    return gpu


def parse_links(text: str) -> list[ToolGpu]:
    gpus = []
    sections = re.split(r"^GPU \d+: .*\(UUID: (\S+)\)\s*$", text, flags=re.MULTILINE)
    for uuid, section in zip(sections[1::2], sections[2::2], strict=True):
        gpus.append(gpu := ToolGpu(uuid))
        totals: dict[str, int | float] = {}
        for link, rest in re.findall(r"^\s*Link (\d+): (.*?)\s*$", section, re.MULTILINE):
            label, _, number = rest.partition(": ")
            if rest == "<inactive>" or re.fullmatch(r"[\d.]+ GB/s", rest):
                gpu.add({"link_active": int(rest != "<inactive>")}, f"link {link}")
            elif label.lower() in _LINK_COUNTERS:
                name, total = _LINK_COUNTERS[label.lower()]
                gpu.add({name: (count := quantity(number, {"": 1, "KiB": 1024}))}, f"link {link}")
                if count is not None:
                    totals[total] = totals.get(total, 0) + count
        states = [state for (_, name), state in gpu.values.items() if name == "link_active"]
        # A port that the board never uses is shown as inactive too.
        gpu.uncertain = tuple(k for k, up in gpu.values.items() if k[1] == "link_active" and not up)
        # A link in a state that is not known here, such as asleep, may count as up.
        if states and len(states) == len(re.findall(r"Link \d+: [^:\n]*$", section, re.MULTILINE)):
            totals["interconnect_links_up"] = states.count(1)
        elif "information as all links are inactive" in section.lower():
            totals["interconnect_links_up"] = 0
            gpu.uncertain = ((None, "interconnect_links_up"),)
        gpu.add(totals)
    return gpus
