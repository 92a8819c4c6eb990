"""Chooses the HTTP proxy for a request.

A component's `proxy` option decides alone. Without it, `HTTPS_PROXY` and `HTTP_PROXY` apply, but
only to servers outside the site. Many nodes have those variables for their package manager, with
no `NO_PROXY` for the cluster's own servers, which the proxy cannot reach and should not see the
credentials of.

aiohttp's `trust_env` is not used, because it also sends the passwords of `~/.netrc`.
"""

import base64
import logging
import socket
import time
from ipaddress import ip_address, ip_network
from typing import Annotated
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment

import aiohttp
import anyio
from yarl import URL

from gpustream.options import Secret

logger = logging.getLogger(__name__)

DIRECT = "none"

_INSIDE_SUFFIXES = (".localhost", ".local", ".localdomain", ".internal", ".svc", ".home.arpa")
_LOOKUP_SECONDS = 2.0
_RECHECK_SECONDS = 60.0

_private_names: set[str] = set()
"""These names have resolved to a private address. They are still reached directly while DNS is
down."""
_logged: set[str] = set()


def parse(text: str) -> URL:
    """Return a proxy's URL. Raise ValueError without quoting it, since it may hold a password."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and url.port and url.path_qs == "/":
            return url
    except ValueError:
        pass
    raise ValueError(
        "expected an HTTP proxy such as http://proxy:3128 or http://user:password@proxy:3128, "
        f"or `{DIRECT}`; percent-encode any / # or ? in the password"
    )


def _checked_option(proxy: Secret) -> Secret:
    """Check the `proxy` option, and turn each way of writing "no proxy" into `DIRECT`."""
    if (text := proxy.reveal().strip()).lower() in (DIRECT, "false", "no", "off"):
        return Secret(DIRECT)
    parse(text)
    return Secret(text)


Proxy = Annotated[Secret, _checked_option]


def secrets(option: Secret | None) -> list[str]:
    """Return the credentials of each proxy that may be used, which its error page can quote."""
    found = []
    for text in [option.reveal()] if option else getproxies_environment().values():
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
        except ValueError:
            continue
        if parts.username or parts.password:
            pair = unquote(f"{parts.username}:{parts.password or ''}").encode(errors="replace")
            found += [parts.password or parts.username or "", base64.b64encode(pair).decode()]
    return found


class ProxyChooser:
    """This aiohttp middleware sends each request through its proxy, if it has one.

    The session's own `proxy` argument would not do: aiohttp gives that proxy the session's headers,
    with the server's token among them.
    """

    def __init__(self, option: Secret | None) -> None:
        self._option, self._variables = option, getproxies_environment()
        self._outside_until: dict[str, float] = {}

    @property
    def may_use_a_proxy(self) -> bool:
        """This is false if no option or variable is set, so that the middleware can be left out."""
        return bool(self._option or self._variables)

    async def __call__(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if proxy := await self.choose(request.url):
            request.update_proxy(proxy, None, None)
        return await send(request)

    async def choose(self, url: URL) -> URL | None:
        """Return the proxy for a request to this URL, or None to connect directly."""
        if self._option:
            return None if self._option.reveal() == DIRECT else parse(self._option.reveal())
        variables, host = self._variables, (url.raw_host or "").rstrip(".").lower()
        if not (text := variables.get(url.scheme, "").strip()):
            return None
        if is_exempt(host, url.port, variables.get("no", "")) or await self._is_inside(host):
            return None
        variable = f"{url.scheme.upper()}_PROXY"
        try:
            proxy = parse(text)
        except ValueError:
            _log_once(logging.WARNING, f"{variable} is no HTTP proxy, so {host} is tried directly")
            return None
        _log_once(logging.INFO, f"{host} is reached through {variable}, {proxy.host}:{proxy.port}")
        return proxy

    async def _is_inside(self, host: str) -> bool:
        """Return whether the host is inside the site, judging by its name and its addresses."""
        try:
            return _is_private(host)
        except ValueError:  # The host is a name, not an address.
            if "." not in host or host.endswith(_INSIDE_SUFFIXES) or host in _private_names:
                return True
        if time.monotonic() < self._outside_until.get(host, 0):
            return False
        if any(map(_is_private, await _addresses(host))):
            _private_names.add(host)
            return True
        self._outside_until[host] = time.monotonic() + _RECHECK_SECONDS
        return False


def is_exempt(host: str, port: int | None, no_proxy: str) -> bool:
    """Return whether `NO_PROXY` names this host, a domain that it is in, or its network."""
    for entry in no_proxy.lower().replace(",", " ").split():
        name = entry.removesuffix(f":{port}") if entry.count(":") == 1 or "]" in entry else entry
        name = name.strip("[]")
        try:
            if ip_address(host) in ip_network(name, strict=False):
                return True
        except ValueError:
            domain = name.removeprefix("*").strip(".")
            if entry == "*" or host == domain or host.endswith(f".{domain}"):
                return True
    return False


def _is_private(address: str) -> bool:
    return not ip_address(address).is_global


async def _addresses(host: str) -> list[str]:
    """Return the addresses to which a name resolves, or none if the lookup fails or is slow.

    A node that needs a proxy often cannot resolve outside names.
    """
    with anyio.move_on_after(_LOOKUP_SECONDS):
        try:
            found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        return [str(entry[4][0]) for entry in found]
    return []


def _log_once(level: int, message: str) -> None:
    if message not in _logged:
        _logged.add(message)
        logger.log(level, "%s", message)
