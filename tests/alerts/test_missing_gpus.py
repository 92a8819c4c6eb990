"""A node that comes back with fewer GPUs, in the whole agent, on real boards."""

import json
import uuid

import pytest

from tests.standins import nvml as codes
from tests.standins.build import compile_library
from tests.support.agent import gpustream, json_lines
from tests.support.logs import append, xid


class Machine:
    """One node, over several runs of its agent."""

    def __init__(self, start, folder, monkeypatch):
        self._start, self._state, self.log = start, folder / "state", folder / "kern.log"
        self._uptime = folder / "proc/uptime"
        self._uptime.parent.mkdir()
        self.log.touch()
        self.set_uptime(3600)
        monkeypatch.setenv("GPUSTREAM_PROCFS", str(self._uptime.parent))
        # These tests may run in a container, where the bus would not count.
        monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
        self._boot_id = folder / "boot_id"
        self._boot_id.write_text("first")
        compile_library(folder / "boot_id.so", "boot_id.c")
        monkeypatch.setenv("LD_PRELOAD", str(folder / "boot_id.so"))
        monkeypatch.setenv("BOOT_ID_STANDIN", str(self._boot_id))
        self.agent = None

    def set_uptime(self, seconds):
        self._uptime.write_text(f"{seconds}.25 9.5\n")

    def run(self, source=(), health=(), reboot=False, more_sources=()):
        if self.agent:
            assert self.agent.stop() == 0
        if reboot:
            self._boot_id.write_text(str(uuid.uuid4()))
        health = dict(health)
        health["rules"] = {"gpu_missing": {"for": "1s"}} | health.get("rules", {})
        self.agent = self._start(
            state_dir=self._state,
            sources=[
                {"type": "auto", "interval": "200ms", **dict(source)},
                {"type": "kernel_log", "path": self.log},
                *more_sources,
            ],
            transforms=[{"type": "health", **health}],
            sinks=[{"type": "stdout"}],
        )
        return self

    def check(self, *arguments):
        return json.loads(gpustream("alerts", "--check", "--json", *arguments).stdout)

    def wait_until(self, status):
        """Return what the check says then. It must not say OK on the way to anything else."""

        def has_come():
            answer = self.check()
            assert status == "ok" or answer["status"] != "ok"
            return answer if answer["status"] == status else None

        return self.agent.wait_for(has_come)

    def is_well(self):
        self.wait_until("ok")
        return self.agent.records("alert") == []

    def story(self, count):
        self.agent.wait_for(lambda: len(self.agent.records("alert")) >= count)
        return [
            (a["tags"]["rule"], a["values"].get("reason") or a["values"].get("action"))
            for a in self.agent.records("alert")
        ]


@pytest.fixture
def machine(start, tmp_path, monkeypatch):
    return Machine(start, tmp_path, monkeypatch)


@pytest.fixture
def node(nvidia_node, machine):
    """Four H100s, which the agent has seen."""
    node = nvidia_node("h100", 4)
    assert machine.run().is_well()
    return node


def test_a_gpu_that_a_reboot_loses_is_named_until_it_is_back(node, machine):
    gone = node.gpus[1]
    gone.unlist("absent")
    message = machine.run(reboot=True).wait_until("critical")["message"]
    assert "only 3 of 4 GPUs" in message
    assert f"serial {gone.serial} at {gone.address} (action: reboot_node)" in message
    assert machine.check("--gpu", gone.uuid)["status"] == "critical"
    assert machine.story(1) == [("gpu_missing", "reboot_node")]

    machine.run(more_sources=[{"type": "nvml", "fields": ["power_watts"]}])
    machine.agent.wait_for_samples(30)
    assert (machine.check()["status"], machine.agent.records("alert")) == ("critical", [])
    machine.run(reboot=True)
    assert machine.story(2) == [("gpu_missing", "reset"), ("gpu_missing", "contact_support")]

    gone.relist()
    machine.run(reboot=True).wait_until("ok")
    assert machine.story(1) == [("gpu_missing", "recovered")]


@pytest.mark.parametrize("ending", ["replaced", "cleared"])
def test_a_missing_gpu_can_be_replaced_or_given_up(node, machine, ending):
    node.gpus[3].unlist("failed_init")
    machine.run().wait_until("critical")
    if ending == "cleared":
        assert gpustream("clear").returncode == 0
        machine.wait_until("ok")
    else:
        node.gpus[3].replace()
        machine.run().wait_until("ok")
    assert machine.run(reboot=True).is_well()


