"""Keeps the latest traffic of the RDMA ports that serve each GPU."""

from gpustream.records import Record

_CURRENT_FOR_US = 120_000_000


class NetworkTraffic:
    """A port that is not known to serve a GPU is ignored, as its traffic may be another job's."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[int, int]] = {}
        """This is the time of each port's last sample, and the bytes that it had moved by then."""
        self._rates: dict[str, dict[str, tuple[int, float]]] = {}
        """For each GPU and each of its ports, this is a time and the bytes a second then."""

    def note(self, sample: Record) -> None:
        """Take in a port's sample."""
        port, time_us = sample.tags["id"], sample.time_us
        sent, received = map(sample.values.get, ("port_tx_bytes", "port_rx_bytes"))
        if "serves" not in sample.tags or not (isinstance(sent, int) and isinstance(received, int)):
            return
        then_us, before = self._totals.get(port, (time_us, 0))
        self._totals[port] = time_us, sent + received
        if time_us > then_us:
            rate = (sent + received - before) * 1e6 / (time_us - then_us)
            for gpu in sample.tags["serves"].split(","):
                self._rates.setdefault(gpu, {})[port] = time_us, rate

    def traffic_of(self, gpu: str, time_us: int) -> float:
        """Return the bytes a second of the GPU's busiest port, or 0 if that is unknown."""
        if not (ports := self._rates.get(gpu)):
            return 0.0
        return max(rate if time_us - at < _CURRENT_FOR_US else 0.0 for at, rate in ports.values())
