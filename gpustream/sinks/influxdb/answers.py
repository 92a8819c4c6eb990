"""Interprets InfluxDB's error responses.

An error about the set-up, such as a missing bucket, makes the records wait. An error about the
records gets them rejected. The status code alone does not tell the two apart, so the text is read.
"""

import re
from typing import NamedTuple

import msgspec

from gpustream.net.http import Answer
from gpustream.records import Value
from gpustream.sinks.base import Rejected, Retry, Unavailable
from gpustream.sinks.http import BAD_RECORD_STATUSES, TLS_MISMATCH
from gpustream.sinks.influxdb.options import InfluxOptions
from gpustream.wording import shorten

TYPES: dict[str, type[Value]] = {"float": float, "integer": int, "string": str}
"""This maps InfluxDB's names for the types of fields to Python's types."""

# These come with the status of a bad record or of a passing fault, but only an operator can fix
# them. Each pattern has the advice for that operator.
_SET_UP_ERRORS = {
    TLS_MISMATCH: "",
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
    """This describes a line that InfluxDB 3 has refused."""

    line_number: int
    """The request's first line has the number 1."""
    error_message: str


class _ErrorOfVersion3(msgspec.Struct):
    """This is the body of an error from InfluxDB 3."""

    error: str
    data: list[BadLine] | BadLine


class Conflict(NamedTuple):
    """This names a field that was sent with a different type than the server holds for it."""

    field: str
    sent_as: type[Value]
    measurement: str | None
    """This is None for InfluxDB 3, which names the line instead."""


def conflict_in(text: str) -> Conflict | None:
    """Return the type conflict that an error's text reports, if it reports one."""
    match = _CONFLICT_BEFORE_3.search(text) or _CONFLICT_IN_3.search(text)
    if not match or match["type"] not in TYPES:
        return None
    return Conflict(match["field"], TYPES[match["type"]], match.groupdict().get("measurement"))


class WriteRefusal:
    """This interprets the response to a write that did not succeed: any status but 204."""

    def __init__(self, answer: Answer, options: InfluxOptions) -> None:
        self.status, self._answer, self._options = answer.status, answer, options
        self.bad_lines: list[BadLine] = []
        """InfluxDB 3 has refused these lines. If there are any, it has stored all the others."""
        try:
            content = msgspec.json.decode(answer.body, type=_ErrorOfVersion3)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self.text = answer.message()
        else:
            named = content.data if isinstance(content.data, list) else [content.data]
            # A reason that is about the set-up decides the fate of the whole write, so it is shown.
            reasons = dict.fromkeys(bad_line.error_message for bad_line in named)
            first = sorted(reasons, key=lambda reason: _set_up_advice(reason) is None)[:1]
            self.text = ": ".join([content.error, *first])
            if content.error.startswith("partial write"):
                self.bad_lines = named

    @property
    def message(self) -> str:
        """This is the status and the server's text, shortened and with any secrets masked."""
        text = shorten(self._options.redact(self.text), 300)
        return f"HTTP {self.status}: {text}".removesuffix(": ")

    @property
    def is_about_an_empty_write(self) -> bool:
        """This is true if the server's only objection is that the request had no points."""
        return self.status == 400 and bool(_EMPTY_WRITE.search(self.text))

    @property
    def names_a_cause_in_the_records(self) -> bool:
        """This is true if the server blames the request's size, or something in a point."""
        return self.is_too_large or bool(_ABOUT_A_POINT.search(self.text))

    @property
    def is_too_large(self) -> bool:
        """This is true if the request was over the server's size limit."""
        # Early releases of InfluxDB 3 answer this with 500.
        return self.status == 413 or bool(_TOO_LARGE.search(self.text))

    @property
    def hit_column_limit(self) -> bool:
        """This is true if every bad line was refused because its table has too many columns."""
        return all(_TOO_MANY_COLUMNS.search(bad_line.error_message) for bad_line in self.bad_lines)

    @property
    def dropped(self) -> int:
        """InfluxDB 1.x or 2.x says that it dropped this many points. It may have dropped more."""
        match = _DROPPED.match(self.text)
        return int(match[1]) if match and "partial write" in self.text else 0

    @property
    def too_old(self) -> int:
        """This many points were older than the retention. It is 0 if anything else went wrong."""
        match = _TOO_OLD.search(self.text)
        count = int(match[1] or match[2]) if match else 0
        return count if count == self.dropped else 0

    def error(self) -> Rejected | Retry:
        """Return the exception that tells the pipeline what to do about this response."""
        advice = _set_up_advice(self.text)
        if advice is None and (self.status in BAD_RECORD_STATUSES or self.is_too_large):
            return Rejected(self.message)
        hint = advice or self._advice()
        message = f"{self.message} ({hint})" if hint else self.message
        # A gateway or a firewall can give almost any status for the content of one record.
        is_about_the_server = advice or self.status <= 401 or self.status in (404, 407, 429)
        return (Unavailable if is_about_the_server else Retry)(message, self._answer.retry_after())

    def _advice(self) -> str | None:
        """Return what the operator should check, judging by the status alone."""
        if self.status < 400:
            return "InfluxDB confirms a write with 204; is the url that of a proxy or login page?"
        if self.status == 404 and self._options.database:
            tried = ", which could not be created" if self._options.create_database else ""
            return f"check the url and the database{tried}"
        return _ADVICE.get(self.status)


def _set_up_advice(text: str) -> str | None:
    """Return advice, which may be empty, if the error is about the set-up, and otherwise None."""
    # What follows a quotation mark can be a record's own text, which may say anything.
    server_words = re.split(r"(?:parse|field|tag|column|measurement)[ =]['\"]", text, maxsplit=1)[0]
    for pattern, advice in _SET_UP_ERRORS.items():
        if re.search(pattern, server_words):
            return advice
    return None
