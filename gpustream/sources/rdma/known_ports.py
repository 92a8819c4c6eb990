"""Remembers a node's ports, so that one which vanishes is told from one which is renamed."""

from typing import NamedTuple

import msgspec

_VERSION = 1
# A driver that is loaded again takes its devices away for a moment.
_POLLS_UNTIL_VANISHED = 3
_FORGET_AFTER_US = 7 * 86_400_000_000


class _Known(msgspec.Struct):
    """This is one port that has been seen. Its attribute names are stored."""

    tags: dict[str, str]
    was_active: bool = False
    gone_since_us: int = 0


class Absent(NamedTuple):
    """These are the tags of the known ports that a poll has not found."""

    vanished: list[dict[str, str]]
    """These have been active, and should be there."""
    forgotten: list[dict[str, str]]
    """These have been renamed, were never active, or have been gone for a week."""


class KnownPorts:
    """Call `update` after each poll."""

    def __init__(self, position: object, machine: dict[str, str] | None = None) -> None:
        """`machine` identifies this machine. One that has been resized expects no former port."""
        self._ports: dict[str, _Known] = {}
        self._machine, self._saved = machine or {}, position
        if isinstance(position, dict) and position.get("version") == _VERSION:
            self._ports = msgspec.convert(position["ports"], dict[str, _Known])
            before = position.get("machine", {})
            if any(before.get(name, text) != text for name, text in self._machine.items()):
                self._ports = {name: _Known(known.tags) for name, known in self._ports.items()}
        self._missed_polls: dict[str, int] = {}
        if not self._ports:
            self._saved = self._position()

    def update(self, seen: list[tuple[dict[str, str], bool]], time_us: int) -> Absent:
        """Note the tags of each port that is there, and whether it is active."""
        present = {tags["id"]: tags for tags, _ in seen}
        unclaimed = [tags for name, tags in present.items() if name not in self._ports]
        absent, before = Absent([], []), self._ports
        self._ports, missed_polls, self._missed_polls = {}, self._missed_polls, {}
        were_active = set()
        for name, known in before.items():
            if name in present and _is_same(known.tags, present[name]):
                were_active |= {name} if known.was_active else set()
                continue
            # With a PCI address, look among all ports, as the new name may be one that is known.
            candidates = present.values() if "pci" in known.tags else unclaimed
            successor = next((each for each in candidates if _is_same(known.tags, each)), None)
            unclaimed = [tags for tags in unclaimed if tags is not successor]
            known.gone_since_us = known.gone_since_us or time_us
            is_expected = known.was_active and time_us - known.gone_since_us <= _FORGET_AFTER_US
            is_renamed = successor or any(
                _is_bond_of(known.tags, each) for each in present.values()
            )
            if is_renamed or not is_expected or (name in present and "pci" not in known.tags):
                absent.forgotten.append(known.tags)
                continue
            if name in present:
                # Devices are numbered as they are found, so after a boot the next card has the
                # name of one that has died. The dead one goes by its address from now on.
                absent.forgotten.append(known.tags)
                name = f"{known.tags['pci']}/{name.rpartition('/')[2]}"
                known.tags = known.tags | {"id": name}
            self._ports[name], self._missed_polls[name] = known, missed_polls.get(name, 0) + 1
            if self._missed_polls[name] >= _POLLS_UNTIL_VANISHED:
                absent.vanished.append(known.tags)
        for tags, is_active in seen:
            self._ports[tags["id"]] = _Known(tags, is_active or tags["id"] in were_active)
        return absent

    def new_position(self) -> object:
        """Return what to save, or None if that has not changed since the last call."""
        if (position := self._position()) == self._saved:
            return None
        self._saved = position
        return position

    def _position(self) -> object:
        ports = msgspec.to_builtins(self._ports)
        return {"version": _VERSION, "machine": self._machine, "ports": ports}


def _is_bond_of(old: dict[str, str], new: dict[str, str]) -> bool:
    """Return whether a port has become part of a bond, which has its card's first function."""
    card = old.get("pci", "").rpartition(".")[0]
    return "bond" in new["id"] and bool(card) and new.get("pci", "").rpartition(".")[0] == card


def _is_same(old: dict[str, str], new: dict[str, str]) -> bool:
    """Return whether two names can be of one port. Without an address, only the numbers tell."""
    is_same_number = old["id"].rpartition("/")[2] == new["id"].rpartition("/")[2]
    return is_same_number and old.get("pci") == new.get("pci")
