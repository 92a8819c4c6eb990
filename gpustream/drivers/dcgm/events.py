"""Tells which samples of DCGM's three error fields are new faults."""

from collections.abc import Iterable, Iterator

from gpustream.drivers.dcgm.bindings import COMPUTE_INSTANCE, GPU, INSTANCE, SWITCH, Entity, Value

# An Xid that NVML lays on a MIG instance is stored there, and not on its GPU.
FIELDS = {GPU: (230,), INSTANCE: (230,), COMPUTE_INSTANCE: (230,), SWITCH: (856, 857)}
FATAL_SXID = 856
# DCGM stamps an Xid from the kernel log, and an SXid, with a time from before it stored them.
LAG_US = 30_000_000
# It stores a switch's fatal error again every 30 s, for as long as the switch shows it.
REPEAT_US = 100_000_000
_MOST_REMEMBERED = 100_000


class News:
    def __init__(self, floor_us: int) -> None:
        self.floor_us = floor_us
        """All up to this time is known, or from before the agent's."""
        self._seen: dict[Value, None] = {}
        self._latched: dict[tuple[Entity, object], int] = {}

    def among(self, values: Iterable[Value]) -> Iterator[Value]:
        """Their entities are GPUs and switches."""
        seen = self._seen
        for value in sorted(values, key=lambda value: value.time_us):
            if not isinstance(value.value, int) or value.value <= 0 or value in seen:
                continue
            seen[value] = None
            if len(seen) > _MOST_REMEMBERED:
                self.floor_us = max(self.floor_us, (oldest := next(iter(seen))).time_us)
                del seen[oldest]
            if not self._is_a_repeat(value) and value.time_us > self.floor_us:
                yield value

    def _is_a_repeat(self, value: Value) -> bool:
        if value.field != FATAL_SXID:
            return False
        before_us = self._latched.get(key := (value.entity, value.value), -REPEAT_US)
        self._latched[key] = value.time_us
        return value.time_us - before_us < REPEAT_US
