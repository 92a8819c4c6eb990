"""`gpustream fields`."""

from collections.abc import Sequence
from typing import Any

from gpustream.cli.output import print_json, print_table
from gpustream.drivers.protocol import driver_class
from gpustream.fields import lookup
from gpustream.fields.catalog import CATALOG, SETS, Field
from gpustream.watch.pool import HARDWARE_DRIVERS


def describe_field(field: Field) -> dict[str, Any]:
    drivers = map(driver_class, HARDWARE_DRIVERS)
    return {
        "name": field.name,
        "type": field.type.__name__,
        "nature": field.nature,
        "sets": [name for name, members in SETS.items() if field.name in (*members, "up")],
        "vendors": [d.vendor for d in drivers if field.name in (*d.fields, "up")],
        "description": field.description,
        "aliases": [
            {
                "program": alias.program,
                "id": alias.id,
                "names": alias.names,
                "unit": alias.unit and alias.unit.name,
            }
            for alias in field.aliases
        ],
    }


def show(names: Sequence[str], as_json: bool) -> None:
    chosen = [CATALOG[name] for name in lookup.expand(names) or CATALOG]
    if as_json:
        print_json(map(describe_field, chosen))
    elif names and not SETS.keys() & {name.lower() for name in names}:
        print_table(("FIELD", ""), (row for field in chosen for row in _details(field)))
    else:
        print_table(("FIELD", "TYPE", "SET", "VENDORS", "DESCRIPTION"), map(_summary, chosen))


def _summary(field: Field) -> tuple[str, ...]:
    vendors = ",".join(describe_field(field)["vendors"])
    kind = f"{field.type.__name__} {field.nature}"
    return field.name, kind, field.set, vendors, field.description


def _details(field: Field) -> list[tuple[str, str]]:
    _, kind, in_set, vendors, description = _summary(field)
    rows = [(field.name, description), ("", f"{kind}; set: {in_set}; vendors: {vendors}")]
    for alias in field.aliases:
        unit = f", in {alias.unit.name}" if alias.unit else ""
        rows.append(("", f"{alias.program} {alias.id}{unit}: {', '.join(alias.names)}"))
    return rows
