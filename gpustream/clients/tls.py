"""TLS options, the same for every client."""

import ssl
from pathlib import Path

from gpustream.component import Check
from gpustream.options import OptionError, Options, Secret
from gpustream.serving.options import blaming, load_identity


class TlsOptions(Options):
    ca: Path | None = None
    """A PEM file of authorities. Default: the system's."""
    cert: Path | None = None
    """A client certificate, as PEM."""
    key: Path | None = None
    """Its private key. Default: the one in `cert`."""
    key_password: Secret | None = None
    """For a key that is encrypted."""
    verify: bool = True
    """`false` accepts any server."""

    def __post_init__(self) -> None:
        if self.key and not self.cert:
            raise OptionError("a `key` needs its `cert`", "key")

    def check(self, check: Check) -> None:
        try:
            self.context()
        except OptionError as error:
            check.error(str(error), "tls", *error.place)

    def context(self) -> ssl.SSLContext:
        """Reads the files each time, so that a reconnect picks up renewed certificates."""
        with blaming("ca"):
            context = ssl.create_default_context(cafile=self.ca)
        if self.cert:
            load_identity(context, self.cert, self.key, self.key_password)
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context
