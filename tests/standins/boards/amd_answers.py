"""Works out amdsmi's raw answers, in the form that `amdsmi_calls` describes, from a GPU's state.

The library takes activity, power, energy, clocks and link states from the metrics table, so those
calls agree with the table and fail with it. While a GPU sleeps or resets, the kernel fails reads of
its sensors with EPERM, or EBUSY in newer kernels. The library turns those into "not supported" and
"busy" (ErrnoToRsmiStatus in rocm_smi). That names and memory use can still be read then is inferred
from their sysfs files, which do not ask the GPU.
"""

from collections import Counter
from dataclasses import dataclass, field

from tests.standins.boards.amd_profiles import Board, Load
from tests.standins.boards.node import pcie_link
from tests.standins.sysfs import GIGATRANSFERS

REFUSED, INVALID, API_FAILED, CORRUPT_EEPROM = (2, None), (1, None), (7, None), (56, None)
RESERVED, PENDING = 0, 1
_UNSET = 0xFFFF
_LINK_DISABLED = 2
# These are bits of indep_throttle_status, from amdgpu_smu.h.
_POWER_THROTTLER, _HOTSPOT_THROTTLER = 1 << 0, 1 << 36


@dataclass
class State:
    """What is true of one GPU."""

    board: Board
    load: Load
    extra_watts: int = 0
    is_capped: bool = False
    is_hot: bool = False
    is_booting: bool = False
    is_energy_stuck: bool = False
    joules: float = 250_000
    link_kb: float = 0
    seconds: Counter = field(default_factory=Counter)
    """The time spent in "all", "capped" and "hot"."""
    width_limit: int | None = None
    generation_limit: int | None = None
    replays: int = 0
    failed_links: set = field(default_factory=set)
    errors: Counter = field(default_factory=Counter)
    """Counts by block ("memory" or "xgmi") and member of amdsmi_error_count_t."""
    bad_pages: list = field(default_factory=list)
    is_eeprom_corrupt: bool = False
    sensor_code: int = 0
    """What reads of the sensors fail with."""

    pcie_link = property(pcie_link)

    @property
    def watts(self):
        return self.load.watts + self.extra_watts


def _answer(value):
    return REFUSED if value is None else (0, value)


def all_answers(state):
    board = state.board
    return {
        "amdsmi_get_gpu_driver_info": (0, {"driver_version": board.driver}),
        "amdsmi_get_gpu_vbios_info": (0, {"version": board.vbios}),
        "amdsmi_get_gpu_compute_partition": (0, "SPX") if board.is_mi300 else REFUSED,
        "amdsmi_get_gpu_memory_partition": (0, "NPS1") if board.is_mi300 else REFUSED,
        "amdsmi_get_gpu_memory_total 0": (0, board.memory_bytes),
        "amdsmi_get_gpu_memory_usage 0": (0, state.load.used_bytes),
        "amdsmi_get_gpu_process_list": (0, []),
        "amdsmi_init_gpu_event_notification": (0, None),
        "amdsmi_gpu_xgmi_error_status": INVALID if board.is_mi300 else REFUSED,
        **_memory_health(state),
        **moving_answers(state),
    }


def _memory_health(state):
    board = state.board
    if not board.ecc_blocks:
        # The total succeeds with zeros where no block has ECC.
        return {"amdsmi_get_gpu_ecc_enabled": API_FAILED, "amdsmi_get_gpu_total_ecc_count": (0, {})}

    def counts(*blocks):
        members = ("correctable_count", "uncorrectable_count")
        return 0, {name: sum(state.errors[block, name] for block in blocks) for name in members}

    pages = [
        {"page_address": 0x1000 + number, "page_size": 4096, "status": status}
        for number, status in enumerate(state.bad_pages)
    ]
    return {
        "amdsmi_get_gpu_ecc_enabled": (0, board.ecc_blocks),
        "amdsmi_get_gpu_ecc_count 1": counts("memory"),
        "amdsmi_get_gpu_ecc_count 128": counts("xgmi"),
        "amdsmi_get_gpu_ecc_count": counts(),
        "amdsmi_get_gpu_total_ecc_count": counts("memory", "xgmi"),
        "amdsmi_get_gpu_bad_page_info": (0, pages),
        "amdsmi_get_gpu_bad_page_threshold": (0, board.bad_page_limit),
        "amdsmi_gpu_validate_ras_eeprom": CORRUPT_EEPROM if state.is_eeprom_corrupt else (0, None),
    }


