"""Finds fields by gpustream's, DCGM's or RDC's name, and types the derived ones."""

from collections.abc import Iterable
from functools import lru_cache

from gpustream.errors import UnknownName
from gpustream.fields.catalog import CATALOG, FIELDS, SETS, Alias, Field
from gpustream.fields.internal import INTERNAL_FIELDS
from gpustream.records import Value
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
    return name.lower() if value_type(name.lower()) else name


def expand(selection: Iterable[str | int]) -> tuple[str, ...]:
    """The catalog names that fields and sets stand for, each once."""
    chosen: dict[str, None] = {}
    for name in (part for names in selection for part in str(names).split(",")):
        if members := SETS.get(name.strip().lower()):
            chosen.update(dict.fromkeys(members))
        elif found := find(name):
            chosen[found[0].name] = None
        else:
            raise UnknownName(f"unknown field {name!r}; {suggestion(name)}")
    return tuple(chosen)


def suggestion(name: str) -> str:
    if name.lower().startswith(("dcgm_", "rdc_")) and not closest(name, names(), cutoff=0.9):
        return f"gpustream has none by this name, and {SEE_CATALOG}"
    own = [*CATALOG, *SETS]
    return hint(name, own if closest(name, own, cutoff=0.75) else [*own, *names()], SEE_CATALOG)


@lru_cache(maxsize=4096)
def value_type(name: str) -> type[Value] | None:
    """The type of a catalog field or of one derived from it; None for any other name."""
    if name in CATALOG:
        return CATALOG[name].type
    if name in INTERNAL_FIELDS:
        return INTERNAL_FIELDS[name]
    if len(name) > _LONGEST_DERIVED_NAME:
        return None
    base, _, suffix = name.rpartition("_")
    if suffix in ("rate", "derivative"):
        return float if value_type(base) else None
    return value_type(base) if suffix in ("min", "max") else None
