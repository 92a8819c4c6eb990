"""Defines the format of a file of rule tests, and loads one."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

from gpustream.alerts.rules import Code
from gpustream.config import loader
from gpustream.config.errors import BadPipeline, Problem
from gpustream.config.options_decoder import Invalid, Location, OptionsDecoder
from gpustream.errors import describe
from gpustream.faults.catalog import event_names
from gpustream.fields import lookup
from gpustream.options import Duration, OptionError, Options, Span, not_empty
from gpustream.records import Action, Severity, Value
from gpustream.wording import closest

MOST_SAMPLES = 1_000_000
_KINDS = ("values", "log", "event", "log_file", "recording")


def _readable_file(path: Path) -> Path:
    """Return the path if its file can be opened, and otherwise raise ValueError."""
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(describe(error)) from None
    return path


def _gpu_index(index: int) -> int:
    """Return the index if a test GPU can have it, and otherwise raise ValueError."""
    if not 0 <= index < 1024:
        raise ValueError("a GPU is an index from 0 to 1023")
    return index


File = Annotated[Path, _readable_file]


class Input(Options):
    """This is one entry of a test's `input`: samples, log lines, an event, or a file's records.

    It is given at `at`, and again at each `every` until `to`.
    """

    at: Duration = 0.0
    to: Duration | None = None
    every: Span = 1.0
    gpu: Annotated[tuple[Annotated[int, _gpu_index], ...], not_empty] | None = None
    tags: dict[str, str] = dataclasses.field(default_factory=dict)
    values: Annotated[dict[str, int | float], not_empty] | None = None
    log: Annotated[tuple[str, ...], not_empty] | None = None
    event: str | None = None
    code: Code | None = None
    log_file: File | None = None
    recording: File | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise OptionError(f"an input needs exactly one of {', '.join(_KINDS)}")
        if self.to is not None and self.to < self.at:
            raise OptionError("must not be before `at`", "to")
        if self.to is not None and (self.log_file or self.recording):
            raise OptionError("a file is read once; leave out `to`", "to")
        events = event_names()
        if self.event not in (None, *events) and (match := closest(self.event or "", events)):
            raise OptionError(f"unknown event; did you mean {match!r}?", "event")
        if self.code and not self.event:
            raise OptionError("`code` goes with `event`", "code")
        if (self.gpu or self.tags) and not (self.values or self.event):
            raise OptionError("`gpu` and `tags` go with `values` or `event`")
        self.typed_values()

    @property
    def repeats(self) -> int:
        """This is the number of times that the input is given."""
        return int(((self.to or self.at) - self.at) / self.every + 1e-9) + 1

    def typed_values(self) -> dict[str, Value]:
        """Return `values` under the fields' standard names and types, with `up`, or raise
        OptionError.
        """
        typed: dict[str, Value] = {"up": 1}
        for name, value in (self.values or {}).items():
            if (found := lookup.find(name)) and found[1] and found[1].unit:
                raise OptionError(
                    f"that name has another unit; use {found[0].name}", "values", name
                )
            kind = lookup.value_type(standard_name := lookup.canonical(name))
            if kind is int and value != int(value):
                raise OptionError("must be a whole number", "values", name)
            typed[standard_name] = kind(value) if kind else value
        return typed


class Expected(Options):
    """This describes an alert that a test expects. An option that is left out is not compared."""

    rule: str | None = None
    state: Literal["firing", "resolved"] = "firing"
    code: Code | None = None
    gpu: str | None = None
    severity: Severity | None = None
    action: Action | None = None
    count: int | None = None
    reason: Literal["recovered", "quiet", "cleared", "reset", "expired", "removed"] | None = None
    message: str | None = None
    at: Duration | None = None

    def __post_init__(self) -> None:
        if self.reason and self.state != "resolved":
            raise OptionError("`reason` goes with `state: resolved`", "reason")


class Case(Options):
    """This is one test: its input, and every alert that the input should cause."""

    name: str
    input: Annotated[tuple[Input, ...], not_empty]
    until: Duration | None = None
    expect: tuple[Expected, ...]

    def __post_init__(self) -> None:
        if sum(entry.repeats * len(entry.gpu or [0]) for entry in self.input) > MOST_SAMPLES:
            raise OptionError(f"a test can make at most {MOST_SAMPLES:,} records", "input")


class Suite(Options):
    """This is a whole test file: the pipeline to test, and the tests."""

    pipeline: File
    tests: Annotated[tuple[Case, ...], not_empty]


def load(path: Path) -> Suite:
    """Read and check a test file. Raise BadPipeline with all of its problems."""
    problems: list[Problem] = []
    root = loader.mapping(loader.read(path), path, problems, "`pipeline` and `tests`")
    if "sources" in root.items:
        message = "this is a pipeline; a test file names one under `pipeline`, and has `tests`"
        raise BadPipeline(str(path), [Problem(0, message)])
    anchors = [key for key in root.items if key.startswith("x-")]
    try:
        suite = OptionsDecoder(path.absolute().parent, problems).options(
            Location(root), Suite, anchors
        )
    except Invalid:
        raise BadPipeline(str(path), problems) from None
    if problems:
        raise BadPipeline(str(path), problems)
    return suite
