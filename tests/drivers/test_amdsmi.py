"""The real amdsmi wrapper, in the real driver process, over the C stand-in."""

import ctypes
import shutil
from pathlib import Path

import pytest

import gpustream
from tests.drivers.expected import COMMON, MI250_SECOND_DIE, MI300
from tests.standins import amdsmi as codes
from tests.support.agent import driver_processes
from tests.support.waiting import until

pytestmark = pytest.mark.parametrize("amd", ["6.4", "7.0"], indirect=True)

# With these, no field needs two readings or a least interval.
FIELDS = ("default", "power_instant_watts")


async def read(driver="amdsmi"):
    async with gpustream.connect(driver) as gpus, gpus.watch(FIELDS, interval=3600) as watch:
        return watch.latest()


async def test_mi300(amd, monkeypatch):
    # A driver process that is slow to exit would be killed before it had shut the library down.
    monkeypatch.setattr("gpustream.drivers.process.GRACE_SECONDS", 60)
    gpu = amd.add().mi300()
    [sample] = await read()
    assert sample.values == MI300
    assert {tag: sample.tags[tag] for tag in ("id", "vendor", "model", "pci")} == {
        "id": "a1ff74a1-0000-1000-80e9-00000000001a",
        "vendor": "amd",
        "model": "AMD Instinct MI300X",
        "pci": "0000:1a:00.0",
    }
    assert gpu.metrics.calls == 1
    assert gpu.ecc_blocks.calls == 2, "the first walk over the blocks is confirmed by a second"
    assert gpu.xgmi_status.calls == 0, "reading it would clear it"
    assert amd.node.shut_down.calls == 1


async def test_mi250_counts_power_on_its_first_die_only(amd):
    amd.add().mi250(0xC1, "c1ff740c-0000-1000-8000-0000000000c1")
    amd.add().mi250(0xC6, "c6ff740c-0000-1000-8000-0000000000c6", second_die=True)
    first, second = await read()
    assert second.values == MI250_SECOND_DIE
    assert first.values == MI250_SECOND_DIE | {
        "power_watts": 94.0,
        "power_limit_watts": 560.0,
        "energy_joules": 1000.0,
    }


async def test_radeon_has_no_ecc_and_no_trustworthy_throttle_bits(amd, caplog):
    amd.add().radeon()
    [sample] = await read()
    assert "could not be read" not in caplog.text
    assert sample.values == COMMON | {"temperature_celsius": 39.0, "power_watts": 28.0}


async def test_zero_ecc_errors_count_where_ecc_is_on(amd):
    gpu = amd.add().mi300()
    for block in ("memory_ecc", "xgmi_ecc"):
        gpu.set(block, "amdsmi_error_count_t")
    [sample] = await read()
    assert sample.values["ecc_uncorrectable_errors"] == 0


@pytest.mark.parametrize("code", [codes.NOT_SUPPORTED, codes.FILE_ERROR])
async def test_an_ecc_block_that_fails_makes_the_total_absent_and_not_lower(amd, code):
    gpu = amd.add().mi300()
    async with gpustream.connect("amdsmi") as gpus, gpus.watch(interval=0.01) as watch:
        gpu.memory_ecc.code = code
        await until(lambda: watch.latest()[0].values.get("ecc_uncorrectable_errors") != 2)
        gpu.memory_ecc.code = 0
        await until(lambda: watch.latest()[0].values.get("ecc_uncorrectable_errors") == 2)
    assert {s.values.get("ecc_uncorrectable_errors") for s in watch.since()} == {2, None}


async def test_nor_is_it_lower_when_the_memory_block_fails_from_the_start(amd):
    amd.add().mi300().memory_ecc.code = codes.NOT_SUPPORTED
    [sample] = await read()
    assert sample.values["up"] and "ecc_uncorrectable_errors" not in sample.values


async def test_a_field_that_needs_permission_is_named(amd, caplog):
    amd.add().mi300().bad_pages.code = codes.NO_PERMISSION
    [sample] = await read()
    assert sample.values.keys() == MI300.keys() - {"retired_pages", "page_retirement_pending"}
    assert "permission denied on GPU 0: retired_pages" in caplog.text


async def test_gpus_that_share_a_uuid_go_by_their_addresses(amd):
    for bus in (0xC1, 0xC6):
        amd.add().mi250(bus, "00ff740c-0000-1000-8000-000000000000")
    assert [sample.tags["id"] for sample in await read()] == ["0000:c1:00.0", "0000:c6:00.0"]


