"""Fills Options from a document, typing each scalar by the option that it fills."""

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
    """This value cannot be made. Why has been recorded."""


@dataclass(frozen=True)
class Location:
    """A node, and how a message refers to it."""

    node: Node
    label: str = ""
    line: int = 0

    def at(self, *place: str | int) -> "Location":
        """As far along `place` as the file goes."""
        spot = self
        for step in place:
            node = spot.node
            if isinstance(node, Mapping) and isinstance(step, str):
                label = f"{spot.label}.{shorten(step, 60)}".removeprefix(".")
                line = node.key_lines.get(step, spot.line)
                spot = Location(node.items.get(step, Mapping(line)), label, line)
            elif isinstance(node, Sequence) and isinstance(step, int):
                spot = Location(node.items[step], f"{spot.label}[{step}]", node.items[step].line)
        return spot


class OptionsDecoder:
    """Goes on past a problem, so that one run lists them all."""

    def __init__(self, folder: Path, problems: list[Problem]) -> None:
        self._folder = folder
        self._problems = problems
        self._variables = Variables(folder)
        self._texts: dict[Scalar, str | ValueError] = {}
        self._secrets: set[Scalar] = set()

    def report(
        self, spot: Location, message: str, fatal: bool = True, quote: bool = True
    ) -> Invalid:
        """A value is shown as the file has it, so never the content of a variable."""
        parts = [spot.label, message]
        node = spot.node
        if quote and isinstance(node, Scalar) and node.text and node not in self._secrets:
            shown = _AFTER_THE_SERVER.sub(r"\1...", _CREDENTIALS.sub("...", node.text[:2000]))
            parts.insert(1, repr(shorten(shown, 80)))
        self._problems.append(Problem(spot.line, ": ".join(filter(None, parts)), fatal))
        return Invalid()

    def options(self, spot: Location, kind: type[_Options], others: Iterable[str] = ()) -> _Options:
        """`others` are keys that the caller reads itself."""
        node = self.require(spot, Mapping)
        options = declared(cast(Any, kind))
        known = [*options, *others]
        arguments, valid, misspelt = {}, True, ""
        for key in node.items:
            if key not in known:
                advice = _advise_on_key(key, known)
                misspelt += advice if advice.startswith("did") else ""
                # A password can pass for a key: after a mistyped colon, or a comma of its own.
                message = f"unknown key {shorten(_KEY.findall(key)[0], 60)!r}; {advice}"
                if _is_bare_word(node, key) and any(_has_secret(d[1]) for d in options.values()):
                    message = "a key with no value; inside { }, quote text that has a comma"
                self.report(Location(node, spot.label, node.key_lines[key]), message)
                valid = False
        for key, (name, annotation, required) in options.items():
            try:
                if key in node.items:
                    self._check_credential(spot.at(key), annotation, is_optional=not required)
                if key in node.items and not self._is_absent(spot.at(key)):
                    arguments[name] = self.value(spot.at(key), annotation)
                elif required:
                    if repr(key) in misspelt:
                        raise Invalid
                    raise self.report(spot.at(key), "is required, and is missing or empty")
            except Invalid:
                valid = False
        if not valid:
            raise Invalid
        try:
            return kind(**arguments)
        except OptionError as error:
            raise self.report(spot.at(*error.place), str(error)) from None

    def value(self, spot: Location, annotation: Any) -> Any:
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return self._annotated(spot, arguments[0], arguments[1:])
        if origin in (Union, types.UnionType):
            return self._union(spot, [kind for kind in arguments if kind is not type(None)])
        if origin in (tuple, list):
            return origin(self._list(spot, arguments[0]))
        if origin is dict:
            return self._dict(spot, *arguments)
        if _shape(annotation) is Mapping:
            return self.options(spot, annotation)
        if annotation is Secret:
            self._secrets.add(self.require(spot, Scalar))
        return self._apply(
            spot, lambda text: parse_scalar(text, annotation, self._folder), self._text(spot)
        )

    def require(self, spot: Location, shape: Any) -> Any:
        if not isinstance(spot.node, shape):
            raise self.report(spot, f"expected {_SHAPES[shape]}", quote=False)
        return spot.node

    def _annotated(self, spot: Location, base: Any, steps: tuple[Any, ...]) -> Any:
        parser = next((step for step in steps if isinstance(step, FromText)), None)
        value = (
            self._apply(spot, parser.parse, self._text(spot)) if parser else self.value(spot, base)
        )
        for step in filter(callable, steps):
            value = self._apply(spot, step, value)
        return value

    def _apply(self, spot: Location, step: Callable[[Any], Any], value: Any) -> Any:
        try:
            return step(value)
        except ValueError as error:
            raise self.report(spot, str(error)) from None

    def _union(self, spot: Location, kinds: list[Any]) -> Any:
        """The first that takes the value. If none does, the last one's complaint stands."""
        fitting = [kind for kind in kinds if isinstance(spot.node, _shape(kind))] or kinds
        for kind in fitting[:-1]:
            known = len(self._problems)
            try:
                return self.value(spot, kind)
            except Invalid:
                del self._problems[known:]
        return self.value(spot, fitting[-1])

    def _list(self, spot: Location, kind: Any) -> list[Any]:
        if isinstance(spot.node, Scalar) and _shape(kind) is Scalar:
            return [self.value(spot, kind)]
        items = [spot.at(number) for number in range(len(self.require(spot, Sequence).items))]
        for item in items:
            self._check_credential(item, kind)
        return self._each([(item, kind) for item in items])

    def _dict(self, spot: Location, key_kind: Any, kind: Any) -> dict[Any, Any]:
        pairs = []
        for key in self.require(spot, Mapping).items:
            item = spot.at(key)
            name = Location(Scalar(item.line, key), spot.label, item.line)
            if _has_secret(kind):
                # With a mistyped colon, the secret is part of the key and the value is absent.
                self._secrets.add(self.require(name, Scalar))
                self.value(name, key_kind)
            self._check_credential(item, kind, is_optional=True)
            if not self._is_absent(item):
                pairs += [(name, key_kind), (item, kind)]
        values = self._each(pairs)
        return dict(zip(values[::2], values[1::2], strict=True))

    def _check_credential(self, spot: Location, annotation: Any, is_optional: bool = False) -> None:
        """Report a credential that would be turned off, or made guessable, by accident."""
        if not (isinstance(spot.node, Scalar) and _is_credential(annotation)):
            return
        if not spot.node.text and is_optional and _has_secret(annotation):
            # A template leaves this behind, and so does a password that begins with #.
            advice = "give it in quotes, or remove the key"
            self.report(spot, f"is empty, so none is used; {advice}", fatal=False)
        try:
            check_credential(spot.node.text or "")
        except ValueError as error:
            raise self.report(spot, str(error), quote=False) from None

    def _each(self, pairs: list[tuple[Location, Any]]) -> list[Any]:
        values, valid = [], True
        for spot, kind in pairs:
            try:
                values.append(self.value(spot, kind))
            except Invalid:
                valid = False
        if not valid:
            raise Invalid
        return values

    def _is_absent(self, spot: Location) -> bool:
        """Null, or empty as `${NAME:-}` can be."""
        return isinstance(spot.node, Scalar) and self._substitute(spot.node) == ""

    def _substitute(self, node: Scalar) -> str | ValueError:
        # Once for each node: `${file:...}` may name a pipe.
        if "${" not in (node.text or ""):
            return node.text or ""
        if node not in self._texts:
            try:
                self._texts[node] = self._variables.replace(node.text or "")
            except ValueError as error:
                self._texts[node] = error
        return self._texts[node]

    def _text(self, spot: Location) -> str:
        text = self._substitute(self.require(spot, Scalar))
        if isinstance(text, ValueError):
            raise self.report(spot, str(text), quote=False)
        if not text:
            raise self.report(spot, "is empty")
        if re.search(r"[\0\ud800-\udfff]", text):
            raise self.report(spot, "holds a NUL or bytes that are not UTF-8")
        return text


