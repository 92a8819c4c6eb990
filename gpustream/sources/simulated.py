"""Implements the `simulated` source, which makes up GPUs for demos and for rehearsing alerts."""

import math
from dataclasses import field
from typing import Annotated, Any, Literal

import anyio

from gpustream.fields import lookup
from gpustream.options import Duration, OptionError, Options, Span, between
from gpustream.records import Value
from gpustream.sources.base import Batch, SourceContext
from gpustream.sources.gpu import GpuOptions, GpuSource


class Fault(Options):
    """This schedules one fault, or a burst of them, on a simulated GPU."""

    at: Duration = 0.0
    """The time from the source's start until the fault."""
    gpu: Annotated[int, between(0)] = 0
    """The index of the GPU that has the fault."""
    xid: Annotated[int, between(1, 999)] | None = None
    """The code of an Xid event to emit. After Xid 79 the GPU is also lost."""
    lost: bool | Span = False
    """Whether the GPU reports `up: 0`. Give `true` to lose it for good, or a duration."""
    hang: bool | Span = False
    """Whether reads of the GPU block. Give `true` to hang it for good, or a duration."""
    ecc: Annotated[int, between(0, 10**9)] | bool = 0
    """The number of errors to add to `ecc_uncorrectable_errors`."""
    count: Annotated[int, between(1, 1000)] = 1
    """The number of times that the fault happens."""
    every: Span = 0.1
    """The time between two repeats of the fault."""

    def __post_init__(self) -> None:
        if not (self.xid or self.lost or self.hang or self.ecc):
            raise OptionError("a fault needs one of xid, lost, hang and ecc")


class SimulatedOptions(GpuOptions):
    """These are the options of the `simulated` source."""

    count: Annotated[int, between(1, 1024)] = 8
    """The number of GPUs."""
    vendor: Literal["nvidia", "amd"] = "nvidia"
    """The GPUs' vendor, which decides their model and their fields. Each GPU has links and one
    process."""
    seed: int = 0
    """The random seed. The same seed gives the same values at the same time since the start."""
    values: dict[str, int | float] = field(default_factory=dict)
    """The fields to pin to a constant, with their numbers. Energy is still the integral of
    power."""
    faults: tuple[Fault, ...] = ()
    """The faults to inject. Each needs one of `xid`, `lost`, `hang` and `ecc`."""
    duration: Span | None = None
    """The time after which the source ends. Default: it never ends."""

    def __post_init__(self) -> None:
        self.pinned()
        for number, fault in enumerate(self.faults):
            if fault.gpu >= self.count:
                raise OptionError(f"the GPUs are 0 to {self.count - 1}", "faults", number, "gpu")

    def pinned(self) -> dict[str, Value]:
        """Return `values` under the fields' standard names and types, or raise OptionError."""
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
    """This polls simulated GPUs, through the same driver process and watches as real ones."""

    options: SimulatedOptions
    driver = "simulated"

    def is_simulated(self) -> bool:
        return True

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
    """Return how long a fault lasts: forever for True, no time for False, or the given seconds."""
    return math.inf if lasting is True else float(lasting)
