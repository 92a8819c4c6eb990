"""Builds `Options` objects from a YAML tree, and reports every value that is wrong.

The decoder walks an options class and the tree together. Each option's annotation says what shape
its node must have, and how to convert its text. Variables are replaced just before that conversion.

A bad value does not stop the walk. `report` records a `Problem` and returns `Invalid`, which is
raised to abandon that one value. The enclosing list or mapping catches it, checks its other items,
and only then raises `Invalid` itself. So one run lists all of a file's problems.

Messages must never show a secret. They quote a value as the file has it, before variables are
replaced. The values of `Secret` options are not quoted at all, and anything else that looks like a
credential is cut out.
"""

import dataclasses
import re
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from gpustream.config.errors import Problem
from gpustream.config.scalars import parse_scalar
from gpustream.config.variables import Variables, check_credential
from gpustream.config.yaml_tree import Mapping, Node, Scalar, Sequence
from gpustream.options import Credential, FromText, OptionError, Options, Secret
from gpustream.wording import hint, shorten

_Options = TypeVar("_Options", bound=Options)

_SHAPES = {Scalar: "a single value", Sequence: "a list", Mapping: "a mapping of `key: value`"}
# Any value may hold a secret by mistake, so these parts are left out wherever one is quoted.
_CREDENTIALS = re.compile(
    r"(?<=//).*(?=@)|^[^/]*:.*(?=@)"  # a URL's user and password
    r"|(?<=\?).*=.*"  # its query
    r"|(?<=-BEGIN).*"  # a key that was pasted in place of its path
    r"|(?<=Bearer ).+|(?<=Basic ).+",  # a header
    re.DOTALL,
)
# A chat service's URL has its password in the path.
_AFTER_THE_SERVER = re.compile(
    r"(://[^/?#]*[/?#]|^[\w.-]+\.[a-z]{2,}(?::[0-9]+)?/).+", re.DOTALL | re.IGNORECASE
)
_KEY = re.compile(r"\s*[^\s:=]*")


class Invalid(Exception):
    """A value cannot be decoded. The reason has already been added to the list of problems."""


@dataclass(frozen=True)
class Location:
    """This is a node of the tree, with the label and line by which a message refers to it."""

    node: Node
    label: str = ""
    line: int = 0

    def at(self, *place: str | int) -> "Location":
        """Return the location that these keys and indexes lead to, or the nearest that the file
        has.
        """
        location = self
        for step in place:
            node = location.node
            if isinstance(node, Mapping) and isinstance(step, str):
                label = f"{location.label}.{shorten(step, 60)}".removeprefix(".")
                line = node.key_lines.get(step, location.line)
                location = Location(node.items.get(step, Mapping(line)), label, line)
            elif isinstance(node, Sequence) and isinstance(step, int):
                location = Location(
                    node.items[step], f"{location.label}[{step}]", node.items[step].line
                )
        return location


