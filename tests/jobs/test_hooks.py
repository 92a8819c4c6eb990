"""deploy/pbs against a stand-in `pbs` module, and deploy/slurm with Slurm's variables."""

import ast
import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytest import approx

from tests.standins.nvml import uuid
from tests.support.jobs import finals, job, start_agent
from tests.support.prerequisites import ROOT

# Any other, such as a real 3.6, can be tried.
PYTHON = os.environ.get("HOOK_PYTHON", sys.executable)
JOB = "123[4].server"
NVML = {"type": "nvml"}


@pytest.mark.parametrize("path", sorted(ROOT.glob("deploy/*/*.py")), ids=lambda path: path.stem)
def test_a_hook_has_the_syntax_of_3_6_and_needs_no_package(path):
    tree = ast.parse(path.read_text(), feature_version=(3, 6))
    imported = {n.names[0].name for n in ast.walk(tree) if isinstance(n, ast.Import)}
    assert imported - sys.stdlib_module_names <= {"pbs"}
    assert not any(isinstance(node, ast.ImportFrom) for node in ast.walk(tree))


def places(tmp_path):
    folder = os.environ["GPUSTREAM_RUNTIME_DIR"]
    return {"socket": f"{folder}/*.sock", "inbox": str(tmp_path / "state/inbox")}


class Mom:
    def __init__(self, tmp_path):
        self._home, self._config = tmp_path / "pbs", tmp_path / "hook.json"
        (self._home / "aux").mkdir(parents=True)
        self._places = places(tmp_path)
        self.configure(deadline_seconds=20)  # A busy machine can miss the usual two seconds.

    def configure(self, **settings):
        self._config.write_text(json.dumps(self._places | settings))

    def grant(self, job_id, *gpus):
        (self._home / f"aux/{job_id}.env").write_text(f"CUDA_VISIBLE_DEVICES={','.join(gpus)}\n")

    def fire(self, kind, *jobs, is_primary=True):
        """What the hook has set and logged. It must have accepted the event."""
        given = {"type": kind, "jobs": jobs, "is_primary": is_primary}
        given |= {"home": str(self._home), "config": str(self._config)}
        variables = {"PBS_STANDIN": json.dumps(given), "PYTHONDONTWRITEBYTECODE": "1"}
        variables["PYTHONPATH"] = str(ROOT / "tests/standins/pbs_module")
        command = [PYTHON, "-S", ROOT / "deploy/pbs/gpustream_hook.py"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=30)
        assert (done.returncode, done.stderr) == (0, "")
        answer = json.loads(done.stdout)
        return answer["used"], answer["log"]


@pytest.fixture
def mom(tmp_path):
    return Mom(tmp_path)


def test_pbs_gets_sums_over_gpus_of_different_sizes(start, nvml, mom):
    small, large = nvml.gpus[1:]
    small.memory_total.value, small.memory_used.value, small.gpu_util.value = 16 << 30, 8 << 30, 50
    large.memory_total.value, large.memory_used.value = 80 << 30, 8 << 30
    agent = start_agent(start, NVML)
    mom.grant(JOB, uuid(1), uuid(2))
    for _task in range(2):
        assert mom.fire("EXECJOB_LAUNCH", JOB) == ({JOB: {}}, [])
    agent.wait_for_samples(6)
    small.field(83).value += 3600_000 * 10
    large.field(83).value += 3600_000 * 2
    agent.wait_for_samples(9)
    used = {"gpupercent": 143, "gpumemmaxpercent": 60, "gpupowerusage": 12.0}
    assert mom.fire("EXECHOST_PERIODIC", JOB) == ({JOB: used}, [])
    assert mom.fire("EXECJOB_EPILOGUE", JOB) == ({JOB: used}, [])
    assert mom.fire("EXECHOST_PERIODIC", JOB) == ({JOB: used}, [])
    [final] = job("list")
    assert (final["values"]["state"], final["tags"]["user"]) == ("ended", "ann")


def test_a_sister_with_no_task_is_counted_and_a_primary_with_no_gpu_lets_it_be(
    start, mom, tmp_path
):
    agent = start_agent(
        start, {"type": "simulated", "count": 16, "values": {"gpu_util_percent": 100}}
    )
    agent.wait_for_samples(16)
    mom.grant(JOB, *{sample["tags"]["id"] for sample in agent.records("sample")})
    mom.grant("9.bad", "GPU-0000dead")
    mom.fire("EXECJOB_LAUNCH", "9.bad")
    agent.wait_for_log("job '9.bad': there is no GPU 'GPU-0000dead'")
    (tmp_path / "pbs/aux/8.broken.env").mkdir()
    used, [complaint] = mom.fire("EXECHOST_PERIODIC", "8.broken", "5.cpu", JOB, is_primary=False)
    assert (used["8.broken"], used["5.cpu"], "IsADirectory" in complaint) == ({}, {}, True)
    assert mom.fire("EXECJOB_EPILOGUE", JOB, is_primary=False)[0][JOB]["gpupercent"] == 1600
    zeros = {"gpupercent": 0, "gpumemmaxpercent": 0, "gpupowerusage": 0}
    assert mom.fire("EXECJOB_EPILOGUE", "6.elsewhere") == ({"6.elsewhere": zeros}, [])


