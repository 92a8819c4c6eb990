"""Builds nvml.c, and steers it through the file that both sides map.

A new stand-in's GPUs answer the fields of every generation at once, each with a value of its own,
which suits tests of unit conversions. No real board does that. The real ones are in `boards`.
"""

import ctypes
import mmap

from tests.standins import nvml_calls, nvml_details, sysfs
from tests.standins.boards import nvidia_answers
from tests.standins.boards.nvidia_profiles import H100
from tests.standins.build import compile_library
from tests.standins.nvml_calls import ALL_LINKS, FIELD_IDS, MAX_LINKS, METRIC_IDS, TABLES
from tests.support.waiting import eventually

INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NO_DRIVER, NO_FUNCTION = 2, 3, 4, 9, 13
CORRUPT_INFOROM, GPU_LOST, RESET_REQUIRED, MISMATCH, UNKNOWN = 14, 15, 16, 18, 999
DOUBLE, UINT32, UINT64, INT32 = 0, 1, 3, 5
ECC_CORRECTED, ECC_UNCORRECTED, XID, CLOCK, UNAVAILABLE = 0x1, 0x2, 0x8, 0x10, 0x4000

# The raw answers of the GPU that has every field, in NVML's units.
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
    "remapped_uncorrectable": 25,
    "remap_pending": 1,
    "retirement_pending": 1,
    "architecture": 9,
    "persistence": 1,
    "ecc_mode": 1,
    "ecc_mode_pending": 1,
    "max_generation": 5,
    "gpu_max_generation": 6,
    "margin": 20,
    "pci_id": 0x233010DE,
    "pci_subsystem": 0x16C110DE,
    "fabric_health": 0xAA,
    "fabric_summary": 1,
    "fabric_state": 3,
    "fabric_status": 10,
    "licensed": 1,
    "gpm": 1,
}
# In thousandths of a percent, and from 20 on of a MiB/s.
_METRICS = {n: 1000 * n + 500 for n in (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 20, 21, 60, 61)}
_MODEL = "NVIDIA H100 80GB HBM3"
_TEXTS = {
    "name": _MODEL,
    "part_number": "692-2G520-0200-000",
    "vbios": "96.00.A5.00.01",
    "inforom": "G520.0200.00.05",
    "inforom_oem": "2.1",
    "inforom_ecc": "7.16",
    "inforom_power": "1.3",
}
_REFUSED = (
    *("lifetime_corrected", "lifetime_uncorrected"),
    *("shutdown_temperature", "max_memory_temperature", "max_temperature"),
)
_LINK_STATES = (1, 0, 1)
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
    147: (2, UINT32),
    161: (100, UINT64),
    162: (200, UINT64),
    163: (300, UINT64),
    186: (640_250, UINT32),
    193: (-8, INT32),
    194: (-2, INT32),
    195: (0, INT32),
    196: (0, INT32),
    208: (15, UINT64),
    213: (17, UINT64),
    214: (18, UINT64),
    221: (16, UINT64),
    230: (4, UINT32),
}
_NAMES = [
    *("init", "shutdown", "count", "removed", "vary", "chatter", "rows", "driver_version"),
    *("every_call", "crash", "blocked", "delay_ms", "handle", "hidden", "dead_for", "pcie_sleeps"),
    *("registered", "event", "event_wait", "gpm_buffers", "gpm_gaps", "gpm_too_soon"),
    # The node counts the calls that overlap another of their kind, and a GPU can draw them out.
    *("batch_overlaps", "gpm_overlaps", "batch_delay_ms", "gpm_delay_ms"),
    # The second is the result of a call that asks for field 3 together with an NVLink5 field.
    *("batch", "mixed_batch"),
    *(f"process_{number}" for number in range(4)),
    *(name for slots in nvml_calls.CALLS.values() for name in nvml_calls.slot_names(slots)),
    *(name for name, _ in nvml_calls.LINK_CALLS.values()),
    "field_0",
]
_POSITIONS = {name: position for position, name in enumerate(_NAMES)}
_SLOTS = _POSITIONS["field_0"] + FIELD_IDS + METRIC_IDS


class Slot(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_uint64) for name in ("value", "code", "type", "calls")),
        ("text", ctypes.c_char * 96),
    ]


class Cell(ctypes.Structure):
    _fields_ = [("value", ctypes.c_uint64), ("code", ctypes.c_uint64)]


class Table(ctypes.Structure):
    _fields_ = [("is_used", ctypes.c_uint64), ("cells", Cell * (MAX_LINKS + 1))]


