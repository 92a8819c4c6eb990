"""Fetches the tasks' messages, with one consumer for the leads and one for each sink that lags."""

import math
from typing import NamedTuple

import anyio
import anyio.lowlevel
from aiokafka import TopicPartition
from anyio.abc import TaskGroup

from gpustream.node import now_us
from gpustream.runtime.fleet.owned import OwnedPartitions
from gpustream.runtime.fleet.partition import Partition
from gpustream.runtime.fleet.task import Task
from gpustream.sources.kafka.connection import Connection
from gpustream.sources.kafka.fetcher import FETCH_SECONDS, Fetcher
from gpustream.sources.kafka.membership import Membership

LEADS = ""
"""This is the name of the reader of every partition's lead. Any other is named for a sink."""
_FIRST_MESSAGES_SECONDS = 3.0


class _Place(NamedTuple):
    partition: Partition
    task: Task
    layout: int


def reader_of(partition: Partition, task: Task) -> str:
    """Return the name of the reader that fetches for a task."""
    return LEADS if partition.is_lead(task) else min(task.sinks)


class Reader:
    """This fetches for at most one task of each partition."""

    def __init__(
        self, name: str, owned: OwnedPartitions, connection: Connection, membership: Membership
    ) -> None:
        self._name, self._owned = name, owned
        self._topics, self._membership = connection.topics, membership
        self._fetcher = Fetcher(connection.options)
        self._places: dict[TopicPartition, _Place] = {}
        self._sinks: set[str] = set()
        """These are the sinks of all the tasks in `_places`."""
        self._reviewed_at = self._first_messages_at = -math.inf

    async def run(self) -> None:
        """Read until cancelled. The reader of a lagging sink returns once that has caught up."""
        await self._fetcher.open()
        try:
            async with anyio.create_task_group() as helpers:
                while self._name == LEADS or self._tasks():
                    await self._step(helpers)
                    await anyio.lowlevel.checkpoint()
                helpers.cancel_scope.cancel()
        finally:
            await self._fetcher.close()

    def _tasks(self) -> list[_Place]:
        return [
            _Place(partition, task, partition.layout)
            for partition in self._owned.started.values()
            for task in partition.tasks
            if reader_of(partition, task) == self._name
        ]

    def _is_current(self, place: _Place) -> bool:
        """Return whether a task may be given messages now."""
        partition = place.partition
        is_owned = self._owned.started.get(partition.number) is partition and partition.is_confirmed
        return is_owned and partition.layout == place.layout and self._membership.is_assigned

    async def _step(self, helpers: TaskGroup) -> None:
        """Fetch once, for the tasks whose sinks have room, or else wait for room."""
        if anyio.current_time() - self._reviewed_at >= FETCH_SECONDS:
            await self._review(helpers)
        places, sinks = self._places, self._owned.context.pipeline.sinks
        full = [sink for sink in self._sinks if not sinks.has_room(sink)]
        wanted = [
            key
            for key, place in places.items()
            if full and place.partition.has_room(place.task.sinks)
        ]
        if not places or not self._membership.is_assigned or (full and not wanted):
            with anyio.CancelScope(deadline=self._reviewed_at + FETCH_SECONDS):
                await (sinks.wait_for_progress() if full else self._owned.changed.wait())
                self._reviewed_at = self._reviewed_at if full else -math.inf
            return
        for key, messages in (await self._fetcher.fetch(wanted)).items():
            if self._is_current(place := places[key]):
                place.partition.process(
                    place.task, key.topic, self._fetcher.new_messages(key, messages)
                )
            else:
                self._reviewed_at = -math.inf

    async def _review(self, helpers: TaskGroup) -> None:
        """Follow the tasks as they are now, and let time pass in those that are at their end."""
        now = self._reviewed_at = anyio.current_time()
        tasks, followed = self._tasks(), self._places.keys()
        self._places = {
            key: place
            for place in tasks
            for key in self._topics.partitions(place.partition.number)
            if self._is_current(place) and self._topics.has_leader(key)
        }
        self._sinks = {sink for place in self._places.values() for sink in place.task.sinks}
        positions = {key: place.task.positions[key.topic] for key, place in self._places.items()}
        is_new = not positions.keys() <= followed
        self._fetcher.follow(positions)
        await self._fetcher.note_answers()
        for place in tasks:
            partition, task, _ = place
            if not self._is_current(place) or not partition.has_room(task.sinks):
                task.asked_since_us = now_us()
            if self._is_current(place):
                partition.note_answers(task)
        if positions and (is_new or now - self._first_messages_at >= _FIRST_MESSAGES_SECONDS):
            self._first_messages_at = now
            helpers.start_soon(self._fetcher.check_first_messages)
