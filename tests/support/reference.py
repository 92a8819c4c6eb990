"""Generates the manual's reference pages from the code: `python -m tests.support.reference`.

An option's meaning is its docstring. A last sentence of the form "Default: ..." goes to the column
of defaults, for one that the declaration does not show.
"""

import dataclasses
import inspect
import json
import re
import types
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from gpustream.alerts import rules
from gpustream.cli.fields import describe_field
from gpustream.config import registry
from gpustream.config.model import ApiOptions, Settings
from gpustream.config.options_decoder import declared
from gpustream.config.schema import descriptions
from gpustream.fields import equivalents, lookup
from gpustream.fields.catalog import FIELDS
from gpustream.fields.field import Alias, Field
from gpustream.fields.node import BY_ENTITY
from gpustream.fields.rdc import RdcField
from gpustream.formats import record_schema
from gpustream.net.http import Credentials
from gpustream.net.kafka import ClusterOptions, SaslOptions
from gpustream.net.kubernetes_access import ApiAccess
from gpustream.net.listen_options import Address, ServerTls
from gpustream.net.tls import TlsOptions
from gpustream.options import FromText, Options, Secret, Size, Span, between
from gpustream.sinks import base as sinks
from gpustream.sinks.dialects import DcgmStyle, DialectOptions, RdcStyle
from gpustream.sources.base import SourceOptions
from gpustream.sources.gpu import WatchOptions
from gpustream.sources.server import ServerKafkaOptions
from gpustream.sources.simulated import Fault
from gpustream.transforms.base import TransformOptions
from gpustream.transforms.filter import Match
from gpustream.units import format_duration, format_size, parse_duration, parse_past, parse_size
from tests.support.prerequisites import ROOT

_NOTICE = "`make docs` generates this page from the code; do not edit it."

# The headings of options that are no component's own: those before a role's components...
_COMMON: dict[registry.Role, dict[type[Options], str]] = {
    "sources": {SourceOptions: "Every source"},
    "transforms": {TransformOptions: "Every transform"},
    "sinks": {
        sinks.OutputOptions: "Every sink",
        sinks.SinkOptions: "Sinks with a queue",
        sinks.ViewOptions: "Sinks without a queue",
    },
}
# ...and those at the end of the page.
_GROUPS: dict[type[Options], str] = {
    WatchOptions: "Watch",
    Fault: "Fault",
    rules.Rule: "Rule",
    rules.RuleSettings: "Rule settings",
    rules.AlertSettings: "Alert settings",
    rules.When: "When",
    rules.Rise: "Rise",
    Match: "Match",
    sinks.BufferOptions: "Buffer",
    sinks.DeadLetterOptions: "Dead letters",
    DcgmStyle: "DCGM dialect",
    RdcStyle: "RDC dialect",
    DialectOptions: "Prometheus series",
    ApiAccess: "Kubernetes connection",
    Credentials: "HTTP credentials",
    ClusterOptions: "Kafka connection",
    ServerKafkaOptions: "The server's topics",
    SaslOptions: "SASL",
    TlsOptions: "Client TLS",
    ServerTls: "Server TLS",
}
_WORDS: dict[object, str] = {
    str: "text",
    int: "whole number",
    float: "number",
    bool: "boolean",
    Path: "path",
    Secret: "secret",
    Address: "address",
    tzinfo: "time zone",
    datetime: "time",
    RdcField: "text",
    rules.Distance: "share or number",
    parse_duration: "duration",
    parse_size: "size",
    parse_past: "duration or time",
    rules._bits: "number or name",
}
# Keys that the loader reads itself, so that no options declare them.
_LOADERS_ROWS: dict[type[Options], list[tuple[str, ...]]] = {
    Settings: [
        ("`sources`", "list of [sources](#sources)", "required", "Where records come from"),
        ("`transforms`", "list of [transforms](#transforms)", "none", "Applied in order"),
        ("`sinks`", "list of [sinks](#sinks)", "required without `api`", "Where records go"),
        ("`x-...`", "any", "none", "Ignored; a place for YAML anchors"),
    ],
    sinks.OutputOptions: [
        ("`transforms`", "list of [transforms](#transforms)", "none", "For this sink alone"),
    ],
}


