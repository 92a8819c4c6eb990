"""Keeps the records that a sink has rejected, as JSON lines that `replay` reads."""

import logging
from pathlib import Path

import anyio

from gpustream.errors import describe
from gpustream.records import Record
from gpustream.sinks.file import File, FileOptions
from gpustream.throttle import Throttle

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 2.0


class DeadLetters:
    def __init__(self, path: Path, max_size: int) -> None:
        self.path = path
        self._file = File(FileOptions(path=path, max_size=max_size // 2, keep=1))
        self._throttle = Throttle()

    async def keep(self, records: list[Record]) -> None:
        """A disk that fails must not jam the queue."""
        try:
            with anyio.fail_after(_PATIENCE_SECONDS, shield=True):
                await self._file.write(records)
        except OSError as error:
            if self._throttle.allows():
                logger.error(
                    "rejected records cannot be kept in %s: %s", self.path, describe(error)
                )
