"""NVIDIA's whole catalog, its profiling counters and its entities, through the real pynvml."""

import os
import pwd
from itertools import pairwise

import pytest

import gpustream
from gpustream.drivers.nvml.driver import Nvml
from gpustream.fields.catalog import CATALOG, SETS
from tests.drivers.expected import NVIDIA, NVIDIA_LINK_1, NVIDIA_MORE, NVIDIA_PROFILING
from tests.drivers.expected_details import NEED_A_NEWER_DRIVER, NVIDIA_DETAILS
from tests.standins import nvml as codes
from tests.standins import sysfs
from tests.support.waiting import until
from tests.support.watching import of, survey

EVERYTHING = ["all", "links", "processes"]
PROCESS = {"process_util_percent": 40.0, "process_memory_util_percent": 20.0}


def put_in_a_slot(tree, address, lanes):
    tree.add("0000:00:01.0", sysfs.INTEL, 1, sysfs.PCI_BRIDGE, "pcieport", lanes, 4)
    tree.add(address, 0x10DE, 2, 0x030200, "nvidia", port="0000:00:01.0")


async def test_every_field_has_its_value_unit_and_type(nvml):
    gpu = nvml.gpus[0]
    gpu.run(0, 77, 3 << 30, load=40)
    nvml.gpus[1].with_mig().add_instance(0, 2, "3g.40gb", 40)
    put_in_a_slot(nvml.sysfs, "0000:1a:00.0", lanes=8)
    found = await survey("nvml", EVERYTHING, [*NVIDIA_PROFILING, "inforom_valid"])
    in_its_slot = NVIDIA | {"pcie_slot_width": 8}
    assert found["gpu", "0"][1] == in_its_slot | NVIDIA_MORE | NVIDIA_PROFILING | NVIDIA_DETAILS
    assert found["process", "/77"][1] == {"up": 1, "process_memory_bytes": 3 << 30} | PROCESS
    assert found["mig", "a"][1]["compute_units"] == 16
    values = {name: value for _, own in found.values() for name, value in own.items()}
    assert values.keys() == {"up", *Nvml.fields} - NEED_A_NEWER_DRIVER
    assert all(type(value) is CATALOG[name].type for name, value in values.items())


async def test_each_link_has_its_own_counters(nvml):
    for field_id, value in {208: 500, 221: 600, 213: 700, 214: 800}.items():
        nvml.gpus[0].field(field_id).value = value
    found = await survey("nvml", "links", gpus=0)
    tags, values = found["link", "/1"]
    assert values == NVIDIA_LINK_1
    assert (tags["id"], tags["parent"]) == (f"{codes.uuid(0)}/1", codes.uuid(0))
    assert [found["link", f"/{n}"][1]["link_active"] for n in range(3)] == [1, 0, 1]


async def test_nvlink5_counts_bytes_and_not_kibibytes(nvml):
    gpu = nvml.gpus[0].refuse(138, 139)
    for field_id, value in {202: 5000, 204: 7000}.items():
        slot = gpu.field(field_id)
        slot.value, slot.type, slot.code = value, codes.UINT64, 0
    found = await survey("nvml", ["interconnect_tx_bytes", "link_rx_bytes"], polls=1, gpus=0)
    assert found["gpu", "0"][1]["interconnect_tx_bytes"] == 5000
    assert found["link", "/2"][1]["link_rx_bytes"] == 702


async def test_traffic_per_second_adds_up_to_the_counters_growth(nvml):
    def growth(series, field):
        """Only one poll shows the growth, and it may never be seen as the latest."""
        polls = pairwise(s.time_us for s in watch.since() if s.series == first.series)
        seconds = {end: (end - begin) / 1e6 for begin, end in polls}
        own = (s for s in watch.since() if s.series == series and s.values.get(field))
        return sum(sample.values[field] * seconds[sample.time_us] for sample in own)

    fields = ["interconnect_bytes_per_second", "link_bytes_per_second"]
    async with gpustream.connect("nvml") as gpus, gpus.watch(fields, gpus=0, interval=1) as watch:
        first = watch.since()[0]
        nvml.gpus[0].field(139).value += 10_000
        of_gpu = await until(lambda: growth(first.series, fields[0]))
        link = of(watch, "link")[0]
        of_link = await until(lambda: growth(link.series, fields[1]))
    assert fields[0] not in first.values
    assert of_gpu == pytest.approx(10_240_000, rel=0.2)
    assert of_link == pytest.approx(1_024_000, rel=0.2)


