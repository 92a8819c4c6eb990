"""Says which of the amdsmi stand-in's slots answers which call, and applies a board's answers.

A board is plain data: a mapping from a question to `(return code, value)`. The question is the C
function's name, followed by the argument that selects a sensor or block, if it has one. The value
is a number, a text, a struct's members by name, or a list of such structs. In a member's name, `__`
steps into an inner struct. A member that is not given is all ones, as the real library leaves it,
in the structs of `_UNFILLED`, and otherwise 0.

To teach the stand-in a call, add a row here, its slot to amdsmi.py and a line to amdsmi.c.
"""

import ctypes

CALLS = {
    "amdsmi_get_gpu_device_uuid": ("uuid", str),
    "amdsmi_get_gpu_device_bdf": ("bdf", ctypes.c_uint64),
    "amdsmi_get_gpu_asic_info": ("asic", "amdsmi_asic_info_t"),
    "amdsmi_get_gpu_board_info": ("board_info", "amdsmi_board_info_t"),
    "amdsmi_get_gpu_driver_info": ("driver", "amdsmi_driver_info_t"),
    "amdsmi_get_gpu_vbios_info": ("vbios", "amdsmi_vbios_info_t"),
    "amdsmi_get_gpu_compute_partition": ("partition", str),
    "amdsmi_get_gpu_memory_partition": ("memory_partition", str),
    "amdsmi_get_gpu_memory_usage 0": ("used", ctypes.c_uint64),
    "amdsmi_get_gpu_memory_total 0": ("total", ctypes.c_uint64),
    "amdsmi_get_gpu_metrics_info": ("metrics", "amdsmi_gpu_metrics_t"),
    "amdsmi_get_gpu_activity": ("activity", "amdsmi_engine_usage_t"),
    "amdsmi_get_power_info": ("power", "amdsmi_power_info_t"),
    "amdsmi_get_power_cap_info": ("cap", "amdsmi_power_cap_info_t"),
    "amdsmi_get_energy_count": ("energy", ctypes.c_uint64),
    "amdsmi_get_pcie_info": ("pcie", "amdsmi_pcie_info_t"),
    "amdsmi_get_temp_metric 0 0": ("edge", ctypes.c_int64),
    "amdsmi_get_temp_metric 1 0": ("hotspot", ctypes.c_int64),
    "amdsmi_get_temp_metric 2 0": ("vram", ctypes.c_int64),
    "amdsmi_get_temp_metric 0 5": ("edge_critical", ctypes.c_int64),
    "amdsmi_get_temp_metric 1 5": ("hotspot_critical", ctypes.c_int64),
    "amdsmi_get_clock_info 0": ("gfx_clock", "amdsmi_clk_info_t"),
    "amdsmi_get_clock_info 4": ("memory_clock", "amdsmi_clk_info_t"),
    "amdsmi_get_gpu_fan_speed": ("fan", ctypes.c_int64),
    "amdsmi_get_gpu_fan_speed_max": ("fan_most", ctypes.c_uint64),
    "amdsmi_get_gpu_ecc_enabled": ("ecc_blocks", ctypes.c_uint64),
    "amdsmi_get_gpu_ecc_count 1": ("memory_ecc", "amdsmi_error_count_t"),
    "amdsmi_get_gpu_ecc_count 128": ("xgmi_ecc", "amdsmi_error_count_t"),
    "amdsmi_get_gpu_ecc_count": ("other_ecc", "amdsmi_error_count_t"),
    "amdsmi_get_gpu_total_ecc_count": ("total_ecc", "amdsmi_error_count_t"),
    "amdsmi_get_gpu_bad_page_info": ("pages", "amdsmi_retired_page_record_t"),
    "amdsmi_get_gpu_bad_page_threshold": ("page_limit", ctypes.c_uint32),
    "amdsmi_gpu_validate_ras_eeprom": ("eeprom", None),
    "amdsmi_gpu_xgmi_error_status": ("xgmi_status", ctypes.c_uint32),
    "amdsmi_get_gpu_xgmi_link_status": ("xgmi_links", "amdsmi_xgmi_link_status_t"),
    "amdsmi_get_gpu_process_list": ("processes", "amdsmi_proc_info_t"),
    "amdsmi_init_gpu_event_notification": ("listen", None),
}
_LENGTH_SLOTS = {"pages": "bad_pages", "processes": "process_count"}
_UNFILLED = {"metrics", "pcie", "power"}


def apply(handle, answers):
    """Give a handle these answers, and leave its others. An unknown call is a KeyError."""
    for question, (code, value) in answers.items():
        name, kind = CALLS[question]
        if code or kind is None:
            getattr(handle, _LENGTH_SLOTS.get(name, name)).code = code
        elif name in _LENGTH_SLOTS:
            handle.set_list(name, _LENGTH_SLOTS[name], kind, [_encoded(item) for item in value])
        elif kind is str:
            getattr(handle, name).answer(value.encode() + b"\0")
        elif isinstance(kind, str):
            handle.set(name, kind, 0xFF if name in _UNFILLED else 0, **_encoded(value))
        else:
            getattr(handle, name).answer(kind(value))


def _encoded(members):
    return {name: v.encode() if isinstance(v, str) else v for name, v in members.items()}
