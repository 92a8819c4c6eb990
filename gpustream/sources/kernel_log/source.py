"""Turns a log's faults into events on this node's GPUs."""

import logging
import math
import os
import stat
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
from gpustream.formats.kernel_log.fault import Fault
from gpustream.formats.kernel_log.parser import WHY_REFUSED, Parser
from gpustream.formats.kernel_log.times import Calendar
from gpustream.health.repeats import Folding
from gpustream.options import FromText
from gpustream.records import Record, Value
from gpustream.sources.base import Batch, Source, SourceContext, SourceOptions
from gpustream.sources.kernel_log.kmsg import Kmsg
from gpustream.sources.kernel_log.log import Log, Reading
from gpustream.sources.kernel_log.pipe import Pipe
from gpustream.sources.kernel_log.tail import Tail
from gpustream.units import parse_zone
from gpustream.wording import counted

logger = logging.getLogger(__name__)

KMSG = Path("/dev/kmsg")
# A new line that claims to be older than this is in another zone than was thought.
_PLAUSIBLE_US = 300_000_000


class KernelLogOptions(SourceOptions):
    path: Path = KMSG
    """The kernel's own log, a text log, or a pipe such as `/dev/stdin`."""
    from_: Literal["start", "end"] | None = None
    """Where to begin when no cursor is stored. Default: `start` for `/dev/kmsg`, `end` for a text
    log."""
    timezone: Annotated[tzinfo, FromText(parse_zone)] | None = None
    """For times that have none. Default: this machine's."""
    user_lines: bool = False
    """Also takes what programs write to `/dev/kmsg`, for a rehearsal."""
    required: bool = False
    """Whether its failure ends the run."""


class KernelLogSource(Source):
    options: KernelLogOptions
    _was_missing = False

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
        try:
            self._log = await anyio.to_thread.run_sync(
                self._open_log, saved.get("cursor"), abandon_on_cancel=True
            )
        except OSError as error:
            self._was_missing |= isinstance(error, FileNotFoundError)
            raise GpustreamError(self._explain(error)) from None
        self._context = context
        self._own_names = {None, "localhost", context.host.lower(), node.short_name().lower()}
        self._parser = Parser(self.options.user_lines)
        self._folding = Folding()
        self._folding.spacing.restore(saved.get("times", []))
        if isinstance(self._log, Tail) or saved.get("boot_id") == node.boot_id():
            self._parser.restore(saved.get("gpus", {}))
        self._events = msgspec.convert(saved.get("folded", []), list[Record])
        self._told: Any = saved.get("cursor")
        self._has_caught_up = False
        context.twins.logs += 1

    async def read(self) -> Batch | None:
        log, folding = self._log, self._folding
        while True:
            if log.has_ended:
                return None
            if log.is_caught_up:
                with anyio.CancelScope(deadline=folding.due() or math.inf):
                    await log.wait()
            await anyio.lowlevel.checkpoint()
            events, self._events = self._events + self._digest(await log.read()), []
            events += folding.take(anyio.current_time())
            self._has_caught_up |= log.is_caught_up
            if events or log.cursor() != self._told:
                self._told = log.cursor()
                return Batch(events, self._position())

    def remaining(self) -> Batch:
        return Batch(self._folding.take(math.inf), self._position())

    def blind_spot(self) -> str | None:
        return None if self._has_caught_up else "it is still reading what was logged before"

    async def close(self) -> None:
        self._context.twins.logs -= 1
        self._log.close()

    def _open_log(self, cursor: Any) -> Log:
        path, start = self.options.path, self.options.from_
        mode = path.stat().st_mode
        if stat.S_ISCHR(mode):
            # It holds this boot alone, and a fault from before the agent started still stands.
            return Kmsg(path, node.boot_id(), cursor, start != "end")
        if stat.S_ISFIFO(mode):
            return Pipe(path)
        return Tail(path, cursor, start == "start" or self._was_missing)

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
            "path": str(self.options.path),
            "cursor": self._told,
            "boot_id": node.boot_id(),
            "gpus": self._parser.names(),
            "times": self._folding.spacing.recent(),
            "folded": msgspec.to_builtins(self._events + self._folding.held()),
        }

    def _digest(self, reading: Reading) -> list[Record]:
        if not (reading.lines or reading.lost):
            return []
        now, now_us = anyio.current_time(), node.now_us()
        calendar = Calendar(now_us, self.options.timezone, node.boot_time_us())
        refused = self._parser.refused
        faults = [fault for line in reading.lines if (fault := self._parser.read(line))]
        if self._parser.refused and not refused:
            logger.warning(
                "%s: leaving out lines that %s: %s",
                self.options.name,
                WHY_REFUSED,
                self._parser.first_refused,
            )
        events = self._folding.add(self._overrun(reading.lost, now_us), now) if reading.lost else []
        for fault in faults:
            time_us = min(calendar.time_us(fault.prefix) or now_us, now_us)
            is_recent = now_us - time_us <= _PLAUSIBLE_US
            # The kernel's own clock drifts from the wall's, so a new line is better dated by ours.
            if not reading.may_be_old and not (is_recent and fault.prefix.date):
                time_us, is_recent = now_us, True
            event = self._event(fault, time_us)
            if not is_recent or self._context.twins.is_news_from_log(event, now):
                events += self._folding.add(event, now)
        return events

    def _event(self, fault: Fault, time_us: int) -> Record:
        host, tags = fault.prefix.host, fault.tags
        if host and not {host.lower(), host.lower().partition(".")[0]} & self._own_names:
            return fault.record(time_us, host)
        known = self._context.engines.gpu_at(tags["pci"]) if tags["entity"] == "gpu" else None
        if known and has_uuid(known) and tags.get("id", known["id"]) != known["id"]:
            known = None  # the line is about a GPU that was in that place before
        return fault.record(time_us, self._context.host, known)

    def _overrun(self, lost: int, time_us: int) -> Record:
        tags = {"host": self._context.host, "entity": "component", "id": str(self.options.name)}
        message = (
            f"the kernel overwrote {counted(lost, 'message')} unread; a fault may be among them"
        )
        values: dict[str, Value] = {"message": message, "action": "none", "count": lost}
        return Record(
            "event", time_us, tags | {"event": "log_overrun", "severity": "warning"}, values
        )
