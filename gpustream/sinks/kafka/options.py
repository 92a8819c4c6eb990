"""The options of the `kafka` sink."""

from typing import Annotated, Literal

from gpustream.net.kafka import ClusterOptions, Topic
from gpustream.options import OptionError, not_empty
from gpustream.records import KINDS, Kind
from gpustream.sinks.base import SinkOptions


class KafkaOptions(ClusterOptions, SinkOptions):
    topic: Topic | Annotated[dict[Literal[Kind, "default"], Topic], not_empty]
    """A name, or a mapping from kind (or `default`) to name. A kind with no topic is not sent."""
    format: Literal["json", "line"] = "json"
    """Of each message: JSON, or InfluxDB's line protocol."""
    compression: Literal["none", "gzip", "snappy", "lz4", "zstd"] = "gzip"
    """Of each batch of messages."""

    def __post_init__(self) -> None:
        for kind in self.records or ():
            if kind not in self.topics():
                raise OptionError(f"`records` has {kind}, which needs a topic here", "topic")

    def topics(self) -> dict[Kind, str]:
        if isinstance(self.topic, str):
            return dict.fromkeys(KINDS, self.topic)
        default = self.topic.get("default")
        return {kind: name for kind in KINDS if (name := self.topic.get(kind, default))}
