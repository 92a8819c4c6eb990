"""Turns the arguments of a call into a vendor's C library into plain data for JSON.

A call is described twice. `asked` is what the caller passed, and identifies the call: numbers,
handles such as "handle 2", and "out" for a buffer that the library fills. `answered` is what the
buffers hold afterwards, by the position of the argument. Structs are written member by member, so
that a recording can be read by people, and outlives a change of a struct's layout.
"""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any

from gpustream.doctor.privacy import Anonymiser

FIELD_VALUES = "nvmlDeviceGetFieldValues"
GPM_METRICS = "nvmlGpmMetricsGet"
FIELD_VALUE = struct.Struct("=II16xIIQ")
"""An nvmlFieldValue_t: the id, the scope, the value's type, the return code and the value."""

_NARROW_TYPES = {1: 2**32 - 1, 5: 2**32 - 1, 6: 2**16 - 1}
# The positions of arguments that differ from run to run and do not select the answer.
_INCIDENTAL = {
    "nvmlDeviceGetProcessUtilization": 3,
    "nvmlEventSetWait_v2": 2,
    "nvmlGpmSampleFree": 0,
    "amdsmi_get_gpu_event_notification": 0,
    "amdsmi_get_gpu_compute_partition": 2,
    "amdsmi_get_gpu_memory_partition": 2,
}


class Describer:
    def __init__(self) -> None:
        self.handles: dict[int, str] = {}
        """The name of each handle, by its address."""
        self.anonymiser = Anonymiser()
        self._sampled: dict[int, list[Any]] = {}
        """The GPU or MIG instance whose profiling sample each buffer holds."""

    def asked(self, function: str, arguments: Sequence[Any], buffers: dict[int, Any]) -> list[Any]:
        if function == FIELD_VALUES:
            entries = field_values(buffers[2], arguments[1])
            return [self._by_value(arguments[0]), [f"{one[0]}/{one[1]}" for one in entries]]
        if function == GPM_METRICS:
            request = buffers[0]
            metrics = [str(one.metricId) for one in request.metrics[: request.numMetrics]]
            return [*self._sampled.get(_address(request.sample2), []), metrics]
        if function in ("nvmlGpmSampleGet", "nvmlGpmMigSampleGet"):
            owner = self._sampled[_address(arguments[-1])] = [*map(self._by_value, arguments[:-1])]
            return owner
        return [
            self._input(function, buffers[at]) if at in buffers else self._by_value(argument)
            for at, argument in enumerate(arguments)
            if at != _INCIDENTAL.get(function)
        ]

    def answered(self, function: str, arguments: Sequence[Any], buffers: dict[int, Any]) -> Any:
        if function == FIELD_VALUES:
            return {
                f"{id_}/{scope}": {"code": code}
                | ({} if code else {"type": kind, "bits": bits & _NARROW_TYPES.get(kind, bits)})
                for id_, scope, kind, code, bits in field_values(buffers[2], arguments[1])
            }
        if function == GPM_METRICS:
            return {
                str(one.metricId): {"code": one.nvmlReturn, "value": self._plain(one.value, "", "")}
                for one in buffers[0].metrics[: buffers[0].numMetrics]
            }
        if function == "nvmlGpmSampleAlloc":
            return {}
        return {str(at): self._plain(buffer, function, "") for at, buffer in buffers.items()}

    def _by_value(self, argument: Any) -> Any:
        if isinstance(argument, bytes):
            return "text"
        return self._plain(argument, "", "")

    def _input(self, function: str, buffer: Any) -> Any:
        """One of NVML's structs can carry a version or a selector into the call."""
        is_struct = isinstance(buffer, ctypes.Structure)
        if is_struct and function.startswith("nvml") and any(bytes(buffer)):
            members = self._plain(buffer, function, "").items()
            return {name: value for name, value in members if value and type(value) is int}
        return "out"

    def _plain(self, value: Any, function: str, member: str) -> Any:
        if is_handle(type(value)):
            address = _address(value)
            name = f"handle {len(self.handles) + 1}"
            return self.handles.setdefault(address, name) if address else None
        if isinstance(value, ctypes.Array):
            return self._array(value, function, member)
        if isinstance(value, ctypes.Structure):
            return {
                name: self._plain(member_of(value, name, kind), function, name)
                for name, kind, *_ in value._fields_
                if not name.startswith("PADDING") and not _is_spare(name, kind)
            }
        if isinstance(value, ctypes.Union) and ctypes.sizeof(value) <= 8:
            value = int.from_bytes(bytes(value), "little")
        elif isinstance(value, ctypes._SimpleCData) and not isinstance(value, ctypes.c_char_p):
            value = value.value
        if isinstance(value, bytes):  # It is a single char, which NVML uses as a number.
            value = int.from_bytes(value, "little")
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if isinstance(value, int):
            return self.anonymiser.number(function, member, int(value))
        return None

    def _array(self, array: Any, function: str, member: str) -> Any:
        data = bytes(array)
        if array._type_ is ctypes.c_char:
            text = data.partition(b"\0")[0].decode(errors="replace")
            return self.anonymiser.text(function, member, text)
        if ctypes.sizeof(array._type_) == 1:
            return list(self.anonymiser.binary(data).rstrip(b"\0"))
        size = ctypes.sizeof(array._type_)
        used = math.ceil(len(data.rstrip(b"\0")) / size)
        items = (array._type_.from_buffer(array, at * size) for at in range(used))
        return [self._plain(item, function, member) for item in items]


def buffers_of(arguments: Sequence[Any], types: Sequence[Any] | None) -> dict[int, Any]:
    """The objects that the library can write to, by the position of their argument."""
    buffers = {}
    for at, argument in enumerate(arguments):
        # Where a function declares a pointer, ctypes passes a plain object by reference.
        declared: Any = types[at] if types and at < len(types) else type(None)
        if hasattr(argument, "_obj"):
            buffers[at] = argument._obj
        elif isinstance(argument, ctypes._Pointer):
            if argument and not is_handle(type(argument)):
                buffers[at] = argument.contents
        elif isinstance(argument, ctypes.Array) or (
            issubclass(declared, ctypes._Pointer) and isinstance(argument, declared._type_)
        ):
            buffers[at] = argument
    return buffers


def member_of(value: Any, name: str, kind: Any) -> Any:
    """ctypes would turn text and handles into Python objects, and so hide what they are."""
    if issubclass(kind, ctypes.Array | ctypes.c_char_p) or is_handle(kind):
        return kind.from_buffer(value, getattr(type(value), name).offset)
    return ctypes.Structure.__getattribute__(value, name)


def is_handle(kind: Any) -> bool:
    is_pointer = issubclass(kind, ctypes._Pointer)
    return kind is ctypes.c_void_p or (is_pointer and not ctypes.sizeof(kind._type_))


def field_values(buffer: Any, count: Any) -> list[tuple[int, ...]]:
    size = getattr(count, "value", count) * FIELD_VALUE.size
    return list(FIELD_VALUE.iter_unpack(bytes(buffer)[:size]))


def _is_spare(name: str, kind: Any) -> bool:
    """Padding can hold anything, but NVML's `reserved` memory is a number with a meaning."""
    return name.startswith("reserved") and issubclass(kind, ctypes.Array)


def _address(handle: Any) -> int:
    return int.from_bytes(bytes(handle), "little")
