"""Has a real Slurm run the scripts of deploy/slurm, and follows the guide to Slurm on it."""

import contextlib
import os
import shlex
import shutil
from pathlib import Path

import pytest
from pytest import approx

from tests.guides.walkthrough import HOST, Walkthrough
from tests.standins.nvml import uuid
from tests.support import prerequisites
from tests.support.agent import GPUSTREAM, gpustream
from tests.support.jobs import LOAD, finals, job, start_agent
from tests.support.servers import unique_name
from tests.support.waiting import eventually
from tests.system import slurm as rig

SIX_GPUS = {"type": "simulated", "count": 6, "values": LOAD}
ROW_REMAP_FAILURE = 145  # NVML's number for the field


@pytest.fixture
def start_slurm(tmp_path_factory):
    if not rig.is_possible():
        pytest.skip("a network namespace needs root")
    folder, sockets = tmp_path_factory.mktemp("slurm"), os.environ["GPUSTREAM_RUNTIME_DIR"]
    variables = (
        f"GPUSTREAM_SOCKETS='{sockets}/*.sock'\nGPUSTREAM_CHECK_SOCKET={sockets}/pipeline.sock\n"
        f"GPUSTREAM_INBOX={folder}/none\nGPUSTREAM_PROCFS={folder}/proc\n"
        f"GPUSTREAM_HOOK_STATE={folder}/run\nSLURM_CONF={folder}/slurm.conf\n"
        f"PATH={Path(GPUSTREAM).parent}:$PATH\nPYTHONPATH='{os.environ.get('PYTHONPATH', '')}'\n"
    )

    def start_slurm(files=None, **options):
        files = {"hooks/gpustream.env": variables, "gpustream.env": variables} | (files or {})
        return stack.enter_context(rig.Slurm(folder, files=files, **options))

    with contextlib.ExitStack() as stack:
        yield start_slurm


def running():
    return [record["tags"]["id"] for record in job("list", "--running")]


def test_each_job_gives_one_final_record_with_its_own_gpus(start_slurm, start):
    slurm, agent = start_slurm(), start_agent(start, SIX_GPUS)
    cancelled = slurm.submit("sleep 600", "--gres=gpu:3")
    agent.wait_for(lambda: job("list"))
    finished, _ = slurm.submit("sleep 2; exit 3", "--gres=gpu:1"), slurm.submit("true")
    agent.wait_for(lambda: finals(agent))
    slurm.run("scancel", cancelled)
    agent.wait_for(lambda: len(finals(agent)) == 2)
    eventually(lambda: slurm.node_state() == "idle")
    for name, indexes in ((cancelled, ["2", "3", "4"]), (finished, ["5"])):
        final, *rows = job("show", name)
        assert [row["tags"]["index"] for row in rows] == indexes
        assert (final["tags"]["user"], final["tags"]["scheduler"]) == ("root", "slurm")
        assert final["values"]["duration_seconds"] > 2
        assert final["values"]["energy_joules"] == approx(
            400 * final["values"]["gpu_seconds"], rel=0.01
        )
    assert agent.stop() == 0
    assert [final["tags"]["id"] for final in finals(agent)] == [finished, cancelled]

    slurm.run("sbatch", "--wait", "--gres=gpu:1", "--wrap", "true")
    eventually(lambda: slurm.node_state() == "idle")  # and not drained, with no agent


def assert_had_its_gpus_alone(final):
    values = final["values"]
    assert values["gpu_seconds"] == approx(values["gpus"] * values["duration_seconds"], rel=0.001)
    assert values["gpu_util_avg_percent"] == approx(75)


def test_a_requeued_job_ends_and_so_does_a_preempted_one(start_slurm, start):
    slurm, agent = start_slurm(), start_agent(start, SIX_GPUS)
    requeued = slurm.submit("sleep 600", "--gres=gpu:4")
    agent.wait_for(running)
    slurm.run("scontrol", "requeuehold", requeued)
    agent.wait_for(lambda: finals(agent))

    preempted = slurm.submit("sleep 600", "--gres=gpu:4")
    agent.wait_for(lambda: running() == [preempted])
    urgent = slurm.submit("sleep 1", "--gres=gpu:4", "--partition=urgent")
    agent.wait_for(lambda: len(finals(agent)) == 3)
    assert running() == []
    assert [(record["tags"]["id"], record["values"]["reason"]) for record in finals(agent)] == [
        (name, "stopped") for name in (requeued, preempted, urgent)
    ]
    for final in finals(agent):
        assert_had_its_gpus_alone(final)


