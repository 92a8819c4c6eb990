"""Builds amdsmi.c for the installed wrapper, and fills it with boards as their drivers do."""

import ctypes
import importlib.util
import mmap
import os
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from tests.standins import amdsmi_calls, sysfs
from tests.standins.build import compile_library
from tests.support.waiting import eventually

NOT_SUPPORTED, API_FAILED, NO_PERMISSION, FILE_ERROR, NO_DRIVER = 2, 7, 10, 14, 34
INVALID, BUSY, UNEXPECTED_DATA, CORRUPT_EEPROM = 1, 30, 43, 56

_NAMES = [
    *("init", "shut_down", "count", "every_call", "blocked", "hidden", "uuid", "bdf", "asic"),
    *("metrics", "activity", "power", "cap", "pcie", "memory_ecc", "ecc_blocks", "other_ecc"),
    *("pages", "bad_pages", "processes", "process_count", "memory_partition", "page_limit"),
    *("eeprom", "fan", "fan_most", "driver", "vbios", "sleepers"),
    *("edge_critical", "hotspot_critical", "xgmi_links", "total_ecc", "energy"),
    *("partition", "used", "board_info", "listen", "event"),
    *("total", "xgmi_ecc", "xgmi_status", "edge", "hotspot", "vram", "gfx_clock", "memory_clock"),
]
_SLOT_BYTES = 8192


class Slot(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_uint64) for name in ("code", "size", "calls")),
        ("bytes", ctypes.c_ubyte * _SLOT_BYTES),
    ]

    def answer(self, value):
        data = bytes(value)
        ctypes.memmove(self.bytes, data, len(data))
        self.size, self.code = len(data), 0


def wrapper_folder():
    return Path(importlib.util.find_spec("amdsmi").origin).parent


def build(rocm, package=None, version=(26, 0)):
    """Makes `rocm` a ROCm folder for the wrapper in `package`, and returns that one's structs."""
    wrapper = (package or wrapper_folder()) / "amdsmi_wrapper.py"
    library = rocm / "lib"
    library.mkdir(parents=True)
    names = ", ".join(name.upper() for name in _NAMES)
    sizes = "SLOT_BYTES = {}, LIBRARY_MAJOR = {}, LIBRARY_MINOR = {}".format(_SLOT_BYTES, *version)
    (library / "slots.h").write_text(f"enum {{ {names}, SLOTS, {sizes} }};\n")
    symbols = set(re.findall(r"_libraries\['libamd_smi.so'\]\.(\w+)", wrapper.read_text()))
    (library / "weak.c").write_text(
        "".join(f"__attribute__((weak)) int {name}() {{ return 2; }}\n" for name in symbols)
    )
    compile_library(library / "libamd_smi.so", "amdsmi.c", library / "weak.c")
    with mock.patch.dict(os.environ, ROCM_HOME=str(rocm), ROCM_PATH=str(rocm)):
        return SimpleNamespace(**runpy.run_path(str(wrapper)))


def _filled(kind, fill=0, **members):
    value = kind.from_buffer_copy(bytes([fill]) * ctypes.sizeof(kind))
    for path, member in members.items():
        *parents, name = path.split("__")
        target = value
        for parent in parents:
            target = target[int(parent)] if parent.isdigit() else getattr(target, parent)
        getattr(target, name)  # ctypes would take a misspelt name silently
        if isinstance(member, list):
            getattr(target, name)[: len(member)] = member
        else:
            setattr(target, name, member)
    return value


