"""Lists the fields of the agent's samples about itself, whose entity is `component`."""

from gpustream.records import Value

_INTEGERS = (
    *("records_in", "records_written", "records_queued", "records_dropped", "records_rejected"),
    *("records_damaged", "queue_bytes", "failing", "watchers", "cache_bytes", "resident_bytes"),
    *("alerts_firing", "released", "reloads", "records_skipped", "lag_records"),
    *("assigned_partitions", "polls_missed", "lines_left_out"),
    *("dead_letters_deleted", "unclean_stops", "slow_saves"),
)
_FLOATS = (
    *("oldest_age_seconds", "last_error_age_seconds", "interval_seconds", "read_seconds"),
    *("latest_read_seconds", "uptime_seconds", "cpu_seconds", "downtime_seconds"),
)
_TEXTS = ("last_error", "problem", "reload_error", "storage_error")

INTERNAL_COUNTERS = (
    *("records_in", "records_written", "records_dropped", "records_rejected", "records_damaged"),
    *("records_skipped", "reloads", "read_seconds", "cpu_seconds"),
    *("polls_missed", "lines_left_out"),
    *("dead_letters_deleted", "unclean_stops", "slow_saves", "downtime_seconds"),
)
"""These internal fields are counters, which only rise."""
INTERNAL_FIELDS: dict[str, type[Value]] = {
    **dict.fromkeys(_INTEGERS, int),
    **dict.fromkeys(_FLOATS, float),
    **dict.fromkeys(_TEXTS, str),
}
"""This maps each of the agent's own fields to its type."""

CYCLE_FIELDS: dict[str, type[Value]] = {
    "cyclic": int,
    **dict.fromkeys(("cycle_period_seconds", "cycle_strength", "cycle_peak"), float),
}
"""This maps each field that the `cycle` transform adds to its type."""