def _metrics_table(state):
    board, load = state.board, state.load
    width, generation = state.pcie_link
    table = {
        "common_header__format_revision": 1,
        "common_header__content_revision": 7 if board.is_mi300 else 3,
        "average_gfx_activity": load.util,
        "average_umc_activity": load.memory_util,
        "temperature_hotspot": board.critical_celsius if state.is_hot else load.hotspot_celsius,
        "temperature_mem": load.memory_celsius,
        "current_gfxclk": load.gfx_mhz // (2 if state.is_hot else 1),
        "current_uclk": load.memory_mhz,
        "pcie_link_width": width,
        "pcie_link_speed": round(10 * GIGATRANSFERS[generation]),
        "system_clock_counter": round(1e9 * state.seconds["all"]),
    }
    if board.energy:
        table["energy_accumulator"] = int(state.joules * 65536)
    if not board.is_mi300:
        throttlers = _POWER_THROTTLER * state.is_capped | _HOTSPOT_THROTTLER * state.is_hot
        return table | {
            "temperature_edge": load.edge_celsius,
            "average_socket_power": state.watts,
            "average_mm_activity": 0,
            "throttle_status": int(bool(throttlers)),
            "indep_throttle_status": throttlers,
        }
    down = board.links if state.is_booting else state.failed_links
    traffic = [int(state.link_kb) * (port in board.links) for port in range(8)]
    return table | {
        "current_socket_power": state.watts,
        "current_gfxclks": [table["current_gfxclk"]] * 8,
        "vcn_activity": [0] * 4,
        "vram_max_bandwidth": 5300,
        "throttle_status": 0,
        "accumulation_counter": round(1000 * state.seconds["all"]),
        "ppt_residency_acc": round(1000 * state.seconds["capped"]),
        "socket_thm_residency_acc": round(1000 * state.seconds["hot"]),
        "prochot_residency_acc": 0,
        "vr_thm_residency_acc": 0,
        "hbm_thm_residency_acc": 0,
        "pcie_bandwidth_inst": 18 + load.util,
        "pcie_replay_count_acc": state.replays,
        "pcie_replay_rover_count_acc": 0,
        "pcie_l0_to_recov_count_acc": 0,
        "num_partition": 1,
        "xcp_stats__0__gfx_busy_inst": [load.util] * 8,
        "xgmi_read_data_acc": traffic,
        "xgmi_write_data_acc": traffic,
        "xgmi_link_status": [
            int(port not in down) if port in board.links else _UNSET for port in range(8)
        ],
    }


def moving_answers(state):
    """Return the answers that come from the GPU's sensors, which change as time passes."""
    board, load, table = state.board, state.load, _metrics_table(state)
    width, generation = state.pcie_link
    cap = 1_000_000 * board.limit_watts
    power = "current_socket_power" if board.is_mi300 else "average_socket_power"
    activity = {"gfx_activity": load.util, "umc_activity": load.memory_util}
    pcie = {
        "pcie_static__max_pcie_width": 16,
        "pcie_static__max_pcie_speed": round(1000 * GIGATRANSFERS[board.generation]),
        "pcie_static__pcie_interface_version": board.generation,
        "pcie_static__slot_type": 1 if board.is_mi300 else 0,
        "pcie_metric__pcie_width": width,
        "pcie_metric__pcie_speed": round(1000 * GIGATRANSFERS[generation]),
    }
    if board.is_mi300:
        pcie["pcie_metric__pcie_replay_count"] = state.replays
    ports = table.get("xgmi_link_status")
    links = ports and {
        "total_links": 8,
        "status": [_LINK_DISABLED if port == _UNSET else port for port in ports],
    }
    answers = {
        "amdsmi_get_gpu_metrics_info": (0, table),
        "amdsmi_get_gpu_activity": (0, activity | {"mm_activity": _UNSET * board.is_mi300}),
        "amdsmi_get_power_info": (0, {power: state.watts, "power_limit": cap}),
        "amdsmi_get_power_cap_info": (0, {"power_cap": cap, "default_power_cap": cap}),
        "amdsmi_get_energy_count": _answer(table.get("energy_accumulator")),
        "amdsmi_get_pcie_info": (0, pcie),
        "amdsmi_get_temp_metric 0 0": _answer(load.edge_celsius),
        "amdsmi_get_temp_metric 1 0": (0, table["temperature_hotspot"]),
        "amdsmi_get_temp_metric 2 0": (0, load.memory_celsius),
        "amdsmi_get_temp_metric 0 5": _answer(load.edge_celsius and board.critical_celsius),
        "amdsmi_get_temp_metric 1 5": (0, board.critical_celsius),
        "amdsmi_get_clock_info 0": (0, {"clk": table["current_gfxclk"]}),
        "amdsmi_get_clock_info 4": (0, {"clk": load.memory_mhz}),
        "amdsmi_get_gpu_fan_speed": _answer(load.fan),
        "amdsmi_get_gpu_fan_speed_max": REFUSED if load.fan is None else (0, 255),
        "amdsmi_get_gpu_xgmi_link_status": _answer(links),
    }
    return dict.fromkeys(answers, (state.sensor_code, None)) if state.sensor_code else answers
