"""Reads one GPU: decides whether it is up, and stops asking for what it never gives."""

from collections.abc import Callable
from time import monotonic

from gpustream.drivers.protocol import NEEDS_RESET, Driver, GpuLost, Parts, Readout, Status
from gpustream.drivers.read_times import ReadTimer
from gpustream.drivers.schedule import PollRequest
from gpustream.drivers.wire import Reading, down
from gpustream.errors import DriverUnavailable, describe

# These need the GPU itself. Others may come from the driver's memory after the GPU has gone.
VITAL_FIELDS = ("gpu_util_percent", "temperature_celsius", "power_watts")
_OF_PARTS_ALONE = ("link_", "process_")
_REFUSALS = (Status.UNSUPPORTED, Status.DENIED)
# "Unsupported" is not always final: AMD's library says it during a reset.
_REFUSALS_BEFORE_REST = 3
_REST_SECONDS = 60.0
# How long a GPU may go on giving only such values as the driver could have remembered.
_TRUST_SECONDS = 2.0


class GpuReader:
    def __init__(
        self,
        driver: Driver,
        gpu: int,
        obstacle: Callable[[int], str | None],
        timer: ReadTimer | None = None,
        plan: Callable[[], list[PollRequest]] = list,
    ) -> None:
        self._plan = plan
        self._answered: set[int] = set()
        self._timer = timer
        self.gpu = gpu
        self._driver = driver
        self._obstacle = obstacle
        self._trusted_until = 0.0
        self._has_vital_fields = False
        self._statuses: dict[str, str] = {}
        self._has_worked: set[str] = set()
        self._steady: set[str] = set()
        """The fields of the last poll, if all of them worked."""
        self._refusals: dict[str, int] = {}
        self._wanted: dict[tuple[int, ...], tuple[tuple[str, ...], tuple[str, ...]]] = {}
        self._rest_ends = monotonic() + _REST_SECONDS

    def read(self, requests: list[PollRequest]) -> Reading:
        started = monotonic()
        ids = [request.id for request in requests]
        try:
            own, asked = self._fields(tuple(ids), requests, started)
            if not self._answered.issuperset(ids) and (spoken_for := self._means_of_others(ids)):
                own, asked = (tuple(n for n in one if n not in spoken_for) for one in (own, asked))
            readout = self._read(own, started)
            parts = self._parts(asked)
        except DriverUnavailable:
            raise
        except Exception as error:
            self._ask_for_everything()
            self._trusted_until = 0.0
            lost = down(self.gpu, requests, describe(error))
            is_verdict = self._driver.has_history and isinstance(error, GpuLost)
            return lost._replace(values=None) if is_verdict else lost
        if self._timer:
            self._timer.note(self.gpu, readout.calls)
        changes = self._note_statuses(readout, parts)
        values = None if self._driver.has_history else readout.values
        took, rows = monotonic() - started, [(*part,) for part in parts.parts]
        return Reading(self.gpu, ids, readout.time_ns // 1000, values, "", changes, took, rows)

    def _means_of_others(self, ids: list[int]) -> set[str]:
        """A new watch is polled at once, which must not cut a piece out of another's means."""
        others = [one for one in self._plan() if one.id in self._answered]
        self._answered = {*ids, *(one.id for one in others)}
        absent = {name for one in others if one.id not in ids for name in one.fields}
        due = {name for one in others if one.id in ids for name in one.fields}
        return (absent - due).intersection(self._driver.means)

    def _parts(self, fields: tuple[str, ...]) -> Parts:
        try:
            return self._driver.parts(self.gpu, fields)
        except (GpuLost, DriverUnavailable):
            raise
        except Exception:  # which is no reason to call the GPU lost
            own = (name for name in fields if name.startswith(_OF_PARTS_ALONE))
            return Parts(
                [], dict.fromkeys(fields if self._driver.has_history else own, Status.FAILED)
            )

    def require_life(self) -> None:
        """GpuLost, unless the GPU gives readings."""
        self._read((), monotonic())

    def _fields(
        self, ids: tuple[int, ...], requests: list[PollRequest], now: float
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those to ask the GPU itself for, and all."""
        if now >= self._rest_ends:
            self._rest_ends = now + _REST_SECONDS
            self._refusals = dict.fromkeys(self._refusals, _REFUSALS_BEFORE_REST - 1)
            self._wanted.clear()
        if ids not in self._wanted:
            asked = dict.fromkeys(name for request in requests for name in request.fields)
            own = tuple(
                name
                for name in asked
                if self._refusals.get(name, 0) < _REFUSALS_BEFORE_REST
                and not (name.startswith(_OF_PARTS_ALONE) and name in self._driver.fields)
            )
            self._wanted[ids] = own, tuple(asked)
        return self._wanted[ids]

    def _ask_for_everything(self) -> None:
        self._refusals.clear()
        self._wanted.clear()

    def _read(self, fields: tuple[str, ...], now: float) -> Readout:
        if obstacle := self._obstacle(self.gpu):
            raise GpuLost(obstacle)
        readout = self._driver.read(self.gpu, fields)
        if not self._driver.has_history and not self._shows_life(readout):
            if readout.values and not readout.statuses and now < self._trusted_until:
                return readout
            self._probe(readout)
        self._trusted_until = now + _TRUST_SECONDS
        return readout

    def _probe(self, readout: Readout) -> None:
        """A lost GPU often gives "unknown error" or "unsupported" rather than saying so."""
        probe = self._driver.read(self.gpu, (*VITAL_FIELDS, "memory_used_bytes"))
        if not self._shows_life(probe):
            if Status.NEEDS_RESET in probe.statuses.values():
                raise GpuLost(NEEDS_RESET)
            failed = any(probe.statuses[name] is Status.FAILED for name in VITAL_FIELDS)
            if self._has_vital_fields or failed or not (probe.values or readout.values):
                raise GpuLost("it gives no readings")

    def _shows_life(self, readout: Readout) -> bool:
        alive = not readout.values.keys().isdisjoint(VITAL_FIELDS)
        self._has_vital_fields |= alive
        return alive

    def _note_statuses(self, readout: Readout, parts: Parts) -> dict[str, str]:
        is_plain = not readout.statuses and not parts.statuses
        if is_plain and readout.values.keys() == self._steady:
            return {}
        self._steady = set(readout.values) if is_plain else set()
        known, changes = self._statuses, {}
        for name in readout.values:
            if known.get(name) != "ok" or name not in self._has_worked:
                self._has_worked.add(name)
                self._refusals.pop(name, None)
                changes[name] = "ok"
        for name, status in readout.statuses.items():
            if status is not Status.WAITING:
                changes[name] = status.value
            if status in _REFUSALS and name not in self._has_worked:
                self._refusals[name] = self._refusals.get(name, 0) + 1
                if self._refusals[name] == _REFUSALS_BEFORE_REST:
                    self._wanted.clear()
        for name, why in parts.statuses.items():
            if why is not Status.WAITING:
                changes[name] = why.value if why else "ok"
            elif name not in readout.values:
                changes.pop(name, None)
        changes = {name: word for name, word in changes.items() if known.get(name) != word}
        known.update(changes)
        return changes
