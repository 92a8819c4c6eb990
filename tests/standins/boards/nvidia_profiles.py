"""The figures of real NVIDIA boards. Each board's docstring names its sources.

The captures are of `nvidia-smi`, from these public repositories:

- "test-infra": NVIDIA/k8s-test-infra, tests/e2e/go/assertions/nvidiasmi/testdata/hardware, which
  has whole idle nodes.
- "exporter": utkuozdemir/nvidia_gpu_exporter, internal/captures, which has one GPU idle and loaded.
- "telegraf": influxdata/telegraf, plugins/inputs/nvidia_smi/testdata.

They show values and what is "N/A", but no field ids or return codes. `nvidia_answers` says how
those were inferred. On every board the figures at the power cap and during boot are inferred, as
are NVLink traffic, the GPM metrics, the NVSwitches on the bus and any PCI address beyond the
captured ones. `owner/repo#N` is a public GitHub thread.
"""

from dataclasses import dataclass, replace

from tests.standins import sysfs
from tests.standins.boards.node import on_buses

TURING, AMPERE, ADA, HOPPER, BLACKWELL = 6, 7, 8, 9, 10
IDLE, POWER_CAP = 0x1, 0x4


@dataclass(frozen=True)
class Load:
    """The readings under one kind of load."""

    watts: float
    celsius: int
    memory_celsius: int | None
    sm_mhz: int
    memory_mhz: int
    util: int = 0
    memory_util: int = 0
    used_mib: int = 0
    reasons: int = 0
    pstate: int = 0
    fan: int | None = None
    width: int | None = None
    generation: int | None = None
    """The link is only this wide or fast, if that is less than the board's."""


@dataclass(frozen=True)
class Instance:
    profile: str
    gpu_instance: int
    sms: int
    memory_mib: int
    compute_instance: int = 0


@dataclass(frozen=True, kw_only=True)
class Board:
    name: str
    model: str
    architecture: int
    device_id: int
    driver: str
    vbios: str
    inforom: tuple
    """The versions of the image, the OEM object and the ECC object."""
    memory_mib: int
    reserved_mib: int
    limit_watts: int
    idle: Load
    loaded: Load
    generation: int
    addresses: tuple
    count: int = 8
    """The number of GPUs in a usual node."""
    width: int = 16
    device_generation: int | None = None
    """The generation that the GPU could reach, if the slot allows less."""
    pci_class: int = sysfs.CONTROLLER_3D
    audio_id: int | None = None
    is_geforce: bool = False
    is_persistent: bool = True
    gpus_per_serial: int = 1
    replays: int = 0
    capped_seconds: float = 0
    lifetime_corrected: int = 0
    thresholds: tuple | None = None
    """Shutdown, slowdown, memory maximum and GPU maximum, in degrees."""
    margins: tuple | None = None
    """The same four, as margins to `margin_zero`."""
    margin_zero: int | None = None
    """The temperature at which the margin is 0."""
    can_mig: bool = True
    instances: tuple = ()
    ports: int = 0
    unused_ports: frozenset = frozenset()
    standing_crc_errors: int = 0
    is_switched: bool = False
    switches: tuple = ()
    """The PCI device ids of the NVSwitches that are on the host's bus."""
    has_fabric: bool = False
    fabric_health: int = 0
    fabric_summary: int = 0
    clique: int = 0
    mixed_batch_code: int = 0

    @property
    def links(self):
        """The ports that are up when the GPU is healthy."""
        if self.instances:
            return []
        return [port for port in range(self.ports) if port not in self.unused_ports]


A100 = Board(
    name="a100",
    model="NVIDIA A100-SXM4-40GB",
    architecture=AMPERE,
    device_id=0x20B0,
    driver="570.148.08",
    vbios="92.00.45.00.03",
    inforom=("G506.0200.00.04", "2.0", "6.16"),
    memory_mib=40960,
    reserved_mib=518,
    limit_watts=400,
    idle=Load(49.68, 33, 34, 210, 1215, reasons=IDLE),
    loaded=Load(350, 62, 66, 1410, 1215, 100, 40, 30000),
    generation=4,
    addresses=on_buses(0x06, 0x0F, 0x47, 0x4E, 0x87, 0x90, 0xB7, 0xBD),
    thresholds=(92, 89, 95, 85),
    ports=12,
    is_switched=True,
    switches=(0x1AF1,) * 6,
)
"""Captured idle in test-infra. It has no fabric state, although it has NVSwitches. Its 12 links and
6 switches are in NVIDIA/nccl-tests#228 and NVIDIA/nccl#1505. The loaded figures are inferred."""

A100_MIG = replace(
    A100,
    name="a100-mig",
    instances=(Instance("3g.20gb", 2, 42, 19968), Instance("1g.5gb", 9, 14, 4864)),
)
"""Inferred from the A100, and from how MIG changes the captured H100."""

