"""Finds DCGM's own Python modules, and connects to a host engine with them."""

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
# A timeout counts as a lost connection, since it is unknown whether the request took effect.
_DISCONNECTED = (-11, -21)
_STATUSES = {
    **dict.fromkeys((-1, -6, -13, -20, -22, -33, -36), Status.UNSUPPORTED),
    **dict.fromkeys((-17, -29), Status.DENIED),
    **dict.fromkeys((-14, -16), Status.WAITING),
}
_BLANKS: dict[float, Status] = {1: Status.UNSUPPORTED, 2: Status.UNSUPPORTED, 3: Status.DENIED}
_BLANK_TEXTS = {"<<<NOT_FOUND>>>": 1, "<<<NOT_SUPPORTED>>>": 2, "<<<NOT_PERM>>>": 3}
_BLANK_32, _BLANK_64, _BLANK_DOUBLE = 0x7FFFFFF0, 0x7FFFFFFFFFFFFFF0, 2.0**47

EntityId = tuple[int, int]
"""DCGM identifies an entity by its kind, such as GPU or SWITCH, and a number."""


class DcgmValue(NamedTuple):
    """This is one timestamped value of a field of an entity, or the reason why there is none."""

    entity: EntityId
    field: int
    time_us: int
    value: int | float | str | Status


class DcgmDisconnected(DriverUnavailable):
    """The connection has been lost, and with it every group and watch that it had created."""


class DcgmRefused(Exception):
    """The host engine has refused one call. `status` says why, and the connection still works."""

    def __init__(self, status: Status) -> None:
        self.status = status


class DcgmConnection:
    """This is a connection to a host engine. `folder`, if given, is where the bindings are."""

    def __init__(self, address: str, folder: str | None) -> None:
        self.address = address
        self.structs, self._agent, self._fields = _import(folder)
        self.most_entities: int = getattr(self.structs, "DCGM_GROUP_MAX_ENTITIES_V2", 64)
        try:
            self.structs._dcgmInit()
            self._agent.dcgmInit()
            settings = self.structs.c_dcgmConnectV2Params_v2()
            # The host engine then drops our groups and watches itself, however this process ends.
            settings.persistAfterDisconnect, settings.timeoutMs = 0, 3000
            settings.addressIsUnixSocket = address.startswith("/")
            self._handle = self._agent.dcgmConnect_v2(address, settings)
        except self.structs.DCGMError as error:
            if error.value == _NO_LIBRARY:
                raise DriverAbsent(
                    "DCGM's Python bindings were found, but its library libdcgm was not"
                ) from None
            raise DriverUnavailable(
                f"no host engine of this DCGM's version answers at {address}; "
                f"is nv-hostengine running? ({error})"
            ) from None

    def versions(self) -> str:
        """Return a description of the host engine and the bindings, for the log."""
        return f"host engine at {self.address}, bindings in {Path(self._agent.__file__).parent}"

    def field_ids(self) -> dict[str, int]:
        """Return DCGM's field ids by lower-case name. A renamed field's old name comes first."""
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
        """Call the bindings' function `dcgm<name>`. A failure raises Refused or Disconnected."""
        try:
            return getattr(self._agent, "dcgm" + name)(self._handle, *arguments)
        except self.structs.DCGMError as error:
            if error.value in _DISCONNECTED:
                raise DcgmDisconnected(
                    f"lost the connection to the host engine at {self.address}: {error}"
                ) from None
            raise DcgmRefused(_STATUSES.get(error.value, Status.FAILED)) from None

    def group(self, entities: Sequence[EntityId], undo: contextlib.ExitStack) -> Any:
        """Create a group of these entities, which is destroyed when `undo` is closed."""
        group = self.call("GroupCreate", _EMPTY_GROUP, _unique_name())
        undo.callback(self._quietly, "GroupDestroy", group)
        for entity in entities:
            self.call("GroupAddEntity", group, *entity)
        return group

    def watch(
        self, group: Any, ids: Sequence[int], seconds: float, undo: contextlib.ExitStack
    ) -> Any:
        """Watch these field ids of a group until `undo` is closed, and return their field group."""
        fields = self.call("FieldGroupCreate", list(ids), _unique_name())
        undo.callback(self._quietly, "FieldGroupDestroy", fields)
        self.renew(group, fields, seconds)
        undo.callback(self._quietly, "UnwatchFields", group, fields)
        return fields

    def renew(self, group: Any, fields: Any, seconds: float) -> None:
        """Ask the host engine to read a group's fields every `seconds`. This is safe to repeat."""
        # Up to DCGM 4.1.0, every client gets the shortest history that any client asks for. So a
        # long one is asked for here, to avoid cutting short that of others.
        self.call("WatchFields", group, fields, round(seconds * 1e6), max(600, 3 * seconds), 0)

    def since(self, group: Any, fields: Any, cursor: int) -> tuple[list[DcgmValue], int]:
        """Return the values stored since the time `cursor`, and the cursor for the next call."""
        found: list[DcgmValue] = []

        def take(kind: int, number: int, values: Any, count: int, _: object) -> int:
            found.extend(_copy_value((kind, number), values[at]) for at in range(count))
            return 0

        callback: Callable[..., int] = self._agent.dcgmFieldValueEntityEnumeration_f(take)
        return found, self.call("GetValuesSince_v2", group, fields, cursor, callback, None)

    def latest(self, entity: EntityId, ids: Sequence[int]) -> list[DcgmValue]:
        """Return the latest stored value of each of these fields of an entity."""
        return [
            _copy_value(entity, raw) for raw in self.call("EntityGetLatestValues", *entity, ids)
        ]

    def live(self, entity: EntityId, ids: Sequence[int]) -> list[int | float | str | Status]:
        """Read these fields of an entity now, with no watch. This does not work for a switch."""
        pair = self.structs.c_dcgmGroupEntityPair_t()
        pair.entityGroupId, pair.entityId = entity
        try:
            found = self.call("EntitiesGetLatestValues", [pair], ids, 1)
        except DcgmRefused as refusal:
            return [refusal.status] * len(ids)
        return [_copy_value(entity, raw).value for raw in found]

    def link_index_bits(self) -> int:
        """Return how many bits of a link's id hold its index, which depends on DCGM's version.

        The id packs the kind of the link's parent in 8 bits, then the index, then the parent's id.
        """
        link = self.structs.c_dcgm_link_t
        members = dict(vars(link).get("_fields_") or link._fields)
        return 8 * ctypes.sizeof(members["index"])

    def close(self) -> None:
        """Disconnect from the host engine."""
        self._quietly("Disconnect")

    def _quietly(self, name: str, *arguments: object) -> None:
        """Make a call that cleans up, and ignore its failure."""
        with contextlib.suppress(DcgmRefused, DcgmDisconnected):
            self.call(name, *arguments)


