"""Makes samples of a GPU's MIG instances, partitions, links and processes."""

from collections.abc import Collection, Iterator

from gpustream.drivers.protocol import Tags
from gpustream.drivers.wire import Reading
from gpustream.fields.catalog import FIELDS
from gpustream.records import Record, Value

# That one of these exists is worth a sample, though none of its fields can be read.
_FIELDS_OF = {
    entity: frozenset(field.name for field in FIELDS if entity in field.entities) - {"up"}
    for entity in ("mig", "partition", "process")
}


def samples_of(reading: Reading, gpu: Tags, fields: Collection[str]) -> Iterator[Record]:
    """Those that a watch of these fields wants."""
    for own, read, time_us in reading.parts:
        values: dict[str, Value] = {"up": 1}
        values.update({name: value for name, value in read.items() if name in fields})
        if not own:
            if len(values) > 1 or not read:
                yield Record("sample", time_us or reading.time_us, gpu, values)
        elif len(values) > 1 or not _FIELDS_OF.get(own["entity"], frozenset()).isdisjoint(fields):
            names = {tag: gpu["id"] + own[tag] for tag in ("id", "parent") if own[tag][:1] in "/"}
            yield Record("sample", time_us or reading.time_us, gpu | own | names, values)
