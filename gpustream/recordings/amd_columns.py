"""Maps the columns of `amd-smi metric --csv` and `amd-smi monitor` to fields.

The headings and units are those of amdsmi_cli in https://github.com/ROCm/amdsmi, from ROCm 5.7 to
7.
"""

import re
from fractions import Fraction

from gpustream.recordings import smi_columns
from gpustream.recordings.columns import Column

# amd-smi writes MB and GB, but means MiB and GiB.
_MIB = "mb", Fraction(2**20)
_MEMORY_USE = Column("memory_util_percent", "%")
_MEMORY_TEMPERATURE = Column("memory_temperature_celsius", "c")
# Where a row has two readings of one field, the first that is not missing counts. So the edge's
# temperature goes before the hotspot's, as it does in the `amdsmi` source.
# fmt: off
_COLUMNS = {
    "gfx_activity gfx_usage gfx gfx_util gfx%": Column("gpu_util_percent", "%"),
    "umc_activity mem_usage mem_util mem%": _MEMORY_USE,
    "socket_power average_socket_power current_power power_usage": Column("power_watts", "w"),
    "max_power pwr_cap": Column("power_limit_watts", "w"),
    "edge hotspot hotspot_temperature gpu_temp gpu_t": Column("temperature_celsius", "c"),
    "memory_temperature mem_temp mem_t": _MEMORY_TEMPERATURE,
    "gfx_0_clk cur_clk gfx_clk gfx_clock": Column("sm_clock_mhz", "mhz"),
    "mem_0_clk mem_cur_clk mem_clock": Column("memory_clock_mhz", "mhz"),
    "used_vram vram_used gtt_used": Column("memory_used_bytes", *_MIB),
    "free_vram vram_free gtt_free": Column("memory_free_bytes", *_MIB),
    "total_vram vram_total gtt_total": Column("memory_total_bytes", *_MIB),
    "vram_percent vram% gtt%": Column("memory_used_percent", "%"),
    "encoder enc_util enc%": Column("encoder_util_percent", "%"),
    "decoder dec_util dec%": Column("decoder_util_percent", "%"),
    "total_correctable_count total_correctable single_bit_ecc single_ecc":
        Column("ecc_correctable_errors"),
    "total_uncorrectable_count total_uncorrectable double_bit_ecc double_ecc":
        Column("ecc_uncorrectable_errors"),
    "replay_count pcie_replay": Column("pcie_replays"),
    "width current_lanes": Column("pcie_link_width"),
    "bandwidth pcie_bw": Column("pcie_bytes_per_second", "", Fraction(125_000)),
    "total_energy_consumption": Column("energy_joules", "j"),
}
# fmt: on
_BY_HEADING = {name: column for names, column in _COLUMNS.items() for name in names.split()}
# Only these headings prove that a log is amd-smi's. Someone's own script could use the others.
_AMD_ONLY_HEADINGS = re.compile(
    r"(gfx|umc|socket|hotspot|mem_0)(_\w+)?|(used|free|total)_vram|xcp|single_bit_ecc|pcie_bw"
    r"|average_socket_power|total_correctable\w*|nak_sent_count|current_gfx_voltage"
)
_MONITOR_HEADINGS = {
    "timestamp",
    "gpu",
    "power_usage",
    "mem",
    "mem_clock",
    "vram_used",
    "vram_total",
}
_MONITOR_HEADINGS |= {"vram_free", "vram_percent", "max_power"}
_NOTICE = re.compile(r"'?CTRL'? \+ 'C' to stop|PROCESS INFO:|WARNING: |AMDSMI Tool: ", re.I)
# Before ROCm 6.2 a reading that the GPU lacks could come as all ones.
_UNKNOWN = re.compile(r"(n/a|65535|4294967295|18446744073709551615)(\.0)?(\s.*)?", re.I)
_GIGABYTES = re.compile(r"([0-9]{1,4}(?:[.,][0-9]{1,2})?) ?GB", re.I)


class RepeatedRows:
    """This finds the rows in which `monitor --violation` repeats a GPU for each partition (XCP)."""

    def __init__(self, headings: list[str]) -> None:
        names = list(map(_plain, headings))
        self._places = [names.index(name) for name in ("gpu", "xcp") if name in names]
        self._first: dict[str, str] = {}

    def is_repeat(self, cells: list[str]) -> bool:
        """Return whether the row is a repeat: the GPU's first row named another partition."""
        if len(self._places) < 2 or len(cells) <= max(self._places):
            return False
        gpu, partition = (cells[place] for place in self._places)
        return len(gpu) <= 3 and partition != self._first.setdefault(gpu, partition)


def _plain(heading: str) -> str:
    """Return a heading in lower case, with underscores in place of spaces."""
    return "_".join(heading.lower().split())


def find(heading: str) -> Column | None:
    """Return the column that a heading names, in amd-smi's or nvidia-smi's spelling."""
    return _BY_HEADING.get(_plain(heading)) or smi_columns.find(heading)


def are_amd_headings(headings: list[str]) -> bool:
    """Return whether these are the headings of a CSV file that amd-smi wrote."""
    names = {_plain(heading) for heading in headings if heading}
    if "pid" in names and not names & {"gfx_activity", "gfx_clk", "socket_power"}:
        return False  # In amd-smi's table of processes, `gfx` and `mem_usage` mean other things.
    is_monitor = (
        "gpu" in names and {"timestamp", "gpu"} < names | {"timestamp"} <= _MONITOR_HEADINGS
    )
    return is_monitor or any(map(_AMD_ONLY_HEADINGS.fullmatch, names))


def csv_columns(headings: list[str]) -> list[Column | None]:
    """Return the column for each heading of a CSV file, or None where there is no field.

    The CSV has no units, and some headings mean different things in different commands. The other
    headings show which command it was.
    """
    names = list(map(_plain, headings))
    special: dict[str, Column] = {}
    if "hotspot" in names or "edge" in names:  # The command was `metric`.
        special["mem"] = _MEMORY_TEMPERATURE
    elif "gfx" in names or "mem_clock" in names:  # The command was `monitor`.
        special["mem"] = _MEMORY_USE
    if "rpm" in names:
        special["usage"] = Column("fan_speed_percent", "%")
    # Since ROCm 6.4, `monitor` with no flags leaves out the memory's clock, and gives GB for MB.
    if "gfx_clk" in names and "mem" in names and "mem_clock" not in names:
        for name in ("vram_used", "vram_total"):
            special[name] = _BY_HEADING[name]._replace(unit="gb", size=Fraction(2**30))
    return [special.get(name) or find(name) for name in names]


def tidied(cells: list[str], columns: list[Column | None]) -> list[str]:
    """Return a row's cells with amd-smi's ways to say "unknown" as N/A, and sizes in their unit."""
    cells = cells.copy()
    for place, (cell, column) in enumerate(zip(cells, columns, strict=False)):
        if not column or not column.is_reading:
            continue
        is_size = column.name.endswith("_bytes")
        if _UNKNOWN.fullmatch(cell) and not (is_size and cell.startswith("65535")):
            cells[place] = "N/A"
        elif column.unit == "mb" and (found := _GIGABYTES.fullmatch(cell)):
            cells[place] = f"{float(found[1].replace(',', '.')) * 1024:.1f}"
    return cells


def is_notice(line: str) -> bool:
    """Return whether this is one of the notices that amd-smi prints between its tables."""
    return bool(_NOTICE.match(line.lstrip('"')))
