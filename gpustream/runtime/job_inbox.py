"""The folder in which hooks leave their requests while the agent does not answer."""

import asyncio
import contextlib
import hashlib
import logging
import os
import threading
import time
from pathlib import Path
from typing import Annotated, Literal

import anyio
import anyio.to_thread
import msgspec

from gpustream import node
from gpustream.errors import describe
from gpustream.jobs import amd_devices
from gpustream.jobs.job_events import LONGEST_NAME

logger = logging.getLogger(__name__)

MOST_NOTES = 100_000
"""The hooks leave no more than this."""
_LIMIT_OF_RELEASED_HOOKS = 10_000
_LARGEST_NOTE = 64 << 10
_PATIENCE_SECONDS = 1.0

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=LONGEST_NAME)]
_Text = Annotated[str, msgspec.Meta(max_length=LONGEST_NAME)]


class JobRequest(msgspec.Struct):
    job_id: _Name
    devices: Annotated[list[_Name], msgspec.Meta(min_length=1, max_length=256)] | None = None
    """None means all devices for a new job, and no change for a running one."""
    strict: bool = False
    """Whether a device that is not here is an error. For a hook, the others should still count."""
    exclusive: bool = False
    """For a start: whether any earlier job on its devices must be over."""
    abandoned: bool = False
    """For a stop: whether the job ended at some earlier time, and nobody said so."""
    user: _Text = ""
    scheduler: _Text = ""
    attempt: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] = 0.0
    """For a stop: how long the answer may wait for the job's last samples."""

    @property
    def has_kernel_names(self) -> bool:
        """Return whether the devices have Slurm's names, where an AMD GPU's PCI address means its
        first partition."""
        return self.scheduler == "slurm" and bool(self.devices) and not self.strict

    def resolve_kernel_names(self) -> None:
        """This reads sysfs, so it belongs in a thread."""
        if self.has_kernel_names:
            self.devices = amd_devices.resolve(self.devices or ())


class InboxNote(msgspec.Struct):
    v: Literal[1]
    verb: Literal["start", "stop"]
    time_us: Annotated[int, msgspec.Meta(ge=0)]
    request: JobRequest
    boot_id: str | None = None

    def digest(self) -> str:
        """Return a short text that tells this note from any other."""
        facts = repr((self.verb, self.time_us, self.request.job_id))
        return hashlib.blake2b(facts.encode(), digest_size=8).hexdigest()

    def is_of_this_boot(self) -> bool:
        """The id is proof, whereas the clock is often set soon after a boot."""
        if self.boot_id and node.boot_id():
            return self.boot_id == node.boot_id()
        return self.time_us > node.boot_time_us()


class JobInbox:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[str, InboxNote | None] = {}
        """This maps each file to its note, or to None once that is applied or found invalid."""
        self._listed = 0
        self._progress_at = 0.0
        self._busy = threading.Lock()

    async def read(self) -> list[InboxNote]:
        """Return the notes that have not been taken, oldest first; none if the disk hangs.

        A large inbox is waited for as long as its files are being listed or read.
        """
        self._progress_at, is_read = time.monotonic(), False
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def give_up_if_stuck() -> None:
            nonlocal timer
            if time.monotonic() - self._progress_at >= _PATIENCE_SECONDS:
                waiting.cancel()
            else:
                timer = loop.call_later(_PATIENCE_SECONDS, give_up_if_stuck)

        timer = loop.call_later(_PATIENCE_SECONDS, give_up_if_stuck)
        try:
            with anyio.CancelScope() as waiting:
                is_read = await anyio.to_thread.run_sync(self._read_files, abandon_on_cancel=True)
        finally:
            timer.cancel()
        notes = filter(None, self._read.values()) if is_read else ()
        return sorted(notes, key=lambda note: note.time_us)

    def take(self, notes: list[InboxNote]) -> None:
        if taken := set(map(id, notes)):
            self._read |= {name: None for name, one in list(self._read.items()) if id(one) in taken}

    def was_full(self) -> bool:
        """Return whether the last listing reached the limit at which hooks stop writing, and reset
        that."""
        listed, self._listed = self._listed, 0
        # Hooks that run at the same moment can each add one more.
        return listed >= MOST_NOTES or 0 <= listed - _LIMIT_OF_RELEASED_HOOKS < 16

    def taken(self) -> list[str]:
        return [name for name, note in list(self._read.items()) if note is None]

    async def remove(self, names: list[str]) -> None:
        await anyio.to_thread.run_sync(self._remove_files, names, abandon_on_cancel=True)

    def _remove_files(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()

    def _read_files(self) -> bool:
        """Return False if the thread of an earlier try is still waiting for the disk."""
        if not self._busy.acquire(blocking=False):
            return False
        try:
            names, known = set(), len(self._read)
            self._folder.mkdir(mode=0o770, exist_ok=True)
            with os.scandir(self._folder) as entries:
                for entry in entries:
                    self._progress_at = time.monotonic()
                    if entry.name.endswith(".json") and entry.is_file():
                        names.add(entry.name)
                        if entry.name not in self._read:
                            self._read[entry.name] = _read_note(Path(entry.path))
            if len(self._read) > known:
                self._listed = len(names)
            for name in self._read.keys() - names:
                del self._read[name]
        except OSError:  # `storage_down` tells of that
            return False
        finally:
            self._busy.release()
        return True


def _read_note(path: Path) -> InboxNote | None:
    try:
        with path.open("rb") as file:
            note = msgspec.json.decode(file.read(_LARGEST_NOTE), type=InboxNote)
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        logger.warning("%s is skipped: %s", path, describe(error))
        return None
    note.request.resolve_kernel_names()
    return note
