"""The JSON Schema of a record."""

from collections.abc import Mapping
from typing import Any

from gpustream.fields.catalog import FIELDS
from gpustream.fields.internal import CYCLE_FIELDS, INTERNAL_FIELDS
from gpustream.records import KINDS, SERIES_TAGS, SEVERITIES, VALUE_TYPES, VERSION, Value

DIALECT = "http://json-schema.org/draft-07/schema#"
_TYPES = {int: "integer", float: "number", str: "string"}


def schema() -> dict[str, Any]:
    """It leaves room for all that version 1 may gain."""
    fields = {field.name: field.type for field in FIELDS} | INTERNAL_FIELDS | CYCLE_FIELDS
    derived = {"patternProperties": {"_(rate|derivative)$": {"type": "number"}}}
    others = {"$ref": "#/definitions/values"}
    return {
        "$schema": DIALECT,
        "title": f"A gpustream record, version {VERSION}",
        "type": "object",
        "required": ["v", "kind", "time_us", "tags", "values"],
        "properties": {
            "v": {"const": VERSION},
            "kind": {"type": "string", "examples": KINDS},
            "time_us": {"type": "integer", "minimum": 0},
            "tags": {
                "type": "object",
                "required": SERIES_TAGS,
                "properties": {"severity": {"enum": SEVERITIES}},
                "additionalProperties": {"type": "string"},
            },
            "values": {
                "type": "object",
                "minProperties": 1,
                "additionalProperties": {"type": ["number", "string"]},
            },
        },
        "allOf": [
            _kind("sample", [], [], _typed(fields) | derived),
            _kind("event", ["event", "severity"], ["message", "action", "count"], others),
            _kind(
                "alert", ["rule", "severity"], ["alert_id", "state", "since_us", "message"], others
            ),
            _kind("job", ["job_id"], ["state", "start_us"], others),
        ],
        "definitions": {"values": _typed(VALUE_TYPES)},
    }


def _typed(types: Mapping[str, type[Value]]) -> dict[str, Any]:
    return {"properties": {name: {"type": _TYPES[kind]} for name, kind in types.items()}}


def _kind(kind: str, tags: list[str], values: list[str], types: dict[str, Any]) -> dict[str, Any]:
    own = {"tags": {"required": tags}, "values": {"allOf": [{"required": values}, types]}}
    return {"if": {"properties": {"kind": {"const": kind}}}, "then": {"properties": own}}
