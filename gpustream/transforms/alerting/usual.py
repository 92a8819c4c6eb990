"""Works out how many lanes or links a GPU should have, from its own past and from its peers.

A board's stated maximum is no guide: many healthy GPUs sit in narrower slots, or have NVLink ports
with nothing connected. What a GPU has had before in the same slot, or what nearly all the host's
GPUs of its model have had, is evidence.
"""

from collections import defaultdict
from typing import NamedTuple

from gpustream.transforms.alerting.life import Life
from gpustream.transforms.alerting.subjects import Subject

_LEAST_PEERS = 2


class Usual(NamedTuple):
    value: int
    is_own: bool
    """Whether the GPU itself has had it. If not, its peers have."""

    def describe(self) -> str:
        whose = "it has had" if self.is_own else "the node's other GPUs of its model have"
        return f"{whose} {self.value}"


class UsualValues:
    """The usual value of one rule's field, for each GPU."""

    def __init__(self, rule_name: str, life: Life) -> None:
        self._name, self._life = rule_name, life
        self._highest: dict[str, int] = defaultdict(int)
        """By host. A GPU that is at this has no need to look at its peers."""

    def of(self, subject: Subject, value: int, with_peers: bool = True) -> Usual:
        """Note the GPU's present value, and return the one that it should have."""
        name, host = self._name, subject.tags["host"]
        if (slot := subject.tags.get("pci", "")) != subject.slot:
            subject.slot, subject.best, subject.accepted = slot, {}, {}
        if (accepted := subject.accepted.get(name)) is not None:
            subject.best[name] = int(accepted)
            if value <= accepted:
                return Usual(int(accepted), is_own=True)
            del subject.accepted[name]
        best = subject.best[name] = max(value, subject.best.get(name, 0))
        self._highest[host] = max(best, self._highest[host])
        if with_peers and best < self._highest[host] and (peers := self._of_peers(subject)) > best:
            return Usual(peers, is_own=False)
        return Usual(best, is_own=True)

    def _of_peers(self, subject: Subject) -> int:
        """Return the most that over two thirds of them have had. Halves may differ by design."""
        bests = sorted(
            other.best[self._name]
            for other in self._life.subjects.of(subject.tags["host"])
            if other is not subject and self._name in other.best
            if other.tags.get("model") == subject.tags.get("model")
        )
        return bests[(len(bests) - 1) // 3] if len(bests) >= _LEAST_PEERS else 0
