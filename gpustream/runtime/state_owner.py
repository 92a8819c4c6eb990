"""Ties a state folder to its pipeline file. Every call here blocks.

The default folder goes by the file's name, so two files can come to the same one, and a file that
is renamed comes to a new one. The first would send one pipeline's backlog to the other's servers,
and the second would forget what is firing. So each folder has a note of the file that it is for.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from gpustream import places
from gpustream.config.model import PipelineConfig
from gpustream.options import Secret
from gpustream.storage.database import FAILURES, Database, StateRefused
from gpustream.storage.disk import OWNER_FILE

logger = logging.getLogger(__name__)


class _Owner(msgspec.Struct, tag_field="v", tag=1):
    """This describes the pipeline file that a state folder belongs to. It is saved there."""

    name: str
    path: str
    text_digest: str
    sinks: list[str]
    """This holds a digest of each sink's options, without its passwords and tokens."""


def conflict(config: PipelineConfig) -> str | None:
    """Return why this pipeline may not use its state folder, if that is another file's."""
    folder, this_file = config.state_dir, _describe(config)
    if not folder or not this_file or not (owner := _read(folder)) or owner.name != this_file.name:
        # Pipelines with different names share a folder only if the user set `state_dir` so.
        return None
    try:
        if Path(owner.path).samefile(this_file.path):
            return None
    except (FileNotFoundError, NotADirectoryError):
        return None  # The file has moved.
    except OSError:
        pass
    return (
        f"the state in {folder} belongs to {owner.path}, which is also called {this_file.name!r}, "
        "and this pipeline would send that one's backlog and end its alerts. Give this one its own "
        f"`state_dir`, or if it replaces that one, remove that file or {folder / OWNER_FILE}"
    )


def prepare(config: PipelineConfig) -> str | None:
    """Raise StateRefused if the folder is another file's. After a rename, move the old folder here.

    Return what to tell the user if a file that has gone has left alerts or a backlog behind.
    """
    if problem := conflict(config):
        raise StateRefused(problem)
    folder, this_file, left_behind = config.state_dir, _describe(config), None
    with contextlib.suppress(OSError):  # The store reports a folder that cannot be used.
        if folder and this_file and not (folder / "lock").exists():
            for other, owner in _other_default_folders(config, folder):
                if _was_renamed(owner, this_file) and _move(other, folder):
                    logger.info("this pipeline was %r, so its state has moved", owner.name)
                    return None
                is_gone = owner.path == this_file.path or not Path(owner.path).exists()
                if (
                    is_gone
                    and owner.text_digest != this_file.text_digest
                    and _has_unfinished(other)
                ):
                    left_behind = (
                        f"the pipeline {owner.name!r} of {owner.path} has gone, and has left "
                        f"firing alerts or unsent records in {other}; if this one replaces it, "
                        "set `state_dir` to that folder, and otherwise delete it"
                    )
    return left_behind


def record(config: PipelineConfig) -> None:
    """Note in the state folder that it is this file's."""
    folder, this_file = config.state_dir, _describe(config)
    if folder and this_file and this_file != _read(folder):
        with contextlib.suppress(OSError):  # `storage_down` reports a disk that fails.
            (new := folder / f"{OWNER_FILE}.new").write_bytes(msgspec.json.encode(this_file))
            new.replace(folder / OWNER_FILE)


def _describe(config: PipelineConfig) -> _Owner | None:
    if not (file := config.file):
        return None
    path = str(file.path).encode(errors="replace").decode()
    sinks = [_digest(entry.sink.options) for entry in config.sinks]
    return _Owner(config.name, path, file.digest, sinks)


def _digest(options: Any) -> str:
    # A webhook's URL is all that tells it from another, and unlike a password cannot be guessed.
    url = getattr(options, "url", None)
    facts = dataclasses.asdict(options), url.reveal() if isinstance(url, Secret) else None
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _has_unfinished(folder: Path) -> bool:
    """Return whether a state that no agent is using has firing alerts or a backlog."""
    database = Database(folder)
    try:
        return database.open()[0].get("alerts", b"[]") != b"[]" or any(folder.glob("spool/*/*"))
    except (StateRefused, *FAILURES):
        return False
    finally:
        database.close()


def _read(folder: Path) -> _Owner | None:
    try:
        return msgspec.json.decode((folder / OWNER_FILE).read_bytes(), type=_Owner)
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError):
        return None


def _other_default_folders(config: PipelineConfig, folder: Path) -> Iterator[tuple[Path, _Owner]]:
    """Yield the folders that this one would be under other pipeline names."""
    named = places.state_home() / places.file_name(config.name)
    if folder.is_relative_to(named):
        for sibling in sorted(named.parent.iterdir()):
            other = sibling / folder.relative_to(named)
            if other != folder and (owner := _read(other)):
                yield other, owner


def _was_renamed(old: _Owner, new: _Owner) -> bool:
    """Return whether the new file is the old one under another name.

    All the old sinks must still be there, so that no backlog goes to a server that it was not for.
    """
    has_same_text, has_old_sinks = old.text_digest == new.text_digest, {*old.sinks} <= {*new.sinks}
    if old.path == new.path:
        # If the text is unchanged, the name came from a variable, so this is another instance.
        return has_old_sinks and not has_same_text
    return (has_same_text or has_old_sinks) and not Path(old.path).exists()


def _move(old: Path, new: Path) -> bool:
    """Return whether the folder could be moved, which it cannot while an agent uses it."""
    try:
        with (old / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            new.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            old.rename(new)
    except OSError:
        return False
    return True
