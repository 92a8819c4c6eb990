"""Chooses alerts by their severity, host, GPU, rule and code, for commands and for silences."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpustream import hostlist
from gpustream.records import SEVERITIES, Record
from gpustream.watch.selectors import names_gpu

# `top` shows a GPU as its index, after its host and its vendor's initial where those are needed.
_NAME_IN_TOP = re.compile(r"(?:([^:]+):)?([an]?)([0-9]{1,6})")


class HostSelection(NamedTuple):
    """These are the hosts that a user has named, one by one or with `*` and `?`."""

    names: frozenset[str]
    patterns: tuple[str, ...]

    def includes(self, host: str) -> bool:
        """Return whether the host is among them."""
        return host in self.names or any(fnmatchcase(host, each) for each in self.patterns)


_parsed: dict[tuple[str, ...], HostSelection] = {}
"""Each silence's hosts are needed for every alert, so they are parsed only once."""
_MOST_PARSED_NAMES = 300_000


def select_hosts(lists: tuple[str, ...]) -> HostSelection:
    """Parse lists of hosts, such as `n[01-04],gpu-*`. Raise ValueError if one is malformed."""
    if (selection := _parsed.get(lists)) is None:
        items = hostlist.expand(",".join(lists))
        patterns = tuple(item for item in items if "*" in item or "?" in item)
        selection = HostSelection(frozenset(items).difference(patterns), patterns)
        if (
            sum(len(each.names) + len(each.patterns) for each in _parsed.values())
            > _MOST_PARSED_NAMES
        ):
            _parsed.clear()
        _parsed[lists] = selection
    return selection


class AlertFilter(NamedTuple):
    """This holds `--severity`, `--gpu`, `--rule`, `--code` and `--host`. An empty tuple matches
    anything."""

    severity: str = "info"
    gpus: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()

    def matches(self, alert: Record) -> bool:
        """Return whether the alert passes every filter."""
        tags = alert.tags
        return (
            alert.rank >= SEVERITIES.index(self.severity)
            and (not self.gpus or any(concerns_gpu(alert, gpu) for gpu in self.gpus))
            and (not self.rules or tags.get("rule") in self.rules)
            and (not self.codes or tags.get("code") in self.codes)
            and (not self.hosts or any(map(select_hosts(self.hosts).includes, hosts_of(alert))))
        )


def hosts_of(alert: Record) -> list[str]:
    """Return the hosts that an alert is about. The server raises some about many at once."""
    if not (listed := alert.values.get("hostlist")):
        return [alert.tags["host"]]
    try:
        return hostlist.expand(str(listed))
    except ValueError:
        return [alert.tags["host"]]


def missing_gpus(alert: Record) -> list[dict[str, str]]:
    """Return the little that is known of each GPU that an alert on a node lists as missing."""
    return [{"id": gpu} for gpu in str(alert.values.get("devices", "")).split(",") if gpu]


def concerns_gpu(alert: Record, gpu: str) -> bool:
    """Return whether the alert is on this GPU, or is on the node and lists the GPU as missing."""
    return is_on_gpu(alert.tags, gpu) or any(names_gpu(gpu, each) for each in missing_gpus(alert))


def is_on_gpu(tags: dict[str, str], gpu: str) -> bool:
    """Return whether these tags belong to the GPU that the user has named."""
    if gpu == tags.get("serial"):
        return True
    # Accept the name under which `top` shows the GPU.
    if (shown := _NAME_IN_TOP.fullmatch(gpu)) and not names_gpu(gpu, tags):
        host, initial, gpu = shown.groups()
        if host not in (None, tags["host"]) or not tags.get("vendor", "").startswith(initial):
            return False
    # A switch has an index too, but a bare number means a GPU.
    is_gpu = tags["entity"] == "gpu"
    return tags["id"] == gpu or (names_gpu(gpu, tags) and (is_gpu or not gpu.isdigit()))


def could_name_a_gpu(name: str) -> bool:
    """Return whether the text has the form of a GPU's index, UUID, address or name in `top`."""
    return bool(_NAME_IN_TOP.fullmatch(name)) or names_gpu(name, {"id": name})
