"""Remembers which GPUs this machine has, and puts it in the stream when one is not there.

A GPU that dies while the agent runs reports `up: 0`. One that is dead when the driver opens is
simply not listed, so only a memory of earlier runs, or the PCI bus, can show it. Each such GPU gets
an `inventory` event, from which `health` makes `gpu_missing`. expected_gpus.py has the comparisons.
"""

import contextlib
import logging

import anyio
import msgspec

from gpustream import node
from gpustream.drivers.inventory import has_uuid
from gpustream.drivers.protocol import Tags
from gpustream.errors import DriverUnavailable
from gpustream.events import INVENTORY, event_now
from gpustream.node import machine_identity
from gpustream.records import Record, Value
from gpustream.runtime import expected_gpus
from gpustream.runtime.open_drivers import OpenDrivers
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.running_source import RunningSource
from gpustream.sources.base import Source
from gpustream.sources.gpu import GpuSource
from gpustream.storage.store import State, Store
from gpustream.transforms.health.transform import Health
from gpustream.watch.engine import Engine
from gpustream.watch.pool import HARDWARE_DRIVERS
from gpustream.wording import counted

logger = logging.getLogger(__name__)

_KEY = "expected_gpus"
_VERSION = 1
# After a boot amdgpu takes up its GPUs one by one, and a driver in a container can take minutes.
_BOOT_SECONDS = 300.0
_REOPEN_SECONDS = 30.0


class _SavedGpus(msgspec.Struct):
    """This is what is known of the machine's GPUs. It is saved, so its names are format."""

    v: int = _VERSION
    machine: dict[str, str] = {}
    selection: dict[str, str] = {}
    """This says which GPUs the pipeline and its container asked for."""
    gpus: dict[str, list[Tags]] = {}
    """For each driver, these are the GPUs that it should list."""
    has_had: list[str] = []
    """These drivers have listed GPUs on this machine."""
    boot_id: str | None = None
    """This is the last boot in which one of those drivers listed GPUs."""
    unwatched: list[str] = []
    """These are the ids of the listed GPUs that the pipeline does not watch."""
    accepted: list[str] = []
    """An operator has declared that the GPUs at these PCI addresses are not missing."""


