"""Raises one `job_stalled` for a whole job, and `job_straggler` for a node that holds one back.

Each node of a hung job raises its own `job_stalled`. Those are not listed. The first of them raises
the server's alert instead, which ends when the last of them has.
"""

import math
import os
import time
from collections import deque
from dataclasses import dataclass, field

from gpustream.node import now_us
from gpustream.records import (
    FIRING,
    JOB_STALLED,
    JOB_STRAGGLER,
    Record,
    Value,
    is_firing,
    is_job_tag,
    origin_of,
)
from gpustream.server.alert_table import AlertTable
from gpustream.server.grouping import naming_hosts
from gpustream.server.host_table import HostTable
from gpustream.server.hosts import ORIGIN, AlertKey, Firing, Host, key_of
from gpustream.server.job_watch import stragglers, suspects
from gpustream.server.job_watch.stragglers import Finding
from gpustream.server.job_watch.view import (
    JobKey,
    Rank,
    by_host,
    hosts_by_job,
    job_key,
    place_of,
    ranks_of,
)
from gpustream.units import microseconds
from gpustream.wording import counted

COMPARE_SECONDS = 30.0
STRAGGLER_SECONDS = 300.0
"""A node must differ for this long, while its job is working, before it is a straggler."""
_RECOVERY_SECONDS = 120.0
_MOST_ENDED_REMEMBERED = 10_000
# A review takes on no further job once the jobs that it has compared have this many hosts.
_HOSTS_PER_REVIEW = 1000


@dataclass
class _Stall:
    """This is the server's alert on one job, and the nodes' own alerts that it stands for."""

    firing: Firing
    members: dict[str, tuple[str, str]] = field(default_factory=dict)
    """This maps each of those nodes to its alert's id and origin."""


@dataclass
class _Straggler:
    """This is a node that has lately differed from its peers in one job."""

    unlike_seconds: float = 0.0
    alike_seconds: float = 0.0
    firing: Firing | None = None
    gpu_ids: frozenset[str] = frozenset()
    """These GPUs differed. It is empty if the whole node did."""