H100 = Board(
    name="h100",
    model="NVIDIA H100 80GB HBM3",
    architecture=HOPPER,
    device_id=0x2330,
    driver="590.48.01",
    vbios="96.00.A5.00.01",
    inforom=("G520.0200.00.05", "2.1", "7.16"),
    memory_mib=81559,
    reserved_mib=479,
    limit_watts=700,
    idle=Load(69.85, 41, 48, 345, 2619, reasons=IDLE),
    loaded=Load(629.45, 59, 55, 1980, 2619, 100, 11, 19818),
    generation=5,
    addresses=on_buses(0x53, 0x64, 0x75, 0x86, 0x97, 0xA8, 0xB9, 0xCA),
    replays=150,
    capped_seconds=7015.662857,
    margins=(-8, -2, 0, 0),
    margin_zero=87,
    ports=18,
    standing_crc_errors=3,
    is_switched=True,
    switches=(0x22A3,) * 4,
    has_fabric=True,
)
"""Captured idle and loaded in exporter. The addresses, PCIe replays and time at the power cap are
those of the healthy node in test-infra. In both, every part of the fabric's health is N/A. Healthy
H100s carry CRC errors (aws/eks-node-monitoring-agent#261), but the count here is made up."""

H100_MIG = replace(
    H100,
    name="h100-mig",
    idle=Load(71.27, 42, 48, 345, 2619, used_mib=59, reasons=IDLE),
    loaded=Load(432.21, 53, 58, 1980, 2619, 100, 11, 11125),
    instances=(
        Instance("3g.40gb", 2, 60, 40448),
        Instance("2g.20gb", 3, 32, 20096),
        Instance("1g.10gb", 9, 16, 9984),
        Instance("1g.10gb", 10, 16, 9984),
    ),
)
"""Captured idle and loaded in exporter. Utilisation and remapped rows are N/A there."""

H200 = replace(
    H100,
    name="h200",
    model="NVIDIA H200",
    device_id=0x2335,
    vbios="96.00.A5.00.03",
    inforom=("G520.0280.02.02", "2.1", "7.16"),
    memory_mib=143771,
    reserved_mib=614,
    idle=Load(77.67, 28, 32, 345, 3201, reasons=IDLE),
    loaded=Load(627.32, 52, 41, 1980, 3201, 100, 7, 32362),
    addresses=on_buses(0x83, 0x8B, 0x93, 0x9B, 0xA3, 0xAB, 0xB3, 0xBB),
    replays=0,
    capped_seconds=0,
    standing_crc_errors=0,
)
"""Captured idle and loaded in exporter."""

H200_MIG = replace(
    H200,
    name="h200-mig",
    idle=Load(78.28, 28, 32, 345, 3201, used_mib=55, reasons=IDLE),
    loaded=Load(294.94, 36, 39, 1980, 3201, 100, 7, 16959),
    instances=(
        Instance("1c.3g.71gb", 2, 16, 71424),
        Instance("2c.3g.71gb", 2, 32, 71424, compute_instance=1),
        Instance("2g.35gb", 3, 32, 33280),
        Instance("1g.18gb", 9, 16, 16384),
        Instance("1g.18gb", 10, 16, 16384),
    ),
)
"""Captured idle and loaded in exporter. Two compute instances share one GPU instance."""

H100_NVL = replace(
    H100,
    name="h100-nvl",
    model="NVIDIA H100 NVL",
    device_id=0x2321,
    driver="570.86.15",
    memory_mib=95830,
    reserved_mib=499,
    limit_watts=400,
    idle=Load(62, 34, 40, 345, 2619, reasons=IDLE),
    loaded=Load(370, 68, 70, 1785, 2619, 100, 30, 60000),
    addresses=on_buses(0x3A, 0x4A, 0xAD, 0xBD, 0x1B, 0x2B, 0xCD, 0xDD),
    count=2,
    replays=0,
    capped_seconds=0,
    unused_ports=frozenset({4, 5, 10, 11, 16, 17}),
    standing_crc_errors=0,
    is_switched=False,
    switches=(),
    has_fabric=False,
)
"""A PCIe card with a bridge. No full capture was found, so what is not named here is inferred from
the H100. Six of its 18 ports are inactive by design (Azure/azurehpc-health-checks#162 names the
first five), and they refuse field ids that the others answer (DataDog/datadog-agent#55945). The
fabric call succeeds and says "not supported" (leptonai/gpud#1147, on an H100 PCIe). The driver,
clock and idle temperature are in fastfetch-cli/fastfetch#1658."""

H100_NVL_UNBRIDGED = replace(H100_NVL, name="h100-nvl-unbridged", unused_ports=frozenset(range(18)))
"""Without a bridge every link is down for good, as NVIDIA/NVSentinel#1481 shows on an A100 PCIe."""

B200 = Board(
    name="b200",
    model="NVIDIA B200",
    architecture=BLACKWELL,
    device_id=0x2901,
    driver="580.105.08",
    vbios="97.00.FA.00.09",
    inforom=("G525.0220.00.03", "2.1", "7.16"),
    memory_mib=183359,
    reserved_mib=728,
    limit_watts=1000,
    idle=Load(195.68, 39, 39, 120, 3996, reasons=IDLE),
    loaded=Load(900, 65, 62, 1965, 3996, 100, 30, 120000),
    generation=5,
    addresses=on_buses(0x8F, 0x90, 0x96, 0x97, 0xC4, 0xC5, 0xCB, 0xCC),
    is_persistent=False,
    capped_seconds=770.461242,
    margins=(-5, -3, 0, 0),
    margin_zero=88,
    ports=18,
    is_switched=True,
    has_fabric=True,
    fabric_health=0x80,
    fabric_summary=1,
)
"""Captured idle in test-infra, where only "access timeout recovery: false" and the summary are
known of the fabric's health. NVIDIA/TensorRT-LLM#19210 measured its 18 links. The loaded figures
are inferred, and so is that the switches of this generation are not devices on the host's bus."""

