"""Builds the records that one test feeds to the pipeline, in order of time."""

import heapq
from collections.abc import Iterable, Iterator
from datetime import UTC
from itertools import chain
from pathlib import Path

from gpustream import node
from gpustream.errors import GpustreamError
from gpustream.events import BOOT, CLEAR, JOB_START, JOB_STOP
from gpustream.faults.catalog import FaultInfo, fault_event
from gpustream.faults.kernel_log.saved import SavedLog
from gpustream.faults.kernel_log.times import Calendar
from gpustream.files import utf8_chunks
from gpustream.jobs.job_events import job_start, job_stop, job_tags
from gpustream.recordings.reader import Recording
from gpustream.recordings.table import Hints
from gpustream.records import SERIES_TAGS, Record
from gpustream.ruletest.cases import Case, Input
from gpustream.units import microseconds

# Every test starts at this midnight, so that the windows of `aggregate` begin with the test.
START_US = 1_735_689_600_000_000
_NOT_FAULTS = {BOOT: "the node has booted", CLEAR: "cleared"}


def records(case: Case, host: str, fields: set[str] | None) -> Iterator[Record]:
    """Return a test's records in order of time.

    `fields` are those that the pipeline's sources watch, or None if that is unknown. A value for
    any other field raises GpustreamError, so that no test passes on data that the agent would never
    have.
    """
    log = SavedLog(host, Calendar(node.now_us(), UTC), pipe_to="")
    in_order = sorted(case.input, key=lambda entry: entry.at)
    streams = [_stream(entry, host, log, fields) for entry in in_order]
    return heapq.merge(*streams, key=lambda record: record.time_us)


def gpu_tags(host: str, index: int) -> dict[str, str]:
    """Return the tags of the test GPU that has this index."""
    identity = {"host": host, "entity": "gpu", "id": f"GPU-{index}", "index": str(index)}
    return identity | {"pci": f"{index // 255:04x}:{index % 255 + 1:02x}:00.0"}


def _stream(entry: Input, host: str, log: SavedLog, fields: set[str] | None) -> Iterable[Record]:
    """Return the records of one entry of a test's input, with their times."""
    start_us = START_US + microseconds(entry.at)
    if entry.recording:
        return _shifted(_recorded(entry.recording, host), start_us)
    if entry.log_file:
        with entry.log_file.open("rb") as file:
            events = [found.event for found in log.events(utf8_chunks(file, str(entry.log_file)))]
        return _shifted(map(_on_test_gpu, events), start_us)
    once = _records_of_one_repeat(entry, host, log, fields)
    times = (start_us + microseconds(step * entry.every) for step in range(entry.repeats))
    return (
        Record(record.kind, time_us, record.tags, record.values)
        for time_us in times
        for record in once
    )


def _records_of_one_repeat(
    entry: Input, host: str, log: SavedLog, fields: set[str] | None
) -> list[Record]:
    """Return the records that an entry gives at each repeat. Their times are set later."""
    gpus = [gpu_tags(host, index) | entry.tags for index in entry.gpu or [0]]
    if entry.log:
        text = "\n".join(entry.log).encode()
        if not (events := [_on_test_gpu(found.event) for found in log.events([text])]):
            line = entry.log[0][:200]
            raise GpustreamError(f"no fault is recognised in the log line {line!r}")
        return events
    if entry.event in (JOB_START, JOB_STOP):
        about = {tag: text for tag, text in entry.tags.items() if tag not in SERIES_TAGS}
        job_id = entry.tags.get("job_id") or entry.tags.get("id") or "job"
        tags = job_tags(entry.tags.get("host", host), job_id, about)
        if entry.event == JOB_STOP:
            return [job_stop(0, tags, "command", is_final=True)]
        return [job_start(0, tags, "command", [str(index) for index in entry.gpu or ["all"]])]
    if entry.event:
        if entry.event in _NOT_FAULTS and not entry.gpu:
            gpus = [{"host": host, "entity": "node", "id": host} | entry.tags]
        is_fault = entry.event not in _NOT_FAULTS
        stated = None if is_fault else FaultInfo(_NOT_FAULTS[entry.event], "info", "info", "none")
        return [fault_event(0, tags, entry.event, entry.code or "", {}, stated) for tags in gpus]
    values = entry.typed_values()
    if fields is not None and (unwatched := values.keys() - fields):
        names = ", ".join(sorted(unwatched))
        raise GpustreamError(
            f"no source of the pipeline watches {names}; add that to a source's `fields`"
        )
    return [Record("sample", 0, tags, values) for tags in gpus]


def _on_test_gpu(event: Record) -> Record:
    """Give an event a test GPU's tags if it names that GPU's PCI address, as a node would."""
    tags = event.tags
    if tags["entity"] == "gpu" and tags["id"] == tags["pci"]:
        domain, bus, rest = tags["pci"].split(":")
        index = int(domain, 16) * 255 + int(bus, 16) - 1
        if rest == "00.0" and int(bus, 16) and index < 1024:
            return Record(
                "event", event.time_us, tags | gpu_tags(tags["host"], index), event.values
            )
    return event


def _recorded(path: Path, host: str) -> Iterator[Record]:
    """Yield a recording's records, except its alerts, which the test must produce for itself."""
    recording = Recording(path, Hints(host))
    try:
        while found := recording.read():
            yield from (record for record in found if record.kind != "alert")
    finally:
        recording.close()
    if recording.bad or not recording.good:
        raise GpustreamError(f"{path} is empty, or has lines that are not gpustream's records")


def _shifted(records: Iterable[Record], start_us: int) -> Iterator[Record]:
    """Yield the records, shifted in time so that the first is at `start_us`."""
    records = iter(records)
    if first := next(records, None):
        shift_us = start_us - first.time_us
        for record in chain([first], records):
            yield Record(record.kind, record.time_us + shift_us, record.tags, record.values)
