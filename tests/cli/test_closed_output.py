"""Commands whose terminal closes, or whose output cannot be written."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.agent import GPUSTREAM, write_pipeline
from tests.support.logs import append, xid
from tests.support.waiting import PATIENCE, eventually


@contextlib.contextmanager
def on_a_terminal(*command):
    """Yield the process, and the end of its terminal that a terminal emulator would hold."""
    outside, inside = os.openpty()
    process = subprocess.Popen(command, stdin=inside, stdout=inside, stderr=inside)
    os.close(inside)
    try:
        with os.fdopen(outside, "rb", buffering=0) as terminal:
            yield process, terminal
    finally:
        process.kill()
        process.wait()


def read_until(terminal, text):
    seen = b""
    while text not in seen:
        seen += terminal.read(65536)


@pytest.fixture
def quiet_pipeline(tmp_path):
    """It writes to a file, so only the signal can tell it that the terminal has closed."""
    source = {"type": "simulated", "count": 1, "interval": "100ms"}
    sink = {"type": "file", "path": "out", "flush_interval": "0s"}
    return write_pipeline(tmp_path, sources=[source], sinks=[sink])


def test_a_run_reloads_at_sighup_and_ends_with_its_terminal(quiet_pipeline):
    command = "setsid", "--ctty", GPUSTREAM, "run", quiet_pipeline
    with on_a_terminal(*command) as (process, terminal):
        eventually(quiet_pipeline.with_name("out").exists)
        process.send_signal(signal.SIGHUP)
        read_until(terminal, b"reloaded")
        terminal.close()
        assert process.wait(PATIENCE) == 0


def test_a_run_under_nohup_outlives_its_terminal(quiet_pipeline, monkeypatch):
    monkeypatch.chdir(quiet_pipeline.parent)
    command = "setsid", "--ctty", "nohup", GPUSTREAM, "run", quiet_pipeline
    with on_a_terminal(*command) as (process, terminal):
        eventually(Path("out").exists)
        terminal.close()
        eventually(lambda: "reloaded" in Path("nohup.out").read_text())
        assert process.poll() is None


def test_a_run_ends_when_the_terminal_that_it_writes_to_closes_with_no_signal(tmp_path):
    source = {"type": "simulated", "count": 1, "interval": "100ms"}
    path = write_pipeline(tmp_path, sources=[source], sinks=[{"type": "stdout"}])
    with on_a_terminal("setsid", GPUSTREAM, "run", path) as (process, terminal):
        read_until(terminal, b"power_watts")
        terminal.close()
        assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    "words", ["--help", "--version", "job --help", "fields", "scan --json log"]
)
def test_a_full_disk_gets_one_line(words, tmp_path):
    append(tmp_path / "log", xid(79))
    with Path("/dev/full").open("wb") as full:
        command = [GPUSTREAM, *words.split()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, cwd=tmp_path, text=True)
    assert done.returncode == 1
    assert done.stderr == "gpustream: the output cannot be written: No space left on device\n"
