"""Reads and writes lists of hosts in the compact form of Slurm and pdsh, such as `n[01-04,07]`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, product

MOST_HOSTS = 100_000
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)", re.DOTALL)
_ITEM = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])+")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]*")
_MALFORMED = "expected host names with commas between them, or a range such as n[01-04,07]"


def is_plain_name(host: str) -> bool:
    """Return whether a name can stand in a list, and in a shell command, without any quoting."""
    return bool(_PLAIN_NAME.fullmatch(host))


def natural_key(name: str) -> tuple[list[object], str]:
    """Return a sort key that puts `n2` before `n10`."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def compress(hosts: Iterable[str]) -> str:
    """Return the hosts as one list, in which consecutive numbers become ranges."""
    items, numbered = [], defaultdict(list)
    for host in set(hosts):
        if found := _LAST_NUMBER.fullmatch(host):
            numbered[found[1], found[3]].append(found[2])
        else:
            items.append(host)
    for (prefix, suffix), numbers in numbered.items():
        middle = numbers[0] if len(numbers) == 1 else f"[{_ranges(numbers)}]"
        items.append(prefix + middle + suffix)
    return ",".join(sorted(items, key=natural_key))


def expand(text: str) -> list[str]:
    """Return the hosts in a list. Raise ValueError if it is malformed, or has too many."""
    if _ITEM.sub("", text).replace(",", "").strip():
        raise ValueError(_MALFORMED)
    hosts: list[str] = []
    for item in _ITEM.findall(text):
        parts = re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
        choices = [_numbers(part) if place % 2 else [part] for place, part in enumerate(parts)]
        for pieces in product(*choices):
            hosts.append("".join(pieces))
            _require_few(len(hosts))
    if not hosts:
        raise ValueError(_MALFORMED)
    return list(dict.fromkeys(hosts))


def _ranges(numbers: list[str]) -> str:
    """Join numbers into ranges. Numbers of different lengths are never in one range."""
    ordered = enumerate(sorted(numbers, key=lambda number: (len(number), number)))
    runs = groupby(ordered, lambda pair: (len(pair[1]), int(pair[1]) - pair[0]))
    ranges: list[list[str]] = []
    for _, run in runs:
        first, *rest = (number for _, number in run)
        last = rest[-1] if rest else first
        # The exception is a number that has merely grown a digit, as in 9-10.
        if ranges and str(int(ranges[-1][1]) + 1).zfill(len(ranges[-1][0])) == first:
            ranges[-1][1] = last
        else:
            ranges.append([first, last])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in ranges)


def _numbers(text: str) -> list[str]:
    """Return the numbers between one pair of brackets, padded as the start of each range is."""
    numbers: list[str] = []
    for span in text.split(","):
        if not (found := _SPAN.fullmatch(span.strip())):
            raise ValueError(_MALFORMED)
        first, last = int(found[1]), int(found[2] or found[1])
        if last < first:
            raise ValueError(f"the range {found[0]} runs backwards")
        _require_few(len(numbers) + last - first + 1)
        numbers += (str(number).zfill(len(found[1])) for number in range(first, last + 1))
    return numbers


def _require_few(count: int) -> None:
    if count > MOST_HOSTS:
        raise ValueError(f"a list can have at most {MOST_HOSTS:,} hosts")
