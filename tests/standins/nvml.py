"""Builds nvml.c, and steers it through the file that both sides map."""

import ctypes
import mmap

from tests.standins.build import compile_library
from tests.support.waiting import eventually

NOT_SUPPORTED, NO_PERMISSION, NO_DRIVER, GPU_LOST, MISMATCH, UNKNOWN = 3, 4, 9, 15, 18, 999
DOUBLE, UINT32, UINT64 = 0, 1, 3
ECC_CORRECTED, ECC_UNCORRECTED, XID, CLOCK, UNAVAILABLE = 0x1, 0x2, 0x8, 0x10, 0x4000

# An H100's raw answers, in NVML's units.
_CALLS = {
    "gpu_util": 93,
    "memory_util": 41,
    "memory_total": 85_520_809_984,
    "memory_used": 10_737_418_240,
    "memory_reserved": 536_870_912,
    "power": 612_437,
    "power_limit": 700_000,
    "energy": 555_000,
    "temperature": 67,
    "sm_clock": 1980,
    "memory_clock": 2619,
    "reasons": 0x44,
    "ecc_corrected": 21,
    "ecc_uncorrected": 22,
    "replays": 23,
    "remapped": 24,
    "width": 8,
    "max_width": 16,
}
_FIELDS = {
    3: (7, UINT64),
    4: (2, UINT64),
    29: (5, UINT32),
    30: (6, UINT32),
    38: (11, UINT64),
    45: (12, UINT64),
    52: (13, UINT64),
    59: (14, UINT64),
    82: (74, UINT32),
    83: (9_876_543_210_123, UINT64),
    94: (9, UINT32),
    142: (3, UINT32),
    143: (4, UINT32),
    144: (1, UINT32),
    145: (0, UINT32),
    186: (640_250, UINT32),
    208: (15, UINT64),
    213: (17, UINT64),
    214: (18, UINT64),
    221: (16, UINT64),
}
_NAMES = [
    *("init", "shutdown", "count", "removed", "vary", "chatter"),
    *("every_call", "crash", "blocked", "delay_ms", "handle", "uuid", "name", "pci", "batch"),
    *("serial", "event_types", "registered", "event", "event_wait", "dead_for"),
    *_CALLS,
    "field_0",
]
_SLOTS = len(_NAMES) + 255


class Slot(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("value", "code", "type", "calls")]


class Row:
    """The node or one GPU: `row.power.value`, `row.power.code`, `row.field(83).calls`."""

    def __init__(self, slots):
        self._slots = slots

    def __getattr__(self, name):
        return self._slots[_NAMES.index(name)]

    def raise_event(self, kind, data=0, gpu_instance=0xFFFFFFFF, times=1):
        """Once the GPU is listened to, and the last event has been taken."""
        eventually(lambda: self.registered.value and not self.event.calls)
        self.event.type, self.event.value, self.event.code = kind, data, gpu_instance
        self.event.calls = times

    def field(self, field_id):
        return self._slots[_NAMES.index("field_0") + field_id]


def build(folder, old_driver=False):
    folder.mkdir(parents=True, exist_ok=True)
    names = ", ".join(name.upper() for name in _NAMES)
    (folder / "slots.h").write_text(f"enum {{ {names}, SLOTS = {_SLOTS} }};\n")
    compile_library(folder / "libnvidia-ml.so.1", "nvml.c", *["-DOLD_DRIVER"] * old_driver)
    return folder


class NvmlStandIn:
    def __init__(self, library_folder, state_file, count):
        layout = (Slot * _SLOTS) * (count + 1)
        state_file.write_bytes(bytes(ctypes.sizeof(layout)))
        with state_file.open("r+b") as file:
            self.node, *self.gpus = map(Row, layout.from_buffer(mmap.mmap(file.fileno(), 0)))
        self.environment = {"LD_LIBRARY_PATH": str(library_folder), "NVML_STANDIN": str(state_file)}
        self.node.count.value = count
        for gpu in self.gpus:
            gpu.event_types.value = XID | ECC_CORRECTED | ECC_UNCORRECTED | UNAVAILABLE | CLOCK
            for name, value in _CALLS.items():
                getattr(gpu, name).value = value
            for field_id in range(256):
                slot = gpu.field(field_id)
                slot.value, slot.type = _FIELDS.get(field_id, (0, 0))
                slot.code = 0 if field_id in _FIELDS else NOT_SUPPORTED

    def healthy(self):
        """The default answers are chosen to be told apart, and some of them are faults."""
        self.node.vary.value = 1
        for gpu in self.gpus:
            gpu.field(144).value, gpu.reasons.value, gpu.width.value = 0, 0x4, 16
        return self


def uuid(index):
    return f"GPU-5b4e0000-1111-2222-3333-{index:012x}"
