"""Formats the GPU usage of jobs as text for people."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpustream.cli.output import table
from gpustream.formats.advice import job_state
from gpustream.formats.text import local_time, part_name
from gpustream.records import Record
from gpustream.units import format_elapsed, format_energy, format_size
from gpustream.wording import printable, shorten

# Each heading maps to the value that its column shows, and the function that formats it.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "TIME": ("gpu_seconds", format_elapsed),
    "ENERGY": ("energy_joules", format_energy),
    "POWER": ("power_avg_watts", "{:.0f} W".format),
    "UTIL": ("gpu_util_avg_percent", "{:.0f}%".format),
    "P95": ("gpu_util_p95_percent", "{:.0f}%".format),
    "MEMORY": ("memory_peak_bytes", format_size),
    "IDLE": ("idle_seconds", format_elapsed),
    "SLOWED": ("throttled_seconds", format_elapsed),
    "ECC": ("ecc_errors", str),
    "XIDS": ("xids", str),
    "SEEN": ("coverage_percent", "{:.0f}%".format),
}
_OVERVIEW_COLUMNS = ("ENERGY", "UTIL", "MEMORY", "XIDS")


def usage_report(records: Sequence[Record], title: str = "") -> str:
    """Format one job's usage as a heading and a table with a row for each device.

    `records` holds the job's own record first, and then the record of each of its devices.
    """
    job, *device_records = records
    rows = [[_device_name(device), *_cells(device, _COLUMNS)] for device in device_records]
    if len(device_records) != 1:
        rows.append(["all", *_cells(job, _COLUMNS)])
    lines = [printable(_heading(job, title)), table(["GPU", *_COLUMNS], rows)]
    if shared := float(job.values.get("shared_seconds", 0)):
        lines.append(
            f"The job shared its GPUs with other jobs for {format_elapsed(shared)}, and is "
            "charged only its share of that time."
        )
    return "\n".join(lines + _stall_lines(job))


def cluster_report(records: Sequence[Record]) -> str:
    """Format one job's totals over its hosts, and then a row for each of those."""
    job, *of_hosts = records
    rows = [
        [name, str(each.values.get("gpus", "-")), *_cells(each, _COLUMNS), job_state(each)]
        for name, each in [("all", job), *((each.tags["host"], each) for each in of_hosts)]
    ]
    lines = [
        printable(_heading(job, "")),
        table(["HOST", "GPUS", "GPU TIME", *list(_COLUMNS)[1:], "STATE"], rows),
    ]
    return "\n".join(lines + _stall_lines(job))


def _stall_lines(job: Record) -> list[str]:
    seconds = float(job.values.get("stalled_seconds", 0))
    line = f"The job has stalled. On average, each GPU spent {format_elapsed(seconds)} waiting."
    return [line] if seconds else []


def _heading(job: Record, title: str) -> str:
    """Return the line above the table: the job, its owner, its start and its state."""
    tags, values = job.tags, job.values
    title = title or f"job {tags['id']}"
    notes = [tags[tag] for tag in ("user", "account", "partition", "scheduler") if tag in tags]
    if "simulated" in tags:
        notes.append("simulated")
    if notes:
        title += f" ({', '.join(notes)})"
    length = format_elapsed(float(values["duration_seconds"]))
    state = f"{job_state(job)} after {length}" if "reason" in values else f"running for {length}"
    return f"{title}: started {_started(job)}, {state}"


def overview(jobs: Sequence[Record], with_hosts: bool = False) -> str:
    """Format a table with one row for each job."""
    rows = [
        [
            *(
                shorten(job.tags["id"], 60),
                job.tags.get("user", "-"),
                job_state(job),
                _started(job),
            ),
            *(format_elapsed(float(job.values["duration_seconds"])), str(job.values["gpus"])),
            *_cells(job, _OVERVIEW_COLUMNS),
            *([shorten(job.tags["host"], 60)] if with_hosts else []),
        ]
        for job in jobs
    ]
    headings = ["JOB", "USER", "STATE", "STARTED", "TIME", "GPUS", *_OVERVIEW_COLUMNS]
    return table([*headings, "HOSTS"] if with_hosts else headings, rows)


def device_list(rows: Sequence[Record]) -> str:
    """Name the devices of these records, in words that fit into a sentence."""
    return (
        f"GPU {', '.join(map(_device_name, rows))}"
        if rows
        else "GPUs that have given no sample yet"
    )


def _cells(record: Record, headings: Iterable[str]) -> list[str]:
    """Return the record's cells under these headings, with a dash for a value that it lacks."""
    values = record.values
    columns = (_COLUMNS[heading] for heading in headings)
    return [as_text(values[name]) if name in values else "-" for name, as_text in columns]


def _device_name(row: Record) -> str:
    return part_name(row.tags) if "parent" in row.tags else row.tags.get("index", row.tags["id"])


def _started(job: Record) -> str:
    """Return the local time at which the job started."""
    return local_time(int(job.values["start_us"]))
