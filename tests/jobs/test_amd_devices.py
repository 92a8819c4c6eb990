"""AMD GPUs and partitions under the names that the kubelet, Slurm and ROCm give them."""

import os
from pathlib import Path

import pytest

from gpustream.jobs import amd_devices
from tests.standins import kubelet as kubelet_standin
from tests.support.jobs import billed, job, leave_note, start_agent

SERIAL = 0x1F2E3D4C5B6A7988


def write_topology(gpus, number_shift=0, hidden=()):
    """Lay out sysfs as amdgpu does, for GPUs given as their bus and number of partitions.

    It makes seven platform devices for each GPU, whether or not they are in use.
    """
    root = Path(os.environ["GPUSTREAM_SYSFS"])
    nodes = ["drm_render_minor 0\nlocation_id 0\ndomain 0\n"] * 2  # the processors
    for place, (bus, count) in enumerate(gpus):
        for number in range(count):
            minor = 128 + 8 * place + number
            name = f"amdgpu_xcp_{7 * place + number - 1}" if number else f"0000:{bus:02x}:00.0"
            (folder := root / f"class/drm/renderD{minor}").mkdir(parents=True)
            (folder / "device").symlink_to(f"../../../{name}")
            location = bus << 8 | number << number_shift
            nodes.append(
                f"drm_render_minor {minor}\nlocation_id {location}\ndomain 0\n"
                f"unique_id {SERIAL + place}\n"
            )
    for number, text in enumerate(nodes):
        (folder := root / f"class/kfd/kfd/topology/nodes/{number}").mkdir(parents=True)
        if number not in hidden:
            (folder / "properties").write_text(text)


@pytest.mark.parametrize("number_shift", [0, 28])
def test_kernel_names_become_partitions_and_whole_gpus(tmp_path, monkeypatch, number_shift):
    monkeypatch.setenv("GPUSTREAM_SYSFS", str(tmp_path))
    write_topology([(0x26, 8), (0x05, 1), (0xC6, 2)], number_shift, hidden=[3])
    names = {
        "0000:26:00.0": "0000:26:00.0/0",
        "amdgpu_xcp_1": "0000:26:00.0/2",
        "amdgpu_xcp_6": "0000:26:00.0/7",
        "0000:05:00.0": "0000:05:00.0",
        "amdgpu_xcp_14": "0000:c6:00.0/1",
        "amdgpu_xcp_15": "amdgpu_xcp_15",
    }
    assert amd_devices.resolve(names) == list(names.values())


def test_pods_and_slurm_jobs_are_billed_their_partitions(start, amd, tmp_path, tmp_path_factory):
    amd.partitioned_mi300("CPX", 8)
    write_topology([(0x1A, 8)])
    with kubelet_standin.Kubelet(tmp_path_factory.mktemp("k") / "kubelet.sock") as kubelet:
        kubelet.grants = [
            ("ml", "first", "c", "amd.com/cpx_nps1", "0000:1a:00.0"),
            ("ml", "fourth", "c", "amd.com/cpx_nps1", "amdgpu_xcp_2"),
        ]
        finder = {"type": "jobs", "cgroups": False, "kubelet": kubelet.socket}
        agent = start_agent(start, {"type": "amdsmi"}, [finder])
        inbox = tmp_path / "state/inbox"
        leave_note(inbox, "start", 0, "7", scheduler="slurm", devices=["amdgpu_xcp_6"])
        agent.wait_for(lambda: len(job("list")) == 3)
        agent.wait_for_samples(27)
    for name, number in (("ml/first/c", "0"), ("ml/fourth/c", "3"), ("7", "7")):
        total, row = job("show", name)
        assert row["tags"]["partition_id"] == number
        values = total["values"]
        assert values["gpu_seconds"] == pytest.approx(values["duration_seconds"] / 8, rel=0.02)


def test_run_counts_partitions_as_rocm_does_and_hips_list_within_the_runtimes(amd):
    amd.partitioned_mi300("CPX", 8)
    write_topology([(0x1A, 8)])
    rows = billed(ROCR_VISIBLE_DEVICES="2,5,6", HIP_VISIBLE_DEVICES="1")
    assert [row["partition_id"] for row in rows] == ["5"]


def test_run_takes_rocms_order_and_serial_numbers(amd):
    amd.add().mi300(bus=0x1A)
    amd.add().mi300(bus=0x1B, uuid="b2ff74a1-0000-1000-80e9-00000000001b")
    by_the_driver = billed(ROCR_VISIBLE_DEVICES=f"GPU-{0xA1B2 + 0x1B:016x}")
    assert [row["index"] for row in by_the_driver] == ["1"]
    write_topology([(0x1B, 1), (0x1A, 1)])
    assert [row["index"] for row in billed(ROCR_VISIBLE_DEVICES="0", CUDA_VISIBLE_DEVICES="0")] == [
        "1"
    ]
    assert [row["index"] for row in billed(ROCR_VISIBLE_DEVICES=f"GPU-{SERIAL + 1:x}")] == ["0"]
