"""What the targets share: seeds from the tests, and what must hold of any record."""

import importlib

from gpustream.formats import jsonl
from gpustream.formats.encoders import ENCODERS


def samples_of(module_name):
    """Yield each text in a test module's constants and parameters, as bytes."""
    for name, value in vars(importlib.import_module(module_name)).items():
        if name.isupper():
            yield from _texts(value)
        for mark in getattr(value, "pytestmark", ()) if name.startswith("test_") else ():
            yield from _texts(mark.args[1:])


def _texts(value):
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, bytes):
        yield from [value] if 12 < len(value) < 4096 else []
    elif isinstance(value, dict):
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def check_records(records):
    """Each record keeps the envelope's rules, and every format can write it."""
    for record in records:
        assert jsonl.decode(jsonl.encode(record)) == record
    for encoder in ENCODERS.values():
        encoder.encode(records)
