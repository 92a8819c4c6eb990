"""`gpustream job run`: one command's GPU bill, with no agent."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import anyio
import anyio.to_thread
import click

from gpustream.cli import job_report
from gpustream.cli.job_visibility import names_amd_serials, visible_devices
from gpustream.cli.jobs import device_names
from gpustream.cli.logs import logging_to_stderr
from gpustream.errors import DriverUnavailable
from gpustream.fields import lookup
from gpustream.formats import csv, jsonl
from gpustream.jobs.accounting import JobReport
from gpustream.jobs.job_events import job_start, job_stop, job_tags
from gpustream.jobs.meter import names_device
from gpustream.node import default_host, now_us
from gpustream.records import SLICES, Record
from gpustream.transforms.jobs.options import JobsOptions
from gpustream.transforms.jobs.transform import Jobs
from gpustream.watch.engine import Engine, WatchRequest
from gpustream.watch.feed import Feed
from gpustream.watch.pool import open_pool
from gpustream.wording import printable

_PATIENCE_SECONDS = 2.0
_CAVEAT = "Energy and the rest are those of the whole GPUs, idle draw and other programs included."
_OF_SLICES = " An instance or partition gets its share of its GPU's energy."


def run(
    command: Sequence[str],
    gpus: str | None,
    path: Path | None,
    interval: float,
    driver: str,
    as_json: bool,
) -> int:
    """The command's exit status, as a shell gives it."""
    names = None if gpus is None else device_names(gpus)
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("wb", buffering=0)) if path else None
        except OSError as error:
            raise click.BadParameter(f"{path}: {error.strerror}", param_hint="--csv") from None
        stack.enter_context(logging_to_stderr("error"))
        status, report = anyio.run(_Measurement(command, file).run, names, interval, driver)
    if report:
        records = [report.job, *report.devices]
        caveat = _CAVEAT + _OF_SLICES * any("parent" in one.tags for one in report.devices)
        bill = f"\n{job_report.bill(records, report.job.tags['id'])}\n{caveat}\n"
        _say(jsonl.encode_lines(records) if as_json else bill.encode())
    return status


class _Measurement:
    def __init__(self, command: Sequence[str], file: BinaryIO | None) -> None:
        self._command, self._file = command, file
        self._jobs = Jobs(JobsOptions(idle_for=0, xid_jobs=0, expire_after=10 * 365 * 86400))
        self._host = default_host()
        self._books = self._jobs.accounting[self._host]
        self._tags = job_tags(self._host, printable(Path(command[0]).name) or "command", {})
        self._has_run = False
        self._save(csv.HEADER)

    async def run(
        self, names: list[str] | None, interval: float, driver: str
    ) -> tuple[int, JobReport | None]:
        async with open_pool(self._host) as pool:
            try:
                engines = await pool.open(driver)
            except DriverUnavailable as error:
                _warn(f"there will be no bill, as {' '.join(str(error).splitlines()[:3])}")
                return await self._execute(), None
            serials = await _amd_serials(engines, pool.gpus())
            fields = lookup.expand(["default"], str)
            feed = Feed(engines, [WatchRequest(None, fields, interval, events=True)])
            with anyio.move_on_after(_PATIENCE_SECONDS):
                while any(gpu["id"] not in self._books.pages.meters for gpu in pool.gpus()):
                    self._jobs.process(await feed.take())
            known = [*pool.gpus(), *(meter.tags for meter in self._books.pages.meters.values())]
            if not (chosen := _chosen(names, known, serials)):
                _warn("there will be no bill, as the environment hides every GPU; see --gpus")
                feed.close()
                return await self._execute(), None
            self._jobs.process([job_start(now_us(), self._tags, "command", chosen)])
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow, feed)
                status = await self._execute()
                self._jobs.process([job_stop(now_us(), self._tags, "command", is_final=True)])
                feed.poll_now()
                tasks.cancel_scope.deadline = anyio.current_time() + _PATIENCE_SECONDS
        self._jobs.finish()
        return status, self._jobs.reports(now_us())[-1] if self._has_run else None

    async def _follow(self, feed: Feed) -> None:
        with contextlib.suppress(DriverUnavailable):  # the bill's coverage will show it
            while jobs := self._books.pages.jobs:
                held = {name for one in jobs[0].holdings for name in (one.id, one.gpu)}
                self._jobs.process(records := await feed.take())
                if self._file:
                    self._save(csv.encode_lines([r for r in records if _is_of(r, held)]))

    async def _execute(self) -> int:
        try:
            process = _start(self._command)
        except OSError as error:
            _warn(f"{self._command[0]}: {error.strerror}")
            return 127 if isinstance(error, FileNotFoundError) else 126
        self._has_run = True
        with _passing_signals_to(process):
            status = await anyio.to_thread.run_sync(process.wait)
        return status if status >= 0 else 128 - status

    def _save(self, data: bytes) -> None:
        try:
            if self._file:
                self._file.write(data)
        except OSError as error:  # no reason to disturb the command
            self._file = None
            _warn(f"the samples are not saved any more: {error.strerror}")


def _start(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(command, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script with no `#!` line, which a shell would run too.
    script = shutil.which(command[0]) or command[0]
    return subprocess.Popen(["/bin/sh", script, *command[1:]], close_fds=False)


def _is_of(record: Record, devices: set[str]) -> bool:
    return record.kind == "sample" and record.tags["id"] in devices


async def _amd_serials(engines: Sequence[Engine], known: list[dict[str, str]]) -> dict[str, str]:
    """Read the serial numbers that ROCm's UUIDs are made of, if the environment has any such."""
    gpus = {t["id"] for t in known if (t["entity"], t.get("vendor")) == ("gpu", "amd")}
    serials: dict[str, str] = {}
    if gpus and names_amd_serials(os.environ):
        feed = Feed(engines, [WatchRequest(None, ("up", "asic_serial"), 1.0)])
        with anyio.move_on_after(_PATIENCE_SECONDS), contextlib.closing(feed):
            while not serials.keys() >= gpus:
                samples = await feed.take()
                serials |= {s.tags["id"]: str(s.values.get("asic_serial", "")) for s in samples}
    return serials


def _chosen(
    names: list[str] | None, known: list[dict[str, str]], serials: dict[str, str]
) -> list[str]:
    known = list(
        {tags["id"]: tags for tags in known if tags["entity"] in ("gpu", *SLICES)}.values()
    )
    for name in names or ():
        if not any(names_device(name, tags) for tags in known):
            here = ", ".join(dict.fromkeys(tags["index"] for tags in known))
            raise click.BadParameter(f"there is no GPU {name!r}, only {here}", param_hint="--gpus")
    return names or visible_devices(os.environ, known, serials, _warn)


@contextlib.contextmanager
def _passing_signals_to(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    """A terminal sends its own to the command too, and twice would be taken for impatience."""
    passed = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    from_the_terminal = () if not _is_in_the_foreground() else (signal.SIGINT, signal.SIGQUIT)

    def pass_on(number: int, _: object) -> None:
        if number not in from_the_terminal:
            process.send_signal(number)

    before = {n: signal.signal(n, pass_on) for n in (*passed, signal.SIGINT, signal.SIGQUIT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _warn(text: str) -> None:
    _say(f"gpustream: {printable(text)}\n".encode())


def _say(data: bytes) -> None:
    """Unbuffered, since a stderr that fails must not change the exit status."""
    with contextlib.suppress(OSError):
        os.write(2, data)
