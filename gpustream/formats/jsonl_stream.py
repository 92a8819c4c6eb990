"""Decodes many agents' records quickly, by what their samples have in common."""

import contextlib
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec

from gpustream.compact import CompactValues, SharedTags, can_be_compact
from gpustream.fields.lookup import value_type
from gpustream.formats import jsonl
from gpustream.records import Record

_MOST_SERIES = 50_000
_LONGEST_TAGS = 2048
_GENERATION_US = 600_000_000
_MOST_SHAPES, _MOST_ALIKE, _MOST_FIELDS = 256, 4, 1000
# Learning a shape takes as long as decoding thirty records slowly.
_MISSES_A_SHAPE = 32

_INTEGER = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_TIME = Annotated[int, msgspec.Meta(ge=0, le=jsonl.LAST_TIME_US)]


class StreamDecoder:
    """Gives what `jsonl.decode` does, which it leaves anything unusual to."""

    def __init__(self, largest: int, more_tags: dict[str, str]) -> None:
        """A record gets those of `more_tags` that it lacks."""
        self._largest, self._more_tags = largest, more_tags
        self._shapes: dict[int, list[Any]] = {}
        """By the number of colons, which is a cheap guess at a sample's fields."""
        self._latest = _decoder(("up",))
        self._tags: dict[bytes, SharedTags] = {}
        self._older_tags: dict[bytes, SharedTags] = {}
        self._generation = self._misses = 0

    def decode(self, data: bytes) -> Record:
        """Raises BadRecord."""
        if len(data) > self._largest:
            raise jsonl.BadRecord(f"{len(data):,} bytes are over `max_message_size`")
        try:
            sample = self._latest(data)
        except (ValueError, RecursionError):
            if not (sample := self._in_another_shape(data)):
                return self._slowly(data)
        tags = self._tags.get(key := bytes(sample.tags)) or self._learn_tags(key, data)
        values: Any = CompactValues(sample.values)
        return Record("sample", sample.time_us, tags, values)

    def age(self, time_us: int) -> None:
        """Forgets the series that have given nothing for a generation or two."""
        if (now := time_us // _GENERATION_US) != self._generation or len(self._tags) > _MOST_SERIES:
            self._generation, self._older_tags, self._tags = now, self._tags, {}

    def _in_another_shape(self, data: bytes) -> Any:
        for decode in self._shapes.get(data.count(b":"), ()):
            with contextlib.suppress(ValueError, RecursionError):
                sample, self._latest = decode(data), decode
                return sample
        return None

    def _slowly(self, data: bytes) -> Record:
        record = jsonl.decode(data)
        if record.kind == "sample" and not record.extra and len(record.values) <= _MOST_FIELDS:
            self._learn_shape(data.count(b":"), record)
        return record.with_tags(self._more_tags)

    def _learn_tags(self, key: bytes, data: bytes) -> SharedTags:
        tags = self._older_tags.pop(key, None)
        tags = tags or SharedTags(jsonl.decode(data).with_tags(self._more_tags).tags)
        if len(key) <= _LONGEST_TAGS:
            self._tags[key] = tags
        return tags

    def _learn_shape(self, colons: int, sample: Record) -> None:
        self._misses += 1
        if self._misses % _MISSES_A_SHAPE != 1 or not (decode := _decoder(tuple(sample.values))):
            return
        if len(self._shapes) >= _MOST_SHAPES:
            self._shapes.clear()
        alike = self._shapes.setdefault(colons, [])
        if decode not in alike:
            alike[:] = [decode, *alike][:_MOST_ALIKE]


@lru_cache(maxsize=_MOST_SHAPES)
def _decoder(names: tuple[str, ...]) -> Any:
    """For samples with exactly these fields, which it checks and converts natively."""
    if not all(map(can_be_compact, names)):
        return None
    types = {int: _INTEGER, float: float, str: str, None: _INTEGER | float | str}
    strict: dict[str, Any] = {"forbid_unknown_fields": True, "gc": False}
    values = msgspec.defstruct("Values", [(n, types[value_type(n)]) for n in names], **strict)
    envelope = {"v": Literal[1], "kind": Literal["sample"], "time_us": _TIME, "tags": msgspec.Raw}
    sample = msgspec.defstruct("Sample", [*envelope.items(), ("values", values)], **strict)
    return msgspec.json.Decoder(sample).decode
