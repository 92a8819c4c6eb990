"""Parses the times in a log, in the many forms that tools and spreadsheets give them."""

import re
from datetime import UTC, datetime, timedelta, tzinfo

from gpustream.formats.jsonl import BadRecord
from gpustream.recordings.table import Unusable
from gpustream.wording import shorten

_CLOCK = r"[T ]\s*(\d\d?):(\d\d):(\d\d)(?:[.,](\d{1,9}))?\s*(Z|UTC|[+-]\d\d:?\d\d)?"
_YEAR_FIRST = re.compile(r"(\d{4})[-/.]?(\d\d?)[-/.]?(\d\d?)" + _CLOCK, re.ASCII | re.I)
_DAY_FIRST = re.compile(r"(\d\d?)\.(\d\d?)\.(\d{4})" + _CLOCK, re.ASCII | re.I)
# This is a count of seconds, milliseconds, microseconds or nanoseconds since 1970.
_SECONDS = re.compile(r"(\d{10})(?:[.,](\d{1,9})|((?:\d{3}){1,3}))?", re.ASCII)
_MANGLED = {
    r"\d\d?[-/]\d\d?[-/]\d{2,4}\b.*": "does not tell the day from the month",
    r"\d\d?:\d\d([.,]\d+)?|.* \d\d?:\d\d( ?[AP]M)?|\d{5}[.,]\d+": "has lost its date or seconds",
}
_YEAR_2200_SECONDS = 7_258_118_400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Times:
    """This parses a log's times in order, since the last one settles an ambiguous local time."""

    def __init__(self, zone: tzinfo | None) -> None:
        self._zone = zone
        self._last_us: int | None = None

    def parse(self, text: str) -> int:
        """Return a time in microseconds since 1970, or raise BadRecord or Unusable."""
        if found := _SECONDS.fullmatch(text):
            if int(found[1]) >= _YEAR_2200_SECONDS:
                raise self._error_for(text)
            self._last_us = int(found[1]) * 10**6 + _fraction_us(found[2] or found[3])
            return self._last_us
        if not (found := _YEAR_FIRST.fullmatch(text) or _DAY_FIRST.fullmatch(text)):
            raise self._error_for(text)
        date = found.group(1, 2, 3) if found.re is _YEAR_FIRST else found.group(3, 2, 1)
        try:
            year, month, day, hour, minute, second = map(int, (*date, *found.groups()[3:6]))
            moment = datetime(year, month, day, hour, minute, second, tzinfo=self._zone)
            if found[8]:
                offset = "Z" if found[8].isalpha() else found[8]
                moment = datetime.fromisoformat(f"{moment:%Y-%m-%dT%H:%M:%S}{offset}")
            if year >= 2200 or _epoch_us(moment) < 0:
                raise ValueError
        except (ValueError, OverflowError):
            raise self._error_for(text) from None
        time_us = _epoch_us(moment) + _fraction_us(found[7])
        # When summer time ends, an hour comes twice. A time that goes back is in the second one.
        if self._last_us is not None and time_us < self._last_us - 2_000_000:
            time_us = _epoch_us(moment.replace(fold=1)) + _fraction_us(found[7])
        self._last_us = time_us
        return time_us

    def _error_for(self, text: str) -> Exception:
        """Return the error for a bad time.

        If the log's first time shows damage by a spreadsheet, the whole file is unusable.
        """
        shown = repr(shorten(text, 40))
        for pattern, fault in _MANGLED.items():
            if self._last_us is None and re.fullmatch(pattern, text):
                advice = "if a spreadsheet saved it, format that column as yyyy-mm-dd hh:mm:ss.000"
                return Unusable(f"the time {shown} {fault}; {advice}")
        return BadRecord(f"{shown} is not a time such as 2025/03/28 15:02:27.500")


def _epoch_us(moment: datetime) -> int:
    return (moment.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1)


def _fraction_us(digits: str | None) -> int:
    return int((digits or "").ljust(6, "0")[:6])
