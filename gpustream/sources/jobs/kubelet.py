"""Finds the containers that have been given GPUs, by asking the kubelet."""

import logging
import re
from pathlib import Path
from urllib.parse import quote

import anyio.to_thread

from gpustream.errors import GpustreamError
from gpustream.jobs.amd_devices import compute_devices
from gpustream.sources.jobs.finder import Finder, FoundJob
from gpustream.sources.jobs.pod_resources import grants, pod_names

logger = logging.getLogger(__name__)

_LIST = "/v1.PodResourcesLister/List"
_PATIENCE_SECONDS = 3.0
# After this long, a node that has no pod of the cluster is believed.
_DOUBT_SECONDS = 900.0
_LARGEST_ANSWER = 16 << 20
_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-).*|amd\.com/(gpu|[a-z]px_nps[0-9])")
_GKE_DEVICE = re.compile(r"nvidia([0-9]+)(?:/gi([0-9]+))?(?:/vgpu[0-9]+)?")


class KubeletFinder(Finder):
    origin = "kubelet"

    def __init__(self, socket: Path, resources: tuple[str, ...], host: str) -> None:
        self._socket, self._resources = socket, resources
        self._static_mark = "-" + host.partition(".")[0].lower()
        self._doubted_since: float | None = None

    async def look(self) -> dict[str, FoundJob] | None:
        try:
            answer = await anyio.to_thread.run_sync(self._ask, abandon_on_cancel=True)
            found = await anyio.to_thread.run_sync(self._jobs_in, answer, abandon_on_cancel=True)
            is_doubtful = not found and self._lacks_the_clusters_pods(answer)
        except ValueError as error:
            raise GpustreamError(f"the kubelet's answer cannot be read: {error}") from None
        if not is_doubtful:
            self._doubted_since = None
            return found
        if self._doubted_since is None:
            self._doubted_since = anyio.current_time()
            logger.warning(
                "the kubelet lists no pod of the cluster yet, so its jobs stay as they are"
            )
        return None if anyio.current_time() - self._doubted_since < _DOUBT_SECONDS else found

    def _lacks_the_clusters_pods(self, answer: bytes) -> bool:
        """Until a restarted kubelet hears from the API server, it lists only its static pods.

        Their names end in the node's.
        """
        return all(self._static_mark in name for name in pod_names(answer))

    def _jobs_in(self, answer: bytes) -> dict[str, FoundJob]:
        found: dict[str, FoundJob] = {}
        for namespace, pod, container, resource, device in grants(answer):
            if _RESOURCE.fullmatch(resource) or resource in self._resources:
                about = {"scheduler": "kubernetes", "namespace": namespace, "pod": pod}
                new = FoundJob(about | {"container": container}, [])
                job = found.setdefault(f"{namespace}/{pod}/{container}", new)
                job.devices.append(_device_name(device))
        amd = {one.kernel_name: one.name for one in compute_devices()} if found else {}
        for job in found.values():
            job.devices = [amd.get(name, name) for name in job.devices]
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
