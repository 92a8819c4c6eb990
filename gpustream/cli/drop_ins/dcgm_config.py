"""The YAML file of dcgm-exporter's `--config-file`, which can choose the counters and interval."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from gpustream.errors import GpustreamError
from gpustream.files import small_text
from gpustream.wording import shorten

_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|s|m|h)"
_USED = {"metrics": {"file", "fields"}, "collection": {"interval"}}


class Config(NamedTuple):
    counters: Path | None
    """The counters file, which is this one if it lists the fields itself."""
    interval_ms: int | None
    warnings: list[str]


def read(path: Path) -> Config:
    """Raises GpustreamError."""
    try:
        return _parse(yaml.load(small_text(path), yaml.BaseLoader), path)
    except (yaml.YAMLError, RecursionError):
        raise GpustreamError(f"{path}: it is not valid YAML") from None
    except ValueError as error:
        raise GpustreamError(f"{path}: {error}") from None


def _parse(settings: Any, path: Path) -> Config:
    # A later version can hold the address and TLS, which it would be unsafe to pass over.
    if not isinstance(settings, dict) or settings.pop("version", None) != "1":
        raise ValueError("gpustream reads only `version: 1`; give these settings as flags")
    sections = {name: settings.pop(name, None) or {} for name in _USED}
    if not all(isinstance(section, dict) for section in sections.values()):
        raise ValueError("expected settings under `metrics` and `collection`")
    unused = list(settings)
    for name, section in sections.items():
        unused += [f"{name}.{key}" for key in section if key not in _USED[name]]
    warnings = [f"{path}: {shorten(key, 60)} is ignored" for key in unused[:20]]
    file, interval = sections["metrics"].get("file"), sections["collection"].get("interval")
    if file and (sections["metrics"].get("fields") or not isinstance(file, str)):
        raise ValueError("expected either a path in metrics.file or a list in metrics.fields")
    counters = Path(file) if file else path if sections["metrics"].get("fields") else None
    return Config(counters, _milliseconds(str(interval)) if interval else None, warnings)


def _milliseconds(duration: str) -> int:
    if not re.fullmatch(f"({_PART})+", duration):
        shown = shorten(duration, 40)
        raise ValueError(f"collection.interval: expected a duration such as 30s, not {shown!r}")
    parts = re.findall(_PART, duration)
    return round(sum(float(number) * _MILLISECONDS[unit] for number, unit in parts))
