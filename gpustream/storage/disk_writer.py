"""Writes queued records and the pipeline's state to disk, one save at a time.

A save writes the records to the spool's files (see `spool.files`). It then commits their manifests
and the state to state.db in one transaction (see `database`), and copies that to backup.db. The
backup replaces a state.db that is lost or damaged, so that the alerts which were firing still get
their resolutions.

Every call here blocks, so the store makes them from a thread.
"""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from gpustream.storage.database import FAILURES, Database
from gpustream.storage.spool.files import KEY_PREFIX, SAMPLES, SegmentWrite, SpoolFiles, SpoolScan
from gpustream.storage.spool.frames import Frame

OWNER_FILE = "owner.json"
"""This file in the state folder names the pipeline file that the folder belongs to."""
# The backup may lag by this long while only totals and baselines change.
_BACKUP_SECONDS = 60.0
# Files of samples are synced this often, so a power cut loses at most this much of a backlog.
_SAMPLES_SYNC_SECONDS = 5.0


class StateLoss(NamedTuple):
    """This describes a lost or damaged state.db, and says whether the backup has replaced it."""

    message: str
    is_restored: bool


@dataclass
class SavePlan:
    """This lists all that one save must write, read and delete. An empty plan is false."""

    state: dict[str, bytes | None] = field(default_factory=dict)
    """This holds the keys of state.db that have changed. A value of None deletes its key."""
    writes: list[SegmentWrite] = field(default_factory=list)
    files_to_delete: list[str] = field(default_factory=list)
    files_to_read: list[str] = field(default_factory=list)
    sync: bool = False
    """If this is true, the save is fsynced before it counts as done."""
    room: float = 0.0
    """If this is not 0, the save reports an error unless this many times the disk's reserve is
    free. A nearly full disk is then noticed even while no samples are waiting."""

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class SaveResult:
    """This reports what one save has achieved."""

    is_committed: bool = False
    error: Exception | None = None
    """This is what went wrong. It can be set on a committed save, as when samples had no room."""
    next_offsets: dict[str, int] = field(default_factory=dict)
    """This maps each spool file that was written to the offset of its next write."""
    read: dict[str, list[Frame]] = field(default_factory=dict)
    """This maps each spool file that was read to its intact frames."""


class DiskWriter:
    """This does all the I/O in a state folder: on state.db, on its backup and on the spool."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = Database(folder)
        self.loss: StateLoss | None = None
        """This is set if an earlier run's state.db was missing or could not be read completely."""
        self._backup = Database(folder, is_backup=True)
        self._files = SpoolFiles(folder / "spool")
        self._missing: list[str] = []
        """This names the files that have disappeared, until their manifests have been deleted."""
        self._backup_due = self._samples_sync_due = 0.0

    def open(self) -> tuple[dict[str, bytes], SpoolScan]:
        """Lock the folder, and return the saved state with the spool files that were found.

        This raises StateRefused, or one of `FAILURES`.
        """
        state, is_whole = self.database.open()
        try:
            state, is_whole = self._restore_from_backup_if_needed(state, is_whole)
            scan = self._files.scan(state, is_whole)
        except BaseException:
            self.close()
            raise
        self._missing = list(scan.missing)
        return state, scan

    def close(self) -> None:
        """Close both databases, and release the folder's lock."""
        self._backup.close()
        self.database.close()

    def save(self, plan: SavePlan) -> SaveResult:
        """Carry out a plan. A failure of the disk is reported in the result, and is not raised."""
        result = SaveResult()
        state = plan.state | {
            KEY_PREFIX + name: None for name in (*plan.files_to_delete, *self._missing)
        }
        with_samples = self._files.needs_sync and monotonic() >= self._samples_sync_due
        try:
            # Samples come last, so that they cannot take the room that an alert needs.
            for write in sorted(plan.writes, key=lambda write: write.name.endswith(SAMPLES)):
                if self._write_segment(write, result):
                    state[KEY_PREFIX + write.name] = write.manifest.encode()
            # The files come first, or a power cut could leave an alert firing that is in no queue.
            if plan.sync or with_samples:
                self._files.sync(with_samples)
            self.database.write(state)
            result.is_committed, self._missing = True, []
            if plan.sync or with_samples:
                self.database.sync()
            if with_samples:
                self._samples_sync_due = monotonic() + _SAMPLES_SYNC_SECONDS
            if plan.sync or plan.writes or plan.files_to_delete or monotonic() >= self._backup_due:
                self._backup_due = 0.0
                self._backup.copy_from(self.database)
                self._backup_due = monotonic() + _BACKUP_SECONDS
            if plan.room:
                self._require_room(plan.room)
        except FAILURES as error:
            result.error = error
        # Files are deleted and read even if the save has failed. Otherwise a spool that has filled
        # the disk could never drain.
        for name in plan.files_to_delete:
            self._files.remove(name)
        for name in plan.files_to_read:
            try:
                result.read[name] = self._files.read(name)
            except OSError as error:
                result.error = result.error or error
        return result

    def _require_room(self, margin: float) -> None:
        """Raise OSError if the disk is nearly full, even after the write-ahead logs are emptied."""
        try:
            self._files.require_room(margin)
        except OSError:
            self.database.shrink()
            self._backup.shrink()
            self._files.require_room(margin)

    def _restore_from_backup_if_needed(
        self, state: dict[str, bytes], is_whole: bool
    ) -> tuple[dict[str, bytes], bool]:
        """Return the state to start from and whether it is whole, using the backup if state.db is
        not.
        """
        copy: dict[str, bytes] = {}
        is_copy_whole = False
        with contextlib.suppress(*FAILURES):  # The first save tries again, and reports a failure.
            copy, is_copy_whole = self._backup.open()
        if is_whole:
            return state, True
        has_been_saved = bool(copy) or (self.folder / OWNER_FILE).exists()
        if damage := self.database.damage or ("was empty" if has_been_saved else None):
            consequence = (
                f"it has been restored from {self._backup.path.name}; check the disk, and "
                "any job that deletes files in that folder"
                if is_copy_whole
                else "there is no usable backup. Faults that still hold are found again from the "
                "kernel log and the GPUs, but alerts that fired before will get no resolution, "
                "and the totals of running jobs start again"
            )
            self.loss = StateLoss(
                f"{self.database.path} {damage}, and {consequence}", is_copy_whole
            )
        state = copy if is_copy_whole else copy | state
        self.database.reset_to(state)
        return state, is_copy_whole

    def _write_segment(self, write: SegmentWrite, result: SaveResult) -> bool:
        """Write a segment's new frames, and return whether its manifest may be committed.

        Samples that cannot be written stay in memory, and the save goes on. For other records the
        error is raised, because an alert must not be saved as firing unless it is queued too.
        """
        is_optional = bool(write.frames) and write.name.endswith(SAMPLES)
        if is_optional and result.error:
            return False
        try:
            if is_optional:
                self._files.require_room()
            result.next_offsets[write.name] = self._files.write(write)
        except OSError as error:
            if not is_optional:
                raise
            result.error = error
        return not (is_optional and result.error)
