"""Implements the `derive` transform, which computes new fields from those of each sample."""

import re
from typing import Annotated, Any

from gpustream.component import Check
from gpustream.fields import lookup
from gpustream.fields.arithmetic import compile_expression
from gpustream.options import not_empty
from gpustream.records import BUILT_IN_TAGS, VALUE_TYPES, Record
from gpustream.transforms.base import Transform, TransformOptions


def _new_field(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,99}", name):
        raise ValueError("a field's name has lower-case letters, digits and _, as in power_share")
    # A database refuses a name that has had another type, or that is also a tag.
    is_taken = name in (*BUILT_IN_TAGS, *VALUE_TYPES, "time") or lookup.value_type(name)
    if is_taken or lookup.find(name):
        raise ValueError("gpustream uses this name itself; choose another")
    return name


def _expression(text: str) -> str:
    return compile_expression(text).text


class DeriveOptions(TransformOptions):
    """These are the options of the `derive` transform."""

    fields: Annotated[dict[Annotated[str, _new_field], Annotated[str, _expression]], not_empty]
    """Each new field's name, and its expression. An expression can use the fields before it."""


class Derive(Transform):
    """This adds each field to the samples that have all of its inputs."""

    options: DeriveOptions

    def __init__(self, options: DeriveOptions) -> None:
        super().__init__(options)
        self._expressions = {
            name: compile_expression(text) for name, text in options.fields.items()
        }

    def check(self, check: Check) -> None:
        made: set[str] = set()
        for name, expression in self._expressions.items():
            if name in (check.fields or ()) or name in (check.tags or ()):
                check.error("the records have this name already; choose another", "fields", name)
            for field in expression.fields:
                if field in made:
                    continue
                if field in self._expressions:
                    check.error(f"{field} must be derived before it is used", "fields", name)
                else:
                    check.require_field(field, "fields", name, is_named=True)
            made.add(name)

    def fields(self, incoming: set[str]) -> set[str]:
        return incoming | self._expressions.keys()

    def process(self, records: list[Record]) -> list[Record]:
        return [self._derive(record) if record.kind == "sample" else record for record in records]

    def _derive(self, sample: Record) -> Record:
        values: dict[str, Any] = sample.values
        for name, expression in self._expressions.items():
            if (result := expression.value(values)) is not None:
                values = values | {name: result}
        return sample if values is sample.values else sample.with_values(values)
