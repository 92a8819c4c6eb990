"""Finds fields by gpustream's, DCGM's or RDC's names, and gives the types of derived fields."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Annotated

from gpustream.errors import UnknownName
from gpustream.fields import equivalents, outside
from gpustream.fields.catalog import CATALOG, FIELDS, LEAST_PROFILING_INTERVAL, SETS
from gpustream.fields.field import Alias, Field
from gpustream.fields.internal import CYCLE_FIELDS, INTERNAL_FIELDS
from gpustream.fields.node import NODE_FIELDS
from gpustream.records import Value
from gpustream.units import format_duration
from gpustream.wording import closest, hint

SEE_CATALOG = "`gpustream fields` lists them"
_LONGEST_DERIVED_NAME = 200


def _index() -> dict[str, tuple[Field, Alias | None]]:
    """Map every name and DCGM id, in lower case, to its field and to the alias that it is from."""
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
    """Return every name of a field in the catalog, including DCGM's and RDC's but not their ids."""
    aliases = (alias for field in FIELDS for alias in field.aliases)
    return [*CATALOG, *(name for alias in aliases for name in alias.names)]


def find(name: str | int) -> tuple[Field, Alias | None] | None:
    """Return the field that has this name or DCGM id, or None if there is none.

    The field comes with the alias that matched, which is None for gpustream's own name.
    """
    return _INDEX.get(str(name).strip().lower())


def described(name: str) -> Field | None:
    """Return the field of a GPU, a port or a node that has exactly this name, if there is one."""
    return CATALOG.get(name) or NODE_FIELDS.get(name)


def canonical(name: str) -> str:
    """Return gpustream's spelling of a field's name. An unknown name is returned unchanged."""
    if found := find(name):
        return found[0].name
    is_known = value_type(name.lower()) or outside.may_be_dcgm_field(name)
    return name.lower() if is_known else name


def expand(
    selection: Iterable[str | int], find_dcgm_field: Callable[[str], str | None] | None = None
) -> tuple[str, ...]:
    """Return the fields that these names and sets stand for, each once, or raise UnknownName.

    If a host engine can supply DCGM fields from outside the catalog, `find_dcgm_field` returns the
    name in samples of such a field, or None if DCGM does not have it.
    """
    chosen: dict[str, None] = {}
    for name in (part for names in selection for part in str(names).split(",")):
        if members := SETS.get(folded := name.strip().lower()):
            chosen.update(dict.fromkeys(members))
        elif found := find(name):
            chosen[found[0].name] = None
        elif outside.why_left_out(name):
            raise UnknownName(f"unknown field {name!r}; {suggestion(name)}")
        elif outside.event_for(name):  # A source gives its events with any watch.
            chosen["up"] = None
        elif (
            find_dcgm_field
            and outside.may_be_dcgm_field(name)
            and (dcgm_name := find_dcgm_field(folded))
        ):
            chosen[dcgm_name] = None
        elif find_dcgm_field and outside.may_be_dcgm_field(name):
            raise UnknownName(f"unknown field {name!r}; this version of DCGM does not have it")
        else:
            raise UnknownName(f"unknown field {name!r}; {suggestion(name)}")
    return tuple(chosen)


def check_interval(fields: Iterable[str], interval: float, drivers: Iterable[str]) -> None:
    """Raise ValueError if the hardware cannot supply one of these fields at this interval."""
    if set(drivers) == {"amdsmi"}:  # amdsmi has no profiling fields.
        return
    slow = (name for name in fields if name in SETS["profiling"] or name.startswith("dcgm_fi_prof"))
    if interval < LEAST_PROFILING_INTERVAL and (name := next(slow, None)):
        raise ValueError(
            f"profiling fields such as {name} need an interval of at least "
            f"{format_duration(LEAST_PROFILING_INTERVAL)}; give them a watch of their own"
        )


def suggestion(name: str) -> str:
    """Return the end of an error message about an unknown field, which says what to use instead."""
    if event := outside.event_for(name):
        return f"gpustream gives it as the event `{event}`"
    if why := outside.why_left_out(name):
        return f"gpustream leaves it out: {why}"
    if outside.may_be_dcgm_field(name):
        if meant := misspelt_dcgm_name(name):
            return f"did you mean {meant!r}?"
        found = equivalents.find(name)
        advice = f"but has the same as {found[0].name}" if found else f"and {SEE_CATALOG}"
        return f"gpustream has none by this name, {advice}; a `dcgm` source can watch any of DCGM's"
    if name.lower().startswith(("dcgm_", "rdc_")) and not closest(name, names(), cutoff=0.9):
        return f"gpustream has none by this name, and {SEE_CATALOG}"
    choices = [*CATALOG, *SETS]
    if not closest(name, choices, cutoff=0.75):
        choices += names()
    return hint(name, choices, SEE_CATALOG)


def misspelt_dcgm_name(name: str) -> str | None:
    """Return the DCGM name that this name is clearly a misspelling of, or None.

    DCGM has about a thousand names, many of them a letter or a word apart, and gpustream does not
    know them all. So only two mistakes count: a misplaced underscore, and one word that is close to
    the known name's word and occurs in no known name.
    """
    every = (*names(), *equivalents.names(), *outside.event_names())
    known = {full: full.split("_") for full in every if full.startswith("DCGM_")}
    vocabulary = {word for words in known.values() for word in words}
    if (name := name.strip().upper()) in known:
        return None
    import difflib  # An agent whose fields are spelt correctly never needs it.

    words = name.split("_")
    for candidate, known_words in known.items():
        if "".join(known_words) == "".join(words):
            return candidate
        differing = [pair for pair in zip(words, known_words, strict=False) if pair[0] != pair[1]]
        if len(known_words) == len(words) and len(differing) == 1:
            typed, meant = differing[0]
            is_near = difflib.SequenceMatcher(None, typed, meant).ratio() >= 0.75
            if is_near and typed.isalpha() and typed not in vocabulary:
                return candidate
    return None


@lru_cache(maxsize=4096)
def value_type(name: str) -> type[Value] | None:
    """Return the type of a known field, or of a derived field such as `energy_joules_rate`.

    The result is None for any other name.
    """
    if name in CATALOG:
        return CATALOG[name].type
    if name in NODE_FIELDS:
        return NODE_FIELDS[name].type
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
