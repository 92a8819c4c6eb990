"""Makes the HTTP requests to InfluxDB: writes through any of its three APIs, and two queries.

No deadline is set here, because the pipeline sets one for each call to the sink.
"""

import logging
import re
import ssl
from urllib.parse import urlencode

import aiohttp
import msgspec

from gpustream.net.http import Answer, is_https, open_session
from gpustream.sinks.influxdb.options import InfluxOptions

logger = logging.getLogger(__name__)

# Early releases of InfluxDB 3 quote every refused line in full.
_LONGEST_ANSWER = 32 << 20
_WRITE_HEADERS = {"Content-Type": "text/plain; charset=utf-8", "Accept": "application/json"}


class _Ping(msgspec.Struct):
    """This is the body of InfluxDB 3's response to `/ping`."""

    version: str


class InfluxConnection:
    """This is a connection to one InfluxDB server. It returns responses without judging them."""

    def __init__(self, options: InfluxOptions) -> None:
        self._options = options
        self._tls = options.tls.context() if is_https(options.url) else None
        self._version_2 = _Version2Client(options, self._tls) if options.bucket else None
        self._session: aiohttp.ClientSession | None = None

    async def write(self, body: bytes, encoding: str, as_version_3: bool) -> Answer:
        """Send line protocol through the API that the options select, or through InfluxDB 3's.

        In InfluxDB 1.x a missing database is created, if the options allow that, and the write is
        repeated.
        """
        options = self._options
        headers = {"Content-Encoding": encoding, "Content-Type": "text/plain; charset=utf-8"}
        if as_version_3:
            query = {"db": options.target, "precision": "nanosecond", "accept_partial": "true"}
            return await self._request("POST", "/api/v3/write_lp", query, body, headers)
        if self._version_2:
            return await self._version_2.post(body, encoding)
        # This goes through aiohttp, since influxdb-client knows only /api/v2/write.
        query = {"db": options.target}
        if options.retention_policy:
            query["rp"] = options.retention_policy
        answer = await self._request("POST", "/write", query, body, headers)
        if options.create_database and answer.status == 404 and b"database not f" in answer.body:
            statement = f"CREATE DATABASE {_quoted(options.target)}"
            created = await self._request("POST", "/query", {"q": statement}, b"")
            if created.status == 200 and b'"error"' not in created.body:
                logger.info("%s: created the database %r", options.name, options.database)
                answer = await self._request("POST", "/write", query, body, headers)
        return answer

    async def ping(self) -> Answer:
        """Request `/ping`, whose response gives the server's version."""
        return await self._request("GET", "/ping")

    async def field_keys(self) -> Answer:
        """Ask for the types of the fields in gpustream's measurements. Every version takes this."""
        policy = self._options.retention_policy
        statement = f"SHOW FIELD KEYS FROM {_quoted(policy) + '.' if policy else ''}/^gpu(_|$)/"
        return await self._request("GET", "/query", {"db": self._options.target, "q": statement})

    async def _request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> Answer:
        """Make one request through aiohttp, and return the response whatever its status."""
        session = self._session = self._session or self._open_session()
        url = self._options.url + path
        async with session.request(
            method, url, params=query, data=body, headers=headers, allow_redirects=False
        ) as response:
            content = bytearray()
            while chunk := await response.content.read(_LONGEST_ANSWER - len(content)):
                content += chunk
            return Answer(response.status, response.headers, bytes(content))

    def _open_session(self) -> aiohttp.ClientSession:
        options, headers = self._options, {}
        if options.token:
            headers["Authorization"] = "Token " + options.token.reveal()
        elif options.username:
            headers["Authorization"] = "Basic " + options.basic_credentials()
        return open_session(self._tls, options.proxy, headers)

    async def close(self) -> None:
        """Close every session that has been opened."""
        try:
            if self._version_2:
                await self._version_2.close()
        finally:
            if self._session:
                await self._session.close()


def version_in(answer: Answer) -> str:
    """Return the server's version, such as `3.4.2`, or nothing if the answer does not give it."""
    if header := answer.headers.get("X-Influxdb-Version"):
        return header.removeprefix("v")
    try:  # InfluxDB 3.0 has it only in the body of its answer to /ping.
        return msgspec.json.decode(answer.body, type=_Ping).version
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return ""


def _quoted(name: str) -> str:
    """Return a name as a quoted identifier of InfluxQL."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", name) + '"'


class _Version2Client:
    """This writes to `/api/v2/write` through the official client, influxdb-client."""

    def __init__(self, options: InfluxOptions, tls: ssl.SSLContext | None) -> None:
        from influxdb_client.client.influxdb_client_async import InfluxDBClientAsync

        self._client = InfluxDBClientAsync(
            options.url,
            token=options.token.reveal() if options.token else None,
            timeout=aiohttp.ClientTimeout(),
            # Left to itself it loads every system certificate, for plain HTTP too.
            ssl_context=tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            allow_redirects=False,
            client_session_type=lambda **_: open_session(tls, options.proxy),
        )
        query = {"org": options.org or "", "bucket": options.bucket, "precision": "ns"}
        self._url = f"{options.url}/api/v2/write?{urlencode(query)}"

    async def post(self, body: bytes, encoding: str) -> Answer:
        """Send line protocol, and return the response whatever its status."""
        from influxdb_client.rest import ApiException

        # This uses the client's transport. Its write_api hides the status of a 200 that stored
        # nothing, and its WriteService checks the same arguments again at each write.
        client = self._client.api_client
        headers = client.default_headers | _WRITE_HEADERS | {"Content-Encoding": encoding}
        try:
            answer = await client.rest_client.request("POST", self._url, None, headers, body)
        except ApiException as error:
            text = error.body or b""
            body = text.encode() if isinstance(text, str) else text
            return Answer(error.status, error.headers or {}, body)
        return Answer(answer.status, answer.getheaders(), b"")

    async def close(self) -> None:
        """Close the client's session."""
        await self._client.close()
