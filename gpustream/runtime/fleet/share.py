"""Runs one `kafka` source's share of the partitions, and says how that is going."""

import contextlib
import logging
from collections.abc import Callable, Collection
from typing import NamedTuple

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from gpustream.records import Record, Value
from gpustream.runtime.fleet import share_status
from gpustream.runtime.fleet.context import Context
from gpustream.runtime.fleet.freezes import FreezeWatch
from gpustream.runtime.fleet.own_notes import OwnNotes
from gpustream.runtime.fleet.owned import OwnedPartitions
from gpustream.runtime.fleet.reading import LEADS, Reader, reader_of
from gpustream.runtime.fleet.saving import Saver
from gpustream.runtime.fleet.starting import Starter
from gpustream.runtime.pipeline import Pipeline
from gpustream.sources.kafka.connection import Connection
from gpustream.sources.kafka.membership import Membership
from gpustream.sources.kafka.source import KafkaSource
from gpustream.storage.store import Store
from gpustream.timings import Timings
from gpustream.wording import counted

logger = logging.getLogger(__name__)

_REVIEW_SECONDS = 0.25


class _Patience(NamedTuple):
    """A copy that gives up its partitions waits this long for its sinks, and then for Kafka."""

    sink_seconds: float
    broker_seconds: float


# A stop must leave time to exit. In a rebalance, the group would soon go on without this copy.
_AT_REBALANCE, _AT_STOP = _Patience(5.0, 5.0), _Patience(2.5, 2.0)


class _Session(NamedTuple):
    """These parts last as long as one connection."""

    connection: Connection
    membership: Membership
    saver: Saver
    starter: Starter


