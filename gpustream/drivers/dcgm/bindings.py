"""Finds DCGM's own Python modules, and makes one connection with them."""

import contextlib
import ctypes
import os
import sys
import uuid
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from gpustream.drivers.protocol import Status
from gpustream.errors import DriverAbsent, DriverUnavailable, describe

FOLDERS = (
    "/usr/share/datacenter-gpu-manager-4/bindings/python3",
    "/usr/local/dcgm/bindings/python3",
)
GPU, SWITCH, INSTANCE, COMPUTE_INSTANCE, LINK = 1, 3, 4, 5, 6

_EMPTY_GROUP = 1
_NO_LIBRARY = -25
_DISCONNECTED = (-11, -21)  # a timeout too: what the engine made of that request is unknown
_STATUSES = {
    **dict.fromkeys((-1, -6, -13, -20, -22, -33, -36), Status.UNSUPPORTED),
    **dict.fromkeys((-17, -29), Status.DENIED),
    **dict.fromkeys((-14, -16), Status.WAITING),
}
_BLANKS: dict[float, Status] = {1: Status.UNSUPPORTED, 2: Status.UNSUPPORTED, 3: Status.DENIED}
_BLANK_TEXTS = {"<<<NOT_FOUND>>>": 1, "<<<NOT_SUPPORTED>>>": 2, "<<<NOT_PERM>>>": 3}
_BLANK_32, _BLANK_64, _BLANK_DOUBLE = 0x7FFFFFF0, 0x7FFFFFFFFFFFFFF0, 2.0**47

Entity = tuple[int, int]
"""Its kind and its id."""


class Value(NamedTuple):
    entity: Entity
    field: int
    time_us: int
    value: int | float | str | Status


class Disconnected(DriverUnavailable):
    """Everything that was made on this connection has gone with it."""


class Refused(Exception):
    def __init__(self, status: Status) -> None:
        self.status = status


class Connection:
    def __init__(self, address: str, folder: str | None) -> None:
        self.address = address
        self.structs, self._agent, self._fields = _import(folder)
        self.most_entities: int = getattr(self.structs, "DCGM_GROUP_MAX_ENTITIES_V2", 64)
        try:
            self.structs._dcgmInit()
            self._agent.dcgmInit()
            settings = self.structs.c_dcgmConnectV2Params_v2()
            # The engine then drops our groups and watches itself, however this process ends.
            settings.persistAfterDisconnect, settings.timeoutMs = 0, 3000
            settings.addressIsUnixSocket = address.startswith("/")
            self._handle = self._agent.dcgmConnect_v2(address, settings)
        except self.structs.DCGMError as error:
            if error.value == _NO_LIBRARY:
                raise DriverAbsent("libdcgm was not found, though its bindings were") from None
            raise DriverUnavailable(
                f"no host engine of this DCGM's version answers at {address}; "
                f"is nv-hostengine running? ({error})"
            ) from None

    def versions(self) -> str:
        return f"host engine at {self.address}, bindings in {Path(self._agent.__file__).parent}"

    def field_ids(self) -> dict[str, int]:
        """By name in lower case. Where a field has been renamed, its classic name is first."""
        module = vars(self._fields)
        renamed = module.get("_DEPRECATED_ALIASES", {})
        ids = {old: module.get(new) for old, new in renamed.items()} | module
        return {
            name.lower(): number
            for name, number in ids.items()
            if name.startswith("DCGM_FI_") and type(number) is int
            if not name.startswith(("DCGM_FI_FIRST_", "DCGM_FI_LAST_", "DCGM_FI_MAX_"))
        }

    def call(self, name: str, *arguments: object) -> Any:
        """Raises Refused or Disconnected."""
        try:
            return getattr(self._agent, "dcgm" + name)(self._handle, *arguments)
        except self.structs.DCGMError as error:
            if error.value in _DISCONNECTED:
                raise Disconnected(f"the host engine at {self.address} has gone: {error}") from None
            raise Refused(_STATUSES.get(error.value, Status.FAILED)) from None

    def group(self, entities: Sequence[Entity], undo: contextlib.ExitStack) -> Any:
        group = self.call("GroupCreate", _EMPTY_GROUP, _unique_name())
        undo.callback(self._quietly, "GroupDestroy", group)
        for entity in entities:
            self.call("GroupAddEntity", group, *entity)
        return group

    def watch(
        self, group: Any, ids: Sequence[int], seconds: float, undo: contextlib.ExitStack
    ) -> Any:
        fields = self.call("FieldGroupCreate", list(ids), _unique_name())
        undo.callback(self._quietly, "FieldGroupDestroy", fields)
        self.renew(group, fields, seconds)
        undo.callback(self._quietly, "UnwatchFields", group, fields)
        return fields

    def renew(self, group: Any, fields: Any, seconds: float) -> None:
        # Up to 4.1.0 the shortest history that any client asks for is what all of them get.
        self.call("WatchFields", group, fields, round(seconds * 1e6), max(600, 3 * seconds), 0)

    def since(self, group: Any, fields: Any, cursor: int) -> tuple[list[Value], int]:
        found: list[Value] = []

        def take(kind: int, number: int, values: Any, count: int, _: object) -> int:
            found.extend(_copy((kind, number), values[at]) for at in range(count))
            return 0

        callback: Callable[..., int] = self._agent.dcgmFieldValueEntityEnumeration_f(take)
        return found, self.call("GetValuesSince_v2", group, fields, cursor, callback, None)

    def latest(self, entity: Entity, ids: Sequence[int]) -> list[Value]:
        return [_copy(entity, one) for one in self.call("EntityGetLatestValues", *entity, ids)]

    def live(self, entity: Entity, ids: Sequence[int]) -> list[int | float | str | Status]:
        """Read now, with no watch. Not of a switch."""
        pair = self.structs.c_dcgmGroupEntityPair_t()
        pair.entityGroupId, pair.entityId = entity
        try:
            found = self.call("EntitiesGetLatestValues", [pair], ids, 1)
        except Refused as refusal:
            return [refusal.status] * len(ids)
        return [_copy(entity, one).value for one in found]

    def link_index_bits(self) -> int:
        """How a link's id is packed: its parent's kind in 8 bits, these, and its parent's id."""
        link = self.structs.c_dcgm_link_t
        members = dict(vars(link).get("_fields_") or link._fields)
        return 8 * ctypes.sizeof(members["index"])

    def close(self) -> None:
        self._quietly("Disconnect")

    def _quietly(self, name: str, *arguments: object) -> None:
        with contextlib.suppress(Refused, Disconnected):
            self.call(name, *arguments)


