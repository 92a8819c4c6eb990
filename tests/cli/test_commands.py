"""Tests `run`, `validate`, `devices` and `fields`, and how signals end a run."""

import ctypes.util
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

from gpustream.fields.catalog import CATALOG
from tests.standins import nvml as codes
from tests.support.agent import GPUSTREAM, gpustream, json_lines, write_pipeline
from tests.support.servers import free_port

SIMULATED = [{"type": "simulated", "interval": "10ms"}]
STDOUT = [{"type": "stdout"}]


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpustream", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "validate" in done.stdout
    assert "click" in imported
    assert not imported & {"asyncio", "anyio", "yaml", "msgspec", "rich", "aiohttp", "pynvml"}


@pytest.mark.parametrize("command", ["run", "devices"])
def test_with_no_gpu_it_says_what_it_tried(command, nvml, amd):
    nvml.node.init.code = codes.NO_DRIVER
    done = gpustream(command)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == (
        "gpustream: no GPU can be read. Tried:\n"
        "  nvml: the NVIDIA driver is not loaded\n"
        "  amdsmi: the driver lists no GPU\n"
        "To see gpustream work without one, run `gpustream demo`.\n"
    )


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="NVML is installed")
def test_with_no_library():
    assert "libnvidia-ml.so.1 was not found" in gpustream("devices", "--driver", "nvml").stderr


def test_a_bare_run_prints_every_gpu(nvml, amd):
    done = gpustream("run", "--for", "2s")
    assert done.returncode == 0
    assert {record["tags"]["index"] for record in json_lines(done.stdout)} == {"0", "1", "2"}


@pytest.mark.parametrize("command", ["run", "validate"])
def test_a_bad_pipeline_exits_2_before_anything_starts(command, nvml, tmp_path):
    sinks = [{"type": "file", "path": "out"}, {"type": "kafak"}]
    done = gpustream(command, write_pipeline(tmp_path, sources=[{"type": "nvml"}], sinks=sinks))
    assert (done.returncode, done.stdout) == (2, "")
    assert "pipeline.yaml:1: sinks[1].type: 'kafak'" in done.stderr
    assert nvml.node.init.calls == 0
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "absent.yaml"], "absent.yaml: No such file"),
        (["validate", "/"], "Is a directory"),
        (["validate", "/dev/zero"], "larger than 1 MiB"),
        (["run", "--for", "30"], "needs a unit"),
        (["fields", "power_wats"], "did you mean 'power_watts'"),
    ],
)
def test_bad_usage_exits_2(arguments, said):
    done = gpustream(*arguments)
    assert done.returncode == 2
    assert said in done.stderr


def test_devices(nvml, amd):
    nvml.gpus[0].power_limit.code = codes.NO_PERMISSION
    nvml.gpus[2].power.code = codes.GPU_LOST
    first, _, lost = json_lines(gpustream("devices", "--json").stdout)
    assert first["tags"]["id"] == codes.uuid(0)
    assert first["fields"]["power_watts"] == "ok"
    assert first["fields"]["power_limit_watts"] == "denied"
    assert first["fields"]["xgmi_correctable_errors"] == "unsupported"
    assert (lost["values"], lost["problem"]) == ({"up": 0}, "it has fallen off the bus")
    table = gpustream("devices").stdout
    assert f"{codes.uuid(2)}  0000:1c:00.0  DOWN" in table
    assert "  denied: power_limit_watts\n" in table


