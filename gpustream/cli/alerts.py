"""Implements `gpustream alerts` and `gpustream clear`, by asking the running agent."""

import re
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec

from gpustream.cli.client import Client
from gpustream.cli.usage import note
from gpustream.errors import GpustreamError
from gpustream.faults.catalog import table
from gpustream.formats import jsonl, text
from gpustream.records import RECORDS_LOST, SEVERITIES, Record, action_rank, is_fault_of_node
from gpustream.watch.selectors import names_gpu
from gpustream.wording import counted, hint, listed, printable, printable_json, shorten

FIRING_STATUS = 3
_SHORTEST_ID_PREFIX = 4
# `top` shows a GPU as its index, after its host and its vendor's initial where those are needed.
_NAME_IN_TOP = re.compile(r"(?:([^:]+):)?([an]?)([0-9]{1,6})")
_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")


class AlertFilter(NamedTuple):
    """This holds `--severity`, `--gpu`, `--rule` and `--code`. An empty tuple matches anything."""

    severity: str = "info"
    gpus: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()

    def select(self, items: Any) -> list[Record]:
        """Decode a list of alerts from the agent's answer, and return those that match."""
        return [alert for alert in _records(items) if self.matches(alert)]

    def mistakes(self, answer: dict[str, Any], alerts: list[Record]) -> list[str]:
        """Describe each filter that can match nothing, and so would report no alert for ever.

        `answer` is the agent's answer to `/v1/alerts`. The GPUs, rules and codes of `alerts` are
        valid too, even if the agent no longer has them.
        """
        devices = [*answer["gpus"], *(alert.tags for alert in alerts)]
        found = [
            f"the agent has no GPU {name!r}; {_describe_known_gpus(answer['gpus'])}"
            for name in self.gpus
            if not any(_is_on_gpu(tags, name) for tags in devices)
        ]
        rules = [*(answer["rules"] or ()), *(alert.tags.get("rule", "") for alert in alerts)]
        found += [
            f"the agent has no rule {name!r}; {hint(name, rules, 'see its pipeline')}"
            for name in self.rules
            if answer["rules"] and name not in rules
        ]
        codes = [code for faults in table().values() for code in faults if not code.isdigit()]
        codes += [alert.tags.get("code", "") for alert in alerts]
        return found + [
            f"no fault has the code {code!r}; {hint(code, codes, 'an Xid is written as a number')}"
            for code in self.codes
            if answer["rules"] and not _NUMBER.fullmatch(code) and code not in codes
        ]

    def require_valid(self, client: Client, alerts: list[Record]) -> None:
        """Raise GpustreamError if a filter names an unknown GPU, rule or code."""
        if self.gpus or self.rules or self.codes:
            answer = client.ask("/v1/alerts")
            # An agent that reads from Kafka has no list of GPUs, so there any well-formed name of a
            # GPU is accepted.
            gpus = self.gpus if answer["gpus"] else tuple(filterfalse(_could_name_a_gpu, self.gpus))
            known = alerts + _records(answer["alerts"])
            if mistakes := self._replace(gpus=gpus).mistakes(answer, known):
                raise GpustreamError("; ".join(mistakes))

    def matches(self, alert: Record) -> bool:
        """Return whether the alert passes every filter."""
        tags = alert.tags
        return (
            alert.rank >= SEVERITIES.index(self.severity)
            and (not self.gpus or any(_concerns(alert, gpu) for gpu in self.gpus))
            and (not self.rules or tags.get("rule") in self.rules)
            and (not self.codes or tags.get("code") in self.codes)
        )


