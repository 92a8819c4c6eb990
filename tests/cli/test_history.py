"""`profile`, `export` and the `prometheus` source, against files and a real Prometheus."""

import csv
import os
import pty
import subprocess
from datetime import datetime
from pathlib import Path

import pytest
from pytest import approx

from gpustream.records import Record
from tests.support import prerequisites
from tests.support.agent import GPUSTREAM, gpustream, json_lines, write_pipeline
from tests.support.records import at, sample, tags, write_recording
from tests.support.scraping import Endpoint
from tests.support.servers import Prometheus, free_port

POINTS, STEP, START = 12_000, 0.25, 1_700_000_000
GPU = 'gpu="1",UUID="GPU-b",Hostname="n1",instance="10.0.0.1:9400",pci_bus_id="00000000:1B:00.0"'
MIG = GPU.replace("1", "2").replace("-b", "-c") + ',GPU_I_ID="3",GPU_I_PROFILE="1g.10gb"'
SPAN = ["--since", START, "--until", START + int(POINTS * STEP)]


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    series = {
        f"DCGM_FI_DEV_FB_USED{{{GPU}}}": range(POINTS),
        f"DCGM_FI_DEV_FB_USED{{{MIG}}}": [5],
        f"DCGM_FI_DEV_MEM_COPY_UTIL{{{GPU}}}": [60 * (n % 80 < 30) for n in range(POINTS)],
        f"DCGM_FI_DEV_POWER_USAGE{{{MIG}}}": [300.5, "NaN", 2**47 + 2],
        f"DCGM_FI_DEV_VIDEO_CLOCK{{{MIG}}}": [1545],
        f"DCGM_FI_DEV_XID_ERRORS{{{MIG}}}": [79],
        'gpu_memory_usage{gpu_index="0",instance="../amd:5000"}': [297.795584],
        'gpu_temp{gpu_index="0",instance="../amd:5000"}': [71],
        'gpu_temp{instance="some other exporter"}': [1],
    }
    lines = (
        f"{name} {v} {START + n * STEP}\n"
        for name, readings in series.items()
        for n, v in enumerate(readings)
    )
    (folder / "history").write_text("".join(lines) + "# EOF\n")
    command = ["tsdb", "create-blocks-from", "openmetrics", "history", "data"]
    subprocess.run([prerequisites.program("promtool"), *command], cwd=folder, check=True)
    with Prometheus(
        folder, {}, "--storage.tsdb.retention.time=100y", "--query.max-samples=5000"
    ) as server:
        yield server


