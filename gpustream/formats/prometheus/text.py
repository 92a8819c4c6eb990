"""Writes Prometheus's text exposition format, version 0.0.4."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from gpustream.wording import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Page:
    """This collects the series of one scrape.

    The lines of a metric family stay together, and a series that is added twice appears once.
    """

    def __init__(self) -> None:
        self._families: dict[str, tuple[str, dict[str, object]]] = {}

    def family(self, name: str, kind: str, about: str) -> dict[str, object]:
        """Return the dict of a metric family's series, for the caller to fill.

        Each key is a text from `labels`, and each value is a number or its text. `kind` is the
        family's Prometheus type, and `about` is its help text.
        """
        if name not in self._families:
            self._families[name] = _heading(name, kind, about), {}
        return self._families[name][1]

    def series(self) -> Iterator[tuple[str, str, object]]:
        """Yield each series' name, the text of its labels, and its value."""
        for name, (_, series) in self._families.items():
            for label_text, value in series.items():
                yield name, label_text, value

    def encode(self) -> bytes:
        """Return the page's text. A family that has no series is left out."""
        lines = []
        for name, (heading, series) in self._families.items():
            if series:
                lines.append(heading)
                lines += [f"{name}{label_text} {value}\n" for label_text, value in series.items()]
        return "".join(lines).encode(errors="replace")


def labels(pairs: Mapping[str, object]) -> str:
    """Return labels as they follow a metric's name, such as `{gpu="0"}`, without empty ones."""
    return _labels(tuple(pairs.items()))


def parse_labels(label_text: str) -> dict[str, str]:
    """Return the labels in a text from `labels`, as Prometheus would read them."""
    return {
        name: re.sub(r"\\(.)", lambda found: "\n" if found[1] == "n" else found[1], value)
        for name, value in re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', label_text)
    }


@lru_cache(maxsize=4096)
def _labels(pairs: Iterable[tuple[str, object]]) -> str:
    # Prometheus keeps names that begin with two underscores for itself.
    named = {re.sub("^__", "x__", safe_name(name)): str(value) for name, value in pairs}
    inside = ",".join(f'{name}="{_label_value(text)}"' for name, text in named.items() if text)
    return f"{{{inside}}}" if inside else ""


def _label_value(text: str) -> str:
    return _escape(text).replace('"', r"\"")


def _escape(text: str) -> str:
    """Escape a help text or a label's value.

    The format has an escape only for a newline, so other control characters are spelt out as text.
    """
    return r"\n".join(printable(line).replace("\\", r"\\") for line in text.split("\n"))


def safe_name(text: str) -> str:
    """Return the text as a valid name for a metric or a label, with `_` for other characters."""
    return re.sub(r"[^A-Za-z0-9_]|^(?=[0-9])|^$", "_", text)


@lru_cache(maxsize=1024)
def _heading(name: str, kind: str, about: str) -> str:
    return f"# HELP {name} {_escape(about)}\n# TYPE {name} {kind}\n"
