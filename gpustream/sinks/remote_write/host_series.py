"""Turns one host's records into the points that scrapes of it would have given.

A dialect needs a whole host at once, since one series can take its labels from a job and its value
from a MIG instance's GPU. So the records are gathered into the same state that the `prometheus`
sink serves, on the records' own clock, and a page is written from it after each poll. A series that
was on the last page and is not on this one gets a stale marker.

After an outage, alerts, events and jobs overtake the samples in the queue, but each series must
arrive in the order of time. So there are two pages, each with a clock of its own. The page of the
alerts and events is written as those come. The page of the devices follows the samples, and takes
in an event or a job only when the samples have reached its time.
"""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from gpustream import events
from gpustream.alerts.silences import Silences
from gpustream.formats import heartbeat
from gpustream.formats.prometheus.dialect import Dialect, ScrapeInput
from gpustream.formats.prometheus.native import SILENCED_TAGS, Native, write_alerts, write_events
from gpustream.formats.prometheus.tally import Tally
from gpustream.formats.prometheus.text import Page, parse_labels
from gpustream.records import Record, Series, Value, is_firing, origin_of
from gpustream.sinks.current import CurrentState
from gpustream.sinks.remote_write.wire import Point, encode_labels

# A field that has come only once has no known interval. It lasts as long as Prometheus looks back.
_LONGEST_AGE_SECONDS = 300.0
_REPEAT_ALERTS_US = 15_000_000
_LONGEST_POLL_US, _CLOCK_STEP_US = 1_000_000, 120_000_000
_MOST_WAITING = 10_000


