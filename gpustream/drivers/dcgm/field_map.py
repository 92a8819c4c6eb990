"""Maps gpustream's fields to DCGM's field ids, and says which kind of entity has each id."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpustream.drivers.dcgm.bindings import GPU, INSTANCE, LINK, SWITCH
from gpustream.drivers.protocol import pci_address

_TYPES = {"int": int, "float": float, "str": str}
_OF_LINKS = {*range(780, 825), 865, *range(870, 878)}
_OF_SWITCHES = {*range(700, 780), *range(856, 879), 1524}
# These ids belong to vGPUs, Grace CPUs and ConnectX cards, for which gpustream has no entities.
_OF_OTHERS = {*range(520, 526), *range(527, 571), *range(1100, 1200), *range(1300, 1400)}
# A MIG instance has only these ids of its own. For any other, DCGM gives the GPU's value.
_OF_INSTANCES = {*range(250, 255), *range(1001, 1009), *range(1013, 1017)}
_ALWAYS_BLANK = (200, 201)
# On Hopper, DCGM's older totals stay at 0. These newer ids do count, but DCGM reads them only for a
# GPU's first link. The sum of each link's own counter is complete, but is read less often. None of
# the three can be too high, so the greatest of them is reported.
NEWER_LINK_ERRORS = {
    "nvlink_crc_flit_errors": 497,
    "nvlink_recovery_errors": 498,
    "nvlink_replay_errors": 499,
}
# These are the counter ids of links 0, 6, 12 and 15. The links after each have consecutive ids.
_FIRST_LINK_COUNTERS = {
    "nvlink_crc_flit_errors": (400, 451, 406, 481),
    "nvlink_crc_data_errors": (410, 457, 416, 484),
    "nvlink_replay_errors": (420, 463, 426, 487),
    "nvlink_recovery_errors": (430, 469, 436, 491),
}
LINK_COUNTERS = {
    name: [first + n for first, run in zip(firsts, (6, 6, 3, 3), strict=True) for n in range(run)]
    for name, firsts in _FIRST_LINK_COUNTERS.items()
}
_HOPPER = re.compile(r"\bG?H\d{2,3}\b")


class DcgmConversion(NamedTuple):
    """This says how the value of one DCGM field becomes that of the gpustream field `name`."""

    name: str
    size: tuple[int, int] = (1, 1)
    """This is the size of DCGM's unit in gpustream's unit, as a numerator and a denominator."""
    type: Any = None
    """This is the type to convert to. With None, the value is left as DCGM gives it."""
    link: int | None = None
    is_addend: bool = False
    """This is true if the value is one link's share of a total over all links."""

    def convert(self, value: Any) -> Any:
        """Return DCGM's value in gpustream's unit and type."""
        if self.name == "pci_address":
            return pci_address(value)
        if self.type in (None, str):
            return value
        times, over = self.size
        return value * times / over if self.type is float else int(value) * times // over


def is_profiling(field: int) -> bool:
    """Return whether this DCGM field id is one of the profiling counters."""
    return 1000 <= field < 1100


def needs_link_counters(model: str) -> bool:
    """Return whether this GPU model's NVLink error totals must be summed from each link's counters.

    Only Hopper needs that. Other GPUs have totals that work, and are spared the 72 extra fields.
    """
    return _HOPPER.search(model) is not None


def kinds_of(field: int) -> tuple[int, ...]:
    """Return the kinds of entity from which this DCGM field id is read."""
    if field in _OF_LINKS:
        return (LINK,)
    if field in _OF_SWITCHES:
        return (SWITCH,)
    if field in _OF_OTHERS:
        return ()
    return (GPU, INSTANCE) if field in _OF_INSTANCES else (GPU,)


class DcgmFieldMap:
    """This holds the DCGM field ids, and their conversions, for each field that can be watched."""

    def __init__(
        self, catalog: list[tuple[Any, ...]], ids: Mapping[str, int], also: Mapping[str, int]
    ) -> None:
        """Build the map from gpustream's catalog, and from the `ids` that the bindings define.

        Each row of `catalog` holds a DCGM id, with its field's name, unit, type and link. `also`
        maps more of gpustream's fields to the ids of whole numbers, which stay available under
        DCGM's own names too.
        """
        self._by_name: dict[str, list[tuple[int, DcgmConversion]]] = {}
        catalog_names = {}
        for number, name, size, type_name, link in catalog:
            catalog_names[number] = name
            if number not in _ALWAYS_BLANK:
                conversion = DcgmConversion(name, size, _TYPES[type_name], link)
                self._by_name.setdefault(name, []).append((number, conversion))
        for name, number in (*NEWER_LINK_ERRORS.items(), *also.items()):
            if number in ids.values():
                self._by_name.setdefault(name, []).append((number, DcgmConversion(name, type=int)))
        known = set(ids.values())
        for name, numbers in LINK_COUNTERS.items():
            addend = DcgmConversion(name, type=int, is_addend=True)
            self._by_name.setdefault(name, []).extend((n, addend) for n in numbers if n in known)
        self.others: dict[str, str] = {}
        """This maps each of DCGM's names and ids to the field that it selects."""
        for name, number in ids.items():
            field_name = self.others[name] = catalog_names.get(number, name)
            self.others.setdefault(str(number), field_name)
            if number not in catalog_names:
                self._by_name[name] = [(number, DcgmConversion(name))]

    def of(self, name: str) -> list[tuple[int, DcgmConversion]]:
        """Return each DCGM field id that this field is read from, with its conversion."""
        return self._by_name.get(name, [])