class Handle:
    def __init__(self, slots, types, tree):
        self._slots, self._types, self._sysfs = slots, types, tree
        self._table = {}
        for name in _NAMES[_NAMES.index("uuid") :]:
            getattr(self, name).code = NOT_SUPPORTED

    def __getattr__(self, name):
        return self._slots[_NAMES.index(name)]

    def apply(self, answers):
        """Take answers in the form that `amdsmi_calls` describes."""
        amdsmi_calls.apply(self, answers)
        return self

    def set(self, slot, struct, fill=0, **members):
        getattr(self, slot).answer(_filled(getattr(self._types, struct), fill, **members))

    def set_list(self, slot, length_slot, struct, items):
        kind = getattr(self._types, struct)
        getattr(self, slot).answer(b"".join(bytes(_filled(kind, **item)) for item in items))
        getattr(self, length_slot).answer(ctypes.c_uint32(len(items)))

    def run(self, *processes):
        """Each a pid, bytes of memory, nanoseconds on the graphics engine and compute units."""
        names = ("pid", "memory_usage__vram_mem", "engine_usage__gfx", "cu_occupancy")
        cut_short = {"name": "тренировка".encode()[:15]}
        items = [dict(zip(names, process, strict=True)) | cut_short for process in processes]
        self.set_list("processes", "process_count", "amdsmi_proc_info_t", items)

    def file(self, name, text):
        self._sysfs.write(self._address, name, text)

    def table(self, **members):
        """Changes the metrics table. What a board does not fill is all ones."""
        self._table |= members
        self.set("metrics", "amdsmi_gpu_metrics_t", 0xFF, **self._table)

    def raise_event(self, number, message=b""):
        """Once the GPU is listened to for it, and the last event has been taken."""
        eventually(lambda: self.listen.size & 1 << number - 1 and self.event.code)
        self.set("event", "amdsmi_evt_notification_data_t", event=number, message=message)

    def board(self, name, device_id, bus, uuid, function=0, target=0x942, units=304, oam_id=5):
        self._address = f"0000:{bus:02x}:00.{function}"
        kind = {0x942: sysfs.ACCELERATOR, 0x90A: sysfs.DISPLAY}.get(target, sysfs.VGA)
        self._sysfs.add(self._address, sysfs.AMD, device_id, kind, "amdgpu")
        self.set("driver", "amdsmi_driver_info_t", driver_version=b"6.12.12")
        self.set("vbios", "amdsmi_vbios_info_t", version=b"022.040.003.043.000001")
        self.run()
        self.listen.code = 0
        self.set(
            "board_info",
            "amdsmi_board_info_t",
            product_serial=b"6923%08d" % bus,
            model_number=b"102-G30211-00",
        )
        self.uuid.answer(uuid.encode() + b"\0")
        self.bdf.answer(ctypes.c_uint64(bus << 8 | function))
        self.set(
            "asic",
            "amdsmi_asic_info_t",
            market_name=name.encode(),
            device_id=device_id,
            rev_id=2,
            asic_serial=b"%X" % (0xA1B2 + bus),
            oam_id=oam_id,
            num_of_compute_units=units,
            target_graphics_version=target,
        )
        self.used.answer(ctypes.c_uint64(297_795_584))
        self.total.answer(ctypes.c_uint64(206_141_652_992))
        self.set("pcie", "amdsmi_pcie_info_t", 0xFF, pcie_static__max_pcie_width=16)
        self.ecc_blocks.code = API_FAILED
        self.table(
            common_header__format_revision=1,
            average_gfx_activity=88,
            average_umc_activity=37,
            temperature_hotspot=71,
            temperature_mem=58,
            current_gfxclk=2100,
            current_uclk=1300,
            pcie_link_width=8,
            pcie_link_speed=160,
        )
        return self

    def instinct(self, cap_watts):
        self.set("cap", "amdsmi_power_cap_info_t", power_cap=cap_watts * 1_000_000)
        self.set("memory_ecc", "amdsmi_error_count_t", correctable_count=2, uncorrectable_count=1)
        self.set("xgmi_ecc", "amdsmi_error_count_t", correctable_count=5, uncorrectable_count=1)
        self.ecc_blocks.answer(ctypes.c_uint64(0x87))
        pages = [{"status": status} for status in (0, 1, 1)]
        self.set_list("pages", "bad_pages", "amdsmi_retired_page_record_t", pages)
        return self

    def mi300(self, bus=0x1A, uuid="a1ff74a1-0000-1000-80e9-00000000001a", function=0, units=304):
        self.board("AMD Instinct MI300X", 0x74A1, bus, uuid, function, units=units).instinct(
            750
        ).table(
            current_socket_power=717,
            energy_accumulator=655_360_032_768,
            pcie_replay_count_acc=9,
            throttle_status=0,
            vcn_activity=[10, 20, 30, 40],
            vram_max_bandwidth=5300,
            pcie_bandwidth_inst=80,
            xgmi_read_data_acc=[0, 10, 20],
            xgmi_write_data_acc=[0, 100, 200],
            xgmi_link_status=[0xFFFF, 1, 0],
        )
        self.partition.answer(b"SPX\0")
        self.memory_partition.answer(b"NPS1\0")
        self.hotspot_critical.answer(ctypes.c_int64(100))
        self.page_limit.answer(ctypes.c_uint32(256))
        self.eeprom.code = 0
        return self

    def mi250(self, bus, uuid, second_die=False):
        watts, ticks, cap = (0, 0, 0) if second_die else (94, 65_536_000, 560)
        self.board("AMD Instinct MI250X", 0x740C, bus, uuid, 0, 0x90A, 110).instinct(cap).table(
            temperature_edge=45,
            average_socket_power=watts,
            energy_accumulator=ticks,
            indep_throttle_status=0,
        )
        self.edge_critical.answer(ctypes.c_int64(99))
        self.file("pcie_bw", "3000 4000 256")
        return self

    def radeon(self):
        uuid = "00ff744c-0000-1000-8000-000000000003"
        self.fan.answer(ctypes.c_int64(51))
        self.fan_most.answer(ctypes.c_uint64(255))
        self.board("Radeon RX 7900 XTX", 0x744C, 3, uuid, 0, 0x1100, 96, 0xFFFF).table(
            temperature_edge=39, average_socket_power=28, indep_throttle_status=1 << 36
        )
        return self


