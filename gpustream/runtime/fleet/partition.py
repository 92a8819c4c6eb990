"""Holds the tasks of one partition: it feeds them, splits and merges them, and checkpoints them."""

import math
from collections.abc import Iterable
from typing import Any

import anyio
import msgspec

from gpustream.alerts.history import AlertHistory
from gpustream.formats.heartbeat import LONGEST_INTERVAL_SECONDS
from gpustream.node import now_us
from gpustream.records import Record, is_firing
from gpustream.runtime.fleet import merging, moves, saved_forms, saved_sinks, task_state
from gpustream.runtime.fleet.context import Context
from gpustream.runtime.fleet.log_breaks import report_break
from gpustream.runtime.fleet.notes import PartitionNotes
from gpustream.runtime.fleet.saved_forms import (
    HISTORY,
    Key,
    Note,
    Offsets,
    SavedAlert,
    SavedHistory,
    SavedHost,
)
from gpustream.runtime.fleet.saved_partition import SavedPartition
from gpustream.runtime.fleet.saved_sinks import Start
from gpustream.runtime.fleet.sink_progress import SinkProgress
from gpustream.runtime.fleet.task import Task
from gpustream.runtime.fleet.warm_up import WarmUp

# A sink is split off once its queue has been full for this much longer than it has had room.
_HELD_UP_SECONDS = 2.0
# A checkpoint is taken this soon after an alert, or when it would cost little.
_EARLY_CHECKPOINT_SECONDS = 1.0
_HEARTBEAT_MARGIN_SECONDS = 2.0
_CAUGHT_UP_WITHIN_US = 2_000_000
# A new topic's messages can come this long before the metadata that counts its partitions.
_METADATA_DELAY_SECONDS = 3.0