def show(socket: Path | None, alert_filter: AlertFilter, as_json: bool) -> None:
    """Print the firing alerts, and warn on stderr of anything that could be hiding others."""
    client = Client(socket)
    alert_filter.require_valid(client, [])
    answer = client.ask("/v1/alerts")
    alerts = _worst_first(alert_filter.select(answer["alerts"]))
    if as_json:
        click.echo(jsonl.encode_lines(alerts), nl=False)
    elif alerts:
        _print_table(("SINCE",), [(alert, [_since(alert)], _message(alert)) for alert in alerts])
    else:
        click.echo(
            "No alert is firing." if alert_filter == AlertFilter() else "No firing alert matches."
        )
    if not alerts:
        for alert in _suppressed(alert_filter, answer):
            note(f"suppressed, because another alert reports the same fault: {_summary(alert)}")
    for spot in answer["blind"]:
        note(f"a fault could be going unnoticed: {spot}")
    for sink in answer.get("failing", ()):
        note(f"the sink {sink} is failing; see `gpustream status`")


def show_history(socket: Path | None, alert_filter: AlertFilter, as_json: bool) -> None:
    """Print one row for each alert on record, or with `as_json` each firing and resolution."""
    client = Client(socket)
    past = _records(client.ask("/v1/alerts/history")["alerts"])
    alert_filter.require_valid(client, past)
    records = list(filter(alert_filter.matches, past))
    if as_json:
        click.echo(jsonl.encode_lines(records), nl=False)
        return
    earliest = {record.values["alert_id"]: record for record in reversed(records)}
    latest = {record.values["alert_id"]: record for record in records}
    rows = []
    for alert_id, last in latest.items():
        first = earliest[alert_id]
        ended, message = "still firing", _message(first)
        if "reason" in last.values:
            ended = text.local_time(last.time_us)
            # If the history has lost the firing, the resolution's message already says it all.
            if first is not last:
                message += f"; ended: {_how_it_ended(first, last)}"
        rows.append((last, [_since(last), ended], message))
    if rows:
        _print_table(("SINCE", "ENDED"), rows)
    else:
        click.echo("No alert on record matches." if past else "No alert is on record.")


def follow(socket: Path | None, alert_filter: AlertFilter, history: bool, as_json: bool) -> None:
    """Print each firing and resolution as it happens, until the agent stops."""
    encode = jsonl.encode_lines if as_json else text.encode_lines
    client = Client(socket)
    alert_filter.require_valid(client, [])
    for line in client.lines("/v1/alerts/follow?history" if history else "/v1/alerts/follow"):
        if alert_filter.matches(alert := jsonl.decode(line)):
            click.echo(encode([alert]), nl=False)


def check(socket: Path | None, alert_filter: AlertFilter, as_json: bool) -> int:
    """Print the node's health in one line, and return the exit status.

    Scripts read the line's first word, so that must stay `OK`, `UNKNOWN` or a severity.
    """
    try:
        answer = Client(socket).ask("/v1/alerts")
        alerts = _worst_first(alert_filter.select(answer["alerts"]))
        blind = answer["blind"]
        if not alert_filter.rules:
            # Alerts about jobs and sinks are no fault of the node, so they count only if `--rule`
            # names them.
            alerts = list(filter(is_fault_of_node, alerts))
        remarks = _sink_remarks(answer)
        blind += alert_filter.mistakes(answer, _records(answer["alerts"]))
        alerts = (
            alerts
            or _suppressed(alert_filter, answer)
            or _faults_of_every_gpu(alert_filter, answer)
        )
    except GpustreamError as error:
        alerts, blind, remarks = [], [str(error)], []
    if alerts:
        status, word = FIRING_STATUS, alerts[0].tags["severity"]
        # A less severe alert may call for a stronger action, and whoever reads this line will do
        # what it says. So that alert is shown too.
        strongest = max(alerts, key=lambda alert: action_rank(alert.values))
        shown = [alerts[0]] if strongest is alerts[0] else [alerts[0], strongest]
        line = "; ".join(map(_summary, shown))
        if more := len(alerts) - len(shown):
            line += f", and {counted(more, 'more alert')}"
    elif blind:
        status, word, line = 1, "unknown", shorten("; ".join(blind), 400)
    else:
        status, word, line = 0, "ok", f"no alert of severity {alert_filter.severity} or above"
        if remarks:
            line += " on the node"
    line = "; ".join([line, *remarks])
    if as_json:
        summary = {"status": word, "message": line, "alerts": alerts, "blind": blind}
        click.echo(printable_json(msgspec.json.encode(summary)))
    else:
        click.echo(printable(f"{word.upper()}: {line}"))
    return status


