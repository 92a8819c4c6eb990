"""Finds Kubernetes' API server and the credentials for it, and makes requests to it.

The credentials are read again for each request, because they rotate.
"""

import base64
import contextlib
import os
import re
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import yaml

from gpustream.errors import GpustreamError, describe
from gpustream.files import read_small_text
from gpustream.net import proxies, redaction
from gpustream.net.http import Answer, cause, header_text, open_session
from gpustream.net.kubernetes_access import MERGE_PATCH
from gpustream.net.tls import set_strictness
from gpustream.options import Secret

_TIMEOUT_SECONDS = 10.0


class ApiServer(NamedTuple):
    """This holds the address of an API server, and what is needed to connect to it."""

    url: str
    tls: ssl.SSLContext
    token: str | None
    server_name: str | None = None
    proxy: Secret | None = None

    def redact(self, text: str) -> str:
        """Mask the token and any proxy's credentials in a text."""
        return redaction.redact(text, [self.token or "", *proxies.secrets(self.proxy)])

    async def request(
        self, method: str, path: str, body: bytes | None = None, content_type: str = MERGE_PATCH
    ) -> Answer:
        """Make one request. Raise GpustreamError if no answer comes.

        The answer may quote a secret, so pass it through `redact` before showing it.
        """
        headers = {"user-agent": "gpustream", "content-type": content_type}
        if self.token:
            headers["authorization"] = f"Bearer {self.token}"
        try:
            async with (
                open_session(self.tls, self.proxy, headers, _TIMEOUT_SECONDS) as session,
                session.request(
                    method,
                    self.url + path,
                    data=body,
                    server_hostname=self.server_name,
                    allow_redirects=False,
                ) as response,
            ):
                return Answer(response.status, {}, await response.read())
        except (aiohttp.ClientError, OSError, ValueError) as error:
            why = cause(error, "`strict_tls: false`")
            raise GpustreamError(f"{self.url}: {self.redact(why)}") from None


def locate(
    kubeconfig: Path | None,
    context: str | None,
    account: Path,
    proxy: Secret | None = None,
    strict_tls: bool | None = None,
) -> ApiServer:
    """Return the API server, from a kubeconfig or from the pod's service account.

    This reads files, so it blocks. It raises GpustreamError, and quotes no secret from the files.
    """
    cluster = _find(kubeconfig, context, account)
    set_strictness(cluster.tls, strict_tls)
    return cluster._replace(proxy=proxy or cluster.proxy)


def _find(kubeconfig: Path | None, context: str | None, account: Path) -> ApiServer:
    """Use the service account inside a pod, unless a kubeconfig or a context is given."""
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    usual = os.environ.get("KUBECONFIG", "").partition(":")[0] or "~/.kube/config"
    is_inside = host and not (kubeconfig or context)
    path = account if is_inside else kubeconfig or Path(os.path.expanduser(usual))  # noqa: PTH111
    try:
        if not (is_inside and host):
            return _from_file(path, context)
        url = f"https://{f'[{host}]' if ':' in host else host}:{port or 443}"
        tls = ssl.create_default_context(cafile=path / "ca.crt")
        # A service's address works only inside the cluster, though it may look like a public one.
        return ApiServer(url, tls, _token(path / "token"), proxy=Secret(proxies.DIRECT))
    except (OSError, ValueError) as error:
        raise GpustreamError(f"{path}: {describe(error)}") from None
    except (yaml.YAMLError, RecursionError, LookupError, TypeError, AttributeError):
        raise GpustreamError(f"{path} is not a valid kubeconfig") from None


def _token(path: Path) -> str:
    """Return the token in a file, or raise ValueError."""
    try:
        return header_text(read_small_text(path))
    except ValueError as error:
        raise ValueError(f"the token file {path}: {error}") from None


def _from_file(path: Path, name: str | None) -> ApiServer:
    """Read the context of this name, or else the current one, from a kubeconfig."""
    config = yaml.load(read_small_text(path), yaml.BaseLoader)

    def entry(kind: str, name: str | None) -> Any:
        for candidate in config.get(f"{kind}s") or ():
            if candidate["name"] == name:
                return candidate[kind] or {}
        raise ValueError(f"it has no {kind} {name!r}")

    context = entry("context", name or config.get("current-context"))
    cluster = entry("cluster", context["cluster"])
    user = entry("user", context["user"]) if context.get("user") else {}
    if other := next((key for key in ("exec", "auth-provider", "username") if user.get(key)), None):
        raise ValueError(f"gpustream does not implement `{other}`; use a token or a certificate")
    with contextlib.ExitStack() as stack:

        def file(section: dict[str, str], key: str) -> Path | None:
            if data := section.get(f"{key}-data"):
                return stack.enter_context(_in_memory(base64.b64decode(data)))
            return path.parent / section[key] if section.get(key) else None

        tls = ssl.create_default_context(cafile=file(cluster, "certificate-authority"))
        if certificate := file(user, "client-certificate"):
            tls.load_cert_chain(certificate, file(user, "client-key"), password="")
    if cluster.get("insecure-skip-tls-verify") == "true":
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    token = _token(path.parent / user["tokenFile"]) if user.get("tokenFile") else user.get("token")
    if proxy := cluster.get("proxy-url"):
        try:
            proxies.parse(proxy)
        except ValueError:
            raise ValueError("its `proxy-url` is not an HTTP proxy") from None
    # A server's address is shown in errors, so it goes without any `user:password@`.
    url = re.sub(r"(?<=//)[^/]*@", "", cluster["server"].rstrip("/"))
    return ApiServer(
        url, tls, token, cluster.get("tls-server-name"), Secret(proxy) if proxy else None
    )


@contextlib.contextmanager
def _in_memory(data: bytes) -> Iterator[Path]:
    """Yield the path of a file in memory that holds `data`.

    OpenSSL takes a key only from a file, and a key should not be written to a disk.
    """
    with os.fdopen(os.memfd_create("credential"), "wb", buffering=0) as file:
        file.write(data)
        yield Path(f"/proc/self/fd/{file.fileno()}")
