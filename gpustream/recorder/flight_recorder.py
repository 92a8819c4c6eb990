"""Holds the last five minutes of a node's records, and saves them when an alert fires.

The records are kept as compressed JSON lines, which take little memory. Those same bytes
are what is saved, at once, since a fault is often followed by a reboot. The next minute is added as
it comes. Alerts that fire meanwhile join that recording.
"""

import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec
from isal import igzip

from gpustream.errors import describe
from gpustream.formats import jsonl
from gpustream.recorder import folder
from gpustream.recorder.folder import Summary
from gpustream.recorder.gpu_facts import VERSIONS, GpuFacts
from gpustream.records import Record, Value, is_firing
from gpustream.throttle import Throttle
from gpustream.wakeup import Signal

logger = logging.getLogger(__name__)

BEFORE_SECONDS, AFTER_SECONDS = 300.0, 60.0
_LONGEST_AFTER_SECONDS = 300.0
_SAVE_SECONDS = 5.0
_RECORDS_IN_A_MEMBER, _MOST_BYTES_IN_MEMORY = 64, 8 << 20
_MOST_ALERTS, _MOST_KERNEL_LINES, _MOST_UNSAVED_RECORDINGS = 200, 2000, 4
_LAST_READINGS = (
    *("gpu_util_percent", "memory_used_bytes", "power_watts", "temperature_celsius"),
    *("memory_temperature_celsius", "sm_clock_mhz"),
)


class _Recording:
    """This is the recording that is being made."""

    def __init__(self, members: list[bytes]) -> None:
        began = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self.summary = Summary(f"{began}-{os.urandom(3).hex()}", [])
        self.unsaved = members
        self.began_at = self.ends_at = time.monotonic()