def _unique_name() -> str:
    """Return a name for a group. The pid is not enough, as a client in a container may share it."""
    return f"gpustream-{os.getpid()}-{uuid.uuid4().hex[:12]}"


def _import(folder: str | None) -> list[Any]:
    """Import DCGM's `structs`, `agent` and `fields` modules, from `folder` or the usual places."""
    folders = [folder] if folder else [*FOLDERS, *sys.path]
    found = next(
        (candidate for candidate in folders if Path(candidate, "dcgm_agent.py").is_file()), None
    )
    if not found:
        raise DriverAbsent(
            f"DCGM's Python bindings are not in {folder or ' or '.join(FOLDERS)} "
            "(install datacenter-gpu-manager, or set `bindings` to their folder)"
        )
    sys.path.insert(0, found)
    try:
        return [import_module(f"dcgm_{name}") for name in ("structs", "agent", "fields")]
    except Exception as error:
        raise DriverUnavailable(
            f"the bindings in {found} did not load: {describe(error)}"
        ) from None


def _copy_value(entity: EntityId, raw: Any) -> DcgmValue:
    """Copy a value out of DCGM's C struct, whose memory the library may reuse."""
    value = _STATUSES.get(raw.status, Status.FAILED) if raw.status else _unless_blank(raw)
    return DcgmValue(entity, raw.fieldId, raw.ts, value)


def _unless_blank(raw: Any) -> int | float | str | Status:
    """Return the struct's value, or a Status if it is a *blank*: DCGM's marker for no value."""
    kind = chr(raw.fieldType & 0xFF)
    if kind in "it":
        number: int = raw.value.i64
        # DCGM stores some 32-bit blanks without converting them to the 64-bit form.
        blank_code = number - (_BLANK_64 if number >= _BLANK_64 else _BLANK_32)
        return (
            _BLANKS.get(blank_code, Status.FAILED)
            if 0 <= blank_code < 4 or number >= _BLANK_64
            else number
        )
    if kind == "d":
        real: float = raw.value.dbl
        return (
            real if abs(real) < _BLANK_DOUBLE else _BLANKS.get(real - _BLANK_DOUBLE, Status.FAILED)
        )
    if kind == "s":
        text = ctypes.string_at(ctypes.addressof(raw.value), 256).partition(b"\0")[0]
        decoded = text.decode(errors="backslashreplace").strip()
        if decoded.startswith("<<<") or not decoded:
            return _BLANKS.get(_BLANK_TEXTS.get(decoded, 0), Status.FAILED)
        return decoded
    # The only other type of value is a struct, which a record cannot hold.
    return Status.UNSUPPORTED
