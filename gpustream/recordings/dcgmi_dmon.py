"""Reads the log of `dcgmi dmon`.

A header of short names and a row of units come every 15 polls. Each row begins with its entity,
such as "GPU 0" or "GPU-I 3". DCGM 2 aligns cells to the right. Later versions align them to the
left, cut long ones short with "...", and leave a cell blank if the entity has no such field.
The tool prints no times, so people often put one before each line.

The layout is that of dcgmi/DeviceMonitor.cpp in https://github.com/NVIDIA/DCGM.
"""

import re

from gpustream.fields import equivalents, lookup
from gpustream.formats.jsonl import BadRecord
from gpustream.recordings.columns import TIME, Column
from gpustream.recordings.table import Hints
from gpustream.recordings.vendor_log import VendorLog
from gpustream.records import Record, Value

# These are from dcgmlib/src/dcgm_fields.cpp. A number is the field id of the name after it, and the
# ids of the following names count up from there.
_SHORT_NAMES = """
    1 DRVER NVVER PRNAM DVCNT CDVER 50 DVNAM DVBRN NVIDX SRNUM UUID# MNNUM OEMVR PCBID PCCID PCSID
    63 DVCCC P2PNS CMMOD PMMOD MGMOD CUVID MIGMS 74 CCMOD 80 EIVER PIVER IIVER CCSUM ICVLD VBVER
    90 B1TTL SYBST B1USE B1FRE GPMSPT 100 SMCLK MMCLK VICLK 110 SACLK MACLK DVCCTR SMMAX MMMAX VIMAX
    120 ATBST 140 MMTMP 150 TMPTR GMMOT GGMOT GTLIMIT
    155 POWER TOTEC POWINST SDTMP SHTMP PMLMT PMMIN PMMAX PMDEF EPLMT
    170 FMSTA FMFRC FCUID FMCID FMHMSK FMHSUM 190 PSTAT FANSP
    200 TXTPT RXTPT RPCTR GPUTL MCUTL ACCDT ECUTL DCUTL
    235 PCIMG PCIMW PCILG PCILW 240 PVIOL TVIOL SBVIO BLVIO LUVIO RVIOL TAPCV TAPBC
    250 FBTTL FBFRE FBUSD FBRSV FBUSP 300 ECCUR ECPEN 310 ESVTL EDVTL ESATL EDATL
    314 ESVL1 EDVL1 ESVL2 EDVL2 ESVDV EDVDV ESVRG EDVRG ESVTX EDVTX
    324 ESAL1 EDAL1 ESAL2 EDAL2 ESADV EDADV ESARG EDARG ESATX EDATX ESVSHM EDVSHM ESVCBU EDVCBU
    338 ESDSHM EDDSHM ESDCBU EDDCBU ESVSRM EDVSRM ESDSRM EDDSRM ECCTHRSRM
    385 RRAM RRAH RRAP RRAL RRAN RPSBE RPDBE RPPEN URMPS CRMPS RRF RRP
    409 NFELT 419 NDELT 429 NRELT 439 NRCLT 449 NBWLT 500 VMODE 526 VLCST
    1001 GRACT SMACT SMOCC TENSO DRAMA FP64A FP32A FP16A PCITX PCIRX NVLTX NVLRX TIMMA THMMA TDFMA
    INTAC 1206 NLRCVE 1211 NLLRS NLLRF 1214 NLSYME 1523 GPURECOV
"""
_HEADER = re.compile(r"(?P<before>.*?)#\s*Entity\b(?P<rest>.*)", re.I)
_UNITS = re.compile(r"(.*\s)?id(\s+(#|c|w|mj|[km]b/s|[km]i?b))*", re.I)
_ROW = re.compile(
    r"(?P<before>.*?)(?<![\w-])(?P<kind>(?:GPU|SW) [0-9]+ LINK|GPU-C?I|v?GPU|Switch|LINK|CPU Core"
    r"|CPU|CX|UNKNOWN)\s+(?P<number>[0-9]+)(?![0-9.])(?P<rest>.*)",
    re.I,
)
_STOPPED = "dmon was stopped due to receiving a signal"


def _ids_by_short_name() -> dict[str, int]:
    ids, number = {}, 0
    for word in _SHORT_NAMES.split():
        if word.isdecimal():
            number = int(word)
        else:
            ids[word], number = number, number + 1
    return ids


_IDS = _ids_by_short_name()