def test_a_gpu_that_fell_off_the_bus_and_stays_away_needs_support_and_not_another_reboot(
    node, machine
):
    gpu = node.gpus[1].fall_off_bus()
    append(machine.log, xid(79, gpu.address[:-2]))
    machine.story(1)  # The check rightly says OK until the running agent has looked again.
    machine.wait_until("critical")
    gpu.unlist("absent")
    machine.run(reboot=True)
    append(machine.log, xid(79, gpu.address[:-2]))
    machine.agent.wait_for(
        lambda: "xid" in [e["tags"]["event"] for e in machine.agent.records("event")]
    )
    assert machine.story(2) == [("xid", "reset"), ("gpu_missing", "contact_support")]
    assert machine.wait_until("critical")["message"].endswith("(action: contact_support)")
    assert machine.check("--gpu", "1")["status"] != "critical", "another GPU has that index now"


@pytest.mark.parametrize("change", ["vfio", "resized", "selection", "container", "other hardware"])
def test_fewer_gpus_by_design_are_no_fault(node, machine, monkeypatch, change):
    source = {}
    node.gpus[3].unlist({"vfio": "vfio", "container": "container"}.get(change, "absent"))
    if change == "resized":
        node.sysfs.set_machine("another", "a smaller instance type")
    elif change == "selection":
        source = {"gpus": [0, 1]}
    elif change == "container":
        monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "0,1,2")
    elif change == "other hardware":
        for gpu in node.gpus[:3]:
            gpu.replace()
    assert machine.run(source, reboot=True).is_well()


def test_a_gpu_on_the_bus_that_the_driver_never_listed_is_missing_once_the_boot_is_over(
    nvidia_node, machine
):
    gpu = nvidia_node("h100", 4).gpus[2].unlist("failed_init")
    machine.set_uptime(20)
    machine.run().agent.wait_for(lambda: "has just booted" in machine.check()["message"])
    assert machine.agent.records("alert") == []
    machine.set_uptime(301)
    assert gpu.address in machine.wait_until("critical")["message"]


def test_a_failed_start_in_the_log_is_the_one_page(node, machine):
    gpu = node.gpus[1].unlist("failed_init")
    machine.agent.stop()
    append(machine.log, f"NVRM: GPU {gpu.address}: RmInitAdapter failed! (0x26:0xffff:1456)")
    # The rule's usual wait is what lets the log be read first.
    machine.run(health={"rules": {"gpu_missing": {}}}).wait_until("critical")
    machine.agent.wait_for_samples(100)
    assert machine.story(1) == [("init_failed", "reboot_node")]


def test_a_driver_that_has_gone_is_critical_where_there_were_gpus(node, machine):
    node.standin.node.init.code = codes.NO_DRIVER
    assert "driver is not loaded" in machine.run().wait_until("critical")["message"]
    tuned = {"rules": {"source_down": {"severity": "warning", "action": "contact_support"}}}
    machine.run(health=tuned).wait_until("warning")
    assert machine.story(2) == [("source_down", "contact_support"), ("source_down", "superseded")]
    machine.run(health={"rules": {"source_down": "off"}}).wait_until("unknown")
    assert machine.story(1) == [("source_down", "removed")]


def test_a_driver_gets_the_boot_to_load(node, machine):
    node.standin.node.init.code = codes.NO_DRIVER
    machine.set_uptime(20)
    for reboot in (True, False):  # the agent may well be started again meanwhile
        machine.run(reboot=reboot).agent.wait_for_log("not loaded")
        machine.agent.wait_for(lambda: "not loaded" in machine.check()["message"])
    node.standin.node.init.code = 0
    assert machine.is_well()


def test_one_vendors_gpus_are_missed_while_the_others_answer(nvidia_node, amd_node, machine):
    node = nvidia_node("l40s", 2)
    amd_node("radeon", 1)
    assert machine.run().is_well()
    node.standin.node.init.code = codes.NO_DRIVER
    assert "only 1 of 3 GPUs" in machine.run().wait_until("critical")["message"]
    assert len(json_lines(gpustream("alerts", "--json").stdout)) == 1


def test_a_node_that_gives_all_its_gpus_to_virtual_machines_is_not_critical(node, machine):
    for gpu in node.gpus:
        gpu.unlist("vfio")
    assert "no GPU" in machine.run().wait_until("warning")["message"]
