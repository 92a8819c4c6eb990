"""Builds the JSON Schema of a pipeline file, for editors. `validate` checks more than it can."""

import ast
import inspect
import types
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from gpustream.config import registry
from gpustream.config.model import Settings
from gpustream.config.options_decoder import declared
from gpustream.formats.record_schema import DIALECT
from gpustream.options import FromText, Options, Secret
from gpustream.units import parse_duration, parse_size

Schema = dict[str, Any]

_VARIABLE = {"type": "string", "pattern": r"\$\{"}
_TEXT = {"type": ["string", "number", "boolean"]}
# An editor guesses a scalar's type from its text, while gpustream takes it from the option. So
# these accept every type that an editor might guess.
_SCALARS: dict[object, Schema] = {
    **dict.fromkeys((str, Path, Secret), _TEXT),
    int: {"type": ["integer", "string"], "pattern": r"^-?(0x)?[0-9a-fA-F_]+$|\$\{"},
    float: {"type": ["number", "string"], "pattern": r"^-?[0-9.e+-]+$|\$\{"},
    bool: {
        "anyOf": [{"enum": [True, False, "true", "false", "yes", "no", "on", "off"]}, _VARIABLE]
    },
}
_WITH_UNITS: dict[object, Schema] = {
    parse_duration: {"anyOf": [{"type": "string", "pattern": r"^0$|[a-zA-Z]$|\$\{"}, {"const": 0}]},
    parse_size: {"type": "string", "pattern": r"[a-zA-Z]$|\$\{"},
}


def schema() -> Schema:
    """Return the schema of a whole pipeline file, with every built-in component."""
    root = _mapping(Settings)
    root["properties"] |= {role: {"$ref": f"#/definitions/{role}"} for role in registry.BUILT_IN}
    return {
        "$schema": DIALECT,
        "title": "A gpustream pipeline",
        **root,
        "patternProperties": {"^x-": {}},
        "required": ["sources"],
        "definitions": {role: _components(role) for role in registry.BUILT_IN},
    }


@cache
def descriptions(kind: type) -> dict[str, str]:
    """Return the docstring of each option of a class, inherited ones too, keyed by attribute."""
    found: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("gpustream.") and issubclass(base, Options):
            [definition] = ast.parse(inspect.getsource(base)).body
            assert isinstance(definition, ast.ClassDef)
            for statement, below in pairwise(definition.body):
                match statement, below:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        found[name] = " ".join(text.split())
    return found


def _components(role: registry.Role) -> Schema:
    """Return the schema of a list of components. An unknown type may be a plugin, so it passes."""
    cases = []
    for name in registry.BUILT_IN[role]:
        options = _mapping(registry.options_class(registry.find(role, name)))
        options["properties"]["type"] = {}
        if role == "sinks":
            options["properties"]["transforms"] = {"$ref": "#/definitions/transforms"}
        is_this = {"properties": {"type": {"const": name}}, "required": ["type"]}
        cases.append({"if": is_this, "then": options})
    kind = {"anyOf": [{"enum": list(registry.BUILT_IN[role])}, {"type": "string"}]}
    item = {"type": "object", "required": ["type"], "properties": {"type": kind}, "allOf": cases}
    return {"type": ["array", "null"], "items": item}


def _mapping(kind: Any) -> Schema:
    """Return the schema of a class of options."""
    properties = {}
    for key, (name, annotation, required) in declared(kind).items():
        option = (
            _schema_of(annotation)
            if required
            else {"anyOf": [_schema_of(annotation), {"type": "null"}]}
        )
        text = descriptions(kind).get(name)
        properties[key] = option | {"description": text} if text else option
    return {
        "type": "object",
        "properties": properties,
        "required": [key for key, (_, _, required) in declared(kind).items() if required],
        "additionalProperties": False,
    }


def _schema_of(annotation: Any) -> Schema:
    """Return the schema of one option, from its annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        parser = next((step.parse for step in arguments if isinstance(step, FromText)), None)
        return _WITH_UNITS.get(parser, _TEXT) if parser else _schema_of(arguments[0])
    if origin in (Union, types.UnionType):
        return {"anyOf": [_schema_of(kind) for kind in arguments if kind is not type(None)]}
    if origin in (tuple, list):
        many = {"type": "array", "items": (item := _schema_of(arguments[0]))}
        return many if item.get("type") == "object" else {"anyOf": [many, item]}
    if origin is dict:
        values = {"anyOf": [_schema_of(arguments[1]), {"type": "null"}]}
        return {"type": "object", "additionalProperties": values}
    if origin is Literal:
        return {"anyOf": [{"enum": list(arguments)}, _VARIABLE]}
    return _SCALARS.get(annotation) or _mapping(annotation)
