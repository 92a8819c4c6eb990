"""Keeps a task's list of other agents' alerts true, by their records and their heartbeats.

The list follows the order of the stream, and never the records' times. A heartbeat adds the alerts
that were missed, and ends those of its origin that it no longer lists. That end is this copy's own
*conclusion*. It goes to the pagers and the stores, but never back to Kafka, where every reader can
draw it for itself.
"""

from typing import NamedTuple

from gpustream.alerts.log import AlertLog, LoggedAlert
from gpustream.alerts.record import resolution
from gpustream.formats import heartbeat
from gpustream.records import Record, Value, is_firing, is_from, origin_of
from gpustream.runtime.fleet.saved_forms import Host
from gpustream.units import microseconds

_MOST_ENDED, _MOST_HEARTBEAT_TIMES, _MOST_ORIGINS = 64, 4, 32
# A relay that was killed sends some seconds of its stream again. A heartbeat that is further back
# than this is from a host whose clock has been set.
_REPEATED_WITHIN_US = 300_000_000
_MISSED_HEARTBEATS = 3
_LOST = "its agent no longer lists it, as after the node was reinstalled"


class Corrections(NamedTuple):
    """This is what a heartbeat shows the list to have been wrong about."""

    missed: list[Record]
    """These alerts are firing."""
    lost: list[Record]
    """These are the resolutions of alerts that are over."""


def note_ended(host: Host, alert_id: Value, is_conclusion: bool = False) -> None:
    """Remember for a while that one of the host's alerts has ended."""
    host.ended.pop(str(alert_id), None)
    host.ended[str(alert_id)] = not is_conclusion
    if len(host.ended) > _MOST_ENDED:
        del host.ended[next(iter(host.ended))]


def is_repeat(alert: Record, host: Host, log: AlertLog) -> bool:
    """Return whether the sinks have had this firing or resolution already, or must not get it."""
    if host.ended.get(str(alert.values.get("alert_id"))):
        return True
    # Another pipeline with the same rule gives its alert the same id, but cannot end this one's.
    entry = log.entry(alert)
    return entry is not None and (is_firing(alert) or is_from(entry.alert, log.origin))


def is_origin_silent(alert: Record, host: Host, time_us: int) -> bool:
    """Return whether no heartbeat can be expected to say if this alert is still firing."""
    return time_us > host.silent_after_us.get(origin_of(alert), 0)


def interval_of(beat: Record) -> float:
    """Return the seconds until the next heartbeat of the same sender."""
    seconds = float(beat.values.get("interval_seconds", 0.0))
    return min(max(seconds, 0.0), heartbeat.LONGEST_INTERVAL_SECONDS)


def note_heartbeat(beat: Record, host: Host, sent_us: int) -> bool:
    """Remember a heartbeat that was sent at `sent_us`, and return False if it is a repeat.

    A write that is repeated can put a heartbeat after an alert that it came before, and it would
    then seem to end that alert.
    """
    origin = origin_of(beat)
    times = host.heartbeats.pop(origin, [])
    if beat.time_us in times or (times and 0 < times[-1] - beat.time_us < _REPEATED_WITHIN_US):
        host.heartbeats[origin] = times
        return False
    host.heartbeats[origin] = [*times, beat.time_us][-_MOST_HEARTBEAT_TIMES:]
    wait_us = _MISSED_HEARTBEATS * microseconds(interval_of(beat))
    host.silent_after_us[origin] = sent_us + wait_us
    if len(host.heartbeats) > _MOST_ORIGINS:
        del host.heartbeats[oldest := next(iter(host.heartbeats))]
        host.silent_after_us.pop(oldest, None)
    return True


def corrections(
    beat: Record, contents: heartbeat.Contents, firing: list[LoggedAlert], tags: dict[str, str]
) -> Corrections:
    """Compare a heartbeat with its host's `firing` alerts, and bring their values up to date.

    `tags` are the pipeline's own, which an alert that was missed is given like any other record.
    """
    origin = origin_of(beat)
    known = {entry.alert.values["alert_id"]: entry for entry in firing}
    missed = []
    for alert in contents.alerts:
        if entry := known.get(alert.values["alert_id"]):
            entry.alert = entry.alert.with_values(entry.alert.values | alert.values)
        elif is_firing(alert) and alert.tags["host"] == beat.tags["host"]:
            missed.append(alert.with_tags(tags))
    lost = [
        resolution(entry.alert, beat.time_us, "lost", _LOST)
        for alert_id, entry in known.items()
        if contents.is_complete and origin and origin_of(entry.alert) == origin
        if alert_id not in contents.alert_ids
    ]
    return Corrections(missed, lost)
