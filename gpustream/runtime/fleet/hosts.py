"""Keeps track of the hosts in one task's partition: their time, their silence, and their moves.

There are two clocks. A host's time is that of its own samples. A partition's time comes from
Kafka's timestamps, and keeps moving when a host falls silent. A silent host's time then follows its
partition's, so that its windows close and its alerts can end.
"""

from typing import NamedTuple

from gpustream.net.kafka import hash_of
from gpustream.node import now_us
from gpustream.records import Record
from gpustream.runtime.fleet.saved_forms import Host
from gpustream.sources.kafka.clock import PartitionClock

SILENT_AFTER_US = 15_000_000
"""After this long without a record, a host's time follows its partition's."""
_DAY_US = 86_400_000_000
# Every agent notices added partitions within this time. A host that is still here then stays.
_MOVED_WITHIN_US = 600_000_000


class Sweep(NamedTuple):
    """This is what has become due for the silent hosts."""

    times: dict[str, int]
    """Their time has come this far."""
    moved: list[str]
    """These have gone to another partition."""
    expired: list[str]
    """These have sent nothing for a day."""


class Hosts:
    """This knows each host that has been heard in the partition, until it is removed."""

    def __init__(self, number: int) -> None:
        self.by_name: dict[str, Host] = {}
        self.moving: set[str] = set()
        """The hash of each of these names now chooses another partition."""
        self.only_in_old_log: set[str] = set()
        """These have sent nothing here since the topic was created again."""
        self._settling: dict[str, float] = {}
        """These hosts have waited this many seconds for state from another partition."""
        self._changed: set[str] = set()
        self._number, self._partition_count = number, 0

    def set_partition_count(self, count: int) -> None:
        """Note how many partitions the topic has, and so which hosts belong in another."""
        if count != self._partition_count:
            self._partition_count = count
            for name, host in self.by_name.items():
                # Its first message can have come before this copy knew of the new count.
                if not host.is_placed_by_hash and self._belongs_here(name):
                    host.is_placed_by_hash = True
                    self._changed.add(name)
                self._check_place(name, host)

    def note_new_log(self) -> None:
        """Note that the topic has been created again."""
        self.only_in_old_log = set(self.by_name)

    def may_have_state_elsewhere(self, name: str) -> bool:
        """Return whether another partition may know more about a host's alerts.

        A moving host may have been there already. If the topic is created again and brings it back,
        its records can be read before the new log or the new count is known.
        """
        return name in self.moving or self.by_name[name].is_settling

    def begin_settling(self, name: str) -> None:
        """Begin to wait for what another partition may know about a host's alerts."""
        self.by_name[name].is_settling, self._settling[name] = True, 0.0
        self._changed.add(name)

    def settle(self, seconds: float, longest_seconds: float) -> None:
        """Add to each settling host's wait, and end those that exceed `longest_seconds`."""
        for name in list(self._settling):
            self._settling[name] += seconds
            if self._settling[name] > longest_seconds:
                del self._settling[name]
                self.by_name[name].is_settling = False
                self._changed.add(name)

    def take_changed(self) -> set[str]:
        """Return the hosts whose placement, moving or settling has changed since the last call."""
        changed, self._changed = self._changed, set()
        return changed

    def add(self, name: str, host: Host) -> None:
        """Add a host, which may have been restored or have come from another partition."""
        self.by_name[name] = host
        if host.is_settling:
            self._settling[name] = 0.0
        self._check_place(name, host)

    def ensure(self, name: str, sent_us: int, is_from_agent: bool = True) -> Host:
        """Return a host, which is added if it is new.

        `is_from_agent` is false if a message of the host's was not written by gpustream's own
        sink, which chooses the partition by the hash, even if there were fewer partitions then.
        """
        if (host := self.by_name.get(name)) is None:
            is_by_hash = is_from_agent or self._belongs_here(name)
            host = Host(first_sent_us=sent_us, sent_us=sent_us, is_placed_by_hash=is_by_hash)
            self.add(name, host)
        return host

    def remove(self, name: str) -> None:
        """Forget a host."""
        del self.by_name[name]
        self.moving.discard(name)
        self.only_in_old_log.discard(name)
        self._settling.pop(name, None)

    def hear(
        self,
        times: dict[str, int],
        others: list[Record],
        sent_us: int,
        heard_us: int,
        is_from_agent: bool,
    ) -> dict[str, int]:
        """Note a batch, and return how far the time of each of its hosts has come.

        `times` has the time of each host's last sample in the batch, and `others` are the records
        of other kinds. The batch was sent at `sent_us`, and the partition's time is now `heard_us`.
        """
        by_name = self.by_name
        for name, time_us in times.items():
            host = by_name.get(name) or self.ensure(name, sent_us, is_from_agent)
            host.time_us, host.heard_us, host.sent_us = time_us, heard_us, sent_us
            host.is_sampled = True
        for record in others:
            host = self.ensure(name := record.tags["host"], sent_us, is_from_agent)
            if record.kind == "heartbeat" and record.tags["entity"] != "node":
                continue  # Another pipeline sends these for as long as it remembers the host.
            host.sent_us = max(host.sent_us, sent_us)
            # Other kinds overtake samples, so they give the time only of a host with no samples.
            if not host.is_sampled:
                host.time_us = times[name] = record.time_us
                host.heard_us = max(heard_us, sent_us)
        if self.only_in_old_log:
            self.only_in_old_log.difference_update(times, (each.tags["host"] for each in others))
        # Time stops short of the last microsecond, since the next batch may have more of it.
        return {name: time_us - 1 for name, time_us in times.items()}

    def sweep(self, clock: PartitionClock, moved_after_us: int) -> Sweep:
        """Return what is due for the hosts that are silent at the partition's present time."""
        sweep, now = Sweep({}, [], []), clock.time_us
        for name in list(self.moving):
            host = self.by_name[name]
            if host.sent_us - host.misplaced_since_us > _MOVED_WITHIN_US:
                host.is_placed_by_hash = False
                self._check_place(name, host)
        for name, host in self.by_name.items():
            silence_us = now - max(host.heard_us, clock.watched_since_us)
            if silence_us <= SILENT_AFTER_US:
                continue
            if name in self.moving and silence_us > moved_after_us:
                sweep.moved.append(name)
            elif now - host.sent_us > _DAY_US:
                sweep.expired.append(name)
            elif host.time_us:
                host.advanced_us = sweep.times[name] = host.time_us + silence_us - SILENT_AFTER_US
        return sweep

    def _belongs_here(self, name: str) -> bool:
        return not self._partition_count or hash_of(name) % self._partition_count == self._number

    def _check_place(self, name: str, host: Host) -> None:
        is_moving = host.is_placed_by_hash and not self._belongs_here(name)
        if is_moving != bool(host.misplaced_since_us):
            host.misplaced_since_us = now_us() if is_moving else 0
            self._changed.add(name)
            if not is_moving and host.is_placed_by_hash:  # It is back from another partition.
                self.begin_settling(name)
        if is_moving:
            self.moving.add(name)
        else:
            self.moving.discard(name)
