"""Which of DCGM's fields each of ours is read from, and on which kind of entity."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpustream.drivers.dcgm.bindings import GPU, INSTANCE, LINK, SWITCH
from gpustream.drivers.protocol import pci_address

_TYPES = {"int": int, "float": float, "str": str}
_OF_LINKS = {*range(780, 825), 865, *range(870, 878)}
_OF_SWITCHES = {*range(700, 780), *range(856, 879), 1524}
# vGPUs, Grace CPUs and ConnectX cards, which gpustream has no entities for.
_OF_OTHERS = {*range(520, 526), *range(527, 571), *range(1100, 1200), *range(1300, 1400)}
# DCGM answers any other for an instance with its GPU's value.
_OF_INSTANCES = {*range(250, 255), *range(1001, 1009), *range(1013, 1017)}
_ALWAYS_BLANK = (200, 201)
# On Hopper the older totals stay at 0. These ids count, but DCGM reads them for a GPU's first link
# alone. The sum of each link's own counter is whole, but it is read less often. None of the three
# can be too high, so a total is the greatest of them.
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


class Recipe(NamedTuple):
    name: str
    size: tuple[int, int] = (1, 1)
    """Of DCGM's unit in ours, as a fraction."""
    type: Any = None
    """None leaves it as DCGM has it."""
    link: int | None = None
    is_addend: bool = False
    """Whether it is one link's share of the field."""

    def convert(self, value: Any) -> Any:
        if self.name == "pci_address":
            return pci_address(value)
        if self.type in (None, str):
            return value
        times, over = self.size
        return value * times / over if self.type is float else int(value) * times // over


def is_profiling(field: int) -> bool:
    return 1000 <= field < 1100


def needs_link_counters(model: str) -> bool:
    """Other GPUs have totals that work, and are spared the 72 more fields."""
    return _HOPPER.search(model) is not None


def kinds_of(field: int) -> tuple[int, ...]:
    if field in _OF_LINKS:
        return (LINK,)
    if field in _OF_SWITCHES:
        return (SWITCH,)
    return () if field in _OF_OTHERS else (GPU, INSTANCE) if field in _OF_INSTANCES else (GPU,)


class Recipes:
    def __init__(
        self, catalog: list[tuple[Any, ...]], ids: Mapping[str, int], also: Mapping[str, int]
    ) -> None:
        """`catalog` has each alias's id, field, unit, type and link; `ids` is the bindings'.

        `also` has the ids of whole numbers that are fields of ours, and keep DCGM's names too.
        """
        self._by_name: dict[str, list[tuple[int, Recipe]]] = {}
        ours = {}
        for number, name, size, type_name, link in catalog:
            ours[number] = name
            if number not in _ALWAYS_BLANK:
                recipe = Recipe(name, size, _TYPES[type_name], link)
                self._by_name.setdefault(name, []).append((number, recipe))
        for name, number in (*NEWER_LINK_ERRORS.items(), *also.items()):
            if number in ids.values():
                self._by_name.setdefault(name, []).append((number, Recipe(name, type=int)))
        known = set(ids.values())
        for name, numbers in LINK_COUNTERS.items():
            addend = Recipe(name, type=int, is_addend=True)
            self._by_name.setdefault(name, []).extend((n, addend) for n in numbers if n in known)
        self.others: dict[str, str] = {}
        for name, number in ids.items():
            own = self.others[name] = ours.get(number, name)
            self.others.setdefault(str(number), own)
            if number not in ours:
                self._by_name[name] = [(number, Recipe(name))]

    def of(self, name: str) -> list[tuple[int, Recipe]]:
        return self._by_name.get(name, [])
