"""Chooses where an agent keeps its state and its socket when the pipeline file does not say."""

import contextlib
import os
import re
import socket
import stat
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

SERVER_SOCKET_SUFFIX = ".server-sock"
"""A server's control socket is named so, since commands must never take it for the node's agent."""
_SYSTEM_FOLDER = Path("/run/gpustream")
_LONGEST_SOCKET_PATH = 107


def file_name(text: str) -> str:
    """Return a name in a form that is safe as one part of a path."""
    return re.sub(r"[^\w.-]|^\.", "_", text, flags=re.ASCII)[:64]


@lru_cache(maxsize=1024)
def distinct_name(text: str) -> str:
    """Return a safe file name like `file_name`, with a checksum added if the name had to change.

    Different names therefore get different files.
    """
    name = file_name(text)
    return name if name == text else f"{name[:50]}-{zlib.crc32(text.encode()):08x}"


def state_folder(name: str, host: str) -> Path:
    """Return the default state folder of the pipeline with this name on this host."""
    if folder := _from_environment("STATE_DIRECTORY"):
        return folder
    # The path includes the host, since the nodes of a cluster often share their home folders.
    return state_home() / file_name(name) / file_name(host)


def state_home() -> Path:
    """Return the folder that holds this user's default state folders."""
    home = _from_environment("XDG_STATE_HOME") or Path(os.path.expanduser("~/.local/state"))  # noqa: PTH111
    return home / "gpustream"


def runtime_folders() -> list[Path]:
    """Return the folders in which an agent's socket may be, in order of preference.

    An agent uses the first folder that it can write to, and a command uses the first that has an
    agent's socket.
    """
    if only := _from_environment("GPUSTREAM_RUNTIME_DIR"):
        return [only]
    user_folder = _from_environment("XDG_RUNTIME_DIR")
    folders = [
        _from_environment("RUNTIME_DIRECTORY"),
        user_folder and user_folder / "gpustream",
        _SYSTEM_FOLDER,
        Path(f"/run/user/{os.getuid()}/gpustream"),
        Path(f"/tmp/gpustream-{os.getuid()}"),
    ]
    return [folder for folder in dict.fromkeys(folders) if folder and _is_trusted(folder)]


def why_unwritable(path: Path) -> str | None:
    """Return why this user cannot write or create a file or folder, or None if they can.

    Nothing is created or changed.
    """
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    needed = os.W_OK | os.X_OK if os.path.isdir(nearest) else os.W_OK  # noqa: PTH112
    if os.access(nearest, needed):
        return None
    return f"this user cannot write to {nearest}"


@contextlib.contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yield an address for a Unix socket that is short enough for `bind` and `connect`."""
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def is_listening(path: Path) -> bool:
    """Return whether a process is listening on the Unix socket at this path."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            with socket_address(path) as address:
                probe.connect(address)
        except (
            PermissionError,
            BlockingIOError,
        ):  # A socket that is forbidden or busy still exists.
            return True
        except OSError:
            return False
    return True


def _from_environment(name: str) -> Path | None:
    """Return the folder that an environment variable names, if that is an absolute path."""
    first = os.environ.get(name, "").partition(":")[0]  # systemd may list several folders.
    return Path(first) if first.startswith("/") else None


def _is_trusted(folder: Path) -> bool:
    """Return whether a runtime folder is safe to use.

    A folder in /tmp must belong to this user. Anyone could have made it, and could then pose as the
    agent.
    """
    if folder.parent != Path("/tmp"):
        return True
    try:
        status = folder.lstat()
    except OSError:
        return True
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
