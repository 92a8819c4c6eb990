"""The one envelope for samples, events, alerts and jobs."""

from typing import Literal, get_args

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

SERIES_TAGS = ("host", "entity", "id")
JOB_TAGS = ("job_id", "user", "scheduler", "namespace", "pod", "container")
"""What a record takes from the job that it belongs to."""
BUILT_IN_TAGS = frozenset(
    {*SERIES_TAGS, "index", "vendor", "model", "pci", "serial", "parent", "simulated"}
    | {"profile", "gpu_instance_id", "compute_instance_id", "partition_id", "link_id"}
    | {"process_id", "process_name"}
    | {"event", "code", "severity", "rule", "role", "job_ids", *JOB_TAGS}
)
# The values of events, alerts and jobs. Those of samples are in the field catalog.
VALUE_TYPES: dict[str, type[Value]] = {
    **dict.fromkeys(("message", "action", "process", "alert_id", "state", "field", "reason"), str),
    **dict.fromkeys(("count", "earlier", "pid", "since_us", "start_us", "step_us"), int),
    **dict.fromkeys(("link", "gpu_instance", "compute_instance"), int),
    **dict.fromkeys(("detail", "boot_id"), str),
    "value": float,
    **dict.fromkeys(("devices", "origin"), str),
    **dict.fromkeys(("attempt", "gpus", "ecc_errors", "xids"), int),
    **dict.fromkeys(("memory_peak_bytes", "memory_total_bytes"), int),
    **dict.fromkeys(
        ("duration_seconds", "gpu_seconds", "idle_seconds", "throttled_seconds"), float
    ),
    **dict.fromkeys(("energy_joules", "power_avg_watts", "coverage_percent"), float),
    **dict.fromkeys(("gpu_util_avg_percent", "gpu_util_p95_percent"), float),
}


class Record(msgspec.Struct, frozen=True, gc=False, tag_field="v", tag=VERSION):
    """One sample, event, alert or job. Records share their dicts: never change one in place."""

    kind: Kind
    time_us: int
    tags: dict[str, str]
    values: dict[str, Value]

    @property
    def series(self) -> Series:
        """Host, entity and id: what stays the same while other tags come and go."""
        tags = self.tags
        return tags["host"], tags["entity"], tags["id"]

    def with_values(self, values: dict[str, Value]) -> "Record":
        return Record(self.kind, self.time_us, self.tags, values)

    def with_tags(self, tags: dict[str, str]) -> "Record":
        """Adds those that it lacks."""
        return Record(self.kind, self.time_us, self.tags | tags | self.tags, self.values)
