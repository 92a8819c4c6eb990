"""Messages between the agent and a driver process: marshalled tuples behind a length.

    to the child     (driver name, options), then each new plan: (Requests, GPUs to listen to)
    from the child   ("opened", GPUs, those unattached, versions, other fields), at first and when
                     a GPU has been attached late; ("readings", [Reading]); ("stale",);
                     ("event", *DriverEvent); ("missed", [Missed]);
                     ("times", ReadTimes); ("lost", GPUs, how many there should be), when that
                     changes; ("call", GPU, whether it begins), after a crash; and, as its
                     last word, ("failed", why) or ("absent", why)

A GPU goes by its position in the driver's list; past the end are those that have gone.
An empty list of readings is a sign of life. Both ends are the same program on the same
interpreter, which is what makes marshal safe here.
"""

import marshal
import struct
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpustream.drivers.protocol import Tags, Values
from gpustream.drivers.schedule import PollRequest

_LENGTH = struct.Struct("=I")

ReadTimes = dict[str, tuple[float, float]]
"""By field: the seconds spent reading it, and those of its latest read of every GPU."""


class Reading(NamedTuple):
    gpu: int
    requests: list[int]
    time_us: int
    values: Values | None
    """Empty, with a `problem`, when the GPU is down.

    None from a driver that has a history: the samples are among `parts`, and a `problem` is its
    verdict on the GPU rather than a failure to get one.
    """
    problem: str = ""
    statuses: dict[str, str] | None = None
    """The fields whose status has changed: "ok", or a Status's value."""
    seconds: float = 0.0
    parts: Sequence[tuple[Tags, Values, int]] = ()


class Missed(NamedTuple):
    """Polls that were due and not made, because the driver, the process or the agent was slow."""

    gpu: int
    request: int
    polls: int


def down(gpu: int, requests: Iterable[PollRequest], problem: str) -> Reading:
    return Reading(gpu, [request.id for request in requests], time.time_ns() // 1000, {}, problem)


def frame(message: Any) -> bytes:
    body = marshal.dumps(message)
    return _LENGTH.pack(len(body)) + body


def joined(messages: list[Any]) -> list[Any]:
    """Make one message of each run of readings, which then cost the agent less."""
    result = messages[:1]
    for message in messages[1:]:
        if message[0] == "readings" == result[-1][0]:
            result[-1][1].extend(message[1])
        else:
            result.append(message)
    return result


class Unframer:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(marshal.loads(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
