"""The real pynvml, in the real driver process, over the C stand-in."""

import asyncio
import logging
import time

import pytest

import gpustream
from tests.drivers.expected import NVIDIA
from tests.standins import nvml as codes
from tests.support.waiting import until


async def read(fields=tuple(NVIDIA)):
    async with gpustream.connect("nvml") as gpus, gpus.watch(fields, interval=3600) as watch:
        return watch.latest()


async def test_tags(nvml, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "n7")
    nvml.gpus[2].pci.value = 0x19
    _, second, third = await read("up")
    assert second.tags == {
        "host": "n7",
        "entity": "gpu",
        "id": codes.uuid(1),
        "index": "1",
        "vendor": "nvidia",
        "model": "NVIDIA H100 80GB HBM3",
        "pci": "0000:1b:00.0",
        "serial": "1650124000001",
    }
    assert third.tags["pci"] == "0019:1c:00.0"


async def test_each_vendor_call_is_made_once_a_poll(nvml):
    await read()
    gpu = nvml.gpus[0]
    slots = (gpu.gpu_util, gpu.memory_total, gpu.field(29), gpu.field(83), gpu.field(208))
    assert [slot.calls for slot in slots] == [1] * 5
    assert gpu.batch.calls == 4, "most fields; the number of links; their errors; NVLink5's"
    assert gpu.energy.calls == 0


async def test_leaving_shuts_the_library_down(nvml, monkeypatch):
    # A driver process that is slow to exit would be killed before it had shut the library down.
    monkeypatch.setattr("gpustream.drivers.process.GRACE_SECONDS", 60)
    await read()
    assert nvml.node.shutdown.calls == 1


@pytest.mark.parametrize(
    ("kind", "raw"), [(codes.DOUBLE, 2**40), (codes.UINT32, 2**32 - 2), (codes.UINT64, 2**64 - 2)]
)
async def test_the_value_type_picks_the_union_member(nvml, kind, raw):
    slot = nvml.gpus[0].field(94)
    slot.type, slot.value = kind, raw
    first, _, _ = await read("pcie_replays")
    assert first.values == {"up": 1, "pcie_replays": raw}


async def test_a_counter_that_would_not_fit_in_64_bits_is_absent(nvml):
    nvml.gpus[0].field(138).value = 2**60
    first, *rest = await read(["interconnect_tx_bytes", "link_tx_bytes"])
    assert first.values == {"up": 1}
    assert max(max(sample.values.values()) for sample in rest) < 2**63


@pytest.mark.parametrize("nvml", ["old-nvml"], indirect=True)
async def test_missing_symbols_fall_back_to_older_calls(nvml):
    first, _, _ = await read()
    assert first.values == {
        name: value
        for name, value in NVIDIA.items()
        if not name.startswith(("nvlink", "retired", "memory_temperature", "power_instant"))
    } | {
        "memory_used_bytes": 11_274_289_152,
        "energy_joules": 555.0,
        "ecc_correctable_errors": 21,
        "ecc_uncorrectable_errors": 22,
        "pcie_replays": 23,
        "remapped_rows_correctable": 24,
        "remapped_rows_uncorrectable": 25,
    }


async def test_a_field_that_gives_nothing_is_absent_and_spoils_no_other(nvml):
    gpu = nvml.gpus[0]
    gpu.gpu_util.code = codes.NOT_SUPPORTED
    gpu.power_limit.code = codes.NO_PERMISSION
    gpu.field(83).code = gpu.energy.code = codes.UNKNOWN
    gpu.field(30).code = codes.NOT_SUPPORTED
    gpu.field(82).value = 0
    gpu.memory_total.value = 0
    first, second, _ = await read()
    absent = {"gpu_util_percent", "memory_util_percent", "power_limit_watts", "energy_joules"}
    absent |= {"retired_pages", "retired_pages_uncorrectable", "memory_temperature_celsius"}
    absent |= {"memory_used_bytes", "memory_free_bytes", "memory_total_bytes"}
    assert first.values == {name: NVIDIA[name] for name in NVIDIA.keys() - absent}
    assert second.values == NVIDIA


async def test_an_unsupported_field_is_named_once_and_then_left_alone(nvml, caplog):
    caplog.set_level(logging.INFO)
    for gpu in nvml.gpus:
        gpu.power_limit.code = codes.NOT_SUPPORTED
    fields = ["power_watts", "power_limit_watts"]
    async with gpustream.connect("nvml") as gpus, gpus.watch(fields, interval=0.01):
        await until(lambda: nvml.gpus[0].power.calls > 20)
    assert nvml.gpus[0].power_limit.calls == 3
    assert [line for line in caplog.messages if "power_limit" in line] == [
        "nvml: not supported on GPUs 0,1,2: power_limit_watts"
    ]


