"""Makes samples of a GPU's MIG instances, partitions, links and processes."""

from collections.abc import Collection, Iterator

from gpustream.drivers.protocol import Tags
from gpustream.drivers.wire import Reading
from gpustream.fields.catalog import FIELDS
from gpustream.records import Record, Value

# These are the fields that each kind of part can have. A watch of any of them gets a sample of the
# part even if none can be read, since it shows that the part exists.
_FIELDS_OF = {
    entity: frozenset(field.name for field in FIELDS if entity in field.entities) - {"up"}
    for entity in ("mig", "partition", "process")
}


def samples_of(reading: Reading, gpu: Tags, fields: Collection[str]) -> Iterator[Record]:
    """Yield a sample of each part in a reading that a watch of these fields wants."""
    for part, read, time_us in reading.parts:
        values: dict[str, Value] = {"up": 1}
        values.update({name: value for name, value in read.items() if name in fields})
        if not part:  # This is a sample of the GPU itself, from a driver that has a history.
            if len(values) > 1 or not read:
                yield Record("sample", time_us or reading.time_us, gpu, values)
        elif len(values) > 1 or not _FIELDS_OF.get(part["entity"], frozenset()).isdisjoint(fields):
            # An id that is empty or begins with a slash is relative to the GPU's id.
            ids = {tag: gpu["id"] + part[tag] for tag in ("id", "parent") if part[tag][:1] in "/"}
            yield Record("sample", time_us or reading.time_us, gpu | part | ids, values)
