"""Reads the text table that `amd-smi monitor` prints.

Its cells hold spaces ("137 W", "0.3/ 48.0 GB"), and a long one runs into its neighbour. A row is
therefore split by a pattern for a cell, and not at spaces or at the header's columns.
"""

import re

from gpustream.formats.jsonl import BadRecord
from gpustream.recordings import amd_columns
from gpustream.recordings.columns import Column
from gpustream.recordings.table import Hints
from gpustream.recordings.vendor_log import VendorLog

_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"
# The degree sign is lost or garbled where the terminal's encoding is not UTF-8.
_UNIT = r"(?P<unit>W|%|MHz|[MG]B(?!/))|M[bB]/s|[^\x00-\x7f]{0,2}C\b"
_CELL = re.compile(
    rf"(?P<number>{_NUMBER}|N/A)(?:/ *(?P<total>{_NUMBER}))?(?:\s?(?:{_UNIT}))?|\[[^\]]*\]|\S+"
)
_USED_OF_TOTAL = ("vram_usage", "gtt_usage")
_ONLY_IN_CSV = {"power_usage", "hotspot_temperature", "gfx", "mem", "encoder", "gfx_activity"}
_POWER = Column("power_watts", "w")
_ONLY_IN_TEXT = re.compile(
    r"xcp|gpu_t|(gfx|mem|enc|dec)(%|_util|_clock)|(vram|gtt)_(used|usage)|single_ecc|pcie_bw"
)


class AmdMonitor(VendorLog):
    """This reads a log of `amd-smi monitor`."""

    _vendor = "amd"

    def __init__(self, hints: Hints) -> None:
        super().__init__(hints)
        self._printed: list[str] = []
        """These are the headings as printed. One of them can cover both used and total memory."""
        self._repeats = amd_columns.RepeatedRows([])

    def _cells(self, line: str) -> list[str] | None:
        if amd_columns.is_notice(line):
            return None
        if is_header(line):
            self._use_header(line.lower().split())
            return None
        found = list(_CELL.finditer(line))
        if "single_ecc" in self._printed and len(found) == len(self._printed) - 1:
            # A GPU that cannot count ECC errors has one N/A for the two columns.
            place = self._printed.index("single_ecc")
            if place < len(found) and found[place][0] == "N/A":
                found.insert(place, found[place])
        if self._is_in_other_table:
            return None
        if len(found) != len(self._printed):
            raise BadRecord(f"it has {len(found)} cells for {len(self._printed)} columns")
        if self._repeats.is_repeat([cell[0] for cell in found]):
            return None
        cells = []
        for heading, cell in zip(self._printed, found, strict=True):
            if heading == "xcp":
                continue
            unit = f" {cell['unit']}" if cell["unit"] else ""
            cells.append(cell["number"] + unit if cell["number"] else cell[0])
            if heading in _USED_OF_TOTAL:
                cells.append(cell["total"] + unit if cell["total"] else "N/A")
        return amd_columns.tidied(cells, self._columns)

    def _use_header(self, printed: list[str]) -> None:
        """Set the columns from a header's words, or skip its table if that lists processes."""
        if "pid" in printed:
            advice = "log the GPUs with `amd-smi monitor -w 1`"
            self._skip_table("a table with a row for each process, not each GPU", advice)
            return
        self._printed, self._repeats = printed, amd_columns.RepeatedRows(printed)
        headings = []
        for heading in printed:
            if heading in _USED_OF_TOTAL:
                headings += ["vram_used", "vram_total"]
            elif heading != "xcp":
                headings.append(heading)
        columns = [_POWER if name == "power" else amd_columns.find(name) for name in headings]
        self._use_columns(headings, columns)


def is_header(line: str) -> bool:
    """Return whether the line is a header of `amd-smi monitor`'s text table."""
    words = line.lower().split()
    if words[:1] == ["timestamp"]:
        del words[0]
    if words[:1] != ["gpu"] or any(word[0].isdigit() for word in words):
        return False
    if {"pid", "gtt_mem"} <= set(words):
        return True
    if not _ONLY_IN_CSV.isdisjoint(words):  # This is a CSV that a spreadsheet saved with tabs.
        return False
    has_plain_headings = line.isupper() and words[1:2] in (["power"], ["gpu_temp"])
    return has_plain_headings or any(map(_ONLY_IN_TEXT.fullmatch, words))
