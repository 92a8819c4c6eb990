"""Follows a kernel log, and turns its faults into events on this node's GPUs.

Each read goes through these steps:

1. A `LogReader` returns the new lines that hold a marker: `Kmsg`, `Tail` or `Pipe`, by the path.
2. The `Parser` turns them into faults. If a fault names no GPU, one more read is made after a short
   wait, because the next lines usually name it.
3. Each fault gets a time, and the tags that its GPU's samples have. It is dropped if the driver has
   already reported it.
4. `StartTracker` holds old failures to start, in case the log goes on to show that they are over.
5. `BurstMerger` limits repeated events to ten a second.

The position of each batch holds the log's cursor and all that these steps remember or hold back, so
a restart neither loses a fault nor repeats one. Lines that were lost give a `log_overrun` event.
"""

import logging
import math
import os
import stat
from dataclasses import replace
from datetime import tzinfo
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
import anyio.lowlevel
import anyio.to_thread
import msgspec

from gpustream import node
from gpustream.component import Check
from gpustream.drivers.inventory import has_uuid
from gpustream.errors import GpustreamError, describe
from gpustream.faults.bursts import BurstMerger
from gpustream.faults.catalog import as_info
from gpustream.faults.kernel_log import display_adapters
from gpustream.faults.kernel_log.fault import Fault
from gpustream.faults.kernel_log.parser import WHY_REFUSED, Parser
from gpustream.faults.kernel_log.pcie import Machine
from gpustream.faults.kernel_log.times import Calendar
from gpustream.options import FromText
from gpustream.records import Record, Value
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions, services_of
from gpustream.sources.kernel_log.kmsg import Kmsg
from gpustream.sources.kernel_log.log import LogLines, LogReader
from gpustream.sources.kernel_log.mismatch import downgrade_if_program_at_fault
from gpustream.sources.kernel_log.pipe import Pipe
from gpustream.sources.kernel_log.starts import StartTracker
from gpustream.sources.kernel_log.tail import Tail
from gpustream.sources.kernel_log.this_machine import ThisMachine
from gpustream.units import parse_zone
from gpustream.wording import counted, printable

logger = logging.getLogger(__name__)

KMSG = Path("/dev/kmsg")
# If a new line's date is older than this, the log's time zone must be wrong, and the date is
# ignored.
_PLAUSIBLE_US = 300_000_000
# The line that names the GPU of a hang, or the Xid behind an error, follows within milliseconds.
_FOLLOW_UP_SECONDS = 0.3
_LOOK_FOR_STARTS_SECONDS = 5.0
_LONGEST_KEPT_LINE = 1000
_POSITION_VERSION = 2


class KernelLogOptions(SourceOptions):
    """These are the options of the `kernel_log` source."""

    path: Path = KMSG
    """The log to follow: the kernel's own, a text log, or a pipe such as `/dev/stdin`."""
    from_: Literal["start", "boot", "end"] = "boot"
    """Where to begin when no cursor is stored. With `boot`, the old lines of a text log count
    only if their dates show that this machine wrote them since it booted."""
    timezone: Annotated[tzinfo, FromText(parse_zone)] | None = None
    """The time zone of the log's times, where they state none. Default: this machine's."""
    user_lines: bool = False
    """Whether to accept lines that programs write to `/dev/kmsg`, so that a fault can be faked for
    a drill.
    """
    required: bool = False
    """Whether the run ends if this source fails."""


