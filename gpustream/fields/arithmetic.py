"""Compiles an arithmetic expression over fields into a function, for the `derive` transform.

Python's parser reads the text, and the few kinds of node that are allowed become plain functions.
Nothing is ever given to `eval`.
"""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpustream.fields import lookup
from gpustream.wording import shorten

LONGEST_EXPRESSION, DEEPEST_NESTING = 1000, 100

_Function = Callable[[Mapping[str, Any]], float]
_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {"min": min, "max": max}
_ALLOWED = (
    "use fields, numbers without units, + - * /, parentheses, min(a, b), max(a, b) and abs(a)"
)


class Expression(NamedTuple):
    """This is a checked expression."""

    text: str
    fields: tuple[str, ...]
    function: _Function

    def value(self, values: Mapping[str, Any]) -> float | None:
        """Return the result, or None if an input is missing or the result is no finite number."""
        try:
            result = self.function(values)
        except (KeyError, ArithmeticError):
            return None
        return result if math.isfinite(result) else None


def compile_expression(text: str) -> Expression:
    """Check an expression and return it. Raise ValueError, which says what is wrong."""
    if len(text) > LONGEST_EXPRESSION:
        raise ValueError(f"an expression can have at most {LONGEST_EXPRESSION:,} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text := " ".join(text.split()), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"this is not a complete expression; {_ALLOWED}") from None
    fields: list[str] = []
    function = _compile(tree.body, fields, DEEPEST_NESTING)
    if not fields:
        raise ValueError("an expression must use at least one field")
    return Expression(text, tuple(dict.fromkeys(fields)), function)


def _compile(node: ast.expr, fields: list[str], depth_left: int) -> _Function:
    """Return the function that computes a node, and add the fields that it reads to `fields`."""
    if not depth_left:
        raise ValueError(f"an expression can nest at most {DEEPEST_NESTING} operations")
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            if number > 1e300:
                raise ValueError("a number in it is too large")
            return lambda values: float(number)
        case ast.Name(name):
            fields.append(field := _field_named(name))
            return lambda values: _number(values, field)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            apply, operands = _OPERATORS[type(sign)], [left, right]
        case ast.UnaryOp(unary_sign, operand) if type(unary_sign) in _OPERATORS:
            apply, operands = _OPERATORS[type(unary_sign)], [operand]
        case ast.Call(ast.Name("abs"), [_] as operands, []):
            apply = abs
        case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as operands, []):
            apply = _FUNCTIONS[name]
        case _:
            raise ValueError(f"`{shorten(ast.unparse(node), 40)}` is not allowed; {_ALLOWED}")
    parts = [_compile(operand, fields, depth_left - 1) for operand in operands]
    return lambda values: apply(*[part(values) for part in parts])


def _field_named(name: str) -> str:
    """Return gpustream's name for a field. Refuse another program's name with another unit."""
    field, alias = lookup.find(name) or (None, None)
    if field and alias and (alias.unit or alias.link is not None):
        raise ValueError(f"{name} is not in the unit that records hold; write {field.name}")
    if lookup.value_type(canonical := lookup.canonical(name)) is str:
        raise ValueError(f"{canonical} holds text, and arithmetic needs a number")
    return canonical


def _number(values: Mapping[str, Any], field: str) -> float:
    if isinstance(value := values[field], str):
        raise KeyError(field)
    return float(value)
