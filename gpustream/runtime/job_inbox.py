"""Reads the inbox: the folder in which hooks leave their requests while the agent does not answer.

Each request is one JSON file, called a note. A note is first *read*, then marked as *taken* when it
has been applied, and *removed* only later. The files are handled in threads, so a disk that hangs
does not stop the agent.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import threading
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
"""The hooks stop writing notes when the inbox holds this many."""
# Hooks from earlier releases may still be installed, and they stop at this many notes.
_MOST_NOTES_OF_OLD_HOOKS = 10_000
_LARGEST_NOTE = 64 << 10
_STALL_SECONDS, _CHECKS_BEFORE_GIVING_UP = 1.0, 10

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=LONGEST_NAME)]
_Text = Annotated[str, msgspec.Meta(max_length=LONGEST_NAME)]


class JobRequest(msgspec.Struct):
    """This is a request to start or stop a job, from a hook or from the `job` command."""

    job_id: _Name
    devices: Annotated[list[_Name], msgspec.Meta(min_length=1, max_length=256)] | None = None
    """These name the job's devices. None means all devices for a new job, and no change for a
    running job."""
    strict: bool = False
    """If this is true, an unknown device is an error. Hooks leave it false, so that the job is
    still counted on its other devices."""
    exclusive: bool = False
    """If this is true in a start, any earlier job of the same scheduler on these devices is
    ended."""
    abandoned: bool = False
    """If this is true in a stop, the job ended at some earlier time and no stop was sent then."""
    user: _Text = ""
    scheduler: _Text = ""
    account: _Text = ""
    partition: _Text = ""
    attempt: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    wait_seconds: Annotated[float, msgspec.Meta(ge=0, le=60)] = 0.0
    """The answer to a stop may wait this long for the job's last samples."""

    @property
    def has_kernel_names(self) -> bool:
        """This is true if the devices have the kernel's names, as they do in Slurm's hook.

        Among those names, an AMD GPU's PCI address means only its first partition.
        """
        return self.scheduler == "slurm" and bool(self.devices) and not self.strict

    def resolve_kernel_names(self) -> None:
        """Replace the kernel's device names with gpustream's. This reads sysfs, so use a thread."""
        if self.has_kernel_names:
            self.devices = amd_devices.resolve(self.devices or ())


class InboxNote(msgspec.Struct):
    """This is one file of the inbox: a request, with the time at which the hook made it."""

    v: Literal[1]
    verb: Literal["start", "stop"]
    time_us: Annotated[int, msgspec.Meta(ge=0)]
    request: JobRequest
    boot_id: str | None = None

    def digest(self) -> str:
        """Return a short hash that identifies this note."""
        facts = repr((self.verb, self.time_us, self.request.job_id))
        return hashlib.blake2b(facts.encode(), digest_size=8).hexdigest()

    def is_of_this_boot(self) -> bool:
        """Return whether the note was written since the node last booted.

        The boot id is preferred to the time, because the clock is often set soon after a boot.
        """
        if self.boot_id and node.boot_id():
            return self.boot_id == node.boot_id()
        return self.time_us > node.boot_time_us()


class JobInbox:
    """This reads the notes in an inbox folder, and remembers which of them have been applied."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[str, InboxNote | None] = {}
        """This maps each file to its note, or to None once that is applied or found invalid."""
        self._listed = 0
        self._idle_checks = 0
        """This counts the checks on the reading thread since it last made progress."""
        self._busy = threading.Lock()

    async def read(self) -> list[InboxNote]:
        """Return the notes that have not been taken, oldest first, or none if the disk hangs.

        There is no limit on the total time, so a large inbox is read in full. The wait ends only
        after a second in which no file was listed or read.
        """
        self._idle_checks, is_read = 0, False
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        # This counts checks and not seconds, or a pause of the whole agent would seem to be a hang.
        def give_up_if_stuck() -> None:
            nonlocal timer
            self._idle_checks += 1
            if self._idle_checks > _CHECKS_BEFORE_GIVING_UP:
                waiting.cancel()
            else:
                timer = loop.call_later(_STALL_SECONDS / _CHECKS_BEFORE_GIVING_UP, give_up_if_stuck)

        timer = loop.call_later(_STALL_SECONDS / _CHECKS_BEFORE_GIVING_UP, give_up_if_stuck)
        try:
            with anyio.CancelScope() as waiting:
                is_read = await anyio.to_thread.run_sync(self._read_files, abandon_on_cancel=True)
        finally:
            timer.cancel()
        notes = filter(None, self._read.values()) if is_read else ()
        return sorted(notes, key=lambda note: note.time_us)

    def take(self, notes: list[InboxNote]) -> None:
        """Mark these notes as applied, so that `read` does not return them again."""
        if taken := set(map(id, notes)):
            self._read |= {
                name: None for name, note in list(self._read.items()) if id(note) in taken
            }

    def was_full(self) -> bool:
        """Return whether the inbox was found full since the last call, so that hooks had to give
        up.
        """
        listed, self._listed = self._listed, 0
        # Hooks that run at the same moment can each add one more note than the limit.
        return listed >= MOST_NOTES or 0 <= listed - _MOST_NOTES_OF_OLD_HOOKS < 16

    def taken(self) -> list[str]:
        """Return the names of the files that have been applied or found invalid."""
        return [name for name, note in list(self._read.items()) if note is None]

    async def remove(self, names: list[str]) -> None:
        """Delete these files from the inbox. A file that cannot be deleted is left there."""
        await anyio.to_thread.run_sync(self._remove_files, names, abandon_on_cancel=True)

    def _remove_files(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()

    def _read_files(self) -> bool:
        """Read the files that are new, and return whether the folder could be listed.

        This returns False at once if the thread of an earlier call is still waiting for the disk.
        """
        if not self._busy.acquire(blocking=False):
            return False
        try:
            names, known = set(), len(self._read)
            self._folder.mkdir(mode=0o770, exist_ok=True)
            with os.scandir(self._folder) as entries:
                for entry in entries:
                    self._idle_checks = 0
                    if entry.name.endswith(".json") and entry.is_file():
                        names.add(entry.name)
                        if entry.name not in self._read:
                            self._read[entry.name] = _read_note(Path(entry.path))
            if len(self._read) > known:
                self._listed = len(names)
            for name in self._read.keys() - names:
                del self._read[name]
        except OSError:  # The `storage_down` alert reports a state folder that cannot be used.
            return False
        finally:
            self._busy.release()
        return True


def _read_note(path: Path) -> InboxNote | None:
    """Return the note in a file. If the file is not a valid note, log that and return None."""
    try:
        with path.open("rb") as file:
            note = msgspec.json.decode(file.read(_LARGEST_NOTE), type=InboxNote)
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        logger.warning("%s is skipped: %s", path, describe(error))
        return None
    note.request.resolve_kernel_names()
    return note
