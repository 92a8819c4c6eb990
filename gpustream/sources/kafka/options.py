"""Defines the options of the `kafka` source."""

from typing import Annotated, Literal

from gpustream.net import kafka
from gpustream.options import OptionError, not_empty
from gpustream.sources.base import SourceOptions


class KafkaOptions(kafka.ClusterOptions, SourceOptions):
    """These are the options of the `kafka` source."""

    topic: Annotated[tuple[kafka.Topic, ...], not_empty]
    """The topic, or a list of topics that all have the same number of partitions."""
    group: Annotated[str, not_empty] | None = None
    """The consumer group. Copies in one group share the records, so each pipeline needs its own.
    Default: `gpustream-` and the pipeline's name."""
    from_: Literal["earliest", "latest"] = "earliest"
    """The place to start in a topic that the group has never read."""
    state_topic: kafka.Topic | None = None
    """The compacted topic that holds each host's alerts and each sink's position. A copy creates
    it if it may. Default: the group's name and `-state`."""

    def __post_init__(self) -> None:
        if self.state_topic in self.topic:
            raise OptionError("the state needs a topic of its own", "state_topic")
