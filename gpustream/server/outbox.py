"""Hands records to the sinks' queues, each once it is on disk, and never twice."""

from collections import defaultdict, deque

from gpustream.node import now_us
from gpustream.records import Record
from gpustream.server.link import PipelineLink
from gpustream.server.store import sending
from gpustream.server.store.database import Database
from gpustream.server.store.sending import Outgoing
from gpustream.wakeup import Signal

_MOST_AT_ONCE = 5000


class Outbox:
    """This numbers the records. The pipeline saves the last number together with its queues."""

    def __init__(self, db: Database, link: PipelineLink, saved: list[Outgoing]) -> None:
        self._db, self._link = db, link
        self._waiting = deque((0, each) for each in saved if each.number > link.last_number)
        """Each record may go once the database has committed the change with this number."""
        # The time keeps the numbers growing, even if the database or the queues have been deleted.
        self._number = max(now_us(), link.last_number, *(each.number for each in saved))
        self._committed = Signal()

    def put(self, sink: str, record: Record) -> None:
        """Store a record for a sink."""
        self._number += 1
        self._db.write(sending.add_outgoing, outgoing := Outgoing(self._number, sink, record))
        self._waiting.append((self._db.requested, outgoing))

    def note_commit(self) -> None:
        """Let the records go that are now on disk."""
        self._committed.notify()

    async def run(self) -> None:
        """Move the records to the queues, until cancelled."""
        while True:
            batch: list[Outgoing] = []
            waiting, committed = self._waiting, self._db.committed
            while waiting and waiting[0][0] <= committed and len(batch) < _MOST_AT_ONCE:
                batch.append(waiting.popleft()[1])
            if not batch:
                await self._committed.wait()
                continue
            by_sink = defaultdict(list)
            for outgoing in batch:
                by_sink[outgoing.sink].append(outgoing.record)
            if await self._link.queue(by_sink, batch[-1].number):
                self._db.write_soon(sending.trim_outbox, batch[-1].number)
