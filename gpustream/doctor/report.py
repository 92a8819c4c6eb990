"""Defines the report of `gpustream doctor`. These structs are the shape of its JSON output."""

from typing import Literal

from msgspec import Struct

from gpustream.records import Value


class GpuReport(Struct):
    """This says whether one GPU, and each of its fields, could be read."""

    index: str
    tags: dict[str, str]
    problem: str | None
    """This says why the GPU was lost, hung or unreadable, if it was at any time during the
    check."""
    fields: dict[str, str]
    """This maps each field, and `events`, to ok, unsupported, denied, failed or needs_reset."""


class Comparison(Struct):
    """This compares gpustream's readings of one field of one GPU with the tool's values."""

    gpu: str
    """This is gpustream's index of the GPU, or the tool's name for a GPU that gpustream lacks."""
    part: str | None
    """This names a link or a MIG instance, such as `link 3`. It is None for the GPU itself."""
    field: str
    agrees: bool
    gpustream: list[Value]
    """These are the lowest and highest readings: one item if they are equal, none if unread."""
    tool: list[Value]
    """These are the tool's distinct values, in the order in which it gave them."""


class ToolReport(Struct):
    """This is the result of the comparison with one vendor's tool."""

    name: str
    is_installed: bool
    problems: list[str]
    """These describe each run of the tool that failed, hung or printed something unreadable."""
    comparisons: list[Comparison]
    not_compared: list[str]
    """gpustream reads these fields on this machine, but the tool gave no value for them."""

    def disagreements(self) -> list[Comparison]:
        """Return the comparisons in which none of the tool's values fits."""
        return [comparison for comparison in self.comparisons if not comparison.agrees]


class PollCost(Struct):
    """This is the cost of polling the default fields of all of a driver's GPUs once a second."""

    polls: int
    wall_seconds: float
    """This is the mean time that one poll spent reading."""
    longest_wall_seconds: float
    cpu_seconds: float | None
    """This is the driver process's CPU time for one poll. It is None if that process was
    replaced."""


class CallTimes(Struct):
    """This says how long the calls to one function of the vendor's library took."""

    function: str
    calls: int
    median_seconds: float
    longest_seconds: float


class BlindRule(Struct):
    """This says why a default rule cannot fire on some GPUs, and what would fix that."""

    rule: str
    gpus: list[str]
    kind: Literal["fixable", "no_such_part", "other_vendor"]
    why: str
    remedy: str | None
    field: str | None
    """This is the field that gives no value, if that is the cause."""
    is_partial: bool
    """If this is true, the rule still sees the faults that its other fields show."""


class DriverReport(Struct):
    """This holds all the findings about one driver and its GPUs."""

    driver: str
    versions: str
    gpus: list[GpuReport]
    tool: ToolReport
    cost: PollCost | None
    blind_rules: list[BlindRule]
    calls: list[CallTimes] = []
    """These are the timings of the library's functions, with the slowest first."""
    call_problems: list[str] = []
    """These describe the calls that hung or crashed while they were being timed."""


class Report(Struct):
    """This is the whole report, on every driver."""

    version: str
    drivers: list[DriverReport]
    unavailable: dict[str, str]
    """This maps each driver that could not be opened to the reason."""
    broken: list[str]
    """These unavailable drivers have their library or kernel module installed, so their GPUs may
    have been missed."""
    status: Literal["agrees", "partly_compared", "not_compared", "disagrees", "unreadable"]
    verdict: str

    def has_failed(self) -> bool:
        """Return whether the command should exit with status 1."""
        return self.status in ("disagrees", "unreadable")
