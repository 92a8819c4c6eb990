"""Checks that what the source follows is a kernel log, in a form that can be followed."""

from pathlib import Path

from gpustream.errors import GpustreamError
from gpustream.faults.kernel_log import journal, parser
from gpustream.faults.kernel_log.forms import (
    HEAD_BYTES,
    LogEvidence,
    LogForm,
    NotAKernelLog,
    form_of,
    refusal,
)

MARKERS = (*parser.MARKERS, *journal.BYTES_MARKERS)
_FOLLOWED = (LogForm.TEXT, LogForm.JSON_LINES)
# A new log may begin with a title, or with the end of a message, so this many odd lines pass.
_LINES_OF_GRACE = 4


class LogInspection:
    """This checks a log's bytes, from its start. A log that is still empty passes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._head = b""
        self._evidence = LogEvidence(most_bytes=None)

    def feed(self, data: bytes) -> None:
        """Take the next bytes. Raise GpustreamError once it is clear that the log cannot be
        followed.
        """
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
        """Return why the file does not look like a kernel log, or None once a line shows that it
        is.
        """
        evidence = self._evidence
        if evidence.lines <= _LINES_OF_GRACE and not evidence.is_binary:
            return None
        return (what := evidence.doubt()) and refusal(self._path, what)
