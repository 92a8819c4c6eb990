"""Keeps a reader's place in one partition, and finds it again if the partition's log changes.

An offset alone does not say what has been read. A topic can be deleted and created again, and a log
loses its tail when a lone replica loses power or a leader is elected uncleanly. New messages then
take the old offsets, and a reader that carried on would skip them.

So the position remembers *landmarks*, which are the checksums of some messages that it has passed.
Whenever the log may have changed, `verify_again` has the last landmark's message read. If
that has gone, it searches for the latest one that is still there, and goes on after it. If none is,
the whole log is new. This module does no I/O: the reader fetches from `wanted`, and reports back.
"""

import zlib
from typing import Any, Literal, NamedTuple

import msgspec

# The latest four landmarks are kept, and older ones at doubling distances.
_DENSE_LANDMARKS, _MOST_LANDMARKS = 4, 64


class Landmark(NamedTuple):
    """This identifies one message that has been read. The order of its fields is stored."""

    offset: int
    checksum: int
    earliest_ms: int
    latest_ms: int
    """The messages since the previous landmark had timestamps between these two."""


class Break(NamedTuple):
    """This is a place at which the reader could not simply go on."""

    cause: Literal["deleted", "cut", "replaced"]
    """Retention has deleted unread messages, the log has lost its tail, or the topic is new."""
    unread: int
    """This many messages are known to have gone before they were read."""
    offset: int
    """The reader was at this offset."""


class SavedLogPosition(msgspec.Struct):
    """This is the part of a position that is saved. The names of its attributes are stored."""

    offset: int | None
    """This is None for the start of the log, wherever that is."""
    since_ms: int
    """Reading began at this time."""
    landmarks: list[Landmark] = []


