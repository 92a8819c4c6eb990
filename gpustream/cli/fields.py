"""Implements `gpustream fields`, which lists the catalog of fields."""

from collections.abc import Sequence
from typing import Any

from gpustream.cli.output import print_json, print_table
from gpustream.drivers.protocol import driver_class
from gpustream.errors import UnknownName
from gpustream.fields import lookup, outside
from gpustream.fields.catalog import CATALOG, SETS
from gpustream.fields.field import Field
from gpustream.watch.pool import HARDWARE_DRIVERS


def describe_field(field: Field) -> dict[str, Any]:
    """Return all that is known about a field, in the form that `--json` prints."""
    drivers = [
        driver for driver in HARDWARE_DRIVERS if field.name in (*driver_class(driver).fields, "up")
    ]
    dcgm_without_alias = ("up", "retired_pages", "link_active")
    if field.name in dcgm_without_alias or any(alias.program == "DCGM" for alias in field.aliases):
        drivers.append("dcgm")
    return {
        "name": field.name,
        "type": field.type.__name__,
        "nature": field.nature,
        "sets": [name for name, members in SETS.items() if field.name in (*members, "up")],
        "vendors": list(dict.fromkeys(driver_class(name).vendor for name in drivers)),
        "drivers": drivers,
        "entities": field.entities,
        "description": field.description,
        "aliases": [
            {
                "program": alias.program,
                "id": alias.id,
                "names": alias.names,
                "unit": alias.unit and alias.unit.name,
                "link": alias.link,
            }
            for alias in field.aliases
        ],
    }


def show(names: Sequence[str], as_json: bool) -> None:
    """List the named sets, or the whole catalog. If only fields are named, show their details."""
    for name in names:
        if outside.event_for(name):
            raise UnknownName(f"{name!r} is not a field here; {lookup.suggestion(name)}")
    chosen = [CATALOG[name] for name in lookup.expand(names) or CATALOG]
    if as_json:
        print_json(map(describe_field, chosen))
    elif names and not SETS.keys() & {name.lower() for name in names}:
        print_table(("FIELD", ""), (row for field in chosen for row in _detail_rows(field)))
    else:
        print_table(("FIELD", "TYPE", "SET", "VENDORS", "DESCRIPTION"), map(_summary_row, chosen))


def _summary_row(field: Field) -> tuple[str, ...]:
    vendors = ",".join(describe_field(field)["vendors"])
    kind = f"{field.type.__name__} {field.nature}"
    return field.name, kind, field.set, vendors, field.description


def _detail_rows(field: Field) -> list[tuple[str, str]]:
    _, kind, in_set, vendors, description = _summary_row(field)
    rows = [(field.name, description), ("", f"{kind}; set: {in_set}; vendors: {vendors}")]
    drivers = ", ".join(describe_field(field)["drivers"])
    rows.append(("", f"entities: {', '.join(field.entities)}; drivers: {drivers}"))
    for alias in field.aliases:
        unit = f", in {alias.unit.name}" if alias.unit else ""
        link = "" if alias.link is None else f", of link {alias.link}"
        rows.append(("", f"{alias.program} {alias.id}{unit}{link}: {', '.join(alias.names)}"))
    return rows