def _advise_on_key(key: str, known: list[str]) -> str:
    if ":" in key or "\N{NO-BREAK SPACE}" in key:
        return "a key needs an ordinary space after its colon, and only ordinary ones before it"
    return "write `key: value`" if "=" in key else hint(key, known)


def _is_bare_word(node: Mapping, key: str) -> bool:
    value = node.items[key]
    return isinstance(value, Scalar) and value.text is None and ":" not in key


def _has_secret(annotation: Any) -> bool:
    return annotation is Secret or any(map(_has_secret, get_args(annotation)))


def _is_credential(annotation: Any) -> bool:
    """A group such as `tls` counts too, since an empty variable in its place would turn it off."""
    if annotation is Secret or annotation is Credential:
        return True
    if isinstance(annotation, type) and issubclass(annotation, Options):
        # Only its own options are looked at, as a plugin's group may contain itself.
        return any(_has_secret(own) for _, own, _ in declared(cast(Any, annotation)).values())
    return any(map(_is_credential, get_args(annotation)))


@cache
def declared(kind: Any) -> dict[str, tuple[str, Any, bool]]:
    """By key: the attribute, its annotation, and whether it is required."""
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
    origin = get_origin(annotation)
    if origin is Annotated:
        return _shape(get_args(annotation)[0])
    if origin in (tuple, list):
        return Sequence
    is_options = isinstance(annotation, type) and issubclass(annotation, Options)
    return Mapping if origin is dict or is_options else Scalar
