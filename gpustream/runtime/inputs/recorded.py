"""Commits the batches of sources that read a recording, whose time is that of their records."""

from collections.abc import Callable

from gpustream.records import Record
from gpustream.runtime.pipeline import Pipeline
from gpustream.runtime.sink_set import CommitOptions
from gpustream.runtime.steps import Advance
from gpustream.sources.base import Batch
from gpustream.storage.store import Position


class RecordedInput:
    """This advances each host's time to that of its latest sample, after every batch."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._sampled_hosts: set[str] = set()
        self._latest_us: dict[str, int] = {}

    def take(self, source: str, batch: Batch, acknowledge: Callable[[object], None]) -> None:
        records = self._pipeline.add_tags(self._pipeline.expand_if_needed(batch.records))
        self._pipeline.note_relayed(records)
        position = None if batch.position is None else Position(batch.position, acknowledge)
        step = self._advance_to(records) if self._pipeline.needs_time() else None
        self._pipeline.commit(records, step, CommitOptions(position))

    def _advance_to(self, records: list[Record]) -> Advance:
        """Return the step that brings each of the batch's hosts up to its latest record."""
        times = {each.tags["host"]: each.time_us for each in records if each.kind == "sample"}
        self._sampled_hosts.update(times)
        # Events overtake samples, so they give the time only of a host that has no samples.
        for event in [each for each in records if each.kind == "event"]:
            if event.tags["host"] not in self._sampled_hosts:
                times[event.tags["host"]] = event.time_us
        self._latest_us |= times
        # Time stops short of the last microsecond, since the next batch may have more of it.
        return Advance({host: time_us - 1 for host, time_us in times.items()})

    def end_recording(self) -> None:
        """Advance time through the last microsecond, now that a recording has ended."""
        self._pipeline.commit([], Advance(self._latest_us))
