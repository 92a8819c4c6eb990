"""pipelines/errors.yaml and pipelines/node.yaml, side by side on each real board."""

import json
import os

import pytest

from tests.standins.boards import BOARDS, NVIDIA_BOARDS
from tests.support.agent import Agent, gpustream
from tests.support.logs import append, xid
from tests.support.prerequisites import ROOT
from tests.support.waiting import eventually

TOPIC = "gpu.telemetry"


@pytest.fixture
def agents(tmp_path, monkeypatch, kafka, victoria_metrics):
    (tmp_path / "kern.log").touch()
    monkeypatch.setenv("KERNEL_LOG", str(tmp_path / "kern.log"))
    monkeypatch.setenv("KAFKA_BROKERS", kafka.address)
    monkeypatch.setenv("INFLUX_URL", victoria_metrics.url)
    monkeypatch.setenv("INFLUX_TOKEN", "unused")
    running = {}

    def start():
        for name in ("errors", "node"):
            (folder := tmp_path / name).mkdir()
            command = ("run", ROOT / f"pipelines/{name}.yaml")
            running[name] = Agent(folder / "output", command=command)
        return running

    yield start
    for agent in running.values():
        agent.process.kill()
        agent.process.wait()


@pytest.fixture(scope="module")
def topic(kafka):
    return kafka.create_topic(partitions=1, name=TOPIC)


@pytest.mark.parametrize("board", BOARDS)
def test_a_lost_gpu_is_the_only_page(request, agents, board, tmp_path, monkeypatch, kafka, topic):
    is_nvidia = board in NVIDIA_BOARDS
    node = request.getfixturevalue("nvidia_node" if is_nvidia else "amd_node")(board)
    node.at_power_cap().real_time()
    monkeypatch.setenv("NODE_NAME", board)
    running, gpu = agents(), node.gpus[-1]
    sockets = [f"{os.environ['GPUSTREAM_RUNTIME_DIR']}/{name}.sock" for name in running]

    def statuses():
        return {gpustream("alerts", "--check", "--socket", one).returncode for one in sockets}

    eventually(lambda: statuses() == {0})
    if is_nvidia:
        bug, loss = xid(13, gpu.address[:-2]), xid(79, gpu.address[:-2])
    else:
        bug = f"amdgpu {gpu.address}: amdgpu: [gfxhub0] retry page fault (src_id:0 ring:0 vmid:3)"
        loss = f"amdgpu {gpu.address}: amdgpu: device lost from bus!"
    gpu.fall_off_bus()
    append(tmp_path / "kern.log", bug, loss)
    # Once `gpu_lost` holds the alert in place, it has had its chance to page a second time.
    eventually(lambda: all(is_still_lost(socket) for socket in sockets))
    assert statuses() == {3}
    for agent in running.values():
        assert agent.stop() == 0
        [page] = agent.records("alert")
        assert (page["tags"]["pci"], page["values"]["action"]) == (gpu.address, "reboot_node")
    records = (json.loads(message.value()) for message in kafka.messages(topic))
    own = [record for record in records if record["tags"]["host"] == board]
    assert [record for record in own if record["kind"] == "alert"] == [page]


def is_still_lost(socket):
    return (
        "suppressed, because another alert"
        in gpustream("alerts", "--rule", "gpu_lost", "--socket", socket).stderr
    )
