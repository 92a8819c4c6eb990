"""Holds the clients that a `kafka` source keeps open, and the names that follow from its group."""

import re
from typing import NamedTuple

import anyio

from gpustream.sources.kafka.options import KafkaOptions
from gpustream.sources.kafka.state_topic import StateTopic
from gpustream.sources.kafka.topics import Topics

_LONGEST_STEM = 240


class Group(NamedTuple):
    """This is a consumer group, with the names that belong to it."""

    name: str
    state_topic: str
    is_default: bool
    """This is true if the pipeline file names no group."""

    @classmethod
    def of(cls, options: KafkaOptions, pipeline_name: str) -> "Group":
        """Return the group of a source in the pipeline of this name."""
        name = options.group or f"gpustream-{pipeline_name}"
        stem = re.sub(r"[^A-Za-z0-9._-]", "_", name)[:_LONGEST_STEM]
        return cls(name, options.state_topic or f"{stem}-state", not options.group)

    @property
    def origin(self) -> str:
        """This is the `origin` of the alerts that the group's copies raise."""
        return f"fleet:{self.name.replace('/', '_')}"


class Connection:
    """This lasts from when the source opens until it closes."""

    def __init__(self, options: KafkaOptions, group: Group) -> None:
        self.options, self.group = options, group
        self.topics = Topics(options, options.topic)
        self.state_topic = StateTopic(options, group.state_topic, self.topics)

    async def open(self) -> None:
        """Connect, and create the state topic if it is missing."""
        await self.topics.open()
        await self.state_topic.prepare()

    async def close(self) -> None:
        """Close every client, even if `open` has failed or the run is being cancelled."""
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.state_topic.close)
                tasks.start_soon(self.topics.close)
