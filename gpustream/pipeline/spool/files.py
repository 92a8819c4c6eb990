"""All that touches the spool's files. Every call here blocks."""

import contextlib
import errno
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpustream.pipeline.spool import frames
from gpustream.pipeline.spool.frames import Frame
from gpustream.pipeline.spool.segment import Chunk, Manifest, Segment

logger = logging.getLogger(__name__)

KEY = "spool/"
BOOKS = "books"
SAMPLES, URGENT = ".samples", ".urgent"
# Samples leave this much of a disk to the alerts, and to the node.
_MOST_RESERVE_BYTES, _RESERVE_SHARE, _LEAST_RESERVE_BYTES = 256 << 20, 0.05, 4 << 20


class Survey(NamedTuple):
    """By name within the spool, which is a sink's folder and a file's name."""

    files: dict[str, Manifest]
    missing: dict[str, Manifest]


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

    def survey(self, state: Mapping[str, bytes], is_whole: bool) -> Survey:
        """Frames that no manifest covers were never committed, or their commit has been lost.

        Samples are taken up all the same, as a repeat does no harm. An alert would fire twice.
        """
        paths = {f"{path.parent.name}/{path.name}": path for path in self.folder.glob("*/*")}
        survey = Survey({}, {})
        for key, data in state.items():
            if key.startswith(KEY) and not key.endswith(f"/{BOOKS}"):
                name, manifest = key.removeprefix(KEY), msgspec.json.decode(data, type=Manifest)
                (survey.files if name in paths else survey.missing)[name] = manifest
        newest = {
            name.partition("/")[0]: name for name in sorted(survey.files) if name.endswith(SAMPLES)
        }
        for name, path in paths.items():
            known = survey.files.get(name)
            if (known and name not in newest.values()) or path.suffix not in (
                SAMPLES,
                URGENT,
                ".new",
            ):
                continue
            found = Segment(path.name)
            if path.suffix == SAMPLES or (path.suffix == URGENT and not is_whole):
                for frame in self.read(name):
                    if not known or frame.start >= known.end:
                        found.append(Chunk(frame))
            if known and found.length:
                more = {"length": known.length + found.length, "size": known.size + found.size}
                survey.files[name] = known._replace(end=found.end, **more)
            elif found.length:
                survey.files[name] = found.manifest()
            elif not known:
                self.remove(name)
        return survey

    def read(self, name: str) -> list[Frame]:
        """Raises OSError only for what may pass."""
        path = self.folder / name
        try:
            return list(frames.decode(path.read_bytes()))
        except PermissionError:  # as after a run under sudo
            with contextlib.suppress(OSError):
                path.replace(kept := path.with_suffix(".unreadable"))
                logger.error("no permission to read %s; keeping it as %s", path, kept.name)
            return []
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.EBADMSG):
                return []
            raise

    def require_room(self, margin: float = 1.0) -> None:
        disk = os.statvfs(self.folder.parent)
        total = disk.f_blocks * disk.f_frsize
        least = min(_LEAST_RESERVE_BYTES, total / 2)
        reserve = min(max(total * _RESERVE_SHARE, least), _MOST_RESERVE_BYTES)
        if disk.f_bavail * disk.f_frsize < reserve * margin:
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