def clear(
    socket: Path | None, names: tuple[str, ...], alert_filter: AlertFilter, as_json: bool
) -> int:
    """Ask the agent to resolve the chosen alerts. Return 1 if it refuses any, and otherwise 0."""
    client = Client(socket)
    alerts = alert_filter.select(client.ask("/v1/alerts")["alerts"])
    for name in names:
        if not any(_is_named_by(alert, name) for alert in alerts):
            raise GpustreamError(
                f"no firing alert has the id or the GPU {name!r}; `gpustream alerts` lists them"
            )
    if names:
        alerts = [alert for alert in alerts if any(_is_named_by(alert, name) for name in names)]
    if not alerts:
        if alert_filter != AlertFilter():
            raise GpustreamError("no firing alert matches")
        click.echo("No alert is firing.", err=as_json)
        return 0
    body = {"alert_ids": [alert.values["alert_id"] for alert in alerts]}
    outcomes = client.ask("/v1/clear", body)["outcomes"]
    for outcome in outcomes:
        [alert] = _records([outcome["alert"]])
        name = f"{alert.values['alert_id']} ({text.subject(alert.tags)}, {_rule_and_code(alert)})"
        if outcome["refused"]:
            note(f"not cleared: {name}: {outcome['refused']}")
        else:
            click.echo(jsonl.encode(alert) if as_json else printable(f"cleared {name}"))
    return 1 if any(outcome["refused"] for outcome in outcomes) else 0


def _records(items: Any) -> list[Record]:
    """Decode a list of records from the agent's answer."""
    return msgspec.convert(items, list[Record])


def _worst_first(alerts: Iterable[Record]) -> list[Record]:
    """Sort alerts by severity, then by the strength of their action, then by age."""
    return sorted(
        alerts, key=lambda alert: (-alert.rank, -action_rank(alert.values), alert.time_us)
    )


def _sink_remarks(answer: dict[str, Any]) -> list[str]:
    """Describe the sinks' problems, which a health check mentions but does not count as faults."""
    remarks = [f"the sink {name} is failing" for name in answer.get("failing", ())]
    lost = (alert for alert in _records(answer["alerts"]) if alert.tags.get("rule") == RECORDS_LOST)
    return remarks + [f"records were lost by {alert.tags['id']}" for alert in lost]


def _suppressed(alert_filter: AlertFilter, answer: dict[str, Any]) -> list[Record]:
    """Return the suppressed alerts that match a filter by GPU, rule or code.

    The filter may exclude the alert that suppresses them, and the fault would then go unreported.
    """
    is_narrow = alert_filter.gpus or alert_filter.rules or alert_filter.codes
    return _worst_first(alert_filter.select(answer.get("suppressed", []))) if is_narrow else []


def _faults_of_every_gpu(alert_filter: AlertFilter, answer: dict[str, Any]) -> list[Record]:
    """Return the critical alerts of the driver or a switch, which affect any GPU of `--gpu`."""
    if not alert_filter.gpus or not answer["gpus"]:
        return []
    alerts = alert_filter._replace(gpus=(), severity="critical").select(answer["alerts"])
    shared = (alert for alert in alerts if alert.tags["entity"] in ("node", "nvswitch"))
    return _worst_first(alert for alert in shared if alert.tags.get("rule") != "gpu_missing")


def _summary(alert: Record) -> str:
    """Describe an alert in one line: where it is, its message and its action."""
    line = shorten(f"{text.subject(alert.tags)}: {alert.values.get('message', '')}", 400)
    action = alert.values.get("action", "none")
    return line if action == "none" else f"{line} (action: {action})"


def _describe_known_gpus(gpus: list[dict[str, str]]) -> str:
    indexes = list(dict.fromkeys(gpu["index"] for gpu in gpus))
    return f"its GPUs are {listed(indexes)}" if gpus else "it reads no GPU itself"