class OptionsDecoder:
    """This decodes the values of one file, and adds what is wrong with them to `problems`."""

    def __init__(self, folder: Path, problems: list[Problem]) -> None:
        self._folder = folder
        self._problems = problems
        self._variables = Variables(folder)
        self._texts: dict[Scalar, str | ValueError] = {}
        self._secrets: set[Scalar] = set()

    def report(
        self, location: Location, message: str, fatal: bool = True, quote: bool = True
    ) -> Invalid:
        """Record a problem, and return an `Invalid` for the caller to raise.

        With `quote`, the message shows the value as the file has it, so never the contents of a
        variable.
        """
        parts = [location.label, message]
        node = location.node
        if quote and isinstance(node, Scalar) and node.text and node not in self._secrets:
            shown = _AFTER_THE_SERVER.sub(r"\1...", _CREDENTIALS.sub("...", node.text[:2000]))
            parts.insert(1, repr(shorten(shown, 80)))
        self._problems.append(Problem(location.line, ": ".join(filter(None, parts)), fatal))
        return Invalid()

    def options(
        self, location: Location, kind: type[_Options], others: Iterable[str] = ()
    ) -> _Options:
        """Decode a mapping into the class `kind`. The caller reads the keys in `others`."""
        node = self.require(location, Mapping)
        options = declared(cast(Any, kind))
        known = [*options, *others]
        arguments = {}
        valid = True
        # A required key that is only misspelt is not also reported as missing.
        suggestions = ""
        for key in node.items:
            if key not in known:
                advice = _advise_on_key(key, known)
                if advice.startswith("did"):
                    suggestions += advice
                # Part of a password can become a key, after a mistyped colon or a comma in the
                # password.
                message = f"unknown key {shorten(_KEY.findall(key)[0], 60)!r}; {advice}"
                if _is_bare_word(node, key) and any(_has_secret(d[1]) for d in options.values()):
                    message = "a key with no value; inside { }, quote text that has a comma"
                self.report(Location(node, location.label, node.key_lines[key]), message)
                valid = False
        for key, (name, annotation, required) in options.items():
            try:
                if key in node.items:
                    self._check_credential(location.at(key), annotation, is_optional=not required)
                if key in node.items and not self._is_absent(location.at(key)):
                    arguments[name] = self.value(location.at(key), annotation)
                elif required:
                    if repr(key) in suggestions:
                        raise Invalid
                    raise self.report(location.at(key), "is required, and is missing or empty")
            except Invalid:
                valid = False
        if not valid:
            raise Invalid
        try:
            return kind(**arguments)
        except OptionError as error:
            raise self.report(location.at(*error.place), str(error)) from None

    def value(self, location: Location, annotation: Any) -> Any:
        """Decode a node into the type that `annotation` describes, or raise Invalid."""
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return self._annotated(location, arguments[0], arguments[1:])
        if origin in (Union, types.UnionType):
            return self._union(location, [kind for kind in arguments if kind is not type(None)])
        if origin in (tuple, list):
            return origin(self._list(location, arguments[0]))
        if origin is dict:
            return self._dict(location, *arguments)
        if _shape(annotation) is Mapping:
            return self.options(location, annotation)
        if annotation is Secret:
            self._secrets.add(self.require(location, Scalar))
        return self._apply(
            location,
            lambda text: parse_scalar(text, annotation, self._folder),
            self._text(location),
        )

    def require(self, location: Location, shape: Any) -> Any:
        """Return the location's node, or report it and raise Invalid if its shape is wrong."""
        if not isinstance(location.node, shape):
            raise self.report(location, f"expected {_SHAPES[shape]}", quote=False)
        return location.node

    def _annotated(self, location: Location, base: Any, steps: tuple[Any, ...]) -> Any:
        """Decode an `Annotated` value, and pass it through each of the annotation's checks."""
        parser = next((step for step in steps if isinstance(step, FromText)), None)
        value = (
            self._apply(location, parser.parse, self._text(location))
            if parser
            else self.value(location, base)
        )
        for step in filter(callable, steps):
            value = self._apply(location, step, value)
        return value

    def _apply(self, location: Location, step: Callable[[Any], Any], value: Any) -> Any:
        """Return `step(value)`, and report any ValueError as a problem at this location."""
        try:
            return step(value)
        except ValueError as error:
            raise self.report(location, str(error)) from None

    def _union(self, location: Location, kinds: list[Any]) -> Any:
        """Decode a value as the first type that accepts it. If none does, report the last error."""
        fitting = [kind for kind in kinds if isinstance(location.node, _shape(kind))] or kinds
        for kind in fitting[:-1]:
            known = len(self._problems)
            try:
                return self.value(location, kind)
            except Invalid:
                del self._problems[known:]
        return self.value(location, fitting[-1])

    def _list(self, location: Location, kind: Any) -> list[Any]:
        """Decode a list. A single value counts as a list of one."""
        if isinstance(location.node, Scalar) and _shape(kind) is Scalar:
            return [self.value(location, kind)]
        items = [
            location.at(number) for number in range(len(self.require(location, Sequence).items))
        ]
        for item in items:
            self._check_credential(item, kind)
        return self._each([(item, kind) for item in items])

    def _dict(self, location: Location, key_kind: Any, kind: Any) -> dict[Any, Any]:
        """Decode a mapping with free keys, leaving out those whose value is absent."""
        pairs = []
        for key in self.require(location, Mapping).items:
            item = location.at(key)
            name = Location(Scalar(item.line, key), location.label, item.line)
            if _has_secret(kind):
                # With a mistyped colon, the secret is part of the key and the value is absent.
                self._secrets.add(self.require(name, Scalar))
                self.value(name, key_kind)
            self._check_credential(item, kind, is_optional=True)
            if not self._is_absent(item):
                pairs += [(name, key_kind), (item, kind)]
        values = self._each(pairs)
        return dict(zip(values[::2], values[1::2], strict=True))

    def _check_credential(
        self, location: Location, annotation: Any, is_optional: bool = False
    ) -> None:
        """Report a credential that would be turned off, or made guessable, by accident."""
        if not (isinstance(location.node, Scalar) and _is_credential(annotation)):
            return
        if not location.node.text and is_optional and _has_secret(annotation):
            # An unfilled template gives an empty value, and so does a password that begins with #.
            advice = "give it in quotes, or remove the key"
            self.report(location, f"is empty, so none is used; {advice}", fatal=False)
        try:
            check_credential(location.node.text or "")
        except ValueError as error:
            raise self.report(location, str(error), quote=False) from None

    def _each(self, pairs: list[tuple[Location, Any]]) -> list[Any]:
        """Decode several values. If any is bad, raise Invalid only after all have been checked."""
        values, valid = [], True
        for location, kind in pairs:
            try:
                values.append(self.value(location, kind))
            except Invalid:
                valid = False
        if not valid:
            raise Invalid
        return values

    def _is_absent(self, location: Location) -> bool:
        """Return whether a value is null or empty, as `${NAME:-}` can be."""
        return isinstance(location.node, Scalar) and self._substitute(location.node) == ""

    def _substitute(self, node: Scalar) -> str | ValueError:
        """Return a scalar's text with its variables replaced, or the error that prevents that."""
        # Replace only once for each node, since `${file:...}` may name a pipe.
        if "${" not in (node.text or ""):
            return node.text or ""
        if node not in self._texts:
            try:
                self._texts[node] = self._variables.replace(node.text or "")
            except ValueError as error:
                self._texts[node] = error
        return self._texts[node]

    def _text(self, location: Location) -> str:
        """Return a scalar's final text, or report why it cannot be used and raise Invalid."""
        text = self._substitute(self.require(location, Scalar))
        if isinstance(text, ValueError):
            raise self.report(location, str(text), quote=False)
        if not text:
            raise self.report(location, "is empty")
        if re.search(r"[\0\ud800-\udfff]", text):
            raise self.report(location, "holds a NUL or bytes that are not UTF-8")
        return text


