"""Checks the `rdma` source together with its default rules, in simulated time."""

import errno
import os
from types import SimpleNamespace

import msgspec
import pytest

from gpustream import events
from gpustream.sources.base import SourceContext
from gpustream.sources.rdma import source as rdma
from gpustream.sources.services import AgentServices
from tests.support.agent import gpustream
from tests.support.records import at, transform
from tests.support.sysfs import SysfsTree

SWITCH = "0000:00:01.0", "0000:01:00.0"
GPU = {"host": "n1", "entity": "gpu", "id": "GPU-0", "index": "0", "pci": "0000:03:00.0"}


class Node(SysfsTree):
    """This has a GPU and a port behind one switch, a slower port for storage, and two spares."""

    def __init__(self, root):
        super().__init__(root)
        self.add_pci(*SWITCH, "0000:02:00.0", GPU["pci"])
        self.add_port("mlx5_0", *SWITCH, "0000:02:01.0", "0000:04:00.0")
        self.add_port("mlx5_1", "0000:00:02.0", "0000:10:00.0", rate=100)
        self.add_port("mlx5_2", "0000:00:02.0", "0000:10:00.1", is_up=False)
        self.add_port("mlx5_3", "0000:00:02.0", "0000:10:00.2", is_virtual=True)
        self.write("devices/system/edac/mc/mc0/ce_count", 7)
        self.write("devices/system/edac/mc/mc0/ue_count", 2)
        self.health, self.seconds, self.alerts, self.position = (
            transform("{type: health}"),
            0,
            [],
            None,
        )

    async def start(self):
        self.source = rdma.RdmaSource(rdma.RdmaOptions(sysfs=self.root))
        services = AgentServices(SimpleNamespace(gpus=lambda: [GPU]))
        await self.source.open(SourceContext("n1", self.position, _services=services))

    def begin_with(self, counter, count):
        """Give a counter of the first port this value before the rules have seen any."""
        self.set_port("mlx5_0", f"counters/{counter}", count)
        self.health = transform("{type: health}")
        assert self.run(600) == []

    def run(self, seconds):
        """Poll for this long, and return the rule and the state or reason of each alert."""
        output = []
        for _ in range(seconds // 5):
            self.seconds += 5
            self.latest = self.source._poll([GPU])
            self.position = self.source._known.new_position() or self.position
            output += self.health.process(self.latest) + self.health.advance(at(self.seconds), "n1")
        self.alerts = [each for each in output if each.kind == "alert"]
        return [(each.tags["rule"], each.values.get("reason", "firing")) for each in self.alerts]


@pytest.fixture
async def node(tmp_path, monkeypatch):
    node = Node(tmp_path / "sys")
    monkeypatch.setattr(rdma, "now_us", lambda: at(node.seconds))
    await node.start()
    assert node.run(600) == []
    return node


def test_a_sample_has_the_ports_values_and_the_gpu_that_it_serves(node):
    node.begin_with("link_downed", 255)
    node.set_port("mlx5_0", "counters/port_xmit_data", 1000)
    node.set_aer(SWITCH[0], "correctable", 3)
    node.set_aer(GPU["pci"], "correctable", 4)
    assert node.run(5) == []
    samples = {each.tags["id"]: each for each in node.latest}
    assert list(samples) == ["mlx5_0/1", "mlx5_1/1", "mlx5_2/1", "GPU-0/pcie", "n1"]
    tags, values = samples["mlx5_0/1"].tags, samples["mlx5_0/1"].values
    assert (tags["serves"], samples["mlx5_1/1"].tags["role"]) == ("GPU-0", "other")
    assert (values["port_tx_bytes"], values["port_rate_gbps"], "port_link_downs" in values) == (
        4000,
        400,
        False,
    )
    assert samples["GPU-0/pcie"].values["aer_correctable_errors"] == 7


@pytest.mark.parametrize(("device", "severity"), [("mlx5_0", "critical"), ("mlx5_1", "warning")])
def test_a_port_that_was_active_pages_once_when_it_goes_down(node, device, severity):
    node.set_state(device, is_up=False)
    node.set_port(device, "counters/symbol_error", 5000)
    assert node.run(30) == [("port_down", "firing")] and node.alerts[0].tags["severity"] == severity
    node.set_state(device, is_up=True)
    assert node.run(600) == [("port_down", "recovered")]


def test_after_a_boot_a_port_has_five_minutes_in_which_the_node_is_unknown(node):
    node.health.process(
        [
            events.info_event(
                at(node.seconds),
                "boot",
                {"host": "n1", "entity": "node", "id": "n1"},
                "",
                {"boot_id": "b"},
            )
        ]
    )
    node.set_state("mlx5_0", is_up=False)
    assert node.run(290) == [] and "mlx5_0/1" in node.health.blind_spots()[0]
    assert node.run(30) == [("port_down", "firing")]


@pytest.mark.parametrize("is_counter_full", [False, True])
def test_three_drops_in_an_hour_are_flapping(node, is_counter_full):
    node.begin_with("link_downed", 255 if is_counter_full else 0)
    seen = []
    for drops in (1, 2, 3):
        node.set_port("mlx5_0", "counters/link_downed", 255 if is_counter_full else drops)
        node.set_state("mlx5_0", is_up=not is_counter_full)
        seen += node.run(5)
        node.set_state("mlx5_0", is_up=True)
        seen += node.run(300)
    assert (seen, node.run(3600)) == (
        [("port_flapping", "firing")],
        [("port_flapping", "recovered")],
    )


async def test_errors_count_but_a_counter_that_is_zeroed_or_full_does_not(node):
    node.begin_with("symbol_error", 65535)
    await node.start()
    for count in (65535, 0, 100, 0, 10):
        node.set_port("mlx5_0", "counters/symbol_error", count)
        assert node.run(10) == []
    node.set_port("mlx5_0", "counters/symbol_error", 30)
    assert node.run(10) == [("port_errors", "firing")]
    assert "port_symbol_errors" in node.health.alerts()[0].values["message"]


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize(
    ("counter", "maximum"), [("local_link_integrity_errors", 15), ("symbol_error", 65535)]
)
async def test_a_burst_that_fills_a_counter_pages_once(node, counter, maximum, is_restarted):
    node.set_port("mlx5_0", f"counters/{counter}", maximum)
    if is_restarted:
        await node.start()
    assert node.run(5) == [("port_errors", "firing")]
    assert node.run(7200) == [("port_errors", "recovered")]
    assert maximum not in node.latest[0].values.values()


def test_a_fallen_rate_pages(node):
    node.set_port("mlx5_0", "rate", "200 Gb/sec (2X NDR)")
    assert node.run(60) == [("port_slow", "firing")]


async def test_a_renamed_device_pages_nobody_and_a_vanished_one_does(node):
    node.set_state("mlx5_1", is_up=False)
    assert node.run(30) == [("port_down", "firing")]
    node.rename("mlx5_0", "ibp4s0")
    node.rename("mlx5_1", "ibp16s0")
    node.remove("mlx5_2")
    await node.start()
    assert node.run(600) == [("port_down", "removed")]
    node.remove("ibp4s0")
    await node.start()
    assert (
        node.run(60) == [("port_down", "firing")] and "vanished" in node.alerts[0].values["message"]
    )


def test_a_counter_that_is_refused_is_never_read_again(node, monkeypatch):
    refused, real_open = [], os.open

    def refusing_open(path, *arguments):
        if "mlx5_1/ports/1/counters" in str(path):
            refused.append(path)
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, *arguments)

    monkeypatch.setattr(os, "open", refusing_open)
    assert node.run(600) == [] and len(refused) == len(set(refused)) == 9


