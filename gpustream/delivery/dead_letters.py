"""Keeps the records that a sink has rejected, in a file of JSON lines that `replay` can read."""

import contextlib
import logging
from pathlib import Path

import anyio

from gpustream.errors import describe
from gpustream.records import Record
from gpustream.sinks.file import File, FileOptions
from gpustream.throttle import Throttle
from gpustream.units import format_size
from gpustream.wording import counted

logger = logging.getLogger(__name__)

_WRITE_TIMEOUT_SECONDS = 2.0


class _CountingFile(File):
    """This is a file sink that counts the lines which its rotation deletes."""

    deleted = 0

    def delete_rotated(self, path: Path) -> None:
        with contextlib.suppress(OSError), path.open("rb") as file:
            self.deleted += sum(1 for _ in file)
        super().delete_rotated(path)


class DeadLetters:
    """This appends one sink's rejected records to a file. When full, it deletes the older half."""

    def __init__(self, path: Path, max_size: int) -> None:
        self.path, self._max_size = path, max_size
        self._file = _CountingFile(FileOptions(path=path, max_size=max_size // 2, keep=1))
        self._failure_log, self._deletion_log = Throttle(), Throttle()

    async def keep(self, records: list[Record]) -> int:
        """Append rejected records, and return how many records, old or new, could not be kept.

        A failure of the disk is logged and not raised, since it must not block the queue.
        """
        unkept = 0
        try:
            with anyio.fail_after(_WRITE_TIMEOUT_SECONDS, shield=True):
                await self._file.write(records)
        except OSError as error:
            unkept = len(records)
            if self._failure_log.allows():
                logger.error(
                    "rejected records cannot be kept in %s: %s", self.path, describe(error)
                )
        deleted, self._file.deleted = self._file.deleted, 0
        if deleted and self._deletion_log.allows():
            logger.warning(
                "the dead letters in %s are full at %s, so the oldest %s were deleted; "
                "`dead_letter: {max_size: ...}` gives them more room",
                self.path,
                format_size(self._max_size),
                counted(deleted, "record"),
            )
        return unkept + deleted
