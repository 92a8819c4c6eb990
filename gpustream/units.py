"""Parses and formats durations, sizes and times as people write them.

Error messages leave out the bad value, because it may have come from a secret. The caller can add
the value if it is safe to show.
"""

import re
import time
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_TERM = re.compile(rf"({_NUMBER})\s*([^\W\d]+)\s*")
_SECONDS = {
    name: Decimal(seconds)
    for seconds, names in {
        "0.000001": "us \N{MICRO SIGN}s",
        "0.001": "ms msec",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hour hours",
        "86400": "d day days",
    }.items()
    for name in names.split()
}
_BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_LONGEST = 3650 * 86400
_OFFSET = re.compile(r"(?:UTC|GMT)?([+-])(\d\d?)(?::?([0-5]\d))?", re.ASCII)


def parse_duration(text: str) -> float:
    """Return the seconds in a text such as `100ms`, `1.5s` or `1h30m`, or raise ValueError."""
    text = text.strip()
    if text == "0":
        return 0.0
    if re.fullmatch(_NUMBER, text):
        raise ValueError("a duration needs a unit, as in 100ms, 30s, 5m or 1h")
    total, position = Decimal(0), 0
    while position < len(text) or not position:
        term = _TERM.match(text, position)
        if not term or term[2].lower() not in _SECONDS:
            raise ValueError("expected a duration, such as 100ms, 30s, 5m or 1h30m")
        total += Decimal(term[1]) * _SECONDS[term[2].lower()]
        position = term.end()
    if total > _LONGEST:
        raise ValueError("a duration can be at most 3650d")
    return float(total)


def parse_size(text: str) -> int:
    """Return the bytes in a text such as `500kB` or `64MiB`, or raise ValueError."""
    term = _TERM.fullmatch(text.strip())
    if not term or term[2].lower() not in _BYTES:
        raise ValueError("expected a size with a unit, such as 500kB, 64MiB or 1GiB")
    return int(Decimal(term[1]) * _BYTES[term[2].lower()])


def parse_zone(text: str) -> tzinfo:
    """Return the time zone for `UTC`, a name like `Europe/Oslo` or an offset like `+02:00`."""
    if text.upper() in ("UTC", "GMT", "Z"):
        return UTC
    from zoneinfo import ZoneInfo  # An agent seldom needs this, and is smaller without it.

    try:
        if offset := _OFFSET.fullmatch(text):
            east = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
            return timezone(east if offset[1] == "+" else -east)
        return ZoneInfo(text)
    except (ValueError, LookupError, OSError):
        raise ValueError("expected a time zone such as UTC, Europe/Oslo or +02:00") from None


def parse_moment(text: str) -> datetime:
    """Parse an ISO 8601 time, or seconds since 1970. An ISO time with no zone stays without one."""
    text = text.strip().removeprefix("@")
    try:
        if re.fullmatch(r"[0-9]{9,10}(\.[0-9]*)?|0", text):
            moment = datetime.fromtimestamp(float(text), UTC)
        else:
            moment = datetime.fromisoformat(text.replace(" UTC", "Z"))
        if 1970 <= moment.year < 2200:
            return moment
    except ValueError:
        pass
    raise ValueError("expected a time such as '2025-03-28 15:02:27', or seconds since 1970")


def parse_past(text: str) -> float | datetime:
    """Parse a time in the past, given as how long ago (`10m`) or as a moment.

    The result is a number of seconds for the first form, and a datetime for the second.
    """
    try:
        return 0.0 if text.strip().lower() == "now" else parse_duration(text.removesuffix(" ago"))
    except ValueError:
        try:
            return parse_moment(text)
        except ValueError:
            raise ValueError(
                "expected how long ago, such as 10m, or a time: '2025-03-28 15:02'"
            ) from None


def past_time_us(moment: float | datetime) -> int:
    """Return the time that a result of `parse_past` means. A time with no zone is local."""
    seconds = moment.timestamp() if isinstance(moment, datetime) else time.time() - moment
    return max(0, microseconds(seconds))


def format_elapsed(seconds: float) -> str:
    """Format how long something has taken, as in `12.5s`, `3m07s` or `26h40m`."""
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def format_energy(joules: float) -> str:
    """Format energy in Wh or kWh."""
    watt_hours = joules / 3600
    if watt_hours >= 1000:
        return f"{watt_hours / 1000:,.2f} kWh"
    return f"{watt_hours:.1f} Wh" if watt_hours >= 10 else f"{watt_hours:.3f} Wh"


def format_duration(seconds: float) -> str:
    """Format seconds exactly, in the largest unit that divides them, as in `90s` or `2h`."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size and seconds % size == 0:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds * 1000:.12g}ms" if 0 < seconds < 1 else f"{seconds:.12g}s"


def format_span(seconds: float) -> str:
    """Format seconds roughly, for a message. For example, 7,300 seconds become `2h`."""
    unit = next((size for size in (86400, 3600, 60) if seconds >= 2 * size), 0)
    return format_duration(round(seconds / unit) * unit if unit else float(f"{seconds:.3g}"))


def format_size(size: float) -> str:
    """Format a number of bytes in a binary unit, as in `1.5MiB`."""
    for unit, power in (("TiB", 4), ("GiB", 3), ("MiB", 2), ("KiB", 1)):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:.1f}".removesuffix(".0") + unit
    return f"{size:.0f}B"


def microseconds(seconds: float) -> int:
    """Convert seconds to whole microseconds."""
    return round(seconds * 1_000_000)