class FlightRecorder:
    """Give this the records with `add` and the alerts with `note_alert`, and keep `run` running."""

    def __init__(self, host: str, running_jobs: Callable[[], list[Record]]) -> None:
        self.facts = GpuFacts()
        self.kernel_lines: deque[tuple[int, bytes]] = deque(maxlen=500)
        """The `kernel_log` source adds each line that is about a GPU, PCIe or a network card."""
        self.folder: Path | None = None
        self.most_bytes = 0
        """Nothing is saved until the agent has set these two."""
        self._host, self._running_jobs = host, running_jobs
        self._latest: dict[str, Record] = {}
        self._unpacked: list[Record] = []
        self._members: deque[tuple[float, bytes]] = deque()
        self._bytes = 0
        self._packed_at = time.monotonic()
        self._recordings: deque[_Recording] = deque(maxlen=_MOST_UNSAVED_RECORDINGS)
        self._write_lock = threading.Lock()
        """At a stop, a save that was abandoned can still be running beside the last one."""
        self._wake, self._failure_log = Signal(), Throttle()

    def add(self, records: list[Record]) -> None:
        """Keep the samples and events of a source's batch."""
        for record in records:
            tags = record.tags
            if tags["host"] == self._host and record.kind in ("sample", "event"):
                self._unpacked.append(record)
                if tags["entity"] == "gpu" and "temperature_celsius" in record.values:
                    self._latest[tags["id"]] = record
        if len(self._unpacked) >= _RECORDS_IN_A_MEMBER or time.monotonic() - self._packed_at > 20:
            self._pack()

    def context_of(self, alert: Record) -> dict[str, Value]:
        """Return the last readings and the versions of the GPU that an alert is on."""
        gpu_id = alert.tags.get("parent") or alert.tags["id"]
        values: dict[str, Value] = {}
        for known, names in ((self._latest, _LAST_READINGS), (self.facts.by_gpu, VERSIONS)):
            if (sample := known.get(gpu_id)) and alert.tags["host"] == self._host:
                values |= {name: sample.values[name] for name in names if name in sample.values}
        return values

    def note_alert(self, alert: Record, sink: str) -> None:
        """Begin or prolong a recording, if this is the firing of a warning or worse."""
        is_about_hardware = alert.tags["host"] == self._host and alert.tags["entity"] != "component"
        if not (
            is_about_hardware
            and is_firing(alert)
            and alert.rank
            and self.folder
            and self.most_bytes
        ):
            return
        self._pack()
        now = time.monotonic()
        if not (recording := self._open_recording()):
            self._recordings.append(recording := _Recording(self.members()))
            self.facts.refresh_soon()
            self._add_kernel_lines(recording.summary)
        recording.ends_at = min(now + AFTER_SECONDS, recording.began_at + _LONGEST_AFTER_SECONDS)
        if len(recording.summary.alerts) < _MOST_ALERTS:
            recording.summary.alerts.append(alert)
            known = {job.series for job in recording.summary.jobs}
            recording.summary.jobs += (
                job for job in self._running_jobs() if job.series not in known
            )
            self._wake.notify()

    def members(self) -> list[bytes]:
        """Return the last five minutes, as gzip members of JSON lines."""
        self._pack()
        return [member for _, member in self._members]

    def recent_kernel_lines(self, seconds: float = BEFORE_SECONDS) -> list[tuple[int, str]]:
        """Return the kernel's lines that were read within this long."""
        since_us = (time.time() - seconds) * 1e6
        lines = ((at, line) for at, line in self.kernel_lines if at >= since_us)
        return [(at, line.decode(errors="replace").rstrip()) for at, line in lines]

    async def run(self) -> None:
        """Save the recordings as they grow, until cancelled, and then once more."""
        try:
            while True:
                with anyio.move_on_after(_SAVE_SECONDS if self._recordings else math.inf):
                    await self._wake.wait()
                await self._save()
                await anyio.sleep(0.2)  # A storm of alerts must not keep the disk busy.
        finally:
            with anyio.move_on_after(0.5, shield=True):
                await self._save()

    def _add_kernel_lines(self, summary: Summary) -> None:
        """Add the new lines. The first ones stay, since a flood often follows a fault."""
        known = set(summary.kernel_lines)
        new = [each for each in self.recent_kernel_lines() if each not in known]
        summary.kernel_lines = [*summary.kernel_lines, *new][:_MOST_KERNEL_LINES]

    def _open_recording(self) -> _Recording | None:
        last = self._recordings[-1] if self._recordings else None
        return last if last and time.monotonic() <= last.ends_at else None

    def _pack(self) -> None:
        now = self._packed_at = time.monotonic()
        if self._unpacked:
            member = igzip.compress(jsonl.encode_lines(self._unpacked), 1)
            self._unpacked = []
            self._members.append((now, member))
            self._bytes += len(member)
            # A recording also gets the member in which its end falls.
            last = self._recordings[-1] if self._recordings else None
            if last and now <= last.ends_at + 2 * _SAVE_SECONDS:
                last.unsaved.append(member)
        members = self._members
        while members and (
            members[0][0] < now - BEFORE_SECONDS or self._bytes > _MOST_BYTES_IN_MEMORY
        ):
            self._bytes -= len(members.popleft()[1])

    async def _save(self) -> None:
        if self._recordings:
            self._pack()
        for recording in list(self._recordings):
            now, summary = time.monotonic(), recording.summary
            if now > recording.ends_at and recording in self._recordings:
                self._recordings.remove(recording)
            summary.facts = list(self.facts.by_gpu.values())
            self._add_kernel_lines(summary)
            members, recording.unsaved = recording.unsaved, []
            copy = msgspec.structs.replace(summary, alerts=[*summary.alerts], jobs=[*summary.jobs])
            try:
                await anyio.to_thread.run_sync(
                    partial(self._write, copy, members), abandon_on_cancel=True
                )
            except OSError as error:
                if self._failure_log.allows():
                    logger.warning("the flight recorder cannot save: %s", describe(error))

    def _write(self, summary: Summary, members: list[bytes]) -> None:
        assert self.folder
        with self._write_lock:
            folder.append(self.folder, summary, members)
            folder.trim(self.folder, self.most_bytes, summary.name)
