"""Reads each NVIDIA board through the real pynvml, and compares it with its captures."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor

import pynvml as nv
import pytest

from tests.standins.boards import NVIDIA_BOARDS, CannotHappen
from tests.support.waiting import eventually

NA = "NotSupported"
ALL_LINKS = 0xFFFFFFFF
MEMBERS = {0: "dVal", 1: "uiVal", 3: "ullVal", 5: "siVal"}


def error_name(error):
    return type(error).__name__.removeprefix("NVMLError_")


def ask(name, *arguments):
    """Return a getter's result, or the name of its error."""
    try:
        return getattr(nv, f"nvmlDeviceGet{name}")(*arguments)
    except nv.NVMLError as error:
        return error_name(error)


def field(handle, number, scope=0):
    [entry] = nv.nvmlDeviceGetFieldValues(handle, [(number, scope)])
    if entry.nvmlReturn:
        return error_name(nv.NVMLError(entry.nvmlReturn))
    return getattr(entry.value, MEMBERS[entry.valueType])


def filled(name, handle, struct, *members):
    result = ask(name, handle, ctypes.byref(struct))
    return result or tuple(getattr(struct, member) for member in members)


def fabric(handle):
    struct = nv.c_nvmlGpuFabricInfo_v2_t()
    return filled("GpuFabricInfoV", handle, struct, "state", "status", "healthMask")


def fabric_summary(handle):
    return filled("GpuFabricInfoV", handle, nv.c_nvmlGpuFabricInfo_v3_t(), "healthSummary")


def sram_threshold(handle):
    struct = nv.c_nvmlEccSramErrorStatus_v1_t()
    return filled("SramEccErrorStatus", handle, struct, "bThresholdExceeded")


def links_up(handle):
    return [link for link in range(36) if ask("NvLinkState", handle, link) == 1]


def uuids():
    count = nv.nvmlDeviceGetCount()
    return [ask("UUID", nv.nvmlDeviceGetHandleByIndex(index)) for index in range(count)]


@pytest.fixture
def first_gpu(nvidia_node):
    """Make a node, and return its first GPU with the handle that pynvml has for it."""

    def make(board, count=1, **options):
        node = nvidia_node(board, count, **options)
        nv.nvmlInit()
        return node.gpus[0], nv.nvmlDeviceGetHandleByIndex(0)

    yield make
    nv.nvmlShutdown()


# As nvidia-smi printed them at idle: MiB, power and its limit, degrees and the margin, the memory's
# degrees, the slowdown threshold and its margin, the PCIe generation and width, and the fan.
CAPTURED = {
    "a100": (40960, 49.68, 400, 33, NA, 34, 89, NA, 4, 16, NA),
    "h100": (81559, 69.85, 700, 41, 46, 48, NA, -2, 5, 16, NA),
    "h100-mig": (81559, 71.27, 700, 42, 45, 48, NA, -2, 5, 16, NA),
    "h200": (143771, 77.67, 700, 28, 59, 32, NA, -2, 5, 16, NA),
    "h200-mig": (143771, 78.28, 700, 28, 59, 32, NA, -2, 5, 16, NA),
    "b200": (183359, 195.68, 1000, 39, 49, 39, NA, -3, 5, 16, NA),
    "gb200": (189471, 165.93, 1200, 27, 60, 27, NA, -2, 5, 16, NA),
    "l40s": (46068, 65.64, 350, 29, 59, NA, NA, -2, 4, 16, NA),
    "t4": (15360, 33.51, 70, 33, NA, NA, 93, NA, 3, 8, NA),
    "geforce": (16376, 25.92, 320, 43, NA, NA, 96, NA, 1, 16, 0),
}