class Row:
    """The node or one GPU: `row.power.value`, `row.uuid.text`, `row.field(83).calls`."""

    def __init__(self, slots):
        self._slots = slots
        self.tables = None
        self.instances = []

    def __getattr__(self, name):
        if name not in _POSITIONS:
            raise AttributeError(f"the NVML stand-in has no slot called {name}")
        return self._slots[_POSITIONS[name]]

    def apply(self, answers):
        """Take answers in the form that `nvml_calls` describes."""
        nvml_calls.apply(self, answers)
        return self

    def load(self, answers):
        """Take these answers, and refuse every other question."""
        nvml_calls.refuse_everything(self)
        return self.apply(answers)

    def set_scope(self, table_number, scope, code, value):
        """Answer for one scope. A scope that never gets an answer is an invalid argument."""
        table = self.tables[table_number]
        if not table.is_used:
            for cell in table.cells:
                cell.code = INVALID_ARGUMENT
        cell = table.cells[MAX_LINKS if scope == ALL_LINKS else scope]
        cell.value, cell.code, table.is_used = value, code, 1

    def forget_scopes(self, table_number):
        # Writing only when needed keeps the file sparse.
        if self.tables and self.tables[table_number].is_used:
            self.tables[table_number].is_used = 0

    def raise_event(self, kind, data=0, gpu_instance=0xFFFFFFFF, times=1):
        """Once the GPU is listened to, and the last event has been taken."""
        eventually(lambda: self.registered.value and not self.event.calls)
        self.event.type, self.event.value, self.event.code = kind, data, gpu_instance
        self.event.calls = times

    def field(self, field_id):
        return self._slots[_POSITIONS["field_0"] + field_id]

    def metric(self, metric_id):
        return self.field(FIELD_IDS + metric_id)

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
        self.name.text = b"NVIDIA GeForce RTX 4090"
        self.brand.value, self.gpm.value, self.field(82).value = 5, 0, 0
        self.refuse("link_remote", "link_errors", 165, "ecc_mode", "retirement_pending", "margin")
        self.refuse("sram_threshold", "unrepairable").apply(nvml_details.REFUSALS)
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
        self.geforce().name.text = b"NVIDIA GB10"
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
        mig.name.text = f"{_MODEL} MIG {profile}".encode()
        mig.memory_total.value, mig.memory_used.value = gib << 30, gib << 28
        mig.sms.value, mig.compute_instance.value = 16, compute_instance
        for metric_id in _METRICS:
            mig.metric(metric_id).value = 1000 * (50 + number)
        mig.gpu_instance.value = number
        return mig


def build(folder, old_driver=False):
    folder.mkdir(parents=True, exist_ok=True)
    names = ", ".join(name.upper() for name in _NAMES)
    sizes = ("FIELD_IDS", "METRIC_IDS", "MAX_LINKS", "ALL_LINKS", "TABLES")
    (folder / "slots.h").write_text(
        f"enum {{ {names}, SLOTS = {_SLOTS} }};\n"
        + "".join(
            f"#define {name} {getattr(nvml_calls, name)}u\n"
            for name in (*sizes, "INTEGER_MARKED_AS_DOUBLE")
        )
    )
    (folder / "getters.h").write_text(nvml_calls.getters_source())
    compile_library(folder / "libnvidia-ml.so.1", "nvml.c", *["-DOLD_DRIVER"] * old_driver)
    return folder


def _answer_every_field(gpu):
    for metric_id, value in _METRICS.items():
        gpu.metric(metric_id).value = value
    gpu.event_types.value = XID | ECC_CORRECTED | ECC_UNCORRECTED | UNAVAILABLE | CLOCK
    for name, value in _CALLS.items():
        getattr(gpu, name).value = value
    for name, text in _TEXTS.items():
        getattr(gpu, name).text = text.encode()
    gpu.refuse(*_REFUSED)
    for field_id in range(FIELD_IDS):
        slot = gpu.field(field_id)
        slot.value, slot.type = _FIELDS.get(field_id, (0, 0))
        slot.code = 0 if field_id in _FIELDS else NOT_SUPPORTED
    gpu.apply(nvml_details.ANSWERS)
    for link, state in enumerate(_LINK_STATES):
        answers = {
            f"nvmlDeviceGetNvLinkState {link}": (0, state),
            f"field 165 {link}": (0, state, UINT32),
            f"nvmlDeviceGetNvLinkRemoteDeviceType {link}": (0, 2),
        }
        for counter in range(4):
            count = 10 * (counter + 1) + link
            answers[f"nvmlDeviceGetNvLinkErrorCounter {link} {counter}"] = (0, count)
        gpu.apply(answers)


class NvmlStandIn:
    def __init__(self, library_folder, state_file, count):
        slots, tables = (Slot * _SLOTS) * (8 * count + 1), (Table * TABLES) * count
        with state_file.open("w+b") as file:
            file.truncate(ctypes.sizeof(slots) + ctypes.sizeof(tables))
            memory = mmap.mmap(file.fileno(), 0)
        self.node, *rows = map(Row, slots.from_buffer(memory))
        self.library = library_folder / "libnvidia-ml.so.1"
        self.sysfs = sysfs.Sysfs(state_file.with_name("sys"))
        self.environment = {
            "LD_LIBRARY_PATH": str(library_folder),
            "NVML_STANDIN": str(state_file),
            "GPUSTREAM_SYSFS": str(self.sysfs.root),
        }
        self.node.count.value = self.node.rows.value = count
        self.node.driver_version.text = b"570.1"
        self.gpus = rows[:count]
        for index, row in enumerate(rows):
            row.uuid.text = uuid(index).replace("GPU", "GPU" if index < count else "MIG").encode()
        for index, gpu in enumerate(self.gpus):
            gpu.tables = tables.from_buffer(memory, ctypes.sizeof(slots))[index]
            gpu.instances = rows[count + 7 * index :][:7]
            gpu.serial.text, gpu.pci_bus.value = b"165012400000%d" % index, 0x1A + index
            _answer_every_field(gpu)
            self.sysfs.add(address(index), sysfs.NVIDIA, 0x2330, sysfs.CONTROLLER_3D, "nvidia")

    def healthy(self):
        """Make every GPU a real H100 under load, whose readings move in real time.

        The GPUs keep their UUIDs, serial numbers and addresses.
        """
        state = nvidia_answers.State(H100, H100.driver, H100.loaded)
        answers = nvidia_answers.all_answers(state)
        identity = ("nvmlDeviceGetUUID", "nvmlDeviceGetSerial", "nvmlDeviceGetPciInfo")
        for gpu in self.gpus:
            gpu.load(answers | dict.fromkeys(identity, (0, None)))
        self.node.vary.value = 1
        return self


def address(index):
    return f"0000:{0x1A + index:02x}:00.0"


def uuid(index):
    return f"GPU-5b4e0000-1111-2222-3333-{index:012x}"
