"""Copies what the first release stored, and recreates the machine that it was stored on."""

import gzip
import json
import shutil
import sys
import time

from tests.standins.build import compile_library
from tests.support import prerequisites

FIXTURES = prerequisites.ROOT / "tests/fixtures/v1"

BOOT_ID = "00000000-0000-4000-8000-000000000001"
"""The boot id under which every state folder was written."""
LATER_BOOT_ID = "00000000-0000-4000-8000-000000000002"


def copy_fixture(name, folder):
    """Copy a fixture into `folder`, unpacked, and return its `state_dir`: `folder / "state"`.

    A kernel log cursor holds the absolute path of its log, which is `/proc/self/cwd/kern.log` here.
    The cursor therefore only applies to an agent that names that path and runs in `folder`.
    """
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    for packed in folder.rglob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()
    return folder / "state"


def read_text(path):
    """Return the text of a file under `FIXTURES`, which may be stored as `path` plus `.gz`."""
    if (packed := FIXTURES / f"{path}.gz").exists():
        return gzip.decompress(packed.read_bytes()).decode()
    return (FIXTURES / path).read_text(encoding="utf-8")


def read_records(path):
    return [json.loads(line) for line in read_text(path).splitlines()]


def stopped_at(name):
    """Return when the fixture's agent had stopped, in whole seconds since the epoch."""
    return json.loads(read_text("stopped_at.json"))[name]


def build_machine_library(folder):
    prerequisites.program("cc")
    library = folder / "machine.so"
    compile_library(library, "clock.c", prerequisites.ROOT / "tests/standins/boot_id.c")
    return library


class Machine:
    """Sets the clock and the boot id of every process that a test starts afterwards."""

    def __init__(self, library, folder, monkeypatch):
        self._library, self._folder, self._monkeypatch = library, folder, monkeypatch

    def resume(self, name, seconds_later=2, rebooted=False):
        """Make it `seconds_later` than the moment at which the agent of this fixture stopped."""
        offset = stopped_at(name) + seconds_later - int(time.time())
        (clock := self._folder / "clock").write_bytes(
            offset.to_bytes(8, sys.byteorder, signed=True)
        )
        (boot_id := self._folder / "boot_id").write_text(LATER_BOOT_ID if rebooted else BOOT_ID)
        self._monkeypatch.setenv("LD_PRELOAD", str(self._library))
        self._monkeypatch.setenv("CLOCK_STANDIN", str(clock))
        self._monkeypatch.setenv("BOOT_ID_STANDIN", str(boot_id))
