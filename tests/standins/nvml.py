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
    "set_limit": 650_500,
    "generation": 5,
    "fan": 104,
    "pstate": 2,
    "brand": 14,
    "encoder": 12,
    "decoder": 34,
    "slowdown": 89,
    "pcie_tx": 1500,
    "pcie_rx": 2500,
    "links_up": 0b101,
    "fabric_state": 3,
    "fabric_status": 10,
    "licensed": 1,
    "gpm": 1,
}
# In thousandths of a percent, and from 20 on of a MiB/s.
_METRICS = {n: 1000 * n + 500 for n in (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 20, 21, 60, 61)}
_MODELS = [
    "NVIDIA H100 80GB HBM3",
    "NVIDIA GeForce RTX 4090",
    "NVIDIA GB10",
    *(f"NVIDIA H100 80GB HBM3 MIG {profile}" for profile in ("1g.10gb", "3g.40gb", "1c.3g.40gb")),
]
_FIELDS = {
    3: (7, UINT64),
    4: (2, UINT64),
    5: (70, UINT64),
    6: (20, UINT64),
    29: (5, UINT32),
    30: (6, UINT32),
    31: (1, UINT32),
    38: (11, UINT64),
    45: (12, UINT64),
    52: (13, UINT64),
    59: (14, UINT64),
    **{n: (n * 1_000_000_000 + 250_000_000, UINT64) for n in range(74, 80)},
    82: (74, UINT32),
    83: (9_876_543_210_123, UINT64),
    91: (3, UINT32),
    94: (9, UINT32),
    138: (1000, UINT64),
    139: (2000, UINT64),
    142: (3, UINT32),
    143: (4, UINT32),
    144: (1, UINT32),
    145: (0, UINT32),
    161: (100, UINT64),
    162: (200, UINT64),
    163: (300, UINT64),
    186: (640_250, UINT32),
    208: (15, UINT64),
    213: (17, UINT64),
    214: (18, UINT64),
    221: (16, UINT64),
    230: (4, UINT32),
}
_NAMES = [
    *("init", "shutdown", "count", "removed", "vary", "chatter"),
    *("every_call", "crash", "blocked", "delay_ms", "handle", "uuid", "name", "pci", "batch"),
    *("serial", "event_types", "registered", "event", "event_wait", "dead_for"),
    *("rows", "vbios", "inforom", "pcie_sleeps", "mig", "gpu_instance", "compute_instance", "sms"),
    *("gpm_buffers", "gpm_sample", "gpm_gaps", "gpm_too_soon", "processes", "process_use"),
    *(f"process_{number}" for number in range(4)),
    *_CALLS,
    "field_0",
]
_SLOTS = len(_NAMES) + 255 + 64


class Slot(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("value", "code", "type", "calls")]


class Row:
    """The node or one GPU: `row.power.value`, `row.power.code`, `row.field(83).calls`."""

    def __init__(self, slots):
        self._slots = slots
        self.instances = []

    def __getattr__(self, name):
        return self._slots[_NAMES.index(name)]

    def raise_event(self, kind, data=0, gpu_instance=0xFFFFFFFF, times=1):
        """Once the GPU is listened to, and the last event has been taken."""
        eventually(lambda: self.registered.value and not self.event.calls)
        self.event.type, self.event.value, self.event.code = kind, data, gpu_instance
        self.event.calls = times

    def field(self, field_id):
        return self._slots[_NAMES.index("field_0") + field_id]

    def metric(self, metric_id):
        return self.field(256 + metric_id)

    def refuse(self, *names, code=NOT_SUPPORTED):
        """Calls by name, and field ids."""
        for name in names:
            (self.field(name) if isinstance(name, int) else getattr(self, name)).code = code
        return self

    def run(self, number, pid, memory, load=0, graphics=0):
        """`graphics` is 1 for a process on that list alone, and 2 for one on both."""
        slot = getattr(self, f"process_{number}")
        slot.value, slot.calls, slot.code, slot.type = memory, load, graphics, pid

    def geforce(self):
        self.name.value, self.brand.value, self.gpm.value, self.field(82).value = 1, 5, 0, 0
        self.fabric_state.value = 0
        self.refuse(*_FIELDS.keys() - {*range(74, 80), 82, 83, 94, 186, 230})
        return self.refuse(
            *(
                "ecc_corrected",
                "ecc_uncorrected",
                "remapped",
                "serial",
                "mig",
                "licensed",
                "links_up",
            )
        )

    def gb10(self):
        self.geforce().name.value = 2
        self.pstate.value, self.generation.value, self.width.value = 32, 0, 2**32 - 1
        return self.refuse(
            *(
                "memory_total",
                "power_limit",
                "set_limit",
                "fan",
                "memory_clock",
                "pcie_tx",
                "pcie_rx",
            )
        )

    def with_mig(self):
        """As an agent without privileges sees it."""
        self.mig.value = 1
        self.refuse("gpu_util", "encoder", "decoder", "remapped", "process_use", *range(142, 146))
        return self.refuse("memory_total", "processes", code=NO_PERMISSION)

    def add_instance(self, slot, number, profile, gib, compute_instance=0):
        mig = self.instances[slot]
        mig.name.value = _MODELS.index(f"{_MODELS[0]} MIG {profile}")
        mig.memory_total.value, mig.memory_used.value = gib << 30, gib << 28
        mig.sms.value, mig.compute_instance.value = 16, compute_instance
        for metric_id in _METRICS:
            mig.metric(metric_id).value = 1000 * (50 + number)
        mig.gpu_instance.value = number
        return mig


def build(folder, old_driver=False):
    folder.mkdir(parents=True, exist_ok=True)
    names = ", ".join(name.upper() for name in _NAMES)
    models = ", ".join(f'"{model}"' for model in _MODELS)
    (folder / "slots.h").write_text(
        f"enum {{ {names}, SLOTS = {_SLOTS} }};\n#define MODELS {models}\n"
    )
    compile_library(folder / "libnvidia-ml.so.1", "nvml.c", *["-DOLD_DRIVER"] * old_driver)
    return folder


class NvmlStandIn:
    def __init__(self, library_folder, state_file, count):
        layout = (Slot * _SLOTS) * (8 * count + 1)
        state_file.write_bytes(bytes(ctypes.sizeof(layout)))
        with state_file.open("r+b") as file:
            self.node, *rows = map(Row, layout.from_buffer(mmap.mmap(file.fileno(), 0)))
        self.environment = {"LD_LIBRARY_PATH": str(library_folder), "NVML_STANDIN": str(state_file)}
        self.node.count.value = self.node.rows.value = count
        self.gpus = rows[:count]
        for index, gpu in enumerate(self.gpus):
            gpu.instances = rows[count + 7 * index :][:7]
            for metric_id, value in _METRICS.items():
                gpu.metric(metric_id).value = value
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
