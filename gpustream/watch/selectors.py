"""The ways to name a GPU: by index, UUID or PCI address."""

import re
from collections.abc import Iterable, Sequence

from gpustream.drivers.inventory import has_uuid
from gpustream.drivers.protocol import Tags
from gpustream.errors import UnknownName

_INDEX = re.compile(r"[0-9]{1,6}")
_PCI = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?")
_UUID = re.compile(r"(?:gpu-)?([0-9a-f][0-9a-f-]{7,63})")

Selection = tuple[str, ...] | None
"""None is every GPU, including any that appear later."""


def parse_selection(selectors: Iterable[str | int]) -> Selection:
    texts = [part.strip() for selector in selectors for part in str(selector).split(",")]
    if not texts:
        raise ValueError("names no GPU")
    if [text.lower() for text in texts] == ["all"]:
        return None
    if not all(map(_normal_form, texts)):
        raise ValueError("expected all, or GPU indexes, UUIDs and PCI addresses")
    return tuple(dict.fromkeys(texts))


def resolve(gpus: Sequence[Tags], selection: Selection) -> tuple[str, ...] | None:
    """The ids of the GPUs named, in that order. UnknownName if one is not here."""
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
    """A part goes with its GPU."""
    if not selection:
        return True
    gpu = device | {"id": device.get("parent", device["id"])}
    return any(names_gpu(selector, gpu) for selector in selection)


def names_gpu(selector: str, gpu: Tags) -> bool:
    names = {_normal_form(gpu.get(tag, "")) for tag in ("index", "id", "pci")} - {""}
    return _normal_form(selector) in names and gpu.get("entity") != "nvswitch"


def _normal_form(text: str) -> str:
    """One spelling for all that name the same GPU; empty if `text` can name none."""
    text = text.lower()
    if _INDEX.fullmatch(text):
        return str(int(text))
    if address := _PCI.fullmatch(text):
        return ":".join(str(int(part or "0", 16)) for part in address.groups())
    return uuid[1] if (uuid := _UUID.fullmatch(text)) else ""
