"""Where to listen, and for whom."""

import contextlib
import os
import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

from gpustream.options import Credential, FromText, OptionError, Options, Secret

_ADDRESS = re.compile(r"(?:(\[[0-9A-Za-z:.%]+\]|[A-Za-z0-9._-]*):)?([0-9]{1,5})")


class Address(NamedTuple):
    host: str
    """Empty for every interface."""
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    """A port alone is on loopback."""
    found = _ADDRESS.fullmatch(text.strip())
    if not found or not 0 < int(found[2]) < 65536:
        raise ValueError("expected a port, HOST:PORT, or :PORT for every interface")
    return Address("127.0.0.1" if found[1] is None else found[1].strip("[]"), int(found[2]))


def _token(token: Secret) -> Secret:
    if not re.fullmatch(r"[!-~]{1,4096}", token.reveal()):
        raise ValueError("a token is up to 4,096 ASCII characters, with no space")
    return token


# With an empty variable, `${HOST}:9400` would listen on every interface.
Listen = Annotated[Address, FromText(parse_address), Credential]
Token = Annotated[Secret, _token]


class ServerTls(Options):
    cert: Annotated[Path, Credential]
    """The server's certificate, as PEM."""
    key: Annotated[Path, Credential] | None = None
    """Its private key. Default: the one in `cert`."""
    key_password: Secret | None = None
    """For a key that is encrypted."""
    client_ca: Annotated[Path, Credential] | None = None
    """Requires clients' certificates, from these authorities."""

    def __post_init__(self) -> None:
        self.context()

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.client_ca:
            with blaming("client_ca"):
                context.load_verify_locations(self.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        load_identity(context, self.cert, self.key, self.key_password)
        return context


def load_identity(
    context: ssl.SSLContext, cert: Path, key: Path | None, password: Secret | None
) -> None:
    with blaming("key" if key and os.path.exists(cert) else "cert"):  # noqa: PTH110
        # With no password at all, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert, key, password.reveal() if password else "")


@contextlib.contextmanager
def blaming(option: str) -> Iterator[None]:
    """Raises OptionError if the file that this TLS option names cannot be used."""
    try:
        yield
    except OSError as error:
        raise OptionError(_why_unusable(error, option), option) from None


def _why_unusable(error: OSError, option: str) -> str:
    if not isinstance(error, ssl.SSLError):
        return f"cannot be read: {error.strerror}"
    if option.endswith("ca"):
        return "holds no certificate in PEM format"
    return "`cert` and `key` are not a matching pair in PEM format, or `key_password` is wrong"


class ListenOptions(Options):
    listen: Listen
    """A port on loopback, `HOST:PORT`, `[IPV6]:PORT`, or `:PORT` for every interface."""
    token: Token | None = None
    """Every route but `/health` then needs `Authorization: Bearer <token>`, or answers 401."""
    tls: ServerTls | None = None
    """Serves HTTPS. Renewed files are taken up within a minute."""

    @property
    def asks_for_credentials(self) -> bool:
        return bool(self.token or (self.tls and self.tls.client_ca))
