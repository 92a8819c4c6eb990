"""Commits the batches of the `kafka` source, whose partitions move among several consumers.

Such a pipeline saves no state. Transforms are functions of their records, so a partition's new
owner rebuilds their state by reading part of the partition again. A hand-over goes like this:

1. The old owner commits two offsets. Before `delivered`, the sinks have taken all output. Before
   `closed`, no record is in a window that is still open. With the commit it stores the partition's
   firing alerts, whose ids could not be worked out again.
2. The new owner goes back `warm_up_us` before `closed`, and reads with all output muted.
3. From `closed` to `delivered` it emits only samples, which completes the open windows.
4. It then adopts the handed-over alerts (`TakeOver`), and carries on normally.

The source does the reading and the muting. This module tracks each partition's hosts and alerts,
and works out which offsets are safe.

There are two clocks. A host's time is that of its own samples. A partition's time comes from
Kafka's timestamps, and keeps moving when a host falls silent. A silent host's time then follows its
partition's, so that its windows close and its alerts can end.
"""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from gpustream.alerts.record import resolution
from gpustream.records import PartitionTime, Record, Value, is_firing
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.sink_set import CommitOptions
from gpustream.runtime.steps import Advance, AdvancePartition, TakeOver
from gpustream.sources.base import Batch
from gpustream.sources.partitions import HandedAlert, PartitionBatchInfo, SafeOffsets
from gpustream.storage.store import Position

# After this long without a record, a host's time follows its partition's.
_SILENT_AFTER_US = 15_000_000
_FORGOTTEN_AFTER_US = 86_400_000_000
_SWEEP_US = 1_000_000
# A rate needs the sample before the first one that counts. This covers any likely interval.
_WARM_UP_MARGIN_US = 60_000_000


@dataclass(slots=True)
class _Host:
    time_us: int
    """This is the time of the host's latest record, by its own clock."""
    heard_us: int
    """This is when that record came, by the partition's clock."""


@dataclass(eq=False)
class _Partition:
    source: str
    hosts: dict[str, _Host] = field(default_factory=dict)
    unsampled: set[str] = field(default_factory=set)
    """These hosts have sent only events, alerts or jobs on this partition."""
    alerts: dict[Value, HandedAlert] = field(default_factory=dict)
    """These go to the next owner. A cleared alert stays for as long as a warm-up could raise it."""
    held: deque[tuple[int, int]] = field(default_factory=deque)
    """Each entry is a time and the offset reached by then, whose records a window may still
    hold."""
    closed: int | None = None
    swept_us: int = 0
    last_offsets: SafeOffsets | None = None
    alerts_changed: bool = False


