"""Defines the top-level keys of a pipeline file, and the checked result of reading one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated

from gpustream.alerts.runbooks import DEFAULT_GUIDE
from gpustream.config.policy import (
    FLEET_POLICY,
    NODE_POLICY,
    REPLAY_POLICY,
    SERVER_POLICY,
    RunPolicy,
)
from gpustream.fields.tag_names import TagText, UserTags
from gpustream.formats.heartbeat import LONGEST_INTERVAL_SECONDS
from gpustream.net.listen_options import Address, Listen, ListenOptions
from gpustream.node import default_host
from gpustream.options import Duration, FromText, Link, Options, Span, between
from gpustream.sinks.base import Sink, View
from gpustream.sources.base import Source
from gpustream.transforms.base import Transform
from gpustream.units import format_duration, parse_size

_HEARTBEAT_SECONDS = 30.0
_RECORDINGS_BYTES = 100 << 20


def _size_or_zero(text: str) -> int:
    return 0 if text.strip() == "0" else parse_size(text)


class ApiOptions(ListenOptions):
    listen: Listen = Address("127.0.0.1", 50052)
    expire_after: Span = 86400.0
    """A query that nobody has asked about for this long is deleted."""


class Settings(Options):
    name: str | None = None
    """The pipeline's name. Default: the file's stem."""
    host: TagText = field(default_factory=default_host)
    """The `host` tag of this node's records. Default: `$NODE_NAME`, else the short host name."""
    tags: UserTags = field(default_factory=dict)
    """Tags to add to each record that lacks them.
    The names of gpustream's own tags and values are
    refused, as are `time` and names that begin with `_`."""
    state_dir: Path | None = None
    """The folder that keeps firing alerts, totals and unsent records across a restart. Default: a
    folder for this pipeline and host. There is none if every source ends, or one is `kafka`."""
    socket: Path | None = None
    """The path of the control socket, through which commands reach the agent. Default: a file in
    a runtime folder."""
    heartbeat_interval: Annotated[
        Duration, between(0.1, LONGEST_INTERVAL_SECONDS, format_duration)
    ] = _HEARTBEAT_SECONDS
    """The time between two heartbeats, in which the agent repeats what is firing."""
    recordings_size: Annotated[int, FromText(_size_or_zero)] = _RECORDINGS_BYTES
    """The most disk space for the flight recorder's recordings, in the state folder. With `0`, none
    is saved."""
    on_call_guide: Link | None = None
    """The URL of your copy of the on-call guide. Each default alert's `runbook_url` is this, with
    the rule's name after a `#`. Default: the guide's path in gpustream's repository."""
    api: ApiOptions | None = None
    """The settings of the HTTP API, which is served only if this key is present."""


@dataclass(frozen=True)
class SinkConfig:
    """This is a sink, together with the transforms that apply to its records alone."""

    sink: Sink | View
    transforms: list[Transform]

    @property
    def name(self) -> str:
        return str(self.sink.options.name)


@dataclass(frozen=True)
class PipelineFile:
    """This is the file that a pipeline came from, which a reload reads again."""

    path: Path
    load: "Callable[[], PipelineConfig]"
    """This reads the file again. It raises GpustreamError if the file is no longer valid."""
    is_followed: bool = False
    """If this is true, the agent reloads by itself whenever the file changes."""
    digest: str = ""
    """This is a hash of the file's text, by which the file is recognised after a rename."""


@dataclass(frozen=True)
class PipelineConfig:
    """This is a pipeline that has passed every check. Its components are built, but not open."""

    name: str
    host: str
    tags: dict[str, str]
    sources: list[Source]
    transforms: list[Transform]
    sinks: list[SinkConfig]
    warnings: list[str]
    state_dir: Path | None = None
    """This is None if the pipeline keeps no state."""
    socket: Path | None = None
    """This is None if the file names no control socket."""
    api: ApiOptions | None = None
    heartbeat_interval: float = _HEARTBEAT_SECONDS
    on_call_guide: str = DEFAULT_GUIDE
    recordings_size: int = _RECORDINGS_BYTES
    file: PipelineFile | None = None
    """This is None if the pipeline cannot be read again, as when it came through a pipe."""

    @cached_property
    def policy(self) -> RunPolicy:
        return policy_for(self.sources)

    @property
    def node_tags(self) -> dict[str, str]:
        """These are the tags of a record about this node as a whole."""
        return {"host": self.host, "entity": "node", "id": self.host}

    @property
    def has_live_source(self) -> bool:
        return any(source.live for source in self.sources)

    @property
    def simulated_hosts(self) -> dict[str, int]:
        """This gives the number of GPUs of each further host that a `simulated` source makes up."""
        hosts: dict[str, int] = {}
        for source in self.sources:
            if source.is_simulated() and (other_hosts := getattr(source, "other_hosts", None)):
                hosts |= other_hosts(self.host)
        return hosts

    @property
    def is_live_agent(self) -> bool:
        """This is true if the pipeline watches its node as time passes, and so has a heartbeat."""
        return self.policy.watches_this_node and self.has_live_source

    @property
    def is_server(self) -> bool:
        """This is true if the pipeline has a `server` source."""
        return any(source.traits.is_server for source in self.sources)

    @property
    def has_live_or_kafka_source(self) -> bool:
        """This is true unless every source reads a recording."""
        return any(source.live or source.traits.is_partitioned for source in self.sources)

    @property
    def pages(self) -> bool:
        """This is true if one of the sinks notifies people of alerts."""
        return any(entry.sink.pages and "alert" in entry.sink.kinds() for entry in self.sinks)

    @property
    def all_sinks_batch(self) -> bool:
        """This is true if every sink lets samples wait a second, so polls need not arrive
        sooner."""
        sinks = (entry.sink for entry in self.sinks if isinstance(entry.sink, Sink))
        return min((sink.options.flush_interval for sink in sinks), default=0) >= 1

    def intervals(self, sink_transforms: list[Transform]) -> dict[str, float]:
        """Return the most seconds between two values of each field, as a sink receives them."""
        transforms = [*self.transforms, *sink_transforms]
        least = max([0.0, *(transform.interval for transform in transforms)])
        intervals = {"up": least} if least else {}
        components: list[Source | Transform] = [*self.sources, *transforms]
        for component in components:
            for name, interval in component.intervals().items():
                intervals[name] = max(interval, intervals.get(name, least))
        return intervals


def policy_for(sources: list[Source]) -> RunPolicy:
    """Return how a pipeline with these sources must be run."""
    if any(source.traits.is_partitioned for source in sources):
        return FLEET_POLICY
    if any(source.traits.is_server for source in sources):
        return SERVER_POLICY
    return NODE_POLICY if any(source.live for source in sources) else REPLAY_POLICY
