"""Evaluates the `outlier` condition: a GPU's value stays far from that of its peers."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpustream import events
from gpustream.alerts.conditions.base import FieldCondition
from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.rules import Number, Rule, show
from gpustream.alerts.state import Alert, RuleState, SeriesState
from gpustream.jobs.meter import names_device
from gpustream.records import Record
from gpustream.units import format_duration, microseconds

_SMALLEST_GROUP = 3
# A firing alert resolves only within this share of the distance, so that it does not flap.
_CLEAR_SHARE = 0.75
_LONGEST_INTERVAL_US = 90_000_000
_MOST_JOBS = 256
_MOST_IN_A_POLL = 1024


class _Reading(NamedTuple):
    state: SeriesState
    rule_state: RuleState
    time_us: int
    value: Number


@dataclass(slots=True)
class _Host:
    poll: dict[str, _Reading] = field(default_factory=dict)
    """These are the readings of the poll in progress, by GPU. Only readings of one poll are
    compared, because a busy GPU's values change from one poll to the next."""
    jobs: dict[str, list[str]] = field(default_factory=dict)
    """For each running job, these are the names of its devices."""
    jobs_of: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each GPU, these are its jobs. This is worked out from `jobs` when it is first needed."""


class OutlierCondition(FieldCondition):
    """This compares the GPUs of one model and one job with their median, after each poll."""

    def __init__(self, rule: Rule, lifecycle: AlertLifecycle) -> None:
        super().__init__(rule, lifecycle)
        assert rule.outlier
        self._distance = rule.outlier
        self._hold_us = microseconds(rule.held_for)
        self._hosts: dict[str, _Host] = defaultdict(_Host)

    def inherit(self, old: "OutlierCondition") -> None:
        """Take over, at a reload, which GPUs each running job has."""
        self._hosts.update({name: _Host(jobs=host.jobs) for name, host in old._hosts.items()})

    def forget(self, host: str) -> None:
        self._hosts.pop(host, None)

    def snapshot_host(self, host: str) -> Any:
        if not (known := self._hosts.get(host)):
            return None
        poll = [
            (reading.state.tags["entity"], gpu, reading.time_us, reading.value)
            for gpu, reading in known.poll.items()
        ]
        return {"jobs": known.jobs, "poll": poll}

    def restore_host(self, host: str, snapshot: Any) -> None:
        known = self._hosts[host] = _Host(jobs=snapshot["jobs"])
        for entity, gpu, time_us, value in snapshot["poll"]:
            state = self._lifecycle.states.get((host, entity, gpu))
            if state and (rule_state := state.rule_states.get(self.name)):
                known.poll[gpu] = _Reading(state, rule_state, time_us, value)

    def note_job_change(self, record: Record) -> None:
        """Update which GPUs are peers, if this event or `job` record starts or ends a job."""
        what = record.values.get("state") if record.kind == "job" else record.tags.get("event")
        if what not in ("running", events.JOB_START, "ended", events.JOB_STOP, events.BOOT):
            return
        host, job = self._hosts[record.tags["host"]], record.tags["id"]
        host.jobs_of.clear()
        if what == events.BOOT:
            host.jobs.clear()
            return
        known = host.jobs.pop(job, [])
        if what in ("running", events.JOB_START):
            named = str(record.values.get("devices", "")).split(",")
            host.jobs[job] = named if what == "running" else [*{*known, *named}]
        if len(host.jobs) > _MOST_JOBS:
            del host.jobs[next(iter(host.jobs))]

    def observe(
        self, state: SeriesState, rule_state: RuleState, sample: Record, value: Number
    ) -> None:
        name, entity, gpu = sample.series
        if entity != "gpu" and not self.rule.entity:
            return
        host, now = self._hosts[name], sample.time_us
        if before := host.poll.get(gpu):
            # This GPU's second reading ends the poll. Other readings belong to that poll if they
            # are within half an interval of its first.
            half_us = (now - before.time_us) // 2
            readings, host.poll = host.poll, {}
            finished = []
            for other, reading in readings.items():
                if reading.time_us > before.time_us + half_us:
                    host.poll[other] = reading
                elif reading.time_us >= before.time_us - half_us:
                    finished.append(reading)
            self._compare(host, finished)
        self._note_when(rule_state, sample)
        if len(host.poll) < _MOST_IN_A_POLL:
            host.poll[gpu] = _Reading(state, rule_state, now, value)

    def _compare(self, host: _Host, readings: list[_Reading]) -> None:
        """Sort one poll's readings into groups of peers, and evaluate each against its group."""
        groups = defaultdict(list)
        for reading in readings:
            tags = reading.state.tags
            if self.rule.when and not reading.rule_state.when_holds:
                self._leave_out(reading)
            else:
                jobs = tags.get("job_id") or (host.jobs and self._jobs_of(host, tags)) or None
                jobs = None if self.rule.peers == "host" else jobs
                groups[jobs, tags["entity"], tags.get("model")].append(reading)
        for group in groups.values():
            values = sorted([reading.value for reading in group])
            # With an even count there are two middle values, and anything between them is normal.
            # So if the GPUs fall into two equal halves, neither half is an outlier.
            low, high = values[(len(values) - 1) // 2], values[len(values) // 2]
            for reading in group:
                if len(group) < _SMALLEST_GROUP:
                    self._leave_out(reading)
                else:
                    self._evaluate(reading, min(max(reading.value, low), high), len(group) - 1)

    @staticmethod
    def _jobs_of(host: _Host, tags: dict[str, str]) -> tuple[str, ...]:
        """Return the ids of the jobs that hold the GPU with these tags."""
        if (jobs := host.jobs_of.get(tags["id"])) is None:
            holders = (
                job
                for job, names in host.jobs.items()
                if any(names_device(name, tags) for name in names)
            )
            jobs = host.jobs_of[tags["id"]] = tuple(sorted(holders))
        return jobs

    def _evaluate(self, reading: _Reading, usual: Number, peers: int) -> None:
        """Fire, renew or resolve a GPU's alert, given the value that is usual among its peers."""
        rule, (state, rule_state, now, value) = self.rule, reading
        alert = state.alerts.get(rule.name)
        side = "below" if value < usual else "above"
        distance = self._distance.at(usual) * (_CLEAR_SHARE if alert else 1)
        is_far = abs(value - usual) > distance and rule.side in (None, side)
        is_after_gap = now - rule_state.compared_us > max(self._hold_us, _LONGEST_INTERVAL_US)
        rule_state.compared_us = now
        if alert:
            alert.values["value"] = float(value)
            if is_far:
                self._lifecycle.renew(state, rule.name, now)
            else:
                how = f"{self.field} is back in line with its peers, at {show(value)}"
                self._recover(state, rule_state, rule.name, now, how)
        elif not is_far:
            rule_state.since_us = None
        elif rule_state.since_us is None or is_after_gap:
            rule_state.since_us = now
        elif now - rule_state.since_us >= self._hold_us:
            message = (
                f"{self.field} is {show(value)} where its {peers} peers have about {show(usual)}; "
                f"it has differed from them by more than {self._distance} "
                f"for {format_duration(rule.held_for)}"
            )
            values, rule_state.since_us = self._values(rule_state.since_us, message, value), None
            alert = Alert(self._tags(state), values, "recovered", now)
            self._lifecycle.begin(state, rule.name, alert, rule.unless)

    def _leave_out(self, reading: _Reading) -> None:
        """Skip a GPU that cannot be compared in this poll, and expire its alert if that lasts.

        Its wait for `for` goes on, because even a busy GPU pauses now and then.
        """
        alert = reading.state.alerts.get(self.rule.name)
        if alert and reading.time_us - alert.last_us >= self._hold_us:
            how = "the GPU is no longer compared, as it has too few peers or its `when` has ended"
            self._lifecycle.resolve_all(
                reading.state, [self.rule.name], reading.time_us, "expired", how
            )
