"""Reads a request's query and body. What is malformed or too large raises RequestRefused."""

from collections.abc import Mapping, Sequence
from typing import TypeVar
from urllib.parse import parse_qsl

import anyio
import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from gpustream.net.server import RequestRefused
from gpustream.units import format_size, parse_past, past_time_us
from gpustream.wording import hint, shorten

LARGEST_POST_BYTES = 8 << 20
"""This is the limit for an agent's records."""
LARGEST_REQUEST_BYTES = 1 << 20
"""This is the limit for a command's request."""
LARGEST_FORM_BYTES = 256 << 10
_BODY_SECONDS = 30.0
_LARGEST_NUMBER = 2**62

_Body = TypeVar("_Body")
_Choice = TypeVar("_Choice", bound=str)


async def read_body(request: web.BaseRequest, most_bytes: int) -> bytes:
    """Return a request's body."""
    _refuse_if_larger(request.content_length or 0, most_bytes)
    body, content = bytearray(), request.content
    try:
        with anyio.fail_after(_BODY_SECONDS):
            while len(body) <= most_bytes and (more := await content.read(1 << 16)):
                body += more
    except TimeoutError:
        raise RequestRefused(408, "the request's body has not come in time") from None
    except (OSError, HttpProcessingError, web.RequestPayloadError):
        raise RequestRefused(408, "the request's body is cut short or damaged") from None
    _refuse_if_larger(len(body), most_bytes)
    return bytes(body)


def _refuse_if_larger(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise RequestRefused(413, f"a request here can have at most {format_size(most_bytes)}")


async def read_json(request: web.BaseRequest, kind: type[_Body]) -> _Body:
    """Decode a command's JSON body as `kind`."""
    try:
        return msgspec.json.decode(await read_body(request, LARGEST_REQUEST_BYTES), type=kind)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise RequestRefused(400, f"the request cannot be read: {error}") from None


async def read_form(request: web.BaseRequest) -> dict[str, str]:
    """Return the fields of a page's form."""
    text = (await read_body(request, LARGEST_FORM_BYTES)).decode(errors="replace")
    return {name: value.strip() for name, value in parse_qsl(text)}


def all_of(request: web.BaseRequest, name: str) -> tuple[str, ...]:
    """Return each value of a parameter that may be repeated."""
    return tuple(filter(None, request.query.getall(name, ())))


def choice(query: Mapping[str, str], name: str, choices: Sequence[_Choice]) -> _Choice:
    """Return the choice that a parameter names, or the first if it is absent."""
    text = query.get(name) or choices[0]
    if (found := next((each for each in choices if each == text), None)) is None:
        raise RequestRefused(
            400, f"`{name}` cannot be {shorten(text, 60)!r}; {hint(text, choices)}"
        )
    return found


def number(query: Mapping[str, str], name: str, default: int, most: int = _LARGEST_NUMBER) -> int:
    """Return a parameter that is a whole number."""
    if not (text := query.get(name)):
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most):
        raise RequestRefused(400, f"`{name}` must be a whole number from 0 to {most:,}")
    return int(text)


def time_us(query: Mapping[str, str], name: str) -> int | None:
    """Return a time that someone has typed, such as `12h` or `2026-03-28 15:02`."""
    try:
        return past_time_us(parse_past(text)) if (text := query.get(name, "").strip()) else None
    except ValueError as error:
        raise RequestRefused(400, f"`{name}` cannot be read: {error}") from None
