"""Reads dcgm-exporter's `--config-file`, a YAML file that can set the counters and interval."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gpustream.errors import GpustreamError
from gpustream.files import read_small_text
from gpustream.wording import shorten

_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h)"
_SUPPORTED_KEYS = {"metrics": {"file", "fields"}, "collection": {"interval"}}


class ExporterConfig(NamedTuple):
    """This holds the settings that gpustream takes from the file, and warnings about the rest."""

    counters: Path | None
    """This is the counters file. It is the config file itself if that lists the fields."""
    interval_ms: int | None
    warnings: list[str]


def read(path: Path) -> ExporterConfig:
    """Read the config file. Raise GpustreamError if it is unreadable or invalid."""
    try:
        return _parse(yaml.load(read_small_text(path), yaml.BaseLoader), path)
    except (yaml.YAMLError, RecursionError):
        raise GpustreamError(f"{path}: it is not valid YAML") from None
    except ValueError as error:
        raise GpustreamError(f"{path}: {error}") from None


def _parse(settings: Any, path: Path) -> ExporterConfig:
    """Take the supported settings from the file's data. Raise ValueError if they are invalid."""
    # A later version of the format can set the address and TLS, which it would be unsafe to ignore.
    if not isinstance(settings, dict) or settings.pop("version", None) != "1":
        raise ValueError("gpustream reads only `version: 1`; give these settings as flags")
    sections = {name: settings.pop(name, None) or {} for name in _SUPPORTED_KEYS}
    if not all(isinstance(section, dict) for section in sections.values()):
        raise ValueError("expected settings under `metrics` and `collection`")
    unused = list(settings)
    for name, section in sections.items():
        unused += [f"{name}.{key}" for key in section if key not in _SUPPORTED_KEYS[name]]
    warnings = [f"{path}: {shorten(key, 60)} is ignored" for key in unused[:20]]
    file, interval = sections["metrics"].get("file"), sections["collection"].get("interval")
    if file and (sections["metrics"].get("fields") or not isinstance(file, str)):
        raise ValueError("expected either a path in metrics.file or a list in metrics.fields")
    counters = None
    if file:
        counters = Path(file)
    elif sections["metrics"].get("fields"):
        counters = path
    return ExporterConfig(counters, _milliseconds(str(interval)) if interval else None, warnings)


def _milliseconds(duration: str) -> int:
    """Parse a duration in Go's notation, such as `1m30s`, into milliseconds."""
    if not re.fullmatch(f"({_DURATION_PART})+", duration):
        shown = shorten(duration, 40)
        raise ValueError(f"collection.interval: expected a duration such as 30s, not {shown!r}")
    parts = re.findall(_DURATION_PART, duration)
    return round(sum(float(number) * _MILLISECONDS[unit] for number, unit in parts))
