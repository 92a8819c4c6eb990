"""Gives each GPU an id, and keeps it when the driver is opened again."""

from collections import Counter
from collections.abc import Collection

from gpustream.drivers.protocol import Tags


class Inventory:
    def __init__(self) -> None:
        self.gpus: list[Tags] = []
        """In the driver's order, then those that have gone, so that they report `up: 0`."""
        self.predecessors: dict[str, list[Tags]] = {}
        """By id: what stood in that GPU's place before, or it itself before its UUID was known."""
        self._settled: set[str] = set()
        """Ids that values may have gone out under. A new one would strand their alerts."""

    def update(self, found: list[Tags], unattached: Collection[int]) -> None:
        gone = {tags["id"]: tags for tags in self.gpus}
        gpus = _identify(found)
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

    def positions(self, ids: tuple[str, ...] | None) -> tuple[int, ...]:
        """Where the GPUs that have or had these ids are; None is all."""
        return tuple(
            position
            for position, gpu in enumerate(self.gpus)
            if ids is None
            or any(tags["id"] in ids for tags in (gpu, *self.predecessors.get(gpu["id"], ())))
        )


def has_uuid(tags: Tags) -> bool:
    return tags["id"] not in (tags.get("pci"), tags["index"])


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
