"""Defines the TLS options that every client takes, and builds TLS contexts from them."""

import re
import ssl
from pathlib import Path
from typing import Annotated

from gpustream.component import Check
from gpustream.net.listen_options import as_error_of_option, load_identity
from gpustream.options import Credential, OptionError, Options, Secret

# These are OpenSSL's texts for the checks that it makes only with X509_V_FLAG_X509_STRICT.
_STRICT_CHECKS = re.compile(
    r"Missing (Authority|Subject) Key Identifier|Basic Constraints of CA cert not marked critical"
    r"|CA cert does not include key usage extension|Key Identifier marked critical"
    r"|Path length (invalid for non-CA|given without key usage)|keyCertSign invalid for non-CA"
    r"|(Issuer|Subject) name empty|Subject empty and Subject Alt Name|Empty Subject Alternative"
    r"|Using cert extension requires at least X509v3|signature algorithm mismatch",
    re.IGNORECASE,
)


class TlsOptions(Options):
    """These options say which servers a client trusts, and which certificate it presents."""

    ca: Annotated[Path, Credential] | None = None
    """A PEM file of the certificate authorities to trust. Default: the system's."""
    cert: Annotated[Path, Credential] | None = None
    """A client certificate, as PEM."""
    key: Annotated[Path, Credential] | None = None
    """The certificate's private key. Default: the one in `cert`."""
    key_password: Secret | None = None
    """The password of an encrypted key."""
    verify: bool = True
    """Whether to verify the server's certificate. `false` accepts any server."""
    strict: bool | None = None
    """Whether certificates must have the extensions that RFC 5280 asks for, which many from private
    authorities lack. With `false`, the authority and the name are still verified. Default: `true`
    from Python 3.13, else `false`."""

    def __post_init__(self) -> None:
        if self.key and not self.cert:
            raise OptionError("a `key` needs its `cert`", "key")

    def check(self, check: Check) -> None:
        """Report any file that cannot be used."""
        try:
            self.context()
        except OptionError as error:
            check.error(str(error), "tls", *error.place)

    def context(self) -> ssl.SSLContext:
        """Return a TLS context, or raise OptionError.

        The files are read each time, so that a reconnection picks up renewed certificates.
        """
        with as_error_of_option("ca"):
            context = ssl.create_default_context(cafile=self.ca)
        if self.cert:
            load_identity(context, self.cert, self.key, self.key_password)
        set_strictness(context, self.strict)
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


def set_strictness(context: ssl.SSLContext, strict: bool | None) -> None:
    """Turn OpenSSL's strict X.509 checks on or off. None keeps Python's default."""
    if strict:
        context.verify_flags |= ssl.VERIFY_X509_STRICT
    elif strict is not None:
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT


def strictness_advice(error: str, lenient_setting: str) -> str:
    """Return advice to add to an error that comes from the strict checks, or else nothing.

    `lenient_setting` is how this component's user turns those checks off.
    """
    if not _STRICT_CHECKS.search(error):
        return ""
    return (
        "; the certificate fails the strict X.509 checks that Python makes from 3.13. Have it "
        f"issued again, or set {lenient_setting}, which still verifies its authority and name"
    )