async def test_a_field_that_stops_is_reported_and_comes_back_at_once(nvml, caplog):
    limit = nvml.gpus[1].power_limit
    async with gpustream.connect("nvml") as gpus, gpus.watch(interval=0.01) as watch:
        limit.code = codes.NOT_SUPPORTED
        await until(lambda: "power_limit_watts" not in watch.latest()[1].values)
        calls = limit.calls
        await until(lambda: limit.calls > calls + 10)
        assert "power_limit_watts" not in watch.latest()[1].values
        limit.code = 0
        await until(lambda: "power_limit_watts" in watch.latest()[1].values)
    assert caplog.text.count("no longer reported by GPU 1: power_limit_watts") == 1


@pytest.mark.parametrize("fields", ["default", "up", "pcie_link_width", "xgmi_correctable_errors"])
@pytest.mark.parametrize("code", [codes.GPU_LOST, codes.UNKNOWN])
async def test_a_lost_gpu_is_down_and_the_others_go_on(nvml, code, fields):
    async with gpustream.connect("nvml") as gpus, gpus.watch(fields, interval=0.01) as watch:
        if fields == "default":  # this one is read in the background, and so comes late
            await until(lambda: all("inforom_valid" in one.values for one in watch.latest()))
        before = watch.latest()
        nvml.gpus[1].every_call.code = code
        await until(lambda: watch.latest()[1].values == {"up": 0})
        assert [sample.tags for sample in watch.latest()] == [sample.tags for sample in before]
        assert watch.latest()[2].values == before[2].values
        nvml.gpus[1].every_call.code = 0
        await until(lambda: watch.latest()[1].values == before[1].values)


async def test_lost_may_be_said_in_a_single_entry_of_the_batch(nvml):
    nvml.gpus[0].field(83).code = codes.GPU_LOST
    first, _, _ = await read()
    assert first.values == {"up": 0}


async def test_what_the_driver_remembers_does_not_make_a_dead_gpu_look_up(nvml):
    gpu = nvml.gpus[0]
    gpu.gpu_util.code = gpu.temperature.code = gpu.power.code = codes.UNKNOWN
    first, _, _ = await read()
    assert first.values == {"up": 0}


async def test_nor_does_it_for_a_watch_of_nothing_else(nvml):
    gpu = nvml.gpus[0]
    async with gpustream.connect("nvml") as gpus, gpus.watch("errors", interval=0.02) as watch:
        await until(lambda: len(watch.since()) > 15)
        gpu.gpu_util.code = gpu.temperature.code = gpu.power.code = codes.UNKNOWN
        await until(lambda: watch.latest()[0].values == {"up": 0})


async def test_a_sample_has_the_time_of_its_energy_whatever_is_read_after(nvml):
    gpu = nvml.gpus[0]
    gpu.delay_ms.value = 500  # This is far from a hang, even if the process stalls as well.
    async with gpustream.connect("nvml") as gpus:
        watching = asyncio.ensure_future(gpus.watch(["energy_joules", "power_watts"], interval=60))
        await until(lambda: gpu.power.calls)
        in_the_slow_call_us = time.time_ns() // 1000
        assert (await watching).latest()[0].time_us < in_the_slow_call_us


async def test_a_gpu_dead_from_the_start_goes_by_its_address_or_index(nvml):
    nvml.gpus[0].handle.code = codes.UNKNOWN
    nvml.gpus[1].uuid.code = nvml.gpus[1].power.code = codes.GPU_LOST
    samples = await read()
    assert [(sample.tags["id"], sample.values["up"]) for sample in samples] == [
        ("0", 0),
        ("0000:1b:00.0", 0),
        (codes.uuid(2), 1),
    ]


@pytest.mark.parametrize(
    ("code", "said"),
    [(codes.NO_DRIVER, "driver is not loaded"), (codes.MISMATCH, "differ in version")],
)
async def test_a_driver_that_does_not_start_says_why(nvml, code, said):
    nvml.node.init.code = code
    with pytest.raises(gpustream.DriverUnavailable, match=said):
        await read()


async def test_a_library_that_prints_corrupts_nothing(nvml, capfd):
    nvml.node.chatter.value = 1
    first, _, _ = await read()
    assert first.values == NVIDIA
    assert capfd.readouterr() == ("", "a vendor library talks\n")
