"""Sums up each GPU's samples between two heartbeats, in one sample for the next heartbeat."""

from dataclasses import dataclass, field
from typing import Any

from gpustream.fields.catalog import CATALOG
from gpustream.records import Record, Series, Value

_AVERAGED = (
    *("gpu_util_percent", "memory_util_percent", "memory_used_bytes", "memory_total_bytes"),
    *("power_watts", "power_limit_watts", "sm_clock_mhz", "temperature_celsius"),
    *("nvlink_tx_bytes_per_second", "nvlink_rx_bytes_per_second", "interconnect_bytes_per_second"),
    *("pcie_tx_bytes_per_second", "pcie_rx_bytes_per_second", "pcie_bytes_per_second"),
)
_COUNTERS = ("interconnect_tx_bytes", "interconnect_rx_bytes")
_OF_A_PORT = ("port_active", "port_rate_gbps", "port_link_downs")
_FIELDS = ("up", *_COUNTERS, *_AVERAGED)
# Adding up many samples at once costs far less than adding each as it comes.
# Ports can be polled less often than GPUs, but a sample of a stuck source must not stay for ever.
_PORT_MARGIN_US = 300_000_000
_MOST_UNSUMMED = 32


@dataclass(slots=True)
class _Interval:
    """This holds what one GPU has given since the last heartbeat."""

    tags: dict[str, str]
    time_us: int
    unsummed: list[tuple[Any, ...]] = field(default_factory=list)
    totals: dict[str, tuple[float, int]] = field(default_factory=dict)
    """This is the sum and the number of the values of each field that is averaged."""
    others: dict[str, Value] = field(default_factory=dict)

    def sum_up(self) -> None:
        """Move the values in `unsummed` into `totals` and `others`."""
        for name, column in zip(_FIELDS, zip(*self.unsummed, strict=True), strict=False):
            if not (values := [value for value in column if isinstance(value, int | float)]):
                continue
            if name == "up":
                self.others[name] = min(*values, int(self.others.get(name, 1)))
            elif name in _COUNTERS:
                self.others[name] = values[-1]
            else:
                total, count = self.totals.get(name, (0, 0))
                self.totals[name] = total + sum(values), count + len(values)
        self.unsummed.clear()

    def sample(self) -> Record:
        """Return the mean of each gauge, the last value of each counter, and the lowest `up`."""
        self.sum_up()
        means: dict[str, Value] = {
            name: round(total / count) if CATALOG[name].type is int else round(total / count, 3)
            for name, (total, count) in self.totals.items()
        }
        return Record("sample", self.time_us, self.tags, self.others | means)


class HeartbeatSamples:
    """This sums up the samples of one host's GPUs, as one sink gets them."""

    def __init__(self, *hosts: str) -> None:
        self.hosts = frozenset(hosts)
        self._intervals: dict[str, _Interval] = {}
        self._last: dict[str, Record] = {}
        self._ports: dict[Series, Record] = {}

    def add(self, records: list[Record]) -> None:
        """Note the samples of GPUs and ports among these records."""
        for record in records:
            tags = record.tags
            if record.kind != "sample" or tags["host"] not in self.hosts:
                continue
            if tags["entity"] == "port":
                values = {name: record.values[name] for name in _OF_A_PORT if name in record.values}
                self._ports[record.series] = record.with_values(values)
            if tags["entity"] != "gpu":
                continue
            if (interval := self._intervals.get(tags["id"])) is None:
                interval = self._intervals[tags["id"]] = _Interval(tags, record.time_us)
            interval.tags, interval.time_us = tags, record.time_us
            interval.unsummed.append(tuple(map(record.values.get, _FIELDS)))
            if len(interval.unsummed) >= _MOST_UNSUMMED:
                interval.sum_up()

    def take(self, oldest_us: int) -> list[Record]:
        """Return a sample for each GPU and the last of each port, and begin a new interval.

        A GPU that is sampled less often than heartbeats are made keeps its last sample, with that
        sample's time, unless it is from before `oldest_us`.
        """
        self._last = {gpu: last for gpu, last in self._last.items() if last.time_us >= oldest_us}
        self._last |= {gpu: interval.sample() for gpu, interval in self._intervals.items()}
        self._intervals.clear()
        newest_us = max((port.time_us for port in self._ports.values()), default=0)
        ports_since_us = max(newest_us - 1_000_000, oldest_us - _PORT_MARGIN_US)
        # All ports are polled together, so one that is missing from the last poll has been renamed.
        self._ports = {
            name: each for name, each in self._ports.items() if each.time_us > ports_since_us
        }
        return [each for each in (*self._last.values(), *self._ports.values()) if each.values]
