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
"""This is the layout of `nvmlFieldValue_t`: the id, scope, value type, return code and value."""

# These value types fill only part of the union, and the mask clears whatever is in the rest.
_NARROW_TYPES = {1: 2**32 - 1, 5: 2**32 - 1, 6: 2**16 - 1}
# The argument at this position differs from run to run and does not select the answer, so it is
# not part of the call's identity.
_INCIDENTAL = {
    "nvmlDeviceGetProcessUtilization": 3,
    "nvmlEventSetWait_v2": 2,
    "nvmlGpmSampleFree": 0,
    "amdsmi_get_gpu_event_notification": 0,
    "amdsmi_get_gpu_compute_partition": 2,
    "amdsmi_get_gpu_memory_partition": 2,
}


class CallDescriber:
    """This describes calls as plain data, with stable names for handles and with no identifiers."""

    def __init__(self) -> None:
        self.handles: dict[int, str] = {}
        """This maps each handle's address to its name, such as "handle 2"."""
        self.anonymiser = Anonymiser()
        self._sampled: dict[int, list[Any]] = {}
        """This maps each profiling sample's buffer to the GPU or MIG instance that it was taken
        from."""

    def asked(self, function: str, arguments: Sequence[Any], buffers: dict[int, Any]) -> list[Any]:
        """Return the arguments that identify a call, as they are before it is made."""
        if function == FIELD_VALUES:
            entries = field_values(buffers[2], arguments[1])
            return [self._by_value(arguments[0]), [f"{id_}/{scope}" for id_, scope, *_ in entries]]
        if function == GPM_METRICS:
            request = buffers[0]
            metrics = [str(metric.metricId) for metric in request.metrics[: request.numMetrics]]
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
        """Return what the library has written into a call's buffers."""
        if function == FIELD_VALUES:
            return {
                f"{id_}/{scope}": {"code": code}
                | ({} if code else {"type": kind, "bits": bits & _NARROW_TYPES.get(kind, bits)})
                for id_, scope, kind, code, bits in field_values(buffers[2], arguments[1])
            }
        if function == GPM_METRICS:
            return {
                str(metric.metricId): {
                    "code": metric.nvmlReturn,
                    "value": self._plain(metric.value, "", ""),
                }
                for metric in buffers[0].metrics[: buffers[0].numMetrics]
            }
        if function == "nvmlGpmSampleAlloc":
            return {}
        return {str(at): self._plain(buffer, function, "") for at, buffer in buffers.items()}

    def _by_value(self, argument: Any) -> Any:
        """Describe an argument that is passed by value. A text's content is left out."""
        if isinstance(argument, bytes):
            return "text"
        return self._plain(argument, "", "")

    def _input(self, function: str, buffer: Any) -> Any:
        """Describe a buffer before the call, which is as "out" unless it carries input.

        One of NVML's structs can carry a version or a selector into the call.
        """
        is_struct = isinstance(buffer, ctypes.Structure)
        if is_struct and function.startswith("nvml") and any(bytes(buffer)):
            members = self._plain(buffer, function, "").items()
            return {name: value for name, value in members if value and type(value) is int}
        return "out"

    def _plain(self, value: Any, function: str, member: str) -> Any:
        """Convert a ctypes value into plain data, and replace any identifiers in it."""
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
        """Convert a ctypes array into a text or a list, without its unused end."""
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
    """Return the objects that the library can write to, by the position of their argument."""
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
    """Return a struct's member, keeping texts, arrays and handles as ctypes objects.

    Ordinary access would turn those into Python objects, and so hide what they are.
    """
    if issubclass(kind, ctypes.Array | ctypes.c_char_p) or is_handle(kind):
        return kind.from_buffer(value, getattr(type(value), name).offset)
    return ctypes.Structure.__getattribute__(value, name)


def is_handle(kind: Any) -> bool:
    """Return whether a ctypes type is an opaque pointer, such as a device's handle."""
    is_pointer = issubclass(kind, ctypes._Pointer)
    return kind is ctypes.c_void_p or (is_pointer and not ctypes.sizeof(kind._type_))


def field_values(buffer: Any, count: Any) -> list[tuple[int, ...]]:
    """Unpack the first `count` entries of an array of `nvmlFieldValue_t`."""
    size = getattr(count, "value", count) * FIELD_VALUE.size
    return list(FIELD_VALUE.iter_unpack(bytes(buffer)[:size]))


def _is_spare(name: str, kind: Any) -> bool:
    """Return whether a struct's member is padding, which can hold anything.

    Only arrays count, since NVML's `reserved` memory is a number that has a meaning.
    """
    return name.startswith("reserved") and issubclass(kind, ctypes.Array)


def _address(handle: Any) -> int:
    """Return the address that a handle holds."""
    return int.from_bytes(bytes(handle), "little")
