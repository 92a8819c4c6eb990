"""Reads a table as `replay` does, with no pipeline around it."""

import tempfile
from datetime import UTC
from pathlib import Path

from gpustream.recordings.reader import Recording
from gpustream.recordings.table import Hints


def records(data, **hints):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "log")).write_bytes(data if type(data) is bytes else data.encode())
        recording, found = Recording(path, Hints(**{"host": "n1", "zone": UTC} | hints)), []
        try:
            while more := recording.read():
                found += more
        finally:
            recording.close()
    return found
