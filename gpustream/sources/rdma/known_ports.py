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

    def __init__(self, position: object) -> None:
        self._ports: dict[str, _Known] = {}
        if isinstance(position, dict) and position.get("version") == _VERSION:
            self._ports = msgspec.convert(position["ports"], dict[str, _Known])
        self._missed_polls: dict[str, int] = {}
        self._saved = self._position()

    def update(self, seen: list[tuple[dict[str, str], bool]], time_us: int) -> Absent:
        """Note the tags of each port that is there, and whether it is active."""
        names = {tags["id"] for tags, _ in seen}
        new = [tags for tags, _ in seen if tags["id"] not in self._ports]
        absent = Absent([], [])
        for name, known in [pair for pair in self._ports.items() if pair[0] not in names]:
            known.gone_since_us = known.gone_since_us or time_us
            self._missed_polls[name] = self._missed_polls.get(name, 0) + 1
            # If devices have swapped names, the old one's address now has a known name.
            candidates = [tags for tags, _ in seen] if "pci" in known.tags else new
            if successor := next((each for each in candidates if _is_same(known.tags, each)), None):
                new = [tags for tags in new if tags is not successor]
            if (
                successor
                or not known.was_active
                or time_us - known.gone_since_us > _FORGET_AFTER_US
            ):
                absent.forgotten.append(self._ports.pop(name).tags)
            elif self._missed_polls[name] >= _POLLS_UNTIL_VANISHED:
                absent.vanished.append(known.tags)
        for tags, is_active in seen:
            known = self._ports.get(tags["id"], _Known(tags))
            if not _is_same(known.tags, tags):  # Its name has gone to another device.
                absent.forgotten.append(known.tags)
                known.was_active = False
            self._ports[tags["id"]] = _Known(tags, known.was_active or is_active)
        self._missed_polls = {
            name: polls
            for name, polls in self._missed_polls.items()
            if name in self._ports and name not in names
        }
        return absent

    def new_position(self) -> object:
        """Return what to save, or None if that has not changed since the last call."""
        if (position := self._position()) == self._saved:
            return None
        self._saved = position
        return position

    def _position(self) -> object:
        return {"version": _VERSION, "ports": msgspec.to_builtins(self._ports)}


def _is_same(old: dict[str, str], new: dict[str, str]) -> bool:
    """Return whether two names can be of one port. Without an address, only the numbers tell."""
    is_same_number = old["id"].rpartition("/")[2] == new["id"].rpartition("/")[2]
    return is_same_number and old.get("pci") == new.get("pci")