async def test_links_and_processes_cost_nothing_unless_asked_for(nvml):
    nvml.gpus[0].run(0, 77, 1 << 30)
    # Calls are counted below, so there must be no second poll, however late the watch ends.
    async with gpustream.connect("nvml") as gpus, gpus.watch("all", interval=3600) as watch:
        assert {sample.tags["entity"] for sample in watch.since()} == {"gpu"}
    gpu = nvml.gpus[0]
    assert gpu.processes.calls == 0
    assert gpu.field(138).calls == 1, "the traffic of all links together, and not of each"


async def test_a_geforce_and_a_gb10_give_no_sentinel_and_no_false_zero(nvml):
    nvml.gpus[0].geforce()
    nvml.gpus[1].gb10().run(0, 77, 2**64 - 1)
    found = await survey("nvml", EVERYTHING, ["pcie_tx_bytes_per_second"], gpus=[0, 1])
    geforce, gb10 = found["gpu", "0"][1], found["gpu", "1"][1]
    lacked = ("ecc", "remap", "row", "retired", "nvlink", "fabric", "mig", "sm_a", "memory_temp")
    assert not [name for name in {*geforce, *gb10} if name.startswith(lacked)]
    assert geforce["device_brand"] == "GeForce"
    assert geforce["pcie_tx_bytes_per_second"] == 1_536_000.0
    assert [name for name in gb10 if name.startswith(("memory_", "pcie_link", "perf"))] == [
        "memory_util_percent",
        "pcie_link_max_width",
        "pcie_link_max_generation",
    ]
    assert "process_memory_bytes" not in found["process", "1/77"][1]
    assert "link" not in {entity for entity, _ in found}


@pytest.mark.parametrize("nvml", ["old-nvml"], indirect=True)
async def test_an_old_driver_gives_what_it_has(nvml, caplog):
    nvml.gpus[0].run(0, 77, 1 << 30)
    found = await survey("nvml", EVERYTHING, ["pcie_rx_bytes_per_second"], gpus=0)
    values = found["gpu", "0"][1]
    assert values["pcie_rx_bytes_per_second"] == 2_560_000.0
    assert values["memory_used_percent"] == pytest.approx(100 * 10752 / 81559)
    assert values.keys().isdisjoint({"memory_reserved_bytes", "mig_enabled", "sm_active_percent"})
    assert found["process", "/77"][1]["process_memory_bytes"] == 1 << 30
    assert "could not be read" not in caplog.text


async def test_a_call_that_sleeps_holds_up_no_poll(nvml):
    gpu = nvml.gpus[0].geforce()
    gpu.pcie_sleeps.value = 1
    name = "pcie_tx_bytes_per_second"
    async with gpustream.connect("nvml") as gpus, gpus.watch(name, gpus=0, interval=0.2) as watch:
        await until(lambda: len(watch.since()) > 4)
        assert [sample.values for sample in watch.since()][:5] == [{"up": 1}] * 5
        assert gpu.pcie_sleeps.calls == 1
        gpu.pcie_sleeps.value = 0
        await until(lambda: name in watch.latest()[0].values)


async def test_gpm_makes_the_call_that_sleeps_needless(nvml):
    await survey("nvml", "profiling", NVIDIA_PROFILING)
    assert nvml.gpus[0].pcie_sleeps.calls == 0