class AmdSmiStandIn:
    def __init__(self, rocm, types, state_file):
        self.sysfs = sysfs.Sysfs(state_file.with_name("sys"))
        layout = (Slot * len(_NAMES)) * 11
        state_file.write_bytes(bytes(ctypes.sizeof(layout)))
        with state_file.open("r+b") as file:
            rows = layout.from_buffer(mmap.mmap(file.fileno(), 0))
        self.node, *self._handles = (Handle(row, types, self.sysfs) for row in rows)
        self._count = 0
        self.node.count.answer(ctypes.c_uint32(0))
        self.environment = {"ROCM_HOME": str(rocm), "AMDSMI_STANDIN": str(state_file)}
        self.environment["GPUSTREAM_SYSFS"] = str(self.sysfs.root)

    def add(self):
        self._count += 1
        self.node.count.answer(ctypes.c_uint32(self._count))
        return self._handles[self._count - 1]

    def partitioned_mi300(self, mode, count, memory="NPS1"):
        """Its handles share a UUID and an address, and only the first has the metrics table."""
        handles = [self.add().mi300(units=304 // count) for _ in range(count)]
        for number, handle in enumerate(handles):
            handle.partition.answer(mode.encode() + b"\0")
            handle.memory_partition.answer(memory.encode() + b"\0")
            handle.used.answer(ctypes.c_uint64(1000 + number))
            handle.total.answer(ctypes.c_uint64(206_141_652_992 // count))
            handle.metrics.code = NOT_SUPPORTED
        engines = 8 // count
        handles[0].table(
            **{f"xcp_stats__{n}__gfx_busy_inst": [10 * n] * engines for n in range(count)}
        )
        handles[0].file("mem_info_vram_used", 297_795_584)
        handles[0].file("mem_info_vram_total", 206_141_652_992)
        return handles
