"""Whether an "API mismatch" in the kernel log is the node's fault, or one program's."""

import shutil

import pytest

import gpustream
from gpustream import node
from gpustream.health.meanings import fault_event
from gpustream.sources.kernel_log.mismatch import blame_the_program_if_the_node_is_sound
from tests.support.agent import driver_processes


@pytest.mark.parametrize(
    ("installed", "is_confined", "severity"),
    [("570.1", False, "info"), ("580.2", False, "critical"), ("570.1", True, "critical")],
    ids=["the program's own libraries", "upgraded on disk", "an agent in a container cannot tell"],
)
async def test_a_mismatch(nvml, tmp_path, monkeypatch, installed, is_confined, severity):
    (folder := tmp_path / "lib").mkdir()
    link = folder / "libnvidia-ml.so.1"
    link.symlink_to(shutil.copy(nvml.library, folder / "libnvidia-ml.so.570.1"))
    (module := nvml.sysfs.root / "module/nvidia").mkdir(parents=True)
    (module / "version").write_text("570.1\n")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.setattr(node, "is_confined", lambda: is_confined)
    event = fault_event(0, {"entity": "node"}, "driver_mismatch", "library", {})
    async with gpustream.connect("nvml"):
        link.unlink()
        link.symlink_to(folder / f"libnvidia-ml.so.{installed}")
        pids = [process.pid for process in driver_processes()]
        assert blame_the_program_if_the_node_is_sound(event, pids).tags["severity"] == severity
