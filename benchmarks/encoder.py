"""Measures the line protocol encoder beside influxdb-client's `Point`."""

import random
import time

from influxdb_client import Point

from benchmarks.figure import Figure
from gpustream.formats import line
from gpustream.records import Record


def _records():
    dice = random.Random(0)
    return [
        Record(
            "sample",
            1_766_635_200_000_000 + number,
            {
                "host": "n1",
                "entity": "gpu",
                "id": f"GPU-5b4e0000-1111-2222-3333-{number % 8:012x}",
                "index": str(number % 8),
                "vendor": "nvidia",
                "model": "NVIDIA H100 80GB HBM3",
                "pci": f"0000:{0x1A + number % 8:02x}:00.0",
            },
            {f"gauge_{k}_watts": dice.random() * 700 for k in range(20)}
            | {f"count_{k}_bytes": dice.getrandbits(dice.randint(1, 40)) for k in range(20)},
        )
        for number in range(2000)
    ]


def _with_point(records):
    lines = []
    for record in records:
        point = Point("gpu").time(record.time_us * 1000)
        for key, value in record.tags.items():
            point.tag(key, value)
        for key, value in record.values.items():
            point.field(key, value)
        lines.append(point.to_line_protocol())
    return "\n".join(lines).encode()


def _points(body):
    """Split line protocol so that two encoders' spellings of the same points compare equal."""
    split = (row.rsplit(b" ", 2) for row in body.splitlines())
    return [(series, _numbers(fields), time) for series, fields, time in split]


def _numbers(fields):
    pairs = (pair.split(b"=") for pair in fields.split(b","))
    return {key: value if value.endswith(b"i") else float(value) for key, value in pairs}


def measure():
    """Encode the same 2,000 records with each, and compare the best of 15 CPU times.

    A record has 7 tags and 40 values, half of them full-precision floats. The two encoders take
    turns, and their output must agree.
    """
    records = _records()
    assert _points(line.encode_lines(records)) == _points(_with_point(records))
    best = {line.encode_lines: float("inf"), _with_point: float("inf")}
    for _ in range(15):
        for encode, seconds in best.items():
            started = time.process_time()
            encode(records)
            best[encode] = min(seconds, time.process_time() - started)
    ratio = best[_with_point] / best[line.encode_lines]
    yield Figure(
        "Line protocol speed over influxdb-client's `Point`",
        f"{ratio:.1f} times",
        "At least 8",
        ratio >= 8,
    )
