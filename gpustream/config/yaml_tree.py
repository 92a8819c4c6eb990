"""Parses YAML into a tree of text with line numbers.

No value is given a type here, so `no` and `010` stay as they were written. `options_decoder` types
each value by the option that it fills.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import yaml

from gpustream.config.errors import Problem
from gpustream.files import NotText, decode_text
from gpustream.wording import shorten

LARGEST_FILE = 1 << 20
DEEPEST_NESTING = 32
MOST_VALUES = 100_000
"""This limit applies with every alias expanded. Each 100 characters of text count as a value."""

_NULLS = ("", "~", "null", "Null", "NULL")
_STANDARD_TAGS = "tag:yaml.org,2002:"
_PLAIN_TAGS = ("str", "int", "float", "bool", "null", "map", "seq", "merge")
_QUOTE_IT = "if it is meant as text, put it in quotes"


@dataclass(eq=False)
class Scalar:
    """This is a single value, as text."""

    line: int
    text: str | None
    """This is None for YAML's null."""


@dataclass
class Sequence:
    """This is a YAML list."""

    line: int
    items: list["Node"] = field(default_factory=list)


@dataclass
class Mapping:
    """This is a YAML mapping. `key_lines` gives the line of each key."""

    line: int
    items: dict[str, "Node"] = field(default_factory=dict)
    key_lines: dict[str, int] = field(default_factory=dict)


Node = Scalar | Sequence | Mapping


class Unreadable(Exception):
    """The file has a problem that makes it impossible to parse the rest."""

    def __init__(self, line: int, message: str) -> None:
        self.problem = Problem(line, message)


def parse(data: bytes, problems: list[Problem]) -> Node:
    """Return a file's tree. Add lesser problems to `problems`, and raise Unreadable for others."""
    if len(data) > LARGEST_FILE:
        raise Unreadable(0, "the file is larger than 1 MiB, the limit for a pipeline")
    try:
        text = decode_text(data, strict=True)
    except NotText as error:
        raise Unreadable(error.line, str(error)) from None
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        return _Builder(yaml.parse(text, loader), problems).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except yaml.YAMLError:
        bad = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        line = text.count("\n", 0, bad.start()) + 1 if bad else 0
        raise Unreadable(line, "YAML does not allow a control character here") from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> Unreadable:
    """Return the error for bad YAML, with advice. Omit PyYAML's excerpt, which may be secret."""
    problem_mark, context_mark = error.problem_mark, error.context_mark
    line = problem_mark.line + 1 if problem_mark else 0
    message = f"not valid YAML: {error.problem}"
    if context_mark and context_mark.line + 1 != line:
        message += f" ({error.context}, begun on line {context_mark.line + 1})"
    # A colon that ends no key is noticed only on the next line.
    before, source = ["", "", *text.splitlines()[:line]][-2:]
    if re.match(r" *\t", source):
        message += "; indent with spaces, not tabs"
    elif source.startswith("```"):
        message += "; remove Markdown's ``` lines"
    elif "\N{NO-BREAK SPACE}" in before + source:
        where = "this line" if "\N{NO-BREAK SPACE}" in source else "the line before"
        message += f"; {where} has a no-break space, which YAML does not take for a space"
    elif "${" in source and "flow" in (error.context or ""):
        message += '; inside { } or [ ], quote a variable: "${NAME}"'
    elif "block" in (error.context or ""):
        message += "; check the indentation"
    return Unreadable(line, message)


class _Builder:
    """This builds the tree from PyYAML's events.

    PyYAML's own composer is not used, because it has no limits and silently accepts duplicate keys.
    """

    def __init__(self, events: Iterator[yaml.Event], problems: list[Problem]) -> None:
        self._events = events
        self._problems = problems
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._size = 0

    def document(self) -> Node:
        """Return the root of the file's only document. An empty file gives an empty mapping."""
        roots = [
            self._node(next(self._events), 0)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if not (isinstance(root, Scalar) and root.text is None)]
        if len(roots) > 1:
            raise Unreadable(roots[1].line, "a second YAML document; a file holds one pipeline")
        return roots[0] if roots else Mapping(0)

    def _node(self, event: yaml.Event, depth: int) -> Node:
        """Return the node that begins with this event, and consume the events inside it."""
        assert isinstance(event, yaml.NodeEvent) and event.start_mark
        line = event.start_mark.line + 1
        if depth > DEEPEST_NESTING:
            raise Unreadable(line, f"nested more than {DEEPEST_NESTING} deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Unreadable(
                    line, f"this *alias has no finished &anchor before it; {_QUOTE_IT}"
                )
            node, size = self._anchors[event.anchor]
            self._grow(size, line)
            return node
        tag = getattr(event, "tag", None)
        if tag not in (None, "!") and tag.removeprefix(_STANDARD_TAGS) not in _PLAIN_TAGS:
            raise Unreadable(line, f"YAML !tags are not supported; {_QUOTE_IT}")
        before = self._size
        self._grow(1, line)
        if isinstance(event, yaml.ScalarEvent):
            self._grow(len(event.value) // 100, line)
            is_null = not event.style and tag != _STANDARD_TAGS + "str" and event.value in _NULLS
            node = Scalar(line, None if is_null else event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Sequence(line, list(self._children(depth)))
        else:
            node = self._mapping(line, self._children(depth))
        if event.anchor:
            self._anchors[event.anchor] = node, self._size - before
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, line: int, children: Iterator[Node]) -> Mapping:
        """Return a mapping of alternating keys and values, with any `<<` merged into it."""
        mapping = Mapping(line)
        for key, value in zip(children, children, strict=True):
            if not isinstance(key, Scalar) or key.text is None:
                self._problems.append(Problem(key.line, "a key must be plain text"))
            elif key.text in mapping.items:
                # After a mistyped colon, the rest of a key is its value, which may be secret.
                name = shorten(re.split(r"[:=]", key.text)[0], 60)
                first = mapping.key_lines[key.text]
                self._problems.append(
                    Problem(key.line, f"duplicate key {name!r}, first given on line {first}")
                )
            else:
                mapping.items[key.text], mapping.key_lines[key.text] = value, key.line
        if merged := mapping.items.pop("<<", None):
            for other in merged.items if isinstance(merged, Sequence) else [merged]:
                if not isinstance(other, Mapping):
                    raise Unreadable(mapping.key_lines["<<"], "`<<` can only merge mappings")
                mapping.items = other.items | mapping.items
                mapping.key_lines = other.key_lines | mapping.key_lines
        return mapping

    def _grow(self, size: int, line: int) -> None:
        """Count more values, and raise Unreadable if aliases have made the tree too large."""
        self._size += size
        if self._size > MOST_VALUES:
            raise Unreadable(
                line, f"with its aliases expanded, the file has over {MOST_VALUES:,} values"
            )
