"""Fuzzes the JSON decoder, and compares it with the quick one that Kafka and `replay` use."""

from gpustream.formats import jsonl
from gpustream.formats.jsonl_stream import StreamDecoder
from tests.fuzz.common import check_records, samples_of
from tests.support.records import alert, event, sample

RECORDS = [
    sample(0, up=1),
    sample(0, up=1, power_watts=612.4, memory_used_bytes=2**40, driver_version="550.54", own=2),
    event(1),
    alert(2, value=1.5, count=3),
]


def seeds():
    for line in map(jsonl.encode, RECORDS):
        yield from (line, line[:-1] + b',"newer":{"a":[1,2.5,null,"\\u00e9"]}}')
    yield from samples_of("tests.formats.test_formats")


def check(data):
    careful = outcome(jsonl.decode, data)
    check_records([careful] if careful else [])
    stream = StreamDecoder(1 << 20, {})
    stream.decode(jsonl.encode(RECORDS[1]))
    for _ in range(2):  # The second time, it may have learnt the tags.
        quick = outcome(stream.decode, data)
        assert quick == careful
        assert not quick or types(quick) == types(careful)
    ordered = StreamDecoder(1 << 20, {}, keeps_order=True)
    ordered.decode(jsonl.encode(RECORDS[1]))
    if careful:
        assert jsonl.encode(ordered.decode(data)) == jsonl.encode(careful)


def outcome(decode, data):
    try:
        return decode(data)
    except jsonl.BadRecord:
        return None


def types(record):
    return {name: type(value) for name, value in record.values.items()}
