"""Turns a log's faults into events on this node's GPUs."""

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
from gpustream.sources.kernel_log.log import Log, Reading
from gpustream.sources.kernel_log.mismatch import blame_the_program_if_the_node_is_sound
from gpustream.sources.kernel_log.pipe import Pipe
from gpustream.sources.kernel_log.starts import Starts
from gpustream.sources.kernel_log.tail import Tail
from gpustream.sources.kernel_log.this_machine import ThisMachine
from gpustream.units import parse_zone
from gpustream.wording import counted, printable

logger = logging.getLogger(__name__)

KMSG = Path("/dev/kmsg")
# A new line that claims to be older than this is in another zone than was thought.
_PLAUSIBLE_US = 300_000_000
# The line that names the GPU of a hang, or the Xid behind an error, follows within milliseconds.
_FOLLOW_UP_SECONDS = 0.3
_LOOK_FOR_STARTS_SECONDS = 5.0
_POSITION_VERSION = 2


class KernelLogOptions(SourceOptions):
    path: Path = KMSG
    """The kernel's own log, a text log, or a pipe such as `/dev/stdin`."""
    from_: Literal["start", "boot", "end"] = "boot"
    """Where to begin when no cursor is stored. With `boot`, the old lines of a text log count
    only if their dates show that this machine wrote them since it booted."""
    timezone: Annotated[tzinfo, FromText(parse_zone)] | None = None
    """For times that have none. Default: this machine's."""
    user_lines: bool = False
    """Also takes what programs write to `/dev/kmsg`, for a rehearsal."""
    required: bool = False
    """Whether its failure ends the run."""


