"""Gives each GPU an id, and keeps it when the driver is opened again."""

from collections import Counter

from gpustream.drivers.protocol import Tags


def identify(found: list[Tags], vendor: str) -> list[Tags]:
    """Full tags. The id is the UUID; failing that, or if two share it, the address or index."""
    uses = Counter(tags.get("id") for tags in found)
    gpus = []
    for index, tags in enumerate(found):
        uuid = tags.get("id") if uses[tags.get("id")] == 1 else None
        identity = {"id": uuid or tags.get("pci") or str(index)}
        gpus.append({"entity": "gpu", **identity, "index": str(index), "vendor": vendor})
        gpus[-1] |= tags | identity
    return gpus


def reconcile(known: list[Tags], found: list[Tags]) -> list[Tags]:
    """`found` in order, then the known GPUs that have gone, so that those report `up: 0`."""
    gone = {tags["id"]: tags for tags in known}
    newcomers = [tags for tags in found if gone.pop(tags["id"], None) is None]
    gpus = list(found)
    for tags in newcomers:
        if old := next((old for old in gone.values() if _same_place(old, tags)), None):
            del gone[old["id"]]
            if _has_uuid(old) and not _has_uuid(tags):
                gpus[gpus.index(tags)] = old | {"index": tags["index"]}
    return gpus + list(gone.values())


def _has_uuid(tags: Tags) -> bool:
    return tags["id"] not in (tags.get("pci"), tags["index"])


def _same_place(one: Tags, other: Tags) -> bool:
    tag = "pci" if "pci" in one and "pci" in other else "index"
    return one[tag] == other[tag]
