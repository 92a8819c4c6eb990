"""Keeps a Kubernetes node's annotations up to date with the state of its GPUs."""

import logging
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import anyio
import anyio.to_thread
import msgspec

from gpustream.component import Check
from gpustream.errors import GpustreamError
from gpustream.net.proxies import Proxy
from gpustream.options import Credential, Duration, Span, between
from gpustream.records import Record
from gpustream.sinks.base import View, ViewOptions
from gpustream.sinks.current import CurrentState
from gpustream.sinks.kubernetes import annotations
from gpustream.sinks.kubernetes.cluster import SERVICE_ACCOUNT, locate
from gpustream.units import format_duration
from gpustream.wording import shorten, still_trying

logger = logging.getLogger(__name__)

_PEAK_FIELDS = ("gpu_util_percent", "memory_util_percent")
# The window is divided into this many slots, each with its own peaks, so that old peaks can expire.
_SLOTS = 12
# The node is read again this often, since someone may have removed its annotations or recreated it.
_RECHECK_SECONDS = 300.0
_FIRST_SAMPLES_SECONDS = 60.0


def _dns_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise ValueError("expected a DNS name in lower case")
    return text


class KubernetesOptions(ViewOptions):
    """These are the options of the `kubernetes` sink."""

    node: Annotated[str, _dns_name] | None = None
    """The node's name. Default: the pipeline's host, in lower case."""
    style: Literal["gpustream", "alnair"] = "gpustream"
    """The keys and units of the annotations. `alnair` gives those of that program."""
    prefix: Annotated[str, lambda text: _dns_name(text.removesuffix("/"))] | None = None
    """The prefix of each annotation's name. Default: `gpustream`, or `ai.centaurus.io` for
    `alnair`."""
    interval: Annotated[Duration, between(0.1, 86400, format_duration)] = 30.0
    """The shortest time between two patches."""
    window: Span = 120.0
    """The time over which peak utilisation is taken."""
    kubeconfig: Annotated[Path, Credential] | None = None
    """A kubeconfig file that has a token, a token file or a client certificate. `exec` is not
    supported. Default: in a pod, its service account; else `$KUBECONFIG` or `~/.kube/config`."""
    context: Annotated[str, Credential] | None = None
    """The kubeconfig's context to use. Default: its current context."""
    service_account: Path = SERVICE_ACCOUNT
    """The folder that holds `token` and `ca.crt`."""
    proxy: Proxy | None = None
    """An HTTP proxy's URL, or `none`. Default: none in a pod; else the kubeconfig's `proxy-url`, or
    [the variables](sinks.md#proxies)."""
    strict_tls: bool | None = None
    """The same as `strict` in [Client TLS](#client-tls). Older EKS clusters need `false`. Default:
    `true` from Python 3.13, else `false`."""


class _Forbidden(GpustreamError):
    """The API server has answered 403."""


