"""Provides `connect`, the entry point of the Python library, and the `Gpus` that it yields."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager

from gpustream.drivers.protocol import Tags
from gpustream.errors import UnknownName
from gpustream.fields import lookup
from gpustream.fields.catalog import SETS
from gpustream.node import default_host
from gpustream.watch.engine import Engine, WatchRequest
from gpustream.watch.groups import Groups
from gpustream.watch.pool import open_pool
from gpustream.watch.selectors import parse_selection, resolve
from gpustream.watch.watch import Names, Watch


class Gpus:
    """This gives access to the node's GPUs: it lists them, and makes watches and groups."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        self.watches: set[Watch] = set()
        self._find_dcgm_field = engines[0].other_fields.get if engines[0].other_fields else None
        self.field_groups = Groups("field", self.resolve_fields, _is_field_or_set)
        self.entity_groups = Groups("entity", self._ids, _is_gpu_selector)

    @property
    def devices(self) -> list[Tags]:
        """This lists the tags of each GPU, as its samples carry them."""
        return [dict(gpu) for engine in self.engines for gpu in engine.gpus]

    def watch(
        self,
        fields: Names = "default",
        *,
        gpus: Names = "all",
        interval: float = 1.0,
        keep_age: float | None = 300.0,
        keep_samples: int | None = None,
    ) -> Watch:
        """Return a watch that polls these fields every `interval` seconds.

        Start it with `async with` or `await`. It keeps each sample for `keep_age` seconds, and at
        most `keep_samples` samples of each GPU.
        """
        request = WatchRequest(self.resolve_gpus(gpus), self.resolve_fields(fields), interval)
        return Watch(self, request, keep_age, keep_samples)

    def resolve_fields(self, fields: Names) -> tuple[str, ...]:
        """Return the field names that a group, a set, a name or a list of names stands for."""
        if not (names := lookup.expand(self.field_groups.members(fields), self._find_dcgm_field)):
            raise ValueError("no field was named")
        return names

    def resolve_gpus(self, gpus: Names) -> tuple[str, ...] | None:
        """Return the ids of the GPUs that a group or selectors name, or None for `all`."""
        try:
            selection = parse_selection(self.entity_groups.members(gpus))
        except ValueError as error:
            raise UnknownName(f"{gpus!r}: {error}") from None
        return resolve(self.devices, selection)

    def _ids(self, gpus: Iterable[str | int]) -> tuple[str, ...]:
        """Return the ids of the named GPUs, where `all` means those that are here now."""
        return self.resolve_gpus(gpus) or tuple(gpu["id"] for gpu in self.devices)


@asynccontextmanager
async def connect(driver: str = "auto") -> AsyncIterator[Gpus]:
    """Open a driver, and yield its GPUs.

    `driver` is `nvml`, `amdsmi`, `dcgm`, `simulated`, or `auto` for every vendor on this node. This
    raises DriverUnavailable if no GPU can be read. Leaving the block ends every watch and releases
    the GPUs.
    """
    async with open_pool(default_host()) as pool:
        gpus = Gpus(await pool.open(driver))
        try:
            yield gpus
        finally:
            for watch in list(gpus.watches):
                watch.unwatch()
            gpus.engines = ()


def _is_field_or_set(name: str) -> bool:
    return name.lower() in SETS or lookup.find(name) is not None


def _is_gpu_selector(name: str) -> bool:
    try:
        parse_selection([name])
    except ValueError:
        return False
    return True
