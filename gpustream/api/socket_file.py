"""Creates the control socket's file where the commands will find it.

Only the socket's owner and group may connect to it.
"""

import contextlib
import logging
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from gpustream import places
from gpustream.errors import GpustreamError, describe

logger = logging.getLogger(__name__)

_MODE = 0o660


@contextlib.contextmanager
def listening(
    name: str, path: Path | None, suffix: str = ".sock"
) -> Iterator[socket.socket | None]:
    """Yield a listening socket, and remove its file afterwards.

    The socket is at `path`, if that is given, and otherwise in the first runtime folder that can be
    written to. Yield None if there is no such folder.
    """
    with contextlib.ExitStack() as stack:
        listener = None
        if path:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                listener = stack.enter_context(_bound(path))
            except OSError as error:
                raise GpustreamError(f"the socket {path}: {error.strerror or error}") from None
        for folder in places.runtime_folders():
            try:
                folder.mkdir(mode=0o755, exist_ok=True)
                if path and path.parent.resolve() == folder.resolve() and path.suffix == suffix:
                    break
                usual = _free_name(folder, places.file_name(name), suffix)
                if path:  # A link lets the commands find the socket without being told its path.
                    usual.symlink_to(path.absolute())
                    stack.callback(_remove, usual)
                else:
                    listener = stack.enter_context(_bound(usual))
                break
            except (OSError, GpustreamError) as error:
                logger.debug("no socket in %s: %s", folder, describe(error))
        if not listener:
            logger.warning(
                "no runtime folder can be written to; set `socket` for `gpustream alerts`"
            )
        yield listener


def _free_name(folder: Path, name: str, suffix: str) -> Path:
    """Return an unused path for the pipeline's socket, after removing those of dead agents."""
    for stale in folder.glob(f"{name}.*sock"):
        if (stale.is_socket() or stale.is_symlink()) and not places.is_listening(stale):
            stale.unlink(missing_ok=True)
    usual = folder / f"{name}{suffix}"
    return folder / f"{name}.{os.getpid()}{suffix}" if os.path.lexists(usual) else usual


@contextlib.contextmanager
def _bound(path: Path) -> Iterator[socket.socket]:
    """Listen at `path`, in place of any dead agent's socket. Raise GpustreamError if it is in
    use."""
    if os.path.lexists(path):
        if not (stat.S_ISSOCK(path.lstat().st_mode) or path.is_symlink()):
            raise GpustreamError(f"{path} is there already, and is not a socket")
        if places.is_listening(path):
            raise GpustreamError(f"another agent listens on {path}; give each its own `socket`")
        path.unlink()
    with socket.socket(socket.AF_UNIX) as listener:
        with places.socket_address(path) as address:
            listener.bind(address)
        try:
            path.chmod(_MODE)  # This is in time, since nobody can connect before `listen`.
            listener.listen()
            yield listener
        finally:
            _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
