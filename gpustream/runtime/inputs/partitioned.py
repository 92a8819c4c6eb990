"""The partitions that this copy reads: their hosts, their alerts, and what is safe to commit."""

from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpustream.alerts.agent_alerts import resolution
from gpustream.records import PartitionTime, Record, Value
from gpustream.runtime.chain import Then
from gpustream.sources.partitions import HandedAlert, PartitionBatchInfo, SafeOffsets
from gpustream.storage.store import Position
from gpustream.transforms.base import Transform

if TYPE_CHECKING:
    from gpustream.runtime.pipeline import Pipeline

# After this long, a silent host's time goes on with its partition's, which closes its windows.
_PATIENCE_US = 15_000_000
_FORGOTTEN_US = 86_400_000_000
_SWEEP_US = 1_000_000
# For the value before the first that counts, at any likely interval.
_WARM_UP_MARGIN_US = 60_000_000


@dataclass(slots=True)
class _Host:
    time_us: int
    """By its own clock."""
    heard_us: int
    """By its partition's."""


@dataclass(eq=False)
class _Partition:
    source: str
    hosts: dict[str, _Host] = field(default_factory=dict)
    unsampled: set[str] = field(default_factory=set)
    """Those of its hosts that have sent only other kinds."""
    alerts: dict[Value, HandedAlert] = field(default_factory=dict)
    """With the resolutions of those that were cleared, while warming up could raise them again."""
    held: deque[tuple[int, int]] = field(default_factory=deque)
    """Times and the offsets reached by then, while windows may hold what came before."""
    closed: int | None = None
    swept_us: int = 0
    mark: SafeOffsets | None = None
    is_changed: bool = False


