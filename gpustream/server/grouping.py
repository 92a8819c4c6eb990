"""Says which alerts have the same cause, and words the one alert that stands for many of them."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from gpustream import hostlist
from gpustream.alerts.record import resolution
from gpustream.alerts.selection import hosts_of
from gpustream.records import FIRING, JOB_STALLED, Record, Value
from gpustream.server.hosts import ORIGIN
from gpustream.wording import counted, shorten

_LONGEST_HOST_TAG = 200
# A list of up to this length names each host in full, so that a search of a chat finds it.
_LONGEST_FULL_LIST = 880
_LONGEST_DEVICE_LIST = 8000

Cause = tuple[str, ...]


def cause_of(alert: Record) -> Cause:
    """Return what alerts must have in common to be one page, or one row of the overview."""
    tags = alert.tags
    # Two different sinks that are down have different causes, even on the same hosts.
    # Each stalled job has a suspect of its own.
    is_particular = tags["entity"] == "component" or tags["rule"] == JOB_STALLED
    component = tags["id"] if is_particular else ""
    action = str(alert.values.get("action", "none"))
    if "hostlist" in alert.values:  # It stands for all the hosts of its cause already.
        component = str(alert.values["alert_id"])
    return tags["rule"], tags.get("code", ""), tags["severity"], action, component


def common_tags(all_tags: Sequence[dict[str, str]]) -> dict[str, str]:
    """Return the tags that all of these have, with the same text."""
    common = all_tags[0]
    for tags in all_tags[1:]:
        common = {name: text for name, text in common.items() if tags.get(name) == text}
    return common


def naming_hosts(alert: Record, hosts: Collection[str]) -> Record:
    """Return the alert with these hosts in its tags, and in full in its value `hostlist`."""
    compact, full = hostlist.compress(hosts), ",".join(sorted(hosts, key=hostlist.natural_key))
    name = shorten(compact, _LONGEST_HOST_TAG)
    tags = alert.tags | {"host": name, "entity": "node", "id": name}
    values = alert.values | {"hostlist": full if len(full) <= _LONGEST_FULL_LIST else compact}
    return Record("alert", alert.time_us, tags, values)


def extent_of(alerts: Sequence[Record]) -> str:
    """Say how far one cause reaches, as in "480 GPUs of 60 hosts"."""
    hosts = counted(len({host for alert in alerts for host in hosts_of(alert)}), "host")
    if all(alert.tags["entity"] == "gpu" for alert in alerts):
        return f"{counted(len({alert.series for alert in alerts}), 'GPU')} of {hosts}"
    if all(alert.tags["entity"] in ("node", "component") for alert in alerts):
        return hosts
    return f"{counted(len(alerts), 'alert')} on {hosts}"


def devices_of(alerts: Sequence[Record]) -> str:
    """List the alerts' GPUs, and name together the hosts that have the same ones."""
    by_host: dict[str, set[str]] = defaultdict(set)
    for tags in (alert.tags for alert in alerts):
        if tags["entity"] == "gpu" or "parent" in tags:
            by_host[tags["host"]].add(tags.get("index") or tags.get("pci") or tags["id"])
    by_gpus: dict[frozenset[str], list[str]] = defaultdict(list)
    for host, gpus in by_host.items():
        by_gpus[frozenset(gpus)].append(host)
    parts = []
    for names, hosts in sorted(by_gpus.items(), key=lambda pair: -len(pair[1])):
        numbers = hostlist.compress(filter(str.isdigit, names)).strip("[]")
        listed = filter(None, [numbers, *sorted(name for name in names if not name.isdigit())])
        parts.append(f"{hostlist.compress(hosts)} GPU {','.join(listed)}")
    return "; ".join(parts)


def page_for(alerts: Sequence[Record], time_us: int) -> Record:
    """Return a new alert that stands for these, which have one cause."""
    first = min(alerts, key=lambda alert: alert.time_us)
    is_same = all(alert.values.get("message") == first.values.get("message") for alert in alerts)
    example = "" if is_same else f", such as {shorten(first.tags['host'], 80)}"
    values: dict[str, Value] = {"alert_id": os.urandom(8).hex(), "state": FIRING, "origin": ORIGIN}
    values["since_us"] = min(int(each.values.get("since_us", each.time_us)) for each in alerts)
    values["message"] = f"{extent_of(alerts)}{example}: {first.values.get('message', '')}"
    values["grouped_alerts"] = len(alerts)
    values |= {key: first.values[key] for key in ("action", "runbook_url") if key in first.values}
    if devices := devices_of(alerts):
        values["grouped_devices"] = shorten(devices, _LONGEST_DEVICE_LIST)
    page = Record("alert", time_us, common_tags([alert.tags for alert in alerts]), values)
    return naming_hosts(page, {host for alert in alerts for host in hosts_of(alert)})


def resolution_of_page(page: Record, reasons: Counter[str], time_us: int) -> Record:
    """Return the resolution of a page whose alerts have ended for these reasons."""
    # A recovery is claimed only if every alert has had one.
    unseen = [reason for reason, _ in reasons.most_common() if reason != "recovered"]
    how = "all its alerts have ended"
    if len(reasons) > 1:
        how += f" ({', '.join(f'{count:,} {reason}' for reason, count in reasons.most_common())})"
    return resolution(page, time_us, unseen[0] if unseen else "recovered", how)