def files() -> dict[Path, str]:
    return {
        ROOT / "docs/reference/components.md": _components_page(),
        ROOT / "docs/reference/fields.md": _fields_page(),
        ROOT / "docs/record.schema.json": json.dumps(record_schema.schema(), indent=2) + "\n",
    }


def chapters() -> dict[str, dict[type[Options], str]]:
    """By the chapter's title: each class of options that has a section, and its heading."""
    found = {"Pipeline": {Settings: "Top level", ApiOptions: "API"}}
    for role, common in _COMMON.items():
        types_ = _types(role).items()
        own = {kind: f"{role[:-1].title()} {_codes(names)}" for kind, names in types_}
        found[role.title()] = common | own
    return found | {"Groups of options": _GROUPS}


def anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _types(role: registry.Role) -> dict[type[Options], list[str]]:
    found: dict[type[Options], list[str]] = {}
    for name in registry.BUILT_IN[role]:
        found.setdefault(registry.options_class(registry.find(role, name)), []).append(name)
    return found


def _components_page() -> str:
    headings = {kind: text for chapter in chapters().values() for kind, text in chapter.items()}
    parts = [
        "# Component reference",
        _NOTICE,
        "Each component has a `type`, which its heading gives. "
        "[Pipeline files](pipelines.md#values) says how values are written;\n"
        "[Sources](sources.md), [Transforms](transforms.md) and [Sinks](sinks.md) "
        "say what the components do.",
    ]
    for title, chapter in chapters().items():
        parts.append(f"## {title}")
        for kind, heading in chapter.items():
            parts += [f"### {heading}", *_section(kind, headings)]
    return "\n\n".join(parts) + "\n"


def _section(kind: Any, headings: dict[type[Options], str]) -> Iterator[str]:
    """What it has from a base with a section is left to that, unless it declares it again."""
    bases = [base for base in kind.__mro__[1:] if base in headings]
    elsewhere = {ancestor for base in bases for ancestor in base.__mro__}
    rows = list(_LOADERS_ROWS.get(kind, ()))
    for key, (name, annotation, required) in declared(kind).items():
        owner = next(base for base in kind.__mro__ if name in inspect.get_annotations(base))
        if owner not in elsewhere:
            meaning, _, stated = descriptions(kind).get(name, "").partition(" Default: ")
            default = "required" if required else stated.removesuffix(".") or _default(kind, name)
            words = _words(annotation, headings)
            rows.append((f"`{key}`", words, default, meaning.removesuffix(".")))
    yield _table(("Key", "Type", "Default", "Meaning"), rows)
    if bases:
        yield f"Also takes: {', '.join(_link(headings[base]) for base in bases)}."


def _words(annotation: Any, headings: dict[type[Options], str]) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        words = _WORDS.get(_parser(annotation)) or _words(arguments[0], headings)
        return words + _bounds(annotation)
    if origin in (Union, types.UnionType):
        left_out = (type(None), int) if float in arguments else (type(None),)
        return " or ".join(_words(kind, headings) for kind in arguments if kind not in left_out)
    if origin in (tuple, list):
        return f"list of {_words(arguments[0], headings)}"
    if origin is dict:
        return f"mapping to {_words(arguments[1], headings)}"
    if origin is Literal:
        return " or ".join(filter(None, (_codes(arguments[:-1]), _codes(arguments[-1:]))))
    if annotation in headings:
        return _link(headings[annotation])
    if annotation not in _WORDS:
        raise LookupError(f"{annotation!r} needs an entry in _GROUPS or _WORDS, in {__file__}")
    return _WORDS[annotation]


