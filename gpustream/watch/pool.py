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
# These exist wherever a vendor's kernel driver is loaded.
_KERNEL_DRIVERS = {"nvml": "/sys/module/nvidia", "amdsmi": "/sys/module/amdgpu"}
_SIMULATION = {"count": 8, "vendor": "nvidia", "seed": 0, "values": {}, "faults": []}

Inventories = dict[str, list[Tags]]
"""Each driver's GPUs."""


class EnginePool:
    def __init__(self, tasks: TaskGroup, host: str, remembered: Inventories) -> None:
        self._remembered = remembered
        self.is_released = self._may_gather = False
        self._others: list[Engine] = []
        """Those that are opening, or have been closed, and may have a process."""
        self._openings: set[anyio.CancelScope] = set()
        self._tasks = tasks
        self._host = host
        self._engines: dict[str, Engine] = {}
        self.on_vendor_opened: set[Callable[[Engine], None]] = set()
        """Each is told when a vendor's driver opens, which an `auto` source may be waiting for."""
        self.failures: dict[str, str] = {}
        """By driver: why one that is installed could not be opened, though another vendor's was."""

    async def open(self, driver: str, options: Mapping[str, Any] | None = None) -> list[Engine]:
        """The engine of a driver or, for `auto`, of each vendor that has GPUs here."""
        if driver == "simulated":
            # Each simulation is its own set of GPUs.
            identities = (f"{self._host}/{number}" for number in itertools.count())
            identity = next(one for one in identities if one not in self._engines)
            own = {**_SIMULATION, **(options or {}), "identity": identity}
            return [await self._start(identity, driver, own | {"origin": time.monotonic()})]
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
                for tell in list(self.on_vendor_opened):
                    tell(engine)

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
        own = {"address": address, "bindings": bindings, "events_since": node.now_us()}
        also = {name: alias.id for name, alias in HEALTH_FIELDS.items()}
        return await self._start(key, "dcgm", own | {"catalog": catalog, "also": also})

    def engines(self) -> list[Engine]:
        return list(self._engines.values())

    def by_key(self) -> dict[str, Engine]:
        """Return the open engines, each under a key that is the same in the next run."""
        return dict(self._engines)

    def set_released(self, is_released: bool) -> None:
        self.is_released = is_released
        for scope in self._openings if is_released else ():
            scope.cancel()
        for engine in self.engines():
            engine.supervisor.set_released(is_released)
            if is_released:
                engine.notices.note_release()

    def let_gather(self, may_gather: bool) -> None:
        self._may_gather = may_gather
        for engine in self.engines():
            engine.let_gather(may_gather)

    def holds_gpus(self) -> bool:
        return any(engine.supervisor.pids() for engine in (*self._others, *self.engines()))

    def are_open(self) -> bool:
        return all(engine.supervisor.is_open for engine in self.engines())

    def close_unused(self, only_simulated: bool = False) -> None:
        self._remembered = self.inventories()
        for key, engine in list(self._engines.items()):
            is_used = any(subscriber.feeds_pipeline for subscriber, _ in engine.wants())
            if not is_used and (engine.driver == "simulated" or not only_simulated):
                engine.supervisor.close()
                self._others.append(self._engines.pop(key))

    def inventories(self) -> Inventories:
        """What a later run should remember: a GPU that has gone too, till another has its place."""
        inventories = dict(self._remembered)
        for name in self._engines.keys() & HARDWARE_DRIVERS:
            gpus = self._engines[name].inventory.gpus
            here = {gpu.get(tag) for gpu in gpus for tag in ("id", "pci")} - {None}
            earlier = self._remembered.get(name, ())
            gone = [old for old in earlier if old.get("pci", old["id"]) not in here]
            inventories[name] = gpus + [old for old in gone if old["id"] not in here]
        return inventories

    def gpus(self) -> list[Tags]:
        found = (gpu for engine in self._engines.values() for gpu in engine.gpus)
        return [gpu for gpu in found if gpu["entity"] == "gpu"]

    def attached_us(self, address: str) -> int:
        """Return when a driver was last opened with the GPU at this address working, or 0."""
        inventories = (engine.inventory for engine in self._engines.values())
        return max((one.attached_us.get(address, 0) for one in inventories), default=0)

    def gpu_at(self, address: str) -> Tags | None:
        """The tags of the GPU that is or was at a PCI address, whatever the function."""
        # The index of a GPU that has gone may be another GPU's now.
        remembered = (gpu for gpus in self._remembered.values() for gpu in gpus)
        earlier = ({tag: gpu[tag] for tag in gpu if tag != "index"} for gpu in remembered)
        for gpu in itertools.chain(self.gpus(), earlier):
            if gpu.get("pci", "")[:-1] == address[:-1]:
                return {"host": self._host} | gpu
        return None

    async def _start(self, key: str, driver: str, options: Mapping[str, Any]) -> Engine:
        engine = Engine(driver, options, self._host, self._remembered.get(driver, ()))
        self._others.append(engine)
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
                self._others = [
                    one for one in self._others if one is not engine or one.supervisor.pids()
                ]
        raise DriverAbsent("the GPUs are released; `gpustream resume` takes them back")


@asynccontextmanager
async def open_pool(host: str, remembered: Inventories | None = None) -> AsyncIterator[EnginePool]:
    """Leaving the block ends every driver process."""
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
