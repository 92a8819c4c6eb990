"""Finds out whether writes fail because of one record, or because the server is down.

Both give the same error, so the only way to tell is to send something else. After a few failures, a
lane's first record is written alone. If that fails too, one other record is written out of turn. If
the server accepts the other record, the first is at fault and is set aside. If not, the server is
down: the queue is unchanged, and the whole batch is tried again after a pause.
"""

import random
from collections.abc import Hashable
from enum import Enum, auto

from gpustream.records import Record, is_firing, is_resolved
from gpustream.storage.queue import Queue
from gpustream.storage.set_aside import identity, order_key

# Most failures are transient, and a search after each one would reorder records for nothing.
_FAILURES_BEFORE_SEARCH = 3
_MOST_CANDIDATES = 1000
_MOST_REMEMBERED = 1000
# While a resolution keeps failing, a new firing of the same alert may overtake it only after this
# many failures, which take about half a minute.
_FAILURES_BEFORE_RECURRENCE = 10


class SearchStep(Enum):
    """This tells the delivery loop what to do after a failed write."""

    PAUSE = auto()
    WRITE_AGAIN = auto()
    WRITE_OUT_OF_TURN = auto()


class LaneSearch:
    """This narrows down one lane's failing writes, to find the record that is at fault."""

    def __init__(self, limit: int) -> None:
        self.size = self._limit = limit
        """This is the most records that the lane's next write may hold."""
        self.suspect: Record | None = None
        """This is the lane's first record, once it has kept failing when written alone."""
        self.is_suspect_at_fault = False
        """This is true once the server has accepted another record, so the suspect is to blame."""
        self._failed_alone: Record | None = None
        self.failures = 0
        """This counts the failed writes since the lane last moved on."""

    @property
    def is_active(self) -> bool:
        """This is true while the lane is being searched for a record that fails."""
        is_narrowing = self.size < self._limit or self.suspect is not None
        return is_narrowing or self.failures >= _FAILURES_BEFORE_SEARCH

    def note_progress(self, count: int) -> None:
        """Note that the lane's first `count` records have left it, and let batches grow again."""
        self.size = min(2 * self.size, self._limit) if count >= self.size else self._limit
        self.clear_suspect()

    def clear_suspect(self) -> None:
        """Forget the suspect and its failures, because it has left the lane."""
        self.suspect = self._failed_alone = None
        self.is_suspect_at_fault, self.failures = False, 0

    def halve(self, count: int) -> None:
        """Limit the next write to half of `count` records."""
        self.size = max(1, count // 2)

    def start_again(self) -> None:
        """Allow a whole batch next, since a server that has recovered will accept that."""
        self.size = self._limit

    def note_failure(self, batch: list[Record], is_costly: bool, is_eager: bool) -> SearchStep:
        """Note a failed write, and return the next step.

        The search usually begins after several failures. It begins at once if the failure
        `is_costly` in time, or with `is_eager`, which says that this server has failed single
        records before.
        """
        self.failures += 1
        is_searching = self.is_active or is_costly or is_eager
        if len(batch) > 1:
            if not is_searching:
                return SearchStep.PAUSE
            self.size = 1 if self.size == self._limit else len(batch) // 2
            return SearchStep.WRITE_AGAIN
        has_failed_before = self._failed_alone == batch[0]
        self._failed_alone = batch[0]
        if not is_searching:
            return SearchStep.PAUSE
        if not (has_failed_before or is_costly):
            return SearchStep.WRITE_AGAIN
        self.suspect = batch[0]
        return SearchStep.WRITE_OUT_OF_TURN


class OutOfTurn:
    """This picks a record to write out of turn, that is, ahead of one that keeps failing.

    If that write succeeds, the server works. The record is remembered, so that it is not sent
    twice.
    """

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._written = queue.written_early
        self._tried: set[Hashable] = set()
        """This holds the identities of the records that have been tried out of turn."""
        self._attempts = 0

    def __bool__(self) -> bool:
        """Return whether any record has been written out of turn and is still in its lane."""
        return bool(self._written)

    def choose(self, search: LaneSearch, now: float, is_costly: bool) -> Record | None:
        """Return a record to write ahead of the suspect, or None if no record may overtake it.

        If each attempt `is_costly` in time, the newest alert is tried first.
        """
        suspect = search.suspect
        candidates = [record for record in self._candidates(now) if record != suspect]
        if suspect and is_resolved(suspect) and search.failures < _FAILURES_BEFORE_RECURRENCE:
            # If a new firing overtook this resolution, the last message in a chat would say
            # "resolved" while the fault is still there.
            candidates = [record for record in candidates if record.tags != suspect.tags]
        untried = [record for record in candidates if identity(record) not in self._tried]
        if not untried:
            self._tried.clear()
            untried = candidates
        if not untried:
            return None
        alerts = [record for record in untried if record.kind == "alert"]
        newest = [record for record in candidates if record.kind == "alert"][-1:]
        # The first attempt is the next record, which changes the order least. It may fail for the
        # suspect's reason, so later ones alternate between the newest alert and a random record.
        if not (self._attempts or is_costly):
            chosen = untried[0]
        elif alerts and (self._attempts % 2 or alerts[-1:] == newest):
            chosen = alerts[-1]
        else:
            chosen = random.choice(untried)
        self._attempts += 1
        if len(self._tried) >= _MOST_REMEMBERED:
            self._tried.clear()
        self._tried.add(identity(chosen))
        return chosen

    def has_failed(self, record: Record) -> bool:
        """Return whether this record has recently been tried out of turn."""
        return identity(record) in self._tried

    def note_server_works(self) -> None:
        """Make the next search begin again with the record that follows the suspect."""
        self._attempts = 0

    def note_written(self, record: Record) -> None:
        """Remember that a record was sent ahead of a failing one, so that it is skipped in its
        lane.
        """
        self._written[identity(record)] = record
        self._queue.wants_save = True  # Otherwise a kill could make the record be sent again.
        # A record that is dropped from a full lane is never forgotten, so the number is limited.
        if len(self._written) > _MOST_REMEMBERED:
            del self._written[next(iter(self._written))]

    def is_written(self, record: Record) -> bool:
        """Return whether this record has already been written out of turn."""
        return self._written.get(identity(record)) == record

    def forget(self, record: Record) -> None:
        """Forget a record that was written out of turn, now that it leaves its lane."""
        del self._written[identity(record)]

    def _candidates(self, now: float) -> list[Record]:
        """Return the queued records that may safely overtake all the records before them."""
        queue, candidates = self._queue, []
        for lane in (lane for lane in queue.lanes if lane.held_until <= now):
            first, last = queue.peek(lane, _MOST_CANDIDATES)
            # The records between `first` and `last` are not read. So a record from `last` is safe
            # only if it needs no predecessor: a sample, an event or a firing.
            last = [r for r in last if order_key(r) is None or is_firing(r)]
            seen = set()
            for record in first + last:
                if self.is_written(record):
                    continue
                key = order_key(record)
                if key is None or not (key in seen or queue.set_aside.holds_back(record)):
                    candidates.append(record)
                seen.add(key)
        return candidates
