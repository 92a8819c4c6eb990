"""Gathers all that a node knows about one GPU, or about one alert, for `gpustream report`."""

import gzip
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpustream.alerts.selection import concerns_gpu, is_on_gpu, missing_gpus
from gpustream.errors import GpustreamError
from gpustream.formats import jsonl
from gpustream.recorder import folder
from gpustream.recorder.folder import Summary
from gpustream.records import Record, Series, is_firing
from gpustream.wording import shorten

_SHORTEST_ID_PREFIX = 4
_MOST_SAMPLES = 6000

Tags = dict[str, str]


class Present(NamedTuple):
    """This is what the running agent has in memory."""

    gpus: list[Tags]
    history: list[Record]
    """These are the firings and resolutions on record, the oldest first."""
    members: list[bytes]
    summary: Summary
    """This describes the last five minutes, as if they were a recording."""


class Evidence(msgspec.Struct):
    """This is all that a report is made from."""

    subject: Tags
    """These are the tags of the GPU, or of whatever else the alert is on."""
    alert: Record | None
    is_recording: bool
    """The records are from around the alert. Otherwise they are of the last five minutes."""
    records: list[Record]
    facts: Record | None
    jobs: list[Record]
    history: list[Record]
    kernel_lines: list[tuple[int, str]]


def gather(name: str, present: Present, path: Path | None) -> Evidence:
    """Return the evidence on the GPU or the alert that has this name. This blocks.

    For a GPU, it is about that GPU's worst firing alert, or else its latest one that was recorded.
    """
    saved = folder.summaries(path) if path else []
    recorded = [alert for summary in saved for alert in summary.alerts]
    firings = list(
        {_id(each): each for each in (*recorded, *filter(is_firing, present.history))}.values()
    )
    subject, alert = _find(name, present, firings, recorded)
    summary = next((each for each in saved if alert and _id(alert) in map(_id, each.alerts)), None)
    records: Iterable[Record] = (
        folder.records(path, summary.name)
        if path and summary
        else (
            jsonl.decode(line)
            for each in present.members
            for line in gzip.decompress(each).splitlines()
        )
    )
    source, gpu_id = summary or present.summary, subject["id"]
    is_gpu = subject["entity"] == "gpu"
    kept = _thinned(each for each in records if _is_about(each, subject))
    all_facts = (fact for each in (source, present.summary, *saved[::-1]) for fact in each.facts)
    facts = next((fact for fact in all_facts if fact.tags["id"] == gpu_id), None)
    ids = {_id(each) for each in firings if each.tags["id"] == gpu_id or concerns_gpu(each, gpu_id)}
    changes = {(_id(each), is_firing(each)): each for each in (*firings, *present.history)}
    return Evidence(
        (facts.tags if facts else {}) | subject,
        alert,
        bool(summary),
        sorted(kept, key=lambda record: record.time_us),
        facts,
        [job for job in source.jobs if not is_gpu or gpu_id in str(job.values.get("devices"))],
        sorted((each for each in changes.values() if _id(each) in ids), key=lambda r: r.time_us),
        source.kernel_lines,
    )


def _thinned(records: Iterable[Record]) -> list[Record]:
    """Return the events, and evenly spaced samples of each series with its last.

    This thins as it reads, since a recording at a short interval is far larger once it is decoded.
    """
    events, count, step = [], 0, 1
    numbered: dict[Series, list[tuple[int, Record]]] = defaultdict(list)
    last: dict[Series, tuple[int, Record]] = {}
    for record in records:
        if record.kind != "sample":
            events.append(record)
            continue
        entry = last[record.series] = last.get(record.series, (-1,))[0] + 1, record
        if entry[0] % step == 0:
            numbered[record.series].append(entry)
            count += 1
        if count > max(_MOST_SAMPLES, 2 * len(numbered)):
            step *= 2
            for entries in numbered.values():
                entries[:] = [each for each in entries if each[0] % step == 0]
            count = sum(map(len, numbered.values()))
    kept = (dict([*entries, last[series]]).values() for series, entries in numbered.items())
    return events + [sample for samples in kept for sample in samples]


def _find(
    name: str, present: Present, firings: list[Record], recorded: list[Record]
) -> tuple[Tags, Record | None]:
    """Return the subject of the report, and the alert that it is about, if any."""
    prefix = name.lower() if len(name) >= _SHORTEST_ID_PREFIX else None
    named = [alert for alert in firings if prefix and _id(alert).startswith(prefix)]
    if len(named) > 1:
        raise GpustreamError(f"more than one alert's id begins with {name!r}")
    if named:
        return _gpu_of(named[0], present.gpus) or named[0].tags, named[0]
    of_alerts = filter(None, (_gpu_of(alert, present.gpus) for alert in reversed(firings)))
    gpu = next((tags for tags in (*present.gpus, *of_alerts) if is_on_gpu(tags, name)), None)
    if not gpu:
        on_job = (each for each in firings if each.series[1:] == ("job", name))
        if worst := max(on_job, key=lambda alert: (alert.rank, alert.time_us), default=None):
            return worst.tags, worst
        raise GpustreamError(
            f"the agent knows no GPU and no alert {shorten(name, 80)!r}; `gpustream alerts "
            "--history` on this node lists its alerts. For a stall that the server has reported, "
            "give the job's id"
        )
    ended = {_id(each) for each in present.history if not is_firing(each)}
    firing = [
        each for each in present.history if _id(each) not in ended and concerns_gpu(each, gpu["id"])
    ]
    earlier = [each for each in recorded if concerns_gpu(each, gpu["id"])]
    return gpu, max(firing, key=lambda alert: alert.rank, default=earlier[-1] if earlier else None)


def _gpu_of(alert: Record, gpus: list[Tags]) -> Tags | None:
    """Return the tags of the one GPU that an alert is about, if it is about one."""
    tags, missing = alert.tags, missing_gpus(alert) if alert.tags["entity"] == "node" else []
    if tags["entity"] == "gpu":
        return {tag: tags[tag] for tag in tags if tag not in ("rule", "severity", "code")}
    gpu_id = tags.get("parent") or (missing[0]["id"] if len(missing) == 1 else None)
    unlisted = {"host": tags["host"], "entity": "gpu", "id": gpu_id} if gpu_id else None
    return next((gpu for gpu in gpus if gpu["id"] == gpu_id), unlisted)


def _is_about(record: Record, gpu: Tags) -> bool:
    """Return whether a record is about this GPU or port, or is an event of its node.

    A report on a job or on the node has every record.
    """
    tags = record.tags
    if gpu["entity"] not in ("gpu", "port"):
        return True
    if record.kind == "sample":
        return tags["id"] in (gpu["id"], f"{gpu['id']}/pcie")
    is_in_slot = "pci" in gpu and tags.get("pci") == gpu["pci"]
    return tags["id"] == gpu["id"] or is_in_slot or tags["entity"] in ("node", "nvswitch")


def _id(alert: Record) -> str:
    return str(alert.values["alert_id"])