def test_a_job_whose_epilog_was_lost_ends_when_slurm_shows_that_it_has(start_slurm, start):
    slurm, agent = start_slurm(), start_agent(start, SIX_GPUS)
    (slurm.folder / "hooks/epilog").write_text("#!/bin/sh\n")
    first = slurm.submit("true", "--gres=gpu:4")
    second = slurm.submit("sleep 600", "--gres=gpu:4")
    agent.wait_for(lambda: running() == [second])
    check_health(slurm)
    assert running() == [second]
    slurm.run("scancel", second)
    eventually(lambda: slurm.node_state() == "idle")
    check_health(slurm)
    agent.wait_for(lambda: len(finals(agent)) == 2)
    for final, name in zip(finals(agent), (first, second), strict=True):
        assert (final["tags"]["id"], final["values"]["reason"]) == (name, "abandoned")
        assert_had_its_gpus_alone(final)


def test_jobs_that_slurm_gives_shards_of_one_gpu_share_it(start_slurm, start):
    files = {"gres.conf": "Name=gpu File={folder}/nvidia2\nName=shard Count=2\n"}
    slurm = start_slurm(files, gres="gpu:1,shard:2")
    agent = start_agent(start, SIX_GPUS)
    names = [slurm.submit("sleep 600", "--gres=shard:1") for _ in range(2)]
    agent.wait_for(
        lambda: ["shared_seconds" in record["values"] for record in job("list")] == [True, True]
    )
    assert sorted(running()) == names


def write_minor_numbers(slurm, agent, minors):
    """Describe the agent's GPUs as NVIDIA's kernel module does, with these minors by index."""
    gpus = [
        record["tags"] for record in agent.records("sample") if record["tags"]["entity"] == "gpu"
    ]
    for index, address in {int(tags["index"]): tags["pci"] for tags in gpus}.items():
        (folder := slurm.folder / "proc/driver/nvidia/gpus" / address).mkdir(parents=True)
        (folder / "information").write_text(f"Model: \t x\nDevice Minor: \t {minors[index]}\n")


def devices_of_single_gpu_jobs(slurm, agent, count):
    """Fill the node with jobs. Slurm gives the first its GPU 0, the second its GPU 1, and so on."""
    names = [slurm.submit("sleep 600", "--gres=gpu:1") for _ in range(count)]
    agent.wait_for(lambda: len(running()) == count)
    return [job("show", name)[0]["values"]["devices"] for name in names]


def test_detected_gpus_are_numbered_in_pci_order_whatever_gres_conf_lists(start_slurm, start, nvml):
    # Slurm merges fake_gpus.conf as it does what NVML detects. The -1 is the GPU's own index.
    detected = [("-1,0,0", 2), ("0,-1,0", 0), ("0,0,-1", 1)]
    files = {
        "gres.conf": "Name=gpu File={folder}/nvidia[0-2]\n",
        "fake_gpus.conf": "".join(f"h100|4|0-3|{ls}|{{folder}}/nvidia{n}\n" for ls, n in detected),
    }
    slurm, agent = start_slurm(files, gres="gpu:3"), start_agent(start, {"type": "nvml"})
    write_minor_numbers(slurm, agent, [2, 0, 1])
    assert devices_of_single_gpu_jobs(slurm, agent, 3) == [uuid(0), uuid(1), uuid(2)]


def test_mig_instances_take_numbers_among_the_whole_gpus(start_slurm, start, nvml):
    nvml.gpus[0].with_mig().add_instance(0, 1, "3g.40gb", 40)
    nvml.gpus[0].add_instance(1, 2, "3g.40gb", 40)
    instance = "3g.40gb|4|0-3|-1,0,0|{folder}/nvidia0,{folder}/nvidia-cap%d,{folder}/nvidia-cap%d\n"
    whole = "h100|4|0-3|0,-1,0|{folder}/nvidia1\nh100|4|0-3|0,0,-1|{folder}/nvidia2\n"
    files = {"gres.conf": "", "fake_gpus.conf": instance % (12, 13) + instance % (21, 22) + whole}
    slurm, agent = start_slurm(files), start_agent(start, {"type": "nvml"})
    write_minor_numbers(slurm, agent, [0, 1, 2])
    (folder := slurm.folder / "proc/driver/nvidia-caps").mkdir()
    (folder / "mig-minors").write_text(
        "config 1\nmonitor 2\ngpu0/gi1/access 12\ngpu0/gi1/ci0/access 13\n"
        "gpu0/gi2/access 21\ngpu0/gi2/ci0/access 22\n"
    )
    samples = [record["tags"] for record in agent.records("sample")]
    instances = {tags.get("gpu_instance_id"): tags["id"] for tags in samples}
    expected = [instances["1"], instances["2"], uuid(1), uuid(2)]
    assert devices_of_single_gpu_jobs(slurm, agent, 4) == expected


