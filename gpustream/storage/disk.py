"""Carries out one save. Every call blocks.

A save writes the spool's files, then the transaction in state.db that makes them count, and then
the same to backup.db. The backup takes the place of a state.db that has been lost or damaged, so
the alerts that were firing still get their resolutions.
"""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from gpustream.storage.database import FAILURES, Database
from gpustream.storage.spool.files import KEY, SAMPLES, SegmentWrite, SpoolFiles, SpoolScan
from gpustream.storage.spool.frames import Frame

OWNER_FILE = "owner.json"
"""This file in the state folder names the pipeline file that the folder belongs to."""
# The backup may lag by this long while only totals and baselines change.
_BACKUP_SECONDS = 60.0
_SAMPLES_SYNC_SECONDS = 5.0


class StateLoss(NamedTuple):
    message: str
    is_restored: bool


@dataclass
class SavePlan:
    state: dict[str, bytes | None] = field(default_factory=dict)
    filings: list[SegmentWrite] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    wanted: list[str] = field(default_factory=list)
    sync: bool = False
    """If this is true, the save is fsynced before it counts as done."""
    room: float = 0.0
    """How many times its reserve the disk must have free, though no samples may wait just now."""

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class SaveResult:
    is_committed: bool = False
    error: Exception | None = None
    """Even if it was committed, samples may have had to stay in memory."""
    filed: dict[str, int] = field(default_factory=dict)
    """By file: where the next write goes."""
    read: dict[str, list[Frame]] = field(default_factory=dict)


class Disk:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = Database(folder)
        self.loss: StateLoss | None = None
        """Set if an earlier run's state.db could not be read whole."""
        self._backup = Database(folder, is_backup=True)
        self._files = SpoolFiles(folder / "spool")
        self._missing: list[str] = []
        self._backup_due = self._samples_sync_due = 0.0

    def open(self) -> tuple[dict[str, bytes], SpoolScan]:
        state, is_whole = self.database.open()
        try:
            state, is_whole = self._restore_from_backup_if_needed(state, is_whole)
            survey = self._files.survey(state, is_whole)
        except BaseException:
            self.close()
            raise
        self._missing = list(survey.missing)
        return state, survey

    def close(self) -> None:
        self._backup.close()
        self.database.close()

    def do(self, work: SavePlan) -> SaveResult:
        outcome = SaveResult()
        state = work.state | {KEY + name: None for name in (*work.removed, *self._missing)}
        with_samples = self._files.needs_sync and monotonic() >= self._samples_sync_due
        try:
            for filing in sorted(work.filings, key=lambda one: one.name.endswith(SAMPLES)):
                if self._file(filing, outcome):
                    state[KEY + filing.name] = filing.manifest.encode()
            # The files come first, or a power cut could leave an alert firing that is in no queue.
            if work.sync or with_samples:
                self._files.sync(with_samples)
            self.database.write(state)
            outcome.is_committed, self._missing = True, []
            if work.sync or with_samples:
                self.database.sync()
            if with_samples:
                self._samples_sync_due = monotonic() + _SAMPLES_SYNC_SECONDS
            if work.sync or work.filings or work.removed or monotonic() >= self._backup_due:
                self._backup_due = 0.0
                self._backup.copy_from(self.database)
                self._backup_due = monotonic() + _BACKUP_SECONDS
            if work.room:
                self._require_room(work.room)
        except FAILURES as error:
            outcome.error = error
        # Whether or not it was committed, or a spool that has filled the disk could never drain.
        for name in work.removed:
            self._files.remove(name)
        for name in work.wanted:
            try:
                outcome.read[name] = self._files.read(name)
            except OSError as error:
                outcome.error = outcome.error or error
        return outcome

    def _require_room(self, margin: float) -> None:
        """Raise OSError if the disk is nearly full, unless the databases' own logs are why."""
        try:
            self._files.require_room(margin)
        except OSError:
            self.database.shrink()
            self._backup.shrink()
            self._files.require_room(margin)

    def _restore_from_backup_if_needed(
        self, state: dict[str, bytes], is_whole: bool
    ) -> tuple[dict[str, bytes], bool]:
        """Return the state to carry on from, and whether it is whole."""
        copy: dict[str, bytes] = {}
        is_copy_whole = False
        with contextlib.suppress(*FAILURES):  # the first save tries again, and reports it
            copy, is_copy_whole = self._backup.open()
        if is_whole:
            return state, True
        has_been_saved = bool(copy) or (self.folder / OWNER_FILE).exists()
        if damage := self.database.damage or ("was empty" if has_been_saved else None):
            fate = (
                f"it has been restored from {self._backup.path.name}; check the disk, and "
                "any job that deletes files in that folder"
                if is_copy_whole
                else "there is no sound backup. Faults that still hold are found again from the "
                "kernel log and the GPUs, but alerts that fired before will get no resolution, "
                "and the totals of running jobs start again"
            )
            self.loss = StateLoss(f"{self.database.path} {damage}, and {fate}", is_copy_whole)
        state = copy if is_copy_whole else copy | state
        self.database.reset_to(state)
        return state, is_copy_whole

    def _file(self, filing: SegmentWrite, outcome: SaveResult) -> bool:
        """An alert must not be committed as firing unless it is queued too. Samples can wait."""
        is_optional = bool(filing.frames) and filing.name.endswith(SAMPLES)
        if is_optional and outcome.error:
            return False
        try:
            if is_optional:
                self._files.require_room()
            outcome.filed[filing.name] = self._files.write(filing)
        except OSError as error:
            if not is_optional:
                raise
            outcome.error = error
        return not (is_optional and outcome.error)
