"""Writes points, and tells the answers that can heal from those that cannot."""

import gzip
import re
import time
from email.utils import parsedate_to_datetime
from importlib import import_module

import aiohttp
import msgspec

from gpustream.component import Check
from gpustream.errors import describe
from gpustream.formats import line
from gpustream.records import Record
from gpustream.sinks.base import Rejected, Retry, Sink
from gpustream.sinks.influxdb.api import Answer, Api, Version1, Version2
from gpustream.sinks.influxdb.options import InfluxOptions
from gpustream.sinks.tls import TlsOptions
from gpustream.wording import shorten

_ABOUT_THE_RECORDS = (400, 413, 422)
# These 400s are about the set-up, which can be put right, and not about the records.
_ABOUT_THE_SET_UP = re.compile(
    r"HTTPS (server|port)|provide either orgID|No required SSL|unsupported path"
)
_ADVICE = {
    401: "check the credentials",
    403: "the credentials may not write here",
    404: "check the url and the bucket or database; InfluxDB before 1.8 needs `database`",
}


class InfluxDb(Sink):
    options: InfluxOptions

    def __init__(self, options: InfluxOptions) -> None:
        super().__init__(options)
        self._api: Api | None = None
        if options.bucket:  # half a second, better spent before sampling starts
            import_module("influxdb_client.client.influxdb_client_async")

    def check(self, check: Check) -> None:
        if self.options.tls != TlsOptions():
            self.options.tls.check(check)

    async def open(self) -> None:
        options = self.options
        tls = options.tls.context() if options.is_https else None
        self._api = Version2(options, tls) if options.bucket else Version1(options, tls)

    async def write(self, records: list[Record]) -> None:
        assert self._api
        body = line.encode_lines(records)
        if body.count(b"\n") < len(records):
            raise Rejected("line protocol can hold none of a record's values")
        encoding = "identity"
        if self.options.compression == "gzip":
            # Level 9 would take twelve times as long to save another fifth.
            body, encoding = gzip.compress(body, compresslevel=1), "gzip"
        try:
            answer = await self._api.post(body, encoding)
        except (aiohttp.ClientError, OSError) as error:
            raise Retry(self._redact(f"{self.options.url}: {_cause(error)}")) from None
        if answer.status != 204:
            raise self._refusal(answer)

    async def close(self) -> None:
        api, self._api = self._api, None
        if api:
            await api.close()

    def _refusal(self, answer: Answer) -> Exception:
        said = shorten(self._redact(_server_message(answer.body)), 300)
        message = f"HTTP {answer.status}: {said}".removesuffix(": ")
        if answer.status in _ABOUT_THE_RECORDS and not _ABOUT_THE_SET_UP.search(said):
            return Rejected(message)
        advice = _ADVICE.get(answer.status)
        if answer.status < 400:
            advice = "InfluxDB confirms a write with 204; is the url that of a proxy or login page?"
        after = _retry_after(answer.headers.get("Retry-After", ""))
        return Retry(f"{message} ({advice})" if advice else message, after)

    def _redact(self, text: str) -> str:
        """A server or proxy may quote the request."""
        options = self.options
        for secret in filter(None, (options.token, options.password)):
            text = text.replace(secret.reveal(), "<secret>")
        return text.replace(options.basic_credentials(), "<secret>") if options.password else text


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        return describe(error.os_error)
    return describe(error)


def _server_message(body: bytes) -> str:
    try:
        content = msgspec.json.decode(body)
        return str(content.get("message") or content["error"])
    except (msgspec.DecodeError, AttributeError, KeyError, UnicodeDecodeError, RecursionError):
        return " ".join(body.decode(errors="replace").split())


def _retry_after(header: str) -> float:
    try:
        if header.strip().isdecimal():
            return float(header)
        return parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return 0.0
