"""The `simulated` source: made-up GPUs, for demos and for rehearsing alerts."""

import math
from dataclasses import field
from typing import Annotated, Any, Literal

import anyio

from gpustream.fields import lookup
from gpustream.options import Duration, OptionError, Options, Span, between
from gpustream.records import Value
from gpustream.sources.base import Batch, SourceContext
from gpustream.sources.gpu import GpuOptions, GpuSource
from gpustream.sources.services import SourceTraits


class Fault(Options):
    at: Duration = 0.0
    """How long after the start."""
    gpu: Annotated[int, between(0)] = 0
    """The GPU's index."""
    xid: Annotated[int, between(1, 999)] | None = None
    """An event with this code. After 79 the GPU is also lost."""
    lost: bool | Span = False
    """The GPU gives `up: 0`, for good or for this long."""
    hang: bool | Span = False
    """Reads of the GPU block, for good or for this long."""
    ecc: Annotated[int, between(0, 10**9)] | bool = 0
    """`ecc_uncorrectable_errors` rises by this many."""
    count: Annotated[int, between(1, 1000)] = 1
    """How many times it happens, for a burst."""
    every: Span = 0.1
    """Between two of those."""

    def __post_init__(self) -> None:
        if not (self.xid or self.lost or self.hang or self.ecc):
            raise OptionError("a fault needs one of xid, lost, hang and ecc")


class SimulatedOptions(GpuOptions):
    count: Annotated[int, between(1, 1024)] = 8
    """How many GPUs."""
    vendor: Literal["nvidia", "amd"] = "nvidia"
    """Decides the model and the fields it has. Each GPU has links and one process."""
    seed: int = 0
    """With the time since the start, it fixes every value."""
    values: dict[str, int | float] = field(default_factory=dict)
    """Fields pinned to a number. Energy still integrates power."""
    faults: tuple[Fault, ...] = ()
    """Each needs one of `xid`, `lost`, `hang` and `ecc`."""
    duration: Span | None = None
    """The source ends after this long. Default: no end."""

    def __post_init__(self) -> None:
        self.pinned()
        for number, fault in enumerate(self.faults):
            if fault.gpu >= self.count:
                raise OptionError(f"the GPUs are 0 to {self.count - 1}", "faults", number, "gpu")

    def pinned(self) -> dict[str, Value]:
        pinned: dict[str, Value] = {}
        for name, value in self.values.items():
            if not (found := lookup.find(name)):
                raise OptionError(f"unknown field; {lookup.suggestion(name)}", "values", name)
            known, alias = found
            if known.name == "up":
                raise OptionError("to take a GPU down, use a fault with `lost`", "values", name)
            if known.type is str:
                raise OptionError("only numbers can be pinned", "values", name)
            if alias and alias.unit:
                raise OptionError(f"that name has another unit; use {known.name}", "values", name)
            if known.type is int and not (value == int(value) and 0 <= value < 2**64):
                raise OptionError("must be a whole number from 0 to 2^64-1", "values", name)
            pinned[known.name] = known.type(value)
        return pinned


class SimulatedSource(GpuSource):
    options: SimulatedOptions
    driver = "simulated"
    traits = SourceTraits(is_simulated=True)

    def driver_options(self) -> dict[str, Any]:
        options = self.options
        faults = [
            {"at": fault.at + number * fault.every, "gpu": fault.gpu, "xid": fault.xid}
            | {"lost": _seconds(fault.lost), "hang": _seconds(fault.hang), "ecc": int(fault.ecc)}
            for fault in options.faults
            for number in range(fault.count)
        ]
        return {
            "count": options.count,
            "vendor": options.vendor,
            "seed": options.seed,
            "values": options.pinned(),
            "faults": faults,
        }

    def is_endless(self) -> bool:
        return not self.options.duration

    async def open(self, context: SourceContext) -> None:
        await super().open(context)
        self._ends = anyio.current_time() + (self.options.duration or math.inf)

    async def read(self) -> Batch | None:
        with anyio.CancelScope(deadline=self._ends):
            return await super().read()
        return None


def _seconds(lasting: bool | float) -> float:
    return math.inf if lasting is True else float(lasting)
