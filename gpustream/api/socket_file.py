"""Makes the control socket, for its owner and group only, where the commands will find it."""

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
def listening(name: str, path: Path | None) -> Iterator[socket.socket | None]:
    """At `path`, or else in a runtime folder; None if no folder will do."""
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
                if path and path.parent.resolve() == folder.resolve() and path.suffix == ".sock":
                    break
                usual = _free_name(folder, places.file_name(name))
                if path:  # so that the commands find it unaided all the same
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


def _free_name(folder: Path, name: str) -> Path:
    for stale in folder.glob(f"{name}.*sock"):
        if (stale.is_socket() or stale.is_symlink()) and not places.is_listening(stale):
            stale.unlink(missing_ok=True)
    usual = folder / f"{name}.sock"
    return folder / f"{name}.{os.getpid()}.sock" if os.path.lexists(usual) else usual


@contextlib.contextmanager
def _bound(path: Path) -> Iterator[socket.socket]:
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
            path.chmod(_MODE)  # nobody can connect before `listen`
            listener.listen()
            yield listener
        finally:
            _remove(path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
