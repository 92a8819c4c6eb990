"""The options of the `influxdb` sink."""

import base64
import re
from dataclasses import field
from typing import Annotated, Literal
from urllib.parse import urlsplit

from gpustream.options import OptionError, Secret
from gpustream.sinks.base import SinkOptions
from gpustream.sinks.tls import TlsOptions


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", text):
        raise ValueError("expected a URL such as http://influx:8086")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("give only the server's address; credentials have options of their own")
    if re.search(r"/(write|write_lp|api/v2)/*$", parts.path):
        raise ValueError("leave out the API's path, which gpustream adds")
    return text.rstrip("/")


def _header_safe(secret: Secret) -> Secret:
    if not (text := secret.reveal().strip()).isascii() or not text.isprintable():
        raise ValueError("a token is one line of ASCII text")
    return Secret(text)


class InfluxOptions(SinkOptions):
    url: Annotated[str, _url]
    org: str | None = None
    bucket: str | None = None
    token: Annotated[Secret, _header_safe] | None = None
    database: str | None = None
    retention_policy: str | None = None
    username: str | None = None
    password: Secret | None = None
    create_database: bool = True
    compression: Literal["gzip", "none"] = "gzip"
    tls: TlsOptions = field(default_factory=TlsOptions)

    def __post_init__(self) -> None:
        if bool(self.bucket) == bool(self.database):
            raise OptionError("needs either `bucket` (InfluxDB 2 and 3) or `database` (1.x)")
        strangers = (
            ("retention_policy", "username", "password") if self.bucket else ("org", "token")
        )
        for key in strangers:
            if getattr(self, key):
                other = "`database` (1.x)" if self.bucket else "`bucket` (2 and 3)"
                raise OptionError(f"this goes with {other}", key)
        if self.password and not self.username:
            raise OptionError("a `password` needs a `username`", "password")
        if self.tls != TlsOptions() and not self.is_https:
            raise OptionError("`tls` needs an https:// url", "tls")

    @property
    def is_https(self) -> bool:
        return self.url.lower().startswith("https")

    def basic_credentials(self) -> str:
        password = self.password.reveal() if self.password else ""
        return base64.b64encode(f"{self.username}:{password}".encode()).decode()
