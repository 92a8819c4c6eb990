"""Implements `gpustream job run`, which measures one command's GPU usage without an agent.

It feeds samples straight into a `Jobs` transform of its own, so the figures are computed exactly as
an agent computes them.
"""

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

# This limits the wait for each GPU's first sample before the command, and for its last after it.
_SAMPLE_WAIT_SECONDS = 2.0
_CAVEAT = "The figures are for the whole GPUs, so they include idle power and other programs."
_CAVEAT_FOR_SLICES = " A MIG instance or a partition is charged its share of its GPU's energy."


def run(
    command: Sequence[str],
    gpus: str | None,
    path: Path | None,
    interval: float,
    driver: str,
    as_json: bool,
) -> int:
    """Run the command, print its usage on stderr, and return its exit status as a shell would."""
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
        caveat = _CAVEAT
        if any("parent" in device.tags for device in report.devices):
            caveat += _CAVEAT_FOR_SLICES
        text = f"\n{job_report.usage_report(records, report.job.tags['id'])}\n{caveat}\n"
        _write_to_stderr(jsonl.encode_lines(records) if as_json else text.encode())
    return status


class _Measurement:
    """This runs one command as a job, and samples the GPUs for as long as it runs."""

    def __init__(self, command: Sequence[str], file: BinaryIO | None) -> None:
        self._command, self._file = command, file
        self._jobs = Jobs(JobsOptions(idle_for=0, xid_jobs=0, expire_after=10 * 365 * 86400))
        self._host = default_host()
        self._accounting = self._jobs.accounting[self._host]
        self._tags = job_tags(self._host, printable(Path(command[0]).name) or "command", {})
        self._has_run = False
        self._save_csv(csv.HEADER)

    async def run(
        self, names: list[str] | None, interval: float, driver: str
    ) -> tuple[int, JobReport | None]:
        """Return the command's exit status, and its usage if that could be measured.

        The command runs even if no GPU can be read.
        """
        async with open_pool(self._host) as pool:
            try:
                engines = await pool.open(driver)
            except DriverUnavailable as error:
                why = " ".join(str(error).splitlines()[:3])
                _warn(f"there will be no bill for GPU usage, because {why}")
                return await self._execute(), None
            serials = await _amd_serials(engines, pool.gpus())
            fields = lookup.expand(["default"], str)
            feed = Feed(engines, [WatchRequest(None, fields, interval, events=True)])
            with anyio.move_on_after(_SAMPLE_WAIT_SECONDS):
                while any(gpu["id"] not in self._accounting.saved.meters for gpu in pool.gpus()):
                    self._jobs.process(await feed.take())
            known = [
                *pool.gpus(),
                *(meter.tags for meter in self._accounting.saved.meters.values()),
            ]
            if not (chosen := _devices_to_count(names, known, serials)):
                _warn(
                    "there will be no bill for GPU usage, because the environment hides every "
                    "GPU; name the GPUs with --gpus"
                )
                feed.close()
                return await self._execute(), None
            self._jobs.process([job_start(now_us(), self._tags, "command", chosen)])
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._count_samples, feed)
                status = await self._execute()
                self._jobs.process([job_stop(now_us(), self._tags, "command", is_final=True)])
                feed.poll_now()
                tasks.cancel_scope.deadline = anyio.current_time() + _SAMPLE_WAIT_SECONDS
        self._jobs.finish()
        return status, self._jobs.reports(now_us())[-1] if self._has_run else None

    async def _count_samples(self, feed: Feed) -> None:
        """Pass samples to the transform, and to the CSV file, until the job's totals are final."""
        with contextlib.suppress(DriverUnavailable):
            # If the driver fails, the report's coverage will show it.
            while jobs := self._accounting.saved.jobs:
                held = {name for usage in jobs[0].holdings for name in (usage.id, usage.gpu)}
                self._jobs.process(records := await feed.take())
                if self._file:
                    self._save_csv(
                        csv.encode_lines(
                            [record for record in records if _is_sample_of(record, held)]
                        )
                    )

    async def _execute(self) -> int:
        """Run the command and wait for it. Return its exit status as a shell would give it."""
        with contextlib.ExitStack() as stack:
            try:
                process = stack.enter_context(_start_and_forward_signals(self._command))
            except OSError as error:
                _warn(f"{self._command[0]}: {error.strerror}")
                return 127 if isinstance(error, FileNotFoundError) else 126
            self._has_run = True
            status = await anyio.to_thread.run_sync(process.wait)
        return status if status >= 0 else 128 - status

    def _save_csv(self, data: bytes) -> None:
        """Append to the file of `--csv`, if there is one. After an error, warn and stop saving."""
        try:
            if self._file:
                self._file.write(data)
        except OSError as error:  # This is no reason to disturb the command.
            self._file = None
            _warn(f"no more samples can be saved in the CSV file: {error.strerror}")


