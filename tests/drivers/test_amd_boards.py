"""Reads each AMD board through the real amdsmi wrapper, and compares it with its sources."""

import importlib

import pytest

from tests.standins import amdsmi as codes
from tests.standins.boards import CannotHappen


@pytest.fixture
def first_gpu(amd_node):
    """Make a node, and return its first GPU and a function that asks the wrapper about it."""

    def make(board, count=1):
        node = amd_node(board, count)
        smi = importlib.import_module("amdsmi")
        smi.amdsmi_init()

        def ask(name, *arguments):
            """Return a getter's result for the first GPU in the list, or its error code."""
            try:
                handle = smi.amdsmi_get_processor_handles()[0]
                return getattr(smi, f"amdsmi_get_{name}")(handle, *arguments)
            except smi.AmdSmiLibraryException as error:
                return error.get_error_code()

        return node.gpus[0], ask

    return make


# Bytes of memory, the cap, average and current power, and the edge and hotspot temperatures.
CAPTURED = {
    "mi300x": ("0000:26:00.0", 196592 << 20, 750, "N/A", 132, "N/A", 34),
    "mi100": ("0000:83:00.0", 34342961152, 290, 36, "N/A", 53, 55),
    "radeon": ("0000:07:00.0", 12868124672, 211, 6, "N/A", 45, 47),
}


@pytest.mark.parametrize("amd", ["7.0", "6.4"], indirect=True)
@pytest.mark.parametrize("board", CAPTURED)
def test_an_idle_board_reads_as_it_was_captured(amd, first_gpu, board):
    _, ask = first_gpu(board)
    table = ask("gpu_metrics_info")
    members = ("average_socket_power", "current_socket_power")
    members += ("temperature_edge", "temperature_hotspot")
    assert CAPTURED[board] == (
        ask("gpu_device_bdf"),
        ask("gpu_memory_total", importlib.import_module("amdsmi").AmdSmiMemoryType.VRAM),
        ask("power_cap_info")["power_cap"] / 1e6,
        *(table[member] for member in members),
    )


def test_an_mi300x_has_seven_links_and_an_unused_port(first_gpu):
    gpu, ask = first_gpu("mi300x", 8)
    assert "".join(ask("gpu_xgmi_link_status")["status"]) == "UUUUUUUX"
    gpu.links_down(2)
    assert "".join(ask("gpu_xgmi_link_status")["status"]) == "UUUUUDDX"
    assert ask("gpu_metrics_info")["xgmi_link_status"] == [1, 1, 1, 1, 1, 0, 0, "N/A"]


@pytest.mark.parametrize("code", [codes.NOT_SUPPORTED, codes.BUSY])
@pytest.mark.parametrize(
    ("board", "state", "status"),
    [("radeon", "asleep", "suspended\n"), ("mi300x", "resetting", "active\n")],
)
def test_only_sysfs_tells_sleep_from_a_reset(first_gpu, board, state, status, code):
    gpu, ask = first_gpu(board)
    file = gpu.node.sysfs.devices / gpu.address / "power/runtime_status"
    getattr(gpu, state)(code).node.advance(1)
    sensors = ("gpu_metrics_info", "gpu_activity", "power_info", "pcie_info")
    assert [ask(name) for name in sensors] == [code] * 4
    assert (file.read_text(), ask("gpu_device_uuid")) == (status, gpu.uuid)
    gpu.reset()
    assert (file.read_text(), ask("gpu_activity")["gfx_activity"]) == ("active\n", 0)


@pytest.mark.parametrize(("board", "watts", "joules"), [("mi300x", 750, 7500), ("mi100", 290, 0)])
def test_power_is_pinned_at_the_cap_and_energy_counts_unless_stuck(first_gpu, board, watts, joules):
    gpu, ask = first_gpu(board)
    gpu.at_power_cap()
    before = ask("energy_count")["energy_accumulator"]
    for _ in range(10):
        gpu.node.advance(1)
        assert watts in ask("power_info").values()
    assert ask("energy_count")["energy_accumulator"] - before == joules * 65536


def test_errors_and_bad_pages(first_gpu):
    gpu, ask = first_gpu("mi300x")
    assert ask("gpu_bad_page_info") == []
    gpu.corrected_errors(7).link_errors("uncorrectable", 2).bad_pages_at_limit()
    totals = ask("gpu_total_ecc_count")
    assert (totals["correctable_count"], totals["uncorrectable_count"]) == (7, 2)
    assert len(ask("gpu_bad_page_info")) == ask("gpu_bad_page_threshold")


@pytest.mark.parametrize(
    ("board", "fault"),
    [("mi300x", "asleep"), ("mi100", "links_down"), ("radeon", "bad_pages_at_limit")],
)
def test_a_board_reports_a_fault_that_it_cannot_show(amd_node, board, fault):
    with pytest.raises(CannotHappen, match=board):
        getattr(amd_node(board, 1).gpus[0], fault)()


def test_both_vendors_share_one_bus(first_gpu, nvidia_node):
    gpu, ask = first_gpu("mi300x", 2)
    devices = nvidia_node("t4").sysfs.devices
    gpu.unlist("vfio")
    assert ask("gpu_device_bdf") == "0000:46:00.0"
    vendors = [(path / "vendor").read_text() for path in devices.iterdir()]
    assert (vendors.count("0x1002\n"), vendors.count("0x10de\n")) == (2, 1)