def check_health(slurm, *variables):
    """Run the script once, with no more of an environment than slurmd gives it."""
    slurm.run("env", "-i", "SLURMD_NODENAME=n1", *variables, f"{slurm.folder}/hooks/health_check")
    return slurm.node_state()


def has_fault():
    return gpustream("alerts", "--check", "--severity", "critical").returncode == 3


def is_healthy():
    return gpustream("alerts", "--check").returncode == 0


def test_slurmd_runs_the_health_check_which_drains_and_resumes(start_slurm, start, nvml):
    nvml.healthy()
    start_agent(start, {"type": "nvml"})
    settings = "HealthCheckProgram={folder}/hooks/health_check\nHealthCheckInterval=2\n"
    slurm = start_slurm(settings=settings)
    nvml.gpus[1].field(ROW_REMAP_FAILURE).value = 1
    eventually(lambda: slurm.node_state() == "drained")
    assert "gpu 1: a bad memory row could not be replaced" in slurm.reason()
    nvml.gpus[1].field(ROW_REMAP_FAILURE).value = 0
    eventually(lambda: slurm.node_state() == "idle")
    assert slurm.reason() == "none"


def test_the_health_check_waits_for_a_restart_and_leaves_operators_drains(start_slurm, start, nvml):
    nvml.healthy()
    slurm, overdue = start_slurm(), "GPUSTREAM_CHECK_GRACE_SECONDS=0.001"
    assert [check_health(slurm), check_health(slurm)] == ["idle", "idle"]
    agent = start_agent(start, {"type": "nvml"})
    eventually(is_healthy)
    assert check_health(slurm) == "idle"
    agent.stop()
    assert [check_health(slurm, overdue), check_health(slurm, overdue)] == ["idle", "drained"]
    assert slurm.reason().startswith("UNKNOWN: no agent is listening")

    nvml.gpus[1].field(ROW_REMAP_FAILURE).value = 1
    start_agent(start, {"type": "nvml"})
    eventually(has_fault)
    assert check_health(slurm) == "drained"
    assert "gpu 1: a bad memory row could not be replaced" in slurm.reason()
    annotated = f"{slurm.reason()} ticket 4711"
    slurm.run("scontrol", "update", "NodeName=n1", "State=DRAIN", f"Reason={annotated}")
    assert (check_health(slurm), slurm.reason()) == ("drained", annotated)
    nvml.gpus[1].field(ROW_REMAP_FAILURE).value = 0
    eventually(is_healthy)
    assert (check_health(slurm), slurm.reason()) == ("drained", annotated)


def test_the_guide(start_slurm, nvml, influxd, tmp_path):
    prerequisites.program("curl")
    nvml.healthy()
    (tmp_path / "kern.log").touch()
    replacements = {
        "/etc/gpustream/node.yaml": tmp_path / "pipeline.yaml",
        "/etc/slurm": tmp_path / "etc",
        "/dev/kmsg": tmp_path / "kern.log",
        "/var/lib/gpustream": tmp_path / "lib",
        "http://influx:8086": influxd.url,
        "database: gpus": f"database: {(database := unique_name())}",
        "db=gpus": f"db={database}",
        "idle_for: 30m": "idle_for: 1s",
        "idle for 30m": "idle for 1s",
        "HealthCheckInterval=60": "HealthCheckInterval=2",
        f"={HOST}": "=n1",
        f"{HOST}: ": "n1: ",
    }
    with Walkthrough("slurm.md", tmp_path, replacements) as guide:
        guide.follow(until="3. Check that a job is counted")
        guide.start("gpustream run /etc/gpustream/node.yaml")
        eventually(is_healthy)
        slurm = start_slurm(
            {"gres.conf": "Name=gpu File={folder}/nvidia[0-2]\n"},
            gres="gpu:3",
            settings=(tmp_path / "lines-for-slurm.conf").read_text(),
        )
        shutil.copy(slurm.folder / "gpustream.env", tmp_path / "etc/gpustream")
        put_commands_in(tmp_path / "bin", slurm)
        guide.follow(until="5. Look into a slow or idle job")
        nvml.node.vary.value = 0
        for gpu in nvml.gpus:
            gpu.gpu_util.value = 0
        guide.follow(until="6. See why a node was drained")
        nvml.gpus[1].field(ROW_REMAP_FAILURE).value = 1
        guide.follow()


def put_commands_in(folder, slurm):
    """Write scripts that run Slurm's commands inside this cluster's network namespace."""
    folder.mkdir()
    for name in ("sbatch", "scancel", "sinfo"):
        command = ["env", f"SLURM_CONF={slurm.folder}/slurm.conf", *slurm._inside]
        command.append(prerequisites.program(name))
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (folder / name).chmod(0o755)