@pytest.mark.parametrize("function", [0, 1])
async def test_a_partitioned_mi300_is_one_gpu(amd, function):
    amd.add().mi300().partition.answer(b"DPX\0")
    amd.add().mi300(function=function)
    amd.add().mi300(bus=0x2A, uuid="another")
    partitioned, whole, *partitions = await read()
    assert [sample.tags["partition_id"] for sample in partitions] == ["0", "1"]
    assert partitioned.values == {k: v for k, v in MI300.items() if not k.endswith("_bytes")}
    assert (whole.tags["index"], whole.values) == ("1", MI300)


async def test_whole_gpus_on_two_functions_of_one_slot_stay_apart(amd):
    for function in range(2):
        amd.add().mi300(uuid=f"guest{function}", function=function)
    assert [sample.values for sample in await read()] == [MI300, MI300]


@pytest.mark.parametrize(
    ("bits", "reasons"), [(1 << 0, 0x4), (1 << 16, 0x4), (1 << 34, 0x20), (1 << 44 | 2, 0xC)]
)
async def test_mi200_throttle_bits(amd, bits, reasons):
    amd.add().mi250(0xC1, "c1").table(indep_throttle_status=bits)
    [sample] = await read()
    assert sample.values["clock_event_reasons"] == reasons


async def test_mi300_throttling_comes_from_the_counters_that_grew(amd):
    gpu = amd.add().mi300()
    causes = ("ppt", "prochot", "socket_thm", "vr_thm", "hbm_thm")
    gpu.table(accumulation_counter=1000, **{f"{cause}_residency_acc": 50 for cause in causes})
    async with gpustream.connect("amdsmi") as gpus, gpus.watch(interval=0.01) as watch:
        gpu.table(accumulation_counter=2000, ppt_residency_acc=60, hbm_thm_residency_acc=51)
        await until(lambda: any("clock_event_reasons" in s.values for s in watch.since()))
        gpu.table(accumulation_counter=3000)
        await until(lambda: any(s.values.get("clock_event_reasons") == 0 for s in watch.since()))
        seen = [s.values.get("clock_event_reasons") for s in watch.since()]
    assert seen[0] is None
    assert [reasons for reasons in seen if reasons is not None] == [0x24, 0]


def single_calls(gpu):
    gpu.set("activity", "amdsmi_engine_usage_t", gfx_activity=12, umc_activity=0xFFFF)
    gpu.set("power", "amdsmi_power_info_t", 0xFF, average_socket_power=1500)
    gpu.set("gfx_clock", "amdsmi_clk_info_t", clk=1700)
    gpu.set("memory_clock", "amdsmi_clk_info_t", clk=65535)
    gpu.hotspot.answer(ctypes.c_int64(52))
    memory = {name: value for name, value in COMMON.items() if name.endswith("_bytes")}
    values = {"gpu_util_percent": 12.0, "temperature_celsius": 52.0, "sm_clock_mhz": 1700}
    return {"up": 1, "pcie_link_max_width": 16} | memory | values


@pytest.mark.parametrize("code", [codes.NOT_SUPPORTED, codes.UNEXPECTED_DATA])
async def test_a_board_without_a_metrics_table_is_read_call_by_call(amd, code):
    gpu = amd.add().radeon()
    gpu.metrics.code = code
    expected = single_calls(gpu) | {"power_watts": 1500.0}
    [sample] = await read()
    assert sample.values == expected


async def test_an_integrated_radeon_gives_no_milliwatts_as_watts(amd):
    gpu = amd.add().radeon()
    gpu.table(common_header__format_revision=2, average_socket_power=1500)
    expected = single_calls(gpu)
    [sample] = await read()
    assert sample.values == expected


@pytest.mark.parametrize("dead", [("metrics",), ("metrics", "uuid", "asic")])
async def test_nor_when_it_was_dead_at_the_start(amd, dead):
    gpu = amd.add().radeon()
    gpu.table(common_header__format_revision=2, average_socket_power=1500)
    for call in dead:
        getattr(gpu, call).code = codes.API_FAILED
    async with gpustream.connect("amdsmi") as gpus, gpus.watch(FIELDS, interval=0.01) as watch:
        # The GPU stays dead until it has every answer, as a field refused thrice is left alone.
        gpu.every_call.code = codes.API_FAILED
        for call in dead:
            getattr(gpu, call).code = 0
        expected = single_calls(gpu)
        gpu.every_call.code = 0
        await until(lambda: [sample.values for sample in watch.latest()] == [expected])
        assert watch.latest()[0].tags["id"] == "00ff744c-0000-1000-8000-000000000003"