def test_devices_lists_instances_and_partitions_under_their_gpus(nvml, amd):
    nvml.gpus[0].with_mig().add_instance(0, 2, "3g.40gb", 40)
    nvml.gpus[1].geforce()
    nvml.gpus[2].gb10()
    amd.partitioned_mi300("CPX", 8)
    amd.add().mi250(0xC6, "c6", second_die=True)
    amd.add().radeon()
    table = gpustream("devices").stdout.partition("\n\n")[0].splitlines()[1:]
    rows = [(row.split()[0], *row.split()[-4:]) for row in table]
    assert rows[:6] + rows[-2:] == [
        ("0", "-", "-", "612.4", "67.0"),
        ("0/2", "-", "10GiB", "-", "-"),
        ("1", "93.0", "10GiB", "612.4", "67.0"),
        ("2", "93.0", "-", "612.4", "67.0"),
        ("0", "88.0", "284MiB", "717.0", "71.0"),
        ("0/0", "0.0", "1000B", "-", "-"),
        ("1", "88.0", "284MiB", "-", "45.0"),
        ("2", "88.0", "284MiB", "28.0", "39.0"),
    ]
    assert "MIG 3g.40gb" in table[1]
    assert sum("partition CPX/NPS1" in row for row in table) == 8


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ({"type": "auto", "fields": "profiling", "interval": "100ms"}, "interval: '100ms': prof"),
        ({"type": "dcgm", "watches": [{"fields": 1002, "interval": "1ms"}]}, "at least 10ms"),
        ({"type": "nvml", "watches": [{"fields": "all", "interval": "50ms"}]}, "at least 200ms"),
        ({"type": "nvml", "fields": "DCGM_FI_DEV_VIDEO_CLOCK"}, "a `dcgm` source can watch"),
    ],
)
def test_validate_knows_what_the_hardware_cannot_do(tmp_path, source, said):
    done = gpustream("validate", write_pipeline(tmp_path, sources=[source], sinks=STDOUT))
    assert done.returncode == 2
    assert said in done.stderr


def test_instances_do_not_count_as_gpus(nvml, start):
    for slot in range(3):
        nvml.healthy().gpus[0].with_mig().add_instance(slot, 7 + slot, "1g.10gb", 10)
    health = {"type": "health", "expect_gpus": 4, "rules": {"gpu_missing": {"for": "0s"}}}
    agent = start(sources=[{"type": "nvml"}], transforms=[health], sinks=STDOUT)
    agent.wait_for(lambda: "mig" in {sample["tags"]["entity"] for sample in agent.records()})
    [alert] = agent.wait_for(lambda: agent.records("alert"))
    agent.wait_for_samples(6)
    assert alert["tags"]["rule"] == "gpu_missing"
    assert len(agent.records("alert")) == 1


def test_fields():
    assert [f["name"] for f in json_lines(gpustream("fields", "--json").stdout)] == list(CATALOG)
    assert len(gpustream("fields").stdout.splitlines()) == len(CATALOG) + 1
    assert "DCGM 252, in MiB: DCGM_FI_DEV_FB_USED" in gpustream("fields", "252").stdout


def test_a_terminal_gets_text(start):
    ours, theirs = pty.openpty()
    agent = start(sources=SIMULATED, sinks=STDOUT, stdout=theirs)
    os.close(theirs)
    with os.fdopen(ours, "rb") as terminal:
        assert b"[simulated]" in terminal.readline()
        agent.process.kill()


def test_head_ends_it_quietly(tmp_path):
    pipeline = write_pipeline(tmp_path, sources=SIMULATED, sinks=STDOUT)
    script = 'set -o pipefail; "$0" run "$1" --log-level warning | head -n 2'
    done = subprocess.run(
        ["bash", "-c", script, GPUSTREAM, pipeline], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, len(json_lines(done.stdout)), done.stderr) == (0, 2, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_flushes(start, tmp_path, number):
    held_back = {"type": "file", "path": "out", "flush_interval": "1h"}
    agent = start(sources=[SIMULATED[0] | {"fields": "up"}], sinks=[*STDOUT, held_back])
    agent.wait_for_samples(20)
    assert agent.stop(number) == 0
    assert json_lines((tmp_path / "out").read_text()) == agent.records()


def test_a_signal_ends_it_whatever_the_sinks_do(start, tmp_path):
    """Exit status 0 shows that the orderly way out was done before the 9 s backstop."""
    os.mkfifo(tmp_path / "fifo")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        sinks = [
            {"type": "stdout"},
            {"type": "file", "path": "out"},
            {"type": "file", "name": "fifo", "path": "fifo"},
            {"type": "kafka", "brokers": address, "topic": "t", "timeout": "1h"},
            {"type": "influxdb", "url": f"http://{address}", "bucket": "b", "timeout": "1h"},
            {"type": "kafka", "name": "k", "brokers": f"127.0.0.1:{free_port()}", "topic": "t"},
        ]
        agent = start(sources=SIMULATED, sinks=sinks, stdout=subprocess.PIPE)
        with agent.process.stdout:
            out = tmp_path / "out"
            agent.wait_for(lambda: out.exists() and out.stat().st_size > 200_000)
            assert agent.stop() == 0
    for name in ("stdout", "fifo", "kafka", "influxdb", "k"):
        assert f"WARNING {name}: of " in agent.log
    assert "WARNING file:" not in agent.log
