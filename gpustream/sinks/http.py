"""What the sinks that speak HTTP have in common."""

import base64
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import field
from email.utils import parsedate_to_datetime
from typing import Annotated, NamedTuple
from urllib.parse import SplitResult, urlsplit

import aiohttp
import msgspec

from gpustream.component import Check
from gpustream.errors import describe
from gpustream.options import OptionError, Secret
from gpustream.sinks.base import Rejected, Retry, SinkOptions
from gpustream.sinks.tls import TlsOptions
from gpustream.wording import shorten

ABOUT_THE_RECORDS = (400, 413, 422)
# A 400 can be about the set-up, which can be put right, and not about the records.
ABOUT_TLS = r"HTTPS (server|port)|No required SSL"
_ADVICE = {401: "check the credentials", 403: "check the credentials", 404: "check the url"}


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes

    def message(self) -> str:
        try:
            content = msgspec.json.decode(self.body)
            return str(content.get("message") or content["error"])
        except (msgspec.DecodeError, AttributeError, KeyError, UnicodeDecodeError, RecursionError):
            return " ".join(self.body.decode(errors="replace").split())

    def retry_after(self) -> float:
        header = self.headers.get("Retry-After", "")
        try:
            if header.strip().isdecimal():
                return float(header)
            return parsedate_to_datetime(header).timestamp() - time.time()
        except ValueError:
            return 0.0


def split_url(text: str, example: str) -> SplitResult:
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", text):
        raise ValueError(f"expected a URL such as {example}")
    if parts.username or parts.password:
        raise ValueError("give only the server's address; credentials have options of their own")
    return parts


def server_url(text: str, example: str, api_path: str) -> str:
    """A server's address, with any path prefix. `api_path` matches what must not end it."""
    parts = split_url(text, example)
    if parts.query or parts.fragment:
        raise ValueError("give only the server's address; credentials have options of their own")
    if re.search(rf"/({api_path})/*$", parts.path):
        raise ValueError("leave out the API's path, which gpustream adds")
    return text.rstrip("/")


def _header_safe(secret: Secret) -> Secret:
    if not (text := secret.reveal().strip()).isascii() or not text.isprintable():
        raise ValueError("a token or a header is one line of ASCII text")
    return Secret(text)


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("a header's name has only letters, digits and hyphens")
    if name.lower() in ("content-length", "transfer-encoding"):
        raise ValueError("gpustream sets this header itself")
    return name


HeaderText = Annotated[Secret, _header_safe]


class HttpOptions(SinkOptions):
    token: HeaderText | None = None
    username: str | None = None
    password: Secret | None = None
    tls: TlsOptions = field(default_factory=TlsOptions)

    def check_against(self, urls: Iterable[str]) -> None:
        if self.password and not self.username:
            raise OptionError("a `password` needs a `username`", "password")
        if self.token and self.username:
            raise OptionError("give either a `token` or a `username`", "token")
        if self.tls != TlsOptions() and not any(map(is_https, urls)):
            raise OptionError("`tls` needs an https:// url", "tls")

    def check_tls(self, check: Check) -> None:
        if self.tls != TlsOptions():
            self.tls.check(check)

    def basic_credentials(self) -> str:
        password = self.password.reveal() if self.password else ""
        return base64.b64encode(f"{self.username}:{password}".encode()).decode()

    def secrets(self) -> list[str]:
        secrets = [secret.reveal() for secret in (self.token, self.password) if secret]
        return [*secrets, self.basic_credentials()] if self.password else secrets

    def redact(self, text: str) -> str:
        """A server or proxy may quote the request."""
        for secret in sorted(filter(None, self.secrets()), key=len, reverse=True):
            text = text.replace(secret, "<secret>")
        return text


class PostOptions(HttpOptions):
    headers: dict[Annotated[str, _header_name], HeaderText] = field(default_factory=dict)

    def secrets(self) -> list[str]:
        headers = (text for value in self.headers.values() if len(text := value.reveal()) >= 8)
        return [*super().secrets(), *headers]


def is_https(url: str) -> bool:
    return url.lower().startswith("https")


def cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        return describe(error.os_error)
    return describe(error)


class Poster:
    """Posts JSON to one URL. It sets no deadline, and follows no redirect."""

    def __init__(self, url: str, options: PostOptions) -> None:
        self._url, self._options = url, options
        self._server = urlsplit(url).netloc
        self._session: aiohttp.ClientSession | None = None

    async def post(self, body: bytes) -> None:
        """Raises Rejected or Retry."""
        redact = self._options.redact
        self._session = self._session or self._connect()
        try:
            async with self._session.post(self._url, data=body, allow_redirects=False) as response:
                answer = Answer(
                    response.status, response.headers, await response.content.read(4096)
                )
        except (aiohttp.ClientError, OSError) as error:
            raise Retry(redact(f"{self._server}: {cause(error)}")) from None
        if 200 <= answer.status < 300:
            return
        said = shorten(redact(answer.message()), 300)
        message = f"{self._server}: HTTP {answer.status}: {said}".removesuffix(": ")
        if answer.status in ABOUT_THE_RECORDS and not re.search(ABOUT_TLS, said):
            raise Rejected(message)
        advice = "redirects are not followed" if answer.status < 400 else _ADVICE.get(answer.status)
        raise Retry(f"{message} ({advice})" if advice else message, answer.retry_after())

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _connect(self) -> aiohttp.ClientSession:
        options = self._options
        headers = {"content-type": "application/json", "user-agent": "gpustream"}
        if options.token:
            headers["authorization"] = f"Bearer {options.token.reveal()}"
        elif options.username:
            headers["authorization"] = f"Basic {options.basic_credentials()}"
        headers |= {name.lower(): value.reveal() for name, value in options.headers.items()}
        tls = options.tls.context() if is_https(self._url) else True
        # A connection kept between rare posts is often one that the server has just closed.
        connector = aiohttp.TCPConnector(ssl=tls, keepalive_timeout=2)
        return aiohttp.ClientSession(
            connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()
        )
