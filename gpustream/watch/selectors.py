"""Parses and matches selectors, which name a GPU by its index, UUID or PCI address."""

import re
from collections.abc import Iterable, Sequence

from gpustream.drivers.inventory import has_uuid
from gpustream.drivers.protocol import Tags
from gpustream.errors import UnknownName

_INDEX = re.compile(r"[0-9]{1,6}")
_PCI = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?")
_UUID = re.compile(r"(?:gpu-)?([0-9a-f][0-9a-f-]{7,63})")

Selection = tuple[str, ...] | None
"""A selection is a list of selectors. None means every GPU, including any that appear later."""


def parse_selection(selectors: Iterable[str | int]) -> Selection:
    """Check selectors, which may be separated by commas, and return them as a selection.

    The result is None for `all`. This raises ValueError for a text that cannot name a GPU.
    """
    texts = [part.strip() for selector in selectors for part in str(selector).split(",")]
    if not texts:
        raise ValueError("names no GPU")
    if [text.lower() for text in texts] == ["all"]:
        return None
    if not all(map(normal_form, texts)):
        raise ValueError("expected all, or GPU indexes, UUIDs and PCI addresses")
    return tuple(dict.fromkeys(texts))


def resolve(gpus: Sequence[Tags], selection: Selection) -> tuple[str, ...] | None:
    """Return the ids of the selected GPUs in that order, or raise UnknownName if one is absent."""
    if selection is None:
        return None
    ids = []
    for selector in selection:
        if not (named := [gpu["id"] for gpu in gpus if names_gpu(selector, gpu)]):
            here = ", ".join(
                f"{gpu['index']} ({gpu['id'] if has_uuid(gpu) else 'no UUID; is it lost?'})"
                for gpu in gpus
                if gpu["entity"] == "gpu"
            )
            raise UnknownName(f"there is no GPU {selector!r}; this node has {here}")
        ids += named
    return tuple(dict.fromkeys(ids))


def selects(selection: Selection, device: Tags) -> bool:
    """Return whether a selection includes a GPU, or the GPU that this part belongs to."""
    if not selection:
        return True
    gpu = device | {"id": device.get("parent", device["id"])}
    return any(names_gpu(selector, gpu) for selector in selection)


def names_gpu(selector: str, gpu: Tags) -> bool:
    """Return whether a selector is this GPU's index, UUID or PCI address."""
    names = {normal_form(gpu.get(tag, "")) for tag in ("index", "id", "pci")} - {""}
    return normal_form(selector) in names and gpu.get("entity") != "nvswitch"


def normal_form(text: str) -> str:
    """Return a selector in one standard spelling, or an empty text if it cannot name a GPU."""
    text = text.lower()
    if _INDEX.fullmatch(text):
        return str(int(text))
    if address := _PCI.fullmatch(text):
        return ":".join(str(int(part or "0", 16)) for part in address.groups())
    return uuid[1] if (uuid := _UUID.fullmatch(text)) else ""