async def test_a_gpu_that_is_read_without_a_uuid_keeps_its_address_as_its_id(amd):
    gpu = amd.add().mi300()
    gpu.uuid.code = codes.API_FAILED
    async with gpustream.connect("amdsmi") as gpus, gpus.watch(interval=0.01) as watch:
        gpu.uuid.code = 0
        driver_processes()[0].kill()
        await until(lambda: amd.node.init.calls == 2 and watch.latest()[0].values["up"])
    assert {sample.tags["id"] for sample in watch.since()} == {"0000:1a:00.0"}


@pytest.mark.parametrize("code", [codes.NOT_SUPPORTED, codes.FILE_ERROR, codes.NO_DRIVER])
async def test_a_gpu_in_reset_is_down_and_comes_back_whole(amd, code):
    gpu = amd.add().mi300()
    amd.add().radeon()
    async with gpustream.connect("amdsmi") as gpus, gpus.watch(FIELDS, interval=0.01) as watch:
        gpu.every_call.code = code
        await until(lambda: sum(s.values == {"up": 0} for s in watch.since()) > 5)
        assert watch.latest()[1].values["up"] == 1
        gpu.every_call.code = 0
        await until(lambda: watch.latest()[0].values == MI300)


async def test_a_call_that_blocks(amd):
    gpu = amd.add().mi300()
    amd.add().radeon()
    async with gpustream.connect("amdsmi") as gpus, gpus.watch(interval=0.05) as watch:
        gpu.blocked.code = 1
        await until(lambda: watch.latest()[0].values == {"up": 0})
        assert watch.latest()[1].values["up"] == 1


async def test_auto_finds_both_vendors(amd, nvml):
    amd.add().radeon()
    assert [sample.tags["vendor"] for sample in await read("auto")] == ["nvidia"] * 3 + ["amd"]


async def test_auto_carries_on_with_one_vendor_and_says_so(amd, nvml, caplog):
    amd.node.init.code = codes.NO_DRIVER
    assert len(await read("auto")) == 3
    assert "amdsmi: the amdgpu driver is not loaded; its GPUs are not watched" in caplog.text


@pytest.mark.skipif(Path("/sys/module/amdgpu").exists(), reason="this node has an AMD GPU")
async def test_auto_says_nothing_of_a_vendor_that_is_not_installed(amd, nvml, caplog, monkeypatch):
    monkeypatch.delenv("ROCM_HOME")
    assert len(await read("auto")) == 3
    assert "amdsmi" not in caplog.text


@pytest.fixture
def rocm(amd, tmp_path, monkeypatch):
    """A ROCm 6.3 folder of the test's own."""
    folder = shutil.copytree(amd.environment["ROCM_HOME"], tmp_path / "rocm")
    (folder / ".info").mkdir()
    (folder / ".info/version").write_text("6.3.3-74\n")
    monkeypatch.setenv("ROCM_HOME", str(folder))
    amd.add().mi300()
    return folder


async def test_rocms_own_wrapper_is_preferred(rocm):
    shutil.copytree(codes.wrapper_folder(), rocm / "share/amd_smi/amdsmi")
    async with gpustream.connect("amdsmi") as gpus:
        assert f"in {rocm}/share/amd_smi/amdsmi" in gpus.engines[0].versions


async def test_a_wrapper_for_another_rocm_is_refused(rocm):
    with pytest.raises(gpustream.DriverUnavailable, match=r"of ROCm 6\.3\.3-74.*wrong values"):
        await read()


async def test_so_is_one_that_imports_cleanly_beside_another_library(amd, tmp_path, monkeypatch):
    codes.build(tmp_path / "other", codes.wrapper_folder(), version=(24, 7))
    monkeypatch.setenv("ROCM_HOME", str(tmp_path / "other"))
    said = r"wrapper is (6\.4\.4|7\.0\.2) but the library is 24\.7\.0, .*wrong values"
    with pytest.raises(gpustream.DriverUnavailable, match=said):
        await read()
    assert amd.node.init.calls == 0


async def test_a_library_that_lacks_a_symbol_is_explained(rocm):
    library = rocm / "lib/libamd_smi.so"
    codes.compile_library(library, "amdsmi.c")
    said = r"wrapper is [67]\.\d\.\d but the library is 2[56]\.\d.*does not fit.*undefined symbol"
    with pytest.raises(gpustream.DriverUnavailable, match=said):
        await read()


async def test_a_missing_library_is_explained_and_prints_nothing(rocm, capfd):
    (rocm / "lib/libamd_smi.so").unlink()
    with pytest.raises(gpustream.DriverUnavailable, match=r"libamd_smi\.so was not found"):
        await read()
    assert capfd.readouterr() == ("", "")
