"""Finds out whether writes fail because of one record or because the server is down.

Both give the same error, so the only way to tell is to send something else. After a few failures
a lane's first record is written alone, and if that fails too, one other record is written out of
turn. If the server takes that one, the first is at fault and is set aside. If it does not, the
server is down: nothing has moved, and the whole batch is tried again after a pause.
"""

import random
from collections.abc import Hashable
from enum import Enum, auto

from gpustream.records import Record
from gpustream.storage.queue import Queue
from gpustream.storage.set_aside import identity, order_key

# Most failures are transient, and a search after each one would reorder records for nothing.
_FAILURES_BEFORE_SEARCH = 3
_MOST_CANDIDATES = 1000
_MOST_REMEMBERED = 1000
# A fault that is back waits this many failures, about half a minute, for the last one's resolution.
_FAILURES_BEFORE_RECURRENCE = 10


class SearchStep(Enum):
    """What to do after a failure."""

    PAUSE = auto()
    WRITE_AGAIN = auto()
    WRITE_OUT_OF_TURN = auto()


class LaneSearch:
    """Chooses how many records of one lane go in a write, so as to find the one at fault."""

    def __init__(self, limit: int) -> None:
        self.size = self._limit = limit
        self.suspect: Record | None = None
        """The lane's first record, once it has kept failing alone."""
        self.is_suspect_at_fault = False
        self._failed_alone: Record | None = None
        self.failures = 0

    @property
    def is_active(self) -> bool:
        is_narrowing = self.size < self._limit or self.suspect is not None
        return is_narrowing or self.failures >= _FAILURES_BEFORE_SEARCH

    def note_progress(self, count: int) -> None:
        """Note that the lane's first `count` records are done with."""
        self.size = min(2 * self.size, self._limit) if count >= self.size else self._limit
        self.drop_suspect()

    def drop_suspect(self) -> None:
        self.suspect = self._failed_alone = None
        self.is_suspect_at_fault, self.failures = False, 0

    def halve(self, count: int) -> None:
        self.size = max(1, count // 2)

    def start_again(self) -> None:
        """Try a whole batch next, as a server that is back will take that."""
        self.size = self._limit

    def note_failure(self, batch: list[Record], is_costly: bool, is_eager: bool) -> SearchStep:
        """Note a failed write, and return the next step.

        With `is_eager` the search starts at once, since this server has failed single records
        before.
        """
        self.failures += 1
        is_searching = self.is_active or is_costly or is_eager
        if len(batch) > 1:
            if not is_searching:
                return SearchStep.PAUSE
            self.size = 1 if self.size == self._limit else len(batch) // 2
            return SearchStep.WRITE_AGAIN
        has_failed_before, self._failed_alone = self._failed_alone == batch[0], batch[0]
        if not is_searching:
            return SearchStep.PAUSE
        if not (has_failed_before or is_costly):
            return SearchStep.WRITE_AGAIN
        self.suspect = batch[0]
        return SearchStep.WRITE_OUT_OF_TURN


class OutOfTurn:
    """Chooses the record to write out of turn, and remembers it so that it is not sent twice."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._written = queue.written_early
        self._tried: set[Hashable] = set()
        self._attempts = 0

    def __bool__(self) -> bool:
        return bool(self._written)

    def choose(self, search: LaneSearch, now: float, is_costly: bool) -> Record | None:
        """Return the record to try. If each attempt `is_costly`, the newest alert comes first."""
        suspect = search.suspect
        candidates = [one for one in self._candidates(now) if one != suspect]
        is_resolution = suspect and suspect.values.get("state") == "resolved"
        if suspect and is_resolution and search.failures < _FAILURES_BEFORE_RECURRENCE:
            # Otherwise the last word in a chat would be "resolved" while the fault is there.
            candidates = [one for one in candidates if one.tags != suspect.tags]
        if not (untried := [one for one in candidates if identity(one) not in self._tried]):
            self._tried.clear()
            untried = candidates
        if not untried:
            return None
        alerts = [one for one in untried if one.kind == "alert"]
        newest = [one for one in candidates if one.kind == "alert"][-1:]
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
        return identity(record) in self._tried

    def note_server_works(self) -> None:
        self._attempts = 0

    def note_written(self, record: Record) -> None:
        self._written[identity(record)] = record
        self._queue.set_aside.is_changed = True  # so that it is saved at once
        if len(self._written) > _MOST_REMEMBERED:  # the oldest may have been dropped from its lane
            del self._written[next(iter(self._written))]

    def is_written(self, record: Record) -> bool:
        return self._written.get(identity(record)) == record

    def forget(self, record: Record) -> None:
        del self._written[identity(record)]

    def _candidates(self, now: float) -> list[Record]:
        """Return the waiting records that may overtake all that are before them."""
        queue, candidates = self._queue, []
        for lane in (lane for lane in queue.lanes if lane.held_until <= now):
            first, last = queue.peek(lane, _MOST_CANDIDATES)
            # The records between `first` and `last` are not read. So a record from `last` is safe
            # only if it needs no predecessor: a sample, an event or a firing.
            last = [r for r in last if order_key(r) is None or r.values.get("state") == "firing"]
            seen = set()
            for record in (one for one in first + last if not self.is_written(one)):
                key = order_key(record)
                if key is None or not (key in seen or queue.set_aside.holds_back(record)):
                    candidates.append(record)
                seen.add(key)
        return candidates
