"""Jobs that no hook tells of."""

import contextlib
import shutil
import signal
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from gpustream.drivers import cgroups
from gpustream.sources.jobs import pod_resources
from gpustream.sources.jobs.kubelet import KubeletFinder
from tests.standins import kubelet as kubelet_standin
from tests.standins.nvml import uuid
from tests.support.jobs import finals, job, start_agent
from tests.support.scraping import Endpoint

POD = "0a1b2c3d-1111-2222-3333-444455556666"
UNIT = POD.replace("-", "_")
STEPD = "/system.slice/slurmstepd.scope"
SLUID = "sEKNKTV3WPV500"
NVML = {"type": "nvml"}
FINDER = {"type": "jobs", "interval": "100ms"}


@pytest.mark.parametrize(
    ("before", "after", "scheduler", "job_id"),
    [
        ("3:cpu:/\n4:devices:/slurm/uid_7/job_42", "/step_0/task_1", "slurm", "42"),
        ("4:freezer:/slurm_n1/uid_7/job_42", "/step_batch", "slurm", "42"),
        (f"0::{STEPD}/job_42", "/step_0/user/task_0/slurmstepd.scope/job_9", "slurm", "42"),
        ("0::/docker/ab/hpc.slice/n1_slurmstepd.scope/job_42", "/step_extern", "slurm", "42"),
        (f"0::/kubepods/pod{POD}/ab{STEPD}/job_42", "/step_0", "slurm", "42"),
        (f"0::{STEPD}/{SLUID}", "/step_0/user/task_0", "slurm", SLUID),
        ("5:memory:/pbs_jobs.service/jobid/123[4].server", "", "pbs", "123[4].server"),
        ("0::/pbs_jobs.service/jobs/9025.1", "/1", "pbs", "9025"),
        ("0::/pbs_jobs.service/jobs/9025", "", "pbs", "9025"),
        ("0::/pbs_jobs.service/jobs/9025.11", "/1", "pbs", "9025.11"),
        ("0::/pbs_jobs.service/jobs/9025.server", "", "pbs", "9025.server"),
        (f"0::/kubepods/burstable/pod{POD}", "/ab12", "kubernetes", POD),
        (
            f"0::/../../kubepods/pod{POD.replace('-', '')}",
            "/ab",
            "kubernetes",
            POD.replace("-", ""),
        ),
        (
            f"0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{UNIT}.slice",
            *("/cri-containerd-ab.scope", "kubernetes", POD),
        ),
        (
            f"0::/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{UNIT}.slice",
            *("/crio-ab.scope", "kubernetes", POD),
        ),
        (
            f"0::/system.slice/containerd.service/kubepods-burstable-pod{UNIT}.slice",
            *(":cri-containerd:ab", "kubernetes", POD),
        ),
    ],
)
def test_a_cgroup_tells_the_job(before, after, scheduler, job_id):
    folder = "".join(before.rpartition("\n")[2].split(":")[1:]).lstrip("/")
    assert cgroups.parse(f"{before}{after}\n") == (scheduler, job_id, folder)


@pytest.mark.parametrize(
    "path", ["/", "/user.slice/user-7.slice/job_42", f"{STEPD}/system", "/kubepods.slice", ""]
)
def test_other_cgroups_are_no_jobs(path):
    assert cgroups.parse(f"0::{path}\n") is None


@given(st.lists(st.tuples(*[st.text()] * 5), max_size=5), st.integers(0, 200), st.binary())
def test_the_kubelets_answer_is_read_as_protobuf_wrote_it(grants, cut, noise):
    answer = kubelet_standin.encode(grants)
    assert list(pod_resources.grants(answer)) == grants
    with contextlib.suppress(ValueError):  # and nothing else
        list(pod_resources.grants(answer[:cut] + noise))


def running(agent, count):
    def found():
        jobs = job("list", "--running")
        return len(jobs) == count and {one["tags"]["id"]: one for one in jobs}

    return agent.wait_for(found)


