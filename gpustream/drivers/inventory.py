"""Gives each GPU an id, and keeps it when the driver is opened again."""

from collections import Counter
from collections.abc import Collection, Sequence

from gpustream import node
from gpustream.drivers.protocol import Tags


class Inventory:
    def __init__(self, remembered: Sequence[Tags] = ()) -> None:
        self._remembered = remembered
        """The GPUs of an earlier run, by which to name one that is dead at this run's start."""
        self.gpus: list[Tags] = []
        """In the driver's order, then those that have gone, so that they report `up: 0`."""
        self.predecessors: dict[str, list[Tags]] = {}
        """By id: what stood in that GPU's place before, or it itself before its UUID was known."""
        self.attached_us: dict[str, int] = {}
        """By PCI address: when the driver was last opened with that GPU working."""
        self._settled: set[str] = set()
        """Ids that values may have gone out under. A new one would strand their alerts."""

    def update(self, found: list[Tags], unattached: Collection[int]) -> None:
        gone = {tags["id"]: tags for tags in self.gpus}
        gpus = _identify(found)
        attached = (tags for at, tags in enumerate(gpus) if at not in unattached)
        self.attached_us = {tags["pci"]: node.now_us() for tags in attached if "pci" in tags}
        for position in unattached if not self.gpus else ():
            gpus[position] = self._recognise(gpus[position], gpus)
        newcomers = [tags for tags in gpus if gone.pop(tags["id"], None) is None]
        for tags in newcomers:
            if old := next((old for old in gone.values() if _same_place(old, tags)), None):
                del gone[old["id"]]
                is_another = has_uuid(old) and has_uuid(tags)
                if old["id"] in self._settled and not is_another:
                    gpus[gpus.index(tags)] = old | {"index": tags["index"]}
                else:
                    self.predecessors[tags["id"]] = [*self.predecessors.pop(old["id"], ()), old]
        self.gpus = gpus + list(gone.values())
        self._settled.update(
            tags["id"] for at, tags in enumerate(gpus) if has_uuid(tags) or at not in unattached
        )

    def _recognise(self, tags: Tags, gpus: list[Tags]) -> Tags:
        here = {gpu["id"] for gpu in gpus}
        # An index alone tells which it is only if no other GPU has come, gone or moved.
        unmoved = len(gpus) == len(self._remembered) and all(
            gpu["id"] == old["id"] or not has_uuid(gpu)
            for gpu, old in zip(gpus, self._remembered, strict=True)
        )
        for old in self._remembered if not has_uuid(tags) and ("pci" in tags or unmoved) else ():
            if has_uuid(old) and old["id"] not in here and _same_place(old, tags):
                return old | {"index": tags["index"]}
        return tags

    def positions(self, ids: tuple[str, ...] | None) -> tuple[int, ...]:
        """Where the GPUs that have or had these ids are; None is all."""
        return tuple(
            position
            for position, gpu in enumerate(self.gpus)
            if ids is None
            or any(tags["id"] in ids for tags in (gpu, *self.predecessors.get(gpu["id"], ())))
        )


def has_uuid(tags: Tags) -> bool:
    return tags["id"] not in (tags.get("pci"), tags.get("index"))


def _identify(found: list[Tags]) -> list[Tags]:
    """Full tags. The id is the UUID; failing that, or if two share it, the address or index."""
    uses = Counter(tags.get("id") for tags in found)
    gpus = []
    for index, tags in enumerate(found):
        uuid = tags.get("id") if uses[tags.get("id")] == 1 else None
        identity = {"id": uuid or tags.get("pci") or str(index)}
        gpus.append({"entity": "gpu", **identity, "index": str(index)} | tags | identity)
    return gpus


def _same_place(one: Tags, other: Tags) -> bool:
    tag = "pci" if "pci" in one and "pci" in other else "index"
    return one[tag] == other[tag]
