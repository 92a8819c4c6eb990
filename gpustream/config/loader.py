"""Reads a pipeline file into components that are ready to run, or says all that is wrong."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from gpustream import places
from gpustream.component import PARTITIONED, Check
from gpustream.config import registry, yaml_tree
from gpustream.config.errors import BadPipeline, Problem
from gpustream.config.options_decoder import Invalid, Location, OptionsDecoder
from gpustream.config.yaml_tree import Mapping, Scalar, Sequence
from gpustream.errors import describe
from gpustream.fields.lookup import value_type
from gpustream.net.listen_options import Address, Listen, ListenOptions
from gpustream.node import default_host
from gpustream.options import Options, Span
from gpustream.records import BUILT_IN_TAGS, VALUE_TYPES
from gpustream.sinks.base import Sink, View
from gpustream.sources.base import Source
from gpustream.sources.internal import InternalSource
from gpustream.transforms.base import Transform

MOST_COMPONENTS = 256
LONGEST_TAG = 1024


def _tag_name(name: str) -> str:
    if name in BUILT_IN_TAGS:
        raise ValueError("gpustream sets this tag itself; choose another name")
    # InfluxDB refuses these, and version 3 refuses a tag that is named like a value.
    if name == "time" or name.startswith("_") or name in VALUE_TYPES or value_type(name):
        raise ValueError("this name is reserved; choose another")
    return name


def _short(text: str) -> str:
    if len(text) > LONGEST_TAG:
        raise ValueError(f"a tag can have at most {LONGEST_TAG} characters")
    return text


_TagText = Annotated[str, _short]


class ApiOptions(ListenOptions):
    listen: Listen = Address("127.0.0.1", 50052)
    expire_after: Span = 86400.0
    """A query that nobody has asked about for this long is deleted."""


class Settings(Options):
    name: str | None = None
    """The pipeline's name. Default: the file's stem."""
    host: _TagText = field(default_factory=default_host)
    """The `host` tag of this node's records. Default: `$NODE_NAME`, else the short host name."""
    tags: dict[Annotated[_TagText, _tag_name], _TagText] = field(default_factory=dict)
    """Added to each record that lacks them. The names of gpustream's own tags and values are
    refused, as are `time` and names that begin with `_`."""
    state_dir: Path | None = None
    """The folder for what outlives a restart. Default: one for this pipeline and host; none if
    every source ends, or one is `kafka`."""
    socket: Path | None = None
    """The control socket. Default: in a runtime folder."""
    api: ApiOptions | None = None
    """Serves the HTTP API."""


@dataclass(frozen=True)
class SinkConfig:
    """A sink, with the transforms that are its alone."""

    sink: Sink | View
    transforms: list[Transform]


@dataclass(frozen=True)
class PipelineFile:
    path: Path
    load: "Callable[[], PipelineConfig]"
    """Raises GpustreamError."""
    is_followed: bool = False
    """Whether a change of the file is reason enough for a reload."""
    digest: str = ""
    """Of the file's text, by which it is known again under another name."""


@dataclass(frozen=True)
class PipelineConfig:
    name: str
    host: str
    tags: dict[str, str]
    sources: list[Source]
    transforms: list[Transform]
    branches: list[SinkConfig]
    warnings: list[str]
    state_dir: Path | None = None
    """None if it keeps no state."""
    socket: Path | None = None
    """None if the file names none."""
    api: ApiOptions | None = None
    origin: PipelineFile | None = None
    """None if it cannot be read again."""

    @property
    def is_fleet(self) -> bool:
        return any(source.is_partitioned for source in self.sources)

    @property
    def all_sinks_batch(self) -> bool:
        """Whether it has sinks that batch, and each lets samples wait a second anyway."""
        sinks = (branch.sink for branch in self.branches if isinstance(branch.sink, Sink))
        return min((sink.options.flush_interval for sink in sinks), default=0) >= 1

    def intervals(self, own: list[Transform]) -> dict[str, float]:
        """The most seconds between two values of a field, after its transforms and these."""
        least = max([0.0, *(one.interval for one in (*self.transforms, *own))])
        intervals = {"up": least} if least else {}
        parts: list[Source | Transform] = [*self.sources, *self.transforms, *own]
        for part in parts:
            for name, interval in part.intervals().items():
                intervals[name] = max(interval, intervals.get(name, least))
        return intervals


