"""Opens each driver once, however many sources and watches use it."""

import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.abc import TaskGroup

from gpustream.drivers.protocol import DRIVERS
from gpustream.errors import DriverAbsent, DriverUnavailable, UnknownName
from gpustream.watch.engine import Engine
from gpustream.wording import hint, printable

logger = logging.getLogger(__name__)

HARDWARE_DRIVERS = ("nvml", "amdsmi")
# These exist wherever a vendor's kernel driver is loaded.
_KERNEL_DRIVERS = {"nvml": "/sys/module/nvidia", "amdsmi": "/sys/module/amdgpu"}
_SIMULATION = {"count": 8, "vendor": "nvidia", "seed": 0, "values": {}, "faults": []}


def default_host() -> str:
    return printable(os.environ.get("NODE_NAME") or socket.gethostname().partition(".")[0])


class EnginePool:
    def __init__(self, tasks: TaskGroup, host: str) -> None:
        self._tasks = tasks
        self._host = host
        self._engines: dict[str, Engine] = {}

    async def open(self, driver: str, options: Mapping[str, Any] | None = None) -> list[Engine]:
        """The engine of a driver or, for `auto`, of each vendor that has GPUs here."""
        if driver == "simulated":
            # Each simulation is its own set of GPUs.
            identity = f"{self._host}/{len(self._engines)}"
            own = {**_SIMULATION, **(options or {}), "identity": identity}
            return [await self._start(identity, driver, own | {"origin": time.monotonic()})]
        if driver not in (*HARDWARE_DRIVERS, "auto"):
            raise UnknownName(f"unknown driver {driver!r}; {hint(driver, ['auto', *DRIVERS])}")
        names = HARDWARE_DRIVERS if driver == "auto" else (driver,)
        failures: dict[str, DriverUnavailable] = {}

        async def attempt(name: str) -> None:
            try:
                await self._start(name, name, {})
            except DriverUnavailable as error:
                failures[name] = error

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
            if is_installed or await anyio.Path(_KERNEL_DRIVERS[name]).exists():
                logger.warning("%s: %s; its GPUs are not watched", name, failure)
        return [self._engines[name] for name in names if name not in failures]

    async def _start(self, key: str, driver: str, options: Mapping[str, Any]) -> Engine:
        engine = Engine(driver, options, self._host)
        await self._tasks.start(engine.supervisor.run)
        self._engines[key] = engine
        return engine


@asynccontextmanager
async def open_pool(host: str) -> AsyncIterator[EnginePool]:
    """Leaving the block ends every driver process."""
    try:
        async with anyio.create_task_group() as tasks:
            yield EnginePool(tasks, host)
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # The caller's own exception should come back as it was raised.
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    else:
        return
    raise error