def _parser(annotation: Any) -> object:
    if get_origin(annotation) in (Union, types.UnionType):
        return _parser(get_args(annotation)[0])
    return next((step.parse for step in get_args(annotation) if isinstance(step, FromText)), None)


def _bounds(annotation: Any) -> str:
    """Those of its last `between`, unless every span or size has them."""
    code = between(0).__code__
    checks = [step for step in get_args(annotation) if getattr(step, "__code__", None) is code]
    if not checks or annotation in (Span, Size):
        return ""
    given = inspect.getclosurevars(checks[-1]).nonlocals
    least, most, show = given["least"], given["most"], given["show"]
    return f" from {show(least)}" + ("" if most is None else f" to {show(most)}")


def _default(kind: Any, name: str) -> str:
    [field] = [field for field in dataclasses.fields(kind) if field.name == name]
    value = field.default_factory() if field.default is dataclasses.MISSING else field.default
    if isinstance(value, Options):
        return "its defaults"
    if value in (None, (), {}):
        return "none"
    parser = _parser(declared(kind)[name.removesuffix("_")][1])
    if isinstance(value, bool):
        value = str(value).lower()
    elif parser in (parse_duration, parse_past):
        value = format_duration(value)
    elif parser is parse_size:
        value = f"{value // 10**6}MB" if value % 10**6 == 0 else format_size(value)
    elif isinstance(value, float):
        value = f"{value:g}"
    elif type(value) is tuple:
        value = value[0] if len(value) == 1 else f"[{', '.join(value)}]"
    return f"`{value}`"


def _fields_page() -> str:
    parts = [
        "# Field reference",
        _NOTICE,
        "Each field is under the narrowest [set](gpus.md#fields) that holds it. "
        "[DCGM's and RDC's names](gpus.md#dcgm-and-rdc-names)\n"
        "follow their ids, with their unit where that is not gpustream's. "
        "A fact is text, or a number that names something.\n"
        "A name with † is served from that field in a "
        "[counters file](../guides/migrating.md#the-counters-file). "
        "In a pipeline, only a `dcgm` source takes it.",
    ]
    header = ("Field", "Type", "Nature", "Drivers", "Description", "DCGM", "RDC")
    for name in dict.fromkeys(field.set for field in FIELDS):
        rows = [_field_row(field) for field in FIELDS if field.set == name]
        parts += ["## Always" if name == "always" else f"## `{name}`", _table(header, rows)]
    parts += ["## Ports, PCIe and the host", "[The `rdma` source](sources.md#rdma) reads these."]
    of_node = [
        (f"`{field.name}`", f"`{entity}`", field.nature, field.description)
        for entity, fields in BY_ENTITY.items()
        for field in fields
    ]
    parts.append(_table(("Field", "Entity", "Nature", "Description"), of_node))
    return "\n\n".join(parts) + "\n"


def _field_row(field: Field) -> tuple[str, ...]:
    kind = {int: "integer", float: "float", str: "text"}[field.type]
    drivers = ", ".join(describe_field(field)["drivers"])
    every = (*field.aliases, *equivalents.of(field))
    aliases = (
        "<br>".join(_alias(alias) for alias in every if alias.program == program)
        for program in ("DCGM", "RDC")
    )
    return f"`{field.name}`", kind, field.nature, drivers, field.description, *aliases


def _alias(alias: Alias) -> str:
    unit = f", in {alias.unit.name}" if alias.unit else ""
    link = "" if alias.link is None else f", of link {alias.link}"
    mark = "" if lookup.find(alias.names[0]) else "†"
    return f"{alias.id or ''} {_codes(alias.names)}{mark}{unit}{link}".lstrip()


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    first, *rest = (f"| {line} |" for line in lines)
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def _codes(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _link(heading: str) -> str:
    return f"[{heading}](#{anchor(heading)})"


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
