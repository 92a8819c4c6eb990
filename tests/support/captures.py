"""Finds the captures from real machines, which are not in the repository. See docs/testing.md."""

import os
from pathlib import Path

import pytest


def capture(name):
    """Return the path of a capture. Skip the test if no folder of captures has been named."""
    if not (folder := os.environ.get("GPUSTREAM_TEST_CAPTURES")):
        pytest.skip("set GPUSTREAM_TEST_CAPTURES to run the checks on real captures")
    return Path(folder).expanduser() / name
