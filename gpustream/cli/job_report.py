"""Jobs' figures, for people to read."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpustream.cli.output import table
from gpustream.formats.text import local_time, part_name
from gpustream.records import Record
from gpustream.units import format_size
from gpustream.wording import printable, shorten


def _span(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def _energy(joules: float) -> str:
    hours = joules / 3600
    return (
        f"{hours / 1000:,.2f} kWh" if hours >= 1000 else f"{hours:.{1 if hours >= 10 else 3}f} Wh"
    )


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "TIME": ("gpu_seconds", _span),
    "ENERGY": ("energy_joules", _energy),
    "POWER": ("power_avg_watts", "{:.0f} W".format),
    "UTIL": ("gpu_util_avg_percent", "{:.0f}%".format),
    "P95": ("gpu_util_p95_percent", "{:.0f}%".format),
    "MEMORY": ("memory_peak_bytes", format_size),
    "IDLE": ("idle_seconds", _span),
    "SLOWED": ("throttled_seconds", _span),
    "ECC": ("ecc_errors", str),
    "XIDS": ("xids", str),
    "SEEN": ("coverage_percent", "{:.0f}%".format),
}
_IN_BRIEF = ("ENERGY", "UTIL", "MEMORY", "XIDS")


def bill(records: Sequence[Record], title: str = "") -> str:
    """Of a job's record, and those of its devices."""
    job, *rows = records
    tags, values = job.tags, job.values
    notes = [tags[tag] for tag in ("user", "scheduler") if tag in tags]
    notes += ["simulated"] * ("simulated" in tags)
    title = (title or f"job {tags['id']}") + f" ({', '.join(notes)})" * bool(notes)
    length = _span(float(values["duration_seconds"]))
    state = f"{_state(job)} after {length}" if "reason" in values else f"running for {length}"
    lines = [[_name(row), *_cells(row, _COLUMNS)] for row in rows]
    lines += [["all", *_cells(job, _COLUMNS)]] * (len(rows) != 1)
    heading = printable(f"{title}: started {_started(job)}, {state}")
    text = f"{heading}\n{table(['GPU', *_COLUMNS], lines)}"
    if shared := float(values.get("shared_seconds", 0)):
        text += f"\nIt shared its GPUs with other jobs for {_span(shared)}, and is billed its part."
    return text


def overview(jobs: Sequence[Record]) -> str:
    rows = [
        [
            *(shorten(job.tags["id"], 60), job.tags.get("user", "-"), _state(job), _started(job)),
            *(_span(float(job.values["duration_seconds"])), str(job.values["gpus"])),
            *_cells(job, _IN_BRIEF),
        ]
        for job in jobs
    ]
    return table(["JOB", "USER", "STATE", "STARTED", "TIME", "GPUS", *_IN_BRIEF], rows)


def devices(rows: Sequence[Record]) -> str:
    return f"GPU {', '.join(map(_name, rows))}" if rows else "GPUs that have given no sample yet"


def _cells(record: Record, columns: Iterable[str]) -> list[str]:
    values = record.values
    return [
        show(values[n]) if n in values else "-" for n, show in map(_COLUMNS.__getitem__, columns)
    ]


def _name(row: Record) -> str:
    return part_name(row.tags) if "parent" in row.tags else row.tags.get("index", row.tags["id"])


def _state(job: Record) -> str:
    reason = job.values.get("reason", "stopped")
    return str(job.values["state"]) + f" ({reason})" * (reason != "stopped")


def _started(job: Record) -> str:
    return local_time(int(job.values["start_us"]))
