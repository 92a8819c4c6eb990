"""Reads InfluxDB's refusals: which are about the set-up, and which records the others mean."""

import re
from typing import NamedTuple

import msgspec

from gpustream.net.http import Answer
from gpustream.records import Value
from gpustream.sinks.base import Rejected, Retry, Unavailable
from gpustream.sinks.http import ABOUT_THE_RECORDS, ABOUT_TLS
from gpustream.sinks.influxdb.options import InfluxOptions
from gpustream.wording import shorten

TYPES: dict[str, type[Value]] = {"float": float, "integer": int, "string": str}
"""By InfluxDB's names for them."""

# These come with the status of a bad record or of a passing fault, but only an operator can mend
# them. Each is matched with advice for that operator.
_ABOUT_THE_SET_UP = {
    ABOUT_TLS: "",
    "provide either orgID": "set `org`",
    "unsupported path": "check the url",
    "retention policy not found": "check `retention_policy`",
    "Authorization header was malformed": "check the credentials",
    "invalid character in database|db name |soft-deleted database": "choose another database",
    "exceed limit of \\d+ databases": "write to a database that exists, or delete one",
    "exceed number of tables": "delete tables that are not needed",
}
_ADVICE = {
    401: "check the credentials",
    403: "the credentials may not write here",
    404: "check the url and the bucket or database; InfluxDB before 1.8 needs `database`",
}
_EMPTY_WRITE = re.compile(r"incoming write was empty|writing requires points")
_ABOUT_A_POINT = re.compile(r"\b(pars|partial|conflict|line|field|point|column|tag)", re.IGNORECASE)
_TOO_LARGE = re.compile(r"max request size \(\d+ bytes\) exceeded")
_TOO_MANY_COLUMNS = re.compile(r"exceed number of (tag )?columns|exceed the field limit")
_DROPPED = re.compile(r".* dropped=(\d+)", re.DOTALL)
_TOO_OLD = re.compile(
    r"partial write: (?:points beyond retention policy dropped=(\d+)"
    r"|dropped (\d+) points outside retention policy)"
)
_CONFLICT_BEFORE_3 = re.compile(
    r'input field "(?P<field>[^"]+)" on measurement "(?P<measurement>\w+)" is type (?P<type>\w+)'
)
_CONFLICT_IN_3 = re.compile(
    r"invalid column type for column '(?P<field>.+)', expected \S+, "
    r"got iox::column_type::field::(?P<type>\w+)"
)


class BadLine(msgspec.Struct):
    """A line that InfluxDB 3 has refused."""

    line_number: int
    """It counts from 1."""
    error_message: str


class _ErrorOfVersion3(msgspec.Struct):
    error: str
    data: list[BadLine] | BadLine


class Conflict(NamedTuple):
    """A field that was sent with another type than the server holds for it."""

    field: str
    sent_as: type[Value]
    measurement: str | None
    """InfluxDB 3 names the line instead."""


def conflict_in(said: str) -> Conflict | None:
    match = _CONFLICT_BEFORE_3.search(said) or _CONFLICT_IN_3.search(said)
    if not match or match["type"] not in TYPES:
        return None
    return Conflict(match["field"], TYPES[match["type"]], match.groupdict().get("measurement"))


class Refusal:
    """Any answer to a write but 204."""

    def __init__(self, answer: Answer, options: InfluxOptions) -> None:
        self.status, self._answer, self._options = answer.status, answer, options
        self.bad_lines: list[BadLine] = []
        """If there are any, the server has stored all the other lines."""
        try:
            content = msgspec.json.decode(answer.body, type=_ErrorOfVersion3)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self.said = answer.message()
        else:
            named = content.data if isinstance(content.data, list) else [content.data]
            # One about the set-up decides what happens to the whole write, so it is the one told.
            reasons = dict.fromkeys(one.error_message for one in named)
            first = sorted(reasons, key=lambda reason: _set_up_advice(reason) is None)[:1]
            self.said = ": ".join([content.error, *first])
            if content.error.startswith("partial write"):
                self.bad_lines = named

    @property
    def message(self) -> str:
        said = shorten(self._options.redact(self.said), 300)
        return f"HTTP {self.status}: {said}".removesuffix(": ")

    @property
    def is_about_an_empty_write(self) -> bool:
        return self.status == 400 and bool(_EMPTY_WRITE.search(self.said))

    @property
    def names_a_cause_in_the_records(self) -> bool:
        return self.is_too_large or bool(_ABOUT_A_POINT.search(self.said))

    @property
    def is_too_large(self) -> bool:
        # Early releases of InfluxDB 3 answer this with 500.
        return self.status == 413 or bool(_TOO_LARGE.search(self.said))

    @property
    def hit_column_limit(self) -> bool:
        return all(_TOO_MANY_COLUMNS.search(one.error_message) for one in self.bad_lines)

    @property
    def dropped(self) -> int:
        """How many points 1.x or 2.x says that it dropped. It may have dropped more."""
        match = _DROPPED.match(self.said)
        return int(match[1]) if match and "partial write" in self.said else 0

    @property
    def too_old(self) -> int:
        """How many points were older than the retention, if that is all that went wrong."""
        match = _TOO_OLD.search(self.said)
        count = int(match[1] or match[2]) if match else 0
        return count if count == self.dropped else 0

    def error(self) -> Rejected | Retry:
        advice = _set_up_advice(self.said)
        if advice is None and (self.status in ABOUT_THE_RECORDS or self.is_too_large):
            return Rejected(self.message)
        message = f"{self.message} ({own})" if (own := advice or self._advice()) else self.message
        # A gateway or a firewall can give almost any status for the content of one record.
        is_about_the_server = advice or self.status <= 401 or self.status in (404, 407, 429)
        return (Unavailable if is_about_the_server else Retry)(message, self._answer.retry_after())

    def _advice(self) -> str | None:
        if self.status < 400:
            return "InfluxDB confirms a write with 204; is the url that of a proxy or login page?"
        if self.status == 404 and self._options.database:
            tried = ", which could not be created" if self._options.create_database else ""
            return f"check the url and the database{tried}"
        return _ADVICE.get(self.status)


def _set_up_advice(said: str) -> str | None:
    """Return None unless the server's text is about the set-up."""
    # What follows a quotation mark can be a record's own text, which may say anything.
    own_words = re.split(r"(?:parse|field|tag|column|measurement)[ =]['\"]", said, maxsplit=1)[0]
    return next((v for text, v in _ABOUT_THE_SET_UP.items() if re.search(text, own_words)), None)