def test_jobs_are_found_by_their_processes(start, nvml, procfs, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUSTREAM_SYSFS", str(tmp_path / "sys"))
    (cgroup := tmp_path / f"sys/fs/cgroup{STEPD}/{SLUID}").mkdir(parents=True)
    stepd = procfs(40, b"slurmstepd", cgroup=f"0::{STEPD}/{SLUID}/step_0/slurm")
    (stepd / "cmdline").write_bytes(b"slurmstepd: [77.0]\0")
    procfs(41, b"train", cgroup=f"0::{STEPD}/{SLUID}/step_0/user/task_0")
    procfs(42, b"serve", cgroup=f"0::/kubepods/pod{POD}/ab")
    procfs(43, b"Xorg")
    for gpu, pid in ((0, 41), (1, 41), (2, 42)):
        nvml.gpus[gpu].run(0, pid, 1 << 30)
        nvml.gpus[gpu].run(1, 43, 1 << 20)
    agent = start_agent(start, NVML, [FINDER])
    jobs = running(agent, 2)
    assert (jobs["77"]["tags"]["user"], jobs["77"]["tags"]["scheduler"]) == ("root", "slurm")
    assert jobs["77"]["values"]["devices"] == f"{uuid(0)},{uuid(1)}"
    assert {sample["tags"]["entity"] for sample in agent.records("sample")} == {"gpu"}
    for gpu in nvml.gpus:
        gpu.run(0, 43, 1 << 20)
    [pod] = agent.wait_for(lambda: finals(agent))
    assert (pod["tags"]["id"], pod["values"]["reason"]) == (POD, "vanished")
    assert running(agent, 1).keys() == {"77"}  # its cgroup is still there
    agent.stop(signal.SIGKILL)
    cgroup.rmdir()
    killed = time.time()
    agent = start_agent(start, NVML, [FINDER])
    values = agent.wait_for(lambda: [f for f in finals(agent) if f["tags"]["id"] == "77"])[0][
        "values"
    ]
    assert values["reason"] == "stopped"
    assert values["start_us"] / 1e6 + values["duration_seconds"] < killed


def test_a_job_whose_cgroup_goes_between_its_steps_stays_one(
    start, nvml, procfs, tmp_path, monkeypatch
):
    monkeypatch.setenv("GPUSTREAM_SYSFS", str(tmp_path / "sys"))
    cgroup = tmp_path / f"sys/fs/cgroup{STEPD}/job_77"
    agent = start_agent(start, NVML, [FINDER])
    procfs(43, b"Xorg")

    def events():
        return [one["tags"]["event"] for one in agent.records("event")]

    for step in range(2):
        (cgroup / f"step_{step}").mkdir(parents=True)
        procfs(50 + step, b"train", cgroup=f"0::{STEPD}/job_77/step_{step}/user/task_0")
        nvml.gpus[0].run(0, 50 + step, 1 << 30)
        agent.wait_for(lambda step=step: events().count("job_start") == step + 1)
        nvml.gpus[0].run(0, 43, 1 << 20)
        agent.wait_for_samples(9)
        shutil.rmtree(cgroup)
        agent.wait_for(lambda step=step: events().count("job_stop") == step + 1)
        agent.wait_for_samples(9)
    assert finals(agent) == []
    [final] = job("stop", "77")
    first_start, *_, last_stop = (one["time_us"] for one in agent.records("event")[:4])
    assert final["values"]["gpu_seconds"] == approx((last_stop - first_start) / 1e6, abs=0.11)


def test_a_mapping_file_for_a_gpu_that_is_not_here_makes_no_job(start, tmp_path):
    (folder := tmp_path / "jobs").mkdir()
    (folder / "9").write_text("ghost")
    (folder / "0").write_text("real")
    agent = start_agent(start, sources=[FINDER | {"cgroups": False, "mapping_dir": folder}])
    assert running(agent, 1).keys() == {"real"}
    (folder / "9").unlink()
    [alert] = agent.wait_for(lambda: agent.records("alert"))
    assert alert["tags"]["rule"] == "job_gpu_unknown"
    assert "'ghost' is not billed for 9" in alert["values"]["message"]
    assert {one["tags"]["id"] for one in (*agent.records("job"), *job("list"))} == {"real"}


async def test_a_restarted_kubelet_that_lists_no_pod_of_the_cluster_gives_no_answer(
    tmp_path_factory, monkeypatch
):
    socket = tmp_path_factory.mktemp("k") / "kubelet.sock"
    finder = KubeletFinder(socket, (), "gpu7.example.com")
    static = ("kube-system", "kube-proxy-gpu7", "c", "none", "0")
    plugin = ("kube-system", "device-plugin-x7k2p", "c", "none", "0")
    with kubelet_standin.Kubelet(socket) as kubelet:
        for kubelet.grants, found in (([], None), ([static], None), ([static, plugin], {})):
            assert await finder.look() == found
        monkeypatch.setattr("gpustream.sources.jobs.kubelet._RESTART_GRACE_SECONDS", 0)
        kubelet.grants = []
        assert await finder.look() == {}


def labelled(end, *names):
    series = end.series("DCGM_FI_DEV_FB_USED")
    return {tuple(labels.get(name) for name in ("gpu", *names)) for labels, _ in series}


def test_the_mapping_folder_gives_hpc_job(start, nvml, tmp_path):
    end, folder = Endpoint(), tmp_path / "jobs"
    nvml.gpus[2].with_mig().add_instance(0, 3, "3g.40gb", 40)
    nvml.gpus[2].add_instance(1, 9, "1g.10gb", 10)
    agent = start(
        command=["dcgm-exporter", "-a", end.address, "-c", "200", "--hpc-job-mapping-dir", folder]
    )
    agent.wait_for_log("does not exist yet")
    (folder / "7").mkdir(parents=True)
    (folder / "0").write_bytes(b"\xef\xbb\xbf51\r\n\r\n 52 \r\n")
    (folder / "2.9").write_text("53")
    (folder / "1.bak").write_text("54")
    others = {("1", None, None), ("2", "3", None), ("2", "9", "53")}
    expected = {("0", None, "51"), ("0", None, "52"), *others}
    agent.wait_for(lambda: labelled(end, "GPU_I_ID", "hpc_job") == expected)
    (folder / "0").unlink()
    agent.wait_for(lambda: labelled(end, "GPU_I_ID", "hpc_job") == {("0", None, None), *others})


def test_jobs_of_one_look_each_end_if_they_go_while_the_agent_is_down(start, tmp_path):
    (folder := tmp_path / "jobs").mkdir()
    for number in range(3):
        (folder / str(number)).write_text(f"job{number}")
    finder = FINDER | {"cgroups": False, "mapping_dir": folder, "interval": "1h"}
    agent = start_agent(start, sources=[finder])
    running(agent, 3)
    agent.stop()
    (folder / "2").unlink()
    agent = start_agent(start, sources=[finder])
    [final] = agent.wait_for(lambda: finals(agent))
    assert (final["tags"]["id"], final["values"]["reason"]) == ("job2", "vanished")


def test_the_kubelet_gives_pods_their_names_and_its_absence_ends_none(
    start, nvml, tmp_path_factory
):
    end, socket = Endpoint(), tmp_path_factory.mktemp("k") / "kubelet.sock"
    flags = ["-k", "--pod-resources-kubelet-socket", socket, "--nvidia-resource-names", "x.io/gpu"]
    with kubelet_standin.Kubelet(socket) as kubelet:
        kubelet.grants = [
            ("ml", "train-0", "main", "nvidia.com/gpu", uuid(0)),
            ("ml", "a", "c", "nvidia.com/gpu.shared", f"{uuid(1)}::0"),
            ("web", "a", "c", "x.io/gpu", "nvidia1/vgpu3"),
            ("net", "nic", "c", "rdma/hca", "2"),
        ]
        agent = start(command=["dcgm-exporter", "-a", end.address, "-c", "200", *flags])
        shared = {("1", "ml", "a", "c"), ("1", "web", "a", "c"), ("2", None, None, None)}
        expected = {("0", "ml", "train-0", "main"), *shared}
        agent.wait_for(lambda: labelled(end, "namespace", "pod", "container") == expected)
    agent.wait_for_log("the kubelet at")
    assert labelled(end, "namespace", "pod", "container") == expected
    del kubelet.grants[0]
    with kubelet:
        expected = {("0", None, None, None), *shared}
        agent.wait_for(lambda: labelled(end, "namespace", "pod", "container") == expected)


def test_a_job_that_moves_is_another_and_none_outlives_its_source(start, tmp_path):
    (folder := tmp_path / "jobs").mkdir()
    (folder / "0").write_text("a")
    agent = start_agent(start, sources=[FINDER | {"mapping_dir": folder, "kubelet": "absent.sock"}])
    running(agent, 1)
    assert "the kubelet at" in agent.log
    (folder / "0").rename(folder / "1")

    def indexes():
        return [row["tags"]["index"] for row in job("show", "a")[1:]]

    agent.wait_for(lambda: finals(agent) and indexes() == ["1"])
    agent.stop()
    agent = start_agent(start)
    agent.wait_for(lambda: finals(agent))
    assert [(j["values"]["state"], j["values"]["gpus"]) for j in job("list")] == [("ended", 1)] * 2
