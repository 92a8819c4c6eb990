"""Defines the options of anything that listens on TCP: its address, its token and its TLS."""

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
    """This is a host and a port to listen on."""

    host: str
    """This is empty to listen on every interface."""
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    """Parse `PORT`, `HOST:PORT` or `:PORT`. A port alone means loopback. Raise ValueError."""
    found = _ADDRESS.fullmatch(text.strip())
    if not found or not 0 < int(found[2]) < 65536:
        raise ValueError("expected a port, HOST:PORT, or :PORT for every interface")
    return Address("127.0.0.1" if found[1] is None else found[1].strip("[]"), int(found[2]))


def _token(token: Secret) -> Secret:
    """Check that a client can send this token in a header."""
    if not re.fullmatch(r"[!-~]{1,4096}", token.reveal()):
        raise ValueError("a token is up to 4,096 ASCII characters, with no space")
    return token


# `Credential` refuses an empty variable, with which `${HOST}:9400` would listen on every interface.
Listen = Annotated[Address, FromText(parse_address), Credential]
Token = Annotated[Secret, _token]


class ServerTls(Options):
    """These options give a server its certificate, and can require one from each client."""

    cert: Annotated[Path, Credential]
    """The server's certificate, as PEM."""
    key: Annotated[Path, Credential] | None = None
    """The certificate's private key. Default: the one in `cert`."""
    key_password: Secret | None = None
    """The password of an encrypted key."""
    client_ca: Annotated[Path, Credential] | None = None
    """A PEM file of certificate authorities. Each client must then present a certificate that one
    of them has issued."""

    def __post_init__(self) -> None:
        self.context()

    def context(self) -> ssl.SSLContext:
        """Read the files and return a TLS context. Raise OptionError if one cannot be used."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if self.client_ca:
            with as_error_of_option("client_ca"):
                context.load_verify_locations(self.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        load_identity(context, self.cert, self.key, self.key_password)
        return context


def load_identity(
    context: ssl.SSLContext, cert: Path, key: Path | None, password: Secret | None
) -> None:
    """Load a certificate and its key into `context`. Raise OptionError if they cannot be used."""
    with as_error_of_option("key" if key and os.path.exists(cert) else "cert"):  # noqa: PTH110
        # With no password at all, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert, key, password.reveal() if password else "")


@contextlib.contextmanager
def as_error_of_option(option: str) -> Iterator[None]:
    """Turn a failure to load a TLS file into an OptionError for the option that names the file."""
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
    """These options say where a server listens, and which credentials its clients need."""

    listen: Listen
    """The address to listen on: a port on loopback, `HOST:PORT`, `[IPV6]:PORT`, or `:PORT` for
    every interface."""
    token: Token | None = None
    """A bearer token. Every route but `/health` then needs `Authorization: Bearer <token>`, or
    answers 401."""
    tls: ServerTls | None = None
    """The certificate with which to serve HTTPS. Renewed files are picked up within a minute."""

    @property
    def asks_for_credentials(self) -> bool:
        """This is true if clients must present a token or a certificate."""
        return bool(self.token or (self.tls and self.tls.client_ca))
