"""Where an agent keeps its state and its socket when the pipeline does not say."""

import contextlib
import os
import re
import socket
import stat
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

_SYSTEM_FOLDER = Path("/run/gpustream")
_LONGEST_SOCKET_PATH = 107


def file_name(text: str) -> str:
    """Any name as one harmless part of a path."""
    return re.sub(r"[^\w.-]|^\.", "_", text, flags=re.ASCII)[:64]


@lru_cache(maxsize=1024)
def distinct_name(text: str) -> str:
    """As `file_name`, but no two names give the same."""
    name = file_name(text)
    return name if name == text else f"{name[:50]}-{zlib.crc32(text.encode()):08x}"


def state_folder(name: str, host: str) -> Path:
    if folder := _from_environment("STATE_DIRECTORY"):
        return folder
    # With the host, since the nodes of a cluster often share their home folders.
    return state_home() / file_name(name) / file_name(host)


def state_home() -> Path:
    home = _from_environment("XDG_STATE_HOME") or Path(os.path.expanduser("~/.local/state"))  # noqa: PTH111
    return home / "gpustream"


def runtime_folders() -> list[Path]:
    """An agent takes the first that it can write to. A command takes the first that has one."""
    if only := _from_environment("GPUSTREAM_RUNTIME_DIR"):
        return [only]
    own = _from_environment("XDG_RUNTIME_DIR")
    folders = [
        _from_environment("RUNTIME_DIRECTORY"),
        own and own / "gpustream",
        _SYSTEM_FOLDER,
        Path(f"/run/user/{os.getuid()}/gpustream"),
        Path(f"/tmp/gpustream-{os.getuid()}"),
    ]
    return [folder for folder in dict.fromkeys(folders) if folder and _is_trusted(folder)]


def why_unwritable(path: Path) -> str | None:
    """Of a file or folder that is there or would be made. Nothing is touched."""
    nearest = next(one for one in (path, *path.absolute().parents) if os.path.lexists(one))
    if os.access(nearest, os.W_OK | os.X_OK * os.path.isdir(nearest)):  # noqa: PTH112
        return None
    return f"this user cannot write to {nearest}"


@contextlib.contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name for the socket that is short enough for `bind` and `connect`."""
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
        yield str(path)
        return
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def is_listening(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            with socket_address(path) as address:
                probe.connect(address)
        except (PermissionError, BlockingIOError):  # not ours to use, or busy, but there
            return True
        except OSError:
            return False
    return True


def _from_environment(name: str) -> Path | None:
    first = os.environ.get(name, "").partition(":")[0]  # systemd may give several
    return Path(first) if first.startswith("/") else None


def _is_trusted(folder: Path) -> bool:
    """Anyone could have made the folder in /tmp, and could then answer for the agent."""
    if folder.parent != Path("/tmp"):
        return True
    try:
        status = folder.lstat()
    except OSError:
        return True
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
