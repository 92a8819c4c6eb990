"""Turns the stamp of a line into a time, with what the log leaves unsaid supplied."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from gpustream.faults.kernel_log.prefix import Date, Prefix

_DAY_US = 86_400_000_000
_LAST_YEAR = 2261  # of those that a record can hold


@dataclass(frozen=True)
class Calendar:
    written_us: int
    """No line is later than this, which tells the year of a date that has none."""
    zone: tzinfo | None = None
    """None is this machine's."""
    boot_us: int | None = None
    year: int | None = None

    def time_us(self, prefix: Prefix) -> int | None:
        if prefix.epoch_us is not None:
            return prefix.epoch_us
        if prefix.date and (time_us := self._dated(prefix.date)) is not None:
            return time_us
        if prefix.uptime_us is None or self.boot_us is None:
            return None
        time_us = self.boot_us + prefix.uptime_us
        return time_us if time_us < 2**63 // 1000 else None

    def _dated(self, date: Date) -> int | None:
        if year := date.year or self.year:
            return self._in_year(date, year)
        latest_us = self.written_us + _DAY_US  # the zone may be wrong by that much
        latest = datetime.fromtimestamp(latest_us / 1e6, UTC).year
        times = (self._in_year(date, year) for year in range(latest, latest - 9, -1))
        return next((us for us in times if us is not None and us <= latest_us), None)

    def _in_year(self, date: Date, year: int) -> int | None:
        if not 1970 <= year <= _LAST_YEAR:
            return None
        try:
            zone = self.zone if date.offset is None else timezone(timedelta(seconds=date.offset))
            seconds = datetime(year, *date[1:6], tzinfo=zone).timestamp()
        except ValueError:
            return None
        return int(seconds) * 1_000_000 + date.microsecond if seconds >= 0 else None
