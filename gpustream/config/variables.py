"""Replaces `${VAR}`, `${VAR:-default}` and `${file:PATH}` inside a pipeline's values."""

import os
import re
from pathlib import Path

from gpustream.config.scalars import path_from
from gpustream.files import read_small_text

LARGEST_FILE = 64 << 10
MOST_CHARACTERS = 4 << 20

_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_VARIABLE = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?", re.DOTALL)
_WITHOUT_BRACES = re.compile(r"\$\(?([A-Za-z_][A-Za-z0-9_]*)\)?")


def check_credential(text: str) -> None:
    """Raise ValueError if a variable in this credential would not give what its author meant.

    A credential that comes out empty turns a check off, and one that is left as `$NAME` is a
    password that anyone can guess.
    """
    for reference in _REFERENCE.finditer(text):
        name = reference[1]
        if name and name in os.environ and not os.environ[name].strip():
            raise ValueError(
                f"the environment variable {name} is empty; give it a value, or write "
                f"${{{name}:-}} if this may be empty"
            )
    for found in _WITHOUT_BRACES.finditer(text):
        name = found[1]
        is_set = len(name) > 2 and name in os.environ
        stands_apart = re.search(r"(\A|[\s/=:@]|:-)\Z", text[: found.start()])
        is_a_word = found[0] in text.split()
        if is_set or is_a_word or (stands_apart and len(name) > 2 and name.isupper()):
            # The text may be a real password, so show it only if it is clearly a variable's name.
            shown = name if is_set or re.fullmatch(r"[A-Z]+(_[A-Z]+)+", name) else "NAME"
            raise ValueError(
                f"a variable needs braces, so write ${{{shown}}}; if the $ is meant as text, "
                "put the whole value in a variable or a ${file:PATH}"
            )


class Variables:
    """This replaces the references in one pipeline file, and limits how much text they add."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._characters = 0

    def replace(self, text: str) -> str:
        """Return the text with each reference replaced. References in the results are left alone.

        Raise ValueError if a reference is bad. The message may name a variable, but never shows a
        value.
        """
        return _REFERENCE.sub(self._replace_one, text)

    def _replace_one(self, match: re.Match[str]) -> str:
        """Return the text that one reference stands for."""
        if match[0] == "$${":
            return "${"
        if self._characters > MOST_CHARACTERS:
            raise ValueError("variables and files add more than 4 MiB to the pipeline")
        inside, closed = match.groups()
        if closed and inside.startswith("file:") and not inside.startswith("file:-"):
            value = self._read(inside.removeprefix("file:"))
        elif closed and "${" not in inside and (variable := _VARIABLE.fullmatch(inside)):
            name, default = variable.groups()
            if name not in os.environ and default is None:
                raise ValueError(f"the environment variable {name} is not set")
            value = os.environ.get(name) or default or ""
        else:
            raise ValueError(
                "expected ${NAME}, ${NAME:-default} or ${file:PATH}; write $${ for a literal ${"
            )
        self._characters += len(value)
        return value

    def _read(self, name: str) -> str:
        """Return the text of the file in a `${file:PATH}`, without its final newline."""
        path = path_from(self._folder, name.strip())
        try:
            text = read_small_text(path, LARGEST_FILE, strict=True).rstrip("\r\n")
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        # An empty file would count as no value, and an empty token turns its check off.
        if not text.strip():
            raise ValueError(f"{path} is empty")
        return text
