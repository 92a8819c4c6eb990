"""Keeps a node's annotations up to date with the state of its GPUs."""

import math
import re
import time
from collections import defaultdict
from typing import Any

import msgspec

from gpustream.records import Record
from gpustream.sinks.kubernetes import annotations
from gpustream.sinks.kubernetes.node_api import NodeApi
from gpustream.sinks.kubernetes.options import KubernetesOptions

_PEAK_FIELDS = ("gpu_util_percent", "memory_util_percent")
# The window is divided into this many slots, each with its own peaks, so that old peaks can expire.
_SLOTS = 12
# The node is read again this often, since someone may have removed its annotations or recreated it.
_RECHECK_SECONDS = 300.0


class Annotator:
    """This patches the node's annotations when its GPUs have changed enough to matter."""

    def __init__(self, options: KubernetesOptions) -> None:
        self.prefix = options.prefix or (
            "ai.centaurus.io" if options.style == "alnair" else "gpustream"
        )
        self.with_processes = False
        self._options = options
        self._peaks: dict[int, dict[tuple[str, str], float]] = defaultdict(dict)
        """This holds the highest value in each time slot, by GPU and field."""
        self._published: dict[str, annotations.Facts] = {}
        """This holds the contents that were last chosen for each annotation."""
        self._on_server: dict[str, str] = {}
        """These are the sink's annotations as the server last reported them."""
        self._checked = self._patched = -math.inf

    def inherit(self, old: "Annotator") -> None:
        """Take over the peaks from before a reload."""
        if old._options.window == self._options.window:
            self._peaks, self._published, self._patched = old._peaks, old._published, old._patched

    def observe(self, records: list[Record]) -> None:
        """Note the peaks in these records."""
        slot = self._peaks[self._current_slot()]
        for record in records:
            if record.kind == "sample" and record.tags["entity"] == "gpu":
                for name in _PEAK_FIELDS:
                    if isinstance(value := record.values.get(name), float):
                        key = record.tags["id"], name
                        slot[key] = max(value, slot.get(key, value))

    def seconds_until_due(self) -> float:
        """Return how long it is until another patch is allowed."""
        return max(self._patched + self._options.interval - time.monotonic(), 0)

    async def update(self, node: NodeApi, samples: list[Record]) -> None:
        """Patch the annotations that differ from what the server has, and remove stale ones."""
        if time.monotonic() - self._checked > _RECHECK_SECONDS:
            self._note(await node.read(""))
        wanted = self._wanted_annotations(samples)
        keys = wanted.keys() | self._on_server.keys()
        if changes := {
            key: wanted.get(key) for key in keys if wanted.get(key) != self._on_server.get(key)
        }:
            self._patched, self._checked = time.monotonic(), -math.inf
            self._note(await node.patch("", {"metadata": {"annotations": changes}}))

    def _note(self, node: dict[str, Any]) -> None:
        """Note which of the sink's annotations the node has."""
        found = node["metadata"].get("annotations") or {}
        our_names = re.compile(rf"{re.escape(self.prefix)}/gpu-([0-9]+|static)")
        self._on_server = {key: text for key, text in found.items() if our_names.fullmatch(key)}
        self._checked = time.monotonic()

    def _current_slot(self) -> int:
        """Return the number of the present time slot, and drop those that have left the window."""
        slot = int(time.monotonic() * _SLOTS / self._options.window)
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
            for key, new in annotations.facts(samples, peaks, self.with_processes).items()
        }
        shape = annotations.as_alnair if self._options.style == "alnair" else dict
        return {
            f"{self.prefix}/{key}": msgspec.json.encode(shape(facts), order="sorted").decode()
            for key, facts in self._published.items()
        }