def load(path: Path, with_sinks: bool = True) -> PipelineConfig:
    """Raises BadPipeline. Touches neither the network nor a GPU."""
    pipeline = parse(data := read(path), path, with_sinks)
    again, digest = partial(load, path.absolute()), hashlib.sha256(data).hexdigest()
    # A pipe cannot be read twice.
    origin = PipelineFile(path.absolute(), again, digest=digest) if path.is_file() else None
    return dataclasses.replace(pipeline, origin=origin)


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(yaml_tree.LARGEST_FILE + 1)
    except OSError as error:
        raise BadPipeline(str(path), [Problem(0, error.strerror or describe(error))]) from None


def mapping(data: bytes, path: Path, problems: list[Problem], keys: str) -> Mapping:
    try:
        root = yaml_tree.parse(data, problems)
    except yaml_tree.Unreadable as error:
        raise BadPipeline(str(path), [*problems, error.problem]) from None
    if not isinstance(root, Mapping):
        raise BadPipeline(str(path), [Problem(root.line, f"expected a mapping with {keys}")])
    return root


def parse(data: bytes, path: Path, with_sinks: bool = True) -> PipelineConfig:
    problems: list[Problem] = []
    root = mapping(data, path, problems, "`sources` and `sinks`")
    builder = _Builder(OptionsDecoder(path.absolute().parent, problems), Location(root))
    settings = builder.settings()
    sources, fields = builder.sources()
    transforms, fields = builder.transforms(Location(root), fields)
    branches = builder.branches(fields) if with_sinks else []
    if settings is None or any(problem.fatal for problem in problems):
        raise BadPipeline(str(path), problems)
    warnings = [problem.format(str(path)) for problem in problems]
    name = settings.name or path.stem
    host, state_dir = settings.host, settings.state_dir
    is_fleet = any(source.is_partitioned for source in sources)
    if is_fleet and "host" not in root.items:  # apart from an agent on the same machine
        host = f"{host}/{name}"
    if not state_dir and not is_fleet and any(source.is_endless() for source in sources):
        state_dir = places.state_folder(name, host)
        if any(source.is_simulated for source in sources):
            state_dir /= "simulated"  # a rehearsal's alerts must not outlive it as real ones
    for sink in (branch.sink for branch in branches if not state_dir):
        if isinstance(sink, Sink) and sink.options.buffer.type == "disk":
            problem = f"{sink.options.name}: its buffer is in memory, as this run keeps no state"
            warnings.append(Problem(0, f"{problem}; set `state_dir`", False).format(str(path)))
    parts, outside = (sources, transforms, branches), (state_dir, settings.socket, settings.api)
    return PipelineConfig(name, host, settings.tags, *parts, warnings, *outside)


Fields = set[str] | None
"""What samples can hold at some point of the pipeline; None where that is not known."""


