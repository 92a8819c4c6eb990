"""Builds the JSON Schema of a record, for people who write consumers."""

from collections.abc import Mapping
from typing import Any

from gpustream.fields.catalog import FIELDS
from gpustream.fields.internal import CYCLE_FIELDS, INTERNAL_FIELDS
from gpustream.fields.node import NODE_FIELDS
from gpustream.records import (
    HEARTBEAT_VALUE_TYPES,
    KINDS,
    SERIES_TAGS,
    SEVERITIES,
    VALUE_TYPES,
    VERSION,
    Value,
)

DIALECT = "http://json-schema.org/draft-07/schema#"
_TYPES = {int: "integer", float: "number", str: "string"}


def schema() -> dict[str, Any]:
    """Return the schema. It allows any key, kind, tag or value that version 1 may yet gain."""
    fields = (
        {field.name: field.type for field in (*FIELDS, *NODE_FIELDS.values())}
        | INTERNAL_FIELDS
        | CYCLE_FIELDS
    )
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
            _heartbeat(),
        ],
        "definitions": {"values": _typed(VALUE_TYPES)},
    }


def _heartbeat() -> dict[str, Any]:
    """Return the schema of a heartbeat, which lists whole records and alerts cut to their ids."""
    values = ["status", "alerts_complete", "interval_seconds"]
    heartbeat = _kind("heartbeat", ["origin"], values, _typed(HEARTBEAT_VALUE_TYPES))
    only_id = {
        "type": "object",
        "required": ["v", "kind", "values"],
        "not": {"required": ["tags"]},
        "properties": {"kind": {"const": "alert"}, "values": {"required": ["alert_id"]}},
    }
    listed = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, only_id]}}
    heartbeat["then"]["properties"]["records"] = listed
    heartbeat["then"]["required"] = ["records"]
    return heartbeat


def _typed(types: Mapping[str, type[Value]]) -> dict[str, Any]:
    """Return the schema of an object whose values have these types."""
    return {"properties": {name: {"type": _TYPES[kind]} for name, kind in types.items()}}


def _kind(kind: str, tags: list[str], values: list[str], types: dict[str, Any]) -> dict[str, Any]:
    """Return a schema that requires these tags and values, but only of this kind of record."""
    rules = {"tags": {"required": tags}, "values": {"allOf": [{"required": values}, types]}}
    return {"if": {"properties": {"kind": {"const": kind}}}, "then": {"properties": rules}}
