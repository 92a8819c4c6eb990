"""The one envelope for samples, events, alerts and jobs."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import msgspec

Kind = Literal["sample", "event", "alert", "job"]
Severity = Literal["info", "warning", "critical"]
Action = Literal["none", "restart_app", "reset_gpu", "reboot_node", "contact_support"]
Entity = Literal[
    "gpu", "mig", "partition", "link", "process", "nvswitch", "job", "node", "component"
]
Value = int | float | str
Series = tuple[str, str, str]

VERSION = 1
KINDS: tuple[Kind, ...] = get_args(Kind)
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
_ACTIONS = get_args(Action)

SLICES = ("mig", "partition")
SOURCE_DOWN, STORAGE_DOWN = "source_down", "storage_down"
SINK_DOWN, RECORDS_LOST = "sink_down", "records_lost"
AGENT_RULES = SOURCE_DOWN, STORAGE_DOWN, SINK_DOWN, RECORDS_LOST
"""The rules of the alerts that the agent raises about itself."""
INVENTORY = "inventory"
"""The event by which the agent says that a GPU is `missing` from its driver, or is `forgotten`."""
CONTROL_EVENTS = frozenset(
    {"boot", "restart", "clock_step", "release", "resume", "clear", "started", INVENTORY}
    | {"job_start", "job_stop"}
)
"""The events that tell transforms how to read the rest of the stream."""

SERIES_TAGS = ("host", "entity", "id")
JOB_TAGS = ("job_id", "user", "scheduler", "namespace", "pod", "container")
"""What a record takes from the job that it belongs to."""
OF_ONE_DEVICE = frozenset(
    {"index", "vendor", "model", "pci", "serial", "parent", "job_ids", *JOB_TAGS}
    | {"profile", "gpu_instance_id", "compute_instance_id", "partition_id", "link_id"}
    | {"process_id", "process_name", "role"}
)
"""The tags of a sample that are not true of its whole node."""
BUILT_IN_TAGS = OF_ONE_DEVICE | {*SERIES_TAGS, "simulated", "event", "code", "severity", "rule"}
# The values of events, alerts and jobs. Those of samples are in the field catalog.
VALUE_TYPES: dict[str, type[Value]] = {
    **dict.fromkeys(("message", "action", "process", "alert_id", "state", "field", "reason"), str),
    **dict.fromkeys(("count", "earlier", "pid", "since_us", "start_us", "step_us"), int),
    **dict.fromkeys(("link", "gpu_instance", "compute_instance"), int),
    **dict.fromkeys(("detail", "boot_id"), str),
    "value": float,
    **dict.fromkeys(("devices", "origin"), str),
    **dict.fromkeys(("attempt", "gpus", "expected_gpus", "ecc_errors", "xids"), int),
    "exclusive": int,
    "shared_seconds": float,
    **dict.fromkeys(("memory_peak_bytes", "memory_total_bytes"), int),
    **dict.fromkeys(
        ("duration_seconds", "gpu_seconds", "idle_seconds", "throttled_seconds"), float
    ),
    **dict.fromkeys(("energy_joules", "power_avg_watts", "coverage_percent"), float),
    **dict.fromkeys(("gpu_util_avg_percent", "gpu_util_p95_percent"), float),
}


class SharedTags(dict[str, str]):
    """Tags that all samples of a series share, so what is made of them can be kept with them."""

    __slots__ = ("line_prefix",)
    line_prefix: bytes


class CompactValues(Mapping[str, Value]):
    """Stands in for a sample's dict where all of a pipeline takes it, which saves a fifth.

    Its numbers are finite, of their declared types and within 63 bits.
    """

    __slots__ = ("struct",)

    def __init__(self, struct: msgspec.Struct) -> None:
        self.struct = struct

    def get(self, name: str, default: Any = None) -> Any:
        # A struct's only attributes that do not begin with an underscore are its fields.
        return default if name[:1] == "_" else getattr(self.struct, name, default)

    def __getitem__(self, name: str) -> Value:
        value: Value | None = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self.struct.__struct_fields__)

    def __len__(self) -> int:
        return len(self.struct.__struct_fields__)


def can_be_compact(name: str) -> bool:
    """Whether `CompactValues` can hold a field of this name."""
    return name.isascii() and name.isidentifier() and name[0] != "_"


def plain(values: object) -> object:
    """For msgspec's encoders, as their `enc_hook`."""
    if not isinstance(values, CompactValues):
        raise TypeError(f"a record cannot hold a {type(values).__name__}")
    return values.struct


class PartitionTime(NamedTuple):
    """How far a stream that several hosts share has come."""

    partition: str
    time_us: int
    watched_since_us: int
    """Silence before this proves nothing."""


class Record(msgspec.Struct, frozen=True, gc=False, tag_field="v", tag=VERSION, omit_defaults=True):
    """One sample, event, alert or job. Records share their dicts: never change one in place."""

    kind: Kind
    time_us: int
    tags: dict[str, str]
    values: dict[str, Value]
    extra: str = ""
    """The keys that a newer gpustream has added to the envelope, as a JSON object."""

    @property
    def series(self) -> Series:
        """Host, entity and id: what stays the same while other tags come and go."""
        tags = self.tags
        return tags["host"], tags["entity"], tags["id"]

    @property
    def rank(self) -> int:
        """Its severity's place among SEVERITIES. An unknown one counts as a warning."""
        severity = self.tags.get("severity")
        return SEVERITIES.index(severity if severity in SEVERITIES else "warning")

    def with_values(self, values: dict[str, Value]) -> "Record":
        return Record(self.kind, self.time_us, self.tags, values, self.extra)

    def with_tags(self, tags: dict[str, str]) -> "Record":
        """Adds those that it lacks."""
        if self.tags.keys() >= tags.keys():
            return self
        merged = self.tags | tags | self.tags
        return Record(self.kind, self.time_us, merged, self.values, self.extra)


def is_fault_of_node(alert: Record) -> bool:
    """Return whether an alert speaks against its node. One outage of a server that all the nodes
    write to must not have a whole cluster drained, and nor must an idle job or a missing bill."""
    harmless = SINK_DOWN, RECORDS_LOST, "jobs_uncounted", "job_gpu_unknown"
    return alert.tags["entity"] != "job" and alert.tags.get("rule") not in harmless


def action_rank(values: Mapping[str, Value]) -> int:
    """Return how drastic the action of an alert or event is, from 0 for none."""
    action = values.get("action")
    return _ACTIONS.index(action) if action in _ACTIONS else 0


def info_event(
    time_us: int, name: str, tags: dict[str, str], message: str, more: dict[str, Value]
) -> Record:
    values: dict[str, Value] = {"message": message, "action": "none", "count": 1}
    return Record("event", time_us, tags | {"event": name, "severity": "info"}, values | more)