def _start(command: Sequence[str]) -> "subprocess.Popen[bytes]":
    """Start the command, which inherits all open files, as it would from a shell."""
    try:
        return subprocess.Popen(command, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # The file is a script with no `#!` line. A shell would run it, so do the same.
    script = shutil.which(command[0]) or command[0]
    return subprocess.Popen(["/bin/sh", script, *command[1:]], close_fds=False)


def _is_sample_of(record: Record, devices: set[str]) -> bool:
    return record.kind == "sample" and record.tags["id"] in devices


async def _amd_serials(engines: Sequence[Engine], known: list[dict[str, str]]) -> dict[str, str]:
    """Return each AMD GPU's serial number by its id, if the environment names GPUs by serial."""
    gpus = {tags["id"] for tags in known if (tags["entity"], tags.get("vendor")) == ("gpu", "amd")}
    serials: dict[str, str] = {}
    if gpus and names_amd_serials(os.environ):
        feed = Feed(engines, [WatchRequest(None, ("up", "asic_serial"), 1.0)])
        with anyio.move_on_after(_SAMPLE_WAIT_SECONDS), contextlib.closing(feed):
            while not serials.keys() >= gpus:
                for sample in await feed.take():
                    serials[sample.tags["id"]] = str(sample.values.get("asic_serial", ""))
    return serials


def _devices_to_count(
    names: list[str] | None, known: list[dict[str, str]], serials: dict[str, str]
) -> list[str]:
    """Return the devices of `--gpus`, after checking them, or else those visible to the command."""
    known = list(
        {tags["id"]: tags for tags in known if tags["entity"] in ("gpu", *SLICES)}.values()
    )
    for name in names or ():
        if not any(names_device(name, tags) for tags in known):
            here = ", ".join(dict.fromkeys(tags["index"] for tags in known))
            raise click.BadParameter(f"there is no GPU {name!r}, only {here}", param_hint="--gpus")
    return names or visible_devices(os.environ, known, serials, _warn)


@contextlib.contextmanager
def _start_and_forward_signals(command: Sequence[str]) -> "Iterator[subprocess.Popen[bytes]]":
    """Start the command, and forward signals to it from its first moment.

    In the foreground, SIGINT and SIGQUIT are not forwarded, because the terminal sends those to the
    command too. Many programs take a second Ctrl-C as an order to quit without cleaning up.
    """
    passed = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    from_the_terminal = (signal.SIGINT, signal.SIGQUIT) if _is_in_the_foreground() else ()
    process: subprocess.Popen[bytes] | None = None
    pending_signals: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if not process:
            pending_signals.append(number)
        elif number not in from_the_terminal:
            process.send_signal(number)

    before = {each: signal.getsignal(each) for each in (*passed, signal.SIGINT, signal.SIGQUIT)}
    # The command must inherit the signals that are ignored, as under nohup.
    ignored = [number for number, handler in before.items() if handler == signal.SIG_IGN]
    try:
        for number in before.keys() - ignored:
            signal.signal(number, pass_on)
        process = _start(command)
        for number in ignored:
            signal.signal(number, pass_on)
        for early in pending_signals:
            process.send_signal(early)
        yield process
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _warn(text: str) -> None:
    _write_to_stderr(f"gpustream: {printable(text)}\n".encode())


def _write_to_stderr(data: bytes) -> None:
    """Write without a buffer and ignore errors, so that a bad stderr cannot change the status."""
    with contextlib.suppress(OSError):
        os.write(2, data)
