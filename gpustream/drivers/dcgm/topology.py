"""Lists a host engine's entities, with their tags."""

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
    DcgmConnection,
    DcgmRefused,
    EntityId,
)
from gpustream.drivers.protocol import Status, Tags, link_tags, pci_address

_NAME = 50
_PCI_PARTS = (866, 867, 868, 869)
_ADDRESS_SECONDS = 5.0
# DCGM's states 1, 2 and 3 are disabled, down and up.
_LINK_STATES = {1: 0, 2: 0, 3: 1}


class DcgmEntity(NamedTuple):
    """This is an entity with its tags, and the GPU or switch that it is or belongs to."""

    entity: EntityId
    device: EntityId
    tags: Tags


def devices(connection: DcgmConnection) -> dict[EntityId, Tags]:
    """Return the tags of each GPU and each NvSwitch."""
    found = {}
    for number in _ids(connection, GPU):
        tags = {"index": str(number)}
        with contextlib.suppress(DcgmRefused):
            known = connection.call("GetDeviceAttributes", number).identifiers
            identity = {"id": known.uuid, "model": known.deviceName, "serial": known.serial}
            identity = {
                tag: _text(text) for tag, text in (identity | {"pci": known.pciBusId}).items()
            }
            tags |= {tag: text for tag, text in identity.items() if text}
            if "pci" in tags:
                tags["pci"] = pci_address(tags["pci"])
        found[GPU, number] = tags
    switches = [(SWITCH, number) for number in _ids(connection, SWITCH)]
    addresses = _addresses(connection, switches) if switches else {}
    for switch in switches:
        found[switch] = {
            "entity": "nvswitch",
            "id": f"nvswitch{switch[1]}",
            "index": str(switch[1]),
        }
        # A switch's id is its PCI address, as in the kernel log, so that an SXid that is seen in
        # both places is one event.
        if switch in addresses:
            found[switch] |= dict.fromkeys(("id", "pci"), addresses[switch])
    return found


def _addresses(connection: DcgmConnection, switches: list[EntityId]) -> dict[EntityId, str]:
    """Return the PCI address of each switch that gives one within a few seconds.

    A switch's fields can be read only through a watch, and DCGM fills them in after a delay.
    """
    found: dict[EntityId, str] = {}
    with contextlib.suppress(DcgmRefused), contextlib.ExitStack() as undo:
        connection.watch(connection.group(switches, undo), _PCI_PARTS, 0.5, undo)
        waiting, deadline = set(switches), time.monotonic() + _ADDRESS_SECONDS
        while waiting and time.monotonic() < deadline:
            for switch in list(waiting):
                parts = [latest.value for latest in connection.latest(switch, _PCI_PARTS)]
                if Status.WAITING not in parts:
                    waiting.remove(switch)
                numbers = [part for part in parts if isinstance(part, int)]
                if len(numbers) == len(parts) and any(numbers):
                    found[switch] = "{:04x}:{:02x}:{:02x}.{:x}".format(*numbers)
            if waiting:
                time.sleep(0.05)
    return found


def device_ids(connection: DcgmConnection) -> list[EntityId]:
    """Return the id of each GPU and each NvSwitch, without querying any of them."""
    return [(kind, number) for kind in (GPU, SWITCH) for number in _ids(connection, kind)]


def instances(connection: DcgmConnection) -> Iterator[DcgmEntity]:
    """Yield the GPU instances and the compute instances of every GPU that is in MIG mode."""
    try:
        hierarchy = connection.call("GetGpuInstanceHierarchy")
    except DcgmRefused:
        return
    entries = hierarchy.entityList[: hierarchy.count]
    gpus = {}
    for entry in (entry for entry in entries if entry.entity.entityGroupId == INSTANCE):
        entity, number = (INSTANCE, entry.entity.entityId), entry.info.nvmlInstanceId
        tags = {"entity": "mig", "id": f"/{number}", "parent": "", "gpu_instance_id": str(number)}
        if isinstance(name := connection.live(entity, [_NAME])[0], str):
            tags["profile"] = name.rpartition(" ")[2]
        gpus[entity[1]] = GPU, entry.parent.entityId
        yield DcgmEntity(entity, gpus[entity[1]], tags)
    # Compute instances are listed only because Xids may be stored on them.
    for entry in entries:
        if entry.entity.entityGroupId == COMPUTE_INSTANCE and entry.parent.entityId in gpus:
            yield DcgmEntity(
                (COMPUTE_INSTANCE, entry.entity.entityId), gpus[entry.parent.entityId], {}
            )


def switch_links(connection: DcgmConnection, switches: list[EntityId]) -> Iterator[DcgmEntity]:
    """Yield the links of these switches. Their ids are built here, as few engines list them."""
    # DCGM 4.0 to 4.2 leave no room in a link's id for its switch.
    if (bits := connection.link_index_bits()) < 24:
        states = link_states(connection)
        for switch in switches:
            short_id = switch[1] % 2 ** (24 - bits)
            for number in states.get(switch, ()):
                packed = SWITCH | number << 8 | short_id << 8 + bits
                yield DcgmEntity((LINK, packed), switch, link_tags(number))


def link_states(connection: DcgmConnection) -> dict[EntityId, dict[int, int]]:
    """Return 1 for each link that is up and 0 for each that is not, by device and link number."""
    try:
        status = connection.call("GetNvLinkLinkStatus")
    except DcgmRefused:
        return {}
    kinds = {GPU: status.gpus[: status.numGpus], SWITCH: status.nvSwitches[: status.numNvSwitches]}
    return {
        (kind, device.entityId): {
            number: _LINK_STATES[state]
            for number, state in enumerate(device.linkState)
            if state in _LINK_STATES
        }
        for kind, of_kind in kinds.items()
        for device in of_kind
    }


def _ids(connection: DcgmConnection, kind: int) -> list[int]:
    """Return the numbers of all the entities of one kind."""
    try:
        return list(connection.call("GetEntityGroupEntities", kind, 0))
    except DcgmRefused:
        # This happens for switches if DCGM's NvSwitch module is not loaded.
        return []


def _text(raw: Any) -> str:
    """Return one of DCGM's strings as text, which is empty if the string marks a missing value."""
    text: str = raw.decode(errors="replace") if isinstance(raw, bytes) else raw
    return "" if text.startswith("<<<") else text.strip()