class KernelLogSource(Source):
    """This source reports the GPU faults in /dev/kmsg, a text log or a pipe."""

    options: KernelLogOptions
    _was_missing = False
    _lines_left_out = 0
    _logged_gap = ""

    def fields(self) -> set[str]:
        return set()

    def check(self, check: Check) -> None:
        path = self.options.path
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises without permission
            check.error("this is a folder; name the log in it, such as kern.log", "path")
        check.claim(path.resolve(), "another component uses this file", "path")

    async def open(self, context: SourceContext) -> None:
        saved = context.position or {}
        if saved.get("path") != str(self.options.path):
            saved = {}
        has_rebooted = saved.get("boot_id", node.boot_id()) != node.boot_id()
        try:
            self._log = await anyio.to_thread.run_sync(
                self._open_log,
                saved.get("cursor"),
                has_rebooted,
                services_of(context).is_state_lost,
                abandon_on_cancel=True,
            )
        except OSError as error:
            self._was_missing |= isinstance(error, FileNotFoundError)
            raise GpustreamError(self._explain(error)) from None
        if doubt := self._log.doubt():
            logger.warning("%s: %s", self.options.name, doubt)
        self._context = context
        self._machine = machine = ThisMachine(context)
        self._parser = Parser(
            self.options.user_lines, lambda host: machine if machine.has_name(host) else Machine()
        )
        self._bursts = BurstMerger()
        self._bursts.timestamps.restore(saved.get("times", []))
        if not (isinstance(self._log, Tail) or saved.get("boot_id") == node.boot_id()):
            saved = saved | {"gpus": {}, "troubles": {}, "awaited": []}
        self._parser.restore(saved.get("gpus", {}), saved.get("troubles", {}))
        awaited = msgspec.convert(saved.get("awaited", []), list[Record])
        self._starts = StartTracker(context.host, services_of(context).engines.attached_us, awaited)
        self._opened_us = node.now_us()
        self._events = msgspec.convert(saved.get("folded", []), list[Record])
        self._reported_cursor: Any = saved.get("cursor")
        self._has_caught_up = False
        self._overlong_lines = 0
        services_of(context).deduplicator.logs += 1

    async def read(self) -> Batch | None:
        log, bursts = self._log, self._bursts
        while True:
            if log.has_ended:
                return None
            if log.is_caught_up:
                with anyio.CancelScope(deadline=self._next_wakeup()):
                    await log.wait()
            await anyio.lowlevel.checkpoint()
            had_doubt = log.doubt() is not None
            new_events = await self._read_events()
            events, self._events = self._events + new_events, []
            events += bursts.take(anyio.current_time())
            self._has_caught_up |= log.is_caught_up
            if not had_doubt and (doubt := log.doubt()):
                logger.warning("%s: %s", self.options.name, doubt)
            if events or log.cursor() != self._reported_cursor:
                self._reported_cursor = log.cursor()
                return Batch(events, self._position())

    def remaining(self) -> Batch:
        events = self._merge_bursts(self._starts.release())
        return Batch(events + self._bursts.take(math.inf), self._position())

    def blind_spot(self) -> str | None:
        if doubt := self._log.doubt():
            return doubt
        return None if self._has_caught_up else "it is still reading the log's older lines"

    def figures(self) -> dict[str, Value]:
        return {"lines_left_out": self._lines_left_out}

    async def close(self) -> None:
        services_of(self._context).deduplicator.logs -= 1
        self._log.close()

    def _open_log(self, cursor: Any, has_rebooted: bool, is_state_lost: bool) -> LogReader:
        """Return the reader that suits the path. This blocks."""
        path, start = self.options.path, self.options.from_
        if is_state_lost:  # Alerts that were firing can only be found again in this boot's lines.
            start = "boot"
        mode = path.stat().st_mode
        if stat.S_ISCHR(mode):
            # /dev/kmsg holds only this boot, so a fault from before the agent started still counts.
            return Kmsg(path, node.boot_id(), cursor, start != "end")
        if stat.S_ISFIFO(mode):
            return Pipe(path)
        return Tail(path, cursor, "start" if self._was_missing else start, has_rebooted)

    def _explain(self, error: OSError) -> str:
        """Return the message for a log that cannot be opened, with advice on what to change."""
        advice = ""
        if self.options.path == KMSG:
            advice = (
                "run as root or with CAP_SYSLOG (AmbientCapabilities=CAP_SYSLOG in a systemd unit; "
                "--device /dev/kmsg --cap-add SYSLOG in a container), or set `path` to a text log"
            )
        elif isinstance(error, PermissionError):
            advice = "add the agent's user to the group that may read it, often adm"
        return f"{describe(error)}; {advice}".removesuffix("; ")

    def _position(self) -> dict[str, Any]:
        """Return all that a later run needs to continue. The keys are a stored format."""
        return {
            "version": _POSITION_VERSION,
            "path": str(self.options.path),
            "cursor": self._reported_cursor,
            "boot_id": node.boot_id(),
            "gpus": self._parser.names(),
            "troubles": self._parser.driver_state(),
            "awaited": msgspec.to_builtins(self._starts.awaited()),
            "times": self._bursts.timestamps.recent(),
            "folded": msgspec.to_builtins(self._events + self._starts.held + self._bursts.held()),
        }

    def _next_wakeup(self) -> float:
        """Return when to wake up even if the log has no new line."""
        due = self._bursts.due() or math.inf
        if self._starts.awaited():
            return min(due, anyio.current_time() + _LOOK_FOR_STARTS_SECONDS)
        return due

    async def _read_events(self) -> list[Record]:
        """Read the log once, or twice if a fault still lacks its GPU, and return the events to
        send.
        """
        chunk, faults = self._parse(await self._log.read())
        parsed = [(chunk, faults)]
        if any(fault.awaits_device for fault in faults) and not self._log.has_ended:
            # A stop must not drop the faults that have been read, since a pipe cannot give them
            # again.
            with anyio.move_on_after(10 * _FOLLOW_UP_SECONDS, shield=True):
                await anyio.sleep(0 if chunk.may_be_old else _FOLLOW_UP_SECONDS)
                parsed.append(self._parse(await self._log.read()))
        events = [event for pair in parsed for event in self._events_of(*pair)]
        if self._log.is_caught_up:
            events += self._starts.release() + self._starts.take_started()
        return self._merge_bursts(events)

    def _parse(self, chunk: LogLines) -> tuple[LogLines, list[Fault]]:
        """Parse the lines. Return them, with a gap if any could not be parsed, and their faults."""
        refused, unread = self._parser.refused, self._parser.unread
        faults = [fault for line in chunk.lines for fault in self._parser.read(line)]
        if not chunk.may_predate_boot:
            kept = services_of(self._context).kernel_lines
            # Monitoring programs can make a network card's driver log these by the thousand.
            lines = [line for line in chunk.lines if b"ACCESS_REG" not in line]
            kept.extend((node.now_us(), line[:_LONGEST_KEPT_LINE]) for line in lines[-500:])
        overlong, self._overlong_lines = self._overlong_lines, self._log.overlong_lines()
        self._lines_left_out += self._overlong_lines - overlong
        self._lines_left_out += self._parser.refused - refused + self._parser.unread - unread
        # An unreadable line has no date, so in the old part of a log it may be from any boot.
        if self._parser.unread > unread and not (chunk.may_predate_boot or chunk.gap):
            chunk = chunk._replace(gap=f"{self.options.path} has {self._parser.last_unread}")
        if chunk.gap and chunk.gap != self._logged_gap:
            self._logged_gap = chunk.gap
            logger.warning("%s: %s", self.options.name, printable(chunk.gap))
        if self._parser.refused and not refused:
            logger.warning(
                "%s: leaving out lines that %s: %s",
                self.options.name,
                WHY_REFUSED,
                self._parser.first_refused,
            )
        return chunk, faults

    def _events_of(self, chunk: LogLines, faults: list[Fault]) -> list[Record]:
        """Close the faults of one read, and return their events, dated and without duplicates."""
        if not (faults or chunk.lost or chunk.gap):
            return []
        now, now_us = anyio.current_time(), node.now_us()
        deduplicator = services_of(self._context).deduplicator
        calendar = Calendar(now_us, self.options.timezone, node.boot_time_us())
        events = [self._overrun(chunk, now_us)] if chunk.lost or chunk.gap else []
        for fault in faults:
            fault.is_open = False
            if fault.is_withdrawn:
                continue
            if chunk.may_predate_boot and not self._is_from_this_boot(fault, calendar):
                continue
            time_us = min(calendar.time_us(fault.prefix) or now_us, now_us)
            is_recent = now_us - time_us <= _PLAUSIBLE_US
            # The kernel's uptime drifts from the wall clock, so a new line with no date gets the
            # present time.
            has_date = fault.prefix.date or fault.prefix.epoch_us
            if not chunk.may_be_old and not (is_recent and has_date):
                time_us, is_recent = now_us, True
            event = self._event(fault, time_us)
            if not is_recent or deduplicator.is_news_from_log(event, now):
                is_old = chunk.may_be_old and time_us < self._opened_us
                events += self._starts.add(event, is_old)
        return events

    def _is_from_this_boot(self, fault: Fault, calendar: Calendar) -> bool:
        """Return whether a fault's date and host show that this machine logged it since it booted.

        A time since the boot proves nothing here, because it could be since any boot.
        """
        time_us = replace(calendar, boot_us=None).time_us(fault.prefix) or 0
        is_in_this_boot = (calendar.boot_us or 0) <= time_us <= calendar.written_us
        return is_in_this_boot and self._machine.has_name(fault.prefix.host)

    def _merge_bursts(self, events: list[Record]) -> list[Record]:
        """Return the events that are not held back as part of a burst."""
        now = anyio.current_time()
        return [passed for event in events for passed in self._bursts.add(event, now)]

    def _event(self, fault: Fault, time_us: int) -> Record:
        """Return a fault's event, with its GPU's tags. A fault that is harmless here is only
        `info`.
        """
        host, tags = fault.prefix.host, fault.tags
        if host and not self._machine.has_name(host):
            return fault.record(time_us, host)
        engines = services_of(self._context).engines
        known = engines.gpu_at(tags["pci"]) if tags["entity"] == "gpu" else None
        if known and has_uuid(known) and tags.get("id", known["id"]) != known["id"]:
            known = None  # The line is about a GPU that has since been replaced.
        pids = (pid for engine in engines.engines() for pid in engine.supervisor.pids())
        event = fault.record(time_us, self._context.host, known)
        if not known and self._is_a_display_adapter(fault):
            return as_info(event, f"{event.values['message']}; {display_adapters.REMARK}")
        return downgrade_if_program_at_fault(event, pids)

    def _is_a_display_adapter(self, fault: Fault) -> bool:
        """Return whether a fault is amdgpu's failure to start on a node that has only NVIDIA GPUs.

        Such servers often lack the firmware for their processor's AMD graphics.
        """
        if not display_adapters.is_failed_amd_start(fault):
            return False
        remembered = services_of(self._context).engines.inventories().values()
        vendors = {gpu.get("vendor") for gpus in remembered for gpu in gpus}
        return vendors == {"nvidia"}

    def _overrun(self, chunk: LogLines, time_us: int) -> Record:
        """Return the `log_overrun` event, which warns that a fault may have been missed."""
        tags = {"host": self._context.host, "entity": "component", "id": str(self.options.name)}
        if lost := chunk.lost:
            overwritten = counted(lost, "message")
            message = f"a fault may have been missed, because the kernel overwrote {overwritten}"
        else:
            message = f"a fault may have been missed, because {chunk.gap}"
        values: dict[str, Value] = {"message": message, "action": "none", "count": lost or 1}
        return Record(
            "event", time_us, tags | {"event": "log_overrun", "severity": "warning"}, values
        )
