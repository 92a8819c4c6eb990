"""Writes a Kubernetes Event for each firing and resolution, on the node and on the pods it hit.

An Event's name comes from its alert, so one that is sent again after a restart is not shown twice.
"""

import hashlib
import logging
from collections import deque
from typing import Any, NamedTuple
from urllib.parse import quote

from gpustream.formats import advice
from gpustream.net.kubernetes_access import Refused
from gpustream.records import Record, is_fault_of_node, is_firing
from gpustream.sinks.kubernetes.condition import describe, is_hardware_fault, reason_of, timestamp
from gpustream.sinks.kubernetes.node_api import NodeApi
from gpustream.throttle import Throttle
from gpustream.wording import shorten

logger = logging.getLogger(__name__)

_MOST_WAITING = 1000
_LONGEST_MESSAGE = 1000
_NODES_NAMESPACE = "default"


class _Pod(NamedTuple):
    namespace: str
    name: str


class EventWriter:
    """Give this each alert with `add`, and call `send` until it succeeds."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Record, _Pod | None, str]] = deque(maxlen=_MOST_WAITING)
        """Each alert comes with the pod that its Event is on, if any, and that pod's UID."""
        self._node_uid = ""
        self._log = Throttle()

    def add(self, alert: Record, jobs: list[Record]) -> None:
        """Queue an alert's Events. `jobs` are those that are running now."""
        is_of_job = alert.tags["entity"] == "job" and "pod" in alert.tags
        if not (is_of_job or (alert.rank and is_fault_of_node(alert))):
            return
        if not is_of_job:
            self._waiting.append((alert, None, ""))
        if is_firing(alert):
            self._waiting += ((alert, pod, uid) for pod, uid in _pods_hit(alert, jobs).items())

    async def send(self, node: NodeApi) -> None:
        """Create the Events that wait. Raise GpustreamError if one must be tried again."""
        while self._waiting:
            entry = alert, pod, uid = self._waiting[0]
            try:
                about = await self._pod(node, pod, uid) if pod else await self._node(node)
                await _create(node, _event(alert, about, node.name))
            except Refused as error:
                # A pod may be going away. A missing right is reported when the node's Event fails.
                is_final = error.status in (400, 403, 404, 422) if pod else error.status == 422
                if error.status != 409 and not is_final:
                    raise
                if is_final and error.status != 404 and self._log.allows():
                    logger.warning("kubernetes: an Event was not written: %s", error)
            if self._waiting and self._waiting[0] is entry:
                self._waiting.popleft()

    async def probe(self, node: NodeApi) -> None:
        """Raise GpustreamError unless the server would take an Event. It stores none."""
        tags = {"host": node.name, "entity": "node", "id": node.name}
        alert = Record("alert", 0, tags, {"message": "a test"})
        await _create(node, _event(alert, await self._node(node), node.name), "?dryRun=All")

    async def _node(self, node: NodeApi) -> dict[str, str]:
        self._node_uid = self._node_uid or (await node.read("/status"))["metadata"].get("uid", "")
        return {"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": self._node_uid}

    async def _pod(self, node: NodeApi, pod: _Pod, uid: str) -> dict[str, str]:
        """Return a reference to a pod. `kubectl describe` shows only Events that have its UID."""
        path = f"/api/v1/namespaces/{quote(pod.namespace, safe='')}/pods/{quote(pod.name, safe='')}"
        try:
            uid = uid or (await node.access.call("GET", path))["metadata"].get("uid", "")
        except Refused as error:
            if error.status != 403:
                raise
        return {"apiVersion": "v1", "kind": "Pod", "uid": uid} | pod._asdict()


def _pods_hit(alert: Record, jobs: list[Record]) -> dict[_Pod, str]:
    """Return the pods on an alert's device, or all with a GPU for a critical fault of the node."""
    tags = alert.tags
    devices = {tags["id"], tags.get("parent"), *tags.get("serves", "").split(",")}
    is_for_all = (
        tags["entity"] in ("node", "nvswitch")
        and is_hardware_fault(alert)
        and tags["severity"] == "critical"
    )
    shared = tags.get("job_ids", "").split(",")
    hit = [
        job.tags
        for job in jobs
        # An alert is offered again after a restart, when other pods may have its GPU.
        if int(job.values.get("start_us", 0)) <= alert.time_us
        if is_for_all
        or job.tags["id"] in shared
        or devices.intersection(str(job.values.get("devices")).split(","))
    ]
    return {
        _Pod(each["namespace"], each["pod"]): each.get("pod_uid", "")
        for each in (*hit, tags)
        if "pod" in each and "namespace" in each
    }


def _event(alert: Record, about: dict[str, str], node: str) -> dict[str, Any]:
    is_warning = is_firing(alert) and alert.rank
    what = advice.what_to_do(alert) if is_firing(alert) else ""
    ending = f". What to do: {what}." if what else ""
    identity = repr((alert.values.get("alert_id"), is_firing(alert), about["name"]))
    digest = hashlib.blake2b(identity.encode(), digest_size=8).hexdigest()
    when = timestamp(alert.time_us / 1e6)
    return {
        "metadata": {
            "name": f"{about['name'][:200].rstrip('.-')}.{digest}",
            "namespace": about.get("namespace", _NODES_NAMESPACE),
        },
        "involvedObject": about,
        "type": "Warning" if is_warning else "Normal",
        "reason": reason_of(alert) + ("" if is_firing(alert) else "Resolved"),
        "message": shorten(describe(alert), _LONGEST_MESSAGE - len(ending)) + ending,
        "source": {"component": "gpustream", "host": node},
        "firstTimestamp": when,
        "lastTimestamp": when,
        "count": 1,
    }


async def _create(node: NodeApi, event: dict[str, Any], query: str = "") -> None:
    namespace = quote(event["metadata"]["namespace"], safe="")
    await node.access.call("POST", f"/api/v1/namespaces/{namespace}/events{query}", event)
