"""Finds the containers that have been given GPUs, by asking the kubelet."""

import logging
import re
from pathlib import Path
from urllib.parse import quote

import anyio.to_thread

from gpustream.errors import GpustreamError
from gpustream.jobs.amd_devices import compute_devices
from gpustream.sources.jobs.finder import Finder, FoundJob
from gpustream.sources.jobs.pod_details import PodDetails
from gpustream.sources.jobs.pod_resources import DraDevice, claims, grants, pod_names
from gpustream.sources.jobs.resource_slices import ResourceSlices
from gpustream.wording import still_trying

logger = logging.getLogger(__name__)

_LIST = "/v1.PodResourcesLister/List"
_TIMEOUT_SECONDS = 3.0
# A kubelet that lists only static pods has probably just restarted, so its list is ignored. After
# this long the list is accepted, since the node may really have no other pods.
_RESTART_GRACE_SECONDS = 900.0
_LARGEST_ANSWER = 16 << 20
_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-).*|amd\.com/(gpu|[a-z]px_nps[0-9])")
_DRA_DRIVERS = ("gpu.nvidia.com", "gpu.amd.com")
_GKE_DEVICE = re.compile(r"nvidia([0-9]+)(?:/gi([0-9]+))?(?:/vgpu[0-9]+)?")


class KubeletFinder(Finder):
    """This finds a job for each container that the kubelet's pod-resources API lists with a GPU."""

    origin = "kubelet"

    def __init__(self, socket: Path, resources: tuple[str, ...], host: str) -> None:
        self._socket, self._resources = socket, resources
        self._static_pod_suffix = "-" + host.partition(".")[0].lower()
        self._only_static_since: float | None = None
        self.details: PodDetails | None = None
        self.slices: ResourceSlices | None = None
        """The source sets these two if the API server is to be asked."""
        self._logged_problem: str | None = None

    async def look(self) -> dict[str, FoundJob] | None:
        try:
            answer = await anyio.to_thread.run_sync(self._list_pods, abandon_on_cancel=True)
            found = await anyio.to_thread.run_sync(self._jobs_in, answer, abandon_on_cancel=True)
            claimed = [
                each
                for each in claims(answer)
                if each[1].driver in (*_DRA_DRIVERS, *self._resources)
            ]
            may_have_restarted = not claimed and not found and self._lists_only_static_pods(answer)
        except ValueError as error:
            raise GpustreamError(f"the kubelet's answer cannot be read: {error}") from None
        if not may_have_restarted:
            self._only_static_since = None
            await self._add_claimed(found, claimed)
            await self._add_details(found)
            return found
        if self._only_static_since is None:
            self._only_static_since = anyio.current_time()
            logger.warning(
                "the kubelet lists only static pods, as it does after a restart, so no job is "
                "ended until it lists the others"
            )
        return (
            None
            if anyio.current_time() - self._only_static_since < _RESTART_GRACE_SECONDS
            else found
        )

    async def _add_claimed(
        self, found: dict[str, FoundJob], claimed: list[tuple[tuple[str, str, str], DraDevice]]
    ) -> None:
        """Add the GPUs that containers have through DRA."""
        names, problem = {}, None
        if self.slices:
            names = await self.slices.names_of({device for _, device in claimed})
            if why := self.slices.problem:
                problem = still_trying(f"some GPUs that pods have through DRA are unknown: {why}")
        elif claimed:
            problem = "pods have GPUs through DRA, which need `dra: true` in the `jobs` source"
        if problem and problem != self._logged_problem:
            logger.warning("%s", problem)
        self._logged_problem = problem
        for container, device in claimed if self.slices else ():
            job = _job_of(found, *container)
            if device in names:
                job.devices.append(names[device])
            else:
                job.has_unknown_devices = True

    async def _add_details(self, found: dict[str, FoundJob]) -> None:
        if self.details:
            pods = {name: (job.about["namespace"], job.about["pod"]) for name, job in found.items()}
            tags = await self.details.of(pods.values())
            for name, job in found.items():
                job.about |= tags.get(pods[name], {})

    def _lists_only_static_pods(self, answer: bytes) -> bool:
        """Return whether the answer lists only static pods, which have the node's name in theirs.

        A restarted kubelet lists only those until it has heard from the API server.
        """
        return all(self._static_pod_suffix in name for name in pod_names(answer))

    def _jobs_in(self, answer: bytes) -> dict[str, FoundJob]:
        """Return a job for each container in the kubelet's answer that has a GPU."""
        found: dict[str, FoundJob] = {}
        for namespace, pod, container, resource, device in grants(answer):
            if _RESOURCE.fullmatch(resource) or resource in self._resources:
                _job_of(found, namespace, pod, container).devices.append(_device_name(device))
        amd = {device.kernel_name: device.name for device in compute_devices()} if found else {}
        for job in found.values():
            job.devices = [amd.get(name, name) for name in job.devices]
        return found

    def _list_pods(self) -> bytes:
        """Call the kubelet's `List` method, and return its encoded answer. This blocks."""
        import grpc

        options = [("grpc.max_receive_message_length", _LARGEST_ANSWER)]
        options.append(("grpc.enable_http_proxy", 0))
        # Each call opens a new channel, since the kubelet replaces its socket when it restarts.
        with grpc.insecure_channel(f"unix:{quote(str(self._socket))}", options) as channel:
            try:
                return bytes(channel.unary_unary(_LIST)(b"", timeout=_TIMEOUT_SECONDS))
            except grpc.RpcError as error:
                why = str(error.details()).rpartition("last error: ")[2]
                raise GpustreamError(f"the kubelet at {self._socket}: {why}") from None


def _job_of(found: dict[str, FoundJob], namespace: str, pod: str, container: str) -> FoundJob:
    """Return a container's job, which is added to `found` if it is new."""
    about = {"scheduler": "kubernetes", "namespace": namespace, "pod": pod, "container": container}
    return found.setdefault(f"{namespace}/{pod}/{container}", FoundJob(about, []))


def _device_name(device: str) -> str:
    """Translate a device plugin's id for a device into a name that the accounting can match."""
    if place := _GKE_DEVICE.fullmatch(device):
        return ".".join(filter(None, place.groups()))
    return device.partition("::")[0]  # The suffix only numbers the replicas of a shared GPU.
