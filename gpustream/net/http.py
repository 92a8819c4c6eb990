"""Provides what every HTTP client shares: URL checks, credentials, sessions and error texts."""

import base64
import os
import re
import ssl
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
from gpustream.net import proxies, redaction
from gpustream.net.tls import TlsOptions, strictness_advice
from gpustream.options import Credential, OptionError, Options, Secret

_WITHOUT_PROXY = "if the server needs no proxy, add it to NO_PROXY or set `proxy: none`"


class Answer(NamedTuple):
    """This is an HTTP response whose body has been read."""

    status: int
    headers: Mapping[str, str]
    body: bytes

    def message(self) -> str:
        """Return the server's explanation: the `message` or `error` of a JSON body, else its
        text."""
        try:
            content = msgspec.json.decode(self.body)
            return str(content.get("message") or content["error"])
        except (msgspec.DecodeError, AttributeError, KeyError, UnicodeDecodeError, RecursionError):
            return " ".join(self.body.decode(errors="replace").split())

    def retry_after(self) -> float:
        """Return the seconds that the `Retry-After` header asks for, or 0 if it is absent or
        bad."""
        header = self.headers.get("Retry-After", "")
        try:
            if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header.strip()):
                return float(header)
            return parsedate_to_datetime(header).timestamp() - time.time()
        except ValueError:
            return 0.0


def split_url(text: str, example: str) -> SplitResult:
    """Split an HTTP URL. Raise ValueError if it is malformed, or has credentials in it."""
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


def with_default_path(text: str, example: str) -> str:
    """Check a URL, and give it the example's path if it has none."""
    parts = split_url(text, example)
    return text if parts.path.strip("/") else parts._replace(path=urlsplit(example).path).geturl()


def server_url(text: str, example: str, api_path: str) -> str:
    """Check a server's URL, which may have a path prefix, and drop any trailing slash.

    `api_path` matches the paths that gpustream adds itself. The URL must not end in one.
    """
    parts = split_url(text, example)
    if parts.query or parts.fragment:
        raise ValueError("give only the server's address; credentials have options of their own")
    if re.search(rf"/({api_path})/*$", parts.path):
        raise ValueError("leave out the API's path, which gpustream adds")
    return text.rstrip("/")


def header_text(text: str) -> str:
    """Return the text without surrounding whitespace. Raise ValueError if no header can hold it."""
    if not (text := text.strip()).isascii() or not text.isprintable():
        raise ValueError("a token or a header is one line of ASCII text")
    return text


HeaderText = Annotated[Secret, lambda secret: Secret(header_text(secret.reveal()))]


class Credentials(Options):
    """These options tell an HTTP client how to authenticate, and which TLS and proxy to use."""

    token: HeaderText | None = None
    """A bearer token. It cannot be used with `username`."""
    username: Annotated[str, Credential] | None = None
    """The user name for basic authentication."""
    password: Secret | None = None
    """The password for `username`."""
    tls: TlsOptions = field(default_factory=TlsOptions)
    """The TLS settings. They need an `https` url."""
    proxy: proxies.Proxy | None = None
    """An HTTP proxy's URL, or `none` to connect directly. Default: `HTTPS_PROXY` or `HTTP_PROXY`,
    for [a server outside the site](sinks.md#proxies)."""

    def check_against(self, urls: Iterable[str]) -> None:
        """Raise OptionError if the options contradict each other, or the servers' URLs."""
        if self.password and not self.username:
            raise OptionError("a `password` needs a `username`", "password")
        if self.token and self.username:
            raise OptionError("give either a `token` or a `username`", "token")
        if self.tls != TlsOptions() and not any(map(is_https, urls)):
            raise OptionError("`tls` needs an https:// url", "tls")

    def check_tls(self, check: Check) -> None:
        """Report any file under `tls` that cannot be used."""
        if self.tls != TlsOptions():
            self.tls.check(check)

    def basic_credentials(self) -> str:
        """Return the name and password in base64, as basic authentication sends them."""
        password = self.password.reveal() if self.password else ""
        return base64.b64encode(f"{self.username}:{password}".encode()).decode()

    def request_headers(self) -> dict[str, str]:
        """Return the `User-Agent` and `Authorization` headers for each request."""
        headers = {"user-agent": "gpustream"}
        if self.token:
            headers["authorization"] = f"Bearer {self.token.reveal()}"
        elif self.username:
            headers["authorization"] = f"Basic {self.basic_credentials()}"
        return headers

    def secrets(self) -> list[str]:
        """Return every text that `redact` must mask."""
        secrets = [secret.reveal() for secret in (self.token, self.password) if secret]
        if self.password:
            secrets.append(self.basic_credentials())
        return secrets + proxies.secrets(self.proxy)

    def redact(self, text: str) -> str:
        """Mask the secrets in what a server or a library said, which may quote the request.

        Call it before shortening the text, and before the text goes into an exception.
        """
        return redaction.redact(text, self.secrets())

    def session(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
        keepalive: float = 15.0,
    ) -> aiohttp.ClientSession:
        """Return a session for the server at `url`, with these options' TLS and proxy."""
        tls = self.tls.context() if is_https(url) else None
        return open_session(tls, self.proxy, headers, timeout, keepalive)


def open_session(
    tls: ssl.SSLContext | None,
    proxy: Secret | None,
    headers: Mapping[str, str] | None = None,
    timeout: float | None = None,
    keepalive: float = 15.0,
) -> aiohttp.ClientSession:
    """Return a session. Every HTTP client gets its session here, so all treat proxies alike."""
    chooser = proxies.ProxyChooser(proxy)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=tls or True, keepalive_timeout=keepalive),
        headers=headers,
        timeout=aiohttp.ClientTimeout(total=timeout),
        middlewares=(chooser,) if chooser.may_use_a_proxy else (),
    )


def is_https(url: str) -> bool:
    """Return whether the URL asks for TLS."""
    return url.lower().startswith("https")


def cause(error: Exception, lenient_setting: str = "`strict: false` under `tls`") -> str:
    """Say why a request failed, without the URL that aiohttp puts in some of its errors."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        advice = "check its credentials" if error.status == 407 else _WITHOUT_PROXY
        return f"the proxy answers HTTP {error.status}: {error.message} ({advice})"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        why = _connection_failure(error.os_error)
        return f"the proxy {error.host}:{error.port}: {why} ({_WITHOUT_PROXY})"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = describe(error.certificate_error)
        return why + strictness_advice(why, lenient_setting)
    if isinstance(error, aiohttp.ClientConnectorError):
        return _connection_failure(error.os_error)
    if isinstance(error, aiohttp.ClientResponseError):
        return f"its answer is not valid HTTP: {' '.join(error.message.split())}"
    if isinstance(error, aiohttp.InvalidURL):
        return "the url is not valid"
    return describe(error)


def _connection_failure(error: OSError) -> str:
    """Say why no connection could be made, with a hint for the two commonest causes."""
    if "WRONG_VERSION_NUMBER" in str(error):
        return "it does not speak TLS; should the url begin http://?"
    if isinstance(error, ConnectionError) and error.errno:
        return f"{os.strerror(error.errno)}; is it running?"
    return describe(error)
