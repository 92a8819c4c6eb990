"""Decides which values of DCGM's Xid and SXid fields are new faults."""

from collections.abc import Iterable, Iterator

from gpustream.drivers.dcgm.bindings import (
    COMPUTE_INSTANCE,
    GPU,
    INSTANCE,
    SWITCH,
    DcgmValue,
    EntityId,
)

# These are the fault fields of each kind of entity. If NVML attributes an Xid to a MIG instance,
# DCGM stores it there, and not on the GPU.
FIELDS = {GPU: (230,), INSTANCE: (230,), COMPUTE_INSTANCE: (230,), SWITCH: (856, 857)}
FATAL_SXID = 856
# DCGM stamps SXids, and Xids from the kernel log, with a time from before it stored them. So each
# fetch goes back this far.
LAG_US = 30_000_000
# DCGM stores a switch's fatal error again every 30 s, for as long as the switch shows it.
REPEAT_US = 100_000_000
_MOST_REMEMBERED = 100_000


class DcgmFaultFilter:
    """This remembers the faults that it has seen, since overlapping fetches return them again."""

    def __init__(self, floor_us: int) -> None:
        self.floor_us = floor_us
        """Faults up to this time are ignored. They have been reported, or are older than this
        run."""
        self._seen: dict[DcgmValue, None] = {}
        self._last_fatal_us: dict[tuple[EntityId, object], int] = {}

    def new_faults(self, values: Iterable[DcgmValue]) -> Iterator[DcgmValue]:
        """Yield the new faults, oldest first. The values' entities must be GPUs or switches."""
        seen = self._seen
        for value in sorted(values, key=lambda value: value.time_us):
            if not isinstance(value.value, int) or value.value <= 0 or value in seen:
                continue
            seen[value] = None
            if len(seen) > _MOST_REMEMBERED:
                oldest = next(iter(seen))
                self.floor_us = max(self.floor_us, oldest.time_us)
                del seen[oldest]
            if not self._is_a_repeat(value) and value.time_us > self.floor_us:
                yield value

    def _is_a_repeat(self, value: DcgmValue) -> bool:
        """Return whether this is a fatal SXid that DCGM has stored again because it persists."""
        if value.field != FATAL_SXID:
            return False
        key = value.entity, value.value
        before_us = self._last_fatal_us.get(key, -REPEAT_US)
        self._last_fatal_us[key] = value.time_us
        return value.time_us - before_us < REPEAT_US
