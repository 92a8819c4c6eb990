"""Finds the containers that have been given GPUs, by asking the kubelet."""

import re
from pathlib import Path
from urllib.parse import quote

import anyio.to_thread

from gpustream.errors import GpustreamError
from gpustream.formats.pod_resources import grants
from gpustream.sources.jobs.finder import Finder, Sighting

_LIST = "/v1.PodResourcesLister/List"
_PATIENCE_SECONDS = 3.0
_LARGEST_ANSWER = 16 << 20
_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-).*|amd\.com/(gpu|[a-z]px_nps[0-9])")
_GKE_DEVICE = re.compile(r"nvidia([0-9]+)(?:/gi([0-9]+))?(?:/vgpu[0-9]+)?")


class KubeletFinder(Finder):
    origin = "kubelet"

    def __init__(self, socket: Path, resources: tuple[str, ...]) -> None:
        self._socket, self._resources = socket, resources

    async def look(self) -> dict[str, Sighting]:
        answer = await anyio.to_thread.run_sync(self._ask, abandon_on_cancel=True)
        found: dict[str, Sighting] = {}
        try:
            for namespace, pod, container, resource, device in grants(answer):
                if _RESOURCE.fullmatch(resource) or resource in self._resources:
                    about = {"scheduler": "kubernetes", "namespace": namespace, "pod": pod}
                    new = Sighting(about | {"container": container}, [])
                    job = found.setdefault(f"{namespace}/{pod}/{container}", new)
                    job.devices.append(_device_name(device))
        except ValueError as error:
            raise GpustreamError(f"the kubelet's answer cannot be read: {error}") from None
        return found

    def _ask(self) -> bytes:
        import grpc

        options = [("grpc.max_receive_message_length", _LARGEST_ANSWER)]
        options.append(("grpc.enable_http_proxy", 0))
        # A channel of its own each time, since the kubelet replaces its socket when it restarts.
        with grpc.insecure_channel(f"unix:{quote(str(self._socket))}", options) as channel:
            try:
                return bytes(channel.unary_unary(_LIST)(b"", timeout=_PATIENCE_SECONDS))
            except grpc.RpcError as error:
                why = str(error.details()).rpartition("last error: ")[2]
                raise GpustreamError(f"the kubelet at {self._socket}: {why}") from None


def _device_name(device: str) -> str:
    if place := _GKE_DEVICE.fullmatch(device):
        return ".".join(filter(None, place.groups()))
    return device.partition("::")[0]  # which replica of a shared GPU it is does not matter
