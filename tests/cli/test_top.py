"""Tests `gpustream top` on a terminal, in a pipe, and at every size of screen."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios

import msgspec
import psutil
import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpustream.cli.top.drawing import Screen, draw
from gpustream.cli.top.scene import Scene
from gpustream.records import Record
from tests.support.agent import GPUSTREAM, gpustream, json_lines
from tests.support.records import alert, at, sample
from tests.support.servers import free_port
from tests.support.waiting import eventually

AGENT = Record(
    "sample",
    at(0),
    {"host": "n1", "entity": "component", "id": "agent/a", "role": "agent"},
    {"released": 0},
)
BUSY = {"up": 1, "gpu_util_percent": 100.0, "power_watts": 1200.0, "temperature_celsius": 101.0}
BUSY |= {"memory_used_bytes": 288 << 30, "memory_total_bytes": 288 << 30}


class Terminal:
    """`gpustream top` on a pseudo-terminal, as an emulator shows it."""

    def __init__(self, *arguments, **environment):
        self.screen, self.raw = pyte.Screen(80, 24), b""
        self._stream = pyte.ByteStream(self.screen)
        self.master, self.slave = pty.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        self.mode = termios.tcgetattr(self.slave)
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")
        }
        self.process = subprocess.Popen(
            [GPUSTREAM, "top", "--interval=200ms", *arguments],
            env=inherited | {"TERM": "xterm"} | environment,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
        )

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def text(self):
        while select.select([self.master], [], [], 0.02)[0]:
            self._stream.feed(data := os.read(self.master, 65536))
            self.raw += data
        return "\n".join(self.screen.display)

    def wait_for(self, *parts):
        return eventually(
            lambda: all(part in (text := self.text()) for part in parts) and self.text()
        )

    def finish(self):
        eventually(lambda: self.text() and self.process.poll() is not None)
        self.text()  # Its last output may have come between that reading and its exit.
        assert termios.tcgetattr(self.slave) == self.mode and b"\x1b[?1049l" in self.raw
        return self.process.returncode


def test_it_shows_an_agents_64_gpus_at_80_by_24_and_outlives_the_agent(start):
    gpus = {"type": "simulated", "count": 64, "faults": [{"gpu": 63, "xid": 79}]}
    dead = {"type": "influxdb", "url": f"http://127.0.0.1:{free_port()}", "database": "d"}
    agent = start(sources=[gpus], transforms=[{"type": "health"}, {"type": "jobs"}], sinks=[dead])
    agent.wait_for(lambda: gpustream("job", "start", "train-7", "--gpus", "0,1").returncode == 0)
    with Terminal(NO_COLOR="1") as top:
        top.wait_for("64 GPUs", "63!", "CRITICAL GPU 63 xid 79", "influxdb FAILING")
        os.write(top.master, b"a")
        eventually(lambda: "63!" not in (text := top.text()) and "train-7" in text)
        os.write(top.master, b"a")
        top.process.send_signal(signal.SIGTSTP)
        eventually(lambda: top.text() and psutil.Process(top.process.pid).status() == "stopped")
        assert termios.tcgetattr(top.slave) == top.mode
        top.process.send_signal(signal.SIGCONT)
        eventually(lambda: top.text() and termios.tcgetattr(top.slave) != top.mode)
        assert b"\x1b[31m" not in top.raw and b";31m" not in top.raw
        assert agent.stop(signal.SIGKILL)
        eventually(lambda: "trying again" in (text := top.text()) and "63!" not in text)
        os.write(top.master, b"q")
        assert top.finish() == 0


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_with_no_agent_it_reads_the_gpus_and_a_process_name_stays_text(nvml, procfs, encoding):
    nvml.healthy()
    procfs(4242, b"a\x1b[2J\x07[red]b")
    nvml.gpus[1].run(0, 4242, 3 << 30)
    with Terminal(PYTHONIOENCODING=encoding) as top:
        top.wait_for("(no agent)", "3 GPUs", "4242", r"a\x1b[2J\x07[red]b", "3GiB")
        assert b"\x07" not in top.raw and top.raw.isascii() == (encoding == "ascii")
        top.process.terminate()
        assert top.finish() == 0


def test_into_a_pipe(start):
    agent = start(
        sources=[{"type": "simulated", "count": 2, "interval": "1h"}], sinks=[{"type": "stdout"}]
    )
    agent.wait_for(agent.records)
    assert "2 GPUs" in gpustream("top").stdout
    shown = [
        record
        for record in json_lines(gpustream("top", "--json").stdout)
        if record["tags"]["entity"] == "gpu"
    ]
    assert shown == agent.records("sample")


def test_with_neither_an_agent_nor_a_gpu():
    done = gpustream("top", "--driver", "amdsmi")
    assert done.returncode == 1 and "no GPU can be read" in done.stderr
    assert "no agent is listening" in gpustream("top", "--socket", "none.sock").stderr


def scene(*polls, **more):
    shown = Scene()
    for samples in polls:
        shown.update(msgspec.to_builtins({"samples": samples, "components": [AGENT], **more}))
    return shown


def test_trends_have_a_fixed_scale_and_show_gaps():
    loads = [{"gpu_util_percent": 0.0}, {"gpu_util_percent": 50.0}, {}, {"gpu_util_percent": 100.0}]
    polls = [[sample(second, up=1, **load)] for second, load in enumerate(loads)]
    row = draw(scene(*polls, polls[-1]), Screen(80, 24)).lines[2].plain
    assert "▁▅ █" in row and row.split()[-3:] == ["-", "-", "-"]


@given(
    st.integers(1, 200),
    st.integers(1, 60),
    st.integers(0, 300),
    st.integers(0, 40),
    st.text(),
    st.integers(-5, 500),
)
def test_it_fits_any_screen(width, height, gpus, alerts, text, skipped):
    samples = [sample(0, gpu, **BUSY) for gpu in range(gpus)]
    shown = scene(samples, alerts=[alert(0, message=text)] * alerts, blind=[text])
    lines = draw(shown, Screen(width, height, skipped)).lines
    assert len(lines) <= height and all(line.cell_len <= width for line in lines)
    assert not any(char < " " or "\x7f" <= char <= "\x9f" for line in lines for char in line.plain)
    if alerts and height >= 8 and width >= 9:
        assert any(line.plain.startswith("CRITICAL") for line in lines)


def test_scrolling_reaches_every_gpu():
    shown = scene([sample(0, gpu, **BUSY) for gpu in range(300)])
    pages = (draw(shown, Screen(80, 24, skipped)).lines for skipped in range(0, 200, 10))
    tiles = (tile for lines in pages for line in lines[2:] for tile in line.plain.split("|"))
    assert {word for tile in tiles for word in tile.split()[:1]} >= set(map(str, range(300)))


def test_an_alert_of_a_host_that_sends_no_samples_names_that_host():
    dead = alert(0, message="Xid 48")
    dead = Record("alert", dead.time_us, dead.tags | {"host": "dead"}, dead.values)
    lines = draw(scene([sample(0, **BUSY)], alerts=[dead]), Screen(80, 24, 0)).lines
    assert any(line.plain.startswith("CRITICAL GPU dead:0") for line in lines)
