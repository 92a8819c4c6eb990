"""Fuzzes the readers of the vendors' tables and of gpustream's own CSV."""

import contextlib

from gpustream.errors import GpustreamError
from gpustream.formats import csv
from tests.fuzz.common import check_records, samples_of
from tests.support.records import alert, event, sample
from tests.support.tables import records

HINTS = (
    {},
    {"interval": 0.5},
    {"interval": 1.0, "gpu_count": 2},
    {"columns": ("timestamp", "utilization.gpu", "memory.used", "power.draw")},
)


def seeds():
    yield from samples_of("tests.recordings.test_smi_logs")
    yield from samples_of("tests.recordings.test_vendor_logs")
    yield csv.HEADER + csv.encode_lines([sample(0, up=1, power_watts=7.5), event(1), alert(2)])


def check(data):
    found = []
    with contextlib.suppress(GpustreamError):
        found = records(data, **HINTS[len(data) % len(HINTS)])
    check_records(found)