class KernelLogSource(Source):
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
            self.options.user_lines, lambda host: machine if machine.is_called(host) else Machine()
        )
        self._folding = BurstMerger()
        self._folding.spacing.restore(saved.get("times", []))
        if not (isinstance(self._log, Tail) or saved.get("boot_id") == node.boot_id()):
            saved = saved | {"gpus": {}, "troubles": {}, "awaited": []}
        self._parser.restore(saved.get("gpus", {}), saved.get("troubles", {}))
        awaited = msgspec.convert(saved.get("awaited", []), list[Record])
        self._starts = Starts(context.host, services_of(context).engines.attached_us, awaited)
        self._opened_us = node.now_us()
        self._events = msgspec.convert(saved.get("folded", []), list[Record])
        self._told: Any = saved.get("cursor")
        self._has_caught_up = False
        self._overlong_lines = 0
        services_of(context).deduplicator.logs += 1

    async def read(self) -> Batch | None:
        log, folding = self._log, self._folding
        while True:
            if log.has_ended:
                return None
            if log.is_caught_up:
                with anyio.CancelScope(deadline=self._next_duty()):
                    await log.wait()
            await anyio.lowlevel.checkpoint()
            had_doubt = log.doubt() is not None
            news = await self._read_events()
            events, self._events = self._events + news, []
            events += folding.take(anyio.current_time())
            self._has_caught_up |= log.is_caught_up
            if not had_doubt and (doubt := log.doubt()):
                logger.warning("%s: %s", self.options.name, doubt)
            if events or log.cursor() != self._told:
                self._told = log.cursor()
                return Batch(events, self._position())

    def remaining(self) -> Batch:
        events = self._fold(self._starts.release())
        return Batch(events + self._folding.take(math.inf), self._position())

    def blind_spot(self) -> str | None:
        if doubt := self._log.doubt():
            return doubt
        return None if self._has_caught_up else "it is still reading what was logged before"

    def figures(self) -> dict[str, Value]:
        return {"lines_left_out": self._lines_left_out}

    async def close(self) -> None:
        services_of(self._context).deduplicator.logs -= 1
        self._log.close()

    def _open_log(self, cursor: Any, has_rebooted: bool, is_state_lost: bool) -> Log:
        path, start = self.options.path, self.options.from_
        if is_state_lost:  # what was firing can only be found again in this boot's lines
            start = "boot"
        mode = path.stat().st_mode
        if stat.S_ISCHR(mode):
            # It holds this boot alone, and a fault from before the agent started still stands.
            return Kmsg(path, node.boot_id(), cursor, start != "end")
        if stat.S_ISFIFO(mode):
            return Pipe(path)
        return Tail(path, cursor, "start" if self._was_missing else start, has_rebooted)

    def _explain(self, error: OSError) -> str:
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
        return {
            "version": _POSITION_VERSION,
            "path": str(self.options.path),
            "cursor": self._told,
            "boot_id": node.boot_id(),
            "gpus": self._parser.names(),
            "troubles": self._parser.troubles(),
            "awaited": msgspec.to_builtins(self._starts.awaited()),
            "times": self._folding.spacing.recent(),
            "folded": msgspec.to_builtins(self._events + self._starts.held + self._folding.held()),
        }

    def _next_duty(self) -> float:
        """Return when there is something to do though the log has no new line."""
        due = self._folding.due() or math.inf
        if self._starts.awaited():
            return min(due, anyio.current_time() + _LOOK_FOR_STARTS_SECONDS)
        return due

    async def _read_events(self) -> list[Record]:
        reading, faults = self._parse(await self._log.read())
        parsed = [(reading, faults)]
        if any(fault.awaits_device for fault in faults) and not self._log.has_ended:
            # A stop must not drop the faults in hand, which a pipe cannot give again.
            with anyio.move_on_after(10 * _FOLLOW_UP_SECONDS, shield=True):
                await anyio.sleep(0 if reading.may_be_old else _FOLLOW_UP_SECONDS)
                parsed.append(self._parse(await self._log.read()))
        events = [event for pair in parsed for event in self._digest(*pair)]
        if self._log.is_caught_up:
            events += self._starts.release() + self._starts.take_started()
        return self._fold(events)

    def _parse(self, reading: Reading) -> tuple[Reading, list[Fault]]:
        """Return the reading, with a gap if it has lines that cannot be read, and its faults."""
        refused, unread = self._parser.refused, self._parser.unread
        faults = [fault for line in reading.lines for fault in self._parser.read(line)]
        overlong, self._overlong_lines = self._overlong_lines, self._log.overlong_lines()
        self._lines_left_out += self._overlong_lines - overlong
        self._lines_left_out += self._parser.refused - refused + self._parser.unread - unread
        # Such a line has no date, so in the old part of a log it may be from any boot.
        if self._parser.unread > unread and not (reading.may_predate_boot or reading.gap):
            reading = reading._replace(gap=f"{self.options.path} has {self._parser.last_unread}")
        if reading.gap and reading.gap != self._logged_gap:
            self._logged_gap = reading.gap
            logger.warning("%s: %s", self.options.name, printable(reading.gap))
        if self._parser.refused and not refused:
            logger.warning(
                "%s: leaving out lines that %s: %s",
                self.options.name,
                WHY_REFUSED,
                self._parser.first_refused,
            )
        return reading, faults

    def _digest(self, reading: Reading, faults: list[Fault]) -> list[Record]:
        if not (faults or reading.lost or reading.gap):
            return []
        now, now_us = anyio.current_time(), node.now_us()
        calendar = Calendar(now_us, self.options.timezone, node.boot_time_us())
        events = [self._overrun(reading, now_us)] if reading.lost or reading.gap else []
        for fault in faults:
            fault.is_open = False
            if fault.is_withdrawn:
                continue
            if reading.may_predate_boot and not self._is_from_this_boot(fault, calendar):
                continue
            time_us = min(calendar.time_us(fault.prefix) or now_us, now_us)
            is_recent = now_us - time_us <= _PLAUSIBLE_US
            # The kernel's own clock drifts from the wall's, so a new line is better dated by ours.
            has_date = fault.prefix.date or fault.prefix.epoch_us
            if not reading.may_be_old and not (is_recent and has_date):
                time_us, is_recent = now_us, True
            event = self._event(fault, time_us)
            if not is_recent or services_of(self._context).deduplicator.is_news_from_log(
                event, now
            ):
                is_old = reading.may_be_old and time_us < self._opened_us
                events += self._starts.sift(event, is_old)
        return events

    def _is_from_this_boot(self, fault: Fault, calendar: Calendar) -> bool:
        """A time since the boot proves nothing here, because it could be since any boot."""
        time_us = replace(calendar, boot_us=None).time_us(fault.prefix) or 0
        is_in_this_boot = (calendar.boot_us or 0) <= time_us <= calendar.written_us
        return is_in_this_boot and self._machine.is_called(fault.prefix.host)

    def _fold(self, events: list[Record]) -> list[Record]:
        now = anyio.current_time()
        return [passed for event in events for passed in self._folding.add(event, now)]

    def _event(self, fault: Fault, time_us: int) -> Record:
        host, tags = fault.prefix.host, fault.tags
        if host and not self._machine.is_called(host):
            return fault.record(time_us, host)
        known = (
            services_of(self._context).engines.gpu_at(tags["pci"])
            if tags["entity"] == "gpu"
            else None
        )
        if known and has_uuid(known) and tags.get("id", known["id"]) != known["id"]:
            known = None  # the line is about a GPU that was in that place before
        pids = (
            pid
            for one in services_of(self._context).engines.engines()
            for pid in one.supervisor.pids()
        )
        event = fault.record(time_us, self._context.host, known)
        if not known and self._is_a_display_adapter(fault):
            return as_info(event, f"{event.values['message']}; {display_adapters.REMARK}")
        return blame_the_program_if_the_node_is_sound(event, pids)

    def _is_a_display_adapter(self, fault: Fault) -> bool:
        """Servers with NVIDIA GPUs often lack the firmware for their processor's AMD graphics."""
        if not display_adapters.is_failed_amd_start(fault):
            return False
        remembered = services_of(self._context).engines.inventories().values()
        vendors = {gpu.get("vendor") for gpus in remembered for gpu in gpus}
        return vendors == {"nvidia"}

    def _overrun(self, reading: Reading, time_us: int) -> Record:
        tags = {"host": self._context.host, "entity": "component", "id": str(self.options.name)}
        if lost := reading.lost:
            overwritten = counted(lost, "message")
            message = f"the kernel overwrote {overwritten} unread; a fault may be among them"
        else:
            message = f"a fault may have been missed, because {reading.gap}"
        values: dict[str, Value] = {"message": message, "action": "none", "count": lost or 1}
        return Record(
            "event", time_us, tags | {"event": "log_overrun", "severity": "warning"}, values
        )
