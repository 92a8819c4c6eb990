"""Finds fields by gpustream's, DCGM's or RDC's name, and types the derived ones."""

import difflib
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Annotated

from gpustream.errors import UnknownName
from gpustream.fields import equivalents, outside
from gpustream.fields.catalog import CATALOG, FIELDS, LEAST_PROFILING_INTERVAL, SETS
from gpustream.fields.field import Alias, Field
from gpustream.fields.internal import CYCLE_FIELDS, INTERNAL_FIELDS
from gpustream.records import Value
from gpustream.units import format_duration
from gpustream.wording import closest, hint

SEE_CATALOG = "`gpustream fields` lists them"
_LONGEST_DERIVED_NAME = 200


def _index() -> dict[str, tuple[Field, Alias | None]]:
    index: dict[str, tuple[Field, Alias | None]] = {}
    for field in FIELDS:
        index[field.name] = field, None
        for alias in field.aliases:
            # RDC's ids overlap DCGM's, so a bare number is always DCGM's.
            numbers = (str(alias.id),) if alias.program == "DCGM" else ()
            for name in (*alias.names, *numbers):
                index[name.lower()] = field, alias
    return index


_INDEX = _index()


def names() -> list[str]:
    """Every name that selects one field, ids aside."""
    aliases = (alias for field in FIELDS for alias in field.aliases)
    return [*CATALOG, *(name for alias in aliases for name in alias.names)]


def find(name: str | int) -> tuple[Field, Alias | None] | None:
    """The field of this name or DCGM id, and the alias that matched if it is a foreign one."""
    return _INDEX.get(str(name).strip().lower())


def canonical(name: str) -> str:
    """gpustream's own spelling of a field. Names from outside the catalog stay as they are."""
    if found := find(name):
        return found[0].name
    is_known = value_type(name.lower()) or outside.may_be_dcgms(name)
    return name.lower() if is_known else name


def expand(
    selection: Iterable[str | int], dcgms: Callable[[str], str | None] | None = None
) -> tuple[str, ...]:
    """The fields that names and sets stand for, each once.

    `dcgms` names a DCGM field from outside the catalog, where a host engine could supply it.
    """
    chosen: dict[str, None] = {}
    for name in (part for names in selection for part in str(names).split(",")):
        if members := SETS.get(folded := name.strip().lower()):
            chosen.update(dict.fromkeys(members))
        elif found := find(name):
            chosen[found[0].name] = None
        elif outside.why_left_out(name):
            raise UnknownName(f"unknown field {name!r}; {suggestion(name)}")
        elif outside.event_for(name):  # which every watch of a source brings
            chosen["up"] = None
        elif dcgms and outside.may_be_dcgms(name) and (own := dcgms(folded)):
            chosen[own] = None
        elif dcgms and outside.may_be_dcgms(name):
            raise UnknownName(f"unknown field {name!r}; this version of DCGM does not have it")
        else:
            raise UnknownName(f"unknown field {name!r}; {suggestion(name)}")
    return tuple(chosen)


def require_pace(fields: Iterable[str], interval: float, drivers: Iterable[str]) -> None:
    """ValueError if the hardware cannot give one of these fields that often."""
    if set(drivers) == {"amdsmi"}:  # which has none of them
        return
    slow = (name for name in fields if name in SETS["profiling"] or name.startswith("dcgm_fi_prof"))
    if interval < LEAST_PROFILING_INTERVAL and (name := next(slow, None)):
        raise ValueError(
            f"profiling fields such as {name} need an interval of at least "
            f"{format_duration(LEAST_PROFILING_INTERVAL)}; give them a watch of their own"
        )


def suggestion(name: str) -> str:
    if event := outside.event_for(name):
        return f"gpustream gives it as the event `{event}`"
    if why := outside.why_left_out(name):
        return f"gpustream leaves it out: {why}"
    if outside.may_be_dcgms(name):
        if meant := misspelt_dcgm_name(name):
            return f"did you mean {meant!r}?"
        found = equivalents.find(name)
        own_name = f"but has the same as {found[0].name}" if found else f"and {SEE_CATALOG}"
        return (
            f"gpustream has none by this name, {own_name}; a `dcgm` source can watch any of DCGM's"
        )
    if name.lower().startswith(("dcgm_", "rdc_")) and not closest(name, names(), cutoff=0.9):
        return f"gpustream has none by this name, and {SEE_CATALOG}"
    own = [*CATALOG, *SETS]
    return hint(name, own if closest(name, own, cutoff=0.75) else [*own, *names()], SEE_CATALOG)


def misspelt_dcgm_name(name: str) -> str | None:
    """Return the name of DCGM's that this one is a slip for, if it plainly is one.

    DCGM has about a thousand names, many a letter or a word apart, and gpustream does not know them
    all. So a slip is only a misplaced underscore, or one word that is nearly the known name's and
    is in no name that gpustream knows.
    """
    every = (*names(), *equivalents.names(), *outside.event_names())
    known = {one: one.split("_") for one in every if one.startswith("DCGM_")}
    vocabulary = {word for words in known.values() for word in words}
    if (name := name.strip().upper()) in known:
        return None
    words = name.split("_")
    for candidate, own in known.items():
        if "".join(own) == "".join(words):
            return candidate
        differing = [pair for pair in zip(words, own, strict=False) if pair[0] != pair[1]]
        if len(own) == len(words) and len(differing) == 1:
            typed, meant = differing[0]
            is_near = difflib.SequenceMatcher(None, typed, meant).ratio() >= 0.75
            if is_near and typed.isalpha() and typed not in vocabulary:
                return candidate
    return None


@lru_cache(maxsize=4096)
def value_type(name: str) -> type[Value] | None:
    """The type of a catalog field or of one derived from it; None for any other name."""
    if name in CATALOG:
        return CATALOG[name].type
    if name in INTERNAL_FIELDS:
        return INTERNAL_FIELDS[name]
    if name in CYCLE_FIELDS:
        return CYCLE_FIELDS[name]
    if len(name) > _LONGEST_DERIVED_NAME:
        return None
    base, _, suffix = name.rpartition("_")
    if suffix in ("rate", "derivative", "mean"):
        return float if value_type(base) else None
    return value_type(base) if suffix in ("min", "max") else None


FieldName = Annotated[str, canonical]
"""An option of this type accepts a field under any of its names, and holds gpustream's name."""
