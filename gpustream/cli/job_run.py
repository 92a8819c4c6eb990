"""`gpustream job run`: one command's GPU bill, with no agent."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

import anyio
import anyio.to_thread
import click

from gpustream.cli import bills
from gpustream.cli.jobs import device_names
from gpustream.cli.logs import logging_to_stderr
from gpustream.errors import DriverUnavailable
from gpustream.fields import lookup
from gpustream.formats import csv, jsonl
from gpustream.jobs.books import Report
from gpustream.jobs.meter import names_device
from gpustream.jobs.notices import job_start, job_stop, job_tags
from gpustream.node import default_host, now_us
from gpustream.records import SLICES, Record
from gpustream.transforms.jobs import Jobs, JobsOptions
from gpustream.watch.engine import Want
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
        bill = f"\n{bills.bill(records, report.job.tags['id'])}\n{caveat}\n"
        _say(jsonl.encode_lines(records) if as_json else bill.encode())
    return status


class _Measurement:
    def __init__(self, command: Sequence[str], file: BinaryIO | None) -> None:
        self._command, self._file = command, file
        self._jobs = Jobs(JobsOptions(idle_for=0, xid_jobs=0, expire_after=10 * 365 * 86400))
        self._host = default_host()
        self._books = self._jobs.books[self._host]
        self._tags = job_tags(self._host, printable(Path(command[0]).name) or "command", {})
        self._has_run = False
        self._save(csv.HEADER)

    async def run(
        self, names: list[str] | None, interval: float, driver: str
    ) -> tuple[int, Report | None]:
        if names is None and _visible() == "":
            _warn("there will be no bill, as the environment hides every GPU; see --gpus")
            return await self._execute(), None
        async with open_pool(self._host) as pool:
            try:
                engines = await pool.open(driver)
            except DriverUnavailable as error:
                _warn(f"there will be no bill, as {' '.join(str(error).splitlines()[:3])}")
                return await self._execute(), None
            fields = lookup.expand(["default"], str)
            feed = Feed(engines, [Want(None, fields, interval, events=True)])
            with anyio.move_on_after(_PATIENCE_SECONDS):
                while any(gpu["id"] not in self._books.pages.meters for gpu in pool.gpus()):
                    self._jobs.process(await feed.take())
            known = [*pool.gpus(), *(meter.tags for meter in self._books.pages.meters.values())]
            if not (chosen := _chosen(names, known)):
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


def _variables() -> list[str | None]:
    return [os.environ.get(f"{kind}_VISIBLE_DEVICES") for kind in ("CUDA", "ROCR")]


def _visible() -> str | None:
    given = _variables()
    return next(filter(None, given), "" if "" in given else None)


def _chosen(names: list[str] | None, known: list[dict[str, str]]) -> list[str]:
    known = [tags for tags in known if tags["entity"] in ("gpu", *SLICES)]

    def missing(names: list[str]) -> list[str]:
        return [name for name in names if not any(names_device(name, tags) for tags in known)]

    if names and (unknown := missing(names)):
        here = ", ".join(dict.fromkeys(tags["index"] for tags in known))
        raise click.BadParameter(
            f"there is no GPU {unknown[0]!r}, only {here}", param_hint="--gpus"
        )
    if names or not (visible := _visible()):
        return names or ["all"]
    is_stacked = len(set(filter(None, _variables()))) > 1
    if is_stacked or any(tags["entity"] == "partition" for tags in known):
        why = "two variables list the GPUs" if is_stacked else "ROCm counts partitions as GPUs"
        _warn(f"there will be no bill, as {why}, so the numbers are not the driver's; see --gpus")
        return []
    # As CUDA reads it: the start of a UUID will do, and the list ends at a name that is no GPU's.
    listed = [_in_full(name.strip(), known) for name in visible.split(",")]
    usable = list(takewhile(lambda name: not missing([name]), listed))
    if len(usable) < len(listed):
        outcome = "its list ends there" if usable else "there will be no bill; see --gpus"
        _warn(f"the environment's {listed[len(usable)]!r} names no one GPU, so {outcome}")
    return usable


def _in_full(name: str, known: list[dict[str, str]]) -> str:
    ids = {tags["id"] for tags in known if tags["id"].lower().startswith(name.lower())}
    return ids.pop() if len(ids) == 1 and name.startswith(("GPU-", "MIG-")) else name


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