class _PageSeries:
    """This remembers the last point of each series on a page."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels
        self._last: dict[tuple[str, str], Point] = {}
        self.time_ms = 0

    def points(self, page: Page, time_us: int, zero_new_counters: bool = False) -> list[Point]:
        """Return a point for each series on the page, and a stale marker for each that has gone.

        With `zero_new_counters`, a new counter is first given as 0, or `increase` would miss it.
        """
        earliest_ms = self.time_ms + (2 if zero_new_counters else 1)
        is_later = time_us // 1000 >= earliest_ms
        # A store refuses a second value for one time, so a change within it is put just after.
        time_ms = max(time_us // 1000, earliest_ms)
        before, self._last, points = self._last, {}, []
        for name, label_text, text in page.series():
            value: Any = text
            known = before.pop((name, label_text), None)
            series = known.series if known else self._encode(name, label_text)
            point = self._last[name, label_text] = Point(series, time_ms, float(value))
            if not known and zero_new_counters and name.endswith("_total"):
                points.append(Point(series, time_ms - 1, 0.0))
            if is_later or not known or known.value != point.value:
                points.append(point)
        points += (Point(gone.series, time_ms, None) for gone in before.values())
        if points:
            self.time_ms = time_ms
        return points

    def _encode(self, name: str, label_text: str) -> bytes:
        # As in a scrape, a series' own `job` or `instance` must not replace that of its agent.
        own = {
            f"exported_{label}" if label in ("job", "instance") else label: text
            for label, text in parse_labels(label_text).items()
        }
        return encode_labels({**self._labels, **own, "__name__": name})


class HostSeries:
    """Give this a host's records with `add`, and call `end_poll` after the last of a batch."""

    def __init__(
        self,
        dialect: Dialect,
        labels: Mapping[str, str],
        has_rules: bool,
        earliest_us: int,
        expects_heartbeats: bool,
    ) -> None:
        """`labels` are added to every series that lacks them. An event or an alert from before
        `earliest_us` is written at that time."""
        self._awaits_heartbeat = expects_heartbeats
        """Until a heartbeat has listed the alerts, a count of 0 could hide one that is firing."""
        self._has_unknown_alerts = False
        """The last heartbeat listed alerts by their ids alone, so their severities are unknown."""
        self._created_at, self._first_written_us = time.monotonic(), 0
        self._earliest_us = earliest_us
        self.time_us = 0
        """This is the time of the latest sample."""
        self._dialect, self._is_native = dialect, isinstance(dialect, Native)
        self._has_rules, self._has_alert_series = has_rules, self._is_native or has_rules
        self._current = CurrentState(_LONGEST_AGE_SECONDS, clock=lambda: self.time_us / 1e6)
        self._poll: set[Series] = set()
        self._ahead_of_samples: deque[Record] = deque()
        self._alerts: dict[Value, Record] = {}
        self._silences = Silences()
        self._events, self._events_up_to_samples = Tally(), Tally()
        self._device_page, self._alert_page = _PageSeries(labels), _PageSeries(labels)
        self._alerts_written_us = 0
        self._is_blind: bool | None = None

    def begins_next_poll(self, record: Record) -> bool:
        """Return whether `end_poll` must be called before this record is added."""
        is_apart = abs(record.time_us - self.time_us) > _LONGEST_POLL_US
        return (
            record.kind == "sample"
            and bool(self._poll)
            and (is_apart or record.series in self._poll)
        )

    def add(self, record: Record) -> list[Point]:
        """Take in a record, and return any points that it gives at once."""
        if record.kind == "sample":
            if record.time_us < self.time_us - _CLOCK_STEP_US:
                # The clock was set back. Send the earlier times, though the store may refuse them.
                self.time_us = self._alerts_written_us = self._earliest_us = 0
                self._device_page.time_ms = self._alert_page.time_ms = 0
            self.time_us = max(record.time_us, self.time_us) if self._poll else record.time_us
            while self._ahead_of_samples and self._ahead_of_samples[0].time_us <= self.time_us:
                self._apply_to_device_page(self._ahead_of_samples.popleft())
            self._apply_to_device_page(record)
            self._poll.add(record.series)
            return []
        if record.kind == "heartbeat":
            self._follow_heartbeat(record)
        elif record.kind == "alert":
            self._note_alert(record)
        else:
            self._ahead_of_samples.append(record)
            if len(self._ahead_of_samples) > _MOST_WAITING:
                self._apply_to_device_page(self._ahead_of_samples.popleft())
            is_about_silence = record.tags.get("event") in (events.SILENCE, events.SILENCE_END)
            if record.kind == "job" or not (self._is_native or is_about_silence):
                return []
            if is_about_silence:
                self._silences.replace(record.tags["host"], self._silences.after_event(record))
            if self._is_native:
                self._events.add(record)
        # An old line of a log is counted now, as a store would refuse a point at its time.
        return self._write_alerts(max(record.time_us, self.time_us, self._earliest_us))

    def end_poll(self) -> list[Point]:
        """Return the points of the samples that have been added since the last call."""
        if not self._poll:
            return []
        self._poll.clear()
        alerts = [each for each in self._alerts.values() if each.time_us <= self.time_us]
        records = self._current.samples(), alerts, self._current.jobs()
        present = ScrapeInput(*records, self._events_up_to_samples, self.time_us / 1e6)
        self._dialect.write_devices(page := Page(), present)
        points = self._device_page.points(page, self.time_us)
        if self.time_us - self._alerts_written_us >= _REPEAT_ALERTS_US:
            points += self._write_alerts(self.time_us)
        return points

    def end_alerts(self, time_us: int) -> list[Point]:
        """Return a stale marker for each series of the host's alerts and events."""
        return self._alert_page.points(Page(), time_us)

    def end_devices(self, time_us: int) -> list[Point]:
        """Return a stale marker for each series of the host's devices."""
        return self._device_page.points(Page(), time_us)

    def _apply_to_device_page(self, record: Record) -> None:
        self._current.update([record])
        if record.kind == "event":
            self._events_up_to_samples.add(record)
        self._dialect.observe(record, self._events_up_to_samples, self.time_us / 1e6)

    def _note_alert(self, alert: Record) -> None:
        self._has_alert_series |= alert.tags["entity"] != "component"
        if is_firing(alert):
            self._alerts[alert.values.get("alert_id", "")] = alert
        else:
            self._alerts.pop(alert.values.get("alert_id", ""), None)

    def _follow_heartbeat(self, beat: Record) -> None:
        """Learn of the alerts and silences from before a restart, and drop those that are over."""
        contents = heartbeat.contents_of(beat)
        if beat.tags["entity"] == "node" and self._has_rules:
            self._is_blind = "blind" in beat.values
        if contents.is_complete:
            self._alerts = {
                alert_id: alert
                for alert_id, alert in self._alerts.items()
                if alert_id in contents.alert_ids or origin_of(alert) != origin_of(beat)
            }
            host = beat.tags["host"]
            listed = self._silences.after_heartbeat(host, origin_of(beat), contents.events)
            self._silences.replace(host, listed)
        for alert in contents.alerts:
            self._note_alert(alert)
        if contents.is_complete and beat.tags["entity"] == "node":
            self._awaits_heartbeat = False
            self._has_unknown_alerts = not contents.alert_ids <= self._alerts.keys()

    def _can_count_alerts(self, time_us: int) -> bool:
        """Return whether every firing alert is known, as far as it ever will be.

        Heartbeats may never come, as from an agent of 0.1.0, so the wait for one ends. Both clocks
        must show that it has, since old records skew theirs and an outage skews the sink's.
        """
        self._first_written_us = self._first_written_us or time_us
        waited = min((time_us - self._first_written_us) / 1e6, time.monotonic() - self._created_at)
        if waited > heartbeat.LONGEST_INTERVAL_SECONDS:
            self._awaits_heartbeat = False
        return not (self._awaits_heartbeat or self._has_unknown_alerts)

    def _write_alerts(self, time_us: int) -> list[Point]:
        if not self._has_alert_series:
            return []
        self._alerts_written_us = max(time_us, self._alerts_written_us)
        for silence in self._silences.expired(time_us):
            self._silences.remove(silence.node, silence.id)
        alerts = [
            alert.with_tags(SILENCED_TAGS) if self._silences.covering(alert) else alert
            for alert in self._alerts.values()
        ]
        page, present = Page(), ScrapeInput([], alerts, [], self._events, 0)
        write_events(page, present)
        with_counts = self._can_count_alerts(time_us)
        write_alerts(page, present._replace(is_blind=self._is_blind), with_counts)
        return self._alert_page.points(page, time_us, zero_new_counters=True)
