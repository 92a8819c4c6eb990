"""Turns a line's timestamp into a Unix time, filling in a missing year, zone or boot time."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from gpustream.faults.kernel_log.prefix import LogDate, Prefix

_DAY_US = 86_400_000_000
_LAST_YEAR = 2261  # This is the last year that a record's time can hold.


@dataclass(frozen=True)
class Calendar:
    """This holds what is needed to date the lines of one log."""

    written_us: int
    """No line is later than this time, which settles the year of a date that has none."""
    zone: tzinfo | None = None
    """This is the zone of times that state none. None means this machine's zone."""
    boot_us: int | None = None
    """This is when the machine booted, for lines that give only the time since then."""
    year: int | None = None
    """This is the year of every date that has none, if the user has given one."""

    def time_us(self, prefix: Prefix) -> int | None:
        """Return a line's time in microseconds since 1970, or None if it cannot be dated."""
        if prefix.epoch_us is not None:
            return prefix.epoch_us
        if prefix.date and (time_us := self._dated(prefix.date)) is not None:
            return time_us
        if prefix.uptime_us is None or self.boot_us is None:
            return None
        time_us = self.boot_us + prefix.uptime_us
        return time_us if time_us < 2**63 // 1000 else None

    def _dated(self, date: LogDate) -> int | None:
        """Return a date's time. With no year, use the latest that `written_us` allows."""
        if year := date.year or self.year:
            return self._in_year(date, year)
        latest_us = self.written_us + _DAY_US  # The zone may be wrong by up to a day.
        latest = datetime.fromtimestamp(latest_us / 1e6, UTC).year
        times = (self._in_year(date, year) for year in range(latest, latest - 9, -1))
        return next((us for us in times if us is not None and us <= latest_us), None)

    def _in_year(self, date: LogDate, year: int) -> int | None:
        """Return a date's time in this year, or None if the year has no such date."""
        if not 1970 <= year <= _LAST_YEAR:
            return None
        try:
            zone = self.zone if date.offset is None else timezone(timedelta(seconds=date.offset))
            seconds = datetime(year, *date[1:6], tzinfo=zone).timestamp()
        except ValueError:
            return None
        return int(seconds) * 1_000_000 + date.microsecond if seconds >= 0 else None
