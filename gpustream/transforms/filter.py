"""Implements the `filter` transform, which keeps or drops fields, or whole records by their tags.

A filter must not hide faults by accident. So `up` passes unless `drop` names it, control events
always pass, and an alert, event or job passes if it lacks the tag being tested.
"""

from collections.abc import Iterable
from dataclasses import field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated

from gpustream.component import Check
from gpustream.events import CONTROL_EVENTS
from gpustream.fields.catalog import SETS
from gpustream.fields.lookup import FieldName
from gpustream.options import OptionError, Options, not_empty
from gpustream.records import Record, is_job_tag, job_tags_in
from gpustream.transforms.base import Transform, TransformOptions
from gpustream.wording import hint


class Match(Options):
    """This chooses fields by their names, and records by their tags."""

    fields: tuple[FieldName, ...] = ()
    """The fields to match, as names, sets or globs. They apply only to samples. `up` is dropped
    only if `drop` names it exactly."""
    tags: dict[str, Annotated[tuple[str, ...], not_empty]] = field(default_factory=dict)
    """A glob, or a list of globs, for each tag. Every tag must match, but `keep` passes an alert,
    event or job that lacks the tag."""

    def __post_init__(self) -> None:
        if not (self.fields or self.tags):
            raise OptionError("needs `fields`, `tags` or both")

    def has_tags(self, tags: dict[str, str]) -> bool:
        """Return whether every tag of the match is among these tags, with a matching value."""
        return all(key in tags and _matches(tags[key], globs) for key, globs in self.tags.items())

    def matches_present_tags(self, tags: dict[str, str]) -> bool:
        """Return whether these tags match, ignoring any tag of the match that they lack."""
        return all(_matches(tags[key], globs) for key, globs in self.tags.items() if key in tags)

    def has_field(self, name: str) -> bool:
        """Return whether the match's `fields` include this field."""
        return _names_field(self.fields, name)


class FilterOptions(TransformOptions):
    """These are the options of the `filter` transform."""

    keep: Match | None = None
    """The fields and records that pass; all others are dropped. A filter needs `keep`, `drop` or
    both."""
    drop: Match | None = None
    """The fields and records to drop."""

    def __post_init__(self) -> None:
        if not (self.keep or self.drop):
            raise OptionError("needs `keep`, `drop` or both")


class Filter(Transform):
    """This passes on the records and fields that match `keep` and do not match `drop`."""

    options: FilterOptions
    stored_as = "Filter"
    hides_every_gpu: bool | None = None
    """This is true if the filter has been given GPU samples and has passed none of them. It is None
    until the first comes."""

    def check(self, check: Check) -> None:
        for side, match in (("keep", self.options.keep), ("drop", self.options.drop)):
            if not match:
                continue
            for tag in match.tags:
                if not check.may_have_tag(tag):
                    check.warn(
                        f"no such tag; {hint(tag, sorted(check.tags or ()))}", side, "tags", tag
                    )
            for number, glob in enumerate(match.fields):
                if check.fields and any(_names_field((glob,), name) for name in check.fields):
                    continue
                if glob not in SETS and not set("*?[") & set(glob):
                    check.require_field(glob, side, "fields", number)
                elif check.fields is not None:
                    check.warn("matches no field here", side, "fields", number)

    def fields(self, incoming: set[str]) -> set[str]:
        keep, drop = self.options.keep, self.options.drop
        return {
            name for name in incoming if _passes(name, keep, None if drop and drop.tags else drop)
        }

    def process(self, records: list[Record]) -> list[Record]:
        output = [kept for record in records if (kept := self.apply(record))]
        if self.hides_every_gpu is not False and any(map(_is_gpu_sample, records)):
            self.hides_every_gpu = not any(map(_is_gpu_sample, output))
        return output

    def chooses_jobs(self) -> bool:
        """Return whether the filter tests a job's tags, as for a sink that is for one user only."""
        matches = filter(None, (self.options.keep, self.options.drop))
        return any(is_job_tag(tag) for match in matches for tag in match.tags)

    def excludes_job(self, tags: dict[str, str]) -> bool:
        """Return whether the filter would hide the job that has these tags."""
        keep, drop = self.options.keep, self.options.drop
        job_tags = job_tags_in(tags)
        if keep and not keep.matches_present_tags(job_tags):
            return True
        is_by_job = drop and not drop.fields and drop.tags.keys() & job_tags.keys()
        return bool(drop and is_by_job and drop.has_tags(tags))

    def apply(self, record: Record) -> Record | None:
        """Return the record with only the fields that pass, or None if it is dropped."""
        keep, drop = self.options.keep, self.options.drop
        if record.kind == "event" and record.tags.get("event") in CONTROL_EVENTS:
            return record
        is_sample = record.kind == "sample"
        tags = record.tags
        if record.kind == "heartbeat":  # It speaks for every entity of its host.
            tags = {tag: text for tag, text in tags.items() if tag not in ("entity", "id")}
        if keep and not (keep.has_tags if is_sample else keep.matches_present_tags)(tags):
            return None
        if drop and not drop.has_tags(tags):
            drop = None
        if drop and not drop.fields:
            return None
        if not is_sample:
            return record
        values = {name: value for name, value in record.values.items() if _passes(name, keep, drop)}
        # A process or a link has no samples while its GPU is down, so its `up` alone says nothing.
        is_empty = "parent" in record.tags and values.keys() == {"up"}
        if is_empty and not (keep and keep.has_field("up")) and len(record.values) > 1:
            return None
        return record.with_values(values) if values else None


def _is_gpu_sample(record: Record) -> bool:
    return record.kind == "sample" and record.tags["entity"] == "gpu"


def _passes(name: str, keep: Match | None, drop: Match | None) -> bool:
    """Return whether a field passes the `fields` of both `keep` and `drop`."""
    if name == "up":
        return not (drop and name in drop.fields)
    is_kept = not (keep and keep.fields) or keep.has_field(name)
    return is_kept and not (drop and drop.has_field(name))


@lru_cache(maxsize=4096)
def _names_field(globs: tuple[str, ...], name: str) -> bool:
    """Return whether any of the globs matches the field, or is the name of a set that holds it."""
    return _matches(name, globs) or any(name in SETS.get(glob, ()) for glob in globs)


def _matches(text: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(text, glob) for glob in globs)