def _concerns(alert: Record, gpu: str) -> bool:
    """Return whether the alert is on this GPU, or is on the node and lists the GPU as missing."""
    missing = str(alert.values.get("devices", "")).split(",")
    return _is_on_gpu(alert.tags, gpu) or any(
        names_gpu(gpu, {"id": device}) for device in missing if device
    )


def _is_on_gpu(tags: dict[str, str], gpu: str) -> bool:
    """Return whether these tags belong to the GPU that the user has named."""
    # Accept the name under which `top` shows the GPU.
    if (shown := _NAME_IN_TOP.fullmatch(gpu)) and not names_gpu(gpu, tags):
        host, initial, gpu = shown.groups()
        if host not in (None, tags["host"]) or not tags.get("vendor", "").startswith(initial):
            return False
    # A switch has an index too, but a bare number means a GPU.
    is_gpu = tags["entity"] == "gpu"
    return tags["id"] == gpu or (names_gpu(gpu, tags) and (is_gpu or not gpu.isdigit()))


def _could_name_a_gpu(name: str) -> bool:
    """Return whether the text has the form of a GPU's index, UUID, address or name in `top`."""
    return bool(_NAME_IN_TOP.fullmatch(name)) or names_gpu(name, {"id": name})


def _is_named_by(alert: Record, name: str) -> bool:
    """Return whether an argument of `clear` is the start of this alert's id, or names its GPU."""
    is_id = len(name) >= _SHORTEST_ID_PREFIX and str(alert.values["alert_id"]).startswith(
        name.lower()
    )
    return is_id or _concerns(alert, name)


def _rule_and_code(alert: Record) -> str:
    return " ".join(filter(None, map(alert.tags.get, ("rule", "code"))))


def _since(alert: Record) -> str:
    """Return the local time at which the alert's fault began."""
    return text.local_time(int(alert.values.get("since_us", alert.time_us)))


def _message(alert: Record) -> str:
    """Return the alert's message, and say so if the same alert has fired before."""
    message = str(alert.values.get("message", "-"))
    if isinstance(earlier := alert.values.get("earlier"), int) and earlier:
        message += f" (has fired {counted(earlier, 'time')} before)"
    return message


def _how_it_ended(firing: Record, resolution: Record) -> str:
    """Return the words in which a resolution explains itself, such as "the node has rebooted".

    They say more than its `reason`, which is `reset` for a reboot as well as for a GPU's reset.
    The life cycle appends them to the firing's message after a semicolon, or puts them in its
    place. A plugin may do neither, and then only the `reason` is known.
    """
    before, after = (str(record.values.get("message", "")) for record in (firing, resolution))
    if after in ("", before):
        return str(resolution.values["reason"])
    if after.startswith(f"{before}; "):
        return after.removeprefix(f"{before}; ")
    return after.rpartition("; ")[2]


def _print_table(time_headings: tuple[str, ...], rows: list[tuple[Record, list[str], str]]) -> None:
    """Print a table. Each row is an alert, its cells under `time_headings`, and its message."""
    # This is imported late because rich is slow to load, and `--check` is run often.
    from gpustream.cli.output import print_table

    print_table(
        ("ID", "SEVERITY", *time_headings, "WHERE", "RULE", "COUNT", "ACTION", "MESSAGE"),
        (
            [
                str(alert.values["alert_id"]),
                alert.tags["severity"],
                *times,
                _where(alert.tags),
                _rule_and_code(alert),
                str(alert.values.get("count", "-")),
                str(alert.values.get("action", "-")),
                message,
            ]
            for alert, times, message in rows
        ),
    )


def _where(tags: dict[str, str]) -> str:
    """Name an alert's subject, with its PCI address (unless that is its name) and its jobs."""
    address = tags.get("pci") if "index" in tags or tags.get("pci") != tags["id"] else None
    return " ".join(filter(None, (text.subject(tags), address, text.job_of(tags))))
