"""Opens each driver once, however many sources and watches use it."""

import itertools
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from gpustream import node
from gpustream.drivers.protocol import DRIVERS, Tags
from gpustream.errors import DriverAbsent, DriverUnavailable, UnknownName
from gpustream.fields.catalog import FIELDS
from gpustream.fields.equivalents import HEALTH_FIELDS
from gpustream.watch.engine import Engine
from gpustream.wording import hint

logger = logging.getLogger(__name__)

HARDWARE_DRIVERS = ("nvml", "amdsmi")
# These paths exist wherever a vendor's kernel driver is loaded.
_KERNEL_DRIVERS = {"nvml": "/sys/module/nvidia", "amdsmi": "/sys/module/amdgpu"}
_SIMULATION = {"count": 8, "vendor": "nvidia", "seed": 0, "values": {}, "faults": []}

Inventories = dict[str, list[Tags]]
"""This maps each driver's name to the tags of its GPUs."""


class EnginePool:
    """This holds one `Engine` for each open driver, and remembers the GPUs of earlier runs."""

    def __init__(self, tasks: TaskGroup, host: str, remembered: Inventories) -> None:
        self._remembered = remembered
        self.is_released = self._may_gather = False
        self._inactive: list[Engine] = []
        """This lists the engines that are opening or closed, and may still have a process."""
        self._openings: set[anyio.CancelScope] = set()
        self._tasks = tasks
        self._host = host
        self._engines: dict[str, Engine] = {}
        self.on_vendor_opened: set[Callable[[Engine], None]] = set()
        """These are called when a vendor's driver opens, as an `auto` source may be waiting."""
        self.failures: dict[str, str] = {}
        """This says, for each installed driver that failed while another opened, why it failed."""

    async def open(self, driver: str, options: Mapping[str, Any] | None = None) -> list[Engine]:
        """Open a driver unless it is open, and return its engine in a list.

        For `auto`, return the engine of each vendor that has GPUs here. This raises
        DriverUnavailable if no GPU can be read.
        """
        if driver == "simulated":
            # Each simulation is its own set of GPUs.
            identities = (f"{self._host}/{number}" for number in itertools.count())
            identity = next(key for key in identities if key not in self._engines)
            settings = {**_SIMULATION, **(options or {}), "identity": identity}
            return [await self._start(identity, driver, settings | {"origin": time.monotonic()})]
        if driver == "dcgm":
            return [await self._open_dcgm(**options or {})]
        if driver not in (*HARDWARE_DRIVERS, "auto"):
            raise UnknownName(f"unknown driver {driver!r}; {hint(driver, ['auto', *DRIVERS])}")
        names = HARDWARE_DRIVERS if driver == "auto" else (driver,)
        failures: dict[str, DriverUnavailable] = {}

        async def attempt(name: str) -> None:
            try:
                engine = await self._start(name, name, {})
            except DriverUnavailable as error:
                failures[name] = error
            else:
                self.failures.pop(name, None)
                for callback in list(self.on_vendor_opened):
                    callback(engine)

        async with anyio.create_task_group() as attempts:
            for name in names:
                if name not in self._engines:
                    attempts.start_soon(attempt, name)
        if len(failures) == len(names):
            tried = "".join(f"\n  {name}: {failures[name]}" for name in names)
            raise DriverUnavailable(
                f"no GPU can be read. Tried:{tried}\n"
                "To see gpustream work without one, run `gpustream demo`."
            )
        for name, failure in failures.items():
            is_installed = not isinstance(failure, DriverAbsent)
            if is_installed:
                self.failures[name] = str(failure)
            if is_installed or await anyio.Path(_KERNEL_DRIVERS[name]).exists():
                logger.warning("%s: %s; its GPUs are not watched", name, failure)
        return [self._engines[name] for name in names if name not in failures]

    async def _open_dcgm(self, address: str | None = None, bindings: str | None = None) -> Engine:
        """Return the engine for a DCGM host engine, connecting to that if necessary."""
        address = address or os.environ.get("GPUSTREAM_DCGM_ADDRESS") or "127.0.0.1:5555"
        if engine := self._engines.get(key := f"dcgm {address} {bindings}"):
            if not engine.supervisor.is_open:
                raise DriverUnavailable(f"the host engine at {address} does not answer")
            return engine
        catalog = [
            (alias.id, field.name, size.as_integer_ratio(), field.type.__name__, alias.link)
            for field in FIELDS
            for alias in field.aliases
            if alias.program == "DCGM" and (size := alias.unit.size if alias.unit else 1)
        ]
        settings = {"address": address, "bindings": bindings, "events_since": node.now_us()}
        also = {name: alias.id for name, alias in HEALTH_FIELDS.items()}
        return await self._start(key, "dcgm", settings | {"catalog": catalog, "also": also})

    def engines(self) -> list[Engine]:
        """Return the open engines."""
        return list(self._engines.values())

    def by_key(self) -> dict[str, Engine]:
        """Return the open engines, each under a key that is the same in the next run."""
        return dict(self._engines)

    def set_released(self, is_released: bool) -> None:
        """Make every driver let go of its GPUs, as for a reset, or take the GPUs back."""
        self.is_released = is_released
        if is_released:
            for scope in self._openings:
                scope.cancel()
        for engine in self.engines():
            engine.supervisor.set_released(is_released)
            if is_released:
                engine.status_log.note_release()

    def let_gather(self, may_gather: bool) -> None:
        """Say whether every driver, now and later, may send several quick polls at once."""
        self._may_gather = may_gather
        for engine in self.engines():
            engine.let_gather(may_gather)

    def holds_gpus(self) -> bool:
        """Return whether any driver's process is still running, and so may hold a GPU open."""
        return any(engine.supervisor.pids() for engine in (*self._inactive, *self.engines()))

    def are_open(self) -> bool:
        """Return whether every engine's driver is open just now."""
        return all(engine.supervisor.is_open for engine in self.engines())

    def close_unused(self, only_simulated: bool = False) -> None:
        """Close the engines that no pipeline source is subscribed to."""
        self._remembered = self.inventories()
        for key, engine in list(self._engines.items()):
            is_used = any(subscriber.feeds_pipeline for subscriber, _ in engine.wants())
            if not is_used and (engine.driver == "simulated" or not only_simulated):
                engine.supervisor.close()
                self._inactive.append(self._engines.pop(key))

    def inventories(self) -> Inventories:
        """Return each driver's GPUs, for the next run to remember.

        A GPU that has disappeared stays in the list until another GPU has its PCI address.
        """
        inventories = dict(self._remembered)
        for name in self._engines.keys() & HARDWARE_DRIVERS:
            gpus = self._engines[name].inventory.gpus
            here = {gpu.get(tag) for gpu in gpus for tag in ("id", "pci")} - {None}
            earlier = self._remembered.get(name, ())
            gone = [old for old in earlier if old.get("pci", old["id"]) not in here]
            inventories[name] = gpus + [old for old in gone if old["id"] not in here]
        return inventories

    def gpus(self) -> list[Tags]:
        """Return the tags of every open driver's GPUs, without NvSwitches."""
        found = (gpu for engine in self._engines.values() for gpu in engine.gpus)
        return [gpu for gpu in found if gpu["entity"] == "gpu"]

    def attached_us(self, address: str) -> int:
        """Return when a driver last opened with a working GPU at this PCI address, or else 0."""
        inventories = (engine.inventory for engine in self._engines.values())
        return max((known.attached_us.get(address, 0) for known in inventories), default=0)

    def gpu_at(self, address: str) -> Tags | None:
        """Return the tags of the GPU that is or was at a PCI address, ignoring the PCI function."""
        # The index of a GPU that has gone may be another GPU's now.
        remembered = (gpu for gpus in self._remembered.values() for gpu in gpus)
        earlier = ({tag: gpu[tag] for tag in gpu if tag != "index"} for gpu in remembered)
        for gpu in itertools.chain(self.gpus(), earlier):
            if gpu.get("pci", "")[:-1] == address[:-1]:
                return {"host": self._host} | gpu
        return None

    async def _start(self, key: str, driver: str, options: Mapping[str, Any]) -> Engine:
        """Start a driver's process, and return its engine once the driver is open."""
        engine = Engine(driver, options, self._host, self._remembered.get(driver, ()))
        self._inactive.append(engine)
        with anyio.CancelScope() as scope:
            self._openings.add(scope)
            try:
                if not self.is_released:
                    await self._tasks.start(engine.supervisor.run)
                    self._engines[key] = engine
                    engine.supervisor.set_released(self.is_released)
                    engine.let_gather(self._may_gather)
                    return engine
            finally:
                self._openings.remove(scope)
                self._inactive = [
                    other
                    for other in self._inactive
                    if other is not engine or other.supervisor.pids()
                ]
        raise DriverAbsent("the GPUs are released; `gpustream resume` takes them back")


@asynccontextmanager
async def open_pool(host: str, remembered: Inventories | None = None) -> AsyncIterator[EnginePool]:
    """Yield a new pool of engines. Leaving the block ends every driver's process."""
    try:
        async with anyio.create_task_group() as tasks:
            yield EnginePool(tasks, host, remembered or {})
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # The caller's own exception should come back as it was raised.
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error