class JobWatch:
    """The cluster gives this the nodes' `job_stalled` alerts, and the server's tick the time."""

    def __init__(self, hosts: HostTable, alerts: AlertTable) -> None:
        self._hosts, self._alerts = hosts, alerts
        self._stalls: dict[JobKey, _Stall] = {}
        self._stragglers: dict[tuple[JobKey, str], _Straggler] = {}
        self._ended: deque[AlertKey] = deque(maxlen=_MOST_ENDED_REMEMBERED)
        self._round: deque[tuple[JobKey, list[str]]] = deque()
        """These jobs, with their hosts, have yet to be compared in the present round."""
        self._round_began_at = -math.inf

    def restore(self) -> None:
        """Take over this watch's alerts among those that an earlier run has left firing."""
        for firing in self._alerts.firing.values():
            tags = firing.alert.tags
            if origin_of(firing.alert) == ORIGIN and tags["rule"] == JOB_STALLED:
                self._stalls[job_key(tags)] = _Stall(firing)
            elif origin_of(firing.alert) == ORIGIN and tags["rule"] == JOB_STRAGGLER:
                self._stragglers[job_key(tags), tags["host"]] = _Straggler(firing=firing)

    @staticmethod
    def is_member(alert: Record) -> bool:
        """Return whether this is a node's own alert that its job has stalled."""
        return alert.tags["rule"] == JOB_STALLED and alert.tags["entity"] == "job"

    def take(self, host: Host, alert: Record) -> None:
        """Take in the firing or the resolution of a node's own `job_stalled`."""
        key, job = key_of(alert), job_key(alert.tags)
        stall = self._stall_of(job)
        if is_firing(alert):
            if stall and stall.members.get(host.name, ("",))[0] == key[1]:
                return
            if key not in self._ended and (stall or not self._is_mostly_working(job)):
                stall = self._stalls[job] = stall or _Stall(self._raise_stall(host, alert))
                stall.members[host.name] = key[1], origin_of(alert)
            return
        self._ended.append(key)
        if stall and stall.members.get(host.name, key[1:])[0] == key[1]:
            stall.members.pop(host.name, None)
            reason = str(alert.values.get("reason", "recovered"))
            how = "the job has ended" if reason == "expired" else "its GPUs no longer wait"
            self._end_if_over(job, reason, how, alert.time_us)

    def note_heartbeat(self, host: Host, origin: str, listed_ids: frozenset[str]) -> None:
        """Drop the members of a host and origin that its complete heartbeat does not list."""
        for stall in self._stalls.values():
            alert_id, of_origin = stall.members.get(host.name, ("", None))
            if of_origin == origin and alert_id not in listed_ids:
                del stall.members[host.name]

    def review(self, now: float) -> None:
        """End the stalls that no node reports any more, and now and then look for stragglers."""
        table = self._hosts.by_name
        for job, stall in list(self._stalls.items()):
            for name, (_, origin) in list(stall.members.items()):
                sender = table[name].senders.get(origin) if name in table else None
                # An agent that is only being restarted will list the same alert again.
                is_gone = sender and sender.is_stopped and now - sender.heard_at > sender.patience
                if name not in table or is_gone or (sender and sender.is_silent):
                    del stall.members[name]
            self._end_if_over(job, "lost", "none of its nodes reports the stall any more", now_us())
        if not self._round and now - self._round_began_at >= COMPARE_SECONDS:
            self._round_began_at = now
            self._begin_round()
        self._continue_round(now)

    def _is_mostly_working(self, job: JobKey) -> bool:
        """Return whether a job goes on although a node waits. Each heartbeat asks again."""
        ranks = self._ranks_of(job)
        working = len(suspects.working_hosts(ranks))
        return working > 1 or 2 * working >= len(by_host(ranks)) > 0

    def _ranks_of(self, job: JobKey) -> list[Rank]:
        return ranks_of(job, self._hosts.by_name.values(), time.monotonic())

    def _stall_of(self, job: JobKey) -> _Stall | None:
        """Return a job's stall, unless its alert has been ended from outside, as by `--forget`."""
        if (stall := self._stalls.get(job)) and stall.firing.key not in self._alerts.firing:
            del self._stalls[job]
        return self._stalls.get(job)

    def _end_if_over(self, job: JobKey, reason: str, how: str, time_us: int) -> None:
        if not (stall := self._stall_of(job)) or stall.members:
            return
        # After a restart, the members are known again only once each host has sent a heartbeat.
        agents = (
            each for name in stall.firing.hosts for each in self._hosts.by_name[name].agents()
        )
        if not any(
            each.heard_at == -math.inf and not (each.is_silent or each.is_stopped)
            for each in agents
        ):
            self._alerts.conclude(self._stalls.pop(job).firing, reason, how, time_us)

    def _raise_stall(self, host: Host, first: Record) -> Firing:
        job, began_us = job_key(first.tags), int(first.values.get("since_us", first.time_us))
        ranks = self._ranks_of(job)
        names = {host.name, *(rank.host.name for rank in ranks)}
        found = (
            suspects.find(ranks, began_us) if ranks else "its GPUs' samples do not reach the server"
        )
        values = _new_values(began_us)
        if isinstance(found, str) and "suspect_reason" in first.values and len(names) == 1:
            gpu_ids = str(first.values.get("suspect", "")).split(",")
            found = suspects.Suspect(
                [host.name], gpu_ids, f"{host.name} {first.values['suspect_reason']}"
            )
        if isinstance(found, str):
            culprit = "node" if len(names) > 1 else "GPU"
            verdict = f"the server cannot tell which {culprit} is at fault, as {found}"
        else:
            verdict = f"the suspect: {found.reason}"
            values |= {"suspect": ",".join(found.gpu_ids or found.hosts)}
            values |= {"suspect_host": ",".join(found.hosts), "suspect_reason": found.reason}
        minutes = counted(max(1, round((first.time_us - began_us) / 60e6)), "minute")
        values["message"] = (
            f"the job {job[0]} on {counted(len(names), 'node')} has made no progress for "
            f"{minutes}, although its GPUs read busy; {verdict}"
        )
        alert = Record("alert", first.time_us, first.tags, values)
        if len(names) > 1:
            named = naming_hosts(alert, names)
            alert = Record(
                "alert", alert.time_us, alert.tags | {"host": named.tags["host"]}, named.values
            )
        return self._alerts.begin(alert, names)

    def _begin_round(self) -> None:
        """List each job that is to be compared, with the names of its hosts."""
        names = hosts_by_job(self._hosts.by_name.values())
        # A straggler's job may be over, and is listed all the same so that the alert can end.
        for job, name in self._stragglers:
            if name not in names[job]:
                names[job].append(name)
        self._round.extend(names.items())

    def _continue_round(self, now: float) -> None:
        """Compare the next few jobs. All at once would hold up the server of a large cluster."""
        table, compared = self._hosts.by_name, 0
        while self._round and compared < _HOSTS_PER_REVIEW:
            job, names = self._round.popleft()
            hosts = (table[name] for name in names if name in table)
            self._compare(job, names, ranks_of(job, hosts, now), now)
            compared += len(names)

    def _compare(self, job: JobKey, names: list[str], ranks: list[Rank], now: float) -> None:
        """Note which of a job's hosts differ from their peers, and which no longer do."""
        findings = None if job in self._stalls else stragglers.find(ranks)
        for host, finding in (findings or {}).items():
            straggler = self._stragglers.setdefault((job, host.name), _Straggler())
            straggler.unlike_seconds += COMPARE_SECONDS
            straggler.alike_seconds = 0.0
            straggler.gpu_ids = frozenset(rank.gpu.tags["id"] for rank in finding.ranks)
            if not straggler.firing and straggler.unlike_seconds > STRAGGLER_SECONDS:
                straggler.firing = self._raise_straggler(host, ranks, finding)
        unlike = {host.name for host in findings or ()}
        for name in names:
            if name in unlike or not (known := self._stragglers.get((job, name))):
                continue
            # The GPUs of a node that has died keep the tags of their last job.
            own = [rank for rank in ranks if rank.host.name == name]
            # A rank that writes a checkpoint is idle while the others spin, and is not compared.
            odd = [rank for rank in own if rank.gpu.tags["id"] in known.gpu_ids]
            is_busy = any(map(stragglers.is_busy, odd or own))
            self._note_alike((job, name), bool(own), is_busy and findings is not None, now)

    def _note_alike(
        self, key: tuple[JobKey, str], is_running: bool, is_working: bool, now: float
    ) -> None:
        """Forget a straggler that is like its peers again. A pause of its job shows nothing."""
        straggler, host = self._stragglers[key], self._hosts.by_name.get(key[1])
        is_heard = bool(host and any(agent.is_current(now) for agent in host.agents()))
        straggler.alike_seconds += COMPARE_SECONDS * (is_working and is_heard)
        has_ended = not host or (not is_running and (is_heard or host.status(now) != "unknown"))
        # Before it fires, one reading like its peers' is allowed, since readings are noisy.
        if has_ended or straggler.alike_seconds > (
            _RECOVERY_SECONDS if straggler.firing else COMPARE_SECONDS
        ):
            del self._stragglers[key]
            if straggler.firing and straggler.firing.key in self._alerts.firing:
                ending = (
                    ("expired", "the job has ended")
                    if has_ended
                    else ("recovered", "it is like its peers again")
                )
                self._alerts.conclude(straggler.firing, *ending)

    def _raise_straggler(self, host: Host, ranks: list[Rank], finding: Finding) -> Firing:
        of_gpu = next(rank.gpu.tags for rank in ranks if rank.host is host)
        tags = {"host": host.name, "entity": "job", "id": of_gpu["job_id"]}
        tags |= {tag: text for tag, text in of_gpu.items() if is_job_tag(tag) or tag == "simulated"}
        tags = host.tags | tags | {"rule": JOB_STRAGGLER, "severity": "info"}
        reason = f"{place_of(host, finding.ranks) if finding.ranks else host.name} {finding.what}"
        values = _new_values(now_us() - microseconds(STRAGGLER_SECONDS))
        values["message"] = f"{reason}, unlike its peers in the job {tags['id']}"
        values["suspect"] = ",".join(rank.gpu.tags["id"] for rank in finding.ranks) or host.name
        values |= {"suspect_host": host.name, "suspect_reason": reason}
        return self._alerts.begin(Record("alert", now_us(), tags, values), [host.name])


def _new_values(since_us: int) -> dict[str, Value]:
    return {
        "alert_id": os.urandom(8).hex(),
        "state": FIRING,
        "origin": ORIGIN,
        "since_us": since_us,
    }
