"""Provides what the HTTP sinks share: their options, and a client that posts."""

import re
from collections.abc import Mapping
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

BAD_RECORD_STATUSES = (400, 413, 422)
# A 400 with this text is about the TLS set-up, which an operator can correct, so the records wait.
TLS_MISMATCH = r"HTTPS (server|port)|No required SSL"
_NO_CONNECTION = (
    aiohttp.ClientConnectorError,
    aiohttp.ClientHttpProxyError,
    aiohttp.ConnectionTimeoutError,
)
_SET_UP_STATUSES = (401, 403, 404, 405, 407, 415)
_ANSWER_BYTES = 4096
_ADVICE = {401: "check the credentials", 403: "check the credentials", 404: "check the url"}


def _header_name(name: str) -> str:
    """Check that a user may set a header of this name."""
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("a header's name has only letters, digits and hyphens")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise ValueError("gpustream sets this header itself")
    return name


class HttpOptions(SinkOptions, Credentials):
    """This is the base class of the options of sinks that speak HTTP."""


class PostOptions(HttpOptions):
    """These are the options of a sink that sends its records through a `Poster`."""

    headers: dict[Annotated[str, _header_name], HeaderText] = field(default_factory=dict)
    """More headers to send with each request."""

    def secrets(self) -> list[str]:
        secrets = super().secrets()
        for value in self.headers.values():
            secrets += redaction.secrets_of_header(value.reveal())
        return secrets


def is_about_set_up(answer: Answer) -> bool:
    """Return whether a refusal is of the address, the credentials or TLS, and not of the data.

    An operator can correct those, so the records wait, even where a protocol says to drop them.
    """
    is_tls = answer.status == 400 and re.search(TLS_MISMATCH, answer.message()[:300])
    return bool(is_tls) or 300 <= answer.status < 400 or answer.status in _SET_UP_STATUSES


class Poster:
    """This posts to one URL, and turns each failure into the exception that a sink raises.

    It follows no redirect, and leaves the deadline of a post to the pipeline.
    """

    def __init__(
        self,
        url: str,
        options: PostOptions,
        content_type: str = "application/json",
        protocol_headers: Mapping[str, str] | None = None,
    ) -> None:
        """`protocol_headers` are sent whatever the user's `headers` say."""
        self._protocol_headers = protocol_headers or {}
        self._url, self._options, self._content_type = url, options, content_type
        self._server = urlsplit(url).netloc
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: bytes, reads_whole_answer: bool = False) -> Answer:
        """Post a body and return the 2xx answer. Otherwise raise Rejected, Unavailable or Retry.

        The answer's body is whatever came first, or with `reads_whole_answer`, its first 4 KiB.
        """
        answer = await self._request("POST", printable_json(body), is_whole=reads_whole_answer)
        self._raise_for_status(answer)
        return answer

    async def send(self, body: bytes) -> Answer:
        """Post a body as it is, and return the answer, whatever its status."""
        answer = await self._request("POST", body, is_whole=True)
        # A sign-in page in front of a server answers 200 too, and has stored nothing.
        if answer.status < 300 and re.match(rb"\s*<(!doctype|html)", answer.body, re.IGNORECASE):
            raise Unavailable(f"{self._server} answers with a web page; check the url")
        return answer

    def explain(self, answer: Answer, said: str | None = None) -> str:
        """Describe a failure. `said` is the server's reason, if that is not the body's text."""
        text = shorten(self._options.redact(answer.message() if said is None else said), 300)
        message = f"{self._server}: HTTP {answer.status}: {text}".removesuffix(": ")
        is_redirect = 300 <= answer.status < 400
        advice = "redirects are not followed" if is_redirect else _ADVICE.get(answer.status)
        return f"{message} ({advice})" if advice else message

    async def probe(self) -> str:
        """Test the server without posting, for `validate --connect`. This always raises.

        Most servers check the path and the credentials only for a POST. So a 401 is an error, and
        any other answer is Unproven.
        """
        if (answer := await self._request("HEAD", None)).status == 401:
            self._raise_for_status(answer)
        raise Unproven(f"{self._server} answers; only a post can prove the path and credentials")

    async def ping(self) -> None:
        """Raise Unavailable if the server cannot be reached.

        Some hooks fire on any request for their path, so this asks for the server's root, and
        accepts any answer.
        """
        try:
            await self._request("HEAD", None, is_for_root=True)
        except Unavailable:
            raise
        except Retry:
            pass  # A small server may hang up on a request that it does not expect, or ignore it.

    async def _request(
        self, method: str, body: bytes | None, is_for_root: bool = False, is_whole: bool = False
    ) -> Answer:
        """Make one request, and return the start of its answer. Raise Retry if none comes."""
        session = self._session = self._session or self._connect()
        try:
            url = URL(self._url).origin() if is_for_root else _as_written(self._url)
            # A ping must tell a connection that cannot be made from an answer that does not come.
            seconds = 0.4 * (self._options.timeout or 10) if is_for_root else None
            timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
            async with session.request(
                method, url, data=body, allow_redirects=False, timeout=timeout
            ) as response:
                start = await response.content.read(_ANSWER_BYTES)
                while is_whole and (
                    more := await response.content.read(_ANSWER_BYTES - len(start))
                ):
                    start += more
                return Answer(response.status, response.headers, start)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            kind = Unavailable if isinstance(error, _NO_CONNECTION) else Retry
            raise kind(f"{self._server}: {self._options.redact(cause(error))}") from None

    def _raise_for_status(self, answer: Answer) -> None:
        """Raise Rejected, Unavailable or Retry, as the status calls for, unless it is 2xx."""
        if 200 <= answer.status < 300:
            return
        if answer.status in BAD_RECORD_STATUSES and not is_about_set_up(answer):
            raise Rejected(self.explain(answer))
        kind = Unavailable if answer.status <= 401 or answer.status in (407, 429) else Retry
        raise kind(self.explain(answer), answer.retry_after())

    async def close(self) -> None:
        """Close the connection. The next request opens a new one."""
        session, self._session = self._session, None
        if session:
            await session.close()

    def _connect(self) -> aiohttp.ClientSession:
        options = self._options
        headers = {"content-type": self._content_type} | options.request_headers()
        headers |= {name.lower(): value.reveal() for name, value in options.headers.items()}
        headers |= self._protocol_headers
        # A connection kept between rare posts is often one that the server has just closed.
        return options.session(self._url, headers, keepalive=2)


def _as_written(url: str) -> URL:
    """Return the URL with its escapes kept exactly as they were written.

    aiohttp would otherwise decode an escape such as %2F, and a signature may cover the exact text.
    """
    is_encoded = re.fullmatch(r"(?:[A-Za-z0-9._~:/?#@!$&'()*+,;=\[\]-]|%[0-9A-Fa-f]{2})*", url)
    return URL(url, encoded=bool(is_encoded))