def test_a_sister_with_no_task_and_no_epilogue_counts_from_begin_to_end(start, nvml, mom, tmp_path):
    agent = start_agent(start, NVML)
    mom.grant(JOB, uuid(1))
    assert mom.fire("EXECJOB_BEGIN", JOB, is_primary=False) == ({JOB: {}}, [])
    (tmp_path / f"pbs/aux/{JOB}.env").unlink()  # the cgroup hook runs first, and removes it
    assert mom.fire("EXECJOB_END", JOB, is_primary=False) == ({JOB: {}}, [])
    values = agent.wait_for(lambda: finals(agent))[0]["values"]
    assert (values["devices"], values["reason"]) == (uuid(1), "stopped")


def test_pbs_is_not_told_that_unknown_is_idle(start, nvml, mom):
    nvml.gpus[0].gb10().refuse("gpu_util")
    start_agent(start, NVML)
    mom.grant(JOB, uuid(0))
    mom.fire("EXECJOB_LAUNCH", JOB)
    assert mom.fire("EXECJOB_EPILOGUE", JOB)[0][JOB].keys() == {"gpupowerusage"}


def test_a_skipped_epilogue_is_made_up_for_but_a_new_job_is_spared(start, mom, tmp_path):
    agent = start_agent(start)
    booted = time.time() - time.monotonic()
    if time.time() - booted < 400:
        pytest.skip("this machine has only just booted")
    for name, age in (("old", 350), ("new", 0)):
        request = {"job_id": name, "scheduler": "pbs"}
        note = {
            "v": 1,
            "verb": "start",
            "time_us": int((time.time() - age) * 1e6),
            "request": request,
        }
        (draft := tmp_path / name).write_text(json.dumps(note))
        draft.rename(tmp_path / f"state/inbox/{name}.json")
    agent.wait_for(lambda: len(job("list")) == 2)
    mom.fire("EXECHOST_PERIODIC")
    agent.wait_for(lambda: finals(agent))
    assert [one["tags"]["id"] for one in job("list", "--running")] == ["new"]
    agent.wait_for(lambda: not any((tmp_path / "state/inbox").iterdir()))


@pytest.fixture
def prolog(tmp_path):
    """Slurm's prolog, but it waits for longer than a second, which a busy machine can miss."""
    folder = shutil.copytree(ROOT / "deploy/slurm", tmp_path / "slurm")
    text = (hook := folder / "gpustream_slurm.py").read_text()
    usual = "AGENT_TIMEOUT_SECONDS = 1.0"
    assert usual in text
    hook.write_text(text.replace(usual, "AGENT_TIMEOUT_SECONDS = 10.0"))
    return folder / "prolog"


def slurm(script, tmp_path, gpus="0,1", **more):
    settings = dict(
        zip(("GPUSTREAM_SOCKETS", "GPUSTREAM_INBOX"), places(tmp_path).values(), strict=True)
    )
    settings |= {"GPUSTREAM_PYTHON": PYTHON, "GPUSTREAM_PROCFS": tmp_path / "proc"}
    (tmp_path / "gpustream.env").write_text("".join(f"{k}='{v}'\n" for k, v in settings.items()))
    variables = {
        "SLURM_CONF": f"{tmp_path}/slurm.conf",
        "SLURM_JOB_ID": "7",
        "SLURMD_NODENAME": "n02",
    }
    variables |= {"SLURM_JOB_GPUS": gpus, "CUDA_VISIBLE_DEVICES": gpus, **more}
    done = subprocess.run(
        [ROOT / "deploy/slurm" / script], env=variables, capture_output=True, timeout=30
    )
    assert (done.returncode, done.stdout) == (0, b"")
    return done.stderr.decode()


