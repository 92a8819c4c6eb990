"""Defines `Record`, the one type that carries every kind of record."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, get_args

import msgspec

Kind = Literal["sample", "event", "alert", "job", "heartbeat"]
Severity = Literal["info", "warning", "critical"]
Action = Literal["none", "restart_app", "reset_gpu", "reboot_node", "contact_support"]
Entity = Literal[
    "gpu",
    "mig",
    "partition",
    "link",
    "process",
    "nvswitch",
    "job",
    "node",
    "component",
    "port",
    "pcie",
]
Value = int | float | str
Series = tuple[str, str, str]

VERSION = 1
KINDS: tuple[Kind, ...] = get_args(Kind)
USUAL_KINDS = tuple(kind for kind in KINDS if kind != "heartbeat")
"""A sink gets these kinds unless its type or its `records` option says otherwise."""
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
_ACTIONS = get_args(Action)

FIRING, RESOLVED = "firing", "resolved"
"""These are the two values of an alert's `state`."""
SLICES = ("mig", "partition")
"""These entities are parts of a GPU that can each be given to a different job."""
SOURCE_DOWN, STORAGE_DOWN = "source_down", "storage_down"
SINK_DOWN, RECORDS_LOST = "sink_down", "records_lost"
HOST_SILENT = "host_silent"
"""This is the rule of the server's alert about hosts whose heartbeats have stopped."""
JOB_STALLED, JOB_STRAGGLER = "job_stalled", "job_straggler"
AGENT_RULES = SOURCE_DOWN, STORAGE_DOWN, SINK_DOWN, RECORDS_LOST
"""These are the rules of the alerts that the agent raises about itself."""

SERIES_TAGS = ("host", "entity", "id")
JOB_TAGS: tuple[str, ...] = ("job_id", "user", "scheduler", "namespace", "pod", "container")
JOB_TAGS += ("pod_uid", "pod_owner", "pod_owner_kind")
"""A record takes these tags from the job that it belongs to, and also its pod's labels."""
POD_LABEL_PREFIX = "pod_label_"
ACCOUNTING_TAGS = ("account", "partition")
"""Only a job's own records have these. A pipeline's `tags` may use the names too."""
OF_ONE_DEVICE = frozenset(
    {"index", "vendor", "model", "pci", "serial", "parent", "job_ids", *JOB_TAGS}
    | {"profile", "gpu_instance_id", "compute_instance_id", "partition_id", "link_id"}
    | {"process_id", "process_name", "role"}
    | {"link_layer", "serves", "serves_index"}
)
"""These tags describe one device or job, so they are left off a record about the whole node."""
BUILT_IN_TAGS = OF_ONE_DEVICE | {*SERIES_TAGS, "simulated", "event", "code", "severity", "rule"}
# These are the types of the values of events, alerts and jobs. The field catalog has the samples'.
VALUE_TYPES: dict[str, type[Value]] = {
    **dict.fromkeys(("message", "action", "process", "alert_id", "state", "field", "reason"), str),
    **dict.fromkeys(("count", "earlier", "pid", "since_us", "start_us", "step_us"), int),
    **dict.fromkeys(("link", "gpu_instance", "compute_instance"), int),
    **dict.fromkeys(("detail", "boot_id", "runbook_url"), str),
    "value": float,
    **dict.fromkeys(("devices", "origin"), str),
    **dict.fromkeys(("attempt", "gpus", "expected_gpus", "ecc_errors", "xids"), int),
    **dict.fromkeys(("exclusive", "about_job"), int),
    **dict.fromkeys(("shared_seconds", "stalled_seconds"), float),
    **dict.fromkeys(("suspect", "suspect_host", "suspect_reason"), str),
    **dict.fromkeys(("memory_peak_bytes", "memory_total_bytes"), int),
    **dict.fromkeys(
        ("duration_seconds", "gpu_seconds", "idle_seconds", "throttled_seconds"), float
    ),
    **dict.fromkeys(("energy_joules", "power_avg_watts", "coverage_percent"), float),
    **dict.fromkeys(("gpu_util_avg_percent", "gpu_util_p95_percent"), float),
    **dict.fromkeys(("silence_id", "silenced_by", "silenced_gpus", "silenced_rules"), str),
    **dict.fromkeys(("silenced", "silenced_until_us", "acknowledged_us", "grouped_alerts"), int),
    **dict.fromkeys(("acknowledged_by", "acknowledged_note", "hostlist", "grouped_devices"), str),
}
HEARTBEAT_VALUE_TYPES: dict[str, type[Value]] = {
    **dict.fromkeys(("status", "blind", "version"), str),
    **dict.fromkeys(("alerts_complete", "gpus", "pages"), int),
    "interval_seconds": float,
}