def test_new_fatal_pcie_and_host_memory_errors_page(node):
    node.set_aer(SWITCH[1], "fatal", 1)
    node.write("devices/system/edac/mc/mc0/ue_count", 3)
    assert node.run(60) == [("aer_fatal", "firing"), ("host_memory", "firing")]


def test_a_real_agent_says_nothing_without_such_hardware_and_follows_a_port(start, tmp_path):
    tree = SysfsTree(tmp_path / "sys")
    agent = start(
        sources=[
            {"type": "simulated", "count": 1},
            {"type": "rdma", "sysfs": tree.root, "interval": "100ms"},
        ],
        transforms=[{"type": "health", "rules": {"port_down": {"for": "200ms"}}}],
        sinks=[{"type": "stdout"}],
    )
    agent.wait_for_samples(2)
    assert {each["tags"]["entity"] for each in agent.records()} == {
        "gpu"
    } and "rdma" not in agent.log
    tree.add_port("mlx5_0")
    agent.wait_for(lambda: any(each["values"].get("port_active") for each in agent.records()))
    tree.set_state("mlx5_0", is_up=False)
    agent.wait_for(lambda: "the port mlx5_0/1 is down" in gpustream("alerts", "--check").stdout)


def test_only_the_fatal_messages_of_a_network_card_are_faults(tmp_path):
    lines = [
        "print_health_info:491:(pid 0): Health issue observed, unrecoverable hardware error",
        "wait_func:1137:(pid 9): DESTROY_QP(0x501) timeout. Will cause a leak of a command "
        "resource",
        "mlx5_cmd_out_err:838:(pid 1): ACCESS_REG(0x805) op_mod(0x1) failed, status bad operation",
        "Port module event: module 0, Cable unplugged",
    ]
    (log := tmp_path / "log").write_text(
        "".join(f"[ 9.0] mlx5_core 0000:04:00.0: {each}\n" for each in lines)
    )
    assert gpustream("scan", "--json", log).stdout.count("nic_error") == 2


async def test_a_card_that_is_dead_after_a_boot_is_missed_although_another_has_its_name(node):
    node.remove("mlx5_0")
    node.rename("mlx5_1", "mlx5_0")
    await node.start()
    assert node.run(400) == [("port_down", "firing")]
    assert (node.alerts[0].tags["id"], node.alerts[0].tags["severity"]) == (
        "0000:04:00.0/1",
        "critical",
    )


def test_two_ports_that_become_a_bond_have_not_vanished(node):
    node.set_state("mlx5_2", is_up=True)
    node.run(10)
    node.remove("mlx5_2")
    node.rename("mlx5_1", "mlx5_bond_0")
    assert node.run(600) == []


def test_shares_of_errors_add_up_and_the_hour_outlives_a_restart(node):
    node.set_port("mlx5_0", "counters/symbol_error", 70)
    node.set_port("mlx5_0", "counters/port_rcv_errors", 300)
    assert node.run(10) == [("port_errors", "firing")]
    saved, node.health = msgspec.to_builtins(node.health.snapshot()), transform("{type: health}")
    node.health.restore(saved)
    assert node.run(3000) == []
    assert node.run(700) == [("port_errors", "recovered")]


def test_zeroing_the_hosts_memory_counters_ends_nothing(node):
    node.write("devices/system/edac/mc/mc0/ue_count", 3)
    assert node.run(60) == [("host_memory", "firing")]
    node.write("devices/system/edac/mc/mc0/ue_count", 0)
    assert node.run(600) == []
