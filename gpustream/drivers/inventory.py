"""Gives each GPU an id, and keeps that id when the driver is opened again."""

from collections import Counter
from collections.abc import Collection, Sequence

from gpustream import node
from gpustream.drivers.protocol import Tags


class Inventory:
    """An inventory lists the GPUs of one driver, including any that it no longer finds."""

    def __init__(self, remembered: Sequence[Tags] = ()) -> None:
        self._remembered = remembered
        """These are an earlier run's GPUs. They identify a GPU that is dead when this run
        starts."""
        self.gpus: list[Tags] = []
        """The GPUs are in the driver's order. Any that have gone come last, and report `up: 0`."""
        self.predecessors: dict[str, list[Tags]] = {}
        """This maps an id to the earlier tags of that GPU's place: those of a GPU that it replaced,
        or its own from before its UUID was known."""
        self.attached_us: dict[str, int] = {}
        """This maps a PCI address to the last time that the driver opened with that GPU working."""
        self._published_ids: set[str] = set()
        """Values may have been sent under these ids. If such an id changed, its alerts could never
        resolve."""

    def update(self, found: list[Tags], unattached: Collection[int]) -> None:
        """Take the driver's list of GPUs, and match each to the GPU that was known in its place.

        `unattached` holds the positions of the GPUs that cannot be read yet.
        """
        gone = {tags["id"]: tags for tags in self.gpus}
        gpus = _identify(found)
        attached = (tags for at, tags in enumerate(gpus) if at not in unattached)
        self.attached_us = {tags["pci"]: node.now_us() for tags in attached if "pci" in tags}
        if not self.gpus:
            for position in unattached:
                gpus[position] = self._recognise(gpus[position], gpus)
        newcomers = [tags for tags in gpus if gone.pop(tags["id"], None) is None]
        for tags in newcomers:
            if old := next((old for old in gone.values() if _same_place(old, tags)), None):
                del gone[old["id"]]
                is_replacement = has_uuid(old) and has_uuid(tags)
                if old["id"] in self._published_ids and not is_replacement:
                    gpus[gpus.index(tags)] = old | {"index": tags["index"]}
                else:
                    self.predecessors[tags["id"]] = [*self.predecessors.pop(old["id"], ()), old]
        self.gpus = gpus + list(gone.values())
        self._published_ids.update(
            tags["id"] for at, tags in enumerate(gpus) if has_uuid(tags) or at not in unattached
        )

    def _recognise(self, tags: Tags, gpus: list[Tags]) -> Tags:
        """Return an earlier run's tags for a GPU that gives no UUID, or else `tags` unchanged."""
        here = {gpu["id"] for gpu in gpus}
        # An index identifies a GPU only if no other GPU has been added, removed or moved.
        unmoved = len(gpus) == len(self._remembered) and all(
            gpu["id"] == old["id"] or not has_uuid(gpu)
            for gpu, old in zip(gpus, self._remembered, strict=True)
        )
        if has_uuid(tags) or not ("pci" in tags or unmoved):
            return tags
        for old in self._remembered:
            if has_uuid(old) and old["id"] not in here and _same_place(old, tags):
                return old | {"index": tags["index"]}
        return tags

    def positions(self, ids: tuple[str, ...] | None) -> tuple[int, ...]:
        """Return the positions of the GPUs that have or once had these ids. None selects all."""
        return tuple(
            position
            for position, gpu in enumerate(self.gpus)
            if ids is None
            or any(tags["id"] in ids for tags in (gpu, *self.predecessors.get(gpu["id"], ())))
        )


def has_uuid(tags: Tags) -> bool:
    """Return whether the GPU's id is its UUID, rather than its PCI address or its index."""
    return tags["id"] not in (tags.get("pci"), tags.get("index"))


def _identify(found: list[Tags]) -> list[Tags]:
    """Return the full tags of each GPU that the driver has found.

    The id is the UUID. If that is missing, or two GPUs share it, the id is the PCI address or else
    the index.
    """
    uses = Counter(tags.get("id") for tags in found)
    gpus = []
    for index, tags in enumerate(found):
        uuid = tags.get("id") if uses[tags.get("id")] == 1 else None
        identity = {"id": uuid or tags.get("pci") or str(index)}
        gpus.append({"entity": "gpu", **identity, "index": str(index)} | tags | identity)
    return gpus


def _same_place(first: Tags, second: Tags) -> bool:
    """Return whether two GPUs have the same PCI address or, if one lacks it, the same index."""
    tag = "pci" if "pci" in first and "pci" in second else "index"
    return first[tag] == second[tag]
