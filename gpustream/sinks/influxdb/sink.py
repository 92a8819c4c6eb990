"""Writes points, and tells the answers that can heal from those that cannot."""

import re
import sys
from dataclasses import replace
from importlib import import_module

import aiohttp
from isal import igzip

from gpustream.clients.http import Answer, cause, is_https
from gpustream.component import Check
from gpustream.errors import Unproven
from gpustream.formats import line
from gpustream.records import Record
from gpustream.sinks.base import Rejected, Retry, Sink
from gpustream.sinks.http import ABOUT_THE_RECORDS, ABOUT_TLS
from gpustream.sinks.influxdb.api import Api, Version1, Version2
from gpustream.sinks.influxdb.options import InfluxOptions
from gpustream.wording import shorten

_ABOUT_THE_SET_UP = re.compile(f"{ABOUT_TLS}|provide either orgID|unsupported path")
_ADVICE = {
    401: "check the credentials",
    403: "the credentials may not write here",
    404: "check the url and the bucket or database; InfluxDB before 1.8 needs `database`",
}


class InfluxDb(Sink):
    options: InfluxOptions
    takes_compact = True

    def __init__(self, options: InfluxOptions) -> None:
        super().__init__(options)
        self._api: Api | None = None
        if options.bucket:  # half a second, better spent before sampling starts
            _import_client()

    def check(self, check: Check) -> None:
        self.options.check_tls(check)

    async def probe(self, host: str) -> str:
        """With an empty write, which InfluxDB authorises before it finds no points in it."""
        options = self.options
        self._api = _connect(replace(options, create_database=False))
        try:
            answer = await self._post(b"", "identity")
        finally:
            await self.close()
        if options.database and options.create_database and b"database not f" in answer.body:
            raise Unproven(
                f"there is no database {options.database!r}; it is created if this user may"
            )
        if answer.status != 204 and isinstance(refusal := self._refusal(answer), Retry):
            raise refusal
        return f"it may write to {options.bucket or options.database!r}"

    async def open(self) -> None:
        self._api = _connect(self.options)

    async def write(self, records: list[Record]) -> None:
        if not all(points := list(map(line.encode, records))):
            raise Rejected("line protocol can hold none of a record's values")
        body, encoding = b"\n".join([*points, b""]), "identity"
        if self.options.compression == "gzip":
            # zlib's quickest level takes five times as long, for much the same size.
            body, encoding = igzip.compress(body, compresslevel=1), "gzip"
        if (answer := await self._post(body, encoding)).status != 204:
            raise self._refusal(answer)

    async def close(self) -> None:
        api, self._api = self._api, None
        if api:
            await api.close()

    async def _post(self, body: bytes, encoding: str) -> Answer:
        assert self._api
        try:
            return await self._api.post(body, encoding)
        except (aiohttp.ClientError, OSError) as error:
            raise Retry(self.options.redact(f"{self.options.url}: {cause(error)}")) from None

    def _refusal(self, answer: Answer) -> Exception:
        said = shorten(self.options.redact(answer.message()), 300)
        message = f"HTTP {answer.status}: {said}".removesuffix(": ")
        if answer.status in ABOUT_THE_RECORDS and not _ABOUT_THE_SET_UP.search(said):
            return Rejected(message)
        advice = _ADVICE.get(answer.status)
        if answer.status == 404 and self.options.database:
            tried = ", which could not be created" if self.options.create_database else ""
            advice = f"check the url and the database{tried}"
        if answer.status < 400:
            advice = "InfluxDB confirms a write with 204; is the url that of a proxy or login page?"
        return Retry(f"{message} ({advice})" if advice else message, answer.retry_after())


def _connect(options: InfluxOptions) -> Api:
    tls = options.tls.context() if is_https(options.url) else None
    return Version2(options, tls) if options.bucket else Version1(options, tls)


def _import_client() -> None:
    """Without numpy, which it would load for `Point` alone, at a cost of 7 MiB."""
    is_hidden = sys.modules.setdefault("numpy", None) is None  # type: ignore[arg-type]
    try:
        import_module("influxdb_client.client.influxdb_client_async")
    finally:
        if is_hidden:
            del sys.modules["numpy"]