class PartitionedInput:
    def __init__(self, flow: "Pipeline") -> None:
        self._flow = flow
        self._partitions: dict[str, _Partition] = {}
        self._current: tuple[_Partition, list[Record]] | None = None
        """The one whose records are on their way."""
        flow.ledger.on_change = self._note_alert

    def warm_up_us(self) -> int:
        if not (transforms := self._flow.transforms()):
            return 0
        return self._flow.hold_us() + max(one.memory_us for one in transforms) + _WARM_UP_MARGIN_US

    def takes_compact(self) -> bool:
        sinks = (branch.sink for branch in self._flow.pipeline.branches)
        parts = [*self._flow.transforms(), *(one for one in sinks if "sample" in one.kinds())]
        return all(one.takes_compact for one in parts) and not self._flow.outlets.current

    def keep(self, source: str, partitions: Collection[str]) -> None:
        self._drop(lambda name, one: one.source == source and name not in partitions)

    def keep_sources(self, sources: Collection[str]) -> None:
        self._drop(lambda _, one: one.source not in sources)

    def flush(self) -> bool:
        return self._flow.outlets.flush()

    def take(
        self,
        source: str,
        records: list[Record],
        turn: PartitionBatchInfo,
        acknowledge: Callable[[object], None],
    ) -> None:
        flow, clock = self._flow, turn.clock
        if (partition := self._partitions.get(clock.partition)) is None:
            partition = self._partitions[clock.partition] = _Partition(source)
        if turn.is_compact and not self.takes_compact():
            records = [one.with_values(dict(one.values)) for one in records]  # since a reload
        self._current = partition, records
        times = self._hear(partition, records, clock.time_us)
        if turn.inherited is not None:
            self._take_over(partition, turn.inherited)
        if not partition.held or partition.held[-1][1] != turn.end:
            self._hold(partition, turn)
        if clock.time_us - partition.swept_us >= _SWEEP_US:
            times |= self._sweep(partition, clock, is_muted=bool(turn.muted))
        flow.commit(records, _advance(times), muted=turn.muted, clock=clock)
        self._current = None
        if not turn.muted and (mark := self._mark(partition, turn)):
            flow.outlets.note_position(Position(mark, acknowledge))

    def _hear(self, partition: _Partition, records: list[Record], now_us: int) -> dict[str, int]:
        """Returns how far the time of these records' hosts has surely come."""
        hosts, unsampled = partition.hosts, partition.unsampled
        times = {r.tags["host"]: r.time_us for r in records if r.kind == "sample"}
        unsampled.difference_update(times)
        # Other kinds overtake samples, so they tell the time only of a host that has none.
        for record in [r for r in records if r.kind != "sample"]:
            name = record.tags["host"]
            if name in unsampled or (name not in times and not self.is_sampled(name)):
                unsampled.add(name)
                times[name] = record.time_us
        for name, time_us in times.items():
            hosts[name] = _Host(time_us, now_us)
        # Not the last microsecond itself, which the next batch may have more of.
        return {name: time_us - 1 for name, time_us in times.items()}

    def is_sampled(self, host: str) -> bool:
        return any(host in one.hosts and host not in one.unsampled for one in self._all())

    def _hold(self, partition: _Partition, turn: PartitionBatchInfo) -> None:
        if not self._flow.hold_us():
            partition.closed = turn.end
        elif partition.held and turn.clock.time_us - partition.held[-1][0] <= 0:
            partition.held[-1] = partition.held[-1][0], turn.end
        else:
            partition.held.append((turn.clock.time_us, turn.end))

    def _sweep(self, partition: _Partition, clock: PartitionTime, is_muted: bool) -> dict[str, int]:
        """Returns how far the time of its silent hosts has come."""
        now_us = partition.swept_us = clock.time_us
        # By then each host has sent what closes its windows, or has been silent for long enough.
        closed_us = now_us - self._flow.hold_us() - _PATIENCE_US
        while partition.held and max(partition.held[0][0], clock.watched_since_us) < closed_us:
            partition.closed = partition.held.popleft()[1]
        self._forget_clearings(partition)
        silent = {n: h for n, h in partition.hosts.items() if now_us - h.heard_us > _PATIENCE_US}
        times = {}
        for name, host in silent.items():
            silence_us = now_us - max(host.heard_us, clock.watched_since_us)
            if silence_us <= _PATIENCE_US:
                continue
            if now_us - host.heard_us > _FORGOTTEN_US and not is_muted:
                self._expire(partition, name, now_us)
            elif name not in partition.unsampled or not self.is_sampled(name):
                times[name] = host.time_us + silence_us - _PATIENCE_US
        return times

    def _forget_clearings(self, partition: _Partition) -> None:
        for key, one in [item for item in partition.alerts.items() if not item[1].is_firing]:
            newest_us = max((host.heard_us for host in partition.hosts.values()), default=0)
            if newest_us - one.alert.time_us > self.warm_up_us():
                del partition.alerts[key]
                partition.is_changed = True

    def _expire(self, partition: _Partition, host: str, time_us: int) -> None:
        firing = [one for one in partition.alerts.values() if one.alert.tags["host"] == host]
        for one in firing:
            if one.is_own and one.is_firing:
                how = "its host has been silent for a day"
                ended = resolution(one.alert, time_us, "expired", how)
                self._flow.outlets.end_alert(ended)
            else:
                del partition.alerts[one.alert.values["alert_id"]]
                partition.is_changed = True
        del partition.hosts[host]
        partition.unsampled.discard(host)
        self._forget([host], [one.alert.values["alert_id"] for one in firing])

    def _take_over(self, partition: _Partition, firing: list[HandedAlert]) -> None:
        for one in firing:
            alert, host = one.alert, one.alert.tags["host"]
            partition.alerts[alert.values["alert_id"]] = one
            if one.is_firing and host not in partition.hosts and not self.is_sampled(host):
                partition.hosts[host] = _Host(alert.time_us, alert.time_us)
        self._flow.outlets.inherit([one for one in firing if one.is_firing], self._flow.filters_out)
        own, hosts = [one.alert for one in firing if one.is_own], partition.hosts.keys()
        self._flow.commit([], lambda transform, _: transform.take_over(hosts, own))
        if own:
            self._flow.end_orphans()

    def _mark(self, partition: _Partition, turn: PartitionBatchInfo) -> SafeOffsets | None:
        """None if nothing has changed."""
        last, offsets = partition.mark, (partition.closed, turn.end)
        if last and not partition.is_changed and (last.closed, last.delivered) == offsets:
            return None
        alerts = last.alerts if last and not partition.is_changed else [*partition.alerts.values()]
        partition.mark, partition.is_changed = (
            SafeOffsets(turn.clock.partition, *offsets, alerts),
            False,
        )
        return partition.mark

    def _note_alert(self, alert: Record, sink: str) -> None:
        alert_id = alert.values["alert_id"]
        if alert.values.get("state") != "firing":
            for partition in self._all():
                if firing := partition.alerts.pop(alert_id, None):
                    partition.is_changed = True
                    if firing.is_own and alert.values.get("reason") == "cleared":
                        partition.alerts[alert_id] = firing._replace(alert=alert)
        elif self._current:
            partition, records = self._current
            is_own = not any(r.kind == "alert" and r.values is alert.values for r in records)
            partition.alerts[alert_id], partition.is_changed = (
                HandedAlert(alert, is_own, sink),
                True,
            )

    def _drop(self, is_gone: Callable[[str, _Partition], bool]) -> None:
        for name in [name for name, one in self._partitions.items() if is_gone(name, one)]:
            partition = self._partitions.pop(name)
            # What is unsent is not committed, and would come after the next owner's news.
            self._flow.outlets.withdraw(self._forget(partition.hosts, partition.alerts))
            for transform in self._flow.transforms():
                transform.leave(name)

    def _forget(self, hosts: Collection[str], alert_ids: Collection[Value]) -> set[str]:
        gone = {host for host in hosts if not any(host in one.hosts for one in self._all())}
        self._flow.forget(gone, alert_ids)
        return gone

    def _all(self) -> Collection[_Partition]:
        return self._partitions.values()


def _advance(times: dict[str, int]) -> Then:
    def advance(transform: Transform, lag_us: int) -> list[Record]:
        output = transform.catch_up()
        if type(transform).advance is not Transform.advance:
            for host, time_us in times.items():
                output += transform.advance(time_us - lag_us, host)
        return output

    return advance
