"""One partition, from when it is assigned: its messages become batches. No I/O."""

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
# A transaction's marker takes an offset too.
_MOST_UNUSED_OFFSETS = 8
_serials = itertools.count()


class Skips:
    """A source's count of the messages that it could not use."""

    def __init__(self, source: str) -> None:
        self.count = 0
        self._source, self._throttle = source, Throttle()

    def note(self, place: str, why: object, count: int = 1) -> None:
        self.count += count
        if self._throttle.allows():
            logger.warning("%s: %s: %s (%d skipped in all)", self._source, place, why, self.count)


class PartitionReader:
    """Up to `start` it only warms the transforms, and up to the note's offset it gives only
    samples, since windows that were open there may not have been written."""

    def __init__(
        self,
        place: str,
        start: int,
        note: HandOverNote | None,
        decoder: StreamDecoder,
        skips: Skips,
    ) -> None:
        self.name = f"{place}#{next(_serials)}"
        """Of this stay alone, so that nothing late from an earlier one is taken for its own."""
        self.offset = self.start = start
        """The next to be read, and the one that was committed."""
        self.seeks_warm_up = False
        """Whether the message before `start` is wanted for its time."""
        self.polled_ms = 0
        """When its broker last answered."""
        self.safe: SafeOffsets | None = None
        self._place, self._decoder, self._skips = place, decoder, skips
        self._note: HandOverNote | None = note or HandOverNote(start, [])
        self._resumes = max(start, self._note.delivered)
        self._clock = PartitionClock(is_taken_over=note is not None)

    @property
    def is_warming(self) -> bool:
        return self._note is not None

    def batches(self, messages: list[Any], now_us: int) -> list[Batch]:
        batches = []
        for end, muted in ((self.start, KINDS), (self._resumes, _ALL_BUT_SAMPLES)):
            if messages and messages[0].offset < end:
                own = [message for message in messages if message.offset < end]
                batches.append(self._batch(own, muted, now_us))
                messages = messages[len(own) :]
        if messages or self.offset >= self._resumes:
            batches += self._take_over()
        return [*batches, self._batch(messages, (), now_us)] if messages else batches

    def reach_end(self, offset: int, time_us: int) -> list[Batch]:
        """At that time, the partition ended at this offset."""
        self._note_jump(offset)
        self.offset, self.seeks_warm_up = offset, False
        batches = self._take_over()
        self._clock.reach_end(time_us)
        return [*batches, Batch([], self._batch_info())]

    def _take_over(self) -> list[Batch]:
        if not (note := self._note):
            return []
        self._note = None
        return [Batch([], self._batch_info()._replace(inherited=note.alerts))]

    def _batch(self, messages: list[Any], muted: tuple[Kind, ...], now_us: int) -> Batch:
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
        if (gone := offset - max(self.offset, self._resumes)) > _MOST_UNUSED_OFFSETS:
            self._skips.note(self._place, f"Kafka has deleted {gone:,} unread messages", gone)

    def _batch_info(self, muted: tuple[Kind, ...] = ()) -> PartitionBatchInfo:
        clock = PartitionTime(self.name, self._clock.time_us, self._clock.watched_since_us)
        return PartitionBatchInfo(clock, self.offset, muted)


def partition_of(batch: Batch) -> str:
    """Return the name of the `PartitionReader` that made this batch."""
    assert isinstance(batch.position, PartitionBatchInfo)
    return batch.position.clock.partition
