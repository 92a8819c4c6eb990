"""From the lines of a log to faults."""

import re
from itertools import islice

from gpustream.formats.kernel_log import prefix
from gpustream.formats.kernel_log.amd import AmdMessages
from gpustream.formats.kernel_log.fault import Fault
from gpustream.formats.kernel_log.nvidia import NvidiaMessages
from gpustream.health.meanings import Meaning
from gpustream.wording import shorten

FAULT_MARKERS = (b"NVRM:", b"SXid", b"amdgpu")
"""Every line that bears on a fault holds one of these."""
MARKERS = (*FAULT_MARKERS, b"Linux version ")
WHY_REFUSED = "a program wrote, that only quote a fault, or whose prefix is unknown, such as"

_MESSAGE = re.compile(
    r"NVRM: |(?:nvidia-nvswitch\d+: )?SXid \(|amdgpu[ :]|\[drm:[\w.]+ \[amdgpu|Linux version \d"
)
# More of it than fits in the name of a process, with which some of the kernel's lines begin.
_BANNER = re.compile(r"Linux version \d+\.\d+\S* \(\S+@\S+\)")
_BOOT = Meaning("the node has booted", "info", "info", "none")
_MOST_HOSTS = 10_000
_MOST_HOSTS_SAVED = 100

Names = dict[str, dict[str, dict[str, str]]]


class Parser:
    """A later line can add to a fault, so make records of faults once a whole batch is read."""

    def __init__(self, user_lines: bool = False) -> None:
        self._user_lines = user_lines
        self._hosts: dict[str, tuple[NvidiaMessages, AmdMessages]] = {}
        self._host = ""
        self.refused = 0
        """Lines that hold a fault but are not known to be the kernel's report of one."""
        self.first_refused = ""

    def read(self, line: bytes) -> Fault | None:
        text = prefix.plain(line)
        if not (marker := _MESSAGE.search(text)):
            return None
        before, message = prefix.split(text, marker.start())
        if not _MESSAGE.match(message) or (before.from_user and not self._user_lines):
            self._refuse(text, text[marker.start() :])
            return None
        if not text[0].isspace() or before != prefix.Prefix():  # else it continues the last line
            self._host = before.file + (before.host or "")
        if message.startswith("Linux version"):
            if before.uptime_us or not _BANNER.match(message):
                return None
            self._hosts.pop(self._host, None)
            return Fault("boot", "", {"entity": "node"}, meaning=_BOOT, prefix=before)
        nvidia, amd = self._messages(self._host)
        return (amd if message[0] in "a[" else nvidia).read(message, before)

    def names(self) -> Names:
        """What the log has said of which GPU is where. It says that only once in each boot."""
        return {
            host: {address: dict(tags) for address, tags in nvidia.gpus.items()}
            for host, (nvidia, _) in islice(reversed(self._hosts.items()), _MOST_HOSTS_SAVED)
            if nvidia.gpus
        }

    def restore(self, names: Names) -> None:
        for host, gpus in names.items():
            self._messages(host)[0].gpus.update(gpus)

    def _refuse(self, line: str, message: str) -> None:
        if "Xid (" in message or AmdMessages().read(message, prefix.Prefix()):
            self.refused += 1
            self.first_refused = self.first_refused or shorten(line, 200)

    def _messages(self, host: str) -> tuple[NvidiaMessages, AmdMessages]:
        if host not in self._hosts:
            if len(self._hosts) >= _MOST_HOSTS:
                del self._hosts[next(iter(self._hosts))]
            self._hosts[host] = NvidiaMessages(), AmdMessages()
        return self._hosts[host]
