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
# The libraries that each ROCm came with. Later ones are known by their ROCm folder alone.
_LIBRARIES: dict[tuple[int, ...], tuple[int, ...]] = {
    (6, 1): (24, 5),
    (6, 2): (24, 6),
    (6, 3): (24, 7),
    (6, 4): (25,),
    (7, 0): (26, 0),
}
_ADVICE = "install ROCm's amd-smi-lib, which has the matching one"


def import_wrapper() -> Any:
    """ROCm's own `amdsmi` if it has one: a wrapper of another version misreads its structs."""
    root = _root()
    os.environ.setdefault("ROCM_PATH", str(root))  # wrappers before 6.2 fail without it
    own = root / "share" / "amd_smi"
    is_own = (own / "amdsmi" / "__init__.py").is_file()
    if is_own:
        sys.path.insert(0, str(own))
        # Newer wrappers would ask the dynamic linker, which may find another ROCm's library.
        if library := min((root / "lib").glob("libamd_smi.so*"), default=None):
            os.environ.setdefault("AMDSMI_LIB_OVERRIDE", str(library))
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints when it finds no library
            wrapper = import_module("amdsmi")
    except Exception as error:
        raise _why_not_imported(error, root) from None
    # AMD's own wheel brings its library with it.
    is_bundled = Path(str(wrapper.__file__)).with_name("libamd_smi_python.so").is_file()
    if not is_own and not is_bundled and not _fits(_numbers(_wrapper_version()), root):
        raise DriverUnavailable(f"{_versions(root)}, and such a pair gives wrong values; {_ADVICE}")
    return wrapper


def library_version() -> tuple[int, ...]:
    """Without the wrapper, whose struct for this may be another version's. Empty if unknown."""
    for name in (str(_root() / "lib/libamd_smi.so"), "libamd_smi.so"):
        with contextlib.suppress(OSError, AttributeError):
            numbers = (ctypes.c_uint32 * 16)()
            return () if ctypes.CDLL(name).amdsmi_get_lib_version(numbers) else tuple(numbers[:3])
    return ()


def _root() -> Path:
    return Path(os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm")


def _why_not_imported(error: Exception, root: Path) -> DriverUnavailable:
    if isinstance(error, ModuleNotFoundError) and error.name == "amdsmi":
        return DriverAbsent(
            f"there is no amdsmi wrapper in {root}/share/amd_smi "
            "(it comes with ROCm's amd-smi-lib; ROCM_PATH names another ROCm)"
        )
    if isinstance(error, KeyError):
        return DriverAbsent(
            f"libamd_smi.so was not found in {root}/lib (ROCM_PATH names another ROCm)"
        )
    return DriverUnavailable(
        f"{_versions(root)}, and the one does not fit the other ({describe(error)}); {_ADVICE}"
    )


def _fits(wrapper: tuple[int, ...], root: Path) -> bool:
    library, rocm = library_version(), _numbers(_rocm_version(root))
    if not wrapper:
        return True
    if wrapper[0] >= _FIRST_LIBRARY_VERSION:
        return not library or library[:2] == wrapper
    if library and (wanted := _LIBRARIES.get(wrapper)):
        return library[: len(wanted)] == wanted and rocm in ((), wrapper)
    return rocm in ((), wrapper)


def _versions(root: Path) -> str:
    library = ".".join(map(str, library_version())) or "of unknown version"
    rocm = f" of ROCm {version}" if (version := _rocm_version(root)) else ""
    wrapper = _wrapper_version() or "of unknown version"
    return f"the amdsmi wrapper is {wrapper} but the library is {library}{rocm}"


def _wrapper_version() -> str:
    """From its file, since it may not import."""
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
    found = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else ()
