"""Runs another program with a deadline."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple

import anyio

_MOST_OUTPUT_BYTES = 64 << 20


class ProgramResult(NamedTuple):
    """This is how a program ended, and what it printed."""

    status: int | None
    """This is the exit status. It is negative after a signal, and None if the program was cut
    off."""
    stdout: str
    stderr: str


async def run_program(
    command: Sequence[str], seconds: float, environment: Mapping[str, str]
) -> ProgramResult:
    """Run a program for at most `seconds`. Raise OSError if it cannot be started.

    A program that is stuck in a GPU driver cannot be killed. So its output goes to files, and
    nothing here waits for it to exit or to close a pipe after the deadline.
    """
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(  # noqa: ASYNC220
            command,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            env={**os.environ, **environment},
            start_new_session=True,
        )
        try:
            with anyio.move_on_after(seconds):
                while process.poll() is None and _size(stdout, stderr) < _MOST_OUTPUT_BYTES:  # noqa: ASYNC110
                    await anyio.sleep(0.01)
        finally:
            if (status := process.poll()) is None:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(0.5)
        return ProgramResult(status, _text(stdout), _text(stderr))


def _size(*files: IO[bytes]) -> int:
    return sum(os.fstat(file.fileno()).st_size for file in files)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(_MOST_OUTPUT_BYTES).decode(errors="replace")


def how_it_ended(status: int) -> str:
    """Describe an exit status in words that can follow the program's name."""
    if status < 0:
        return f"was killed ({signal.strsignal(-status)})"
    return f"exited with status {status}"
