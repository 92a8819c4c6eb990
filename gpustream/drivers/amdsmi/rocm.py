"""Finds the amdsmi wrapper that belongs to the installed library."""

import contextlib
import ctypes
import io
import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpustream.errors import DriverAbsent, DriverUnavailable, describe

# AMD's own wrapper carries the library's version (24 and up); the one on PyPI carries ROCm's.
_FIRST_LIBRARY_VERSION = 20
# This maps each ROCm release to its library's version. For later releases, only the version of the
# ROCm folder is compared.
_LIBRARIES: dict[tuple[int, ...], tuple[int, ...]] = {
    (6, 1): (24, 5),
    (6, 2): (24, 6),
    (6, 3): (24, 7),
    (6, 4): (25,),
    (7, 0): (26, 0),
}
_ADVICE = "install ROCm's amd-smi-lib, which includes the matching wrapper"


def import_wrapper() -> Any:
    """Import the `amdsmi` wrapper, or raise DriverUnavailable if it does not match the library.

    ROCm's own wrapper is preferred, because one of another version misreads the library's structs.
    """
    root = _root()
    # Wrappers before 6.2 fail without this variable.
    os.environ.setdefault("ROCM_PATH", str(root))
    wrapper_folder = root / "share" / "amd_smi"
    is_from_rocm = (wrapper_folder / "amdsmi" / "__init__.py").is_file()
    if is_from_rocm:
        sys.path.insert(0, str(wrapper_folder))
        # Newer wrappers would ask the dynamic linker, which may find another ROCm's library.
        if library := min((root / "lib").glob("libamd_smi.so*"), default=None):
            os.environ.setdefault("AMDSMI_LIB_OVERRIDE", str(library))
    try:
        # The wrapper prints a message if it finds no library.
        with contextlib.redirect_stdout(io.StringIO()):
            wrapper = import_module("amdsmi")
    except Exception as error:
        raise _why_not_imported(error, root) from None
    # AMD's own wheel brings its library with it.
    is_bundled = Path(str(wrapper.__file__)).with_name("libamd_smi_python.so").is_file()
    if not is_from_rocm and not is_bundled and not _fits(_numbers(_wrapper_version()), root):
        raise DriverUnavailable(f"{_versions(root)}, and such a pair gives wrong values; {_ADVICE}")
    return wrapper


def library_version() -> tuple[int, ...]:
    """Return the version of libamd_smi.so, or an empty tuple if it is unknown.

    This bypasses the wrapper, whose struct for the version may belong to another release.
    """
    for name in (str(_root() / "lib/libamd_smi.so"), "libamd_smi.so"):
        with contextlib.suppress(OSError, AttributeError):
            numbers = (ctypes.c_uint32 * 16)()
            return () if ctypes.CDLL(name).amdsmi_get_lib_version(numbers) else tuple(numbers[:3])
    return ()


def _root() -> Path:
    """Return the folder in which ROCm is installed."""
    return Path(os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm")


def _why_not_imported(error: Exception, root: Path) -> DriverUnavailable:
    """Return an error that tells the user why the wrapper could not be imported, and what to do."""
    if isinstance(error, ModuleNotFoundError) and error.name == "amdsmi":
        return DriverAbsent(
            f"there is no amdsmi wrapper in {root}/share/amd_smi "
            "(install ROCm's amd-smi-lib, or set ROCM_PATH if ROCm is elsewhere)"
        )
    if isinstance(error, KeyError):
        return DriverAbsent(
            f"libamd_smi.so was not found in {root}/lib (set ROCM_PATH if ROCm is elsewhere)"
        )
    return DriverUnavailable(
        f"{_versions(root)}, and the wrapper does not fit it ({describe(error)}); {_ADVICE}"
    )


def _fits(wrapper: tuple[int, ...], root: Path) -> bool:
    """Return whether a wrapper of this version matches the library. Unknown versions pass."""
    library, rocm = library_version(), _numbers(_rocm_version(root))
    if not wrapper:
        return True
    if wrapper[0] >= _FIRST_LIBRARY_VERSION:
        return not library or library[:2] == wrapper
    if library and (wanted := _LIBRARIES.get(wrapper)):
        return library[: len(wanted)] == wanted and rocm in ((), wrapper)
    return rocm in ((), wrapper)


def _versions(root: Path) -> str:
    """Return a sentence that names the versions of the wrapper and of the library."""
    library = ".".join(map(str, library_version())) or "of unknown version"
    rocm = f" of ROCm {version}" if (version := _rocm_version(root)) else ""
    wrapper = _wrapper_version() or "of unknown version"
    return f"the amdsmi wrapper is {wrapper} but the library is {library}{rocm}"


def _wrapper_version() -> str:
    """Return the wrapper's version. It is read from the file, as the wrapper may not import."""
    with contextlib.suppress(OSError):
        spec = find_spec("amdsmi")
        text = (Path(str(spec and spec.origin)).parent / "_version.py").read_text()
        if version := re.search(r"""__version__ = ["']([^"']+)""", text):
            return version[1]
    return ""


def _rocm_version(root: Path) -> str:
    with contextlib.suppress(OSError, ValueError):
        return (root / ".info" / "version").read_text().strip()
    return ""


def _numbers(version: str) -> tuple[int, ...]:
    """Return the major and minor numbers of a version, or an empty tuple if it has none."""
    found = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else ()
