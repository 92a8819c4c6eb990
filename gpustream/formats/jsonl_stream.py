"""Decodes a long stream of JSON records quickly. The `kafka` and `replay` sources both use it.

Nearly every sample of a stream has the same tags as an earlier sample of its series, and the same
*shape*, meaning the same field names, as many others. The decoder exploits both:

- For each shape, it builds a msgspec struct that checks and converts the values in native code.
  The sample gets that struct as its `CompactValues`.
- It leaves the tags undecoded, and uses their bytes to look up the series' `SharedTags`.

Whatever does not fit a known shape goes to `jsonl.decode`, the careful path. That includes every
bad record, so the errors are always those of the careful path.
"""

import contextlib
import re
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from operator import attrgetter
from typing import Annotated, Any, Literal

import msgspec

from gpustream.compact import CompactValues, SharedTags, can_be_compact
from gpustream.fields.lookup import value_type
from gpustream.formats import jsonl
from gpustream.records import Kind, Record

_MOST_SERIES = 50_000
_LONGEST_TAGS = 2048
_GENERATION_US = 600_000_000
_MOST_SHAPES, _MOST_ALIKE, _MOST_FIELDS = 256, 4, 1000
# Learning a shape takes as long as decoding thirty records carefully, so only one miss in this
# many is learnt from. A stream whose shapes never repeat then costs at most twice as much.
_MISSES_PER_SHAPE = 32

_INTEGER = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_TIME = Annotated[int, msgspec.Meta(ge=0, le=jsonl.LAST_TIME_US)]


class StreamDecoder:
    """This decodes records as `jsonl.decode` does, but gives usual samples in compact form."""

    def __init__(self, largest: int, more_tags: dict[str, str], keeps_order: bool = False) -> None:
        """Refuse records of over `largest` bytes, and add `more_tags` to those that lack them.

        A sample's values may come out in the order of an earlier sample that had the same fields.
        `keeps_order` prevents that, for about a microsecond a record.
        """
        self._largest, self._more_tags = largest, more_tags
        self._keeps_order = keeps_order
        self._decoders: dict[int, list[Any]] = {}
        """These are the known shapes' decoders. The key is the number of colons in a record, which
        is a cheap guess at its shape."""
        self._latest_decoder = _shape_decoder(("up",))
        self._tags: dict[bytes, SharedTags] = {}
        self._older_tags: dict[bytes, SharedTags] = {}
        self._generation = self._misses = 0

    def decode(self, data: bytes) -> Record:
        """Return the record that these bytes hold, or raise BadRecord."""
        if len(data) > self._largest:
            raise jsonl.BadRecord(f"{len(data):,} bytes are over `max_message_size`")
        try:
            sample = self._latest_decoder(data)
            if self._keeps_order and not _is_in_order(sample, data):
                raise ValueError
        except (ValueError, RecursionError):
            if not (sample := self._try_other_shapes(data)):
                return self._decode_carefully(data)
        tags = self._tags.get(key := bytes(sample.tags)) or self._learn_tags(key, data)
        values: Any = CompactValues(sample.values)
        return Record("sample", sample.time_us, tags, values)

    def decode_alike(self, lines: list[bytes]) -> list[Record] | None:
        """Return what `decode` would for each line, or None unless they are all usual samples.

        They must all have the latest shape, and belong to known series. Each step then runs over
        all the lines in native code, which is quicker than a call of `decode` for each.
        """
        if not lines or max(map(len, lines)) > self._largest:
            return None
        try:
            samples = list(map(self._latest_decoder, lines))
            tags = list(map(self._tags.__getitem__, map(bytes, map(attrgetter("tags"), samples))))
        except (ValueError, RecursionError, KeyError):
            return None
        if self._keeps_order:
            is_in_order = _order_check(samples[0].values.__struct_fields__)
            if not all(map(is_in_order, lines)):
                return None
        times = map(attrgetter("time_us"), samples)
        values: Any = map(CompactValues, map(attrgetter("values"), samples))
        kind: Kind = "sample"
        return list(map(Record, repeat(kind), times, tags, values))

    def age(self, time_us: int) -> None:
        """Forget the tags of series that have been silent for ten to twenty minutes.

        Call this after each batch, with the stream's time, to keep the memory bounded.
        """
        generation = time_us // _GENERATION_US
        if generation != self._generation or len(self._tags) > _MOST_SERIES:
            self._generation, self._older_tags, self._tags = generation, self._tags, {}

    def _try_other_shapes(self, data: bytes) -> Any:
        """Return the sample as a struct, or None if it has none of the known shapes."""
        for decode in self._decoders.get(data.count(b":"), ()):
            with contextlib.suppress(ValueError, RecursionError):
                sample = decode(data)
                if not self._keeps_order or _is_in_order(sample, data):
                    self._latest_decoder = decode
                    return sample
        return None

    def _decode_carefully(self, data: bytes) -> Record:
        record = jsonl.decode(data)
        if record.kind == "sample" and not record.extra and len(record.values) <= _MOST_FIELDS:
            self._learn_shape(data.count(b":"), record)
        return record.with_tags(self._more_tags)

    def _learn_tags(self, key: bytes, data: bytes) -> SharedTags:
        """Check and remember a series' tags. `key` is their JSON, and `data` the whole record."""
        if not (tags := self._older_tags.pop(key, None)):
            decoded = jsonl.decode(data).with_tags(self._more_tags).tags
            is_short = len(key) <= _LONGEST_TAGS
            tags = SharedTags(
                zip(decoded, map(_pooled, decoded.values()), strict=True) if is_short else decoded
            )
        if len(key) <= _LONGEST_TAGS:
            self._tags[key] = tags
        return tags

    def _learn_shape(self, colons: int, sample: Record) -> None:
        """Count a sample that had no known shape, and now and then build a decoder for it."""
        self._misses += 1
        if self._misses % _MISSES_PER_SHAPE != 1:
            return
        if not (decode := _shape_decoder(tuple(sample.values))):
            return
        if len(self._decoders) >= _MOST_SHAPES:
            self._decoders.clear()
        alike = self._decoders.setdefault(colons, [])
        if decode not in alike:
            alike[:] = [decode, *alike][:_MOST_ALIKE]


