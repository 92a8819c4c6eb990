"""/dev/kmsg: one record a read, each with a sequence number that starts again at a boot."""

import os
from pathlib import Path
from typing import Any

import anyio

from gpustream.faults.kernel_log.parser import FAULT_MARKERS
from gpustream.sources.kernel_log.log import Log, Reading

_RECORD_BYTES = 16 << 10
_MOST_AT_ONCE = 1000
# On a large machine the boot's own messages can fill the kernel's buffer, so that overrun is not
# reported.
_BOOTING_US = 120_000_000


class Kmsg(Log):
    def __init__(self, path: Path, boot_id: str | None, cursor: Any, from_start: bool) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._boot_id = boot_id
        self._last: int | None = None
        # Reading past the old records, unlike seeking, tells where the end is.
        self._skips_backlog = not from_start
        self._has_rebooted = False
        if isinstance(cursor, dict) and "sequence" in cursor:
            self._skips_backlog = False  # what came after the cursor is new, a whole boot too
            self._last = cursor["sequence"] if boot_id and cursor["boot_id"] == boot_id else None
            self._has_rebooted = self._last is None
        self._is_backlog = True

    async def read(self) -> Reading:
        lines, lost, is_backlog = [], 0, self._is_backlog
        self.is_caught_up = False
        for _ in range(_MOST_AT_ONCE):
            try:
                record = os.read(self._descriptor, _RECORD_BYTES)
            except BrokenPipeError:  # overrun; the gap in the numbers says by how much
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
            line = record.partition(b"\n")[0]  # the rest is KEY=value context
            if any(marker in line for marker in FAULT_MARKERS):
                lines.append(line)
        if is_backlog and self._skips_backlog:
            return Reading([])
        return Reading(lines, is_backlog, lost)

    async def wait(self) -> None:
        await anyio.wait_readable(self._descriptor)

    def cursor(self) -> Any:
        if self._is_backlog and self._skips_backlog:
            return None
        return {"boot_id": self._boot_id, "sequence": self._last}

    def close(self) -> None:
        os.close(self._descriptor)