@pytest.mark.parametrize("board", CAPTURED)
def test_an_idle_board_reads_as_it_was_captured(first_gpu, board):
    _, handle = first_gpu(board)
    assert CAPTURED[board] == (
        ask("MemoryInfo", handle, nv.nvmlMemory_v2).total >> 20,
        ask("PowerUsage", handle) / 1000,
        ask("EnforcedPowerLimit", handle) / 1000,
        ask("TemperatureV", handle, nv.NVML_TEMPERATURE_GPU),
        ask("MarginTemperature", handle),
        field(handle, nv.NVML_FI_DEV_MEMORY_TEMP),
        ask("TemperatureThreshold", handle, nv.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
        field(handle, nv.NVML_FI_DEV_TEMPERATURE_SLOWDOWN_TLIMIT),
        ask("CurrPcieLinkGeneration", handle),
        ask("CurrPcieLinkWidth", handle),
        ask("FanSpeed", handle),
    )
    assert ask("MaxPcieLinkWidth", handle) == 16


# Corrected errors, remapped rows, pending retirement, the SRAM threshold, pending repairs,
# unrepairable memory, and the fabric's state, status and health mask.
NO_ROWS, ABSENT = (0, 0, 0, 0), "FunctionNotFound"
CAPTURED_HEALTH = {
    "a100": (0, NO_ROWS, NA, (0,), ABSENT, ABSENT, NA),
    "h100": (0, NO_ROWS, NA, (0,), [0, 0], 0, (3, 0, 0)),
    "h200-mig": (0, NA, NA, (0,), [0, 0], 0, (3, 0, 0)),
    "h100-nvl": (0, NO_ROWS, NA, (0,), ABSENT, ABSENT, (0, 0, 0)),
    "b200": (0, NO_ROWS, NA, (0,), [0, 0], ABSENT, (3, 0, 0x80)),
    "gb200": (0, NO_ROWS, NA, (0,), [0, 0], 0, (3, 0, 0xAA)),
    "l40s": (0, NO_ROWS, NA, (0,), [0, 0], NA, NA),
    "t4": (0, NA, 0, NA, NA, NA, NA),
    "geforce": (NA, NA, NA, NA, [0, 0], NA, NA),
}


@pytest.mark.parametrize("board", CAPTURED_HEALTH)
def test_a_board_has_only_the_health_readings_of_its_kind(first_gpu, board):
    _, handle = first_gpu(board)
    assert CAPTURED_HEALTH[board] == (
        field(handle, nv.NVML_FI_DEV_ECC_SBE_VOL_TOTAL),
        ask("RemappedRows", handle),
        ask("RetiredPagesPendingStatus", handle),
        sram_threshold(handle),
        ask("RepairStatus", handle),
        ask("UnrepairableMemoryFlag_v1", handle),
        fabric(handle),
    )


@pytest.mark.parametrize(("board", "legacy"), [("a100", (0, 5)), ("h100", (NA, 0))])
def test_link_errors_before_blackwell_are_counted_per_link(first_gpu, board, legacy):
    gpu, handle = first_gpu(board)
    gpu.link_errors("replay", 5, link=4)
    assert [field(handle, nv.NVML_FI_DEV_NVLINK_ERROR_DL_REPLAY, n) for n in (3, 4)] == [0, 5]
    assert ask("NvLinkErrorCounter", handle, 4, nv.NVML_NVLINK_ERROR_DL_REPLAY) == 5
    assert legacy == (
        field(handle, nv.NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL),
        field(handle, nv.NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL),
    )
    assert field(handle, nv.NVML_FI_DEV_NVLINK_COUNT_RCV_ERRORS, ALL_LINKS) == NA


def test_blackwell_has_only_the_nvlink5_counters(first_gpu):
    gpu, handle = first_gpu("b200")
    gpu.link_errors("symbol", 5, link=4).link_errors("symbol", 2, link=17)
    symbols = nv.NVML_FI_DEV_NVLINK_COUNT_SYMBOL_ERRORS
    assert [field(handle, symbols, scope) for scope in (0, 4, ALL_LINKS)] == [0, 5, 7]
    assert field(handle, nv.NVML_FI_DEV_NVLINK_ERROR_DL_CRC) == NA
    assert ask("NvLinkErrorCounter", handle, 0, 0) == NA


@pytest.mark.parametrize(("board", "fails"), [("b200", False), ("gb200", True)])
def test_a_gb200_fails_a_call_that_mixes_ecc_with_nvlink5(first_gpu, board, fails):
    _, handle = first_gpu(board)
    assert (ask("FieldValues", handle, [3, (208, ALL_LINKS)]) == "Unknown") == fails
    assert (field(handle, 3), field(handle, 208, ALL_LINKS)) == (0, 0)


def test_the_unused_ports_of_a_bridged_card_are_down_and_refuse_their_counters(first_gpu):
    _, handle = first_gpu("h100-nvl")
    assert field(handle, nv.NVML_FI_DEV_NVLINK_LINK_COUNT) == 18
    assert links_up(handle) == [0, 1, 2, 3, 6, 7, 8, 9, 12, 13, 14, 15]
    assert [field(handle, 163, link) for link in (3, 4, 18)] == [0, NA, "InvalidArgument"]
    assert ask("NvLinkRemoteDeviceType", handle, 0) == nv.NVML_NVLINK_DEVICE_TYPE_GPU


def test_links_and_fabric_through_boot_failure_and_reset(first_gpu):
    gpu, handle = first_gpu("gb200")
    gpu.booting()
    assert (links_up(handle), fabric(handle)) == ([], (nv.NVML_GPU_FABRIC_STATE_NOT_STARTED, 0, 0))
    assert ask("UtilizationRates", handle).gpu == 100
    gpu.loaded().links_down(2).fabric_unhealthy()
    assert links_up(handle) == list(range(16))
    assert [field(handle, nv.NVML_FI_DEV_NVLINK_GET_STATE, link) for link in (15, 16)] == [1, 0]
    route = fabric(handle)[2] >> nv.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY & 3
    assert route == nv.NVML_GPU_FABRIC_HEALTH_MASK_ROUTE_UNHEALTHY_TRUE
    assert fabric_summary(handle) == (nv.NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY,)
    gpu.fabric_failed()
    assert fabric(handle) == (3, nv.NVML_ERROR_INSUFFICIENT_RESOURCES, 0)
    gpu.reset()
    assert (len(links_up(handle)), fabric(handle), fabric_summary(handle)) == (
        18,
        (3, 0, 170),
        (1,),
    )


def test_a_reset_clears_what_is_pending_and_leaves_worn_memory(first_gpu):
    gpu, handle = first_gpu("h200")
    gpu.uncorrectable_errors(12).remap_pending().repair_pending("tpc").needs_reset()
    gpu.remap_failed().sram_threshold_exceeded().unrepairable_memory().corrupt_inforom()

    def state():
        counts = [field(handle, number) for number in (4, 6, 230)]
        calls = [ask(name, handle) for name in ("RemappedRows", "RepairStatus")]
        return [*counts, *calls, ask("TemperatureV", handle, 0)]

    assert state() == [12, 12, 1, (0, 1, 1, 1), [0, 1], "ResetRequired"]
    gpu.fall_off_bus()
    assert ask("PowerUsage", handle) == "GpuIsLost"
    gpu.reset()
    assert state() == [0, 12, 0, (0, 1, 0, 1), [0, 0], 28]
    assert (sram_threshold(handle), ask("UnrepairableMemoryFlag_v1", handle)) == ((1,), 1)
    with pytest.raises(nv.NVMLError_CorruptedInforom):
        nv.nvmlDeviceValidateInforom(handle)


@pytest.mark.parametrize(
    ("board", "fault"),
    [
        ("t4", "remap_pending"),
        ("h100-mig", "remap_failed"),
        ("h100", "retirement_pending"),
        ("h100", "fabric_unhealthy"),
        ("a100", "fabric_failed"),
        ("h100-nvl-unbridged", "links_down"),
        ("geforce", "sram_threshold_exceeded"),
        ("b200", "unrepairable_memory"),
    ],
)
def test_a_board_reports_a_fault_that_it_cannot_show(nvidia_node, board, fault):
    with pytest.raises(CannotHappen, match=board):
        getattr(nvidia_node(board, 1).gpus[0], fault)()


def test_mig_instances_are_those_of_the_capture(first_gpu):
    gpu, handle = first_gpu("h200-mig", privileged=False)
    gpu.loaded()
    instances = [ask("MigDeviceHandleByIndex", handle, slot) for slot in range(6)]
    assert instances.pop() == "NotFound"
    assert [ask("GpuInstanceId", mig) for mig in instances] == [2, 2, 3, 9, 10]
    assert ask("Name", instances[1]) == "NVIDIA H200 MIG 2c.3g.71gb"
    assert ask("MemoryInfo", instances[2]).total == 33280 << 20
    assert (ask("UtilizationRates", handle), ask("MemoryInfo", handle)) == (NA, "NoPermission")
    assert links_up(handle) == []


def test_time_passes_only_when_the_test_says_so(first_gpu):
    gpu, handle = first_gpu("t4")
    gpu.at_power_cap()
    before = field(handle, 83), field(handle, 74)
    assert (field(handle, 83), field(handle, 74)) == before
    readings = set()
    for _ in range(10):
        gpu.node.advance(6)
        readings.add(ask("PowerUsage", handle))
    assert len(readings) > 5
    assert field(handle, 83) - before[0] == pytest.approx(70_000 * 60, rel=0.005)
    assert field(handle, 74) - before[1] == 60 * 10**9
    gpu.thermal_slowdown().node.advance(2)
    assert ask("CurrentClocksEventReasons", handle) & nv.nvmlClocksThrottleReasonHwThermalSlowdown
    assert (ask("TemperatureV", handle, 0), field(handle, 75)) == (93, 2 * 10**9)


def test_driver_545_marks_an_integer_as_a_double_and_lacks_newer_calls(first_gpu):
    _, handle = first_gpu("h100", driver="545.23.08")
    [entry] = nv.nvmlDeviceGetFieldValues(handle, [nv.NVML_FI_DEV_MEMORY_TEMP])
    assert (entry.valueType, entry.value.uiVal) == (nv.NVML_VALUE_TYPE_DOUBLE, 48)
    assert nv.nvmlSystemGetDriverVersion() == "545.23.08"
    assert (field(handle, 230), fabric(handle)) == (NA, ABSENT)


def test_the_bus_shows_gpus_that_the_library_does_not_list(first_gpu):
    gpu, handle = first_gpu("h100", count=8)
    node, before = gpu.node, uuids()
    assert ask("PciInfo", handle).busId == "00000000:53:00.0"
    for index, reason in enumerate(("container", "vfio", "unbound", "absent"), 1):
        node.gpus[index].unlist(reason)
    assert uuids() == [before[0], *before[5:]]

    def drivers(kind):
        devices = sorted(node.sysfs.devices.iterdir())
        links = [path / "driver" for path in devices if (path / "class").read_text() == f"{kind}\n"]
        return [link.resolve().name if link.exists() else None for link in links]

    assert drivers("0x030200") == ["nvidia", "nvidia", "vfio-pci", None, *["nvidia"] * 3]
    assert drivers("0x068000") == ["nvidia-nvswitch"] * 4
    node.gpus[4].replace()
    assert (len(uuids()), len(drivers("0x030200"))) == (5, 8)
    assert uuids()[1] not in before


def test_two_gb200s_share_a_serial_number(first_gpu):
    first_gpu("gb200", count=4)
    first, second, third, _ = (ask("Serial", nv.nvmlDeviceGetHandleByIndex(n)) for n in range(4))
    assert first == second != third


def gpm_sample(handle):
    nv.nvmlGpmSampleFree(nv.nvmlGpmSampleGet(handle, nv.nvmlGpmSampleAlloc()))


@pytest.mark.parametrize(
    ("call", "slot", "counter"),
    [
        (lambda handle: field(handle, 3), "batch", "batch_overlaps"),
        (gpm_sample, "gpm_sample", "gpm_overlaps"),
    ],
)
def test_calls_that_overlap_are_counted(first_gpu, call, slot, counter):
    gpu, handle = first_gpu("h100")
    slot, overlaps = getattr(gpu.row, slot), getattr(gpu.node.standin.node, counter)
    call(handle), call(handle)
    assert (slot.calls, overlaps.value) == (2, 0)
    gpu.row.blocked.value = 1
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(call, handle)
            eventually(lambda: slot.calls == 3)
            pool.submit(call, handle)
            eventually(lambda: slot.calls == 4)
        finally:
            gpu.row.blocked.value = 0
    assert overlaps.value == 1


def test_a_node_can_follow_the_real_clock(first_gpu):
    gpu, handle = first_gpu("l40s")
    before = ask("TotalEnergyConsumption", handle)
    gpu.node.real_time()
    eventually(lambda: ask("TotalEnergyConsumption", handle) > before)


def test_a_gpu_can_change_its_identity_and_its_link(first_gpu):
    gpu, handle = first_gpu("h100")
    gpu.identify(uuid="GPU-1", serial="2", model="Other", address="0008:19:00.0").pcie(4, 2)
    assert [ask(name, handle) for name in ("UUID", "Serial", "Name")] == ["GPU-1", "2", "Other"]
    assert ask("PciInfo", handle).busId == "00000008:19:00.0"
    assert (ask("CurrPcieLinkWidth", handle), ask("CurrPcieLinkGeneration", handle)) == (4, 2)
    devices = gpu.node.sysfs.devices
    assert (devices / "0008:19:00.0/current_link_speed").read_text() == "5.0 GT/s PCIe\n"
    assert not (devices / "0000:53:00.0").exists()


@pytest.mark.parametrize("board", NVIDIA_BOARDS)
def test_a_board_is_plain_data_that_another_gpu_can_load(nvidia_node, board):
    recording = json.dumps(nvidia_node(board, 1).loaded().gpus[0].answers())
    nvidia_node("h100", 1).gpus[0].row.load(json.loads(recording))
    nv.nvmlInit()
    handle = nv.nvmlDeviceGetHandleByIndex(0)
    profile = NVIDIA_BOARDS[board]
    assert (ask("Name", handle), links_up(handle)) == (profile.model, profile.links)
    assert ask("PowerUsage", handle) == round(1000 * profile.loaded.watts)
    nv.nvmlShutdown()
