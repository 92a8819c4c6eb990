"""URLs, credentials and answers."""

import base64
import os
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import field
from email.utils import parsedate_to_datetime
from typing import Annotated, NamedTuple
from urllib.parse import SplitResult, urlsplit

import aiohttp
import msgspec

from gpustream.clients.tls import TlsOptions
from gpustream.component import Check
from gpustream.errors import describe
from gpustream.options import OptionError, Options, Secret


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


def header_text(text: str) -> str:
    if not (text := text.strip()).isascii() or not text.isprintable():
        raise ValueError("a token or a header is one line of ASCII text")
    return text


HeaderText = Annotated[Secret, lambda secret: Secret(header_text(secret.reveal()))]


class Credentials(Options):
    token: HeaderText | None = None
    """A bearer token. It does not go with `username`."""
    username: str | None = None
    """For basic authentication."""
    password: Secret | None = None
    """Goes with `username`."""
    tls: TlsOptions = field(default_factory=TlsOptions)
    """Needs an `https` url."""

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

    def request_headers(self) -> dict[str, str]:
        headers = {"user-agent": "gpustream"}
        if self.token:
            headers["authorization"] = f"Bearer {self.token.reveal()}"
        elif self.username:
            headers["authorization"] = f"Basic {self.basic_credentials()}"
        return headers

    def secrets(self) -> list[str]:
        secrets = [secret.reveal() for secret in (self.token, self.password) if secret]
        return [*secrets, self.basic_credentials()] if self.password else secrets

    def redact(self, text: str) -> str:
        """A server or proxy may quote the request."""
        for secret in sorted(filter(None, self.secrets()), key=len, reverse=True):
            # To blank a short one inside ordinary words would give it away.
            pattern = (
                re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            )
            text = re.sub(pattern, "<secret>", text)
        return text


def is_https(url: str) -> bool:
    return url.lower().startswith("https")


def cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        own = error.os_error
        if "WRONG_VERSION_NUMBER" in str(own):
            return "it does not speak TLS; should the url begin http://?"
        is_plain = isinstance(own, ConnectionError) and own.errno
        return f"{os.strerror(own.errno or 0)}; is it running?" if is_plain else describe(own)
    return describe(error)
