"""Checks that what the source follows is a kernel log, in a form that can be followed."""

from pathlib import Path

from gpustream.errors import GpustreamError
from gpustream.faults.kernel_log import journal, parser
from gpustream.faults.kernel_log.forms import (
    HEAD_BYTES,
    Form,
    LogEvidence,
    NotAKernelLog,
    form_of,
    refusal,
)

MARKERS = (*parser.MARKERS, *journal.BYTES_MARKERS)
_FOLLOWED = (Form.TEXT, Form.JSON_LINES)
# A new log may begin with a title, or with the end of a message.
_LINES_OF_GRACE = 4


class Inspection:
    """Takes the log's bytes from its start. A log that is still empty is in order."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._head = b""
        self._evidence = LogEvidence(most_bytes=None)

    def feed(self, data: bytes) -> None:
        """Raises GpustreamError once it is clear that the log cannot be followed."""
        self._evidence.feed(data)
        if len(self._head) >= HEAD_BYTES or not data:
            return
        self._head += data[: HEAD_BYTES - len(self._head)]
        try:
            form = form_of(self._head)
        except NotAKernelLog as what:
            raise GpustreamError(refusal(self._path, what)) from None
        if form not in _FOLLOWED:
            raise GpustreamError(
                f"{self._path} is {form.value}, which `gpustream scan` reads but this source "
                "cannot follow; give it lines of UTF-8, as from dmesg, syslog or `journalctl -k`, "
                "with or without `-o json`"
            )

    def doubt(self) -> str | None:
        """Say why the log does not look like one, until a line shows that it is."""
        evidence = self._evidence
        if evidence.lines <= _LINES_OF_GRACE and not evidence.is_binary:
            return None
        return (what := evidence.doubt()) and refusal(self._path, what)