def _unique_name() -> str:
    """Names are shared with every other client, which in a container may have our pid."""
    return f"gpustream-{os.getpid()}-{uuid.uuid4().hex[:12]}"


def _import(folder: str | None) -> list[Any]:
    folders = [folder] if folder else [*FOLDERS, *sys.path]
    found = next((one for one in folders if Path(one, "dcgm_agent.py").is_file()), None)
    if not found:
        raise DriverAbsent(
            f"DCGM's Python bindings are not in {folder or ' or '.join(FOLDERS)} "
            "(they come with datacenter-gpu-manager; `bindings` names another folder)"
        )
    sys.path.insert(0, found)
    try:
        return [import_module(f"dcgm_{name}") for name in ("structs", "agent", "fields")]
    except Exception as error:
        raise DriverUnavailable(
            f"the bindings in {found} did not load: {describe(error)}"
        ) from None


def _copy(entity: Entity, raw: Any) -> Value:
    value = _STATUSES.get(raw.status, Status.FAILED) if raw.status else _unless_blank(raw)
    return Value(entity, raw.fieldId, raw.ts, value)


def _unless_blank(raw: Any) -> int | float | str | Status:
    kind = chr(raw.fieldType & 0xFF)
    if kind in "it":
        number: int = raw.value.i64
        # Some 32-bit blanks are stored unconverted.
        past = number - (_BLANK_64 if number >= _BLANK_64 else _BLANK_32)
        return _BLANKS.get(past, Status.FAILED) if 0 <= past < 4 or number >= _BLANK_64 else number
    if kind == "d":
        real: float = raw.value.dbl
        return (
            real if abs(real) < _BLANK_DOUBLE else _BLANKS.get(real - _BLANK_DOUBLE, Status.FAILED)
        )
    if kind == "s":
        text = ctypes.string_at(ctypes.addressof(raw.value), 256).partition(b"\0")[0]
        if (own := text.decode(errors="backslashreplace").strip()).startswith("<<<") or not own:
            return _BLANKS.get(_BLANK_TEXTS.get(own, 0), Status.FAILED)
        return own
    return Status.UNSUPPORTED  # a struct
