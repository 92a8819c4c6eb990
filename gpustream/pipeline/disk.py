"""One save: the spool's files, then the transaction that makes them count. Every call blocks."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gpustream.pipeline.database import FAILURES, Database
from gpustream.pipeline.spool.files import KEY, URGENT, Files, Filing, Survey
from gpustream.pipeline.spool.frames import Frame


@dataclass
class Work:
    state: dict[str, bytes | None] = field(default_factory=dict)
    filings: list[Filing] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    wanted: list[str] = field(default_factory=list)
    sync: bool = False
    room: float = 0.0
    """How many times its reserve the disk must have free, though no samples may wait just now."""

    def __bool__(self) -> bool:
        return any(vars(self).values())


@dataclass
class Outcome:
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
        self._files = Files(folder / "spool")
        self._missing: list[str] = []

    def open(self) -> tuple[dict[str, bytes], Survey]:
        state, is_whole = self.database.open()
        try:
            survey = self._files.survey(state, is_whole)
        except OSError:
            self.database.close()
            raise
        self._missing = list(survey.missing)
        return state, survey

    def do(self, work: Work) -> Outcome:
        outcome = Outcome()
        state = work.state | {KEY + name: None for name in (*work.removed, *self._missing)}
        try:
            for filing in sorted(work.filings, key=lambda one: not one.name.endswith(URGENT)):
                if self._file(filing, outcome):
                    state[KEY + filing.name] = msgspec.json.encode(filing.manifest)
            self.database.write(state)
            outcome.is_committed, self._missing = True, []
            if work.sync:
                self._files.sync()
                self.database.sync()
            if work.room:
                self._files.require_room(work.room)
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

    def _file(self, filing: Filing, outcome: Outcome) -> bool:
        """An alert must not be committed as firing unless it is queued too. Samples can wait."""
        is_optional = bool(filing.frames) and not filing.name.endswith(URGENT)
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