class LogPosition:
    """This is one reader's place in one partition."""

    def __init__(self, saved: SavedLogPosition) -> None:
        self.offset = saved.offset or 0
        """This is the offset of the next message to be processed."""
        self.since_ms = saved.since_ms
        self.end: int | None = None
        """This is where the log ended when its broker last answered, which was at `polled_ms`."""
        self.polled_ms = 0
        self.breaks: list[Break] = []
        """The reader takes these out of the list as it deals with them."""
        self.restarts = 0
        """This counts the times that the log was found to have changed."""
        self._is_at_start = saved.offset is None
        self._furthest_end = 0
        self._landmarks = list(saved.landmarks)
        self._search: tuple[int, int, int] | None = None
        """The landmarks before the first index are in the log, and those from the second are not.
        The third is being fetched."""
        self._already_read: Landmark | None = None
        """After a cut, this is the first landmark that has gone. Some messages before it remain."""
        self._first_message: tuple[int, int] | None = None
        self.verify_again()

    @property
    def wanted(self) -> int:
        """This is the offset from which to fetch."""
        return self._landmarks[self._search[2]].offset if self._search else self.offset

    @property
    def is_in_doubt(self) -> bool:
        """This is true until it is known that `offset` still means what it did."""
        return self._search is not None

    @property
    def is_at_end(self) -> bool:
        """This is true if the log had nothing more when its broker last answered."""
        return self.end is not None and self.offset >= self.end and not self._search

    def is_same_as(self, other: "LogPosition") -> bool:
        """Return whether both are at the same offset of the same log."""
        last = ([each[:2] for each in position._landmarks[-1:]] for position in (self, other))
        return self.offset == other.offset and next(last) == next(last)

    def saved(self) -> SavedLogPosition:
        """Return what another reader needs in order to carry on from here."""
        offset = None if self._is_at_start else self.offset
        return SavedLogPosition(offset, self.since_ms, _thinned(self._landmarks))

    def verify_again(self) -> None:
        """Check that the log is still the same before going on."""
        if (count := len(self._landmarks)) and not self._search:
            self._search = 0, count, count - 1

    def accept(self, messages: list[Any]) -> list[Any]:
        """Take the messages that were fetched from `wanted`, and return those that are new."""
        if self._search:
            landmark, first = self._landmarks[self._search[2]], messages[0]
            self._narrow(landmark[:2] == (first.offset, _checksum(first)))
            if self._search or self.offset != first.offset + 1:
                return []
            messages = messages[1:]
        return self._without_repeats(messages) if self._already_read else messages

    def advance(self, messages: list[Any], earliest_ms: int, latest_ms: int) -> None:
        """Move past messages that have been processed, whose timestamps lie between these two."""
        first, last = messages[0], messages[-1]
        if not self._landmarks and first is not last:  # This tells a cut log from a new one.
            self._landmarks.append(Landmark(first.offset, _checksum(first), earliest_ms, latest_ms))
        self._landmarks.append(Landmark(last.offset, _checksum(last), earliest_ms, latest_ms))
        self.offset, self._is_at_start = last.offset + 1, False
        if len(self._landmarks) > _MOST_LANDMARKS:
            self._landmarks = _thinned(self._landmarks)

    def note_out_of_range(self, first: int, end: int, first_since: int) -> None:
        """Take in that `wanted` is outside the log, which lies from `first` to `end`.

        `first_since` is the offset of the first message that was sent after `since_ms`.
        """
        if first <= self.wanted <= end:
            return
        if self._search:
            # A landmark that retention has deleted says nothing against the log.
            self._narrow(self.wanted < first)
        elif self.offset < first:
            unread = 0 if self._is_at_start else first - self.offset
            self.breaks.append(Break("deleted", unread, self.offset))
            self.offset, self._is_at_start = first, False
        elif self._landmarks:
            self.verify_again()
        else:
            self._restart("cut", first_since)

    def note_answer(self, polled_ms: int, end: int) -> None:
        """Take in that the broker has answered at this time, and where the log ended then."""
        self.polled_ms, self.end = polled_ms, end
        if not self._search:
            self._furthest_end = max(self._furthest_end, end)

    def note_nothing_more(self) -> None:
        """Take in that the last answer had no message at `wanted`."""
        # A fetch from the very end is no error, but it shows that the landmark has gone.
        if self._search and self.end == self.wanted:
            self._narrow(is_in_log=False)

    def note_first_message(self, offset: int, timestamp_ms: int) -> None:
        """Take in which message the log begins with now.

        A topic can be created again and filled between two fetches, which only this reveals.
        """
        known, self._first_message = self._first_message, (offset, timestamp_ms)
        if known and known != self._first_message and offset <= known[0]:
            # A broker that is recovering can give a wrong answer, so the first landmark decides.
            self._search = (0, len(self._landmarks), 0) if self._landmarks else None

    def _narrow(self, is_in_log: bool) -> None:
        """Take in whether the landmark that was fetched is still there, and choose the next."""
        assert self._search
        low, high, probe = self._search
        low, high = (probe + 1, high) if is_in_log else (low, probe)
        self._search = (low, high, (low + high) // 2) if low < high else None
        if not self._search and low < len(self._landmarks):
            self._already_read = self._landmarks[low] if low else None
            del self._landmarks[low:]
            if low:
                self._restart("cut", self._landmarks[-1].offset + 1)
            else:
                self._restart("replaced", 0)

    def _restart(self, cause: Literal["cut", "replaced"], offset: int) -> None:
        self.breaks.append(Break(cause, max(0, self._furthest_end - self.offset), self.offset))
        self._furthest_end = 0
        self.offset, self._is_at_start = offset, cause == "replaced"
        self._search = self._first_message = self.end = None
        self.restarts += 1

    def _without_repeats(self, messages: list[Any]) -> list[Any]:
        """Pass over the messages between the last landmark and the cut, which were read before.

        The first message that was sent outside their span of time is a new one.
        """
        gone = self._already_read
        assert gone
        for number, message in enumerate(messages):
            sent_ms = message.timestamp or 0
            if message.offset >= gone.offset or not gone.earliest_ms <= sent_ms <= gone.latest_ms:
                self._already_read = None
                old, messages = messages[:number], messages[number:]
                break
        else:
            old, messages = messages, []
        if old:
            self.advance(old, gone.earliest_ms, gone.latest_ms)
        return messages


def _checksum(message: Any) -> int:
    return zlib.crc32(message.value or b"", (message.timestamp or 0) & 0xFFFFFFFF)


def _thinned(landmarks: list[Landmark]) -> list[Landmark]:
    """Return the first landmark, the latest few, and between them ever fewer as they get older.

    Each one that is kept takes over the span of time of those that are dropped before it.
    """
    kept: list[Landmark] = []
    for number, landmark in reversed(list(enumerate(landmarks))):
        # Of the landmarks whose ages have the same number of binary digits, the oldest is kept.
        older = landmarks[number - 1] if number else None
        digits = [
            (landmarks[-1].offset - each.offset).bit_length() for each in (landmark, older) if each
        ]
        if len(kept) < _DENSE_LANDMARKS or not older or digits[0] != digits[1]:
            kept.append(landmark)
        else:
            kept[-1] = kept[-1]._replace(
                earliest_ms=min(kept[-1].earliest_ms, landmark.earliest_ms),
                latest_ms=max(kept[-1].latest_ms, landmark.latest_ms),
            )
    return kept[::-1]
