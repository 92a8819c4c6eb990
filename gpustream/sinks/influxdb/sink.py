"""Writes points to any version of InfluxDB.

InfluxDB 3 takes the APIs of versions 1 and 2, but there one bad line makes it refuse a whole
request. Its own API stores the good lines and names the others. So at the first refusal the sink
asks which version the server is, and a sink whose writes succeed never has to ask.
"""

import sys
from collections.abc import Awaitable
from dataclasses import replace
from importlib import import_module

import aiohttp
import anyio
from isal import igzip

from gpustream.component import Check
from gpustream.errors import GpustreamError, Unproven
from gpustream.net.http import Answer, cause
from gpustream.records import Record
from gpustream.sinks.base import Retry, Sink, Unavailable
from gpustream.sinks.influxdb.answers import WriteRefusal
from gpustream.sinks.influxdb.api import InfluxConnection, version_in
from gpustream.sinks.influxdb.batch import BatchWriter
from gpustream.sinks.influxdb.conflicts import KnownConflicts, mismatches
from gpustream.sinks.influxdb.options import InfluxOptions
from gpustream.wording import shorten

# This is a request's size before compression. InfluxDB 3 accepts 10 MiB, and 1.x accepts 25 MB.
# After gzip it also stays under the 1 MiB that nginx accepts.
_REQUEST_BYTES = 4 << 20
_LEAST_REQUEST_BYTES = 32 << 10


class InfluxDb(Sink):
    """This sink writes records to InfluxDB as line protocol."""

    options: InfluxOptions
    takes_compact = True
    ping_interval = 30.0

    def __init__(self, options: InfluxOptions) -> None:
        super().__init__(options)
        self._connection: InfluxConnection | None = None
        self._is_version_3: bool | None = None
        self._version_lock = anyio.Lock()
        self._request_bytes = _REQUEST_BYTES
        self._conflicts = KnownConflicts()
        self._fields: set[str] | None = None
        if options.bucket:  # The import takes half a second, which must not interrupt sampling.
            _import_client()

    def check(self, check: Check) -> None:
        self.options.check_tls(check)
        self._fields = check.fields

    async def probe(self, host: str) -> str:
        """Try an empty write, which InfluxDB authorises, and compare the types of the fields."""
        options = self.options
        self._connection = connection = InfluxConnection(replace(options, create_database=False))
        try:
            refusal = await self._post(b"")
            if refusal and not refusal.is_about_an_empty_write:
                if (
                    options.database
                    and options.create_database
                    and "database not f" in refusal.text
                ):
                    raise Unproven(
                        f"there is no database {options.database!r}; it is created if this user may"
                    )
                raise refusal.error()
            keys = await self._answer(connection.field_keys())
        finally:
            await self.close()
        verdict = f"it may write to {options.target!r}"
        found = mismatches(keys.body, self.kinds(), self._fields)
        if found is None:
            return f"{verdict}; the server does not show the types of its fields"
        if certain := [mismatch.description for mismatch in found if mismatch.is_in_every_shard]:
            raise GpustreamError(
                f"the server holds {shorten('; '.join(certain), 300)}, and would refuse such "
                "values; write to another database, or leave those fields out with `filter`"
            )
        if found:
            held = shorten("; ".join(mismatch.description for mismatch in found), 300)
            raise Unproven(f"{verdict}, but some shards hold {held}, and would refuse such values")
        return verdict

    async def open(self) -> None:
        self._connection, self._is_version_3 = InfluxConnection(self.options), None

    async def write(self, records: list[Record]) -> None:
        self._conflicts.forget_old()
        await BatchWriter(records, self._conflicts, self._post_points).write(self._request_bytes)

    async def ping(self) -> None:
        """Check the server with an empty write, which tests the credentials too.

        InfluxDB 3 logs each empty write as an error, so it gets a request for `/ping` instead.
        """
        assert self._connection
        if self._is_version_3:
            answer = await self._answer(self._connection.ping())
            refusal = None if answer.status == 200 else WriteRefusal(answer, self.options)
        elif (refusal := await self._post(b"")) and refusal.is_about_an_empty_write:
            await self._learn_version()
        if refusal and isinstance(error := refusal.error(), Retry):
            raise error

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    async def _post_points(self, body: bytes) -> WriteRefusal | None:
        """Send points, and return None if they were stored, or a refusal that is about them.

        Raise Retry for any other failure. This also switches to InfluxDB 3's API, or back, and
        lowers the request size, as the server's responses call for.
        """
        was_version_3 = self._is_version_3
        if not (refusal := await self._post(body)):
            return None
        if was_version_3 and refusal.status in (403, 404, 405):
            # A proxy in front of the server may let only the older paths through.
            self._is_version_3 = False
            return await self._post_points(body)
        if isinstance(error := refusal.error(), Retry):
            raise error
        if refusal.is_too_large:
            smaller = max(len(body) // 2, _LEAST_REQUEST_BYTES)
            self._request_bytes = min(self._request_bytes, smaller)
        elif not was_version_3 and await self._learn_version():
            return await self._post_points(body)
        if not refusal.names_a_cause_in_the_records:
            empty = await self._post(b"")
            if empty and empty.message == refusal.message:
                raise Unavailable(f"{refusal.message} (an empty write gets this answer too)")
        return refusal

    async def _learn_version(self) -> bool:
        """Ask for the server's version if that is unknown. Return whether to use InfluxDB 3's
        API."""
        assert self._connection
        async with self._version_lock:
            if self._is_version_3 is None:
                version = version_in(await self._answer(self._connection.ping()))
                # Its own API has no retention policies.
                self._is_version_3 = version.startswith("3.") and not self.options.retention_policy
        return bool(self._is_version_3)

    async def _post(self, body: bytes) -> WriteRefusal | None:
        """Compress and send one request. Return None if it succeeds, and otherwise the refusal."""
        assert self._connection
        encoding = "identity"
        if body and self.options.compression == "gzip":
            # zlib's quickest level takes five times as long, for much the same size.
            body, encoding = igzip.compress(body, compresslevel=1), "gzip"
        answer = await self._answer(
            self._connection.write(body, encoding, bool(self._is_version_3))
        )
        if answer.status == 204:
            return None
        if version_in(answer).startswith(("1.", "2.")):
            self._is_version_3 = False
        return WriteRefusal(answer, self.options)

    async def _answer(self, request: Awaitable[Answer]) -> Answer:
        """Await a request, and turn a network error into Unavailable or Retry."""
        try:
            return await request
        except (aiohttp.ClientError, OSError) as error:
            message = self.options.redact(f"{self.options.url}: {cause(error)}")
            no_connection = aiohttp.ClientConnectorError | aiohttp.ClientHttpProxyError
            raise (Unavailable if isinstance(error, no_connection) else Retry)(message) from None


def _import_client() -> None:
    """Import influxdb-client while hiding numpy from it.

    It would load numpy only for `Point`, which is not used here, at a cost of 7 MiB.
    """
    is_hidden = sys.modules.setdefault("numpy", None) is None  # type: ignore[arg-type]
    try:
        import_module("influxdb_client.client.influxdb_client_async")
    finally:
        if is_hidden:
            del sys.modules["numpy"]
