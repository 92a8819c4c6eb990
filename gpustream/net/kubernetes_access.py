"""Defines the options with which a component reaches Kubernetes' API server, and calls it."""

from pathlib import Path
from typing import Annotated, Any

import anyio.to_thread
import msgspec

from gpustream.errors import GpustreamError
from gpustream.net import proxies
from gpustream.options import Credential, Options
from gpustream.wording import shorten

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
"""This merges a list of conditions by their types, where a plain merge patch would replace it."""


class Refused(GpustreamError):
    """The API server has answered with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class ApiAccess(Options):
    """These options say how to reach Kubernetes' API server."""

    kubeconfig: Annotated[Path, Credential] | None = None
    """A kubeconfig file that has a token, a token file or a client certificate. `exec` is not
    supported. Default: in a pod, its service account; else `$KUBECONFIG` or `~/.kube/config`."""
    context: Annotated[str, Credential] | None = None
    """The kubeconfig's context to use. Default: its current context."""
    service_account: Path = SERVICE_ACCOUNT
    """The folder that holds `token` and `ca.crt`."""
    proxy: proxies.Proxy | None = None
    """An HTTP proxy's URL, or `none`. Default: none in a pod; else the kubeconfig's `proxy-url`, or
    [the variables](sinks.md#proxies)."""
    strict_tls: bool | None = None
    """The same as `strict` in [Client TLS](#client-tls). Older EKS clusters need `false`. Default:
    `true` from Python 3.13, else `false`."""

    async def call(
        self, method: str, path: str, content: object = None, patch_type: str = MERGE_PATCH
    ) -> dict[str, Any]:
        """Make one request, and return the object in its answer. Raise GpustreamError otherwise."""
        # Most pipelines that have these options make no call, and need no HTTP client in memory.
        from gpustream.net.kubernetes import locate

        settings = self.kubeconfig, self.context, self.service_account, self.proxy, self.strict_tls
        server = await anyio.to_thread.run_sync(locate, *settings, abandon_on_cancel=True)
        body = None if content is None else msgspec.json.encode(content)
        content_type = patch_type if method == "PATCH" else "application/json"
        answer = await server.request(method, path, body, content_type)
        if not 200 <= answer.status < 300:
            text = shorten(server.redact(answer.message()), 300)
            raise Refused(f"{server.url}: HTTP {answer.status}: {text}", answer.status)
        try:
            found = msgspec.json.decode(answer.body, type=dict[str, Any])
            msgspec.convert(found["metadata"], dict[str, Any])
        except (msgspec.MsgspecError, KeyError, UnicodeDecodeError, RecursionError):
            raise GpustreamError(f"{server.url} does not answer as Kubernetes does") from None
        return found