class _Builder:
    """A component that cannot be built is None, and what follows it is checked leniently."""

    def __init__(self, decoder: OptionsDecoder, root: Location) -> None:
        self._decoder = decoder
        self._root = root
        self._claimed: set[Hashable] = set()
        self._tags: frozenset[str] | None = None

    def settings(self) -> Settings | None:
        keys = self._decoder.require(self._root, Mapping).items
        # As in Compose files, `x-` keys are a place for anchors.
        others = [*registry.BUILT_IN, *(key for key in keys if key.startswith("x-"))]
        try:
            settings = self._decoder.options(self._root, Settings, others)
        except Invalid:
            return None
        self._tags = BUILT_IN_TAGS.union(settings.tags)
        if settings.api:
            self._claimed.add(("listen", settings.api.listen))
        for folder in (
            (settings.state_dir, *settings.state_dir.parents) if settings.state_dir else ()
        ):
            if os.path.isfile(folder):  # noqa: PTH113 - Path.is_file raises without permission
                self._decoder.report(
                    self._root.at("state_dir"), f"{folder} is a file, not a folder"
                )
        return settings

    def sources(self) -> tuple[list[Source], Fields]:
        sources = []
        fields: Fields = set()
        found = list(self._components(self._root, "sources"))
        if any(source and source.is_partitioned for _, source in found):
            self._claimed.add(PARTITIONED)
        for spot, source in found:
            if source:
                self._check(spot, source, None)
                fits = source.is_partitioned or isinstance(source, InternalSource)
                if PARTITIONED in self._claimed and not fits:
                    message = "only `internal` goes with a `kafka` source; use another pipeline"
                    self._decoder.report(spot.at("type"), message)
                sources.append(source)
            own = source.fields() if source else None
            fields = None if fields is None or own is None else fields | own
        return sources, fields or None

    def transforms(self, parent: Location, fields: Fields) -> tuple[list[Transform], Fields]:
        transforms = []
        for spot, transform in self._components(parent, "transforms"):
            if transform:
                self._check(spot, transform, fields)
                transforms.append(transform)
            fields = transform.fields(fields) if transform and fields is not None else None
        return transforms, fields

    def branches(self, fields: Fields) -> list[SinkConfig]:
        branches = []
        for spot, sink in self._components(self._root, "sinks"):
            # A branch may reuse a rule's name from another branch, but not from the trunk.
            trunk, self._claimed = self._claimed, set(self._claimed)
            transforms, own_fields = self.transforms(spot, fields)
            self._claimed = trunk
            if isinstance(sink, Sink) and (letters := sink.options.dead_letter.path):
                if letters.resolve() in self._claimed:
                    self._decoder.report(
                        spot.at("dead_letter", "path"), "another component uses this file"
                    )
                self._claimed.add(letters.resolve())
            if sink:
                self._check(spot, sink, own_fields)
                branches.append(SinkConfig(sink, transforms))
        return branches

    def _components(self, parent: Location, role: registry.Role) -> Iterator[tuple[Location, Any]]:
        spot = parent.at(role)
        node = parent.node.items.get(role) if isinstance(parent.node, Mapping) else None
        is_null = node is None or (isinstance(node, Scalar) and node.text is None)
        if is_null or (isinstance(node, Sequence) and not node.items):
            has_api = isinstance(parent.node, Mapping) and "api" in parent.node.items
            if role == "sources" or (role == "sinks" and not has_api):
                example = "auto" if role == "sources" else "stdout"
                self._decoder.report(spot, f"needs at least one, such as `- type: {example}`")
        elif not isinstance(node, Sequence):
            self._decoder.report(spot, "expected a list, each item beginning `- type:`")
            yield spot, None
        elif len(node.items) > MOST_COMPONENTS:
            self._decoder.report(spot, f"there can be at most {MOST_COMPONENTS}")
        else:
            names: set[str] = set()
            for number in range(len(node.items)):
                try:
                    yield spot.at(number), self._component(spot.at(number), role, names)
                except Invalid:
                    yield spot.at(number), None

    def _component(self, spot: Location, role: registry.Role, names: set[str]) -> Any:
        decoder = self._decoder
        if not isinstance(spot.node, Mapping) or "type" not in spot.node.items:
            choices = ", ".join(registry.BUILT_IN[role])
            raise decoder.report(spot, f"needs a `type:`, such as one of {choices}")
        type_name = decoder.value(spot.at("type"), str)
        try:
            kind = registry.find(role, type_name)
        except ValueError as error:
            raise decoder.report(spot.at("type"), str(error)) from None
        others = ("type", "transforms") if role == "sinks" else ("type",)
        try:
            options: Any = decoder.options(spot, registry.options_class(kind), others)
            options = dataclasses.replace(options, name=options.name or type_name)
            component = kind(options)
        except Invalid:
            raise
        except Exception as error:  # a plugin's
            raise decoder.report(spot.at("type"), describe(error)) from None
        if options.name in names:
            message = f"another of the {role} is called {options.name!r}; give each its own `name`"
            decoder.report(spot.at("name"), message, quote=False)
        names.add(options.name)
        return component

    def _check(self, spot: Location, component: Any, fields: Fields) -> None:
        check = Check(fields, self._claimed, None if fields is None else self._tags)
        try:
            component.check(check)
        except Exception as error:
            check.error(describe(error))
        if not registry.is_built_in(component):
            self._tags = None
        for place, message, fatal in check.findings:
            self._decoder.report(spot.at(*place), message, fatal)
