"""One amdsmi handle: a GPU, with any partitions that it has."""

import ctypes
from typing import Any

from gpustream.drivers.device_cache import DeviceCache
from gpustream.drivers.protocol import GpuLost, Status, present
from gpustream.node import sysfs

NO_DATA = 40
STATUSES = {
    2: Status.UNSUPPORTED,
    3: Status.UNSUPPORTED,
    10: Status.DENIED,
    NO_DATA: Status.UNSUPPORTED,
    43: Status.UNSUPPORTED,  # a metrics table of a version that the library does not know
}
_ECC_IS_OFF = 7
_MEMORY_BLOCK = 0x1
LOST = {32: "amdsmi is no longer initialised", 34: "the amdgpu driver is not loaded"}
ALL_ONES = (2**16 - 1, 2**32 - 1, 2**64 - 1)
# An integrated Radeon's metrics table has other units, and its power leaks through in those.
_APU_TABLE_FORMATS = (2, 3)
_MI100_DEVICE_IDS = (0x7388, 0x738C, 0x738E, 0x7390)
_MI200_DEVICE_IDS = (0x7408, 0x740C, 0x740F, 0x7410)

# What sets which bit of clock_event_reasons: MI300's counters of throttled time, and MI200's
# bits (the kernel's SMU_THROTTLER_*).
_RESIDENCIES = {
    "ppt_residency_acc": 0x4,
    "prochot_residency_acc": 0x8,
    "socket_thm_residency_acc": 0x20,
    "vr_thm_residency_acc": 0x20,
    "hbm_thm_residency_acc": 0x20,
}
_THROTTLERS = {0x00FF00FF: 0x4, 0xF << 44: 0x8, 0xFFF << 32: 0x20}


