"""Records which pipeline file a state folder belongs to, and checks that at each start.

The default state folder is named after the pipeline file. So two files with the same name get the
same folder, which would send one pipeline's backlog to the other's servers. And a renamed file gets
a new folder, which would forget the alerts that are firing. To catch both cases, each folder has an
owner.json that describes its pipeline file.

Every call here blocks.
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
from gpustream.storage.disk_writer import OWNER_FILE

logger = logging.getLogger(__name__)


class _Owner(msgspec.Struct, tag_field="v", tag=1):
    """This describes the pipeline file that a state folder belongs to. It is saved there."""

    name: str
    path: str
    text_digest: str
    sinks: list[str]
    """This holds a digest of each sink's options, without its passwords and tokens."""


def conflict(config: PipelineConfig) -> str | None:
    """Return an error message if the state folder belongs to another pipeline file."""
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
    """Check the state folder before it is opened, and move it here if the pipeline was renamed.

    This raises StateRefused if the folder belongs to another pipeline file. It returns a warning if
    a pipeline file that no longer exists has left firing alerts or a backlog in another folder.
    """
    if problem := conflict(config):
        raise StateRefused(problem)
    folder, this_file = config.state_dir, _describe(config)
    left_behind = None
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
    """Write owner.json, which marks the state folder as belonging to this pipeline file."""
    folder, this_file = config.state_dir, _describe(config)
    if folder and this_file and this_file != _read(folder):
        with contextlib.suppress(OSError):  # `storage_down` reports a disk that fails.
            (new := folder / f"{OWNER_FILE}.new").write_bytes(msgspec.json.encode(this_file))
            new.replace(folder / OWNER_FILE)


def _describe(config: PipelineConfig) -> _Owner | None:
    """Return what owner.json should hold for this pipeline, or None if it has no file."""
    if not (file := config.file):
        return None
    path = str(file.path).encode(errors="replace").decode()
    sinks = [_digest(entry.sink.options) for entry in config.sinks]
    return _Owner(config.name, path, file.digest, sinks)


def _digest(options: Any) -> str:
    """Return a hash of a sink's options, by which the sink is recognised after a rename."""
    # A webhook's secret URL is included, because nothing else tells one webhook from another.
    # Unlike a password, a URL is too long to be guessed from its digest.
    url = getattr(options, "url", None)
    facts = dataclasses.asdict(options), url.reveal() if isinstance(url, Secret) else None
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _has_unfinished(folder: Path) -> bool:
    """Return whether a state folder that no agent is using holds firing alerts or a backlog.

    The folder is another pipeline's, so nothing in it is changed.
    """
    try:
        state = Database(folder).read_only()
        return state.get("alerts", b"[]") != b"[]" or any(folder.glob("spool/*/*"))
    except (StateRefused, *FAILURES):
        return False


def _read(folder: Path) -> _Owner | None:
    """Return the contents of a folder's owner.json, or None if that is missing or invalid."""
    try:
        return msgspec.json.decode((folder / OWNER_FILE).read_bytes(), type=_Owner)
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError):
        return None


def _other_default_folders(config: PipelineConfig, folder: Path) -> Iterator[tuple[Path, _Owner]]:
    """Yield this host's default state folders for other pipeline names, each with its owner."""
    named = places.state_home() / places.file_name(config.name)
    if folder.is_relative_to(named):
        for sibling in sorted(named.parent.iterdir()):
            other = sibling / folder.relative_to(named)
            if other != folder and (owner := _read(other)):
                yield other, owner


def _was_renamed(old: _Owner, new: _Owner) -> bool:
    """Return whether the new pipeline file is the old file under another name.

    All the old sinks must still be there, so that no backlog goes to a server that it was not for.
    """
    has_same_text = old.text_digest == new.text_digest
    has_old_sinks = {*old.sinks} <= {*new.sinks}
    if old.path == new.path:
        # If the text is unchanged, the name came from a variable, so this is another instance.
        return has_old_sinks and not has_same_text
    return (has_same_text or has_old_sinks) and not Path(old.path).exists()


def _move(old: Path, new: Path) -> bool:
    """Rename a state folder, and return whether that worked. It fails while an agent uses it."""
    try:
        with (old / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            new.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            old.rename(new)
    except OSError:
        return False
    return True
