"""AMD's whole catalog and its entities, through the real wrappers."""

import ctypes
from itertools import pairwise

import pytest

import gpustream
from gpustream.drivers.amdsmi.driver import AmdSmi
from gpustream.fields.catalog import CATALOG
from tests.drivers.expected import ECC_BY_BLOCK, MI300, MI300_MORE
from tests.support.waiting import until
from tests.support.watching import merged, of, survey

pytestmark = pytest.mark.parametrize("amd", ["6.4", "7.0"], indirect=True)

EVERYTHING = ["all", "links", "processes"]
TICKS = {"firmware_ticks": 1000, "power_throttle_ticks": 50, "thermal_throttle_ticks": 7}
OTHER_BOARDS = {
    "fan_speed_percent": 20.0,
    "pcie_rx_packets_per_second": 3000.0,
    "pcie_tx_packets_per_second": 4000.0,
}
WHOLE = 206_141_652_992


async def test_every_field_has_its_value_unit_and_type(amd):
    gpu = amd.add().mi300()
    gpu.table(accumulation_counter=1000, ppt_residency_acc=50, socket_thm_residency_acc=7)
    gpu.fan.answer(ctypes.c_int64(51))
    gpu.fan_most.answer(ctypes.c_uint64(255))
    gpu.file("pcie_bw", "3000 4000 256")
    gpu.run((77, 3 << 30, 500, 38))
    found = await survey("amdsmi", EVERYTHING, [*OTHER_BOARDS, "ras_eeprom_valid"])
    values = dict(found["gpu", "1a"][1])
    assert values.pop("library_version") in ("25.3.0", "26.0.0")
    assert values == MI300 | MI300_MORE | TICKS | OTHER_BOARDS
    traffic = {"link_tx_bytes": 204_800, "link_rx_bytes": 20_480, "link_bytes_per_second": 0.0}
    assert found["link", "1a/2"][1] == {"up": 1, "link_active": 0} | traffic
    assert [key for entity, key in found if entity == "link"] == ["1a/1", "1a/2"]
    assert found["process", "1a/77"][1] == {
        "up": 1,
        "process_memory_bytes": 3 << 30,
        "process_util_percent": 0.0,
        "process_compute_units": 38,
    }
    values = {name: value for _, own in found.values() for name, value in own.items()}
    of_real_boards = ("clock_event_reasons", "pcie_slot_width", "pcie_link_max_generation")
    assert {*values, *ECC_BY_BLOCK, *of_real_boards} == {"up", *AmdSmi.fields}
    assert all(type(value) is CATALOG[name].type for name, value in values.items())
    assert gpu.sleepers.calls == 0, "they sleep while they hold the GPU's lock"


async def test_each_ecc_block_has_its_own_counts(amd):
    gpu = amd.add().mi300()
    gpu.ecc_blocks.answer(ctypes.c_uint64(2**19 - 1))
    gpu.other_ecc.code = 0
    found = await survey("amdsmi", list(ECC_BY_BLOCK), polls=1)
    assert found["gpu", "1a"][1] == {"up": 1} | ECC_BY_BLOCK


async def test_a_second_die_and_a_radeon_give_no_sentinel_and_no_false_zero(amd):
    amd.add().mi250(0xC6, "c6", second_die=True)
    amd.add().radeon().run((77, 1 << 20, 0, 0), (78, 0, 0, 0))
    found = await survey("amdsmi", EVERYTHING)
    die, radeon = found["gpu", "c6"][1], found["gpu", "3"][1]
    assert not [name for name in die if name.startswith(("power", "energy", "interconnect"))]
    assert not [name for name in radeon if name.startswith(("ecc", "oam", "interconnect", "dec"))]
    assert (die["gfx_target"], die["slowdown_temperature_celsius"]) == ("gfx90a", 99.0)
    assert all(v not in (2**16 - 1, 2**32 - 1, "N/A") for v in [*die.values(), *radeon.values()])
    parts = {key: values for key, (_, values) in found.items() if key[0] != "gpu"}
    assert parts == {("process", "3/77"): {"up": 1, "process_memory_bytes": 1 << 20}}


async def test_a_process_that_draws_is_as_busy_as_its_engine_time_grows(amd):
    def busy_spans():
        """Only one poll shows the growth, and it may never be seen as the latest."""
        samples = (s for s in watch.since() if s.tags["entity"] == "process")
        return [(a, b) for a, b in pairwise(samples) if b.values.get("process_util_percent")]

    gpu = amd.add().radeon()
    gpu.run((77, 1 << 20, 1, 0))
    async with gpustream.connect("amdsmi") as gpus, gpus.watch("processes", interval=1) as watch:
        gpu.run((77, 1 << 20, 1 + 10**8, 0))
        [(before, after)] = await until(busy_spans)
    busy_seconds = (
        after.values["process_util_percent"] / 100 * (after.time_us - before.time_us) / 1e6
    )
    assert busy_seconds == pytest.approx(0.1, rel=0.2)


async def test_cpx_is_one_gpu_with_eight_partitions(amd):
    handles = amd.partitioned_mi300("CPX", 8, "NPS4")
    handles[5].run((77, 1 << 30, 0, 4))
    # Calls are counted below, so there must be no second poll for the stop to cut short.
    async with gpustream.connect("amdsmi") as gpus:
        found = merged((await gpus.watch(["all", "processes"], interval=3600)).since())
    gpu_tags, gpu = found["gpu", "1a"]
    assert (gpu["power_watts"], gpu["memory_total_bytes"]) == (717.0, WHOLE)
    assert (gpu["partitions"], gpu["compute_units"], gpu["node_gpus"]) == (8, 304, 1)
    assert sum("power_watts" in values for _, values in found.values()) == 1
    assert len([entity for entity, _ in found if entity == "partition"]) == 8
    tags, values = found["partition", "1a/5"]
    assert (tags["parent"], tags["profile"]) == (gpu_tags["id"], "CPX/NPS4")
    assert values == {
        "up": 1,
        "gpu_util_percent": 50.0,
        "compute_units": 38,
        "memory_total_bytes": 25_767_706_624,
        "memory_used_bytes": 1005,
        "memory_free_bytes": 25_767_705_619,
        "memory_used_percent": 100 * 1005 / 25_767_706_624,
    }
    assert found["process", "1a/5/77"][0]["parent"] == tags["id"]
    assert handles[0].metrics.calls == handles[5].processes.calls, "once a poll"


async def test_a_handle_that_gives_the_whole_gpus_memory_does_not_pass_for_its_partition(amd):
    amd.partitioned_mi300("DPX", 2)[0].total.answer(ctypes.c_uint64(WHOLE))
    found = await survey("amdsmi", "memory_total_bytes", polls=1)
    assert [values.get("memory_total_bytes") for _, values in found.values()] == [
        WHOLE,
        None,
        WHOLE // 2,
    ]


async def test_partitions_come_while_it_runs_and_the_gpu_is_never_down(amd):
    gpu = amd.add().mi300()
    async with gpustream.connect("amdsmi") as gpus, gpus.watch(interval=0.05) as watch:
        amd.add().mi300()
        gpu.partition.answer(b"DPX\0")
        await until(lambda: len(of(watch, "partition")) == 2)
        assert len(gpus.devices) == 1
    assert {sample.values["up"] for sample in watch.since()} == {1}
