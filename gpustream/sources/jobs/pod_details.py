"""Asks Kubernetes' API server for what the kubelet does not tell: a pod's UID, owner and labels."""

import logging
import math
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

import anyio

from gpustream.errors import GpustreamError
from gpustream.formats.prometheus.text import safe_name
from gpustream.net.kubernetes_access import ApiAccess, Refused
from gpustream.records import POD_LABEL_PREFIX
from gpustream.throttle import Throttle
from gpustream.wording import still_trying

logger = logging.getLogger(__name__)

Pod = tuple[str, str]
"""This is a pod's namespace and name."""

# A pod is read again this often, since a new one can take its name and GPUs between two looks.
_REFRESH_SECONDS, _RETRY_SECONDS = 120.0, 10.0
_LONGEST_WAIT_SECONDS = 3.0
_MOST_LABELS = 64


class PodDetails:
    """This remembers the tags of the pods that have GPUs. A failure leaves them as they were."""

    def __init__(self, access: ApiAccess, label_patterns: tuple[str, ...]) -> None:
        self._access, self._patterns = access, label_patterns
        self._tags: dict[Pod, dict[str, str]] = {}
        self._due: dict[Pod, float] = {}
        self._log = Throttle()

    async def of(self, pods: Iterable[Pod]) -> dict[Pod, dict[str, str]]:
        """Return the tags of those pods that could be read, and forget all other pods."""
        self._due = {pod: self._due.get(pod, -math.inf) for pod in pods}
        self._tags = {pod: tags for pod, tags in self._tags.items() if pod in self._due}
        # Jobs must still be found while the API server is slow.
        with anyio.move_on_after(_LONGEST_WAIT_SECONDS):
            for pod in [pod for pod, due in self._due.items() if due <= anyio.current_time()]:
                await self._read(pod)
        return self._tags

    async def probe(self) -> None:
        """Raise GpustreamError unless pods can be read. The one asked for need not exist."""
        try:
            await self._access.call("GET", "/api/v1/namespaces/default/pods/gpustream-probe")
        except Refused as error:
            if error.status != 404:
                raise

    async def _read(self, pod: Pod) -> None:
        self._due[pod] = anyio.current_time() + _RETRY_SECONDS
        namespace, name = (quote(part, safe="") for part in pod)
        try:
            found = await self._access.call("GET", f"/api/v1/namespaces/{namespace}/pods/{name}")
        except GpustreamError as error:
            is_deleted = isinstance(error, Refused) and error.status == 404
            if not is_deleted and self._log.allows():
                logger.warning("pods have no UID, owner or labels: %s", still_trying(str(error)))
            return
        self._tags[pod] = tags_of(found["metadata"], self._patterns)
        self._due[pod] = anyio.current_time() + _REFRESH_SECONDS


def tags_of(metadata: dict[str, Any], label_patterns: tuple[str, ...]) -> dict[str, str]:
    """Return a pod's tags. Of its labels, only those whose names match a pattern become tags."""
    labels: dict[str, str] = metadata.get("labels") or {}
    wanted = [
        name for name in sorted(labels) if any(re.search(each, name) for each in label_patterns)
    ]
    tags = {POD_LABEL_PREFIX + safe_name(name): labels[name] for name in wanted[:_MOST_LABELS]}
    tags["pod_owner_kind"], tags["pod_owner"] = _owner(
        metadata.get("ownerReferences") or [], labels
    )
    return {tag: text for tag, text in (tags | {"pod_uid": metadata.get("uid")}).items() if text}


def _owner(references: list[dict[str, Any]], labels: dict[str, str]) -> tuple[str, str]:
    """Return the kind and name of the pod's top-level owner.

    The pod's labels tell the usual owners of its owner, so no right to read those is needed.
    """
    owner = next((each for each in references if each.get("controller")), {})
    kind, name = owner.get("kind", ""), owner.get("name", "")
    if kind == "ReplicaSet" and name.endswith(suffix := f"-{labels.get('pod-template-hash')}"):
        return "Deployment", name.removesuffix(suffix)
    if kind == "Job" and (job_set := labels.get("jobset.sigs.k8s.io/jobset-name")):
        return "JobSet", job_set
    if kind == "StatefulSet" and (group := labels.get("leaderworkerset.sigs.k8s.io/name")):
        return "LeaderWorkerSet", group
    return kind, name