class Partition:
    """This is one partition number of the source's topics, for as long as this copy owns it."""

    def __init__(self, context: Context, saved: SavedPartition) -> None:
        """Call `resume` or `begin` next."""
        self.number, self.saved = saved.number, saved
        self.tasks: list[Task] = []
        """The first is the lead."""
        self.progress: dict[str, SinkProgress] = {}
        self.history = AlertHistory()
        self.is_confirmed = True
        """This is false after a rebalance, until it is known that no other copy has owned the
        partition meanwhile."""
        self.is_state_unread = False
        """This is true if it began without a state that exists. Nothing is saved meanwhile."""
        self.highest_count = context.partition_count
        """Partitions below this number may have state, even if the topic now has fewer."""
        self.warm_up: WarmUp | None = None
        self.layout = 0
        """This changes whenever the list of tasks does."""
        self._context = context
        self._left_at: dict[str, int] = {}
        """These hosts have gone, but a sink may not have taken their records up to this commit."""
        self._checkpointed_at = self._reviewed_at = anyio.current_time()
        self._heartbeats_at = self._replaced_at = -math.inf
        self._wants_early_checkpoint = False

    @property
    def lead(self) -> Task:
        """This is the task that is furthest ahead."""
        return self.tasks[0]

    @property
    def notes(self) -> PartitionNotes:
        """This is made anew for each use, since `saved` and `progress` can both be replaced."""
        return PartitionNotes(self._context, self.saved, self.progress)

    def resume(self, starts: dict[str, Start]) -> None:
        """Give each sink a task that carries on from a snapshot, and merge those that are alike."""
        self.tasks, windows = [], {}
        for sink, (snapshot, is_new_sink) in starts.items():
            task, windows[sink] = task_state.restored(
                self._context, self, sink, snapshot, is_new_sink
            )
            self.tasks.append(task)
            self.highest_count = max(self.highest_count, snapshot.position.partition_count)
        self.progress = {sink: self.progress.get(sink) or SinkProgress(sink) for sink in starts}
        for task, (sink, start) in zip(self.tasks, starts.items(), strict=True):
            task.pipeline.show(task.hosts.by_name)
            if "sample" in task.pipeline.routes[sink].kinds and not start.is_new_sink:
                self._context.pipeline.sinks.deliver({sink: windows[sink]})
            task.pipeline.resolve_orphans()
            task.pipeline.announce(sink)
        for task in self.tasks[1:]:
            if task in self.tasks:  # An earlier task may have taken it in.
                self._merge_if_same_offset(task)
        self.layout += 1
        self.checkpoint()

    def begin(self, task: Task) -> None:
        """Start with one task for every sink, whose position is saved as it is."""
        self.tasks = [task]
        self.progress = {sink: SinkProgress(sink) for sink in task.sinks}
        if not self.warm_up:
            for snapshot in task_state.snapshots_of(task, self.highest_count):
                self.progress[snapshot.sink].save(self.saved, snapshot)

    def load_history(self) -> None:
        """Take the past alerts from the state."""
        self.history.restore(self.saved.history())

    def inherit(self, vanished: SavedPartition) -> None:
        """Take over the state of a partition that the topic no longer has.

        Its hosts depart from here, and its notes are due at once.
        """
        moves.inherit_hosts(vanished, self.saved, self._context.report_lost_state)
        self.notes.inherit(vanished)

    def reconfigure(self, sink_types: dict[str, str]) -> None:
        """Switch to a reloaded pipeline, by way of snapshots, just as after a hand-over."""
        if self.warm_up:
            self._finish_warm_up()
        live = {
            snapshot.sink: snapshot
            for task in self.tasks
            for snapshot in task_state.snapshots_of(task, self.highest_count)
        }
        starts = saved_sinks.starts_after_reload(self.saved, live, sink_types)
        self.resume(starts)
        self.notes.load(starts.keys() - live.keys())

    def has_room(self, sinks: Iterable[str]) -> bool:
        """Return whether the queue of each of these sinks can take more."""
        return all(map(self._context.pipeline.sinks.has_room, sinks))

    def queued_hosts(self) -> set[str]:
        """Return the hosts of which this partition may have records in the sinks' queues."""
        return set(self._left_at).union(*(task.hosts.by_name for task in self.tasks))

    def process(self, task: Task, topic: str, messages: list[Any]) -> None:
        """Give a task its next messages, and stop wherever something is to be done on the way."""
        self._note_breaks(task)
        # An alert that a timer has raised since a checkpoint has its note at that same offset.
        self.notes.act_on_due(task)
        position = task.positions[topic]
        while messages and task in self.tasks:
            stop = min(
                (at for at in self._stops(task, topic) if at > position.offset), default=math.inf
            )
            count = len(messages)
            if messages[-1].offset >= stop:
                count = sum(message.offset < stop for message in messages)
            if self.warm_up:
                self.warm_up.mute(task, topic)
            if count:
                task.process(topic, messages[:count])
            else:  # No message has the offsets before the stop.
                position.offset = int(stop)
            messages = messages[count:]
            self._act_at_offset(task)

    def note_answers(self, task: Task) -> None:
        """Act on what the brokers have said about the task's logs, apart from their messages."""
        self._note_breaks(task)
        if task.is_at_end():
            self._act_at_offset(task)
            if task in self.tasks:
                task.reach_end()

    def review(self) -> None:
        """Do what is due with the passing of time. Call this a few times a second."""
        now, context = anyio.current_time(), self._context
        seconds, self._reviewed_at = min(now - self._reviewed_at, 1.0), now
        if context.partition_count > self.highest_count:
            self.highest_count = context.partition_count
            for task in self.tasks:
                task.has_changed = True  # Each checkpoint holds the count.
        if self.warm_up:
            return
        self._take_in_arrivals()
        for task in list(self.tasks):
            task.review_moves(seconds)
            if now - self._replaced_at > _METADATA_DELAY_SECONDS:
                task.send_off_hosts_of_old_log()
            self._split_off_full_sinks(task, seconds)
            self._review_missed_alerts(task)
        self._review_lead()
        if now - self._heartbeats_at >= context.pipeline.config.heartbeat_interval:
            # A task that is behind would list what was firing in the past.
            if current := [
                task for task in self.tasks if now_us() - task.caught_up_us < _CAUGHT_UP_WITHIN_US
            ]:
                self._heartbeats_at = now
            for task in current:
                task.send_heartbeats()
        if self._is_checkpoint_due(now):
            self.checkpoint()

    def checkpoint(self) -> None:
        """Take a checkpoint of each task that has changed. Each sink's is saved once it is safe."""
        if self.warm_up:
            return
        self._checkpointed_at, self._wants_early_checkpoint = anyio.current_time(), False
        for task in self.tasks:
            if task.has_changed or any(self.progress[sink].handled for sink in task.sinks):
                task.has_changed = False
                for snapshot in task_state.snapshots_of(task, self.highest_count):
                    self.progress[snapshot.sink].add(self._context.store.last_commit, snapshot)
        for name, data in self.history.take_changes().items():
            if data:
                history = saved_forms.encode(SavedHistory(msgspec.Raw(data)))
                self.saved.put(Key(HISTORY, "", name), history)
            else:
                self.saved.delete(Key(HISTORY, "", name))

    def save_safe_checkpoints(self) -> None:
        """Put in the state the checkpoints before which their sinks have taken everything."""
        oldest_commit = self._context.pipeline.sinks.oldest_commit
        for sink, progress in self.progress.items():
            if progress.is_waiting:
                progress.save_safe_checkpoints(self.saved, oldest_commit(sink))
        if self._left_at:
            oldest = min(map(oldest_commit, self.progress))
            self._left_at = {host: at for host, at in self._left_at.items() if at >= oldest}

    def safe_offsets(self) -> Offsets | None:
        """Return the offsets before which every sink has taken everything, if they are known."""
        known = [progress.offsets for progress in self.progress.values() if progress.offsets]
        if len(known) < len(self.progress):
            return None
        return {topic: min(each[topic] for each in known) for topic in self._context.options.topic}

    def is_lead(self, task: Task) -> bool:
        return bool(self.tasks) and task is self.tasks[0]

    def note_alert(self, task: Task, alert: Record) -> None:
        entry, self._wants_early_checkpoint = task.pipeline.log.entry(alert), True
        if self.is_lead(task) or (entry and entry.sink_of_rule):
            self.history.add(alert)
            self._context.pipeline.alert_log.followers.tell(alert)
        if entry and is_firing(alert) and task.pipeline.is_own(alert):
            sinks = self.progress if self.is_lead(task) else task.sinks
            note = Note(
                "fire", SavedAlert(alert, [], entry.sink_of_rule, entry.is_withheld), task.offsets()
            )
            self.notes.write(task, note, [entry.sink_of_rule] if entry.sink_of_rule else sinks)

    def note_departure(self, task: Task, host: str) -> None:
        self._wants_early_checkpoint = True
        self._left_at[host] = self._context.store.last_commit
        for sink, data in task_state.encode_host(task, host).items():
            key, departure = moves.departure_of(sink, host, data, self.history)
            self.progress[sink].departures[key] = departure

    def note_forgotten(self, task: Task, host: str) -> None:
        self._left_at[host] = self._context.store.last_commit
        if self.is_lead(task):
            self.history.forget(host)

    def _stops(self, task: Task, topic: str) -> list[int]:
        """Return the offsets of the next notes, of the other tasks, and of a warm-up's stages."""
        stops = [other.positions[topic].offset for other in self.tasks if other is not task]
        stops += self.notes.next_offsets(task, topic)
        return stops + self.warm_up.stops(topic) if self.warm_up else stops

    def _act_at_offset(self, task: Task) -> None:
        """Do whatever the task's present offset calls for."""
        if task.is_at_end():
            task.caught_up_us = task.polled_us()
        if self.warm_up and self.warm_up.is_over(task):
            self._finish_warm_up()
        # A note beyond the end of the log was written before the log was cut or replaced.
        self.notes.act_on_due(task, ignore_offsets=task.is_at_end() and self.is_lead(task))
        if len(self.tasks) > 1:
            self._merge_if_same_offset(task)

    def _finish_warm_up(self) -> None:
        warm_up, self.warm_up = self.warm_up, None
        assert warm_up
        warm_up.finish(self.lead)
        self.checkpoint()

    def _note_breaks(self, task: Task) -> None:
        """Account for the places at which the task's logs did not simply go on."""
        for topic, position in task.positions.items():
            while position.breaks:
                found = position.breaks.pop(0)
                behind = self.tasks[1:] if self.is_lead(task) else None
                report_break(self._context, f"{topic}/{self.number}", topic, found, task, behind)
                task.missed_alerts_at_us, task.has_changed = now_us(), True
                if found.cause == "deleted":
                    continue
                # Every offset that has been noted so far is of a log that no longer exists.
                task.hosts_ahead, task.encoded_hosts = {}, {}
                if found.cause == "replaced":
                    task.hosts.note_new_log()
                    self._replaced_at = anyio.current_time()
                self.notes.ignore_offsets(task.sinks)
                if self.warm_up:
                    self._finish_warm_up()

    def _merge_if_same_offset(self, task: Task) -> None:
        """Merge the task with another that is at the same place, if there is one."""
        for other in self.tasks:
            if other is task or not merging.can_merge(task, other):
                continue
            # In an idle partition, a sink that is still full would only be split off again.
            if task.is_at_end() and not self.has_room([*task.sinks, *other.sinks]):
                continue
            kept, merged = sorted((task, other), key=self.tasks.index)
            merging.merge(kept, merged, self.history.resolution_of)
            self.tasks.remove(merged)
            for sink in merged.sinks:
                self.progress[sink].held_up_seconds = 0.0
            self.layout += 1
            return

    def _split_off_full_sinks(self, task: Task, seconds: float) -> None:
        """Give a task of its own to each sink that keeps the task's other sinks waiting."""
        full = [sink for sink in task.sinks if not self.has_room([sink])]
        running = self._context.pipeline.sinks.running
        failing = [sink.name for sink in running if sink.name in full and sink.problem()]
        for sink in list(task.sinks):
            progress = self.progress[sink]
            change = seconds if sink in full else -seconds
            progress.held_up_seconds = min(
                max(progress.held_up_seconds + change, 0), _HELD_UP_SECONDS
            )
            is_due = sink in failing or progress.held_up_seconds >= _HELD_UP_SECONDS
            if is_due and sink in full and any(other not in full for other in task.sinks):
                snapshots = task_state.snapshots_of(task, self.highest_count)
                [snapshot] = (each for each in snapshots if each.sink == sink)
                task.pipeline.remove_sink(sink)
                self.tasks.append(task_state.restored(self._context, self, sink, snapshot)[0])
                self.layout += 1

    def _review_lead(self) -> None:
        """Make another task the lead, if it has passed one that is waiting for its sinks."""
        for task in self.tasks[1:]:
            is_ahead = task.clock.time_us > self.lead.clock.time_us and self.has_room(task.sinks)
            if is_ahead and not self.has_room(self.lead.sinks):
                self.tasks.remove(task)
                self.tasks.insert(0, task)
                self.layout += 1

    def _review_missed_alerts(self, task: Task) -> None:
        """Stop reporting `unknown` once every host has had time to send a heartbeat."""
        if not task.missed_alerts_at_us or not task.is_at_end():
            return
        seconds = (now_us() - task.missed_alerts_at_us) / 1e6
        interval = self._context.longest_heartbeat_seconds
        hosts = task.hosts.by_name.values()
        have_all_spoken = all(
            each.heartbeats for each in hosts if each.sent_us > task.missed_alerts_at_us
        )
        wait = interval if interval and have_all_spoken else LONGEST_INTERVAL_SECONDS
        if seconds > wait + _HEARTBEAT_MARGIN_SECONDS:
            task.missed_alerts_at_us, task.has_changed = 0, True

    def _take_in_arrivals(self) -> None:
        while self.saved.new_arrivals:
            key, data = self.saved.new_arrivals.popitem()
            if task := next((task for task in self.tasks if key.sink in task.sinks), None):
                host = saved_forms.decode(data, SavedHost)
                moves.take_in_host(task, key.sink, moves.host_of(key), host, self.history)
                self.progress[key.sink].handled.append(key)
                self._wants_early_checkpoint = True

    def _is_checkpoint_due(self, now: float) -> bool:
        since, context = now - self._checkpointed_at, self._context
        if since < _EARLY_CHECKPOINT_SECONDS:
            return False
        is_idle = all(now - task.processed_at > _EARLY_CHECKPOINT_SECONDS for task in self.tasks)
        has_handled = any(progress.handled for progress in self.progress.values())
        is_early = (
            is_idle
            or self._wants_early_checkpoint
            or has_handled
            or not context.pipeline.transforms()
        )
        return is_early or since >= context.timings.checkpoint_interval