def _advise_on_key(key: str, known: list[str]) -> str:
    """Return advice for an unknown key: a fix for its punctuation, or the nearest known key."""
    if ":" in key or "\N{NO-BREAK SPACE}" in key:
        return "a key needs an ordinary space after its colon, and only ordinary ones before it"
    return "write `key: value`" if "=" in key else hint(key, known)


def _is_bare_word(node: Mapping, key: str) -> bool:
    """Return whether a key has no colon or value, as when a comma splits text inside { }."""
    value = node.items[key]
    return isinstance(value, Scalar) and value.text is None and ":" not in key


def _has_secret(annotation: Any) -> bool:
    """Return whether an annotation is `Secret`, or has it among its arguments."""
    return annotation is Secret or any(map(_has_secret, get_args(annotation)))


def _is_credential(annotation: Any) -> bool:
    """Return whether the stricter rules for credentials apply to an option.

    They apply to a group such as `tls` too, since an empty variable in its place would turn it off.
    """
    if annotation is Secret or annotation is Credential:
        return True
    if isinstance(annotation, type) and issubclass(annotation, Options):
        # Only the group's direct options are looked at, as a plugin's group may contain itself.
        return any(_has_secret(kind) for _, kind, _ in declared(cast(Any, annotation)).values())
    return any(map(_is_credential, get_args(annotation)))


@cache
def declared(kind: Any) -> dict[str, tuple[str, Any, bool]]:
    """Map each option's YAML key to its attribute, its annotation and whether it is required."""
    annotations = get_type_hints(kind, include_extras=True)
    return {
        field.name.removesuffix("_"): (
            field.name,
            annotations[field.name],
            field.default is field.default_factory is dataclasses.MISSING,
        )
        for field in dataclasses.fields(kind)
    }


def _shape(annotation: Any) -> type[Node]:
    """Return the kind of node that an option with this annotation is written as."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _shape(get_args(annotation)[0])
    if origin in (tuple, list):
        return Sequence
    is_options = isinstance(annotation, type) and issubclass(annotation, Options)
    return Mapping if origin is dict or is_options else Scalar
