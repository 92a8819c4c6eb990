"""Keeps the Python library's named groups of fields and of GPUs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gpustream.errors import DuplicateName, UnknownName
from gpustream.wording import hint

MOST_GROUPS = 1024
LONGEST_NAME = 255


@dataclass(frozen=True)
class Group:
    """A group is a named list of fields or of GPUs, which never changes."""

    name: str
    members: tuple[str, ...]
    """These are field names or GPU ids, in the order in which they were given."""


class Groups:
    """This holds the groups of one kind, by name."""

    def __init__(
        self,
        noun: str,
        resolve: Callable[[Iterable[str | int]], tuple[str, ...]],
        is_reserved: Callable[[str], bool],
    ) -> None:
        self._noun = noun
        self._resolve = resolve
        self._is_reserved = is_reserved
        self._groups: dict[str, Group] = {}

    def create(self, name: str, members: Iterable[str | int]) -> Group:
        """Create a group, and return it.

        This raises DuplicateName for a name that is in use, and UnknownName for an unknown member.
        """
        if not 0 < len(name) <= LONGEST_NAME:
            raise ValueError(f"a group's name has 1 to {LONGEST_NAME} characters")
        if name in self._groups:
            raise DuplicateName(f"the {self._noun} group {name!r} exists already")
        if self._is_reserved(name):
            raise DuplicateName(f"{name!r} has a meaning of its own, so it cannot name a group")
        if len(self._groups) >= MOST_GROUPS:
            raise ValueError(f"there can be at most {MOST_GROUPS} {self._noun} groups")
        group = Group(name, self._resolve([members] if isinstance(members, str) else members))
        self._groups[name] = group
        return group

    def get(self, name: str) -> Group:
        """Return the group with this name, or raise UnknownName."""
        if name not in self._groups:
            advice = hint(name, self._groups)
            raise UnknownName(f"there is no {self._noun} group {name!r}; {advice}")
        return self._groups[name]

    def delete(self, name: str) -> None:
        """Delete a group, or raise UnknownName. Watches that were made from it keep running."""
        del self._groups[self.get(name).name]

    def members(self, given: "Group | str | int | Iterable[str | int]") -> Iterable[str | int]:
        """Return the members that a group, a group's name, one member or a list stands for."""
        if isinstance(given, str) and given in self._groups:
            given = self._groups[given]
        if isinstance(given, Group):
            return given.members
        return [given] if isinstance(given, str | int) else given

    def list(self) -> list[Group]:
        """Return all the groups, in the order in which they were created."""
        return [*self._groups.values()]

    def __iter__(self) -> Iterator[Group]:
        return iter(self.list())

    def __len__(self) -> int:
        return len(self._groups)

    def __contains__(self, name: object) -> bool:
        return name in self._groups
