"""Fetches the counters of dcgm-exporter's `-m` from a Kubernetes ConfigMap."""

import re

import anyio
import msgspec

from gpustream.errors import GpustreamError
from gpustream.net.kubernetes import locate
from gpustream.net.kubernetes_access import SERVICE_ACCOUNT
from gpustream.wording import shorten


class _ConfigMap(msgspec.Struct):
    """This is the only part of a ConfigMap that is needed."""

    data: dict[str, str] = {}


def read(reference: str) -> str:
    """Return the text under the key `metrics` of the ConfigMap `namespace:name`.

    Raise GpustreamError if it cannot be fetched, or is empty.
    """
    if not (found := re.fullmatch(r"([a-z0-9][a-z0-9-]*):([a-z0-9][a-z0-9.-]*)", reference)):
        raise GpustreamError("expected a ConfigMap as NAMESPACE:NAME")
    cluster = locate(None, None, SERVICE_ACCOUNT)
    path = f"/api/v1/namespaces/{found[1]}/configmaps/{found[2]}"
    answer = anyio.run(cluster.request, "GET", path)
    if answer.status != 200:
        said = shorten(cluster.redact(answer.message()), 300)
        advice = "; it needs the verb `get` on this ConfigMap" if answer.status == 403 else ""
        raise GpustreamError(f"{cluster.url}: HTTP {answer.status}: {said}{advice}")
    try:
        data = msgspec.json.decode(answer.body, type=_ConfigMap).data
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        raise GpustreamError(
            f"{cluster.url} does not answer like a Kubernetes API server"
        ) from None
    if not data.get("metrics", "").strip():
        raise GpustreamError("the ConfigMap has no counters under the key `metrics`")
    return data["metrics"]
