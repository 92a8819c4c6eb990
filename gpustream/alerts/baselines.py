"""Works out how many lanes or links a GPU should have, from its own past and from its peers.

A board's stated maximum is no guide: many healthy GPUs sit in narrower slots, or have NVLink ports
with nothing connected. What a GPU has had before in the same slot, or what nearly all the host's
GPUs of its model have had, is evidence.
"""

from collections import defaultdict
from typing import NamedTuple

from gpustream.alerts.lifecycle import AlertLifecycle
from gpustream.alerts.state import SeriesState

_ALIKE_IN = ("model", "link_layer", "role")
_LEAST_PEERS = 2


class Baseline(NamedTuple):
    """This is the number of lanes or links that a GPU should have."""

    value: int
    is_own: bool
    """This is true if the GPU itself has had the value, and false if only its peers have."""

    def describe(self) -> str:
        """Say where the number comes from, for an alert's message."""
        whose = "it has had" if self.is_own else "the node's other GPUs of its model have"
        return f"{whose} {self.value}"


class Baselines:
    """This works out each GPU's baseline for one rule's field."""

    def __init__(self, rule_name: str, lifecycle: AlertLifecycle) -> None:
        self._name, self._lifecycle = rule_name, lifecycle
        self._highest: dict[str, int] = defaultdict(int)
        """This is the highest value on each host. A GPU that has it need not look at its peers."""

    def of(self, state: SeriesState, value: int, with_peers: bool = True) -> Baseline:
        """Note the GPU's present value, and return the one that it should have."""
        name, host = self._name, state.tags["host"]
        if (slot := state.tags.get("pci", "")) != state.slot:
            state.slot, state.best, state.accepted = slot, {}, {}
        if (accepted := state.accepted.get(name)) is not None:
            state.best[name] = int(accepted)
            if value <= accepted:
                return Baseline(int(accepted), is_own=True)
            del state.accepted[name]
        best = state.best[name] = max(value, state.best.get(name, 0))
        self._highest[host] = max(best, self._highest[host])
        if with_peers and best < self._highest[host] and (peers := self._of_peers(state)) > best:
            return Baseline(peers, is_own=False)
        return Baseline(best, is_own=True)

    def _of_peers(self, state: SeriesState) -> int:
        """Return the value that over two thirds of the GPU's peers have reached.

        A simple majority would not do, because the two halves of a machine may differ by design.
        """
        bests = sorted(
            other.best[self._name]
            for other in self._lifecycle.states.of(state.tags["host"])
            if other is not state and self._name in other.best
            if all(other.tags.get(tag) == state.tags.get(tag) for tag in _ALIKE_IN)
        )
        return bests[(len(bests) - 1) // 3] if len(bests) >= _LEAST_PEERS else 0