class Device(DeviceCache):
    def __init__(self, smi: Any, handle: Any) -> None:
        super().__init__()
        self.smi = smi
        self.handle = handle
        self.partitions: list[Device] = []
        """A device for each, the first on this one's handle; none for a GPU that is whole."""
        self.gpu_count = 0
        self.table: Any = None
        """The metrics of the poll in progress, once they have been read."""
        self.tags = present(pci=lambda: smi.amdsmi_get_gpu_device_bdf(handle))
        self.is_apu = self.is_mi100 = self._is_mi200 = False
        self._ecc_blocks: set[int] = set()
        self._residencies: tuple[int, list[int]] | None = None

    def attach(self) -> None:
        smi, handle = self.smi, self.handle
        named = present(
            id=lambda: smi.amdsmi_get_gpu_device_uuid(handle),
            model=lambda: smi.amdsmi_get_gpu_asic_info(handle)["market_name"],
            serial=lambda: _serial(smi.amdsmi_get_gpu_board_info(handle)["product_serial"]),
        )
        self.tags = named | self.tags
        facts = present(device=lambda: str(smi.amdsmi_get_gpu_asic_info(handle)["device_id"]))
        device_id = int(facts.get("device", "0"), 0)
        self.is_mi100 = device_id in _MI100_DEVICE_IDS
        self._is_mi200 = device_id in _MI200_DEVICE_IDS

    def is_partition_of(self, other: "Device") -> bool:
        mine, theirs = self.tags.get("pci"), other.tags.get("pci")
        if not mine or not theirs or mine[:-1] != theirs[:-1]:
            return False
        # Some versions put the partition's number in the PCI function.
        return mine == theirs or other.layout().get("compute", "SPX") != "SPX"

    def layout(self) -> dict[str, str]:
        return present(
            compute=lambda: self.smi.amdsmi_get_gpu_compute_partition(self.handle),
            memory=lambda: self.smi.amdsmi_get_gpu_memory_partition(self.handle),
        )

    def from_sysfs(self, name: str) -> list[int] | Status:
        try:
            path = sysfs() / "bus/pci/devices" / self.tags["pci"] / name
            return [int(word) for word in path.read_bytes().split()]
        except (OSError, KeyError):
            return Status.UNSUPPORTED

    def metrics(self) -> tuple[Any, "Device"] | Status:
        """The raw table: the wrapper's dict is slow to build and loses the throttle bits."""
        raw = self.smi.amdsmi_wrapper
        table = raw.amdsmi_gpu_metrics_t()
        if code := raw.amdsmi_get_gpu_metrics_info(self.handle, ctypes.byref(table)):
            raise self.smi.AmdSmiLibraryException(code)
        self.is_apu = table.common_header.format_revision in _APU_TABLE_FORMATS
        if self.is_apu:
            return Status.UNSUPPORTED
        self.table = table
        return table, self

    def memory(self) -> tuple[int, int] | Status:
        """Used and total."""
        if self.partitions:
            # Whether a partition's handle speaks for itself or for the GPU differs by version.
            files = [self.from_sysfs(f"mem_info_vram_{name}") for name in ("used", "total")]
            used, total = (0 if isinstance(file, Status) else file[0] for file in files)
            total *= Status.UNSUPPORTED not in files
        else:
            vram = self.smi.AmdSmiMemoryType.VRAM
            used = self.smi.amdsmi_get_gpu_memory_usage(self.handle, vram)
            total = self.smi.amdsmi_get_gpu_memory_total(self.handle, vram)
        return (used, total) if used <= total and 0 < total < 2**63 else Status.UNSUPPORTED

    def ecc(self) -> dict[int, dict[str, int]] | Status:
        """Counts by block. The library's own total passes over a block that fails, and so dips."""
        smi = self.smi
        try:
            enabled = smi.amdsmi_get_gpu_ecc_enabled(self.handle)
        except smi.AmdSmiLibraryException as error:
            return Status.UNSUPPORTED if error.err_code == _ECC_IS_OFF else classify(error)
        counts = {}
        for block in smi.AmdSmiGpuBlock:
            if block & enabled:
                try:
                    counts[block] = smi.amdsmi_get_gpu_ecc_count(self.handle, block)
                except smi.AmdSmiLibraryException as error:
                    if (status := classify(error)) is not Status.UNSUPPORTED:
                        return status
        # Some enabled blocks never have counts, but memory always has. A reset that ends during
        # the walk leaves it out, since it comes first; one that begins then fails a second walk.
        lacks_memory = counts and enabled & _MEMORY_BLOCK and _MEMORY_BLOCK not in counts
        if lacks_memory or self._ecc_blocks - counts.keys():
            return Status.FAILED
        if counts.keys() - self._ecc_blocks:
            self._ecc_blocks.update(counts)
            return self.ecc()
        return counts or Status.UNSUPPORTED

    def reasons(self, table: Any) -> int | Status:
        clock = getattr(table, "accumulation_counter", 0)
        if 0 < clock < 2**64 - 1:
            counts = [getattr(table, name) for name in _RESIDENCIES]
            before, self._residencies = self._residencies, (clock, counts)
            if before is None or clock <= before[0]:
                return Status.WAITING
            grown = zip(_RESIDENCIES.values(), before[1], counts, strict=True)
            return sum({bit for bit, old, new in grown if new > old})
        # Radeons set these bits while idle, and MI300 never sets them.
        bits = table.indep_throttle_status
        if not (self.is_mi100 or self._is_mi200) or bits == 2**64 - 1:
            return Status.UNSUPPORTED
        return sum(bit for mask, bit in _THROTTLERS.items() if bits & mask)


def _serial(text: str) -> str | None:
    return text.strip() if text.strip(" 0") else None


def classify(error: Exception) -> Status:
    if isinstance(error, GpuLost):
        raise error
    if isinstance(error, AttributeError | KeyError):  # the wrapper is older than the call
        return Status.UNSUPPORTED
    code = getattr(error, "err_code", -1)
    if code in LOST:
        raise GpuLost(LOST[code])
    return STATUSES.get(code, Status.FAILED)
