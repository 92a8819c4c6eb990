"""Writes, reads and trims the flight recorder's folder. Everything here blocks.

A recording is two files. `NAME.jsonl.gz` has its records, which `replay` reads like any others. It
grows by whole gzip members, so a crash can damage only its end. `NAME.json` is its summary.
"""

import contextlib
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpustream.formats import jsonl
from gpustream.records import Record

FOLDER_NAME = "recordings"
FORMAT_VERSION = 1
_OWN_FILE = re.compile(r"([0-9]{8}T[0-9]{6}Z-[0-9a-f]+)\.(json|jsonl\.gz|draft)")


class Summary(msgspec.Struct):
    """This says what a recording is about. Its attribute names are stored."""

    name: str
    alerts: list[Record]
    """These alerts fired while it was being made."""
    facts: list[Record] = []
    """These samples have each GPU's versions and lifetime counters."""
    jobs: list[Record] = []
    kernel_lines: list[tuple[int, str]] = []
    """Each line comes with the time at which it was read."""
    version: int = FORMAT_VERSION


def append(folder: Path, summary: Summary, members: list[bytes]) -> None:
    """Add gzip members to a recording, replace its summary, and wait for the disk."""
    folder.mkdir(mode=0o750, exist_ok=True)
    draft = folder / f"{summary.name}.draft"
    for path, mode, data in (
        (folder / f"{summary.name}.jsonl.gz", "ab", b"".join(members)),
        (draft, "wb", msgspec.json.encode(summary)),
    ):
        with path.open(mode) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    draft.replace(folder / f"{summary.name}.json")
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def summaries(folder: Path) -> list[Summary]:
    """Return the summaries that can be read, the oldest first."""
    found = []
    for path in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            found.append(msgspec.json.decode(path.read_bytes(), type=Summary))
            found[-1].name = path.stem
    return [summary for summary in found if summary.version == FORMAT_VERSION]


def records(folder: Path, name: str) -> Iterator[Record]:
    """Yield a recording's records, as far as it can be read."""
    damage = OSError, EOFError, zlib.error, jsonl.BadRecord
    with contextlib.suppress(*damage), gzip.open(folder / f"{name}.jsonl.gz") as file:
        yield from map(jsonl.decode, file)


def trim(folder: Path, most_bytes: int, newest: str) -> None:
    """Delete the oldest recordings until the rest fit. Those of critical alerts go last.

    The newest recording goes only if it is too large by itself.
    """
    by_name: dict[str, list[Path]] = {}
    for path in folder.iterdir():
        if own := _OWN_FILE.fullmatch(path.name):
            by_name.setdefault(own[1], []).append(path)
    sizes = {name: sum(path.stat().st_size for path in paths) for name, paths in by_name.items()}
    if (total := sum(sizes.values())) <= most_bytes:
        return
    ranks = {each.name: max(alert.rank for alert in each.alerts) for each in summaries(folder)}
    order = sorted(sizes, key=lambda name: (name == newest, ranks.get(name, 0), name))
    for name in [newest] if sizes.get(newest, 0) > most_bytes else order:
        if total > most_bytes:
            total -= sizes[name]
            for path in by_name[name]:
                path.unlink(missing_ok=True)