class Share:
    """This is the `PartitionShare` of one source, and the `PartitionOwner` of its membership."""

    def __init__(
        self,
        source: KafkaSource,
        pipeline: Pipeline,
        store: Store,
        timings: Timings,
        stopping: anyio.Event,
        report_lost_state: Callable[[str], None],
        queued_hosts: Callable[[], set[str]],
    ) -> None:
        self.source, self._stopping = source, stopping
        context = self._context = Context(
            pipeline,
            store,
            timings,
            source.options,
            source.origin(),
            self._hold_until_saved,
            lambda hosts, alert_ids: self.owned.forget_in_views(hosts, alert_ids),
            report_lost_state,
            queued_hosts,
        )
        self.owned: OwnedPartitions = OwnedPartitions(context)
        self.own_notes = OwnNotes(self.owned)
        self.keeps_own_notes = False
        """This is true for one of a pipeline's sources, so that each alert has one note."""
        self._session: _Session | None = None
        self._freezes = FreezeWatch(str(source.options.name), self._is_ownership_known)
        self._readers: set[str] = set()
        self._storage_problem: str | None = None
        self._lagging: set[str] = set()
        self._has_served = False
        self._is_reconnecting = False
        """This is true from when the source opens after a failure until it is in its group."""
        self._assigned_at = 0.0

    async def serve(self, connection: Connection) -> None:
        self._context.partition_count = connection.topics.count
        membership = Membership(connection, self, self.owned.assigned)
        saver = Saver(self.owned, connection, membership)
        starter = Starter(self.owned, connection, membership, saver, self._review_own_notes)
        self._session = _Session(connection, membership, saver, starter)
        self._is_reconnecting, self._has_served = self._has_served, True
        self._freezes.start()
        is_cancelled = False
        try:
            async with anyio.create_task_group() as tasks:
                for loop in (
                    membership.run,
                    starter.run,
                    saver.keep_writing,
                    saver.keep_committing,
                ):
                    tasks.start_soon(loop)
                tasks.start_soon(connection.topics.watch)
                tasks.start_soon(connection.state_topic.maintain)
                await self._keep_reviewing(tasks, self._session)
        except anyio.get_cancelled_exc_class():
            is_cancelled = True
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await self._end_session(self._session, is_cancelled)

    def close(self) -> None:
        """Forget every partition, as the source has gone. Another copy has them, or soon will."""
        self.owned.assign(set())
        self._freezes.stop()
        self._storage_problem = None

    def reconfigure(self) -> None:
        """Switch every partition to the pipeline that a reload has just put in place."""
        sink_types = self.owned.sink_types()
        for partition in self.owned.started.values():
            self._context.pipeline.sinks.withdraw_from_orphans(partition.queued_hosts())
            partition.reconfigure(sink_types)
        self._review_own_notes()

    def sink_names(self) -> Collection[str]:
        return self.owned.sink_types().keys()

    async def hand_over(self) -> None:
        assert self._session
        topics = self._session.connection.topics
        # Without its topic, the copy may have no partition in which to write the notes again.
        if any(map(topics.has_leader, (topics.partitions(n)[0] for n in self.owned.assigned))):
            self.own_notes.withdraw()
        await self._save_everything(_AT_REBALANCE)

    def take(self, numbers: set[int]) -> None:
        assert self._session
        self._is_reconnecting, self._assigned_at = False, anyio.current_time()
        self._session.saver.commit_all_again()
        self.owned.assign(numbers)
        if not numbers:
            self._session.connection.state_topic.forget_failures()
        self._review_own_notes()
        logger.info("%s: reading %s", self.source.options.name, counted(len(numbers), "partition"))

    def note_own_alert(self, alert: Record) -> None:
        """Take note that an alert about the copy itself has fired or been resolved."""
        self.own_notes.note_change(alert, self._is_assigned() and self.keeps_own_notes)

    def may_have_lost_note_of(self, alert: Record) -> bool:
        """Return whether another copy may have taken this copy for dead, and ended the alert."""
        homes = self.own_notes.homes_of(alert)
        return any(not (self._is_assigned() and home.is_confirmed) for home in homes)

    def holds_sinks(self) -> bool:
        """Return whether writes must wait, as a freeze may have cost this copy its partitions."""
        return bool(self.owned.started) and self._freezes.is_holding(anyio.current_time())

    def storage_problem(self) -> str | None:
        """Return why the state is not safe, as far as was known when the source was last open."""
        if self._session:
            unread = [each for each in self.owned.started.values() if each.is_state_unread]
            self._storage_problem = share_status.storage_problem(self._session.connection, unread)
        return self._storage_problem

    def blind_spot(self) -> str | None:
        if not self._session or not self._session.membership.is_assigned:
            return "its consumer group is rebalancing"
        return share_status.blind_spot(self.owned, self._session.connection.topics)

    def outage(self) -> str | None:
        session = self._session
        if not session or not session.membership.is_assigned:
            return "it has yet to join its group again" if self._is_reconnecting else None
        waited = anyio.current_time() - self._assigned_at
        return share_status.outage(
            self.owned, session.connection.topics, waited, session.starter.failure
        )

    def figures(self) -> dict[str, Value]:
        context = self._context
        figures: dict[str, Value] = {"records_in": context.records_read}
        figures["records_skipped"] = context.records_skipped
        if self._session:
            figures["assigned_partitions"] = len(self.owned.assigned)
            if (lag := share_status.lag(self.owned)) is not None:
                figures["lag_records"] = lag
        return figures

    def _is_assigned(self) -> bool:
        return bool(self._session and self._session.membership.is_assigned)

    def _is_ownership_known(self) -> bool:
        partitions = self.owned.started.values()
        return self._is_assigned() and all(each.is_confirmed for each in partitions)

    def _hold_until_saved(self) -> None:
        if self._session:
            self._session.saver.hold_until_saved()

    def _review_own_notes(self) -> None:
        if self.keeps_own_notes:
            self.own_notes.review()

    async def _keep_reviewing(self, tasks: TaskGroup, session: _Session) -> None:
        """Let each partition do what is due, and start a reader for each task that needs one."""
        while True:
            self._context.partition_count = session.connection.topics.count
            names = {LEADS}
            for partition in self.owned.confirmed():
                is_owned = self.owned.started.get(partition.number) is partition
                if is_owned and partition.is_confirmed and session.membership.is_assigned:
                    partition.review()
                    names.update(reader_of(partition, task) for task in partition.tasks)
                    await anyio.lowlevel.checkpoint()
            for name in names - self._readers:
                self._readers.add(name)
                tasks.start_soon(self._read, name, session)
            self._log_lagging_sinks()
            await anyio.sleep(_REVIEW_SECONDS)

    async def _read(self, name: str, session: _Session) -> None:
        try:
            await Reader(name, self.owned, session.connection, session.membership).run()
        finally:
            self._readers.discard(name)

    def _log_lagging_sinks(self) -> None:
        """Log when a sink begins to hold up its task, and when it has caught up again."""
        name = self.source.options.name
        behind = [(each, task) for each in self.owned.started.values() for task in each.tasks[1:]]
        full = {sink for each, task in behind for sink in task.sinks if not each.has_room([sink])}
        for sink in sorted(full - self._lagging):
            logger.info("%s: %s is behind, so the other sinks go on without it", name, sink)
        caught_up = self._lagging - {sink for _, task in behind for sink in task.sinks}
        for sink in sorted(caught_up):
            logger.info("%s: %s is no longer behind", name, sink)
        self._lagging = (self._lagging | full) - caught_up

    async def _end_session(self, session: _Session, is_for_good: bool) -> None:
        """Save and leave the group. After a failure the partitions are kept, as they may return."""
        try:
            if self._stopping.is_set():
                self._context.pipeline.agent_alerts.resolve_all("this copy has stopped")
            elif (
                is_for_good
            ):  # After a failure the notes stay, as the copy may die before it is back.
                self.own_notes.withdraw()
            session.membership.stop_rebalancing()
            with contextlib.suppress(Exception):  # The failure that ended the session says more.
                await self._save_everything(_AT_STOP)
        finally:
            self.storage_problem()
            self._session = None
            self._readers.clear()
            await session.membership.leave()
            if is_for_good:
                self.close()

    async def _save_everything(self, patience: _Patience) -> None:
        """Checkpoint each partition, wait for the sinks that work, write the state and commit."""
        assert self._session
        saver, sinks = self._session.saver, self._context.pipeline.sinks
        sinks.flush()
        for partition in self.owned.confirmed():
            partition.checkpoint()
        with anyio.move_on_after(patience.sink_seconds):
            while self._is_waiting_for_a_sink() and not sinks.are_held():
                with anyio.move_on_after(_REVIEW_SECONDS):
                    await sinks.wait_for_progress()
        with anyio.move_on_after(patience.broker_seconds):
            await saver.write()
            await saver.commit()

    def _is_waiting_for_a_sink(self) -> bool:
        sinks = self._context.pipeline.sinks
        working = [sink.name for sink in sinks.running if not sink.problem()]
        working = [name for name in working if not sinks.is_reader_gone(name)]
        for partition in (partitions := self.owned.confirmed()):
            partition.save_safe_checkpoints()
        return any(each.progress[sink].is_waiting for each in partitions for sink in working)
