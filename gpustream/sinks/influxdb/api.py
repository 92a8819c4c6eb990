"""InfluxDB's two write APIs. Neither sets a deadline: the delivery layer does."""

import logging
import re
import ssl
from typing import Protocol

import aiohttp

from gpustream.clients.http import Answer, open_session
from gpustream.sinks.influxdb.options import InfluxOptions

logger = logging.getLogger(__name__)


class Api(Protocol):
    async def post(self, body: bytes, encoding: str) -> Answer: ...
    async def close(self) -> None: ...


class Version1:
    """Through aiohttp, since influxdb-client knows only /api/v2/write."""

    def __init__(self, options: InfluxOptions, tls: ssl.SSLContext | None) -> None:
        self._options = options
        headers = (
            {"Authorization": "Basic " + options.basic_credentials()} if options.username else {}
        )
        self._session = open_session(tls, options.proxy, headers)

    async def post(self, body: bytes, encoding: str) -> Answer:
        options = self._options
        assert options.database
        query = {"db": options.database}
        if options.retention_policy:
            query["rp"] = options.retention_policy
        headers = {"Content-Encoding": encoding, "Content-Type": "text/plain; charset=utf-8"}
        answer = await self._request("/write", query, body, headers)
        if options.create_database and answer.status == 404 and b"database not f" in answer.body:
            name = re.sub(r'["\\]', r"\\\g<0>", options.database)
            created = await self._request("/query", {"q": f'CREATE DATABASE "{name}"'}, b"", {})
            if created.status == 200 and b'"error"' not in created.body:
                logger.info("%s: created the database %r", options.name, options.database)
                answer = await self._request("/write", query, body, headers)
        return answer

    async def _request(
        self, path: str, query: dict[str, str], body: bytes, headers: dict[str, str]
    ) -> Answer:
        async with self._session.post(
            self._options.url + path,
            params=query,
            data=body,
            headers=headers,
            allow_redirects=False,
        ) as response:
            return Answer(response.status, response.headers, await response.content.read(65536))

    async def close(self) -> None:
        await self._session.close()


class Version2:
    def __init__(self, options: InfluxOptions, tls: ssl.SSLContext | None) -> None:
        from influxdb_client import WriteService
        from influxdb_client.client.influxdb_client_async import InfluxDBClientAsync

        self._options = options
        self._client = InfluxDBClientAsync(
            options.url,
            token=options.token.reveal() if options.token else None,
            timeout=aiohttp.ClientTimeout(),
            # Left to itself it loads every system certificate, for plain HTTP too.
            ssl_context=tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            allow_redirects=False,
            client_session_type=lambda **_: open_session(tls, options.proxy),
        )
        # Below write_api, which hides the status of a 200 that stored nothing.
        self._service = WriteService(self._client.api_client)

    async def post(self, body: bytes, encoding: str) -> Answer:
        from influxdb_client.rest import ApiException

        try:
            _, status, headers = await self._service.post_write_async(
                self._options.org or "",
                self._options.bucket,
                body,
                precision="ns",
                content_encoding=encoding,
                _return_http_data_only=False,
            )
        except ApiException as error:
            text = error.body or b""
            body = text.encode() if isinstance(text, str) else text
            return Answer(error.status, error.headers or {}, body)
        return Answer(status, headers, b"")

    async def close(self) -> None:
        await self._client.close()