def test_slurms_positions_become_the_right_gpus(start, nvml, tmp_path, prolog):
    agent = start_agent(start, NVML)
    addresses = {s["tags"]["index"]: s["tags"]["pci"] for s in agent.records("sample")}
    for index, minor in (("0", 3), ("1", 11), ("2", 1)):
        (folder := tmp_path / "proc/driver/nvidia/gpus" / addresses[index]).mkdir(parents=True)
        (folder / "information").write_text(f"Model: \t x\nDevice Minor: \t {minor}\n")
    (tmp_path / "gres.conf").write_text(
        "NodeName=m[01-09] Name=gpu File=/dev/nvidia[0-7]\r\n# Name=gpu File=/dev/nvidia9\n"
        "NodeName=x,n[01-03,07] name=gpu Type=h100 \\\n File=/dev/nvidia[1,3]\n"
        "Name=shard Count=8 File=/dev/nvidia0\nName=gpu File=/dev/nvidia11\n"
    )
    assert slurm(prolog, tmp_path, "0,2") == ""
    assert slurm(prolog, tmp_path, "1", SLURM_JOB_ID="8", CUDA_VISIBLE_DEVICES=uuid(1)) == ""
    assert slurm(prolog, tmp_path, "", SLURM_JOB_ID="9") == ""
    assert [one["values"]["devices"] for one in job("list")] == [f"{uuid(1)},{uuid(2)}", uuid(1)]


@pytest.mark.parametrize(
    ("detection", "index"),
    [("AutoDetect=nvml", 0), ("AutoDetect=nvml\nNodeName=n02 AutoDetect=off", 1)],
)
def test_without_slurmd_detected_gpus_are_taken_in_pci_order(
    start, nvml, tmp_path, prolog, detection, index
):
    agent = start_agent(start, NVML)
    addresses = {s["tags"]["index"]: s["tags"]["pci"] for s in agent.records("sample")}
    for own, minor in (("0", 2), ("1", 0), ("2", 1)):
        (folder := tmp_path / "proc/driver/nvidia/gpus" / addresses[own]).mkdir(parents=True)
        (folder / "information").write_text(f"Device Minor: \t {minor}\n")
    (tmp_path / "gres.conf").write_text(f"{detection}\nName=gpu File=/dev/nvidia[0-2]\n")
    assert slurm(prolog, tmp_path, "0") == ""
    assert [one["values"]["devices"] for one in job("list")] == [uuid(index)]


def test_the_health_check_fits_the_systemd_unit():
    check = runpy.run_path(ROOT / "deploy/slurm/gpustream_health.py")
    lines = (ROOT / "deploy/systemd/gpustream.service").read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line)
    pipeline = Path(unit["ExecStart"].split()[-1])
    assert check["SOCKET"] == f"/run/{unit['RuntimeDirectory']}/{pipeline.stem}.sock"
    slowest = sum(int(unit[key]) for key in ("WatchdogSec", "RestartSec", "TimeoutStartSec"))
    assert float(check["GRACE_SECONDS"]) > slowest
    assert f"export {unit['Environment']}" in (ROOT / "deploy/slurm/health_check").read_text()


def test_what_happens_while_the_agent_is_down_is_not_lost(start, nvml, tmp_path):
    agent = start_agent(start, NVML)
    slurm("prolog", tmp_path)
    agent.stop(signal.SIGKILL)
    before = time.time()
    assert slurm("epilog", tmp_path) == slurm("prolog", tmp_path, SLURM_JOB_ID="8") == ""
    after = time.time()
    agent = start_agent(start, NVML)
    [final] = agent.wait_for(lambda: finals(agent))
    end = final["values"]["start_us"] / 1e6 + final["values"]["duration_seconds"]
    assert end == approx((before + after) / 2, abs=(after - before) / 2)
    [later] = job("list", "--running")
    assert (later["tags"]["id"], before < later["values"]["start_us"] / 1e6 < after) == ("8", True)


@pytest.mark.parametrize("trouble", ["no agent", "a stalled agent"])
def test_no_hook_fails_or_waits_for_long(trouble, mom, tmp_path):
    mom.configure()  # This test is of the hook's own deadline.
    mom.grant(JOB, uuid(0))
    with socket.socket(socket.AF_UNIX) as stalled:
        if trouble == "a stalled agent":
            stalled.bind(os.environ["GPUSTREAM_RUNTIME_DIR"] + "/node.sock")
            stalled.listen()
        for kind in ("EXECJOB_LAUNCH", "EXECHOST_PERIODIC", "EXECJOB_EPILOGUE"):
            used, [complaint] = mom.fire(kind, JOB)
            assert used == {JOB: {}}
            assert ("timed out" if "stalled" in trouble else "no agent") in complaint
        for script in ("prolog", "epilog"):
            assert "gpustream: job 7" in slurm(script, tmp_path)


def test_a_stop_does_not_overtake_a_start_in_the_inbox(start, tmp_path):
    start_agent(start)
    note = {"v": 1, "verb": "start", "time_us": time.time_ns() // 1000, "request": {"job_id": "7"}}
    (draft := tmp_path / "draft").write_text(json.dumps(note))
    draft.rename(tmp_path / "state/inbox/a.json")
    [final] = job("stop", "7")
    assert final["values"]["gpu_seconds"] == approx(4 * final["values"]["duration_seconds"])
