"""How a pipeline's source takes samples and events from engines."""

from collections.abc import Sequence

import anyio

from gpustream.records import Record
from gpustream.watch.engine import Engine, Want


class Feed:
    """Several watches as one stream. It keeps nothing that has been taken."""

    feeds_pipeline = True

    def __init__(self, engines: Sequence[Engine], wants: Sequence[Want]) -> None:
        self._engines = engines
        self._records: list[Record] = []
        self._arrived = anyio.Event()
        for engine in engines:
            engine.subscribe(self, wants)

    def deliver(self, records: list[Record], read_seconds: float) -> None:
        self._records += records
        self._arrived.set()

    async def take(self) -> list[Record]:
        """What is new since the last call, waiting if nothing is. Cancelling loses nothing."""
        if not self._records:
            self._arrived = anyio.Event()
            await self._arrived.wait()
        records, self._records = self._records, []
        return records

    def close(self) -> None:
        for engine in self._engines:
            engine.subscribe(self, ())
