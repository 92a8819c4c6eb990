"""The records of one test, in order of time."""

import heapq
from collections.abc import Iterable, Iterator
from datetime import UTC
from itertools import chain
from pathlib import Path

from gpustream import node
from gpustream.errors import GpustreamError
from gpustream.faults.catalog import FaultInfo, fault_event
from gpustream.faults.kernel_log.saved import SavedLog
from gpustream.faults.kernel_log.times import Calendar
from gpustream.files import chunks
from gpustream.jobs.job_events import job_start, job_stop, job_tags
from gpustream.recordings.reader import Recording
from gpustream.recordings.table import Hints
from gpustream.records import SERIES_TAGS, Record
from gpustream.ruletest.cases import Case, Input
from gpustream.units import microseconds

# Midnight, so that the windows of `aggregate` begin with the test.
START_US = 1_735_689_600_000_000
_NOT_FAULTS = {"boot": "the node has booted", "clear": "cleared"}


def records(case: Case, host: str, fields: set[str] | None) -> Iterator[Record]:
    """Of the `fields` that the pipeline's sources watch, so that no test passes on any other."""
    log = SavedLog(host, Calendar(node.now_us(), UTC))
    streams = [_stream(one, host, log, fields) for one in sorted(case.input, key=lambda i: i.at)]
    return heapq.merge(*streams, key=lambda record: record.time_us)


def gpu_tags(host: str, index: int) -> dict[str, str]:
    identity = {"host": host, "entity": "gpu", "id": f"GPU-{index}", "index": str(index)}
    return identity | {"pci": f"{index // 255:04x}:{index % 255 + 1:02x}:00.0"}


def _stream(one: Input, host: str, log: SavedLog, fields: set[str] | None) -> Iterable[Record]:
    start_us = START_US + microseconds(one.at)
    if one.recording:
        return _moved(_recorded(one.recording, host), start_us)
    if one.log_file:
        with one.log_file.open("rb") as file:
            events = [found.event for found in log.events(chunks(file, str(one.log_file)))]
        return _moved(map(_on_test_gpu, events), start_us)
    once = _made(one, host, log, fields)
    times = (start_us + microseconds(step * one.every) for step in range(one.repeats))
    return (Record(r.kind, time_us, r.tags, r.values) for time_us in times for r in once)


def _made(one: Input, host: str, log: SavedLog, fields: set[str] | None) -> list[Record]:
    gpus = [gpu_tags(host, index) | one.tags for index in one.gpu or [0]]
    if one.log:
        text = "\n".join(one.log).encode()
        if not (events := [_on_test_gpu(found.event) for found in log.events([text])]):
            raise GpustreamError(f"no fault is recognised in the log line {one.log[0][:200]!r}")
        return events
    if one.event in ("job_start", "job_stop"):
        about = {tag: text for tag, text in one.tags.items() if tag not in SERIES_TAGS}
        job_id = one.tags.get("job_id") or one.tags.get("id") or "job"
        tags = job_tags(one.tags.get("host", host), job_id, about)
        if one.event == "job_stop":
            return [job_stop(0, tags, "command", is_final=True)]
        return [job_start(0, tags, "command", [str(index) for index in one.gpu or ["all"]])]
    if one.event:
        if one.event in _NOT_FAULTS and not one.gpu:
            gpus = [{"host": host, "entity": "node", "id": host} | one.tags]
        is_fault = one.event not in _NOT_FAULTS
        stated = None if is_fault else FaultInfo(_NOT_FAULTS[one.event], "info", "info", "none")
        return [fault_event(0, tags, one.event, one.code or "", {}, stated) for tags in gpus]
    values = one.typed_values()
    if unwatched := values.keys() - (values.keys() if fields is None else fields):
        raise GpustreamError(f"no source of the pipeline watches {', '.join(sorted(unwatched))}")
    return [Record("sample", 0, tags, values) for tags in gpus]


def _on_test_gpu(event: Record) -> Record:
    """A line that names a test GPU's address is about that GPU, as it would be on a node."""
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
    """Without its alerts, which are what the test is to bring about."""
    recording = Recording(path, Hints(host))
    try:
        while found := recording.read():
            yield from (record for record in found if record.kind != "alert")
    finally:
        recording.close()
    if recording.bad or not recording.good:
        raise GpustreamError(f"{path} is empty, or has lines that are not gpustream's records")


def _moved(records: Iterable[Record], start_us: int) -> Iterator[Record]:
    records = iter(records)
    if first := next(records, None):
        for r in chain([first], records):
            yield Record(r.kind, r.time_us - first.time_us + start_us, r.tags, r.values)
