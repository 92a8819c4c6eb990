"""Wraps one amdsmi handle, and interprets the library's errors."""

import ctypes
from typing import Any

from gpustream.drivers.device_cache import DeviceCache
from gpustream.drivers.protocol import GpuLost, Status, known_tags
from gpustream.node import sysfs

NO_DATA = 40
STATUSES = {
    2: Status.UNSUPPORTED,
    3: Status.UNSUPPORTED,
    10: Status.DENIED,
    NO_DATA: Status.UNSUPPORTED,
    # Code 43 means that the library does not know this version of the metrics table.
    43: Status.UNSUPPORTED,
}
_ECC_IS_OFF = 7
_MEMORY_BLOCK = 0x1
LOST = {32: "amdsmi is no longer initialised", 34: "the amdgpu driver is not loaded"}
ALL_ONES = (2**16 - 1, 2**32 - 1, 2**64 - 1)
# An integrated Radeon's metrics table has other units, and the library's calls for power pass those
# on unconverted.
_APU_TABLE_FORMATS = (2, 3)
_MI100_DEVICE_IDS = (0x7388, 0x738C, 0x738E, 0x7390)
_MI200_DEVICE_IDS = (0x7408, 0x740C, 0x740F, 0x7410)

# These two tables give the bit of `clock_event_reasons` for each of the MI300's counters of
# throttled time, and for each group of the MI200's bits (the kernel's SMU_THROTTLER_*).
_RESIDENCIES = {
    "ppt_residency_acc": 0x4,
    "prochot_residency_acc": 0x8,
    "socket_thm_residency_acc": 0x20,
    "vr_thm_residency_acc": 0x20,
    "hbm_thm_residency_acc": 0x20,
}
_THROTTLERS = {0x00FF00FF: 0x4, 0xF << 44: 0x8, 0xFFF << 32: 0x20}


class Device(DeviceCache):
    """This is an AMD GPU with any partitions that it has, or one of those partitions."""

    def __init__(self, smi: Any, handle: Any) -> None:
        super().__init__()
        self.smi = smi
        self.handle = handle
        self.partitions: list[Device] = []
        """This holds a device for each partition, and is empty if the GPU is not partitioned. The
        first partition shares the GPU's handle."""
        self.gpu_count = 0
        self.table: Any = None
        """This is the metrics table of the poll in progress, once it has been read."""
        self.tags = known_tags(pci=lambda: smi.amdsmi_get_gpu_device_bdf(handle))
        self.is_apu = self.is_mi100 = self._is_mi200 = False
        self._ecc_blocks: set[int] = set()
        self._residencies: tuple[int, list[int]] | None = None

    def attach(self) -> None:
        """Read the GPU's tags, and work out whether it is an MI100 or an MI200."""
        smi, handle = self.smi, self.handle
        named = known_tags(
            id=lambda: smi.amdsmi_get_gpu_device_uuid(handle),
            model=lambda: smi.amdsmi_get_gpu_asic_info(handle)["market_name"],
            serial=lambda: _serial(smi.amdsmi_get_gpu_board_info(handle)["product_serial"]),
        )
        self.tags = named | self.tags
        asic = known_tags(device=lambda: str(smi.amdsmi_get_gpu_asic_info(handle)["device_id"]))
        device_id = int(asic.get("device", "0"), 0)
        self.is_mi100 = device_id in _MI100_DEVICE_IDS
        self._is_mi200 = device_id in _MI200_DEVICE_IDS

    def is_partition_of(self, other: "Device") -> bool:
        """Return whether this handle is a further partition of the GPU `other`."""
        mine, theirs = self.tags.get("pci"), other.tags.get("pci")
        if not mine or not theirs or mine[:-1] != theirs[:-1]:
            return False
        # Some versions put the partition's number in the PCI function.
        return mine == theirs or other.layout().get("compute", "SPX") != "SPX"

    def layout(self) -> dict[str, str]:
        """Return the GPU's compute and memory partition modes, such as CPX and NPS4."""
        return known_tags(
            compute=lambda: self.smi.amdsmi_get_gpu_compute_partition(self.handle),
            memory=lambda: self.smi.amdsmi_get_gpu_memory_partition(self.handle),
        )

    def from_sysfs(self, name: str) -> list[int] | Status:
        """Return the numbers in this sysfs file of the GPU, or UNSUPPORTED if it is unreadable."""
        try:
            path = sysfs() / "bus/pci/devices" / self.tags["pci"] / name
            return [int(word) for word in path.read_bytes().split()]
        except (OSError, KeyError):
            return Status.UNSUPPORTED

    def metrics(self) -> tuple[Any, "Device"] | Status:
        """Read the GPU's metrics table, and return it together with this device.

        The raw struct is used, because the wrapper's dict is slow to build and loses the throttle
        bits.
        """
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
        """Return the used and the total bytes of the device's memory."""
        if self.partitions:
            # Depending on the version, a partition's handle gives its own memory or the whole
            # GPU's. So the GPU's comes from sysfs.
            files = [self.from_sysfs(f"mem_info_vram_{name}") for name in ("used", "total")]
            used, total = (0 if isinstance(file, Status) else file[0] for file in files)
            if Status.UNSUPPORTED in files:
                return Status.UNSUPPORTED
        else:
            vram = self.smi.AmdSmiMemoryType.VRAM
            used = self.smi.amdsmi_get_gpu_memory_usage(self.handle, vram)
            total = self.smi.amdsmi_get_gpu_memory_total(self.handle, vram)
        return (used, total) if used <= total and 0 < total < 2**63 else Status.UNSUPPORTED

    def ecc(self) -> dict[int, dict[str, int]] | Status:
        """Return the ECC error counts of each hardware block.

        The library's own total is not used. It skips a block that fails to answer, so it dips, and
        its recovery would look like new errors.
        """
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
        # Some enabled blocks never have counts, but the memory block always has. It is read first,
        # so a reset that ends during the loop leaves it out. A reset that begins during the loop is
        # caught by reading again whenever new blocks have answered.
        lacks_memory = counts and enabled & _MEMORY_BLOCK and _MEMORY_BLOCK not in counts
        if lacks_memory or self._ecc_blocks - counts.keys():
            return Status.FAILED
        if counts.keys() - self._ecc_blocks:
            self._ecc_blocks.update(counts)
            return self.ecc()
        return counts or Status.UNSUPPORTED

    def reasons(self, table: Any) -> int | Status:
        """Return why the clocks are held down, as NVIDIA's bits for `clock_event_reasons`."""
        clock = getattr(table, "accumulation_counter", 0)
        if 0 < clock < 2**64 - 1:
            counts = [getattr(table, name) for name in _RESIDENCIES]
            before = self._residencies
            self._residencies = clock, counts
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
    """Return a serial number, or None if it is blank or all zeros."""
    return text.strip() if text.strip(" 0") else None


def classify(error: Exception) -> Status:
    """Return the Status for an exception from amdsmi, or raise GpuLost if the GPU has failed."""
    if isinstance(error, GpuLost):
        raise error
    # The wrapper is too old to have the call or the key.
    if isinstance(error, AttributeError | KeyError):
        return Status.UNSUPPORTED
    code = getattr(error, "err_code", -1)
    if code in LOST:
        raise GpuLost(LOST[code])
    return STATUSES.get(code, Status.FAILED)
