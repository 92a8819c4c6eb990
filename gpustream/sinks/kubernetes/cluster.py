"""Where the API server is, and who we are to it. Read afresh each time, as credentials rotate."""

import base64
import contextlib
import os
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gpustream.clients.http import header_text
from gpustream.errors import GpustreamError, describe
from gpustream.formats.saved_files import small_text


class Cluster(NamedTuple):
    url: str
    tls: ssl.SSLContext
    token: str | None
    server_name: str | None = None


def locate(kubeconfig: Path | None, context: str | None, account: Path) -> Cluster:
    """Blocks. Raises GpustreamError, which quotes nothing from the files."""
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    usual = os.environ.get("KUBECONFIG", "").partition(":")[0] or "~/.kube/config"
    is_inside = host and not (kubeconfig or context)
    path = account if is_inside else kubeconfig or Path(os.path.expanduser(usual))  # noqa: PTH111
    try:
        if not (is_inside and host):
            return _from_file(path, context)
        url = f"https://{f'[{host}]' if ':' in host else host}:{port or 443}"
        return Cluster(
            url, ssl.create_default_context(cafile=path / "ca.crt"), _token(path / "token")
        )
    except (OSError, ValueError) as error:
        raise GpustreamError(f"{path}: {describe(error)}") from None
    except (yaml.YAMLError, RecursionError, LookupError, TypeError, AttributeError):
        raise GpustreamError(f"{path} is not a valid kubeconfig") from None


def _token(path: Path) -> str:
    return header_text(path.read_text(errors="replace"))


def _from_file(path: Path, name: str | None) -> Cluster:
    config = yaml.load(small_text(path), yaml.BaseLoader)

    def entry(kind: str, name: str | None) -> Any:
        for one in config.get(f"{kind}s") or ():
            if one["name"] == name:
                return one[kind] or {}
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
    return Cluster(cluster["server"].rstrip("/"), tls, token, cluster.get("tls-server-name"))


@contextlib.contextmanager
def _in_memory(data: bytes) -> Iterator[Path]:
    """OpenSSL takes a key only from a file, and this one is on no disk."""
    with os.fdopen(os.memfd_create("credential"), "wb", buffering=0) as file:
        file.write(data)
        yield Path(f"/proc/self/fd/{file.fileno()}")
