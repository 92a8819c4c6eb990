"""Writes queued records to the spool's files on disk, reads them back, and deletes the files.

Every call here blocks. A file's *name* is its path within the spool, `<sink>/<file>`.
"""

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

KEY_PREFIX = "spool/"
"""Every key in state.db that belongs to a queue begins with this."""
COUNTS_KEY = "books"
"""This is the last part of the key under which a queue's counts are saved."""
# These are the suffixes of the three lanes' files. The first release kept events in the alerts'
# files too, and such events are sent from the alerts' lane.
SAMPLES, EVENTS, ALERTS = ".samples", ".events", ".urgent"
# Each file of alerts is written twice, so that damage to one file loses no page.
_COPY = ".copy"
# Samples leave this share of the disk free, within these bounds, for alerts and for the node.
_MOST_RESERVE_BYTES, _RESERVE_SHARE, _LEAST_RESERVE_BYTES = 256 << 20, 0.05, 4 << 20


class SpoolScan(NamedTuple):
    """This is what an earlier run left in the spool, by file name."""

    files: dict[str, Manifest]
    """This holds the manifest of each file that has queued records."""
    missing: dict[str, Manifest]
    """This holds the manifests whose files have disappeared."""


class SegmentWrite(NamedTuple):
    """This tells a save which frames to add to one segment's file, and which manifest to commit."""

    name: str
    """This is the file's name within the spool, as `<sink>/<file>`."""
    offset: int
    """This is where in the file the frames go."""
    frames: list[Frame]
    """These frames are not in the file yet. There are none if only the manifest has changed."""
    manifest: Manifest


class SpoolFiles:
    """This does all the I/O in the `spool` folder of a state folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unsynced: set[str] = set()
        self._synced_folders: set[Path] = set()

    def scan(self, state: Mapping[str, bytes], is_whole: bool) -> SpoolScan:
        """Match the spool's files with the manifests in `state`, and delete files with no records.

        Frames that no manifest covers were never committed, or their commit has been lost. Samples
        among them are queued anyway, since a repeated sample does no harm. An uncommitted alert or
        event would be produced again, so those are queued only if the state is not whole.
        """
        paths = {f"{path.parent.name}/{path.name}": path for path in self.folder.glob("*/*")}
        for path in [path for path in paths.values() if path.suffix == _COPY]:
            paths[f"{path.parent.name}/{path.stem}{ALERTS}"] = path.with_suffix(ALERTS)
        scan = SpoolScan({}, {})
        for key, data in state.items():
            if key.startswith(KEY_PREFIX) and not key.endswith(f"/{COUNTS_KEY}"):
                name, manifest = key.removeprefix(KEY_PREFIX), Manifest.decode(data)
                (scan.files if name in paths else scan.missing)[name] = manifest
        newest_samples = {
            name.partition("/")[0]: name for name in sorted(scan.files) if name.endswith(SAMPLES)
        }
        for name, path in paths.items():
            # Of the files that have a manifest, only a sink's newest file of samples is read for
            # frames that came after it.
            known = scan.files.get(name)
            is_spool_file = path.suffix in (SAMPLES, EVENTS, ALERTS)
            if not is_spool_file or (known and name not in newest_samples.values()):
                continue
            found = Segment(path.name)
            if path.suffix == SAMPLES or not is_whole:
                for frame in self.read(name):
                    if not known or frame.start >= known.end:
                        found.append(Chunk(frame))
            if known and found.length:
                more = {"length": known.length + found.length, "size": known.size + found.size}
                scan.files[name] = known._replace(end=found.end, **more)
            elif found.length:
                scan.files[name] = found.manifest()
            elif not known:
                self.remove(name)
        return scan

    def read(self, name: str) -> list[Frame]:
        """Return a file's intact frames. A damaged copy of a file of alerts is repaired from the
        other.

        This raises OSError only for a failure that may be temporary.
        """
        paths = self._paths(name)
        found = list(map(_read, paths))
        if len(found) == 1:
            return found[0]
        by_number = {frame.start: frame for in_file in found for frame in in_file}
        whole = [by_number[number] for number in sorted(by_number)]
        for path, in_file in zip(paths, found, strict=True):
            if len(in_file) < len(whole):
                with contextlib.suppress(OSError):  # The other copy still has the frames.
                    _write_at(path, 0, whole)
        return whole

    def require_room(self, margin: float = 1.0) -> None:
        """Raise OSError unless the disk has `margin` times its reserve free."""
        disk = os.statvfs(self.folder.parent)
        total = disk.f_blocks * disk.f_frsize
        least = min(_LEAST_RESERVE_BYTES, total / 2)
        reserve = min(max(total * _RESERVE_SHARE, least), _MOST_RESERVE_BYTES)
        if disk.f_bavail * disk.f_frsize < reserve * margin:
            raise OSError(errno.ENOSPC, "the disk is nearly full", str(self.folder))

    def write(self, write: SegmentWrite) -> int:
        """Write the new frames to their file, and return the offset for the next write.

        After a failure the caller repeats the same offset, which overwrites any partial frame.
        """
        offset = write.offset
        if write.frames:
            for path in self._paths(write.name):
                offset = _write_at(path, write.offset, write.frames)
            self._unsynced.add(write.name)
        return offset

    @property
    def needs_sync(self) -> bool:
        """This is true if some file has been written but not yet synced."""
        return bool(self._unsynced)

    def sync(self, with_samples: bool) -> None:
        """Sync the written files, so that they survive a power cut.

        Files of samples are synced only if `with_samples` is true.
        """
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
        """Delete a file and its copy. A failure is ignored."""
        self._unsynced.discard(name)
        for path in self._paths(name):
            with contextlib.suppress(OSError):  # The next start tries again.
                path.unlink()

    def _paths(self, name: str) -> list[Path]:
        """Return the path of a file, followed by that of its copy if it holds alerts."""
        path = self.folder / name
        return [path, path.with_suffix(_COPY)] if name.endswith(ALERTS) else [path]


def _read(path: Path) -> list[Frame]:
    """Return the intact frames of one file, or none if the file is permanently unreadable."""
    try:
        return list(frames.decode(path.read_bytes()))
    except PermissionError:  # This happens after a run under sudo.
        with contextlib.suppress(OSError):
            path.replace(kept := path.with_suffix(".unreadable"))
            logger.error("no permission to read %s; keeping it as %s", path, kept.name)
        return []
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EIO, errno.EBADMSG):
            return []
        raise


def _write_at(path: Path, offset: int, new_frames: list[Frame]) -> int:
    """Write frames at an offset, creating the file if necessary, and return the next offset."""
    flags = os.O_WRONLY | os.O_CREAT
    try:
        descriptor = os.open(path, flags, 0o640)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, flags, 0o640)
    try:
        rest = memoryview(b"".join(map(frames.encode, new_frames)))
        while rest:  # A full disk first gives a short write, and only then an error.
            length = os.pwrite(descriptor, rest, offset)
            rest, offset = rest[length:], offset + length
    finally:
        os.close(descriptor)
    return offset
