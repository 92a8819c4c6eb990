"""Reads a pipeline file into a `PipelineConfig`, or reports everything that is wrong with it.

The text becomes a tree in `yaml_tree`, and `validation` checks that tree and builds the components.
Nothing here touches the network or a GPU.
"""

import dataclasses
import hashlib
from functools import partial
from pathlib import Path

from gpustream import places
from gpustream.alerts.runbooks import DEFAULT_GUIDE
from gpustream.config import registry, yaml_tree
from gpustream.config.errors import BadPipeline, Problem
from gpustream.config.model import PipelineConfig, PipelineFile, SinkConfig, policy_for
from gpustream.config.options_decoder import Location, OptionsDecoder
from gpustream.config.validation import PipelineValidator
from gpustream.config.yaml_tree import Mapping
from gpustream.errors import describe
from gpustream.sinks.base import Sink
from gpustream.sources.base import Source
from gpustream.transforms.base import Transform
from gpustream.transforms.capabilities import RuleTransform


def load(path: Path, with_sinks: bool = True) -> PipelineConfig:
    """Read and check a pipeline file. Raise BadPipeline with every problem that it has."""
    config = parse(data := read(path), path, with_sinks)
    if not path.is_file():  # A pipe cannot be read again for a reload.
        return config
    path, digest = path.absolute(), hashlib.sha256(data).hexdigest()
    return dataclasses.replace(config, file=PipelineFile(path, partial(load, path), digest=digest))


def read(path: Path) -> bytes:
    """Return the file's bytes, but only enough of a huge file to show that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(yaml_tree.LARGEST_FILE + 1)
    except OSError as error:
        raise BadPipeline(str(path), [Problem(0, error.strerror or describe(error))]) from None


def mapping(data: bytes, path: Path, problems: list[Problem], keys: str) -> Mapping:
    """Parse YAML whose top level must be a mapping. `keys` says what it should hold."""
    try:
        root = yaml_tree.parse(data, problems)
    except yaml_tree.Unreadable as error:
        raise BadPipeline(str(path), [*problems, error.problem]) from None
    if not isinstance(root, Mapping):
        raise BadPipeline(str(path), [Problem(root.line, f"expected a mapping with {keys}")])
    return root


def parse(data: bytes, path: Path, with_sinks: bool = True) -> PipelineConfig:
    """Check the text of a pipeline file. Relative paths in it start from the folder of `path`."""
    problems: list[Problem] = []
    root = mapping(data, path, problems, "`sources` and `sinks`")
    validator = PipelineValidator(OptionsDecoder(path.absolute().parent, problems), Location(root))
    settings = validator.settings()
    name = (settings and settings.name) or path.stem
    sources, fields = validator.sources(name)
    transforms, fields = validator.transforms(Location(root), fields)
    sinks = validator.sinks(fields) if with_sinks else []
    if settings is None or any(problem.fatal for problem in problems):
        raise BadPipeline(str(path), problems)
    host = settings.host
    if not policy_for(sources).watches_this_node and "host" not in root.items:
        # Its own alerts must not be taken for those of an agent on the same machine.
        host = f"{host}/{name}"
    state_dir = settings.state_dir or _default_state_dir(name, host, sources)
    if not state_dir:
        problems += _disk_buffer_warnings(sinks)
    problems += _warnings_of_pagers_without_rules(sources, transforms, sinks)
    return PipelineConfig(
        name=name,
        host=host,
        tags=settings.tags,
        sources=sources,
        transforms=transforms,
        sinks=sinks,
        warnings=[problem.format(str(path)) for problem in problems],
        state_dir=state_dir,
        socket=settings.socket,
        api=settings.api,
        heartbeat_interval=settings.heartbeat_interval,
        recordings_size=settings.recordings_size,
        on_call_guide=(settings.on_call_guide or DEFAULT_GUIDE).partition("#")[0],
    )


def _default_state_dir(name: str, host: str, sources: list[Source]) -> Path | None:
    if not policy_for(sources).saves_state or not any(source.is_endless() for source in sources):
        return None
    folder = places.state_folder(name, host)
    # Alerts about simulated GPUs must not come back as real ones in a later run.
    is_simulated = any(source.is_simulated() for source in sources)
    return folder / "simulated" if is_simulated else folder


def _disk_buffer_warnings(sinks: list[SinkConfig]) -> list[Problem]:
    """Return a warning for each sink that asks for a disk buffer in a run with no state folder."""
    advice = "its buffer is in memory, as this run keeps no state; set `state_dir`"
    return [
        Problem(0, f"{entry.name}: {advice}", False)
        for entry in sinks
        if isinstance(entry.sink, Sink) and entry.sink.options.buffer.type == "disk"
    ]


def _warnings_of_pagers_without_rules(
    sources: list[Source], transforms: list[Transform], sinks: list[SinkConfig]
) -> list[Problem]:
    """Return a warning for each sink that takes only alerts, if no fault could ever raise one."""
    # Kafka, the server, a recording and any plugin may bring alerts that were raised elsewhere.
    if not all(
        source.live and registry.is_built_in(source) and not source.traits.is_server
        for source in sources
    ):
        return []
    advice = "it takes only alerts, but no rule would raise one; add `health` to `transforms`"
    return [
        Problem(0, f"{entry.name}: {advice}", False)
        for entry in sinks
        if entry.sink.kinds() == ("alert",)
        and not any(
            isinstance(transform, RuleTransform) or not registry.is_built_in(transform)
            for transform in (*transforms, *entry.transforms)
        )
    ]
