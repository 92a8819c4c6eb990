"""Tells which form a log has, and when a file is not a kernel log at all.

Some files show by their first bytes what they are. Any other file counts as a log once it has one
line that the kernel, dmesg, journalctl or syslog could have written. An empty file is a log too.
"""

import re
from enum import Enum

from gpustream.errors import GpustreamError
from gpustream.faults.kernel_log.fault import ADDRESS
from gpustream.files import BOM, describe_binary, is_utf16
from gpustream.wording import printable, shorten

HEAD_BYTES = 1024
"""This much of a file's start is enough to tell its form."""


class NotAKernelLog(GpustreamError):
    """The file is something else. The message says what, in words that can follow "FILE is"."""


class LogForm(Enum):
    """This is the way in which a log was saved. Each value can follow "FILE is" in a message."""

    TEXT = "lines of text"
    JSON_LINES = "the output of `journalctl -o json`"
    JSON = "JSON whose entries are not one to a line"
    EXPORT = "the output of `journalctl -o export`"
    VERBOSE = "the output of `journalctl -o verbose`"
    BUG_REPORT = "a report of nvidia-bug-report.sh"
    UTF_16 = "text in UTF-16"
    CARRIAGE_RETURNS = "text whose lines end with carriage returns alone"


_NOTICES = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s*-- [^\n]* --)*\s*")
_JSON = re.compile(rb'(?:\x1e|data: |(\[\s*))?\{(\s*)"')
_JOURNAL_KEY = re.compile(rb'"(?:MESSAGE|dmesg|pri|__CURSOR|_[A-Z_]{3,})" ?:')
_OWN_RECORD = re.compile(rb'"kind": ?"(?:sample|event|alert|job|heartbeat)"')
_JOURNAL_DENIED = b"Hint: You are currently not seeing messages from"
_VERBOSE = re.compile(rb"[^\n]* \[s=\w+;i=")
_BUG_REPORT = re.compile(rb"^(?:Start of NVIDIA bug report|nvidia-bug-report\.sh Version)", re.M)
_SYSLOG_LINE = re.compile(rb"\d\d:\d\d:\d\d\S* [\w.-]+ [\w./@()-]+(?:\[\d+\])?: ")
_LOG_LINE = re.compile(
    rb"|".join(
        (
            rb"\[ *\+?\d+\.\d{6}[] ]",  # dmesg
            rb"\d,\d+,\d+,[^;\s]+;",  # /dev/kmsg
            rb"\d\d:\d\d:\d\d \d{4}(?: *<[^>\n]*>)?\]",  # dmesg -T
            rb"^\[\S+ ?\d\d \d\d:\d\d\] ",  # dmesg -H
            rb"T\d\d:\d\d:\d\d,\d{6}[+-]",  # dmesg --time-format iso
            rb"\bkernel(?:: | - - -)|\bkern *: *\w+ *: ",
            _SYSLOG_LINE.pattern,
            rb"^<\d{1,3}>[ -~]{12}",
            rb"^-- (?:No entries|Logs begin|Journal begins|Boot )",  # journalctl
            rb'"(?:__CURSOR|_TRANSPORT|MESSAGE)" ?:',
            # These are the commonest messages, for a log with no prefixes, as from dmesg -t.
            rb"NVRM: |SXid \(|\[drm[]:]|\w " + ADDRESS.encode() + rb": ",
            rb"^(?:Linux version |Command line: |usb \d|EXT4-fs|XFS \(|IPv6: |nvidia-\w+: "
            rb"|(?:amdgpu|nvidia|ACPI|audit|docker0|systemd\[1\]): )",
        )
    ),
    re.MULTILINE,
)
_CONTROLS = bytes({*range(32)} - {*b"\0\t\n\r\x1b"})


def form_of(head: bytes, pipe_to: str = "") -> LogForm:
    """Return a log's form from its first `HEAD_BYTES`, after decompression, or raise NotAKernelLog.

    `pipe_to` is the command that the error's advice should pipe a converted file into, if any.
    """
    if what := describe_binary(head, pipe_to):
        raise NotAKernelLog(what)
    if is_utf16(head):
        return LogForm.UTF_16
    if b"\n" not in head and b"\r" in head.rstrip() and not _is_binary(head):
        return LogForm.CARRIAGE_RETURNS
    if _JOURNAL_DENIED in head:
        raise NotAKernelLog(
            "what journalctl shows to a user who may not see the kernel's messages; run it as "
            "root, or in the group adm or systemd-journal"
        )
    notices = _NOTICES.match(head)
    text = head[notices.end() if notices else 0 :]
    if json := _JSON.match(text):
        if _OWN_RECORD.search(text) and not _JOURNAL_KEY.search(text):
            raise NotAKernelLog("gpustream's own records, which the `replay` source reads")
        if not _JOURNAL_KEY.search(text):
            raise NotAKernelLog("JSON, but not that of journalctl or dmesg")
        is_spread = json[1] or b"\n" in json[2] or text.startswith(b'"dmesg"', json.end() - 1)
        return LogForm.JSON if is_spread else LogForm.JSON_LINES
    if text.startswith(b"__CURSOR="):
        return LogForm.EXPORT
    if _VERBOSE.match(text):
        return LogForm.VERBOSE
    return LogForm.BUG_REPORT if _BUG_REPORT.search(text) else LogForm.TEXT


class LogEvidence:
    """This looks for one line that shows a text to be a log, within the first `most_bytes`.

    Without that check, the wrong file would pass for a log with no fault.
    """

    def __init__(self, most_bytes: int | None = 16 << 20) -> None:
        self._most_bytes = most_bytes
        self.is_found = False
        self.lines = 0
        self.lacks_the_kernel = False
        """This is true for a syslog that so far has only programs' lines, and none of the kernel's.
        """
        self._start = b""
        self._end = b""
        self._searched = 0

    def feed(self, data: bytes) -> None:
        """Search the next bytes of the text."""
        if self.lacks_the_kernel:
            self.lacks_the_kernel = b"kernel" not in self._end + data
            self._end = data[-HEAD_BYTES:]
        if self.is_found or (self._most_bytes and self._searched > self._most_bytes):
            return
        # A log that was truncated while it was being written begins with NULs.
        data = data.replace(b"\0", b"")
        self._start += data[: HEAD_BYTES - len(self._start)]
        found = _LOG_LINE.search(text := self._end + data)
        self.is_found = found is not None
        if found and _SYSLOG_LINE.fullmatch(found[0]):
            self.lacks_the_kernel = b"kernel" not in text
        self._end = (self._end + data)[-HEAD_BYTES:]
        self._searched += len(data)
        self.lines += data.count(b"\n")

    @property
    def is_binary(self) -> bool:
        """This is true if no log line was found, and the text begins like binary data."""
        return not self.is_found and _is_binary(self._start)

    def doubt(self) -> str | None:
        """Say what the file is instead, in words that can follow "FILE is", or return None."""
        text = self._start.decode(errors="replace").lstrip(BOM).strip()
        if self.is_found or not text:
            return None
        if self.is_binary:
            return "binary data"
        first = printable(shorten(text.splitlines()[0], 80))
        return f"text with no line from dmesg, journalctl or syslog; it begins with: {first}"


def _is_binary(data: bytes) -> bool:
    """Return whether over 4% are control characters. Random bytes have 10%, and text has few."""
    return len(data) - len(data.translate(None, _CONTROLS)) > len(data) / 25


def refusal(name: object, what: object) -> str:
    """Return the message for a file that is not a kernel log. `what` says what it is instead."""
    return f"{name} is not a kernel log: it is {what}"
