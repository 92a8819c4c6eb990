"""Checks a pipeline file, and builds its components as it goes.

The components are visited in the order in which records pass them. Each one's options are decoded,
and then its own `check` sees which fields and tags can reach it. Checking goes on after an error,
so that the user gets every problem at once, each with its line.
"""

import dataclasses
import os
from collections.abc import Hashable, Iterator
from typing import Any

from gpustream.component import Check
from gpustream.config import registry
from gpustream.config.model import Settings, SinkConfig
from gpustream.config.options_decoder import Invalid, Location, OptionsDecoder
from gpustream.config.yaml_tree import Mapping, Scalar, Sequence
from gpustream.errors import describe
from gpustream.records import ACCOUNTING_TAGS, BUILT_IN_TAGS
from gpustream.sinks.base import Sink
from gpustream.sources.base import Source
from gpustream.sources.internal import InternalSource
from gpustream.transforms.base import Transform
from gpustream.transforms.filter import Filter

MOST_COMPONENTS = 256

Fields = set[str] | None
"""These are the fields that samples can hold at some point of the pipeline. None means unknown."""


class PipelineValidator:
    """This checks one file. Call `settings`, `sources`, `transforms` and `sinks`, in that order.

    Problems go to the decoder's list. After a component that cannot be built, the fields are
    unknown, so one mistake does not cause errors in everything that follows it.
    """

    def __init__(self, decoder: OptionsDecoder, root: Location) -> None:
        self._decoder = decoder
        self._root = root
        self._claimed: set[Hashable] = set()
        self._tags: frozenset[str] | None = None
        self._host = ""
        self._is_partitioned = self._is_recorded = self._is_server = self._is_aggregated = False
        self._pipeline_name = ""

    def settings(self) -> Settings | None:
        """Return the top-level settings, or None if they are invalid."""
        keys = self._decoder.require(self._root, Mapping).items
        # As in Compose files, `x-` keys are a place for anchors.
        others = [*registry.BUILT_IN, *(key for key in keys if key.startswith("x-"))]
        try:
            settings = self._decoder.options(self._root, Settings, others)
        except Invalid:
            return None
        self._host = settings.host
        self._tags = BUILT_IN_TAGS.union(ACCOUNTING_TAGS, settings.tags)
        if settings.api:
            self._claimed.add(("listen", settings.api.listen))
        if settings.state_dir:
            for folder in (settings.state_dir, *settings.state_dir.parents):
                if os.path.isfile(folder):  # noqa: PTH113 - Path.is_file raises without permission
                    location = self._root.at("state_dir")
                    self._decoder.report(location, f"{folder} is a file, not a folder")
        return settings

    def sources(self, pipeline_name: str) -> tuple[list[Source], Fields]:
        """Return the sources, and the fields that their samples can hold."""
        self._pipeline_name = pipeline_name
        sources = []
        fields: Fields = set()
        found = list(self._components(self._root, "sources"))
        self._is_partitioned = any(source and source.traits.is_partitioned for _, source in found)
        self._is_recorded = any(source and not source.live for _, source in found)
        self._is_recorded &= not self._is_partitioned
        self._is_server = any(source and source.traits.is_server for _, source in found)
        for location, source in found:
            if source:
                self._check(location, source, None)
                goes_with_kafka = source.traits.is_partitioned or isinstance(source, InternalSource)
                if self._is_partitioned and not goes_with_kafka:
                    message = "only `internal` goes with a `kafka` source; use another pipeline"
                    self._decoder.report(location.at("type"), message)
                goes_with_server = source.traits.is_server or isinstance(source, InternalSource)
                if self._is_server and not goes_with_server:
                    message = (
                        "only `internal` goes with a `server` source; run an agent with a `server` "
                        "sink beside it, or give the server its own `kafka` option"
                    )
                    self._decoder.report(location.at("type"), message)
                sources.append(source)
            added = source.fields() if source else None
            fields = None if fields is None or added is None else fields | added
        return sources, fields or None

    def transforms(self, parent: Location, fields: Fields) -> tuple[list[Transform], Fields]:
        """Return the transforms listed under `parent`, and the fields that come out of them."""
        transforms = []
        for location, transform in self._components(parent, "transforms"):
            if transform:
                self._check(location, transform, fields)
                transforms.append(transform)
            fields = transform.fields(fields) if transform and fields is not None else None
        return transforms, fields

    def sinks(self, fields: Fields) -> list[SinkConfig]:
        """Return each sink with its own transforms."""
        sinks = []
        for location, sink in self._components(self._root, "sinks"):
            # What one sink's transforms claim, such as a rule's name, another sink's may use too.
            shared = self._claimed, self._is_aggregated
            self._claimed = set(self._claimed)
            transforms, sink_fields = self.transforms(location, fields)
            self._claimed, self._is_aggregated = shared
            if isinstance(sink, Sink) and (dead_letters := sink.options.dead_letter.path):
                if dead_letters.resolve() in self._claimed:
                    place = location.at("dead_letter", "path")
                    self._decoder.report(place, "another component uses this file")
                self._claimed.add(dead_letters.resolve())
            if sink:
                self._check(location, sink, sink_fields)
                sinks.append(SinkConfig(sink, transforms))
        return sinks

    def _components(self, parent: Location, role: registry.Role) -> Iterator[tuple[Location, Any]]:
        """Yield each component in a list, or None in place of one that cannot be built."""
        location = parent.at(role)
        node = parent.node.items.get(role) if isinstance(parent.node, Mapping) else None
        is_null = node is None or (isinstance(node, Scalar) and node.text is None)
        if is_null or (isinstance(node, Sequence) and not node.items):
            has_api = isinstance(parent.node, Mapping) and "api" in parent.node.items
            if role == "sources" or (role == "sinks" and not has_api):
                example = "auto" if role == "sources" else "stdout"
                self._decoder.report(location, f"needs at least one, such as `- type: {example}`")
        elif not isinstance(node, Sequence):
            self._decoder.report(location, "expected a list, each item beginning `- type:`")
            yield location, None
        elif len(node.items) > MOST_COMPONENTS:
            self._decoder.report(location, f"there can be at most {MOST_COMPONENTS}")
        else:
            names: set[str] = set()
            for number in range(len(node.items)):
                try:
                    yield location.at(number), self._component(location.at(number), role, names)
                except Invalid:
                    yield location.at(number), None

    def _component(self, location: Location, role: registry.Role, names: set[str]) -> Any:
        """Build one component, and add its name to `names`. Raise Invalid if that fails."""
        decoder = self._decoder
        if not isinstance(location.node, Mapping) or "type" not in location.node.items:
            choices = ", ".join(registry.BUILT_IN[role])
            raise decoder.report(location, f"needs a `type:`, such as one of {choices}")
        type_name = decoder.value(location.at("type"), str)
        try:
            kind = registry.find(role, type_name)
        except ValueError as error:
            raise decoder.report(location.at("type"), str(error)) from None
        others = ("type", "transforms") if role == "sinks" else ("type",)
        try:
            options: Any = decoder.options(location, registry.options_class(kind), others)
            options = dataclasses.replace(options, name=options.name or type_name)
            component = kind(options)
        except Invalid:
            raise
        except Exception as error:  # A plugin's constructor can raise anything.
            raise decoder.report(location.at("type"), describe(error)) from None
        if options.name in names:
            message = f"another of the {role} is called {options.name!r}; give each its own `name`"
            decoder.report(location.at("name"), message, quote=False)
        names.add(options.name)
        return component

    def _check(self, location: Location, component: Any, fields: Fields) -> None:
        """Run the component's own `check`, and report what it finds."""
        tags = None if fields is None else self._tags
        check = Check(fields, self._claimed, tags, self._is_partitioned, self._is_aggregated)
        check.pipeline_name, check.is_server = self._pipeline_name, self._is_server
        check.host, check.is_recorded = self._host, self._is_recorded
        if self._is_server and (why := _why_not_in_a_server(component)):
            check.error(why, "type")
        try:
            component.check(check)
        except Exception as error:
            check.error(describe(error))
        self._is_aggregated = check.is_aggregated
        if not registry.is_built_in(component):
            self._tags = None  # A plugin may add any tag.
            if self._is_partitioned and _cannot_save_its_state(component):
                advice = "its author must give it `snapshot` and `restore`"
                check.warn(f"it starts afresh whenever a partition moves; {advice}", "type")
        for place, message, fatal in check.findings:
            self._decoder.report(location.at(*place), message, fatal)


def _why_not_in_a_server(component: object) -> str | None:
    """Return why a transform or a sink cannot stand behind a `server` source, if it cannot."""
    if isinstance(component, Transform) and not isinstance(component, Filter):
        return "only `filter` can follow a `server` source; rules and the rest belong on the agents"
    if isinstance(component, Sink) and component.feeds_other_pipelines:
        return "the server passes on no heartbeats, which this sink needs; give it to the agents"
    return None


def _cannot_save_its_state(component: object) -> bool:
    """Return whether this is a transform that keeps state by host, and has no way to save it."""
    kind = type(component)
    if not issubclass(kind, Transform):
        return False
    return kind.forget is not Transform.forget and kind.snapshot is Transform.snapshot
