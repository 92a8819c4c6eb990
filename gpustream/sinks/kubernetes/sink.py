"""Keeps a node's annotations up to date with its GPUs."""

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

_PEAKED = ("gpu_util_percent", "memory_util_percent")
_SLOTS = 12
# Someone may have removed the annotations, or made the node anew.
_RECHECK_SECONDS = 300.0
_FIRST_SAMPLES_SECONDS = 60.0


def _dns_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", text):
        raise ValueError("expected a DNS name in lower case")
    return text


class KubernetesOptions(ViewOptions):
    node: Annotated[str, _dns_name] | None = None
    """The node's name. Default: the pipeline's host, in lower case."""
    style: Literal["gpustream", "alnair"] = "gpustream"
    """`alnair` gives that program's keys and units."""
    prefix: Annotated[str, lambda text: _dns_name(text.removesuffix("/"))] | None = None
    """Of each annotation's name. Default: `gpustream`; for `alnair`, `ai.centaurus.io`."""
    interval: Annotated[Duration, between(0.1, 86400, format_duration)] = 30.0
    """The least time between patches."""
    window: Span = 120.0
    """Of the peaks."""
    kubeconfig: Annotated[Path, Credential] | None = None
    """With a token, a token file or a client certificate; not `exec`. Default: in a pod, its
    service account; else `$KUBECONFIG` or `~/.kube/config`."""
    context: Annotated[str, Credential] | None = None
    """One of the kubeconfig's. Default: its current one."""
    service_account: Path = SERVICE_ACCOUNT
    """The folder that holds `token` and `ca.crt`."""
    proxy: Proxy | None = None
    """An HTTP proxy's URL, or `none`. Default: none in a pod; else the kubeconfig's `proxy-url`, or
    [the variables](sinks.md#proxies)."""
    strict_tls: bool | None = None
    """As `strict` in [Client TLS](#client-tls). Older EKS clusters need `false`. Default: `true`
    from Python 3.13, else `false`."""


class _Forbidden(GpustreamError):
    pass


class Kubernetes(View):
    options: KubernetesOptions

    def __init__(self, options: KubernetesOptions) -> None:
        super().__init__(options)
        self._prefix = options.prefix or (
            "ai.centaurus.io" if options.style == "alnair" else "gpustream"
        )
        self._node, self._with_processes = options.node, False
        self._peaks: dict[int, dict[tuple[str, str], float]] = defaultdict(dict)
        """By slot of time, GPU and field."""
        self._told: dict[str, annotations.Facts] = {}
        self._there: dict[str, str] = {}
        """Its own keys, as the server last had them."""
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
            self._peaks, self._told, self._patched = old._peaks, old._told, old._patched

    def observe(self, records: list[Record]) -> None:
        slot = self._peaks[self._slot()]
        for record in records:
            if record.kind == "sample" and record.tags["entity"] == "gpu":
                for name in _PEAKED:
                    if isinstance(value := record.values.get(name), float):
                        key = record.tags["id"], name
                        slot[key] = max(value, slot.get(key, value))

    async def serve(self, current: CurrentState) -> None:
        # Until then, a GPU that has given no sample has not vanished.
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
            if problem != self.problem:
                news = still_trying(problem) if problem else "working again"
                logger.log(
                    logging.WARNING if problem else logging.INFO, "%s: %s", self.options.name, news
                )
            self.problem = problem
            await anyio.sleep(self.options.interval)

    def _slot(self) -> int:
        slot = int(time.monotonic() * _SLOTS / self.options.window)
        for old in [old for old in self._peaks if old < slot - _SLOTS]:
            del self._peaks[old]
        return slot

    def _wanted(self, samples: list[Record]) -> dict[str, str]:
        self._slot()
        peaks: dict[str, dict[str, float]] = defaultdict(dict)
        for (gpu, name), value in (item for slot in self._peaks.values() for item in slot.items()):
            peaks[gpu][name] = max(value, peaks[gpu].get(name, value))
        self._told = {
            key: old if annotations.is_alike(old := self._told.get(key, {}), new) else new
            for key, new in annotations.facts(samples, peaks, self._with_processes).items()
        }
        shape = annotations.as_alnair if self.options.style == "alnair" else dict
        return {
            f"{self._prefix}/{key}": msgspec.json.encode(shape(own), order="sorted").decode()
            for key, own in self._told.items()
        }

    async def _update(self, samples: list[Record]) -> None:
        if len(hosts := {sample.tags["host"] for sample in samples}) > 1:
            raise GpustreamError("it is given samples of several hosts, and annotates one node")
        self._node = self._node or (hosts.pop().lower() if hosts else None)
        if not self._node:
            return
        if time.monotonic() - self._checked > _RECHECK_SECONDS:
            try:
                await self._request("GET", None)
            except _Forbidden:  # an empty patch changes nothing, and answers with the node too
                await self._request("PATCH", {})
        wanted = self._wanted(samples)
        keys = wanted.keys() | self._there.keys()
        if changes := {k: wanted.get(k) for k in keys if wanted.get(k) != self._there.get(k)}:
            self._patched = time.monotonic()
            await self._request("PATCH", {"metadata": {"annotations": changes}})

    async def _request(self, method: str, patch: dict[str, Any] | None, query: str = "") -> None:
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
            said = shorten(cluster.redact(answer.message()), 300)
            advice = "; set `node`, or NODE_NAME" * (answer.status == 404)
            kind = _Forbidden if answer.status == 403 else GpustreamError
            raise kind(f"{cluster.url}: HTTP {answer.status}: {said}{advice}")
        try:
            found = msgspec.json.decode(answer.body)["metadata"].get("annotations") or {}
        except (msgspec.MsgspecError, LookupError, TypeError, AttributeError):
            raise GpustreamError(f"{cluster.url} does not answer as Kubernetes does") from None
        own = re.compile(rf"{re.escape(self._prefix)}/gpu-([0-9]+|static)")
        self._there = {key: text for key, text in found.items() if own.fullmatch(key)}
        self._checked = time.monotonic()
