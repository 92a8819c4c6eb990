"""Reads one GPU, decides whether it is up, and stops asking for fields that it never gives."""

from collections.abc import Callable
from time import monotonic

from gpustream.drivers.protocol import NEEDS_RESET, Driver, GpuLost, Parts, Readout, Status
from gpustream.drivers.read_times import ReadTimer
from gpustream.drivers.schedule import PollRequest
from gpustream.drivers.wire import Reading, down_reading
from gpustream.errors import DriverUnavailable, describe

# Only a working GPU can give these fields. Others may come from the driver's cache after the GPU
# has gone.
VITAL_FIELDS = ("gpu_util_percent", "temperature_celsius", "power_watts")
# Fields with these prefixes belong only to a GPU's parts, and never to the GPU itself.
_PART_PREFIXES = ("link_", "process_")
_REFUSALS = (Status.UNSUPPORTED, Status.DENIED)
# A field that has never worked is skipped after this many refusals, and is then tried once a
# minute. "Unsupported" is not always final: AMD's library also says it during a reset.
_REFUSALS_BEFORE_SKIP = 3
_RETRY_SECONDS = 60.0
# A GPU may go this long without giving a vital field before it is probed for one.
_TRUST_SECONDS = 2.0


class GpuReader:
    """This reads one GPU for the poller, and remembers the status of each of its fields.

    `why_unreadable` returns a reason if the GPU must not be read, and `plan` returns all the
    current requests.
    """

    def __init__(
        self,
        driver: Driver,
        gpu: int,
        why_unreadable: Callable[[int], str | None],
        timer: ReadTimer | None = None,
        plan: Callable[[], list[PollRequest]] = list,
    ) -> None:
        self._plan = plan
        self._answered: set[int] = set()
        self._timer = timer
        self.gpu = gpu
        self._driver = driver
        self._why_unreadable = why_unreadable
        self._trusted_until = 0.0
        self._has_vital_fields = False
        self._statuses: dict[str, str] = {}
        self._has_worked: set[str] = set()
        self._steady: set[str] = set()
        """These are the fields of the last poll, if all of them worked."""
        self._refusals: dict[str, int] = {}
        self._wanted: dict[tuple[int, ...], tuple[tuple[str, ...], tuple[str, ...]]] = {}
        self._next_retry = monotonic() + _RETRY_SECONDS

    def read(self, requests: list[PollRequest]) -> Reading:
        """Poll the GPU once for all these requests.

        A failure becomes a reading that says that the GPU is down. Only DriverUnavailable is
        raised, since it concerns the whole driver.
        """
        started = monotonic()
        ids = [request.id for request in requests]
        try:
            gpu_fields, asked = self._fields(tuple(ids), requests, started)
            if not self._answered.issuperset(ids) and (skipped := self._averages_to_skip(ids)):
                gpu_fields = tuple(name for name in gpu_fields if name not in skipped)
                asked = tuple(name for name in asked if name not in skipped)
            readout = self._read(gpu_fields, started)
            parts = self._parts(asked)
        except DriverUnavailable:
            raise
        except Exception as error:
            self._forget_refusals()
            self._trusted_until = 0.0
            lost = down_reading(self.gpu, requests, describe(error))
            is_verdict = self._driver.has_history and isinstance(error, GpuLost)
            return lost._replace(values=None) if is_verdict else lost
        if self._timer:
            self._timer.note(self.gpu, readout.calls)
        changes = self._note_statuses(readout, parts)
        values = None if self._driver.has_history else readout.values
        took = monotonic() - started
        rows = [(*part,) for part in parts.parts]
        return Reading(self.gpu, ids, readout.time_ns // 1000, values, "", changes, took, rows)

    def _averages_to_skip(self, ids: list[int]) -> set[str]:
        """Return the averaged fields that this poll must skip, because other watches own them.

        A new watch is polled at once, off the schedule. Reading an average restarts its period, so
        that poll would cut a piece out of the next average of an older watch.
        """
        others = [request for request in self._plan() if request.id in self._answered]
        self._answered = {*ids, *(request.id for request in others)}
        not_due = {name for request in others if request.id not in ids for name in request.fields}
        due = {name for request in others if request.id in ids for name in request.fields}
        return (not_due - due).intersection(self._driver.means)

    def _parts(self, fields: tuple[str, ...]) -> Parts:
        """Return the samples of the GPU's parts, or mark their fields as failed."""
        try:
            return self._driver.parts(self.gpu, fields)
        except (GpuLost, DriverUnavailable):
            raise
        except Exception:
            # A failure to read the parts does not mean that the GPU is lost.
            if not self._driver.has_history:
                fields = tuple(name for name in fields if name.startswith(_PART_PREFIXES))
            return Parts([], dict.fromkeys(fields, Status.FAILED))

    def check_alive(self) -> None:
        """Raise GpuLost unless the GPU gives readings."""
        self._read((), monotonic())

    def _fields(
        self, ids: tuple[int, ...], requests: list[PollRequest], now: float
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the fields to ask of the GPU itself, and then all the fields of these requests."""
        if now >= self._next_retry:
            self._next_retry = now + _RETRY_SECONDS
            self._refusals = dict.fromkeys(self._refusals, _REFUSALS_BEFORE_SKIP - 1)
            self._wanted.clear()
        if ids not in self._wanted:
            asked = dict.fromkeys(name for request in requests for name in request.fields)
            gpu_fields = tuple(
                name
                for name in asked
                if self._refusals.get(name, 0) < _REFUSALS_BEFORE_SKIP
                and not (name.startswith(_PART_PREFIXES) and name in self._driver.fields)
            )
            self._wanted[ids] = gpu_fields, tuple(asked)
        return self._wanted[ids]

    def _forget_refusals(self) -> None:
        """Forget which fields have been refused, since the GPU's failure may be the cause."""
        self._refusals.clear()
        self._wanted.clear()

    def _read(self, fields: tuple[str, ...], now: float) -> Readout:
        """Read these fields, or raise GpuLost if the GPU shows no sign of life."""
        if reason := self._why_unreadable(self.gpu):
            raise GpuLost(reason)
        readout = self._driver.read(self.gpu, fields)
        if not self._driver.has_history and not self._shows_life(readout):
            if readout.values and not readout.statuses and now < self._trusted_until:
                return readout
            self._probe(readout)
        self._trusted_until = now + _TRUST_SECONDS
        return readout

    def _probe(self, readout: Readout) -> None:
        """Read the vital fields, and raise GpuLost if the GPU turns out to be dead.

        A lost GPU often answers "unknown error" or "unsupported", and does not say that it is lost.
        """
        probe = self._driver.read(self.gpu, (*VITAL_FIELDS, "memory_used_bytes"))
        if not self._shows_life(probe):
            if Status.NEEDS_RESET in probe.statuses.values():
                raise GpuLost(NEEDS_RESET)
            failed = any(probe.statuses[name] is Status.FAILED for name in VITAL_FIELDS)
            if self._has_vital_fields or failed or not (probe.values or readout.values):
                raise GpuLost("it gives no readings")

    def _shows_life(self, readout: Readout) -> bool:
        """Return whether the readout has a vital field, and remember that this GPU can give one."""
        alive = not readout.values.keys().isdisjoint(VITAL_FIELDS)
        self._has_vital_fields |= alive
        return alive

    def _note_statuses(self, readout: Readout, parts: Parts) -> dict[str, str]:
        """Count this poll's refusals, and return the fields whose status has changed."""
        is_plain = not readout.statuses and not parts.statuses
        if is_plain and readout.values.keys() == self._steady:
            return {}
        self._steady = set(readout.values) if is_plain else set()
        known = self._statuses
        changes = {}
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
                if self._refusals[name] == _REFUSALS_BEFORE_SKIP:
                    self._wanted.clear()
        for name, why in parts.statuses.items():
            if why is not Status.WAITING:
                changes[name] = why.value if why else "ok"
            elif name not in readout.values:
                changes.pop(name, None)
        changes = {name: word for name, word in changes.items() if known.get(name) != word}
        known.update(changes)
        return changes
