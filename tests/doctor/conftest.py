import os
import shutil

import pytest

from tests.standins.vendor_tools import VendorTool


@pytest.fixture(autouse=True)
def _no_real_tools(monkeypatch):
    """A real nvidia-smi or amd-smi on this machine must not be run."""
    folders = os.environ["PATH"].split(os.pathsep)
    tools = ("nvidia-smi", "amd-smi")
    others = [one for one in folders if not any(shutil.which(tool, path=one) for tool in tools)]
    monkeypatch.setenv("PATH", os.pathsep.join(others))


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    return VendorTool("nvidia-smi", tmp_path / "bin", monkeypatch)


@pytest.fixture
def amd_smi(tmp_path, monkeypatch):
    return VendorTool("amd-smi", tmp_path / "bin", monkeypatch)
