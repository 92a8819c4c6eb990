"""Fetches the alerts that a command's filters match, and refuses a filter that can match none."""

import re
from itertools import filterfalse
from typing import Any

import msgspec

from gpustream.alerts.selection import AlertFilter, could_name_a_gpu, is_on_gpu, select_hosts
from gpustream.cli.client import Client
from gpustream.cli.usage import note
from gpustream.errors import GpustreamError
from gpustream.faults.catalog import table
from gpustream.records import AGENT_RULES, HOST_SILENT, JOB_STALLED, JOB_STRAGGLER, Record
from gpustream.wording import closest, hint, listed

_OTHER_RULES = (
    HOST_SILENT,
    JOB_STALLED,
    JOB_STRAGGLER,
    "job_idle",
    "job_gpu_idle",
    "xid_across_jobs",
)
_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")


def ask_for_alerts(client: Client, wanted: AlertFilter) -> dict[str, Any]:
    """Return the answer to `/v1/alerts`. A server's is about the filter's hosts and GPUs only."""
    query = {"host": wanted.hosts, "gpu": wanted.gpus} if client.is_server else {}
    answer: dict[str, Any] = client.ask("/v1/alerts", **query)
    return answer


def decode(items: Any) -> list[Record]:
    """Decode a list of records from an answer."""
    return msgspec.convert(items, list[Record])


def select(wanted: AlertFilter, items: Any) -> list[Record]:
    """Decode a list of alerts from an answer, and return those that match."""
    return list(filter(wanted.matches, decode(items)))


def mistakes(
    client: Client, wanted: AlertFilter, answer: dict[str, Any], alerts: list[Record]
) -> list[str]:
    """Describe each filter that can match nothing, and so would report no alert for ever.

    `answer` is that of `ask_for_alerts`. The GPUs, rules and codes of `alerts` are valid too, even
    if the agent no longer has them.
    """
    devices = [*answer["gpus"], *(alert.tags for alert in alerts)]
    found = [
        f"the server knows no GPU {name!r}"
        if client.is_server
        else f"the agent has no GPU {name!r}; {_describe_known_gpus(answer['gpus'])}"
        for name in wanted.gpus
        if not any(is_on_gpu(tags, name) for tags in devices)
    ]
    hosts = {tags["host"] for tags in answer["gpus"]}
    if (
        wanted.hosts
        and not client.is_server
        and not any(map(select_hosts(wanted.hosts).includes, hosts))
    ):
        found.append("the agent watches no GPU of those hosts; for other nodes, use --server")
    rules = [*(answer["rules"] or ()), *(alert.tags.get("rule", "") for alert in alerts)]
    found += [
        f"the agent has no rule {name!r}; {hint(name, rules, 'see its pipeline')}"
        for name in wanted.rules
        if answer["rules"] and name not in rules
    ]
    if client.is_server:
        found += _misspelt_rules(wanted.rules, rules)
    codes = [code for faults in table().values() for code in faults if not code.isdigit()]
    codes += [alert.tags.get("code", "") for alert in alerts]
    return found + [
        f"no fault has the code {code!r}; {hint(code, codes, 'an Xid is written as a number')}"
        for code in wanted.codes
        if (answer["rules"] or client.is_server)
        and not _NUMBER.fullmatch(code)
        and code not in codes
    ]


def require_valid(client: Client, wanted: AlertFilter, alerts: list[Record]) -> None:
    """Raise GpustreamError if a filter names an unknown host, GPU, rule or code."""
    if wanted._replace(severity="info") == AlertFilter():
        return
    answer = ask_for_alerts(client, wanted)
    # An agent that reads from Kafka has no list of GPUs, so there any well-formed name is accepted.
    if not answer["gpus"]:
        for name in filter(could_name_a_gpu, wanted.gpus if client.is_server else ()):
            note(f"the server knows no GPU {name!r} there now")
        wanted = wanted._replace(gpus=tuple(filterfalse(could_name_a_gpu, wanted.gpus)), hosts=())
    if found := mistakes(client, wanted, answer, alerts + decode(answer["alerts"])):
        raise GpustreamError("; ".join(found))


def _misspelt_rules(names: tuple[str, ...], firing: list[str]) -> list[str]:
    """Describe each name that is nearly a known rule's. Any other may be an agent's own rule."""
    if not (unseen := [name for name in names if name not in firing]):
        return []
    from gpustream.transforms.health.options import HealthOptions

    known = [*firing, *AGENT_RULES, *_OTHER_RULES, *(rule.name for rule in HealthOptions().tuned())]
    unseen = [name for name in unseen if name not in known]
    likely = {name: closest(name, known, cutoff=0.85) for name in unseen}
    for name in (name for name in unseen if not likely[name]):
        note(f"{name!r} is no default rule, and the server cannot tell if its agents have it")
    return [
        f"no default rule is called {name!r}; did you mean {match!r}?"
        for name, match in likely.items()
        if match
    ]


def _describe_known_gpus(gpus: list[dict[str, str]]) -> str:
    indexes = list(dict.fromkeys(gpu["index"] for gpu in gpus))
    return f"its GPUs are {listed(indexes)}" if gpus else "it reads no GPU itself"
