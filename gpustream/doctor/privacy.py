"""Keeps whatever could identify a machine or a person out of a recording.

Text is replaced unless it is known to be harmless, so a call that is added to a driver later leaks
nothing. Equal values get equal replacements, and blank values are kept, because the drivers'
behaviour depends on both.
"""

import re

_HARMLESS_FUNCTIONS = re.compile(
    r"nvmlDeviceGetName|nvml\w+Version|amdsmi_get_gpu_(compute|memory)_partition"
)
_HARMLESS_MEMBERS = (
    *("busId", "busIdLegacy", "market_name", "vendor_name", "version", "part_number"),
    *("build_date", "driver_name", "driver_version", "driver_date"),
)
IDENTIFYING = re.compile(r"serial|uuid|guid|pdi|unique|hive|cluster|clique|host_?id|^pid$", re.I)
"""This pattern matches the names of functions, struct members and files that hold an identifier."""

_UUID = re.compile(r"(GPU-|MIG-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_BLANK = re.compile(r"\s*(N/A|(0x)?(0*|[fF]*))\s*")
# No real process has such an id, so a replay finds nothing about it in /proc.
_FIRST_NUMBER = 5_000_000


class Anonymiser:
    """This replaces identifiers with running numbers, and gives equal values the same number."""

    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def text(self, function: str, member: str, text: str) -> str:
        """Return a replacement for a text from the library, or the text itself if it is harmless.

        `member` is the name of the struct member that holds the text, or is empty if there is none.
        """
        if member in _HARMLESS_MEMBERS or (not member and _HARMLESS_FUNCTIONS.fullmatch(function)):
            # For the kernel's own amdgpu, the version is /proc/version, which goes on to name
            # the user and the host that built the kernel.
            return re.sub(r"\s*\([^(]*@.*", "", text, flags=re.DOTALL)
        if _BLANK.fullmatch(text):
            return text
        if uuid := _UUID.fullmatch(text):
            return f"{uuid[1] or ''}00000000-0000-0000-0000-{self._number_of(text):012d}"
        return f"{self._number_of(text):012d}"

    def number(self, function: str, member: str, number: int) -> int:
        """Return a replacement for a number that is an identifier, and any other number
        unchanged."""
        is_blank = number in (0, 2**32 - 1, 2**64 - 1)
        # Beside its text, a function such as amdsmi_get_gpu_device_uuid gives only a length.
        is_identifier = IDENTIFYING.search(member) if member else number > 256
        if is_blank or not is_identifier or not IDENTIFYING.search(member or function):
            return number
        return _FIRST_NUMBER + self._number_of(number)

    def binary(self, data: bytes) -> bytes:
        """Return a replacement for an array of bytes, unless it is blank.

        The libraries use such arrays for cluster UUIDs, GUIDs and chassis serials.
        """
        if not data.strip(b"\0") or not data.strip(b"\xff"):
            return data
        return self._number_of(data).to_bytes(8, "little")[: len(data)]

    def _number_of(self, value: object) -> int:
        """Return this value's running number, giving it the next one if the value is new."""
        return self._numbers.setdefault(value, len(self._numbers) + 1)
