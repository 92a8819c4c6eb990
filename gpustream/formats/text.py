"""Formats records as lines for people to read.

Numbers are rounded and times are local. The wording may change between releases, so programs should
read another format.
"""

import time
from collections.abc import Iterable, Sequence

from gpustream.records import Record, Value, is_resolved
from gpustream.units import format_size
from gpustream.wording import printable

SPARKS = "▁▂▃▄▅▆▇█"
_RESET = "\x1b[0m"
_COLOURS = {"critical": "\x1b[1;31m", "warning": "\x1b[1;33m", "resolved": "\x1b[1;32m"}


def encode_lines(records: Sequence[Record], colour: bool = False) -> bytes:
    """Return one line for each record. `colour` makes faults and resolutions stand out."""
    lines = []
    for record in records:
        when = _date_if_old(record) + _clock(record.time_us)
        line = printable(f"{when} {subject(record.tags)}  {content(record)}")
        if colour and (code := _colour(record)):
            line = code + line + _RESET
        lines.append(line + "\n")
    return "".join(lines).encode()


def local_time(time_us: int) -> str:
    """Return the date and time in this machine's time zone, to the second."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time_us // 1_000_000))


def sparkline(values: Iterable[float | None], low: float, high: float) -> str:
    """Draw each value as a bar, on a scale from `low` to `high`. A missing value is a blank."""
    top, span = len(SPARKS) - 1, (high - low) or 1
    heights = (None if value is None else round((value - low) / span * top) for value in values)
    return "".join(" " if bar is None else SPARKS[min(max(bar, 0), top)] for bar in heights)


def format_value(name: str, value: Value) -> str:
    """Return a field's value for display: sizes get a unit, and fractions are rounded."""
    if isinstance(value, str):
        return repr(value)
    if name.endswith("_bytes"):
        return format_size(value)
    if isinstance(value, int):
        return hex(value) if name == "clock_event_reasons" else str(value)
    return f"{value:.1f}" if abs(value) >= 1 or not value else f"{value:.2g}"


def _date_if_old(record: Record) -> str:
    """Return the date of an event or alert that is over 12 hours old, and otherwise nothing.

    A fault that is found in a log can be weeks old, and the time of day alone would hide that.
    """
    is_old = record.kind in ("event", "alert") and time.time() - record.time_us / 1e6 > 12 * 3600
    return f"{local_time(record.time_us)[:10]}T" if is_old else ""


def _clock(time_us: int) -> str:
    """Return the local time of day, to the millisecond."""
    seconds, fraction = divmod(time_us, 1_000_000)
    return f"{time.strftime('%H:%M:%S', time.localtime(seconds))}.{fraction // 1000:03}"


def subject(tags: dict[str, str]) -> str:
    """Return the host and device that these tags describe, such as `node7 gpu 3`."""
    simulated = "[simulated] " if tags.get("simulated") == "true" else ""
    name = "" if tags["entity"] == "node" else f" {tags.get('index', tags['id'])}"
    if "parent" in tags and tags["entity"] != "pcie":
        notes = [tags[tag] for tag in ("profile", "process_name", "user") if tag in tags]
        name = f" {part_name(tags)}" + (f" ({', '.join(notes)})" if notes else "")
    return f"{simulated}{tags['host']} {tags['entity']}{name}"


def part_name(tags: dict[str, str]) -> str:
    """Return the short name of a MIG instance, partition, link or process, such as `3/1`.

    The name is the index of the GPU, and then the part's own number.
    """
    numbers = (tags.get(f"{kind}_id") for kind in ("gpu_instance", "partition", "link", "process"))
    name = f"{tags.get('index', '?')}/{next(filter(None, numbers), tags['id'])}"
    return name if (inner := tags.get("compute_instance_id", "0")) == "0" else f"{name}.{inner}"


def job_of(tags: dict[str, str]) -> str:
    """Return a note such as `(job 42)` that names the jobs on the tagged device, if it has any."""
    if "job_ids" in tags:
        return f"(jobs {tags['job_ids']})"
    return f"(job {tags['job_id']})" if "job_id" in tags and tags["entity"] != "job" else ""


def place(tags: dict[str, str]) -> str:
    """Return the host, device and job that these tags describe, such as `n7 gpu 3 (job 42)`."""
    return f"{subject(tags)} {job_of(tags)}".rstrip()


def content(record: Record) -> str:
    """Return what a record says: the message of an alert or event, or else its values."""
    tags, values = record.tags, record.values
    if record.kind == "alert":
        words = ["ALERT", values.get("state"), tags.get("severity"), tags.get("rule")]
    elif record.kind == "event":
        words = ["EVENT", tags.get("severity"), tags.get("event")]
    else:
        shown = {n: v for n, v in values.items() if n not in ("devices", "start_us")}
        pairs = [f"{name}={format_value(name, value)}" for name, value in shown.items()]
        if values.get("up") == 0:
            pairs.insert(0, "DOWN")
        return " ".join(pairs)
    action = "none" if is_resolved(record) else values.get("action", "none")
    advice = "" if action == "none" else f" (action: {action})"
    message = f"{values.get('message', '')} {job_of(tags)}".rstrip() + advice
    return f"{' '.join(str(word) for word in words if word)}: {message}"


def _colour(record: Record) -> str | None:
    """Return the escape sequence that colours the record's line, if it should stand out."""
    if record.values.get("up") == 0:
        return _COLOURS["critical"]
    if is_resolved(record):
        return _COLOURS["resolved"]
    return _COLOURS.get(record.tags.get("severity", ""))
