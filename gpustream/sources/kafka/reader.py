"""Turns the messages of one partition into batches of records. It does no I/O."""

import itertools
import logging
from typing import Any

from gpustream.formats.jsonl import BadRecord
from gpustream.formats.jsonl_stream import StreamDecoder
from gpustream.records import KINDS, Kind, PartitionTime, Record
from gpustream.sources.base import Batch
from gpustream.sources.kafka.clock import PartitionClock
from gpustream.sources.kafka.handover import HandOverNote
from gpustream.sources.partitions import PartitionBatchInfo, SafeOffsets
from gpustream.throttle import Throttle

logger = logging.getLogger(__name__)

_ALL_BUT_SAMPLES = tuple(kind for kind in KINDS if kind != "sample")
# A jump of a few offsets is no loss, since a transaction's markers take offsets too.
_MOST_UNUSED_OFFSETS = 8
_serials = itertools.count()


class Skips:
    """This counts and logs the messages that a source could not use."""

    def __init__(self, source: str) -> None:
        self.count = 0
        self._source, self._throttle = source, Throttle()

    def note(self, place: str, why: object, count: int = 1) -> None:
        """Count skipped messages, and log their place and the reason unless that was just done."""
        self.count += count
        if self._throttle.allows():
            logger.warning("%s: %s: %s (%d skipped in all)", self._source, place, why, self.count)


class PartitionReader:
    """This reads one partition for as long as this consumer owns it.

    It passes through three stages. Messages before `start` only warm up the transforms, and all
    their output is muted. From there to the offset in the hand-over note, only samples come out,
    since the windows that were open then may not have been written. After that, the reader takes
    over the note's alerts, and everything comes out.
    """

    def __init__(
        self,
        place: str,
        start: int,
        note: HandOverNote | None,
        decoder: StreamDecoder,
        skips: Skips,
    ) -> None:
        self.name = f"{place}#{next(_serials)}"
        """The name is unique to this reader, so that a late acknowledgement for an earlier reader
        of the partition is not mistaken for its own."""
        self.offset = self.start = start
        """`offset` is the next offset to be read, and `start` is the one that was committed."""
        self.seeks_warm_up = False
        """This is true while the message before `start` is being fetched, to learn its time."""
        self.polled_ms = 0
        """This is when the partition's broker last answered."""
        self.safe: SafeOffsets | None = None
        self._place, self._decoder, self._skips = place, decoder, skips
        self._note: HandOverNote | None = note or HandOverNote(start, [])
        self._resumes = max(start, self._note.delivered)
        self._clock = PartitionClock(is_taken_over=note is not None)

    @property
    def is_warming(self) -> bool:
        """This is true until the reader has reached the point where the last owner stopped."""
        return self._note is not None

    def batches(self, messages: list[Any], now_us: int) -> list[Batch]:
        """Decode fetched messages into batches, with a new batch wherever a stage ends."""
        batches = []
        for end, muted in ((self.start, KINDS), (self._resumes, _ALL_BUT_SAMPLES)):
            if messages and messages[0].offset < end:
                early = [message for message in messages if message.offset < end]
                batches.append(self._batch(early, muted, now_us))
                messages = messages[len(early) :]
        if messages or self.offset >= self._resumes:
            batches += self._take_over()
        return [*batches, self._batch(messages, (), now_us)] if messages else batches

    def reach_end(self, offset: int, time_us: int) -> list[Batch]:
        """Return the batches that advance time, given that the partition ended at `offset` then."""
        self._note_jump(offset)
        self.offset, self.seeks_warm_up = offset, False
        batches = self._take_over()
        self._clock.reach_end(time_us)
        return [*batches, Batch([], self._batch_info())]

    def _take_over(self) -> list[Batch]:
        """Return an empty batch that carries the last owner's alerts, the first time only."""
        if not (note := self._note):
            return []
        self._note = None
        return [Batch([], self._batch_info()._replace(inherited=note.alerts))]

    def _batch(self, messages: list[Any], muted: tuple[Kind, ...], now_us: int) -> Batch:
        """Decode messages of one stage into a batch, skip the bad ones, and advance the clock."""
        self._note_jump(messages[0].offset)
        records: list[Record] = []
        decode = self._decoder.decode
        for message in messages:
            try:
                records.append(decode(message.value or b""))
            except BadRecord as error:
                if not muted:
                    self._skips.note(f"{self._place} at offset {message.offset}", error)
        self.offset = messages[-1].offset + 1
        newest_us = max([r.time_us for r in records if r.kind == "sample"], default=0)
        sent = {message.timestamp or 0 for message in messages}
        self._clock.hear([ms * 1000 for ms in sent], newest_us, now_us)
        self._decoder.age(self._clock.time_us)
        return Batch(records, self._batch_info(muted))

    def _note_jump(self, offset: int) -> None:
        """Count the messages before `offset` that Kafka deleted before they could be read."""
        if (gone := offset - max(self.offset, self._resumes)) > _MOST_UNUSED_OFFSETS:
            self._skips.note(self._place, f"Kafka has deleted {gone:,} unread messages", gone)

    def _batch_info(self, muted: tuple[Kind, ...] = ()) -> PartitionBatchInfo:
        clock = PartitionTime(self.name, self._clock.time_us, self._clock.watched_since_us)
        return PartitionBatchInfo(clock, self.offset, muted)


def partition_of(batch: Batch) -> str:
    """Return the name of the `PartitionReader` that made this batch."""
    assert isinstance(batch.position, PartitionBatchInfo)
    return batch.position.clock.partition
