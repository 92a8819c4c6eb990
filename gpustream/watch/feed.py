"""How a pipeline's source takes samples and events from engines."""

import time
from collections.abc import Sequence

import anyio

from gpustream.drivers.protocol import Tags
from gpustream.errors import DriverUnavailable
from gpustream.records import Record
from gpustream.watch.engine import Engine, WatchRequest

# One failed reading is no reason to take a node out of service.
_FAILING_SECONDS = 2.0


class Feed:
    """Several watches as one stream. It keeps nothing that has been taken."""

    feeds_pipeline = True

    def __init__(self, engines: Sequence[Engine], wants: Sequence[WatchRequest]) -> None:
        self._engines, self._wants = list(engines), wants
        self._records: list[Record] = []
        self._arrived = anyio.Event()
        self.missed_polls = 0
        self.poll_now()

    def poll_now(self) -> None:
        """A watch that is new to its engine is polled at once."""
        self.catch_up()
        for engine in self._engines:
            engine.subscribe(self, self._wants)

    def catch_up(self) -> None:
        """Receive the polls that have been made and are still on their way."""
        for engine in self._engines:
            engine.supervisor.catch_up()

    def add(self, engine: Engine) -> None:
        """Watch the GPUs of a driver that could not be opened at first."""
        if engine not in self._engines:
            self._engines.append(engine)
            engine.subscribe(self, self._wants)

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        self._records += records
        self._arrived.set()

    def note_missed(self, polls: int) -> None:
        self.missed_polls += polls

    async def take(self) -> list[Record]:
        """What is new since the last call, waiting if nothing is. Cancelling loses nothing."""
        if not self._records and not any(engine.outage for engine in self._engines):
            self._arrived = anyio.Event()
            await self._arrived.wait()
        for engine in self._engines:
            if engine.outage:
                raise DriverUnavailable(engine.outage)
        return self.take_nowait()

    def take_nowait(self) -> list[Record]:
        records, self._records = self._records, []
        return records

    def kept(self) -> int:
        return len(self._records)

    def blind_spot(self) -> str | None:
        for engine in self._engines:
            if engine.supervisor.is_released:
                return "the GPUs are released; `gpustream resume` takes them back"
            if not engine.supervisor.is_open and not engine.notices.problems:
                return "the driver is being opened"
            gpus, problems = self._watched(engine), engine.notices.problems
            if down := [gpu for gpu in gpus if gpu["id"] in problems]:
                indexes = ",".join(gpu["index"] for gpu in down)
                return f"GPU {indexes} down: {problems[down[0]['id']]}"
            if unheard := [gpu["index"] for gpu in gpus if gpu["id"] not in engine.notices.heard]:
                return f"no sample yet from GPU {','.join(unheard)}"
            if failing := self._failing_fields(engine, gpus):
                return failing
        return None

    def _failing_fields(self, engine: Engine, gpus: list[Tags]) -> str | None:
        indexes = {gpu["id"]: gpu["index"] for gpu in gpus}
        wanted = {name for want in self._wants for name in want.fields}
        failing = [
            (indexes[gpu], field)
            for (gpu, field), since in engine.notices.failing.items()
            if gpu in indexes and field in wanted and time.monotonic() - since > _FAILING_SECONDS
        ]
        if not failing:
            return None
        where, fields = (dict.fromkeys(column) for column in zip(*failing, strict=True))
        return f"{', '.join(fields)} cannot be read from GPU {','.join(where)}"

    def _watched(self, engine: Engine) -> list[Tags]:
        ids = {gpu for want in self._wants for gpu in engine.ids(want)}
        return [gpu for gpu in engine.gpus if gpu["id"] in ids]

    def deaf_gpus(self) -> list[str]:
        """The indexes of those whose events are wanted and should work, but do not."""
        return [
            gpu["index"]
            for engine in self._engines
            for gpu in self._watched(engine)
            if engine.notices.statuses[gpu["id"]].get("events") in ("denied", "failed")
        ]

    def close(self) -> None:
        for engine in self._engines:
            engine.subscribe(self, ())
