"""Decides who may send records, and who may see and change the cluster.

Agents and commands present a bearer token. A browser signs in once with the people's token, and
then has a signed cookie that holds only a name and an expiry. Changing that token ends every
session.
"""

import hashlib
import hmac
import logging
import time
from urllib.parse import quote, unquote, urlsplit

from aiohttp import web

from gpustream.net.server import RequestRefused
from gpustream.options import Secret
from gpustream.sources.server import ServerOptions, is_loopback
from gpustream.throttle import Throttle
from gpustream.wording import printable

logger = logging.getLogger(__name__)

SESSION_SECONDS = 30 * 86400
LONGEST_NAME = 64
MOST_FAILURES_A_MINUTE = 10
_ASK_FOR_TOKEN = {"WWW-Authenticate": "Bearer"}


class Access:
    """Each `require_` method raises RequestRefused unless the request may go on."""

    def __init__(self, options: ServerOptions, session_key: bytes) -> None:
        self._agent_token, self._user_token = options.agent_token, options.user_token
        self._is_https = bool(options.tls)
        # Browsers send a host's cookies to all its ports, so two servers need two names.
        self._cookie = f"gpustream-{options.listen.port}"
        token = self._user_token.reveal() if self._user_token else ""
        self._key = hmac.digest(session_key, token.encode(), "sha256")
        self._failures: dict[str | None, int] = {}
        self._failures_since = 0.0
        self._refusal_log = Throttle()

    @property
    def has_sign_in(self) -> bool:
        """This is true if people need a token."""
        return bool(self._user_token)

    def require_own_site(self, request: web.BaseRequest) -> None:
        """Refuse a change that another site's page has told a browser to send."""
        if request.method in ("GET", "HEAD"):
            return
        headers = request.headers
        if site := headers.get("Sec-Fetch-Site"):
            is_own = site in ("same-origin", "none")
        else:  # Over plain HTTP, a browser sends only `Origin`. Other programs send neither.
            origin = headers.get("Origin")
            is_own = origin is None or origin.partition("://")[2] == headers.get("Host")
        if not is_own:
            raise RequestRefused(403, "a page of another site cannot change anything here")

    def require_agent(self, request: web.BaseRequest) -> None:
        """Let a request send records."""
        if not self._agent_token:
            _require_local_name(request)
        elif not _is(self._agent_token, _bearer(request)):
            if self._refusal_log.allows():
                logger.warning("%s sends records without the agents' token", request.remote)
            raise RequestRefused(401, "sending records needs the agents' token", _ASK_FOR_TOKEN)

    def require_user(self, request: web.BaseRequest) -> str:
        """Let a request see and change the cluster, and return the name of whoever sent it."""
        if name := self.signed_in_name(request):
            return name
        token = _bearer(request)
        if self._user_token and not token:
            message = "this server needs its users' token; put that in $GPUSTREAM_TOKEN"
            raise RequestRefused(401, message, _ASK_FOR_TOKEN)
        if self._user_token:
            self.require_user_token(request, token)
        else:
            _require_local_name(request)
        return plain_name(unquote(request.headers.get("Gpustream-User", ""))) or "someone"

    def require_user_token(self, request: web.BaseRequest, token: str) -> None:
        """Check the people's token. An address that keeps guessing is turned away for a minute."""
        if (now := time.monotonic()) - self._failures_since > 60:
            self._failures, self._failures_since = {}, now
        if (failures := self._failures.get(request.remote, 0)) >= MOST_FAILURES_A_MINUTE:
            message = "too many wrong tokens have come from this address; try again in a minute"
            raise RequestRefused(429, message, {"Retry-After": "60"})
        if _is(self._user_token, token):
            return
        self._failures[request.remote] = failures + 1
        if _is(self._agent_token, token):
            raise RequestRefused(403, "that is the agents' token, which can only send records")
        raise RequestRefused(401, "that is not this server's token", _ASK_FOR_TOKEN)

    def signed_in_name(self, request: web.BaseRequest) -> str | None:
        """Return the name in the request's session, if it has a valid one."""
        signed, _, signature = request.cookies.get(self._cookie, "").rpartition(".")
        if not self._user_token or not _are_equal(signature, self._signature(signed)):
            return None
        expiry, _, name = signed.partition(".")
        return unquote(name) if int(expiry) > time.time() else None

    def sign_in(self, request: web.BaseRequest, response: web.StreamResponse, name: str) -> None:
        """Give a browser a session, or prolong the one that it has."""
        signed = f"{int(time.time()) + SESSION_SECONDS}.{quote(name, safe='')}"
        is_https = self._is_https or request.headers.get("X-Forwarded-Proto") == "https"
        response.set_cookie(
            self._cookie,
            f"{signed}.{self._signature(signed)}",
            max_age=SESSION_SECONDS,
            secure=is_https,
            httponly=True,
            samesite="Lax",
        )

    def sign_out(self, response: web.StreamResponse) -> None:
        """Take a browser's session away."""
        response.del_cookie(self._cookie)

    def _signature(self, text: str) -> str:
        return hmac.new(self._key, text.encode(errors="replace"), hashlib.sha256).hexdigest()


def plain_name(text: str) -> str:
    """Return the name that someone has given, on one line and of a modest length."""
    return printable(" ".join(text.split()))[:LONGEST_NAME]


def _require_local_name(request: web.BaseRequest) -> None:
    """Refuse a name that is not loopback's, since any site can point its own name at loopback."""
    try:
        name = urlsplit(f"//{request.headers.get('Host', 'localhost')}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name):
        raise RequestRefused(
            403, "without tokens, this server answers only at localhost and 127.0.0.1"
        )


def _bearer(request: web.BaseRequest) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _is(token: Secret | None, offered: str) -> bool:
    return bool(token and _are_equal(offered, token.reveal()))


def _are_equal(offered: str, secret: str) -> bool:
    return hmac.compare_digest(offered.encode(errors="replace"), secret.encode())
