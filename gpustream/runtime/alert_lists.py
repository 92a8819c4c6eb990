"""Builds the heartbeat in which a pipeline lists the alerts that it has raised on another host."""

from gpustream import __version__
from gpustream.alerts.log import LoggedAlert
from gpustream.config.model import PipelineConfig
from gpustream.formats import heartbeat
from gpustream.node import now_us
from gpustream.records import SEVERITIES, Record, Value, is_fault_of_node
from gpustream.runtime.sink_route import SinkRoute


def status_of(entries: list[LoggedAlert]) -> str:
    """Return `ok`, `warning` or `critical`, as `gpustream alerts --check` would for these."""
    rank = max((each.alert.rank for each in entries if is_fault_of_node(each.alert)), default=0)
    return SEVERITIES[rank] if rank else "ok"


def list_alerts(
    route: SinkRoute,
    config: PipelineConfig,
    host: str,
    origin: str,
    entries: list[LoggedAlert],
    is_complete: bool,
) -> Record:
    """Return a heartbeat with those of a host's alerts that are meant for the route's sink.

    Its entity is `component`, so that no consumer takes it as a sign that the host is alive. For
    the same reason its status is never `ok`.
    """
    status = status_of(entries)
    values: dict[str, Value] = {"status": "unknown" if status == "ok" else status}
    values |= {"alerts_complete": int(is_complete), "interval_seconds": config.heartbeat_interval}
    if config.pages:
        values["pages"] = 1
    return heartbeat.build(
        now_us(),
        {"host": host, "entity": "component", "id": origin, "origin": origin} | config.tags,
        values | {"version": __version__},
        [entry.alert for entry in entries if route.is_meant_for_sink(entry)],
        [],
        min(heartbeat.LARGEST_BYTES, route.sink.largest_record_bytes),
    )