def sheet(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_long_history_loses_and_repeats_nothing(prometheus, tmp_path):
    done = gpustream(
        "export", "--prometheus", prometheus.url, *SPAN, "--out", out := tmp_path / "o"
    )
    assert (done.returncode, done.stderr) == (0, "")
    rows = sheet(out / "n1_gpu1.csv")
    assert [int(row["memory_used_bytes"]) for row in rows] == [n << 20 for n in range(POINTS)]
    times = [datetime.fromisoformat(row["time"]).timestamp() for row in rows]
    assert times == [START + n * STEP for n in range(POINTS)]
    others = {
        path.name: [
            {k: v for k, v in row.items() if k not in ("time", "up")} for row in sheet(path)
        ]
        for path in out.iterdir()
        if path.name != "n1_gpu1.csv"
    }
    assert others == {
        "n2_gpu2.csv": [{"power_watts": "300.5", "dcgm_fi_dev_video_clock": "1545"}],
        "n2_gpu2.3.csv": [{"memory_used_bytes": str(5 << 20)}],
        "_._amd_5000_gpu0.csv": [{"memory_used_bytes": "297795584", "temperature_celsius": "71.0"}],
    }


def test_a_profile_from_prometheus(prometheus):
    chosen = ["--instance", "10.0.0.1", "--gpu", "1b:00.0"]
    done = gpustream("profile", "--prometheus", prometheus.url, *SPAN, *chosen, "--json")
    [record] = json_lines(done.stdout)
    assert (record["tags"]["id"], record["values"]["cycle_period_seconds"]) == ("GPU-b", 20)


@pytest.mark.parametrize("dialect", ["gpustream", "dcgm", "rdc"])
def test_each_dialect_comes_back_as_the_same_fields(dialect, start, nvml, tmp_path):
    end = Endpoint()
    (folder := tmp_path / "server").mkdir()
    sinks = [{"type": "prometheus", "listen": end.address, "dialect": dialect}]
    agent = start(sources=[{"type": "nvml", "interval": "200ms"}], sinks=sinks)
    with Prometheus(folder, {"own": {"static_configs": [{"targets": [end.address]}]}}) as server:
        agent.wait_for(lambda: server.query("scrape_samples_scraped > 9"))
        wanted = ["power_watts", "memory_used_bytes", "sm_clock_mhz"]
        source = {
            "type": "prometheus",
            "url": server.url,
            "since": "1m",
            "gpus": 2,
            "fields": wanted,
        }
        done = gpustream(
            "run", write_pipeline(folder, sources=[source], sinks=[{"type": "stdout"}])
        )
    last = json_lines(done.stdout)[-1]
    assert last["tags"]["index"] == "2"
    assert last["values"] == {"up": 1} | dict(zip(wanted, (612.437, 10 << 30, 1980), strict=True))


@pytest.mark.parametrize("command", ["profile", "export"])
def test_a_server_that_is_not_there_is_no_empty_result(command, tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    done = gpustream(command, "--prometheus", url, cwd=tmp_path)
    assert (done.returncode, done.stdout, url in done.stderr) == (1, "", True)
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def recording(tmp_path):
    stream = [sample(0, 2, up=0)]
    for t in range(200):
        load = {"gpu_util_percent": 100.0 * (t % 25 < 5), "memory_used_bytes": t << 20}
        stream += [sample(t, 0, up=1, **load), sample(t, 1, up=1, memory_util_percent=9.0)]
    return write_recording(tmp_path / "recording", stream)


def test_a_profile_of_a_recording(recording, tmp_path):
    busy, steady, lost = (
        r["values"] for r in json_lines(gpustream("profile", recording, "--json").stdout)
    )
    assert busy == {
        "cycle_verdict": "cyclic",
        "cycle_field": "gpu_util_percent",
        "cyclic": 1,
        "cycle_period_seconds": 25,
        "cycle_strength": approx(1, abs=0.01),
        "cycle_peak": 100,
        "gpu_util_percent_mean": approx(20, abs=0.5),
        "gpu_util_percent_max": 100,
        "memory_used_bytes_max": 199 << 20,
    }
    assert (steady["cyclic"], lost) == (0, {"cycle_verdict": "too_little_data"})
    _, *rows = gpustream("profile", recording, "--plot", tmp_path / "out.png").stdout.splitlines()
    assert ("every 25s" in rows[0], "no cycle" in rows[1], "too little data" in rows[2]) == (
        1,
        1,
        1,
    )
    assert rows[1].endswith("█" * 32)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_export_joins_on_time_and_writes_nothing_that_runs_or_escapes(tmp_path):
    evil = tags(host="../../x", index="../1")
    stream = [Record("sample", at(t), evil, values) for t, values in enumerate([{"up": 1}] * 4)]
    stream[2:2] = [Record("sample", at(1), evil, {"=cmd": "@SUM(1)", "power_watts": -1.5})]
    path = write_recording(tmp_path / "recording", stream)
    span = [
        "--since",
        "2025-12-25 04:00:01",
        "--until",
        "2025-12-25T04:00:02Z",
        "--timezone",
        "UTC",
    ]
    assert gpustream("export", path, *span, "--out", tmp_path / "a/b/out").returncode == 0
    [written] = tmp_path.rglob("*.csv")
    assert written.parent == tmp_path / "a/b/out"
    assert written.read_text().splitlines() == [
        "time,up,'=cmd,power_watts",
        "2025-12-25T04:00:01.000000Z,1,'@SUM(1),-1.5",
        "2025-12-25T04:00:02.000000Z,1,,",
    ]


def test_export_sorts_files_that_were_joined_in_any_order(tmp_path):
    stream = [sample(second, power_watts=float(second)) for second in (10, 11, 2, 3, 10, 1)]
    stream.append(sample(3, power_watts=30.0))
    gpustream("export", write_recording(tmp_path / "recording", stream), "--out", tmp_path)
    rows = sheet(tmp_path / "n1_gpu0.csv")
    assert [row["power_watts"] for row in rows] == ["1.0", "2.0", "30.0", "10.0", "11.0"]


def test_a_full_disk_under_stdout_is_named(recording):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [GPUSTREAM, "profile", recording], stdout=full, stderr=subprocess.PIPE
        )
    assert done.stderr == b"gpustream: the output cannot be written: No space left on device\n"
    assert done.returncode == 1


def test_an_export_can_be_read_again_and_shows_its_progress_on_a_terminal(recording, tmp_path):
    ours, theirs = pty.openpty()
    command = [GPUSTREAM, "export", recording, "--gpu", "0", "--out", tmp_path]
    subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    assert b"Reading" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    again, first = (
        gpustream("profile", path, "--json") for path in (tmp_path / "n1_gpu0.csv", recording)
    )
    assert json_lines(again.stdout)[0]["values"] == json_lines(first.stdout)[0]["values"]
