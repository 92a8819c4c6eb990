"""Builds one sink as a pipeline file would, for tests that call it themselves."""

import contextlib
import json
from pathlib import Path

from gpustream.config import loader


@contextlib.asynccontextmanager
async def built_sink(is_live=False, **options):
    source = {"type": "simulated"} if is_live else {"type": "replay", "path": __file__}
    pipeline = {"sources": [source], "sinks": [options]}
    [entry] = loader.parse(json.dumps(pipeline).encode(), Path("test.yaml")).sinks
    try:
        yield entry.sink
    finally:
        await entry.sink.close()
