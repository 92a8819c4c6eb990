"""All that touches the spool's files. Every call here blocks."""

import contextlib
import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpustream.pipeline.spool import frames
from gpustream.pipeline.spool.frames import Frame
from gpustream.pipeline.spool.segment import Chunk, Manifest, Segment

KEY = "spool/"
BOOKS = "books"
SAMPLES, URGENT = ".samples", ".urgent"
# Samples leave this much of a disk to the alerts, and to the node.
_MOST_RESERVE_BYTES, _RESERVE_SHARE, _LEAST_RESERVE_BYTES = 256 << 20, 0.05, 4 << 20

Backlogs = dict[str, dict[str, Manifest]]
"""By a sink's folder and a file's name."""


class Filing(NamedTuple):
    """What one segment's file needs."""

    name: str
    """Within the spool."""
    offset: int
    frames: list[Frame]
    thin: bool
    manifest: Manifest


class Files:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unsynced: set[str] = set()

    def survey(self, state: Mapping[str, bytes], is_whole: bool) -> Backlogs:
        """A file with no manifest is uncommitted or done with, unless manifests were lost."""
        backlogs: Backlogs = {}
        for key, data in state.items():
            if key.startswith(KEY) and not key.endswith(f"/{BOOKS}"):
                _, sink, name = key.split("/")
                backlogs.setdefault(sink, {})[name] = msgspec.json.decode(data, type=Manifest)
        for path in self.folder.glob("*/*"):
            sink, name = path.parent.name, path.name
            if name in backlogs.get(sink, ()) or path.suffix not in (SAMPLES, URGENT, ".new"):
                continue
            found = Segment(name)
            if not is_whole and path.suffix != ".new":
                for frame in self.read(f"{sink}/{name}"):
                    found.append(Chunk(frame))
            if found.length:
                backlogs.setdefault(sink, {})[name] = found.manifest()
            else:
                self.remove(f"{sink}/{name}")
        return backlogs

    def read(self, name: str) -> list[Frame]:
        """Raises OSError only for what may pass."""
        try:
            return list(frames.decode((self.folder / name).read_bytes()))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.EBADMSG):
                return []
            raise

    def require_room(self) -> None:
        disk = os.statvfs(self.folder.parent)
        total = disk.f_blocks * disk.f_frsize
        least = min(_LEAST_RESERVE_BYTES, total / 2)
        reserve = min(max(total * _RESERVE_SHARE, least), _MOST_RESERVE_BYTES)
        if disk.f_bavail * disk.f_frsize < reserve:
            raise OSError(errno.ENOSPC, "the disk is nearly full", str(self.folder))

    def write(self, filing: Filing) -> int:
        """Returns where the next write goes. One that fails is written over."""
        path, offset = self.folder / filing.name, filing.offset
        if filing.frames:
            offset = _write_at(path, offset, filing.frames)
        if filing.thin:
            alerts = [frame for frame in self.read(filing.name) if frame.kind == "alert"]
            (new := path.with_suffix(".new")).unlink(missing_ok=True)
            _write_at(new, 0, alerts)
            new.replace(path)
        if filing.name.endswith(URGENT):
            self._unsynced.add(filing.name)
        return offset

    def sync(self) -> None:
        """Events and alerts only: the kernel writes the samples back within half a minute."""
        paths = [self.folder / name for name in self._unsynced]
        self._unsynced.clear()
        for path in (*paths, *{path.parent for path in paths}):
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove(self, name: str) -> None:
        self._unsynced.discard(name)
        with contextlib.suppress(OSError):  # the next start tries again
            (self.folder / name).unlink()


def _write_at(path: Path, offset: int, some: list[Frame]) -> int:
    flags = os.O_WRONLY | os.O_CREAT
    try:
        descriptor = os.open(path, flags, 0o640)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, flags, 0o640)
    try:
        rest = memoryview(b"".join(map(frames.encode, some)))
        while rest:  # a full disk gives a short write first, and an error only then
            length = os.pwrite(descriptor, rest, offset)
            rest, offset = rest[length:], offset + length
    finally:
        os.close(descriptor)
    return offset
