"""What the sinks that speak HTTP have in common."""

import re
from dataclasses import field
from typing import Annotated
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from gpustream.errors import Unproven
from gpustream.net import redaction
from gpustream.net.http import Answer, Credentials, HeaderText, cause
from gpustream.sinks.base import Rejected, Retry, SinkOptions, Unavailable
from gpustream.wording import printable_json, shorten

ABOUT_THE_RECORDS = (400, 413, 422)
# A 400 can be about the set-up, which can be put right, and not about the records.
ABOUT_TLS = r"HTTPS (server|port)|No required SSL"
_NO_CONNECTION = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
)
_ADVICE = {401: "check the credentials", 403: "check the credentials", 404: "check the url"}


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("a header's name has only letters, digits and hyphens")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise ValueError("gpustream sets this header itself")
    return name


class HttpOptions(SinkOptions, Credentials):
    pass


class PostOptions(HttpOptions):
    headers: dict[Annotated[str, _header_name], HeaderText] = field(default_factory=dict)
    """More headers for each request."""

    def secrets(self) -> list[str]:
        values = (value.reveal() for value in self.headers.values())
        return super().secrets() + [one for v in values for one in redaction.secrets_of_header(v)]


class Poster:
    """Posts JSON to one URL. It sets no deadline, and follows no redirect."""

    def __init__(self, url: str, options: PostOptions) -> None:
        self._url, self._options = url, options
        self._server = urlsplit(url).netloc
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: bytes) -> Answer:
        """Raises Rejected or Retry."""
        self._judge(answer := await self._request("POST", printable_json(body)))
        return answer

    async def probe(self) -> str:
        """Most servers answer only a POST in earnest, so only a 401 proves anything wrong."""
        if (answer := await self._request("HEAD", None)).status == 401:
            self._judge(answer)
        raise Unproven(f"{self._server} answers; only a post can prove the path and credentials")

    async def ping(self) -> None:
        """Raise if the server cannot be reached. Some hooks fire on any request for their path, so
        this asks for the server's root, and takes any answer."""
        try:
            await self._request("HEAD", None, is_for_root=True)
        except Unavailable:
            raise
        except Retry:
            pass  # a small server may hang up on a request that it does not expect, or ignore it

    async def _request(self, method: str, body: bytes | None, is_for_root: bool = False) -> Answer:
        session = self._session = self._session or self._connect()
        try:
            url = URL(self._url).origin() if is_for_root else _as_written(self._url)
            # A ping must tell a connection that cannot be made from an answer that does not come.
            seconds = 0.4 * (self._options.timeout or 10) if is_for_root else None
            timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
            async with session.request(
                method, url, data=body, allow_redirects=False, timeout=timeout
            ) as own:
                return Answer(own.status, own.headers, await own.content.read(4096))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            kind = Unavailable if isinstance(error, _NO_CONNECTION) else Retry
            raise kind(f"{self._server}: {self._options.redact(cause(error))}") from None

    def _judge(self, answer: Answer) -> None:
        if 200 <= answer.status < 300:
            return
        said = shorten(self._options.redact(answer.message()), 300)
        message = f"{self._server}: HTTP {answer.status}: {said}".removesuffix(": ")
        if answer.status in ABOUT_THE_RECORDS and not re.search(ABOUT_TLS, answer.message()[:300]):
            raise Rejected(message)
        advice = "redirects are not followed" if answer.status < 400 else _ADVICE.get(answer.status)
        kind = Unavailable if answer.status <= 401 or answer.status in (407, 429) else Retry
        raise kind(f"{message} ({advice})" if advice else message, answer.retry_after())

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _connect(self) -> aiohttp.ClientSession:
        options = self._options
        headers = {"content-type": "application/json"} | options.request_headers()
        headers |= {name.lower(): value.reveal() for name, value in options.headers.items()}
        # A connection kept between rare posts is often one that the server has just closed.
        return options.session(self._url, headers, keepalive=2)


def _as_written(url: str) -> URL:
    """aiohttp would decode an escape such as %2F, and a signature may cover the exact text."""
    is_encoded = re.fullmatch(r"(?:[A-Za-z0-9._~:/?#@!$&'()*+,;=\[\]-]|%[0-9A-Fa-f]{2})*", url)
    return URL(url, encoded=bool(is_encoded))
