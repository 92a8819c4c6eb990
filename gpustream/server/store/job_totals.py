"""Adds up a job's records from all its hosts. It does no I/O."""

from collections.abc import Collection

import msgspec

from gpustream import hostlist
from gpustream.records import ACCOUNTING_TAGS, JOB_TAGS, Record, Value

_SUMMED = ("gpus", "gpu_seconds", "energy_joules", "power_avg_watts", "ecc_errors", "xids")
_WHOLE_NUMBERS = ("gpus", "ecc_errors", "xids")
# A host's record averages these over its GPUs, so the job's figure weighs each host by its GPUs.
_AVERAGED_OVER_GPUS = ("idle_seconds", "throttled_seconds", "shared_seconds", "stalled_seconds")
_AVERAGED_OVER_TIME = ("gpu_util_avg_percent", "coverage_percent")
_KEPT_TAGS = (*JOB_TAGS, *ACCOUNTING_TAGS, "simulated")
# Nodes start a job at slightly different times, and their clocks differ.
_SAME_RUN_WITHIN_US = 600_000_000


class Totals(msgspec.Struct, omit_defaults=True):
    """This is one run of a job over all its hosts. The names of its attributes are stored."""

    tags: dict[str, str]
    start_us: int
    end_us: int
    attempt: int | None = None
    running_hosts: int = 0
    lost_hosts: int = 0
    """This many hosts stopped reporting the job before it had ended there."""
    reason: str = ""
    memory_peak_bytes: int | None = None
    idle_gpu_seconds: float = 0.0
    """This includes the time for which the job was stalled."""
    sums: dict[str, tuple[float, float]] = {}
    """For each figure that any host has measured, this is its sum and the sum of its weights."""

    @classmethod
    def beginning_with(cls, record: Record) -> "Totals":
        """Return the totals of a new run, to which its first record has yet to be added."""
        return cls({}, int(record.values["start_us"]), end_of(record))

    def is_run_of(self, record: Record) -> bool:
        """Return whether a record with the job's id is of this run, and not of another."""
        for tag in ("scheduler", "user", "namespace"):
            if tag in self.tags and record.tags.get(tag, self.tags[tag]) != self.tags[tag]:
                return False
        if self.attempt is not None and record.values.get("attempt", self.attempt) != self.attempt:
            return False
        has_begun = end_of(record) >= self.start_us - _SAME_RUN_WITHIN_US
        return has_begun and int(record.values["start_us"]) <= self.end_us + _SAME_RUN_WITHIN_US

    def replace(self, old: Record | None, new: Record) -> None:
        """Take a host's new record in place of its last one."""
        if old:
            self._add(old, -1)
        self._add(new, 1)
        values = new.values
        self.tags = {tag: new.tags[tag] for tag in _KEPT_TAGS if tag in new.tags} | self.tags
        self.start_us = min(self.start_us, int(values["start_us"]))
        self.end_us = max(self.end_us, end_of(new))
        if isinstance(attempt := values.get("attempt"), int):
            self.attempt = attempt
        if isinstance(peak := values.get("memory_peak_bytes"), int):
            self.memory_peak_bytes = max(self.memory_peak_bytes or 0, peak)
        if self.reason in ("", "stopped") and not is_lost(new):  # An unusual end says more.
            self.reason = str(values.get("reason", self.reason))

    def total(self, name: str) -> float:
        """Return the sum of a figure over the hosts, or 0 if none has measured it."""
        return self.sums.get(name, (0.0, 0.0))[0]

    def record(self, job_id: str, hosts: Collection[str]) -> Record:
        """Return the totals as a `job` record, whose `host` tag lists all the job's hosts."""
        values: dict[str, Value] = {"state": "running" if self.running_hosts else "ended"}
        values |= {"start_us": self.start_us, "hosts": len(set(hosts)), "gpus": 0}
        values["duration_seconds"] = (self.end_us - self.start_us) / 1e6
        for name, (total, weight) in self.sums.items():
            figure = total if name in _SUMMED else total / weight if weight > 1e-9 else None
            if figure is not None:
                values[name] = round(figure) if name in _WHOLE_NUMBERS else round(figure, 6)
        if self.memory_peak_bytes is not None:
            values["memory_peak_bytes"] = self.memory_peak_bytes
        if self.attempt is not None:
            values["attempt"] = self.attempt
        if not self.running_hosts:
            values["reason"] = "lost" if self.lost_hosts else self.reason or "stopped"
        tags = {"host": hostlist.compress(hosts), "entity": "job", "id": job_id, "job_id": job_id}
        return Record("job", self.end_us, self.tags | tags, values)

    def _add(self, record: Record, sign: int) -> None:
        values = record.values
        gpus, gpu_seconds = float(values.get("gpus", 0)), float(values.get("gpu_seconds", 0))
        weights = dict.fromkeys(_SUMMED, 1.0) | dict.fromkeys(_AVERAGED_OVER_GPUS, gpus)
        for name, weight in (weights | dict.fromkeys(_AVERAGED_OVER_TIME, gpu_seconds)).items():
            if name in values:
                total, total_weight = self.sums.get(name, (0.0, 0.0))
                total += sign * weight * float(values[name])
                self.sums[name] = total, total_weight + sign * weight
        self.running_hosts += sign * is_running(record)
        self.lost_hosts += sign * is_lost(record)
        if duration := float(values.get("duration_seconds", 0)):
            # A job that shares its GPUs is charged only its share of their idle time, too.
            wasted = float(values.get("idle_seconds", 0)) + float(values.get("stalled_seconds", 0))
            idle_share = min(wasted / duration, 1.0)
            self.idle_gpu_seconds += sign * idle_share * gpu_seconds


def end_of(record: Record) -> int:
    """Return the time up to which a job's record has counted."""
    start_us, seconds = int(record.values["start_us"]), record.values.get("duration_seconds")
    end_us = record.time_us if seconds is None else start_us + round(float(seconds) * 1e6)
    return min(max(start_us, end_us), 2**62)


def is_running(record: Record) -> bool:
    """Return whether the job was still running on its host at this record."""
    return record.values["state"] == "running"


def is_lost(record: Record) -> bool:
    """Return whether this is a last record, which the server has marked as the job's end."""
    return record.values.get("reason") == "lost"