async def test_each_profiling_field_is_gap_free_at_its_own_pace(nvml):
    gpu = nvml.gpus[0]
    async with (
        gpustream.connect("nvml") as gpus,
        gpus.watch("sm_active_percent", gpus=0, interval=0.2) as fast,
        gpus.watch("dram_active_percent", gpus=0, interval=0.45),
    ):
        assert fast.since()[0].values == {"up": 1}, "one sample has no span"
        await until(lambda: gpu.metric(10).calls > 3)
    assert gpu.metric(2).calls > gpu.metric(10).calls
    assert (gpu.gpm_gaps.calls, gpu.gpm_too_soon.calls) == (0, 0)
    assert nvml.node.gpm_buffers.value <= 3


async def test_a_watch_that_joins_takes_no_span_from_another(nvml):
    name = "sm_active_percent"
    # The first watch's second poll must not be on its way when the calls are counted.
    async with gpustream.connect("nvml") as gpus, gpus.watch(name, gpus=0, interval=30) as watch:
        async with gpus.watch("up", gpus=0, interval=0.1) as clock:
            await until(lambda: len(clock.since()) > 3)
        async with gpus.watch(name, gpus=0, interval=60):
            assert nvml.gpus[0].gpm_sample.calls == len(watch.since())


async def test_what_fails_on_an_instance_is_named(nvml, caplog):
    nvml.gpus[0].with_mig().add_instance(0, 2, "3g.40gb", 40).gpm_sample.code = codes.UNKNOWN
    await survey("nvml", ["memory_used_bytes", "sm_active_percent"], gpus=0)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [
        "nvml: could not be read from GPU 0: sm_active_percent"
    ]


async def test_nonsense_about_a_link_does_not_take_its_gpu_down(nvml):
    nvml.gpus[0].field(161).type = 99
    found = await survey("nvml", ["power_watts", "links"], polls=1, gpus=0)
    gpu, *links = (values for _, values in found.values())
    assert gpu == {"up": 1, "power_watts": 612.437}
    assert links and all("link_active" in one and "link_replay_errors" not in one for one in links)


async def test_a_profiling_value_that_is_no_number_is_absent(nvml):
    gpu = nvml.gpus[0]
    gpu.metric(2).value, gpu.metric(3).code = 2**64 - 1, codes.NOT_SUPPORTED
    gpu.metric(5).value, gpu.metric(10).value = 100_400, 9_000_000
    values = (await survey("nvml", "profiling", ["fp32_active_percent"], gpus=0))["gpu", "0"][1]
    absent = {"sm_active_percent", "sm_occupancy_percent", "dram_active_percent"}
    assert values.keys() == {"up", *SETS["profiling"]} - absent
    assert values["tensor_active_percent"] == 100.0


async def test_profiling_has_a_least_interval(nvml):
    async with gpustream.connect("nvml") as gpus:
        with pytest.raises(ValueError, match="at least 200ms"):
            gpus.watch("all", interval=0.1)


async def test_mig_instances_have_what_their_gpu_cannot_report(nvml):
    gpu = nvml.gpus[0].with_mig()
    gpu.add_instance(0, 2, "3g.40gb", 40)
    gpu.add_instance(4, 9, "1g.10gb", 10).run(0, 77, 1 << 30)
    found = await survey("nvml", ["default", "sm_active_percent", "processes"], gpus=0)
    parent = found["gpu", "0"][1]
    assert parent.keys().isdisjoint({"gpu_util_percent", "memory_used_bytes"})
    assert parent["power_watts"] == 612.437
    tags, values = found["mig", "7"]
    assert values == {
        "up": 1,
        "memory_total_bytes": 10_737_418_240,
        "memory_used_bytes": 2_684_354_560,
        "memory_free_bytes": 8_053_063_680,
        "sm_active_percent": 59.0,
    }
    assert (tags["parent"], tags["profile"], tags["index"]) == (codes.uuid(0), "1g.10gb", "0")
    assert (tags["gpu_instance_id"], tags["compute_instance_id"]) == ("9", "0")
    assert found["mig", "3"][1]["sm_active_percent"] == 52.0
    assert found["process", "7/77"][0]["parent"] == tags["id"]


