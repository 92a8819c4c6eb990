"""Passes samples and events from the drivers' engines to a pipeline's source."""

import time
from collections.abc import Sequence

import anyio

from gpustream.drivers.protocol import Tags
from gpustream.errors import DriverUnavailable
from gpustream.records import Record
from gpustream.watch.engine import Engine, WatchRequest

# A field must be unreadable for this long to count, since one failed reading is no reason to take a
# node out of service.
_FAILING_SECONDS = 2.0


class Feed:
    """This subscribes a source's watches to each engine, and holds the records until taken."""

    feeds_pipeline = True

    def __init__(self, engines: Sequence[Engine], requests: Sequence[WatchRequest]) -> None:
        self._engines, self._requests = list(engines), requests
        self._records: list[Record] = []
        self._arrived = anyio.Event()
        self.missed_polls = 0
        self.poll_now()

    def poll_now(self) -> None:
        """Poll every watch now, by subscribing again: an engine polls new requests at once."""
        self.catch_up()
        for engine in self._engines:
            engine.subscribe(self, self._requests)

    def catch_up(self) -> None:
        """Receive the polls that the drivers' processes have made but not yet handed over."""
        for engine in self._engines:
            engine.supervisor.catch_up()

    def add(self, engine: Engine) -> None:
        """Watch the GPUs of a driver that could not be opened at first."""
        if engine not in self._engines:
            self._engines.append(engine)
            engine.subscribe(self, self._requests)

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        self._records += records
        self._arrived.set()

    def note_missed(self, polls: int) -> None:
        """Count polls that were skipped."""
        self.missed_polls += polls

    async def take(self) -> list[Record]:
        """Return the records that have come since the last call, waiting if there are none.

        Cancelling this loses nothing. It raises DriverUnavailable if DCGM's host engine is
        unreachable.
        """
        if not self._records and not any(engine.outage for engine in self._engines):
            self._arrived = anyio.Event()
            await self._arrived.wait()
        for engine in self._engines:
            if engine.outage:
                raise DriverUnavailable(engine.outage)
        return self.take_nowait()

    def take_nowait(self) -> list[Record]:
        """Return the records that have come since the last call, which may be none."""
        records, self._records = self._records, []
        return records

    def kept(self) -> int:
        return len(self._records)

    def blind_spot(self) -> str | None:
        """Return why a fault of a watched GPU could go unseen just now, or None if none could."""
        for engine in self._engines:
            if engine.supervisor.is_released:
                return "the GPUs are released; `gpustream resume` takes them back"
            if not engine.supervisor.is_open and not engine.status_log.problems:
                return "the driver is being opened"
            gpus, problems = self._watched(engine), engine.status_log.problems
            if down := [gpu for gpu in gpus if gpu["id"] in problems]:
                indexes = ",".join(gpu["index"] for gpu in down)
                return f"GPU {indexes} down: {problems[down[0]['id']]}"
            if unpolled := [
                gpu["index"] for gpu in gpus if gpu["id"] not in engine.status_log.polled
            ]:
                return f"no sample yet from GPU {','.join(unpolled)}"
            if failing := self._failing_fields(engine, gpus):
                return failing
        return None

    def _failing_fields(self, engine: Engine, gpus: list[Tags]) -> str | None:
        """Return a message that names the watched health fields which cannot be read, if any."""
        indexes = {gpu["id"]: gpu["index"] for gpu in gpus}
        wanted = {name for request in self._requests for name in request.fields}
        failing = [
            (indexes[gpu], field)
            for (gpu, field), since in engine.status_log.failing.items()
            if gpu in indexes and field in wanted and time.monotonic() - since > _FAILING_SECONDS
        ]
        if not failing:
            return None
        where, fields = (dict.fromkeys(column) for column in zip(*failing, strict=True))
        return f"{', '.join(fields)} cannot be read from GPU {','.join(where)}"

    def _watched(self, engine: Engine) -> list[Tags]:
        """Return the tags of this engine's GPUs that the feed watches."""
        ids = {gpu for request in self._requests for gpu in engine.ids(request)}
        return [gpu for gpu in engine.gpus if gpu["id"] in ids]

    def gpus_without_events(self) -> list[str]:
        """Return the indexes of the watched GPUs whose events are denied or failing."""
        return [
            gpu["index"]
            for engine in self._engines
            for gpu in self._watched(engine)
            if engine.status_log.statuses[gpu["id"]].get("events") in ("denied", "failed")
        ]

    def close(self) -> None:
        """Unsubscribe from every engine."""
        for engine in self._engines:
            engine.subscribe(self, ())