GB200 = replace(
    B200,
    name="gb200",
    model="NVIDIA GB200",
    device_id=0x2941,
    driver="580.173.02",
    vbios="97.00.B9.00.69",
    inforom=("G548.0201.00.06", "2.1", "7.16"),
    memory_mib=189471,
    reserved_mib=742,
    limit_watts=1200,
    idle=Load(165.93, 27, 27, 120, 3996, reasons=IDLE),
    loaded=Load(1050, 60, 58, 2062, 3996, 100, 30, 120000),
    device_generation=6,
    addresses=on_buses(0x29, 0x3F, 0x9C, 0xB2),
    count=4,
    is_persistent=True,
    gpus_per_serial=2,
    capped_seconds=2.354613,
    margins=(-5, -2, 0, 0),
    margin_zero=87,
    fabric_health=0xAA,
    clique=2,
    mixed_batch_code=999,
)
"""Captured idle in test-infra. Two GPUs share a serial number, and a GPU that could do PCIe 6 runs
at 5. The loaded figures are inferred. Asking for field 3 together with the NVLink5 counters blanks
them all (NVIDIA/DCGM#265); that the call fails as a whole, with "unknown error", is inferred."""

L40S = Board(
    name="l40s",
    model="NVIDIA L40S",
    architecture=ADA,
    device_id=0x26B9,
    driver="595.80",
    vbios="95.02.66.00.02",
    inforom=("G133.0242.00.03", "2.1", "6.16"),
    memory_mib=46068,
    reserved_mib=609,
    limit_watts=350,
    idle=Load(65.64, 29, None, 2040, 9001, reasons=IDLE),
    loaded=Load(183.28, 64, None, 2520, 9001, 100, 9, 1235),
    generation=4,
    addresses=on_buses(0x01, 0x30, 0x41, 0x61, 0x81, 0xA1, 0xC1, 0xE1),
    count=4,
    is_persistent=False,
    capped_seconds=200.740215,
    margins=(-5, -2, None, 0),
    margin_zero=88,
    can_mig=False,
)
"""Captured busy in exporter. The idle figures are from test-infra, whose L40S has only 8 lanes."""

T4 = Board(
    name="t4",
    model="Tesla T4",
    architecture=TURING,
    device_id=0x1EB8,
    driver="595.91.07",
    vbios="90.04.96.00.02",
    inforom=("G183.0200.00.02", "1.1", "5.0"),
    memory_mib=15360,
    reserved_mib=448,
    limit_watts=70,
    idle=Load(33.51, 33, None, 1590, 5000, reasons=IDLE),
    loaded=Load(64, 62, None, 1590, 5000, 100, 40, 9000),
    generation=3,
    width=8,
    addresses=tuple(f"0000:00:{device:02x}.0" for device in range(0x1E, 0x16, -1)),
    count=1,
    lifetime_corrected=1,
    thresholds=(96, 93, None, 85),
    can_mig=False,
)
"""Captured idle in test-infra and in telegraf, both in a cloud machine that gives it 8 of its 16
lanes. It retires pages and remaps no rows. The loaded figures are inferred."""

GEFORCE = Board(
    name="geforce",
    model="NVIDIA GeForce RTX 4080 SUPER",
    architecture=ADA,
    device_id=0x2702,
    driver="595.71.05",
    vbios="95.03.44.00.B2",
    inforom=("G002.0000.00.03", "2.0", None),
    memory_mib=16376,
    reserved_mib=434,
    limit_watts=320,
    idle=Load(25.92, 43, None, 210, 405, 0, 23, 596, IDLE, pstate=8, fan=0, generation=1),
    loaded=Load(290, 68, None, 2805, 11251, 100, 40, 12000, pstate=2, fan=55),
    generation=4,
    addresses=on_buses(0x01, 0x21, 0x41, 0x61),
    count=1,
    pci_class=sysfs.VGA,
    audio_id=0x22BB,
    is_geforce=True,
    is_persistent=False,
    thresholds=(101, 96, None, 90),
    can_mig=False,
)
"""Captured in exporter. At idle its fan stands still and its link drops to PCIe 1. Although it is
an Ada board, it has thresholds and no margins. The captured load was video encoding, so of the
loaded figures only the clocks, P-state and link are captured."""

NVIDIA_BOARDS = {
    board.name: board
    for board in (
        *(A100, A100_MIG, H100, H100_MIG, H200, H200_MIG, H100_NVL, H100_NVL_UNBRIDGED),
        *(B200, GB200, L40S, T4, GEFORCE),
    )
}
