"""The entities that a host engine has, and their tags."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpustream.drivers.dcgm.bindings import GPU, INSTANCE, LINK, SWITCH, Connection, Entity, Refused
from gpustream.drivers.protocol import Tags, link_tags, pci_address

_NAME = 50
_PCI_PARTS = (866, 867, 868, 869)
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
    for number in _ids(connection, SWITCH):
        tags = {"entity": "nvswitch", "id": f"nvswitch{number}", "index": str(number)}
        parts = [n for n in connection.live((SWITCH, number), _PCI_PARTS) if isinstance(n, int)]
        # By its address, as in the kernel log, so that an SXid seen in both is one event.
        if len(parts) == len(_PCI_PARTS) and any(parts):
            tags["id"] = tags["pci"] = "{:04x}:{:02x}:{:02x}.{:x}".format(*parts)
        found[SWITCH, number] = tags
    return found


def top_ids(connection: Connection) -> list[Entity]:
    return [(kind, number) for kind in (GPU, SWITCH) for number in _ids(connection, kind)]


def instances(connection: Connection) -> Iterator[Member]:
    try:
        hierarchy = connection.call("GetGpuInstanceHierarchy")
    except Refused:
        return
    for entry in hierarchy.entityList[: hierarchy.count]:
        if entry.entity.entityGroupId == INSTANCE:
            entity, number = (INSTANCE, entry.entity.entityId), entry.info.nvmlInstanceId
            tags = {"entity": "mig", "id": f"/{number}", "parent": ""}
            tags["gpu_instance_id"] = str(number)
            if isinstance(name := connection.live(entity, [_NAME])[0], str):
                tags["profile"] = name.rpartition(" ")[2]
            yield Member(entity, (GPU, entry.parent.entityId), tags)


def switch_links(connection: Connection, switches: list[Entity]) -> Iterator[Member]:
    # DCGM 4.0 to 4.3 leave no room in a link's id for its switch.
    if (bits := connection.link_index_bits()) < 24:
        by_short_id = {switch[1] % 2 ** (24 - bits): switch for switch in switches}
        for packed in _ids(connection, LINK):
            number, short_id = (packed >> 8) % 2**bits, packed >> 8 + bits
            if packed & 0xFF == SWITCH and short_id in by_short_id:
                yield Member((LINK, packed), by_short_id[short_id], link_tags(number))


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
