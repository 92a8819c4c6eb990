"""Finds jobs in dcgm-exporter's mapping folder, where each GPU's file lists one job a line."""

import logging
import re
from pathlib import Path

import anyio.to_thread

from gpustream.errors import GpustreamError
from gpustream.files import read_small_text
from gpustream.jobs.job_events import LONGEST_NAME
from gpustream.sources.jobs.finder import Finder, FoundJob

logger = logging.getLogger(__name__)

_DEVICE = re.compile(r"[0-9]{1,6}(\.[0-9]{1,3})?")


class FolderFinder(Finder):
    """This finds the jobs that a scheduler's prolog has written into the mapping folder."""

    origin = "folder"

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._was_missing = False

    async def look(self) -> dict[str, FoundJob]:
        return await anyio.to_thread.run_sync(self._read, abandon_on_cancel=True)

    def _read(self) -> dict[str, FoundJob]:
        """Return the jobs in the folder's files, each with the GPUs whose files list it."""
        try:
            paths = sorted(path for path in self._folder.iterdir() if _DEVICE.fullmatch(path.name))
        except FileNotFoundError:  # The first job's prolog may create the folder.
            if not self._was_missing:
                logger.warning("%s does not exist yet, so no jobs are read from it", self._folder)
            self._was_missing = True
            return {}
        except OSError as error:
            raise GpustreamError(f"{self._folder}: {error.strerror}") from None
        found: dict[str, FoundJob] = {}
        for path in paths:
            for job_id in _jobs_in(path):
                found.setdefault(job_id, FoundJob({}, [])).devices.append(path.name)
        return found


def _jobs_in(path: Path) -> list[str]:
    """Return the job ids that one GPU's file lists."""
    try:
        text = read_small_text(path) if path.is_file() else ""
    except (OSError, ValueError) as error:
        if not path.exists():  # An epilog has just removed the file.
            return []
        raise GpustreamError(f"{path}: {error}") from None
    # Some DOS programs end a file with Ctrl-Z.
    jobs = [job for line in re.split(r"[\r\n]", text) if (job := line.strip().strip("\x1a"))]
    if any(len(job) > LONGEST_NAME for job in jobs):
        raise GpustreamError(f"{path}: a job's id can have at most {LONGEST_NAME} characters")
    return jobs
