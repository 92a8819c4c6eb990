"""The text exposition format, 0.0.4."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from gpustream.wording import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Page:
    """A family's lines stay together, and a series that is added twice appears once."""

    def __init__(self) -> None:
        self._families: dict[str, tuple[str, dict[str, object]]] = {}

    def family(self, name: str, kind: str, about: str) -> dict[str, object]:
        """Its series, by what `labels` gives, to be filled with numbers or their text."""
        if name not in self._families:
            self._families[name] = _heading(name, kind, about), {}
        return self._families[name][1]

    def encode(self) -> bytes:
        lines = []
        for name, (heading, series) in self._families.items():
            if series:
                lines.append(heading)
                lines += [f"{name}{own} {value}\n" for own, value in series.items()]
        return "".join(lines).encode(errors="replace")


def labels(pairs: Mapping[str, object]) -> str:
    return _labels(tuple(pairs.items()))


@lru_cache(maxsize=4096)
def _labels(pairs: Iterable[tuple[str, object]]) -> str:
    # Prometheus keeps names that begin with two underscores for itself.
    named = {re.sub("^__", "x__", safe_name(name)): str(value) for name, value in pairs}
    inside = ",".join(f'{k}="{_label_value(text)}"' for k, text in named.items() if text)
    return f"{{{inside}}}" if inside else ""


def _label_value(text: str) -> str:
    return _escape(text).replace('"', r"\"")


def _escape(text: str) -> str:
    """The format has an escape for a newline alone, so other controls become text such as \\x1b."""
    return r"\n".join(printable(line).replace("\\", r"\\") for line in text.split("\n"))


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]|^(?=[0-9])|^$", "_", text)


@lru_cache(maxsize=1024)
def _heading(name: str, kind: str, about: str) -> str:
    return f"# HELP {name} {_escape(about)}\n# TYPE {name} {kind}\n"