def _is_in_order(sample: Any, data: bytes) -> object:
    """Return whether `data` has its fields in the order of the struct that it was decoded into."""
    return _order_check(sample.values.__struct_fields__)(data)


@lru_cache(maxsize=256)
def _pooled(text: str) -> str:
    """Return one copy of a tag's value for all series, so that it stays in the CPU's cache."""
    return text


@lru_cache(maxsize=_MOST_SHAPES)
def _shape_decoder(names: tuple[str, ...]) -> Any:
    """Return a function that decodes samples with exactly these fields, in any order.

    The function raises ValueError for any other record. None is returned instead if one of the
    names cannot be an attribute of a struct.
    """
    if not all(map(can_be_compact, names)):
        return None
    types = {int: _INTEGER, float: float, str: str, None: _INTEGER | float | str}
    strict: dict[str, Any] = {"forbid_unknown_fields": True, "gc": False}
    fields = [(name, types[value_type(name)]) for name in names]
    values = msgspec.defstruct("Values", fields, **strict)
    envelope = {"v": Literal[1], "kind": Literal["sample"], "time_us": _TIME, "tags": msgspec.Raw}
    sample = msgspec.defstruct("Sample", [*envelope.items(), ("values", values)], **strict)
    return msgspec.json.Decoder(sample).decode


@lru_cache(maxsize=_MOST_SHAPES)
def _order_check(names: tuple[str, ...]) -> Callable[[bytes], object]:
    """Return a function that tells whether a sample has these fields in this order.

    The sample must be known to have exactly these fields. Unusual spacing counts as another order.
    """
    # The pattern looks only at what is in quotes: each name, and after it perhaps a text value.
    texts: dict[object, str] = {str: '"[^"]*+"[^"]*+', None: '(?:(?<!,)(?<!, )"[^"]*+"[^"]*+)?+'}
    fields = "".join(f'"{name}"[^"]*+{texts.get(value_type(name), "")}' for name in names)
    return re.compile(rf'"values": ?\{{{fields}\Z'.encode()).search