class GpuPresence:
    """This emits an `inventory` event whenever a GPU goes missing, or is no longer expected."""

    def __init__(self, pipeline: Pipeline, store: Store, drivers: OpenDrivers) -> None:
        self._pipeline, self._store, self._drivers = pipeline, store, drivers
        self._memory: _SavedGpus | None = None
        self._missing: dict[str, list[Tags]] = {}
        """For each driver, these are the GPUs that it should list and does not."""
        self._announced: set[str] = set()
        self._reviewed: list[object] = []
        self._config = pipeline.config

    def state(self) -> State:
        """Return what is known of the machine's GPUs, for the caller to save."""
        return {_KEY: self._memory} if self._memory else {}

    def review(self, running: list[RunningSource]) -> None:
        """Compare the GPUs with those expected, if anything has changed since the last time."""
        gpu_sources = [each for each in running if isinstance(each.source, GpuSource)]
        if (
            not self._drivers.pool
            or not gpu_sources
            or self._store.is_unread
            or not self._pipeline.config.policy.watches_this_node
        ):
            return
        if any(each.is_starting for each in gpu_sources):
            return
        engines = {
            key: engine for key, engine in self._drivers.pool.by_key().items() if engine.wants()
        }
        are_open = all(each.is_open for each in gpu_sources)
        seen = [self._pipeline.config, are_open, *(engine.gpus for engine in engines.values())]
        is_waiting = any(gpu["id"] not in self._announced for gpu in self._all_missing())
        if seen == self._reviewed and not is_waiting:
            return
        self._reviewed = seen
        if self._config is not self._pipeline.config:  # A new `health` must be told again.
            self._config, self._announced = self._pipeline.config, set()
        memory = self._recall(engines, running)
        self._missing = {}
        for key in dict.fromkeys([*engines, *memory.gpus]):
            # With a source down, its own alert says why a driver is not open.
            if key in engines or are_open:
                self._compare(memory, key, engines.get(key))
        self._announce_missing(sum(len(self._watched(engine)) for engine in engines.values()))

    def accept(self, running: list[RunningSource]) -> None:
        """Stop expecting the missing GPUs, because an operator has cleared `gpu_missing`."""
        if not self._memory or not self._drivers.pool:
            return
        for key, missing in self._missing.items():
            gone = {gpu["id"] for gpu in missing}
            self._memory.gpus[key] = [
                gpu for gpu in self._memory.gpus[key] if gpu["id"] not in gone
            ]
            self._memory.accepted += [gpu["pci"] for gpu in missing if "pci" in gpu]
            self._announce("forgotten", missing, "an operator has accepted that the GPU has gone")
        self._reviewed = []
        self.review(running)

    def has_had_gpus(self, source: Source) -> bool:
        """Return whether this machine has had GPUs that only this source's driver can read."""
        if not isinstance(source, GpuSource) or not self._memory:
            return False
        its_drivers = set(self._memory.has_had).intersection(HARDWARE_DRIVERS, _drivers_of(source))
        return any(not expected_gpus.are_all_handed_over(name) for name in its_drivers)

    def driver_grace(self) -> float:
        """Return how many more seconds a driver may take to load, if it has not since the boot."""
        has_loaded = self._memory and self._memory.boot_id == node.boot_id()
        return 0.0 if has_loaded else _boot_grace()

    def blind_spots(self) -> list[str]:
        """Return the reasons why GPUs may be missing without an alert that says so."""
        if not self._drivers.pool or not self._has_rule():
            return []
        spots = [f"{name}: {self._drivers.pool.failures[name]}" for name in self._failed_drivers()]
        if waiting := [gpu for gpu in self._all_missing() if gpu["id"] not in self._announced]:
            spots.append(
                f"the node has just booted, and {counted(len(waiting), 'GPU')} cannot be read yet"
            )
        return spots

    async def reopen_drivers(self) -> None:
        """Keep trying a vendor's driver that failed while `auto` found the other vendor's GPUs."""
        assert self._drivers.pool
        while True:
            await anyio.sleep(_REOPEN_SECONDS)
            lacking = {key for key, gpus in self._missing.items() if gpus}
            lacking.update(self._failed_drivers())
            for name in lacking.intersection(HARDWARE_DRIVERS) - self._drivers.pool.by_key().keys():
                with contextlib.suppress(DriverUnavailable):
                    await self._drivers.pool.open(name)

    def _recall(self, engines: dict[str, Engine], running: list[RunningSource]) -> _SavedGpus:
        """Return what is remembered, less what was of another machine or another choice of GPUs."""
        if not self._memory:
            self._memory = self._load()
        memory, machine = self._memory, machine_identity()
        machine["host"] = self._pipeline.config.host
        sources = [each for each in self._pipeline.config.sources if isinstance(each, GpuSource)]
        chosen = sorted({name for source in sources for name in source.selection()})
        selection = expected_gpus.visible_devices() | {"gpus": " ".join(chosen)}
        # To watch every GPU, or to add a source beside one that does, gives up none of them.
        if "all" in chosen and memory.selection:
            memory.selection["gpus"] = selection["gpus"]
        # A fact that cannot be read in one of two runs, as by another user, proves nothing.
        is_same = all(memory.machine.get(name, fact) == fact for name, fact in machine.items())
        if not is_same or (memory.selection and memory.selection != selection):
            watched = {gpu["id"] for engine in engines.values() for gpu in self._watched(engine)}
            gone = [
                gpu for gpus in memory.gpus.values() for gpu in gpus if gpu["id"] not in watched
            ]
            memory = self._memory = _SavedGpus(has_had=memory.has_had if is_same else [])
            if engines:
                self._announce("forgotten", gone, "the machine, or the choice of GPUs, has changed")
        memory.machine, memory.selection = memory.machine | machine, selection
        # The GPUs of a driver that no source reads any more are not expected either.
        drivers = {name for source in sources for name in _drivers_of(source)}
        for key in [key for key in memory.gpus if key not in engines and key not in drivers]:
            if key in HARDWARE_DRIVERS or all(each.is_open for each in running):
                self._announce(
                    "forgotten", memory.gpus.pop(key), "no source reads the GPU any more"
                )
        return memory

    def _load(self) -> _SavedGpus:
        """Return what an earlier run saved, or as much as can be told from an older state."""
        saved = self._store.saved
        try:
            if _KEY in saved and saved[_KEY]["v"] == _VERSION:
                return msgspec.convert(saved[_KEY], _SavedGpus)
        except (msgspec.ValidationError, LookupError, TypeError) as error:
            logger.warning("the list of this node's GPUs is damaged, and starts afresh: %s", error)
        # The list that names GPUs for the drivers also has those that were removed long ago, so
        # it can only show that the machine has had GPUs.
        return _SavedGpus(has_had=list(saved.get("gpus", ())), boot_id=saved.get("boot_id"))

    def _compare(self, memory: _SavedGpus, key: str, engine: Engine | None) -> None:
        """Compare one driver's GPUs with those remembered and those on the bus."""
        listed = (
            [dict(gpu) for gpu in engine.inventory.gpus if gpu["entity"] == "gpu"] if engine else []
        )
        missing, forgotten = expected_gpus.compare(key, memory.gpus.get(key, []), listed)
        # A listed GPU that gives no UUID may be one of the absent ones, so none is forgotten.
        if not all(map(has_uuid, listed)):
            forgotten = []
        if engine and any(want.gpus is None for _, want in engine.wants()):
            known = {*memory.accepted, *(gpu.get("pci", "") for gpu in missing)}
            missing += expected_gpus.unlisted_on_the_bus(key, listed, known)
        missing = [gpu for gpu in missing if gpu["id"] not in memory.unwatched]
        memory.gpus[key], self._missing[key] = listed + missing, missing
        memory.accepted = [
            at for at in memory.accepted if all(gpu.get("pci") != at for gpu in listed)
        ]
        if engine:
            ids, watched = (
                {gpu["id"] for gpu in listed},
                {gpu["id"] for gpu in self._watched(engine)},
            )
            memory.unwatched = sorted({*memory.unwatched} - ids | ids - watched)
            memory.has_had, memory.boot_id = sorted({*memory.has_had, key}), node.boot_id()
            engine.supervisor.lacks_gpus = bool(missing)
        self._announce("forgotten", forgotten, "another GPU or driver has taken its place")

    def _announce_missing(self, present: int) -> None:
        """Emit an event for each missing GPU that has none yet, unless it may still be starting."""
        due = []
        for key, gpus in self._missing.items():
            # A GPU that is on the bus soon after a boot may be about to appear.
            starting = expected_gpus.addresses_on_the_bus(key) if gpus and _boot_grace() else ()
            due += [gpu for gpu in gpus if gpu.get("pci") not in starting]
        new = [gpu for gpu in due if gpu["id"] not in self._announced]
        self._announced = {gpu["id"] for gpu in due}
        message = "the GPU should be here, but its driver does not list it"
        counts: dict[str, Value] = {"gpus": present, "expected_gpus": present + len(due)}
        self._announce("missing", new, message, counts)

    def _announce(
        self, code: str, gpus: list[Tags], message: str, more: dict[str, Value] | None = None
    ) -> None:
        """Emit an `inventory` event with this code for each GPU, if `gpu_missing` is on."""
        events: list[Record] = []
        for gpu in gpus:
            tags = {"host": self._pipeline.config.host} | gpu | {"code": code}
            tags.pop("index", None)  # The index belongs to another GPU now.
            events.append(event_now(INVENTORY, tags, message, more or {}))
        if events and self._has_rule():
            self._pipeline.inject(events)

    def _all_missing(self) -> list[Tags]:
        return [gpu for gpus in self._missing.values() for gpu in gpus]

    def _failed_drivers(self) -> list[str]:
        """Return the drivers that are installed and have GPUs on the bus, but would not open."""
        assert self._drivers.pool
        failed = self._drivers.pool.failures if self._drivers.pool.on_vendor_opened else ()
        return [name for name in failed if expected_gpus.addresses_on_the_bus(name)]

    def _has_rule(self) -> bool:
        return any(health.reports_missing_gpus for health in self._pipeline.transforms_of(Health))

    @staticmethod
    def _watched(engine: Engine) -> list[Tags]:
        return [gpu for gpu in engine.gpus if gpu["entity"] == "gpu" and engine.watches(gpu["id"])]


def _drivers_of(source: GpuSource) -> tuple[str, ...]:
    return HARDWARE_DRIVERS if source.driver == "auto" else (source.driver,)


def _boot_grace() -> float:
    """Return how many more seconds a GPU's absence may be blamed on the boot."""
    return max(0.0, _BOOT_SECONDS - node.uptime_seconds())