class PartitionTime(NamedTuple):
    """This is the time that a Kafka partition has reached, across all the hosts that write to
    it."""

    time_us: int
    watched_since_us: int
    """The partition has been read without a break since this time. A host's silence before it
    may have been an outage of Kafka, so it does not count."""


class Record(msgspec.Struct, frozen=True, gc=False, tag_field="v", tag=VERSION, omit_defaults=True):
    """A record is one sample, event, alert, job report or heartbeat.

    Records share their dicts with each other and among sinks, so never change one in place.
    """

    kind: Kind
    time_us: int
    tags: dict[str, str]
    values: dict[str, Value]
    extra: str = ""
    """This holds any other top-level keys as a JSON object: a heartbeat's `records`, and those that
    a newer gpustream has added."""

    @property
    def series(self) -> Series:
        """The host, entity and id identify what the record is about, whatever its other tags
        are."""
        tags = self.tags
        return tags["host"], tags["entity"], tags["id"]

    @property
    def rank(self) -> int:
        """This is the severity's index in SEVERITIES. An unknown severity counts as a warning."""
        severity = self.tags.get("severity")
        return SEVERITIES.index(severity if severity in SEVERITIES else "warning")

    def with_values(self, values: dict[str, Value]) -> "Record":
        """Return a copy of the record with these values in place of its own."""
        return Record(self.kind, self.time_us, self.tags, values, self.extra)

    def with_tags(self, tags: dict[str, str]) -> "Record":
        """Return the record with these tags added. A tag that it already has keeps its value."""
        if self.tags.keys() >= tags.keys():
            return self
        merged = self.tags | tags | self.tags
        return Record(self.kind, self.time_us, merged, self.values, self.extra)


def is_job_tag(tag: str) -> bool:
    """Return whether a record takes this tag from the job that it belongs to."""
    return tag in JOB_TAGS or tag.startswith(POD_LABEL_PREFIX)


def job_tags_in(tags: Mapping[str, str]) -> dict[str, str]:
    """Return those of these tags that describe a job."""
    return {tag: text for tag, text in tags.items() if is_job_tag(tag)}


def node_tags_in(tags: Mapping[str, str]) -> dict[str, str]:
    """Return these tags without those that describe one device or job."""
    return {
        tag: text for tag, text in tags.items() if not (tag in OF_ONE_DEVICE or is_job_tag(tag))
    }


def is_fault_of_node(alert: Record) -> bool:
    """Return whether an alert means that its node is unhealthy.

    An outage of a server that all the nodes write to must not get a whole cluster drained. Nor
    must an idle job, a job that was not accounted, or a team's rule on its own jobs.
    """
    harmless = SINK_DOWN, RECORDS_LOST, "jobs_uncounted", "job_gpu_unknown"
    is_about_a_job = alert.tags["entity"] == "job" or "about_job" in alert.values
    return not is_about_a_job and alert.tags.get("rule") not in harmless


def action_rank(values: Mapping[str, Value]) -> int:
    """Return how drastic the action of an alert or event is, from 0 for none."""
    action = values.get("action")
    return _ACTIONS.index(action) if action in _ACTIONS else 0


def is_firing(alert: Record) -> bool:
    """Return whether the record says that an alert has begun."""
    return alert.values.get("state") == FIRING


def is_resolved(alert: Record) -> bool:
    """Return whether the record says that an alert has ended."""
    return alert.values.get("state") == RESOLVED


def origin_of(record: Record) -> str:
    """Return the name of the pipeline that made an alert or a heartbeat, or else nothing."""
    return str((record.tags if record.kind == "heartbeat" else record.values).get("origin", ""))


def is_from(record: Record, origin: str) -> bool:
    """Return whether an alert or a heartbeat is from this pipeline, or from one copy of it."""
    return f"{origin_of(record)}/".startswith(f"{origin}/")
