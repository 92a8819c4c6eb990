"""A healthy node of the first release, upgraded in place, is not drained by the newer rules."""

import pytest

from tests.standins import nvml
from tests.support.agent import gpustream


@pytest.mark.parametrize("rebooted", [False, True])
@pytest.mark.parametrize(
    ("fixture", "visible", "variable"),
    [("healthy-node", 8, "all"), ("healthy-container", 2, "0,1"), ("healthy-container", 2, None)],
)
def test_it_stays_well(
    upgrade, machine, nvidia_node, monkeypatch, fixture, visible, variable, rebooted
):
    run = upgrade(fixture)
    node = nvidia_node("h100", 8).loaded()
    for gpu in node.gpus:
        gpu.identify(uuid=nvml.uuid(gpu.index), address=nvml.address(gpu.index))
        gpu.pcie_replays(0 if rebooted else -node.board.replays)  # the fixture has counted none
        gpu.link_errors("crc", 90_000).link_errors("recovery", 2)  # which that release read as 0
    for gpu in node.gpus[visible:]:  # a container sees them on the bus, and nowhere else
        gpu.unlist("container")
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(
        *("NVIDIA_VISIBLE_DEVICES", variable) if variable else ("container", "podman")
    )
    machine.resume(fixture, seconds_later=2, rebooted=rebooted)
    node.real_time()
    agent = run()
    agent.wait_for(lambda: gpustream("alerts", "--check").returncode == 0)
    assert gpustream("alerts", "--history").stdout == "No alert is on record.\n"
