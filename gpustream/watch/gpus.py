"""The Python API's way in."""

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
    """The GPUs of this node, from `connect`."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        self.watches: set[Watch] = set()
        self._dcgms = engines[0].other_fields.get if engines[0].other_fields else None
        self.field_groups = Groups("field", self.resolve_fields, _names_fields)
        self.entity_groups = Groups("entity", self._ids, _names_gpus)

    @property
    def devices(self) -> list[Tags]:
        """The tags of each GPU, as its samples carry them."""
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
        """A watch on these fields, every `interval` seconds. Enter it or await it to start it.

        Samples are kept for `keep_age` seconds, and at most `keep_samples` of them per GPU.
        """
        want = WatchRequest(self.resolve_gpus(gpus), self.resolve_fields(fields), interval)
        return Watch(self, want, keep_age, keep_samples)

    def resolve_fields(self, fields: Names) -> tuple[str, ...]:
        if not (names := lookup.expand(self.field_groups.members(fields), self._dcgms)):
            raise ValueError("no field was named")
        return names

    def resolve_gpus(self, gpus: Names) -> tuple[str, ...] | None:
        try:
            selection = parse_selection(self.entity_groups.members(gpus))
        except ValueError as error:
            raise UnknownName(f"{gpus!r}: {error}") from None
        return resolve(self.devices, selection)

    def _ids(self, gpus: Iterable[str | int]) -> tuple[str, ...]:
        return self.resolve_gpus(gpus) or tuple(gpu["id"] for gpu in self.devices)


@asynccontextmanager
async def connect(driver: str = "auto") -> AsyncIterator[Gpus]:
    """Open `nvml`, `amdsmi`, `dcgm`, `simulated`, or with `auto` every vendor that is here.

    Raises DriverUnavailable if no GPU can be read. Leaving the block ends every watch and lets go
    of the GPUs.
    """
    async with open_pool(default_host()) as pool:
        gpus = Gpus(await pool.open(driver))
        try:
            yield gpus
        finally:
            for watch in list(gpus.watches):
                watch.unwatch()
            gpus.engines = ()


def _names_fields(name: str) -> bool:
    return name.lower() in SETS or lookup.find(name) is not None


def _names_gpus(name: str) -> bool:
    try:
        parse_selection([name])
    except ValueError:
        return False
    return True
