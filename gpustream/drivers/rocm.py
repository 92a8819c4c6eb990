"""Finds the amdsmi wrapper that belongs to the installed library."""

import contextlib
import io
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from gpustream.errors import DriverAbsent, DriverUnavailable, describe

# AMD's own wrapper carries the library's version (24 and up); the one on PyPI carries ROCm's.
_FIRST_LIBRARY_VERSION = 20


def import_wrapper() -> Any:
    """ROCm's own `amdsmi` if it has one: a wrapper of another version misreads its structs."""
    root = Path(os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm")
    os.environ.setdefault("ROCM_PATH", str(root))  # wrappers before 6.2 fail without it
    own = root / "share" / "amd_smi"
    is_own = (own / "amdsmi" / "__init__.py").is_file()
    if is_own:
        sys.path.insert(0, str(own))
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # it prints when it finds no library
            wrapper = import_module("amdsmi")
    except Exception as error:
        raise _why_not_imported(error, root) from None
    if not is_own:
        _refuse_mismatch(str(getattr(wrapper, "__version__", "")), root)
    return wrapper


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
        f"the amdsmi wrapper does not fit the library in {root}/lib ({describe(error)}); "
        "install ROCm's amd-smi-lib, which has the matching one"
    )


def _refuse_mismatch(wrapper_version: str, root: Path) -> None:
    try:
        rocm_version = (root / ".info" / "version").read_text().strip()
        ours, theirs = (
            [int(part) for part in version.split(".")[:2]]
            for version in (wrapper_version, rocm_version)
        )
    except (OSError, ValueError):
        return
    if ours[0] < _FIRST_LIBRARY_VERSION and ours != theirs:
        raise DriverUnavailable(
            f"the amdsmi wrapper is for ROCm {wrapper_version} but {root} is ROCm {rocm_version}, "
            "and such a pair gives wrong values; install ROCm's amd-smi-lib, which has the "
            "matching one"
        )
