"""Holds two cheaper forms of a sample's tags and values, which the decoder of streams produces.

Decoding a sample into two new dicts costs more than everything else that a relay does with it. So
`formats.jsonl_stream` gives each sample `SharedTags` and `CompactValues` instead. These rules keep
that safe:

- Both are read-only. A component that changes a sample makes a new dict, as it must anyway.
- `SharedTags` is a real dict, so any component can take it.
- `CompactValues` is only a `Mapping`, so it reaches only components that set `takes_compact`. If
  any component of a pipeline does not, `Pipeline.expand_if_needed` turns the values into dicts
  before the first transform. A plugin therefore never sees them.
- Every number in `CompactValues` is finite, has its field's declared type, and fits in 63 bits.
  Encoders rely on this, and skip those checks.
- msgspec cannot encode `CompactValues` by itself, so its encoders need `encode_compact`.

tests/transforms/test_quick_paths.py checks that both forms give the same output.
"""

from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import msgspec

from gpustream.records import Record, Value


class SharedTags(dict[str, str]):
    """All samples of a series share these tags, so their encoded form is cached with them."""

    __slots__ = ("line_prefix", "series_key")
    line_prefix: bytes

    def __init__(self, tags: Mapping[str, str] | Iterable[tuple[str, str]]) -> None:
        super().__init__(tags)
        self.series_key = series_key(self)


def series_key(tags: dict[str, str]) -> str:
    """Return one text that identifies the series with these tags.

    With thousands of series, looking one up by this is much quicker than by three separate tags,
    each of which has to be fetched from memory.
    """
    return repr((tags["host"], tags["entity"], tags["id"]))


class CompactValues(Mapping[str, Value]):
    """This presents the struct that a sample was decoded into as a read-only mapping."""

    __slots__ = ("struct",)

    def __init__(self, struct: msgspec.Struct) -> None:
        self.struct = struct

    def get(self, name: str, default: Any = None) -> Any:
        # A struct's only attributes that do not begin with an underscore are its fields.
        return default if name[:1] == "_" else getattr(self.struct, name, default)

    def items(self) -> ItemsView[str, Value]:
        # The inherited method would make two Python calls for each value.
        return msgspec.structs.asdict(self.struct).items()

    def __getitem__(self, name: str) -> Value:
        value: Value | None = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self.struct.__struct_fields__)

    def __len__(self) -> int:
        return len(self.struct.__struct_fields__)


def can_be_compact(name: str) -> bool:
    """Return whether `CompactValues` can hold a field of this name."""
    return name.isascii() and name.isidentifier() and name[0] != "_"


def expanded(records: Sequence[Record]) -> list[Record]:
    """Return the records with a dict in place of any `CompactValues`."""
    asdict = msgspec.structs.asdict
    return [
        Record("sample", record.time_us, record.tags, asdict(values.struct))
        if type(values := cast(Any, record.values)) is CompactValues
        else record
        for record in records
    ]


def encode_compact(values: object) -> object:
    """Return the struct behind `CompactValues`. This is the `enc_hook` of msgspec's encoders."""
    if not isinstance(values, CompactValues):
        raise TypeError(f"a record cannot hold a {type(values).__name__}")
    return values.struct
