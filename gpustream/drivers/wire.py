"""Encodes the messages between the agent and a driver process.

Each message is a marshalled tuple, preceded by its length. Both ends are the same program on the
same interpreter, which is what makes marshal safe here.

The agent first sends `(driver name, options)`. Whenever the watches change, it sends a *plan*:
`(poll requests, GPUs whose events are wanted)`. The child sends these:

| Message | When |
|---|---|
| `("opened", GPUs, unattached GPUs, versions, other fields)` | First, and after a late attach |
| `("readings", [Reading])` | After a round of polls. An empty list is a heartbeat |
| `("event", *DriverEvent)` | The library has reported a fault |
| `("missed", [Missed])` | Polls were due, but were not made |
| `("times", ReadTimes)` | About every two seconds, with readings |
| `("lost", GPUs, how many there should be)` | The set of unreadable GPUs has changed |
| `("stale",)` | The hardware has changed in a way that only a new process would see |
| `("call", GPU, whether it begins)` | Around each call, if an earlier process has crashed |
| `("failed", why)` or `("absent", why)` | Last, before the child exits |

A GPU is named by its position in the driver's list. A position past the end of that list stands for
a GPU that the agent knew earlier, and that the driver no longer lists.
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
"""This maps a field to the total seconds spent reading it, and to the seconds that its latest read
took, summed over all GPUs."""


class Reading(NamedTuple):
    """This is the result of one poll of one GPU, for the requests whose ids are in `requests`."""

    gpu: int
    requests: list[int]
    time_us: int
    values: Values | None
    """This is empty if the GPU is down, and `problem` then says why. It is None if the driver has a
    history: the samples are then in `parts`, and a `problem` is the driver's finding that the GPU
    is down, rather than a failure to find out."""
    problem: str = ""
    statuses: dict[str, str] | None = None
    """This holds the fields whose status has changed, each with "ok" or the value of a `Status`."""
    seconds: float = 0.0
    parts: Sequence[tuple[Tags, Values, int]] = ()


class Missed(NamedTuple):
    """This counts the polls that were due but not made, because the driver, its process or the
    agent was slow.
    """

    gpu: int
    request: int
    polls: int


def down_reading(gpu: int, requests: Iterable[PollRequest], problem: str) -> Reading:
    """Return a reading that answers these requests by saying that the GPU is down, and why."""
    return Reading(gpu, [request.id for request in requests], time.time_ns() // 1000, {}, problem)


def frame(message: Any) -> bytes:
    """Return the bytes of a message, preceded by their length."""
    body = marshal.dumps(message)
    return _LENGTH.pack(len(body)) + body


def merge_readings(messages: list[Any]) -> list[Any]:
    """Merge consecutive `readings` messages into one, which costs the agent less to handle."""
    result = messages[:1]
    for message in messages[1:]:
        if message[0] == "readings" == result[-1][0]:
            result[-1][1].extend(message[1])
        else:
            result.append(message)
    return result


class Unframer:
    """This splits a stream of bytes back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Add `data` to the stream, and return the messages that it completes."""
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
