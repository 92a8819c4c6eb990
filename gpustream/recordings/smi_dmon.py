"""Reads the log of `nvidia-smi dmon`, and refuses nvidia-smi's other logs that look like it."""

import re
from datetime import datetime

from gpustream.recordings.smi_columns import DMON
from gpustream.recordings.table import Hints
from gpustream.recordings.vendor_log import VendorLog

# These logs share dmon's headings, but have several rows for a GPU at each poll. The shares of
# processes do not add up to the GPU's own, since processes can run side by side.
_LOOKALIKES = {
    "vgpu": "a log of `nvidia-smi vgpu`, with a row for each vGPU, not each GPU",
    "pid": "a log of `nvidia-smi pmon`, with a row for each process, not each GPU",
    "session": "a log of nvidia-smi's video sessions, with a row for each session, not each GPU",
    "gi": "a log of `nvidia-smi dmon` with a row for each MIG instance, not each GPU",
}
_DMON_HEADINGS = {*DMON, "jpg", "ofa", "pviol", "tviol", "ccpm"}
_ADVICE = "log the GPUs with `nvidia-smi dmon -o DT`"


class Dmon(VendorLog):
    """This reads a log of `nvidia-smi dmon`, with or without dates and times."""

    def __init__(self, hints: Hints, first_line: str) -> None:
        super().__init__(hints)
        self._day = 0
        self._last_clock = ""
        if hints.columns and not is_header(first_line):  # It was `--format noheader`.
            self._cells(" ".join(hints.columns))

    def _cells(self, line: str) -> list[str] | None:
        cells = _words(line)
        if not is_header(line):
            return None if line.startswith("#") or "idx" in cells else cells
        if lookalike := next((what for word, what in _LOOKALIKES.items() if word in cells), None):
            self._skip_table(lookalike, _ADVICE)
        else:
            self._use_columns(cells, list(map(DMON.get, cells)))
        return None

    def _assume_an_interval(self) -> None:
        self._warn_once("it has no times; taking dmon's usual 1s as the `interval`")

    def _dated(self, clock: str) -> str:
        """Return a time of day with a date before it, for a log made with `-o T` alone.

        The dates count from that of `start`, and advance whenever the time of day wraps around.
        """
        if clock.zfill(8) < self._last_clock:
            self._day += 1
        self._last_clock = clock.zfill(8)
        day = max(self._hints.start_us // 10**6, 86400) + self._day * 86400
        return f"{datetime.fromtimestamp(day, self._hints.zone):%Y-%m-%d} {clock}"


def is_header(line: str) -> bool:
    """Return whether the line is a header of `nvidia-smi dmon`, or of a log that looks like it."""
    words = _words(line)
    if "gpu" not in words[:3] or words[0] not in ("gpu", "date", "time"):
        return False
    readings = [word for word in words if word not in ("gpu", "date", "time")]
    known = [word for word in readings if word in _DMON_HEADINGS and word != "temp"]
    if line.startswith("#"):
        return bool(known) or not _LOOKALIKES.keys().isdisjoint(readings)
    # People's own CSV files begin with "gpu" or "time" too, and may have a column called "mem".
    return len(known) > len(readings) / 2


def _words(line: str) -> list[str]:
    return re.findall(r'[^\s,;#"]+', line.lower())