class DcgmiDmon(VendorLog):
    """This reads the rows of GPUs and MIG instances, and leaves out those of other entities."""

    def __init__(self, hints: Hints) -> None:
        super().__init__(hints)
        self._starts: list[int] = []
        """These are the positions at which the headings begin, counted from the entity's column."""
        self._is_timed = False
        self._instance = ""
        """This names the MIG instance of the current row. It is empty for a whole GPU."""

    def _cells(self, line: str) -> list[str] | None:
        if header := _HEADER.fullmatch(line):
            self._use_header(header)
            return None
        if not (row := _as_row(line)):
            if _UNITS.fullmatch(line) or line.endswith(_STOPPED):
                return None
            raise BadRecord("it does not begin with an entity such as GPU 0")
        kind = row["kind"].upper()
        if kind not in ("GPU", "GPU-I", "GPU-CI") and self._has_readings:
            self._warn_once("rows of entities other than GPUs and MIG instances are left out")
            return None
        self._instance = "" if kind == "GPU" else f"{kind} {row['number']}"
        # dcgmi cuts a cell short where it is wider than its column.
        cells = ["" if cell.endswith("...") else cell for cell in self._split(row)]
        time = [row["before"].strip(" \t[],;:|")] if self._is_timed else []
        return [*time, row["number"], *cells]

    def is_message(self, line: str) -> bool:
        if _as_row(line):
            return False
        # Where each line has been given a time, a message has one too.
        return super().is_message(line.lstrip("0123456789-/:.,T[] ") if self._is_timed else line)

    def _split(self, row: re.Match[str]) -> list[str]:
        """Return a row's cells, with an empty one wherever the entity lacks a field.

        Text such as a GPU's name has single spaces in it, while padding has at least two. If that
        does not give a cell for each heading, the cells are matched to the headings by position.
        """
        count = len(self._starts)
        spaced = list(re.finditer(r"\S+(?: \S+)*", row["rest"]))
        if len(spaced) == count:
            return [cell[0] for cell in spaced]
        offset = row.start("rest") - row.start("kind")
        by_start = {offset + cell.start(): cell[0] for cell in spaced}
        is_squeezed = any(" " in cell[0] and cell[0][0].isdigit() for cell in spaced)
        if by_start.keys() <= set(self._starts) and not is_squeezed:
            return [by_start.get(start, "") for start in self._starts]
        return row["rest"].split()

    def _use_header(self, header: re.Match[str]) -> None:
        """Set the columns from a header, and note whether each line begins with a time."""
        found = list(re.finditer(r"\S+", header["rest"]))
        offset = header.start("rest") - header.end("before")
        self._starts = [offset + heading.start() for heading in found]
        # With `interval`, the times are ignored, so a log with odd times can still be read.
        self._is_timed = any(map(str.isdigit, header["before"])) and not self._hints.interval
        headings = ["#Entity", *(heading[0] for heading in found)]
        columns = [Column("index"), *(_column(heading[0]) for heading in found)]
        if self._is_timed:
            headings, columns = ["time", *headings], [Column(TIME), *columns]
        self._use_columns(headings, columns)

    def _assume_an_interval(self) -> None:
        self._warn_once("it has no times; taking dcgmi's usual 1s as the `interval`")

    def _record(
        self, time_us: int | None, tags: dict[str, str], values: dict[str, Value]
    ) -> Record:
        if self._instance:
            # The number is DCGM's own, and the log does not say which GPU the instance is on.
            # DCGM repeats the GPU's power and temperature for each instance, so those are left out.
            tags = {"entity": "mig", "id": self._instance}
            values = {name: value for name, value in values.items() if _applies_to_instances(name)}
        return super()._record(time_us, tags, values)


def is_header(line: str) -> bool:
    """Return whether the line is a header of `dcgmi dmon`, perhaps with a time before it."""
    header = _HEADER.fullmatch(line)
    names = header["rest"].split() if header else []
    are_short_names = all(re.fullmatch(r"[A-Z][A-Z0-9_#]+", name) for name in names)
    return bool(names) and (are_short_names or any(name.upper() in _IDS for name in names))


def _as_row(line: str) -> re.Match[str] | None:
    """Return the line's parts if it is a row, and not a message that merely names a GPU."""
    row = _ROW.fullmatch(line)
    return None if not row or re.search(r"[a-z]{2} [a-z]{2}", row["before"]) else row


def _column(heading: str) -> Column | None:
    """Return the column for one of DCGM's short names, or None if it is no field of a GPU."""
    name = _IDS.get(heading.upper(), heading)
    field, alias = lookup.find(name) or equivalents.find(name) or (None, None)
    if not field or not alias or field.entities[0] != "gpu":
        return None
    return Column(field.name, "", alias.unit.size) if alias.unit else Column(field.name)


def _applies_to_instances(name: str) -> bool:
    found = lookup.find(name)
    return bool(found and "mig" in found[0].entities)
