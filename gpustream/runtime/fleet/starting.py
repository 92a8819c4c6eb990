"""Takes over the partitions that the group assigns, and then follows their state for arrivals.

Each partition is started by itself, so one that has no leader, or whose state cannot be read, holds
up no other.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator

import anyio
import anyio.lowlevel
from aiokafka import TopicPartition, errors

from gpustream.errors import GpustreamError, describe
from gpustream.net import kafka
from gpustream.node import now_us
from gpustream.runtime.fleet import first_task, saved_sinks
from gpustream.runtime.fleet.owned import OwnedPartitions
from gpustream.runtime.fleet.partition import Partition
from gpustream.runtime.fleet.saved_forms import POSITION, Undecodable
from gpustream.runtime.fleet.saved_partition import SavedPartition
from gpustream.runtime.fleet.saving import Saver
from gpustream.runtime.fleet.state_reading import catch_up
from gpustream.runtime.fleet.task_state import Snapshot
from gpustream.sources.kafka import commits, legacy_offsets
from gpustream.sources.kafka.commits import CommitInfo, Committed
from gpustream.sources.kafka.connection import Connection
from gpustream.sources.kafka.fetcher import Fetcher
from gpustream.sources.kafka.log_position import SavedLogPosition
from gpustream.sources.kafka.membership import Membership

logger = logging.getLogger(__name__)

_RETRY_SECONDS, _FOLLOW_SECONDS = 0.5, 2.0
_PASSING_FAILURES = (errors.KafkaError, GpustreamError, TimeoutError)
_REFUSALS = (errors.GroupAuthorizationFailedError, errors.TopicAuthorizationFailedError)

_Offsets = dict[TopicPartition, Committed]


class _UnreadableState(GpustreamError):
    """A partition's state is damaged, or a newer gpustream has written it."""


