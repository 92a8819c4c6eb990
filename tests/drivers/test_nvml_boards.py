"""The NVML driver against the ways in which real boards and drivers fail."""

import pytest

import gpustream
from tests.standins import nvml as codes
from tests.support.agent import gpustream as command
from tests.support.waiting import until
from tests.support.watching import survey

HEALTH = {"transforms": [{"type": "health"}], "sinks": [{"type": "stdout"}]}
FAST = [{"type": "nvml", "interval": "200ms"}]


def pages(agent):
    alerts = agent.records("alert")
    return [(a["tags"]["rule"], a["tags"].get("code"), a["values"].get("action")) for a in alerts]


async def test_a_gb200_gives_ecc_and_nvlink5_counters_together(nvidia_node):
    nvidia_node("gb200", 1).gpus[0].corrected_errors(4).link_errors("symbol", 7)
    [(_, values)] = (await survey("nvml", "all")).values()
    assert (values["ecc_correctable_errors"], values["nvlink_symbol_errors"]) == (4, 7)
    assert {"memory_temperature_celsius", "interconnect_tx_bytes"} < values.keys()


async def test_a_batch_that_fails_as_a_whole_leaves_the_single_getters(nvidia_node):
    gpu = nvidia_node("h100", 1).gpus[0].uncorrectable_errors(3).remap_pending()
    gpu.row.batch.code = codes.UNKNOWN
    [(_, values)] = (await survey("nvml", "default")).values()
    assert (values["ecc_uncorrectable_errors"], values["row_remap_pending"]) == (3, 1)
    assert "energy_joules" in values


async def test_driver_545s_memory_temperature(nvidia_node):
    node = nvidia_node("h100", 1, driver="545.23.08")
    [(_, values)] = (await survey("nvml", "default")).values()
    assert values["memory_temperature_celsius"] == node.board.idle.memory_celsius


async def test_the_slowdown_temperature_comes_from_margins_where_the_call_is_refused(nvidia_node):
    nvidia_node("h200", 1)
    [(_, values)] = (await survey("nvml", "slowdown_temperature_celsius")).values()
    assert values["slowdown_temperature_celsius"] == 28 + 59 + 2  # as captured


async def test_a_slow_gpus_calls_overlap_no_others(nvidia_node):
    node = nvidia_node("h100", 3).loaded()
    slow, counts = node.gpus[1].row, node.standin.node
    slow.batch_delay_ms.value = slow.gpm_delay_ms.value = 150
    fields = ["ecc_uncorrectable_errors", "sm_active_percent", "power_watts"]
    async with gpustream.connect("nvml") as gpus, gpus.watch(fields, interval=0.2) as watch:
        await until(lambda: sum(one.tags["index"] == "1" for one in watch.since()) > 8)
        others = [one.values for one in watch.since() if one.tags["index"] != "1"]
    assert (counts.batch_overlaps.value, counts.gpm_overlaps.value) == (0, 0)
    assert all("ecc_uncorrectable_errors" in values for values in others)


def test_the_check_is_unknown_while_ecc_cannot_be_read(nvidia_node, start):
    row = nvidia_node("h100", 2).gpus[1].row
    agent = start(sources=FAST, **HEALTH)
    agent.wait_for(lambda: command("alerts", "--check").returncode == 0)
    row.field(4).code = row.ecc_uncorrected.code = codes.UNKNOWN
    said = "UNKNOWN: nvml: ecc_uncorrectable_errors cannot be read from GPU 1\n"
    agent.wait_for(lambda: command("alerts", "--check").stdout == said)
    row.field(4).code = 0
    agent.wait_for(lambda: command("alerts", "--check").returncode == 0)


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_gpu_that_refuses_until_it_is_reset_asks_for_a_reset(nvidia_node, start, is_whole):
    gpu = nvidia_node("h100", 2).gpus[1]
    agent = start(sources=FAST, **HEALTH)
    agent.wait_for_samples(2)
    gpu.fall_off_bus(codes.RESET_REQUIRED) if is_whole else gpu.needs_reset()
    agent.wait_for(lambda: pages(agent))
    agent.wait_for_samples(30)
    assert pages(agent) == [("gpu_unavailable", "needs_reset", "reset_gpu")]
    last = next(r for r in reversed(agent.records("sample")) if r["tags"]["index"] == "1")
    assert ("power_watts" in last["values"]) != is_whole


def test_nvmls_two_notices_of_a_firmware_timeout_are_one_page(nvidia_node, start):
    row = nvidia_node("h100", 1).gpus[0].row
    agent = start(sources=FAST, **HEALTH)
    for kind, data in ((codes.UNAVAILABLE, 119), (codes.XID, 119), (codes.UNAVAILABLE, 0)):
        row.raise_event(kind, data)
    agent.wait_for(lambda: len(agent.records("event")) == 2)
    assert pages(agent) == [("xid", "119", "reset_gpu")]


def test_an_xid_154_with_no_log_takes_the_action_that_the_driver_asks_for(nvidia_node, start):
    gpu = nvidia_node("h100", 1).gpus[0]
    agent = start(sources=[{"type": "nvml", "interval": "1h"}], **HEALTH)
    agent.wait_for(lambda: agent.records("sample"))
    for number, action in enumerate((7, 0), start=1):
        gpu.recovery_action(action).row.raise_event(codes.XID, 154)
        agent.wait_for(lambda number=number: len(pages(agent)) == number)
    firing, resolution = agent.records("alert")
    assert (firing["tags"]["severity"], firing["values"]["action"]) == ("critical", "reboot_node")
    assert resolution["values"]["reason"] == "recovered"
