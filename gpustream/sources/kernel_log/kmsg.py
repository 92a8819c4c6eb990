"""Reads the kernel's own log from /dev/kmsg.

Each read gives one record. Records have sequence numbers, which start again at each boot. The
cursor is the last number read, and a gap in the numbers shows how many records were overwritten.
"""

import os
from pathlib import Path
from typing import Any

import anyio

from gpustream.faults.kernel_log.parser import FAULT_MARKERS
from gpustream.sources.kernel_log.log import LogLines, LogReader

_RECORD_BYTES = 16 << 10
_MOST_AT_ONCE = 1000
# On a large machine, the boot's own messages can overflow the kernel's buffer. Records that were
# lost this early after a boot are therefore not reported.
_BOOTING_US = 120_000_000


class Kmsg(LogReader):
    """This reads /dev/kmsg from its cursor. With none, `from_start` includes old records."""

    def __init__(self, path: Path, boot_id: str | None, cursor: Any, from_start: bool) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._boot_id = boot_id
        self._last: int | None = None
        # Old records are skipped by reading them, since a seek would not give the last number.
        self._skips_backlog = not from_start
        self._has_rebooted = False
        if isinstance(cursor, dict) and "sequence" in cursor:
            self._skips_backlog = False  # Everything after the cursor is new, even a whole boot.
            self._last = cursor["sequence"] if boot_id and cursor["boot_id"] == boot_id else None
            self._has_rebooted = self._last is None
        self._is_backlog = True

    async def read(self) -> LogLines:
        lines = []
        lost = 0
        is_backlog = self._is_backlog
        self.is_caught_up = False
        for _ in range(_MOST_AT_ONCE):
            try:
                record = os.read(self._descriptor, _RECORD_BYTES)
            except BrokenPipeError:
                # Records were overwritten. The gap in the numbers says how many.
                continue
            except BlockingIOError:
                self.is_caught_up, self._is_backlog = True, False
                break
            header = record.split(b",", 3)
            if len(header) < 4 or not (header[1].isdigit() and header[2].isdigit()):
                raise OSError("this device does not give the kernel's log")
            sequence = int(header[1])
            if self._last is not None:
                if sequence <= self._last:
                    continue
                lost += sequence - self._last - 1
            elif self._has_rebooted and int(header[2]) > _BOOTING_US:
                lost += sequence
            self._last = sequence
            line = record.partition(b"\n")[0]  # The further lines are KEY=value context.
            if any(marker in line for marker in FAULT_MARKERS):
                lines.append(line)
        if is_backlog and self._skips_backlog:
            return LogLines([])
        return LogLines(lines, is_backlog, lost)

    async def wait(self) -> None:
        await anyio.wait_readable(self._descriptor)

    def cursor(self) -> Any:
        if self._is_backlog and self._skips_backlog:
            return None
        return {"boot_id": self._boot_id, "sequence": self._last}

    def close(self) -> None:
        os.close(self._descriptor)