async def test_compute_instances_do_not_count_their_shared_memory_twice(nvml):
    gpu = nvml.gpus[0].with_mig()
    for slot in range(2):
        gpu.add_instance(slot, 2, "1c.3g.40gb", 40, compute_instance=slot)
    found = await survey("nvml", "memory_total_bytes", polls=1, gpus=0)
    assert [values for (entity, _), (_, values) in found.items() if entity == "mig"] == [
        {"up": 1, "memory_total_bytes": 40 << 30},
        {"up": 1},
    ]


async def test_mig_instances_come_and_go(nvml):
    gpu, fields = nvml.gpus[0], ["memory_total_bytes", "sm_active_percent"]
    async with gpustream.connect("nvml") as gpus, gpus.watch(fields, gpus=0, interval=0.2) as watch:
        gpu.with_mig().refuse("gpm_sample")
        calls = gpu.memory_total.calls
        await until(lambda: gpu.memory_total.calls > calls + 3)
        buffers = nvml.node.gpm_buffers.value
        instance = gpu.add_instance(0, 2, "3g.40gb", 40)
        await until(lambda: [len(sample.values) for sample in of(watch, "mig")] == [3])
        instance.gpu_instance.value = 0
        await until(lambda: not of(watch, "mig"))
        assert nvml.node.gpm_buffers.value == buffers
        gpu.add_instance(0, 7, "1g.10gb", 10)
        [again] = await until(lambda: of(watch, "mig"))
        assert (again.tags["profile"], again.values[fields[0]]) == ("1g.10gb", 10 << 30)
        gpu.every_call.code = codes.GPU_LOST
        await until(lambda: [sample.values for sample in watch.latest()] == [{"up": 0}])


async def test_processes_come_and_go_with_their_names_and_users(nvml, procfs):
    gpu = nvml.gpus[0]
    procfs(77, b"train\x1b[2J\xff", uid=os.getuid())
    procfs(78, b"Xorg", uid=3_999_999)
    gpu.run(0, 77, 3 << 30, load=40, graphics=2)
    async with gpustream.connect("nvml") as gpus, gpus.watch("processes", interval=0.02) as watch:
        me = pwd.getpwuid(os.getuid()).pw_name
        await until(lambda: of(watch, "process")[0].tags["user"] == me)
        gpu.run(1, 78, 1 << 20, graphics=1)
        await until(lambda: [len(sample.values) for sample in of(watch, "process")] == [4, 4])
        by_pid = {sample.tags["process_id"]: sample for sample in of(watch, "process")}
        gpu.run(0, 0, 0)
        await until(lambda: len(of(watch, "process")) == 1)
    assert by_pid["77"].tags["process_name"] == "train\x1b[2J\\xff"
    assert by_pid["77"].values == {"up": 1, "process_memory_bytes": 3 << 30} | PROCESS
    assert (by_pid["78"].tags["user"], by_pid["78"].values["process_util_percent"]) == (
        "3999999",
        0,
    )


async def test_an_idle_process_reads_zero_only_once_the_driver_has_had_time_to_look(nvml):
    nvml.gpus[0].run(0, 77, 1 << 30)
    async with gpustream.connect("nvml") as gpus, gpus.watch("processes", interval=0.05) as watch:
        first = next(sample for sample in watch.since() if sample.tags["entity"] == "process")
        assert "process_util_percent" not in first.values
        await until(lambda: of(watch, "process")[0].values.get("process_util_percent") == 0)


async def test_in_a_container_no_process_gets_anothers_name_or_a_false_zero(nvml, procfs):
    gpu = nvml.gpus[0]
    stranger = procfs(77, b"bash")
    (stranger.parent / "2/comm").write_text("sh\n")
    (procfs(78, b"train") / "fd/5").symlink_to("/dev/nvidia0")
    gpu.run(0, 77, 1 << 30, load=40)
    gpu.run(1, 78, 1 << 30, load=40)
    gpu.process_use.value = 10_000
    found = await survey("nvml", "processes", gpus=0)
    assert "process_name" not in found["process", "/77"][0]
    assert found["process", "/78"][0]["process_name"] == "train"
    assert found["process", "/78"][1] == {"up": 1, "process_memory_bytes": 1 << 30}
