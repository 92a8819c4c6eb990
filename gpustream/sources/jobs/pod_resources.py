"""Decodes the kubelet's answer to `v1.PodResourcesLister/List`.

Only a dozen fields are needed, which does not justify loading protobuf's runtime on every
node. The numbers below are the field numbers in the kubelet's `api.proto`.
"""

from collections.abc import Iterator
from typing import NamedTuple

_FIXED_SIZES = {1: 8, 5: 4}
"""This maps protobuf's fixed-width wire types to their sizes in bytes."""


class Grant(NamedTuple):
    """This says that the kubelet has given one device to one container."""

    namespace: str
    pod: str
    container: str
    resource: str
    device: str


class DraDevice(NamedTuple):
    """This names a device of Dynamic Resource Allocation, as its driver does."""

    driver: str
    pool: str
    name: str


def claims(answer: bytes) -> Iterator[tuple[tuple[str, str, str], DraDevice]]:
    """Yield each device that a container has through DRA, after the container's namespace, pod
    and name. Raise ValueError if the answer is malformed."""
    for pod in _fields(answer, 1):
        for container in _fields(pod, 3):
            for claim in _fields(container, 5):
                names = _text(pod, 2), _text(pod, 1), _text(container, 1)
                for device in _fields(claim, 4):
                    yield names, DraDevice(_text(device, 2), _text(device, 3), _text(device, 4))


def grants(answer: bytes) -> Iterator[Grant]:
    """Yield every device of every container in the answer. Raise ValueError if it is malformed."""
    for pod in _fields(answer, 1):
        # Each name is looked up once. A plugin that shares out memory lists a device for each MiB.
        pod_names = _text(pod, 2), _text(pod, 1)
        for container in _fields(pod, 3):
            names = *pod_names, _text(container, 1)
            for devices in _fields(container, 2):
                resource = _text(devices, 1)
                for device in _fields(devices, 2):
                    yield Grant(*names, resource, device.decode(errors="replace"))


def pod_names(answer: bytes) -> list[str]:
    """Return the name of every pod, with or without devices. Raise ValueError if malformed."""
    return [_text(pod, 1) for pod in _fields(answer, 1)]


def _text(message: bytes, number: int) -> str:
    """Return a string field of a message. As in protobuf, the last one wins and the default is
    empty.
    """
    return [b"", *_fields(message, number)][-1].decode(errors="replace")


def _fields(message: bytes, number: int) -> Iterator[bytes]:
    """Yield the bytes of each string or nested message that has this field number."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 in _FIXED_SIZES:
            size = _FIXED_SIZES[key & 7]
        elif key & 7 in (0, 2):
            value, at = _varint(message, at)
            size = value if key & 7 else 0
        else:
            raise ValueError("it is not protobuf")
        if at + size > len(message):
            raise ValueError("it is cut short")
        if key == number << 3 | 2:
            yield message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """Return the variable-length integer at an offset, and the offset that follows it."""
    value = 0
    for place, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise ValueError("it is cut short")