class PartitionedInput:
    """This is the `PartitionOwner` that the `kafka` source talks to."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._partitions: dict[str, _Partition] = {}
        self._in_progress: tuple[_Partition, list[Record]] | None = None
        """This is the batch that is being committed, to whose partition any new alert belongs."""
        pipeline.alert_log.add_listener(self._note_alert)

    def take(self, source: str, batch: Batch, acknowledge: Callable[[object], None]) -> None:
        pipeline, info = self._pipeline, batch.position
        assert isinstance(info, PartitionBatchInfo)
        clock, records = info.clock, pipeline.expand_if_needed(batch.records)
        if (partition := self._partitions.get(clock.partition)) is None:
            partition = self._partitions[clock.partition] = _Partition(source)
        self._in_progress = partition, records
        times = self._note_hosts(partition, records, clock.time_us)
        if info.inherited is not None:
            self._take_over(partition, info.inherited)
        if not partition.held or partition.held[-1][1] != info.end:
            self._hold_offset(partition, info)
        if clock.time_us - partition.swept_us >= _SWEEP_US:
            times |= self._sweep(partition, clock, is_muted=bool(info.muted))
        for transform in self._pipeline.rule_transforms():
            transform.rule_engine.enter_partition(clock)
        pipeline.commit(records, AdvancePartition(Advance(times)), CommitOptions(muted=info.muted))
        self._in_progress = None
        if not info.muted and (offsets := self._new_safe_offsets(partition, info)):
            pipeline.sinks.note_position(Position(offsets, acknowledge))

    def warm_up_us(self) -> int:
        if not (transforms := self._pipeline.transforms()):
            return 0
        memory_us = max(transform.memory_us for transform in transforms)
        return self._pipeline.hold_us() + memory_us + _WARM_UP_MARGIN_US

    def keep(self, source: str, partitions: Collection[str]) -> None:
        for name, partition in list(self._partitions.items()):
            if partition.source == source and name not in partitions:
                self._drop(name)

    def flush(self) -> bool:
        return self._pipeline.sinks.flush()

    def keep_sources(self, sources: Collection[str]) -> None:
        """Forget the partitions of all other sources. Their next owner completes the open
        windows."""
        for name, partition in list(self._partitions.items()):
            if partition.source not in sources:
                self._drop(name)

    def is_sampled(self, host: str) -> bool:
        """Return whether any partition carries this host's samples."""
        return any(
            host in partition.hosts and host not in partition.unsampled
            for partition in self._partitions.values()
        )

    def _note_hosts(
        self, partition: _Partition, records: list[Record], now_us: int
    ) -> dict[str, int]:
        """Note which hosts a batch is from, and return how far each one's time has come."""
        hosts, unsampled = partition.hosts, partition.unsampled
        times = {each.tags["host"]: each.time_us for each in records if each.kind == "sample"}
        unsampled.difference_update(times)
        # Other kinds overtake samples, so they give the time only of a host that has no samples.
        for record in [each for each in records if each.kind != "sample"]:
            name = record.tags["host"]
            if name in unsampled or (name not in times and not self.is_sampled(name)):
                unsampled.add(name)
                times[name] = record.time_us
        for name, time_us in times.items():
            hosts[name] = _Host(time_us, now_us)
        # Time stops short of the last microsecond, since the next batch may have more of it.
        return {name: time_us - 1 for name, time_us in times.items()}

    def _hold_offset(self, partition: _Partition, info: PartitionBatchInfo) -> None:
        """Note the batch's end, which counts as closed once no window can hold its records."""
        if not self._pipeline.hold_us():
            partition.closed = info.end
        elif partition.held and info.clock.time_us <= partition.held[-1][0]:
            partition.held[-1] = partition.held[-1][0], info.end
        else:
            partition.held.append((info.clock.time_us, info.end))

    def _sweep(self, partition: _Partition, clock: PartitionTime, is_muted: bool) -> dict[str, int]:
        """Move the closed offset on, and return how far each silent host's time has come."""
        now_us = partition.swept_us = clock.time_us
        # By this time each host has sent what closes its windows, or has been silent long enough.
        closed_us = now_us - self._pipeline.hold_us() - _SILENT_AFTER_US
        while partition.held and max(partition.held[0][0], clock.watched_since_us) < closed_us:
            partition.closed = partition.held.popleft()[1]
        self._forget_old_clearings(partition)
        silent = {
            name: host
            for name, host in partition.hosts.items()
            if now_us - host.heard_us > _SILENT_AFTER_US
        }
        times = {}
        for name, host in silent.items():
            silence_us = now_us - max(host.heard_us, clock.watched_since_us)
            if silence_us <= _SILENT_AFTER_US:
                continue
            if now_us - host.heard_us > _FORGOTTEN_AFTER_US and not is_muted:
                self._expire(partition, name, now_us)
            elif name not in partition.unsampled or not self.is_sampled(name):
                times[name] = host.time_us + silence_us - _SILENT_AFTER_US
        return times

    def _forget_old_clearings(self, partition: _Partition) -> None:
        """Drop the cleared alerts that are too old for a warm-up to raise them again."""
        for alert_id, handed in list(partition.alerts.items()):
            if is_firing(handed.alert):
                continue
            newest_us = max((host.heard_us for host in partition.hosts.values()), default=0)
            if newest_us - handed.alert.time_us > self.warm_up_us():
                del partition.alerts[alert_id]
                partition.alerts_changed = True

    def _expire(self, partition: _Partition, host: str, time_us: int) -> None:
        """Forget a host that has been silent for a day, and resolve the alerts raised here on
        it."""
        alerts = {
            key: each for key, each in partition.alerts.items() if each.alert.tags["host"] == host
        }
        for alert_id, handed in alerts.items():
            if handed.is_own and is_firing(handed.alert):
                how = "its host has been silent for a day"
                self._pipeline.sinks.send_resolution(
                    resolution(handed.alert, time_us, "expired", how)
                )
            else:
                del partition.alerts[alert_id]
                partition.alerts_changed = True
        del partition.hosts[host]
        partition.unsampled.discard(host)
        self._forget([host], alerts)

    def _take_over(self, partition: _Partition, handed_alerts: list[HandedAlert]) -> None:
        """End the warm-up, and adopt the alerts of the partition's previous owner."""
        pipeline = self._pipeline
        firing = [handed for handed in handed_alerts if is_firing(handed.alert)]
        partition.alerts |= {handed.alert.values["alert_id"]: handed for handed in handed_alerts}
        for alert, _, _ in firing:
            # A host that has not been heard during the warm-up must still expire one day.
            if (host := alert.tags["host"]) not in partition.hosts and not self.is_sampled(host):
                partition.hosts[host] = _Host(alert.time_us, alert.time_us)
        pipeline.sinks.inherit(firing, pipeline.filters_out)
        raised_here = [handed.alert for handed in handed_alerts if handed.is_own]
        pipeline.commit([], TakeOver(partition.hosts.keys(), raised_here))
        if raised_here:  # The previous owner may have had a rule that this pipeline lacks.
            pipeline.resolve_orphans()

    def _new_safe_offsets(
        self, partition: _Partition, info: PartitionBatchInfo
    ) -> SafeOffsets | None:
        """Return what to commit once the sinks have this batch, or None if nothing has changed."""
        last = partition.last_offsets
        if not last or partition.alerts_changed:
            alerts = list(partition.alerts.values())
        elif (last.closed, last.delivered) == (partition.closed, info.end):
            return None
        else:
            alerts = last.alerts
        partition.last_offsets = SafeOffsets(
            info.clock.partition, partition.closed, info.end, alerts
        )
        partition.alerts_changed = False
        return partition.last_offsets

    def _note_alert(self, alert: Record, sink: str) -> None:
        """Keep each partition's list of alerts up to date with a firing or a resolution."""
        alert_id = alert.values["alert_id"]
        if not is_firing(alert):
            for partition in self._partitions.values():
                if handed := partition.alerts.pop(alert_id, None):
                    partition.alerts_changed = True
                    if handed.is_own and alert.values.get("reason") == "cleared":
                        partition.alerts[alert_id] = handed._replace(alert=alert)
        elif self._in_progress:
            partition, records = self._in_progress
            is_relayed = any(
                each.kind == "alert" and each.values is alert.values for each in records
            )
            partition.alerts[alert_id] = HandedAlert(alert, not is_relayed, sink)
            partition.alerts_changed = True

    def _drop(self, name: str) -> None:
        """Forget a partition that has gone to another consumer."""
        partition = self._partitions.pop(name)
        # The next owner reads the unsent records again. Sent from here too, they would arrive
        # after its newer ones.
        self._pipeline.sinks.withdraw(self._forget(partition.hosts, partition.alerts))
        for transform in self._pipeline.rule_transforms():
            transform.rule_engine.leave_partition(name)

    def _forget(self, hosts: Collection[str], alert_ids: Collection[Value]) -> set[str]:
        """Forget these alerts, and the hosts that are on no other partition. Return those hosts."""
        partitions = self._partitions.values()
        gone = {host for host in hosts if not any(host in other.hosts for other in partitions)}
        self._pipeline.forget(gone, alert_ids)
        return gone
