"""Tests whether an "API mismatch" in the kernel log is the node's fault, or one program's."""

import shutil

import pytest

import gpustream
from gpustream import node
from gpustream.faults.catalog import fault_event
from gpustream.sources.kernel_log.mismatch import downgrade_if_program_at_fault
from tests.support.agent import driver_processes


@pytest.mark.parametrize(
    ("client", "installed", "is_confined", "severity"),
    [
        pytest.param("580.2", "570.1", False, "info", id="the program's own libraries"),
        pytest.param("580.2", "580.2", False, "critical", id="upgraded on disk"),
        pytest.param("580.2", "570.1", True, "critical", id="a newer one, from a container"),
        pytest.param("535.183.01", "570.1", True, "info", id="an older one, from a container"),
    ],
)
async def test_a_mismatch(nvml, tmp_path, monkeypatch, client, installed, is_confined, severity):
    (folder := tmp_path / "lib").mkdir()
    link = folder / "libnvidia-ml.so.1"
    link.symlink_to(shutil.copy(nvml.library, folder / "libnvidia-ml.so.570.1"))
    (module := nvml.sysfs.root / "module/nvidia").mkdir(parents=True)
    (module / "version").write_text("570.1\n")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    monkeypatch.setattr(node, "is_confined", lambda: is_confined)
    detail = f"the client has the version {client}, but this kernel module has the version 570.1."
    event = fault_event(0, {"entity": "node"}, "driver_mismatch", "library", {"detail": detail})
    async with gpustream.connect("nvml"):
        link.unlink()
        link.symlink_to(folder / f"libnvidia-ml.so.{installed}")
        pids = [process.pid for process in driver_processes()]
        assert downgrade_if_program_at_fault(event, pids).tags["severity"] == severity