class Kubernetes(View):
    """This view patches the node's annotations when its GPUs have changed enough to matter."""

    options: KubernetesOptions

    def __init__(self, options: KubernetesOptions) -> None:
        super().__init__(options)
        self._prefix = options.prefix or (
            "ai.centaurus.io" if options.style == "alnair" else "gpustream"
        )
        self._node, self._with_processes = options.node, False
        self._peaks: dict[int, dict[tuple[str, str], float]] = defaultdict(dict)
        """This holds the highest value in each time slot, by GPU and field."""
        self._published: dict[str, annotations.Facts] = {}
        """This holds the contents that were last chosen for each annotation."""
        self._on_server: dict[str, str] = {}
        """These are the sink's annotations as the server last reported them."""
        self._checked = self._patched = -float("inf")

    def check(self, check: Check) -> None:
        self._with_processes = "process_memory_bytes" in (check.fields or ())
        taken = "another sink writes these annotations"
        check.claim(("annotations", self.options.node, self._prefix), taken, "prefix")

    async def probe(self, host: str) -> str:
        self._node = self._node or host.lower()
        await self._request("PATCH", {}, query="?dryRun=All")
        return f"it may annotate the node {self._node}"

    def inherit(self, old: View) -> None:
        self.problem = old.problem
        if isinstance(old, Kubernetes) and old.options.window == self.options.window:
            self._peaks, self._published, self._patched = old._peaks, old._published, old._patched

    def observe(self, records: list[Record]) -> None:
        slot = self._peaks[self._current_slot()]
        for record in records:
            if record.kind == "sample" and record.tags["entity"] == "gpu":
                for name in _PEAK_FIELDS:
                    if isinstance(value := record.values.get(name), float):
                        key = record.tags["id"], name
                        slot[key] = max(value, slot.get(key, value))

    async def serve(self, current: CurrentState) -> None:
        # The first patch waits for samples, or it would remove the annotations of healthy GPUs.
        with anyio.move_on_after(_FIRST_SAMPLES_SECONDS):
            while not current.samples():  # noqa: ASYNC110
                await anyio.sleep(0.1)
        await anyio.sleep(min(self.options.interval, 2.0))
        while True:
            await anyio.sleep(max(self._patched + self.options.interval - time.monotonic(), 0))
            try:
                await self._update(current.samples())
                problem = None
            except GpustreamError as error:
                problem = str(error)
            if problem and problem != self.problem:
                logger.warning("%s: %s", self.options.name, still_trying(problem))
            elif self.problem and not problem:
                logger.info("%s: working again", self.options.name)
            self.problem = problem
            await anyio.sleep(self.options.interval)

    def _current_slot(self) -> int:
        """Return the number of the present time slot, and drop those that have left the window."""
        slot = int(time.monotonic() * _SLOTS / self.options.window)
        for old in [old for old in self._peaks if old < slot - _SLOTS]:
            del self._peaks[old]
        return slot

    def _wanted_annotations(self, samples: list[Record]) -> dict[str, str]:
        """Return the text that each annotation should have. One that has hardly changed is kept."""
        self._current_slot()
        peaks: dict[str, dict[str, float]] = defaultdict(dict)
        for (gpu, name), value in (item for slot in self._peaks.values() for item in slot.items()):
            peaks[gpu][name] = max(value, peaks[gpu].get(name, value))
        self._published = {
            key: old if annotations.is_alike(old := self._published.get(key, {}), new) else new
            for key, new in annotations.facts(samples, peaks, self._with_processes).items()
        }
        shape = annotations.as_alnair if self.options.style == "alnair" else dict
        return {
            f"{self._prefix}/{key}": msgspec.json.encode(shape(facts), order="sorted").decode()
            for key, facts in self._published.items()
        }

    async def _update(self, samples: list[Record]) -> None:
        """Patch the annotations that differ from what the server has, and remove stale ones."""
        if len(hosts := {sample.tags["host"] for sample in samples}) > 1:
            raise GpustreamError("it is given samples of several hosts, and annotates one node")
        self._node = self._node or (hosts.pop().lower() if hosts else None)
        if not self._node:
            return
        if time.monotonic() - self._checked > _RECHECK_SECONDS:
            try:
                await self._request("GET", None)
            except _Forbidden:  # An empty patch changes nothing, and also returns the node.
                await self._request("PATCH", {})
        wanted = self._wanted_annotations(samples)
        keys = wanted.keys() | self._on_server.keys()
        if changes := {
            key: wanted.get(key) for key in keys if wanted.get(key) != self._on_server.get(key)
        }:
            self._patched = time.monotonic()
            await self._request("PATCH", {"metadata": {"annotations": changes}})

    async def _request(self, method: str, patch: dict[str, Any] | None, query: str = "") -> None:
        """Read or patch the node, and note which of the sink's annotations it now has."""
        options, self._checked = self.options, -float("inf")
        cluster = await anyio.to_thread.run_sync(
            locate,
            options.kubeconfig,
            options.context,
            options.service_account,
            options.proxy,
            options.strict_tls,
            abandon_on_cancel=True,
        )
        path = f"/api/v1/nodes/{quote(self._node or '', safe='')}{query}"
        body = None if patch is None else msgspec.json.encode(patch)
        answer = await cluster.request(method, path, body)
        if answer.status != 200:
            text = shorten(cluster.redact(answer.message()), 300)
            advice = "; set `node`, or NODE_NAME" if answer.status == 404 else ""
            kind = _Forbidden if answer.status == 403 else GpustreamError
            raise kind(f"{cluster.url}: HTTP {answer.status}: {text}{advice}")
        try:
            found = msgspec.json.decode(answer.body)["metadata"].get("annotations") or {}
        except (msgspec.MsgspecError, LookupError, TypeError, AttributeError):
            raise GpustreamError(f"{cluster.url} does not answer as Kubernetes does") from None
        our_names = re.compile(rf"{re.escape(self._prefix)}/gpu-([0-9]+|static)")
        self._on_server = {key: text for key, text in found.items() if our_names.fullmatch(key)}
        self._checked = time.monotonic()