class Starter:
    """This starts partitions for as long as one connection lasts."""

    def __init__(
        self,
        owned: OwnedPartitions,
        connection: Connection,
        membership: Membership,
        saver: Saver,
        on_started: Callable[[], None],
    ) -> None:
        self.failure = ""
        """This says why the last attempt to start partitions failed, if it did."""
        self._owned, self._context = owned, owned.context
        self._connection, self._topics = connection, connection.topics
        self._membership, self._saver, self._on_started = membership, saver, on_started
        self._loading: dict[int, SavedPartition] = {}
        """These states are being read, for partitions that have not started or began without."""
        self._inherited: set[TopicPartition] = set()
        """The offsets of these partitions have come from the group that 0.1.0 was in."""
        self._assignment = -1
        self._assigned_at = 0.0

    async def run(self) -> None:
        """Start and follow partitions until cancelled."""
        owned = self._owned
        while True:
            assignment = owned.assignments
            if self._membership.is_assigned:
                if assignment != self._assignment:
                    self._assignment, self._assigned_at = assignment, anyio.current_time()
                    self._loading = {
                        n: each for n, each in self._loading.items() if n in owned.assigned
                    }
                try:
                    waiting = owned.waiting()
                    unreadable = await self._start(waiting) if waiting else ""
                    await self._follow()
                    self.failure = unreadable
                except _REFUSALS:
                    raise
                except _PASSING_FAILURES as error:
                    self.failure = describe(error) if str(error) else "no broker answers"
                    logger.debug("%s: not started: %s", self._context.options.name, self.failure)
            with anyio.move_on_after(_RETRY_SECONDS if owned.waiting() else _FOLLOW_SECONDS):
                while owned.assignments == assignment:
                    await owned.changed.wait()

    def _is_outdated(self) -> bool:
        return self._owned.assignments != self._assignment or not self._membership.is_assigned

    async def _start(self, numbers: set[int]) -> str:
        """Start those that can be started now, and return why any one's state is unreadable."""
        owned, state_topic = self._owned, self._connection.state_topic
        committed = await self._read_offsets(self._connection.group.name)
        infos = {number: self._info(number, committed) for number in numbers}
        states = {number: self._state_of(number, infos[number]) for number in numbers}
        starts = {number: state.read_offset for number, state in states.items()}
        finished = await catch_up(self._connection, states.values())
        if self._connection.group.is_default:
            committed = await self._with_legacy_offsets(committed)
        counts = (
            info.first_count for each in committed.values() if (info := commits.info_of(each))
        )
        self._saver.first_count = min(counts, default=self._saver.first_count or self._topics.count)
        has_waited = anyio.current_time() - self._assigned_at > self._context.timings.state_wait
        unreadable = ""
        for number, state in states.items():
            await anyio.lowlevel.checkpoint()
            if self._is_outdated():
                return ""
            info, is_read = infos[number], number in finished
            if kept := owned.started.get(number):
                if state.is_fenced or (info and info.generation > kept.saved.generation):
                    owned.drop([number])
                    self._loading.pop(number, None)
                else:
                    kept.is_confirmed = True
            elif is_read and starts[number] and not state.of_kind(POSITION):
                state.start_over(number % state_topic.count)  # The commit pointed past the state.
            elif is_read or state_topic.refusal or has_waited:
                try:
                    await self._begin(state, info, committed, is_read)
                except _UnreadableState as error:
                    unreadable = str(error)
            owned.changed.notify()
        self._on_started()
        return unreadable

    async def _begin(
        self, state: SavedPartition, info: CommitInfo | None, committed: _Offsets, is_read: bool
    ) -> None:
        """Start one partition, from its sinks' checkpoints.

        It starts from the committed offsets if those were reset, or were committed without state.
        """
        context, number = self._context, state.number
        partitions = self._topics.partitions(number)
        own = {each: committed[each] for each in partitions if each in committed}
        is_unread = not is_read and bool(self._connection.state_topic.count)
        saved = self._new_state(number) if is_unread else state
        with _reading_state():
            saved_sinks.check_readable(saved)
            snapshots = saved_sinks.snapshots_in(saved)
        if snapshots:  # Another group's offsets count only for a group that has none.
            own = {each: own[each] for each in own if each not in self._inherited}
        is_reset = any(commits.info_of(each) is None for each in own.values())
        is_stale = (
            info and info.state_partition is None and info.generation >= saved.highest_generation
        )
        first = None
        if not snapshots or is_reset or is_stale:
            first = await self._find_offsets(number, committed)
            if not first or self._is_outdated():
                return
            if not self._inherited.isdisjoint(partitions):
                if first.warm_up:
                    first.warm_up.is_from_other_group = True
                logger.info(
                    "%s: partition %d starts where gpustream 0.1.0 left the group %r; "
                    "a pipeline that names its own `group` starts afresh",
                    context.options.name,
                    number,
                    legacy_offsets.DEFAULT_GROUP,
                )
        saved.claim(info.generation + 1 if info else 0)
        partition = Partition(context, saved)
        partition.is_state_unread = is_unread
        with _reading_state():
            partition.load_history()
            if first:
                first_task.begin(context, partition, first)
            else:
                self._resume(partition, snapshots, own)
            partition.notes.load(partition.progress, ignore_offsets=bool(first))
        self._owned.started[number] = partition
        if not is_unread:
            del self._loading[number]
        if is_read and not snapshots and info and info.state_partition is not None:
            context.report_lost_state(
                f"the topic {self._connection.state_topic.name!r} has lost its state, so the "
                "alerts that this pipeline raised earlier cannot be resolved"
            )

    def _resume(
        self, partition: Partition, snapshots: dict[str, Snapshot], committed: _Offsets
    ) -> None:
        for snapshot in snapshots.values():
            logs = snapshot.position.logs
            for each in self._topics.partitions(partition.number):  # A topic may have been added.
                offset = committed[each].offset if each in committed else None
                logs.setdefault(each.topic, SavedLogPosition(offset, now_us() // 1000))
        starts = saved_sinks.choose_starts(partition.saved, snapshots, self._owned.sink_types())
        partition.resume(starts)

    async def _find_offsets(
        self, number: int, committed: _Offsets
    ) -> first_task.FirstOffsets | None:
        """Return where a first task begins, or None if its partition has no leader to say that."""
        context, partitions = self._context, self._topics.partitions(number)
        # A partition that was added after the group began has only new messages.
        is_added = number >= self._saver.first_count or any(
            legacy_offsets.note_in(each.metadata) for each in committed.values()
        )
        is_from_latest = context.options.from_ == "latest" and not is_added
        has_notes = any(
            legacy_offsets.note_in(committed[p].metadata) for p in partitions if p in committed
        )
        if not (is_from_latest or has_notes):
            offsets = {
                each.topic: committed[each].offset for each in partitions if each in committed
            }
            return first_task.FirstOffsets(offsets, None)
        if not self._topics.leaderless.isdisjoint(partitions):
            return None
        fetcher = Fetcher(context.options)
        await fetcher.open()
        try:
            with anyio.move_on_after(kafka.REQUEST_SECONDS):
                return await first_task.find_offsets(
                    context, fetcher, partitions, committed, is_from_latest
                )
            return None
        finally:
            await fetcher.close()

    async def _follow(self) -> None:
        """Read what has been added to the state of the started partitions."""
        partitions = self._owned.confirmed()
        states = [self._state_of(partition.number, None) for partition in partitions]
        finished = await catch_up(self._connection, states)
        for partition, state in zip(partitions, states, strict=True):
            if self._is_outdated():
                return
            if state.is_fenced:
                self._membership.rejoin()
            elif (
                partition.is_state_unread and partition.number in finished and not partition.warm_up
            ):
                self._take_in_late_state(partition, state)
            elif partition.highest_count > self._topics.count and not partition.is_state_unread:
                await self._take_in_lost_partitions(partition)

    def _take_in_late_state(self, partition: Partition, state: SavedPartition) -> None:
        """Give a partition that began without its state the alerts in it, once it has been read."""
        with _reading_state():
            saved_sinks.check_readable(state)
        state.claim(partition.saved.generation)
        partition.saved, partition.is_state_unread = state, False
        del self._loading[partition.number]
        with _reading_state():
            partition.load_history()
            first_task.adopt_saved_alerts(partition, state)
            partition.notes.load(partition.progress, ignore_offsets=True)
        for task in partition.tasks:
            task.has_changed = True
        self._on_started()

    async def _take_in_lost_partitions(self, partition: Partition) -> None:
        """Pass on the hosts of partitions that a topic, created again with fewer, no longer has."""
        count = self._topics.count
        numbers = range(partition.number + count, partition.highest_count, count)
        states = list(map(self._new_state, numbers))
        if len(await catch_up(self._connection, states)) == len(states) and not self._is_outdated():
            with _reading_state():
                self._saver.absorb(partition, states)
            partition.highest_count = count

    def _state_of(self, number: int, info: CommitInfo | None) -> SavedPartition:
        """Return the object into which a partition's saved state is to be read."""
        if (partition := self._owned.started.get(number)) and not partition.is_state_unread:
            return partition.saved
        if number not in self._loading:
            state = self._loading[number] = self._new_state(number)
            if info and info.state_partition is not None:
                state.state_partition, state.read_offset = info.state_partition, info.state_offset
        return self._loading[number]

    def _new_state(self, number: int) -> SavedPartition:
        return SavedPartition(self._connection.group.name, self._topics.names[0], number)

    def _info(self, number: int, committed: _Offsets) -> CommitInfo | None:
        """Return what the partition's last owner said with its latest commit."""
        found = (committed[each] for each in self._topics.partitions(number) if each in committed)
        infos = filter(None, map(commits.info_of, found))
        return max(infos, key=lambda info: (info.generation, info.state_offset), default=None)

    async def _read_offsets(self, group: str) -> _Offsets:
        numbers = range(max([self._topics.count, *(each + 1 for each in self._owned.assigned)]))
        partitions = [each for number in numbers for each in self._topics.partitions(number)]
        with anyio.fail_after(2 * kafka.REQUEST_SECONDS):
            return await commits.read(self._context.options, group, partitions)

    async def _with_legacy_offsets(self, committed: _Offsets) -> _Offsets:
        """Add the offsets that this pipeline left in 0.1.0's default group, where it has no others.

        Once an upgraded pipeline that names that group has committed there, they are its own.
        """
        inherited: _Offsets = {}
        if len(committed) < self._topics.count * len(self._topics.names):
            with contextlib.suppress(errors.GroupAuthorizationFailedError):
                inherited = await self._read_offsets(legacy_offsets.DEFAULT_GROUP)
        self._inherited = {
            each
            for each in inherited
            if each not in committed and not commits.info_of(inherited[each])
        }
        return committed | {each: inherited[each] for each in self._inherited}


@contextlib.contextmanager
def _reading_state() -> Iterator[None]:
    """Refuse a state that cannot be decoded. Carrying on without it would overwrite it."""
    try:
        yield
    except Undecodable as error:
        raise _UnreadableState(
            f"its saved state cannot be read ({error}); if a newer gpustream has written it, "
            "upgrade this copy, and otherwise delete the state topic"
        ) from None
