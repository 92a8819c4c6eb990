"""The `filter` transform: keeps or drops fields, and whole records by their tags."""

from collections.abc import Iterable
from dataclasses import field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated

from gpustream.component import Check
from gpustream.fields.catalog import SETS
from gpustream.options import OptionError, Options, not_empty
from gpustream.records import Record
from gpustream.transforms.base import FieldName, Transform, TransformOptions
from gpustream.wording import hint


class Match(Options):
    fields: tuple[FieldName, ...] = ()
    """Names, sets or globs. They apply to samples alone."""
    tags: dict[str, Annotated[tuple[str, ...], not_empty]] = field(default_factory=dict)
    """A glob, or a list of globs, for each tag. Every tag must match."""

    def __post_init__(self) -> None:
        if not (self.fields or self.tags):
            raise OptionError("needs `fields`, `tags` or both")

    def has_tags(self, tags: dict[str, str]) -> bool:
        return all(key in tags and _matches(tags[key], globs) for key, globs in self.tags.items())

    def has_field(self, name: str) -> bool:
        return _names_field(self.fields, name)


class FilterOptions(TransformOptions):
    keep: Match | None = None
    """What alone passes. A filter needs `keep`, `drop` or both."""
    drop: Match | None = None
    """What goes."""

    def __post_init__(self) -> None:
        if not (self.keep or self.drop):
            raise OptionError("needs `keep`, `drop` or both")


class Filter(Transform):
    options: FilterOptions
    stored_as = "Filter"

    def check(self, check: Check) -> None:
        for side, match in (("keep", self.options.keep), ("drop", self.options.drop)):
            for tag in match.tags if match else ():
                if check.tags and tag not in check.tags:
                    check.warn(f"no such tag; {hint(tag, sorted(check.tags))}", side, "tags", tag)
            for number, glob in enumerate(match.fields if match else ()):
                if check.fields and any(_names_field((glob,), name) for name in check.fields):
                    continue
                if glob not in SETS and not set("*?[") & set(glob):
                    check.require_field(glob, side, "fields", number)
                elif check.fields is not None:
                    check.warn("matches no field here", side, "fields", number)

    def fields(self, incoming: set[str]) -> set[str]:
        keep, drop = self.options.keep, self.options.drop
        return {
            name
            for name in incoming
            if not (keep and keep.fields and not keep.has_field(name))
            and not (drop and not drop.tags and drop.has_field(name))
        }

    def process(self, records: list[Record]) -> list[Record]:
        return [kept for record in records if (kept := self._apply(record))]

    def _apply(self, record: Record) -> Record | None:
        keep, drop = self.options.keep, self.options.drop
        if keep and not keep.has_tags(record.tags):
            return None
        if drop and not drop.has_tags(record.tags):
            drop = None
        if drop and not drop.fields:
            return None
        if record.kind != "sample":
            return record
        values = {
            name: value
            for name, value in record.values.items()
            if (not keep or not keep.fields or keep.has_field(name))
            and not (drop and drop.has_field(name))
        }
        return record.with_values(values) if values else None


@lru_cache(maxsize=4096)
def _names_field(globs: tuple[str, ...], name: str) -> bool:
    return _matches(name, globs) or any(name in SETS.get(glob, ()) for glob in globs)


def _matches(text: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(text, glob) for glob in globs)
