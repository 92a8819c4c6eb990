"""What `gpustream doctor` found. These structs are the shape of its JSON output."""

from typing import Literal

from msgspec import Struct

from gpustream.records import Value


class GpuReport(Struct):
    index: str
    tags: dict[str, str]
    problem: str | None
    """Why the GPU was lost, hung or unreadable at some time during the check."""
    fields: dict[str, str]
    """The status of each field, and of `events`: ok, unsupported, denied, failed or needs_reset."""


class Comparison(Struct):
    gpu: str
    """gpustream's index of the GPU, or the tool's name for a GPU that gpustream lacks."""
    part: str | None
    """A link or a MIG instance, such as `link 3`."""
    field: str
    agrees: bool
    gpustream: list[Value]
    """The lowest and the highest reading. It has one item if they are equal, or may be empty."""
    tool: list[Value]
    """The tool's different values, in the order in which it gave them."""


class ToolReport(Struct):
    name: str
    is_installed: bool
    problems: list[str]
    """Each run of the tool that failed, hung or printed something that could not be read."""
    comparisons: list[Comparison]
    not_compared: list[str]
    """The fields that gpustream reads here and for which the tool gave no value."""

    def disagreements(self) -> list[Comparison]:
        return [one for one in self.comparisons if not one.agrees]


class PollCost(Struct):
    """The cost of polling the default fields of all of a driver's GPUs once a second."""

    polls: int
    wall_seconds: float
    """The mean time that one poll spent reading."""
    longest_wall_seconds: float
    cpu_seconds: float | None
    """The driver process's CPU time for one poll. It is unknown if that process was replaced."""


class CallTimes(Struct):
    function: str
    calls: int
    median_seconds: float
    longest_seconds: float


class BlindRule(Struct):
    rule: str
    gpus: list[str]
    kind: Literal["mendable", "no_such_part", "other_vendor"]
    why: str
    remedy: str | None
    field: str | None
    """The field that gives no value, if that is the cause."""
    is_partial: bool
    """The rule still sees the faults that its other fields show."""


class DriverReport(Struct):
    driver: str
    versions: str
    gpus: list[GpuReport]
    tool: ToolReport
    cost: PollCost | None
    blind_rules: list[BlindRule]
    calls: list[CallTimes] = []
    """The slowest function comes first."""
    call_problems: list[str] = []
    """The calls that hung or crashed while they were being timed."""


class Report(Struct):
    version: str
    drivers: list[DriverReport]
    unavailable: dict[str, str]
    """Why each driver that has no report could not be opened."""
    broken: list[str]
    """Those of them whose library or kernel module is installed, so that GPUs may be missed."""
    status: Literal["agrees", "partly_compared", "not_compared", "disagrees", "unreadable"]
    verdict: str

    def has_failed(self) -> bool:
        return self.status in ("disagrees", "unreadable")
