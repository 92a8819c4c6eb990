"""The figures of real AMD boards. Each board's docstring names its sources.

No full capture of `amd-smi` was found for any of them. "telegraf" is the `rocm-smi` output in
influxdata/telegraf, plugins/inputs/amd_rocm_smi/testdata. Which members of the metrics table a
board fills is from Linux's amdgpu driver. Unless a docstring says otherwise, the loaded figures,
critical temperatures, PCI classes, ECC blocks and the limit of bad pages are inferred.
"""

from dataclasses import dataclass

from tests.standins import sysfs
from tests.standins.boards.node import on_buses


@dataclass(frozen=True)
class Load:
    """The readings under one kind of load. Power comes in whole watts."""

    watts: int
    edge_celsius: int | None
    hotspot_celsius: int
    memory_celsius: int
    gfx_mhz: int
    memory_mhz: int
    used_bytes: int
    util: int = 0
    memory_util: int = 0
    fan: int | None = None
    """Out of 255."""
    width: int | None = None
    generation: int | None = None
    """The link is only this wide or fast, if that is less than the board's."""


@dataclass(frozen=True, kw_only=True)
class Board:
    name: str
    model: str
    device_id: int
    target: int
    compute_units: int
    driver: str
    vbios: str
    memory_bytes: int
    limit_watts: int
    critical_celsius: int
    idle: Load
    loaded: Load
    generation: int
    addresses: tuple
    count: int
    """The number of GPUs in a usual node."""
    pci_class: int
    width: int = 16
    device_generation: int | None = None
    audio_id: int | None = None
    is_mi300: bool = False
    has_serial: bool = False
    ecc_blocks: int = 0
    bad_page_limit: int | None = None
    links: tuple = ()
    """The XGMI ports that are up when the GPU is healthy."""
    energy: str | None = None
    """The counter is "counting" or "stuck", or the board has none."""
    can_sleep: bool = False


MI300X = Board(
    name="mi300x",
    model="AMD Instinct MI300X OAM",
    device_id=0x74A1,
    target=0x942,
    compute_units=304,
    driver="6.10.5",
    vbios="022.040.003.043.000001",
    memory_bytes=196592 << 20,
    limit_watts=750,
    critical_celsius=100,
    idle=Load(132, None, 34, 30, 132, 900, 284 << 20),
    loaded=Load(717, None, 75, 60, 2100, 1300, 150 << 30, 100, 40),
    generation=5,
    addresses=on_buses(0x26, 0x46, 0x66, 0x76, 0xA6, 0xB6, 0xC6, 0xE6),
    count=8,
    pci_class=sysfs.ACCELERATOR,
    is_mi300=True,
    has_serial=True,
    ecc_blocks=0x8F,
    bad_page_limit=256,
    links=tuple(range(7)),
    energy="counting",
)
"""The name, driver, memory, cap, idle power and temperature and the first two addresses are from
gpustack/runtime's sample detect_output_amd_mi300x.json. The loaded power is from ROCm/pytorch#1457.
The kernel leaves the status of the unused one of its eight XGMI ports at all ones; that it is the
last is as in amdsmi's changelog. The XGMI error status fails as invalid (ROCm/rocm-systems#11468).
"""

MI100 = Board(
    name="mi100",
    model="Arcturus GL-XL [Instinct MI100]",
    device_id=0x738C,
    target=0x908,
    compute_units=120,
    driver="6.3.6",
    vbios="113-D3431401-101",
    memory_bytes=34_342_961_152,
    limit_watts=290,
    critical_celsius=100,
    idle=Load(36, 53, 55, 53, 300, 1200, 6_750_208),
    loaded=Load(260, 70, 85, 75, 1502, 1200, 24 << 30, 100, 40),
    generation=4,
    addresses=on_buses(0x83, 0xA3, 0xC3, 0xE3),
    count=4,
    pci_class=sysfs.DISPLAY,
    ecc_blocks=0x8F,
    bad_page_limit=256,
    energy="stuck",
)
"""Captured idle in telegraf, as four cards with no XGMI bridge and no serial numbers. The energy
counter of a usable MI100 stands still (ROCm/amdsmi#38)."""

RADEON = Board(
    name="radeon",
    model="Navi 22 [Radeon RX 6700/6700 XT / 6800M]",
    device_id=0x73DF,
    target=0x1031,
    compute_units=40,
    driver="6.3.6",
    vbios="113-67XA6SSB1-D01",
    memory_bytes=12_868_124_672,
    limit_watts=211,
    critical_celsius=110,
    idle=Load(6, 45, 47, 46, 0, 96, 1_572_745_216, fan=0, width=1, generation=1),
    loaded=Load(190, 68, 88, 72, 2500, 1000, 9 << 30, 99, 40, fan=130),
    generation=4,
    addresses=on_buses(0x07, 0x0C, 0x11, 0x16),
    count=1,
    pci_class=sysfs.VGA,
    audio_id=0xAB28,
    can_sleep=True,
)
"""Captured idle in telegraf, with a graphics clock of 0. The capture has one lane of PCIe 1 as the
link's lower level; that an idle card drops to it is inferred. amdgpu suspends an unused card, and
then refuses to read its sensors (amdgpu_pm.c in Linux; ROCm/rocm_smi_lib#217)."""

AMD_BOARDS = {board.name: board for board in (MI300X, MI100, RADEON)}
