"""`gpustream doctor` as a user runs it."""

import json

import pytest

from gpustream.doctor.examination import verdict
from gpustream.doctor.report import Comparison, DriverReport, GpuReport, ToolReport
from tests.standins.nvml import GPU_LOST, MISMATCH
from tests.standins.recorded import read_recording
from tests.support.agent import gpustream


@pytest.fixture
def doctor(tmp_path):
    (log := tmp_path / "kern.log").touch()
    return lambda *more: gpustream("doctor", "--polls", 1, "--kernel-log", log, *more)


def test_a_healthy_busy_node_gets_a_short_report_with_the_verdict_last(nvml, nvidia_smi, doctor):
    nvml.healthy()
    done = doctor("--driver", "nvml")
    lines = done.stdout.splitlines()
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert lines[0].startswith("nvml: 3 x NVIDIA H100")
    assert "A poll of the default fields takes" in done.stdout
    assert lines[-1].startswith("gpustream agrees with nvidia-smi on")
    assert len(lines) <= 8


def test_a_disagreement_and_a_lost_gpu_are_both_reported(nvml, nvidia_smi, doctor):
    nvml.gpus[1].every_call.code = GPU_LOST
    nvidia_smi.set(says={"temperature.gpu": "12"})
    done = doctor("--driver", "nvml")
    assert done.returncode == 1
    assert "GPU 1 could not be read: NVML cannot open it" in done.stdout
    assert "DISAGREES: temperature_celsius of GPU 0: gpustream has " in done.stdout
    assert "and nvidia-smi has 12 (1 more like it)." in done.stdout
    last = done.stdout.splitlines()[-1]
    assert last.startswith(
        "1 of 3 GPUs could not be read. gpustream disagrees with nvidia-smi on 2"
    )


def test_json_has_the_timings_and_blind_rules_and_does_not_claim_a_comparison(nvml, doctor):
    nvml.gpus[0].delay_ms.value = 30
    done = doctor("--driver", "nvml", "--json", "--kernel-log", "/no/such/log")
    report = json.loads(done.stdout)
    (driver,) = report["drivers"]
    assert (done.returncode, report["status"]) == (0, "not_compared")
    assert "agrees" not in report["verdict"]
    assert "nvidia-smi, which is not installed" in report["verdict"]
    assert driver["cost"]["wall_seconds"] >= 0.03
    assert driver["cost"]["cpu_seconds"] > 0
    power = next(one for one in driver["calls"] if one["function"] == "nvmlDeviceGetPowerUsage")
    assert power["longest_seconds"] >= 0.03
    sxid = next(one for one in driver["blind_rules"] if one["rule"] == "sxid")
    assert (sxid["kind"], sxid["gpus"]) == ("fixable", ["0", "1", "2"])
    assert "/no/such/log" in sxid["why"]


def test_a_driver_that_does_not_start_is_a_failure_and_is_recorded(nvml, doctor, tmp_path):
    nvml.node.init.code = MISMATCH
    done = doctor("--driver", "nvml", "--record", tmp_path / "node.json")
    assert done.returncode == 1
    assert "nvml cannot be opened: the NVIDIA driver and its library differ" in done.stdout
    assert done.stdout.endswith("No GPU can be read.\n")
    (call,) = read_recording(tmp_path / "node.json")["drivers"]["nvml"]["calls"]
    assert call["answers"][0]["code"] == MISMATCH


def test_a_recording_that_cannot_be_written_is_an_error_at_once(nvml, doctor, tmp_path):
    done = doctor("--record", tmp_path / "no/folder/node.json")
    assert done.returncode == 1
    assert "the recording cannot be written" in done.stderr
    assert nvml.node.init.calls == 0


def _driver(agreements, problems=(), gpu_problem=None):
    comparisons = [Comparison("0", None, "power_watts", one, [1], [1]) for one in agreements]
    tool = ToolReport("smi", True, list(problems), comparisons, [])
    return DriverReport("nvml", "", [GpuReport("0", {}, gpu_problem, {})], tool, None, [])


@pytest.mark.parametrize(
    ("drivers", "broken", "status"),
    [
        ([_driver([True])], [], "agrees"),
        ([_driver([True], ["it hung"])], [], "partly_compared"),
        ([_driver([True])], ["amdsmi"], "partly_compared"),
        ([_driver([True]), _driver([])], [], "partly_compared"),
        ([_driver([], ["it hung"])], [], "not_compared"),
        ([_driver([True], gpu_problem="lost")], [], "unreadable"),
        ([_driver([True]), _driver([True, False])], [], "disagrees"),
        ([], [], "unreadable"),
    ],
)
def test_the_status_is_agrees_only_if_everything_was_compared(drivers, broken, status):
    assert verdict(drivers, broken)[0] == status
