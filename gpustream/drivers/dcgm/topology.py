"""The entities that a host engine has, and their tags."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpustream.drivers.dcgm.bindings import (
    COMPUTE_INSTANCE,
    GPU,
    INSTANCE,
    LINK,
    SWITCH,
    Connection,
    Entity,
    Refused,
)
from gpustream.drivers.protocol import Status, Tags, link_tags, pci_address

_NAME = 50
_PCI_PARTS = (866, 867, 868, 869)
_ADDRESS_SECONDS = 5.0
_LINK_STATES = {1: 0, 2: 0, 3: 1}  # disabled, down, up


class Member(NamedTuple):
    """An entity, and the GPU or switch that it is or belongs to."""

    entity: Entity
    top: Entity
    tags: Tags


def tops(connection: Connection) -> dict[Entity, Tags]:
    found = {}
    for number in _ids(connection, GPU):
        tags = {"index": str(number)}
        with contextlib.suppress(Refused):
            known = connection.call("GetDeviceAttributes", number).identifiers
            own = {"id": known.uuid, "model": known.deviceName, "serial": known.serial}
            own = {tag: _text(text) for tag, text in (own | {"pci": known.pciBusId}).items()}
            tags |= {tag: text for tag, text in own.items() if text}
            tags |= {"pci": pci_address(tags["pci"])} if "pci" in tags else {}
        found[GPU, number] = tags
    switches = [(SWITCH, number) for number in _ids(connection, SWITCH)]
    addresses = _addresses(connection, switches) if switches else {}
    for switch in switches:
        found[switch] = {
            "entity": "nvswitch",
            "id": f"nvswitch{switch[1]}",
            "index": str(switch[1]),
        }
        # By its address, as in the kernel log, so that an SXid seen in both is one event.
        found[switch] |= (
            dict.fromkeys(("id", "pci"), addresses[switch]) if switch in addresses else {}
        )
    return found


def _addresses(connection: Connection, switches: list[Entity]) -> dict[Entity, str]:
    """A switch's fields come only to those who watch them, and in the module's own time."""
    found: dict[Entity, str] = {}
    with contextlib.suppress(Refused), contextlib.ExitStack() as undo:
        connection.watch(connection.group(switches, undo), _PCI_PARTS, 0.5, undo)
        waiting, deadline = set(switches), time.monotonic() + _ADDRESS_SECONDS
        while waiting and time.monotonic() < deadline:
            for switch in list(waiting):
                parts = [one.value for one in connection.latest(switch, _PCI_PARTS)]
                if Status.WAITING not in parts:
                    waiting.remove(switch)
                numbers = [part for part in parts if isinstance(part, int)]
                if len(numbers) == len(parts) and any(numbers):
                    found[switch] = "{:04x}:{:02x}:{:02x}.{:x}".format(*numbers)
            time.sleep(0.05 * bool(waiting))
    return found


def top_ids(connection: Connection) -> list[Entity]:
    return [(kind, number) for kind in (GPU, SWITCH) for number in _ids(connection, kind)]


def instances(connection: Connection) -> Iterator[Member]:
    try:
        hierarchy = connection.call("GetGpuInstanceHierarchy")
    except Refused:
        return
    entries, gpus = hierarchy.entityList[: hierarchy.count], {}
    for entry in (entry for entry in entries if entry.entity.entityGroupId == INSTANCE):
        entity, number = (INSTANCE, entry.entity.entityId), entry.info.nvmlInstanceId
        tags = {"entity": "mig", "id": f"/{number}", "parent": "", "gpu_instance_id": str(number)}
        if isinstance(name := connection.live(entity, [_NAME])[0], str):
            tags["profile"] = name.rpartition(" ")[2]
        gpus[entity[1]] = GPU, entry.parent.entityId
        yield Member(entity, gpus[entity[1]], tags)
    for entry in entries:  # only for their Xids
        if entry.entity.entityGroupId == COMPUTE_INSTANCE and entry.parent.entityId in gpus:
            yield Member((COMPUTE_INSTANCE, entry.entity.entityId), gpus[entry.parent.entityId], {})


def switch_links(connection: Connection, switches: list[Entity]) -> Iterator[Member]:
    """Most engines cannot list links, so their ids are put together here."""
    # DCGM 4.0 to 4.2 leave no room in a link's id for its switch.
    if (bits := connection.link_index_bits()) < 24:
        states = link_states(connection)
        for switch in switches:
            short_id = switch[1] % 2 ** (24 - bits)
            for number in states.get(switch, ()):
                packed = SWITCH | number << 8 | short_id << 8 + bits
                yield Member((LINK, packed), switch, link_tags(number))


def link_states(connection: Connection) -> dict[Entity, dict[int, int]]:
    """Whether each link of each GPU and switch is up."""
    try:
        status = connection.call("GetNvLinkLinkStatus")
    except Refused:
        return {}
    kinds = {GPU: status.gpus[: status.numGpus], SWITCH: status.nvSwitches[: status.numNvSwitches]}
    return {
        (kind, one.entityId): {
            number: _LINK_STATES[state]
            for number, state in enumerate(one.linkState)
            if state in _LINK_STATES
        }
        for kind, own in kinds.items()
        for one in own
    }


def _ids(connection: Connection, kind: int) -> list[int]:
    try:
        return list(connection.call("GetEntityGroupEntities", kind, 0))
    except Refused:  # as for switches, where that module is not loaded
        return []


def _text(raw: Any) -> str:
    text: str = raw.decode(errors="replace") if isinstance(raw, bytes) else raw
    return "" if text.startswith("<<<") else text.strip()
