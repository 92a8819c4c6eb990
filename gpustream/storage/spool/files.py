"""All that touches the spool's files. Every call here blocks."""

import contextlib
import errno
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gpustream.storage.spool import frames
from gpustream.storage.spool.frames import Frame
from gpustream.storage.spool.segment import Chunk, Manifest, Segment

logger = logging.getLogger(__name__)

KEY = "spool/"
BOOKS = "books"
# In format 1 the events were in the alerts' files too, and they are sent from there as they are.
SAMPLES, EVENTS, ALERTS = ".samples", ".events", ".urgent"
# Each file of alerts is written twice, so that damage to one file loses no page.
_COPY = ".copy"
# Samples leave this much of a disk to the alerts, and to the node.
_MOST_RESERVE_BYTES, _RESERVE_SHARE, _LEAST_RESERVE_BYTES = 256 << 20, 0.05, 4 << 20


class SpoolScan(NamedTuple):
    """By name within the spool, which is a sink's folder and a file's name."""

    files: dict[str, Manifest]
    missing: dict[str, Manifest]


class SegmentWrite(NamedTuple):
    """What one segment's file needs."""

    name: str
    """Within the spool."""
    offset: int
    frames: list[Frame]
    manifest: Manifest


class SpoolFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unsynced: set[str] = set()
        self._synced_folders: set[Path] = set()

    def survey(self, state: Mapping[str, bytes], is_whole: bool) -> SpoolScan:
        """Frames that no manifest covers were never committed, or their commit has been lost.

        Samples are taken up all the same, as a repeat does no harm. An alert would fire twice.
        """
        paths = {f"{path.parent.name}/{path.name}": path for path in self.folder.glob("*/*")}
        for path in [path for path in paths.values() if path.suffix == _COPY]:
            paths[f"{path.parent.name}/{path.stem}{ALERTS}"] = path.with_suffix(ALERTS)
        survey = SpoolScan({}, {})
        for key, data in state.items():
            if key.startswith(KEY) and not key.endswith(f"/{BOOKS}"):
                name, manifest = key.removeprefix(KEY), Manifest.decode(data)
                (survey.files if name in paths else survey.missing)[name] = manifest
        newest = {
            name.partition("/")[0]: name for name in sorted(survey.files) if name.endswith(SAMPLES)
        }
        for name, path in paths.items():
            known = survey.files.get(name)
            is_ours = path.suffix in (SAMPLES, EVENTS, ALERTS)
            if not is_ours or (known and name not in newest.values()):
                continue
            found = Segment(path.name)
            if path.suffix == SAMPLES or not is_whole:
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
        """Return a file's sound frames. Raises OSError only for what may pass."""
        paths = self._paths(name)
        found = list(map(_read, paths))
        if len(found) == 1:
            return found[0]
        by_number = {frame.start: frame for some in found for frame in some}
        whole = [by_number[number] for number in sorted(by_number)]
        for path, own in zip(paths, found, strict=True):
            if len(own) < len(whole):
                with contextlib.suppress(OSError):  # the other still has them
                    _write_at(path, 0, whole)
        return whole

    def require_room(self, margin: float = 1.0) -> None:
        disk = os.statvfs(self.folder.parent)
        total = disk.f_blocks * disk.f_frsize
        least = min(_LEAST_RESERVE_BYTES, total / 2)
        reserve = min(max(total * _RESERVE_SHARE, least), _MOST_RESERVE_BYTES)
        if disk.f_bavail * disk.f_frsize < reserve * margin:
            raise OSError(errno.ENOSPC, "the disk is nearly full", str(self.folder))

    def write(self, filing: SegmentWrite) -> int:
        """Returns where the next write goes. One that fails is written over."""
        offset = filing.offset
        if filing.frames:
            for path in self._paths(filing.name):
                offset = _write_at(path, filing.offset, filing.frames)
            self._unsynced.add(filing.name)
        return offset

    @property
    def needs_sync(self) -> bool:
        return bool(self._unsynced)

    def sync(self, with_samples: bool) -> None:
        """Make what has been written outlive a power cut."""
        names = {name for name in self._unsynced if with_samples or not name.endswith(SAMPLES)}
        self._unsynced -= names
        paths = [self.folder / name for name in names]
        folders = {path.parent for path in paths}
        # A sink's folder may be new, and so may the spool's.
        parents = {self.folder, self.folder.parent} if folders - self._synced_folders else set()
        self._synced_folders |= folders
        for path in (*paths, *folders, *parents):
            with contextlib.suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove(self, name: str) -> None:
        self._unsynced.discard(name)
        for path in self._paths(name):
            with contextlib.suppress(OSError):  # the next start tries again
                path.unlink()

    def _paths(self, name: str) -> list[Path]:
        path = self.folder / name
        return [path, path.with_suffix(_COPY)] if name.endswith(ALERTS) else [path]


def _read(path: Path) -> list[Frame]:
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
