"""Implements `gpustream alerts` and `gpustream clear`, by asking an agent or the server."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import click
import msgspec

from gpustream.alerts.selection import AlertFilter, concerns_gpu
from gpustream.cli.alert_filters import ask_for_alerts, decode, mistakes, require_valid, select
from gpustream.cli.client import connect
from gpustream.cli.usage import Target, note
from gpustream.errors import GpustreamError
from gpustream.formats import jsonl, text
from gpustream.formats.advice import how_it_ended
from gpustream.records import RECORDS_LOST, Record, action_rank, is_fault_of_node
from gpustream.wording import counted, printable, printable_json, shorten

FIRING_STATUS = 3
_SHORTEST_ID_PREFIX = 4


class Period(NamedTuple):
    """This holds `--since`, `--until` and `--limit`, which choose a part of the history."""

    since_us: int | None
    until_us: int | None
    limit: int

    def includes(self, record: Record) -> bool:
        """Return whether a firing or a resolution happened in the period."""
        until_us = record.time_us if self.until_us is None else self.until_us
        return (self.since_us or 0) <= record.time_us <= until_us


def show(target: Target, alert_filter: AlertFilter, as_json: bool) -> None:
    """Print the firing alerts, and warn on stderr of anything that could be hiding others."""
    client = connect(target)
    require_valid(client, alert_filter, [])
    answer = ask_for_alerts(client, alert_filter)
    alerts = _worst_first(select(alert_filter, answer["alerts"]))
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


def show_history(target: Target, alert_filter: AlertFilter, period: Period, as_json: bool) -> None:
    """Print one row for each alert on record, or with `as_json` each firing and resolution."""
    client = connect(target)
    answer = client.ask("/v1/alerts/history", **_history_query(target, alert_filter, period))
    past = decode(answer["alerts"])
    require_valid(client, alert_filter, past)
    # The server has filtered them already, and knows more of a lost GPU than its alert says.
    records = past if target.server else list(filter(alert_filter.matches, past))
    records = list(filter(period.includes, records))
    if answer.get("is_cut"):
        note(f"these are the latest {period.limit:,} alerts; raise --limit, or give --until")
    if as_json:
        click.echo(jsonl.encode_lines(records), nl=False)
        return
    earliest = {record.values["alert_id"]: record for record in reversed(records)}
    latest = {record.values["alert_id"]: record for record in records}
    rows = []
    for alert_id, last in latest.items():
        first = earliest[alert_id]
        ended = "still firing" if period.until_us is None else "not by then"
        message = _message(first)
        if "reason" in last.values:
            ended = text.local_time(last.time_us)
            # If the history has lost the firing, the resolution's message already says it all.
            if first is not last:
                message += f"; ended: {how_it_ended(first, last)}"
        rows.append((last, [_since(last), ended], message))
    if rows:
        _print_table(("SINCE", "ENDED"), rows)
    else:
        is_narrow = alert_filter != AlertFilter() or period.since_us or period.until_us
        click.echo("No alert on record matches." if is_narrow else "No alert is on record.")


def follow(
    target: Target, alert_filter: AlertFilter, history: Period | None, as_json: bool
) -> None:
    """Print each firing and resolution as it happens, until the agent or the server stops."""
    encode = jsonl.encode_lines if as_json else text.encode_lines
    client = connect(target)
    require_valid(client, alert_filter, [])
    query = {"history": 1, **_history_query(target, alert_filter, history)} if history else {}
    for line in client.lines("/v1/alerts/follow", **query):
        alert = jsonl.decode(line)
        if alert_filter.matches(alert) and (not history or history.includes(alert)):
            click.echo(encode([alert]), nl=False)


def check(target: Target, alert_filter: AlertFilter, as_json: bool) -> int:
    """Print the health of the node or the cluster in one line, and return the exit status.

    Scripts read the line's first word, so that must stay `OK`, `UNKNOWN` or a severity.
    """
    try:
        answer = ask_for_alerts(client := connect(target), alert_filter)
        alerts = _worst_first(select(alert_filter, answer["alerts"]))
        blind = answer["blind"]
        if not alert_filter.rules:
            # Alerts about jobs and sinks are no fault of the node, so they count only if `--rule`
            # names them.
            alerts = list(filter(is_fault_of_node, alerts))
        remarks = _sink_remarks(answer)
        blind += mistakes(client, alert_filter, answer, decode(answer["alerts"]))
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
        if target.server:
            line += (
                " that matches"
                if alert_filter.rules or alert_filter.codes or alert_filter.gpus
                else ""
            )
            line += " on those hosts" if alert_filter.hosts else " in the cluster"
        elif remarks:
            line += " on the node"
    line = "; ".join([line, *remarks])
    if as_json:
        summary = {"status": word, "message": line, "alerts": alerts, "blind": blind}
        click.echo(printable_json(msgspec.json.encode(summary)))
    else:
        click.echo(printable(f"{word.upper()}: {line}"))
    return status


def clear(target: Target, names: tuple[str, ...], alert_filter: AlertFilter, as_json: bool) -> int:
    """Have the chosen alerts resolved. Return 1 if any is refused, and otherwise 0."""
    client = connect(target)
    alerts = select(alert_filter, ask_for_alerts(client, alert_filter)["alerts"])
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
        [alert] = decode([outcome["alert"]])
        name = f"{alert.values['alert_id']} ({text.subject(alert.tags)}, {_rule_and_code(alert)})"
        if outcome["refused"]:
            note(f"not cleared: {name}: {outcome['refused']}")
        else:
            click.echo(jsonl.encode(alert) if as_json else printable(f"cleared {name}"))
    return 1 if any(outcome["refused"] for outcome in outcomes) else 0


def _history_query(target: Target, alert_filter: AlertFilter, period: Period) -> dict[str, object]:
    """Return the query by which a server chooses its history. An agent sends all that it has."""
    severity, gpus, rules, codes, hosts = alert_filter
    filters = {"severity": severity, "gpu": gpus, "rule": rules, "code": codes, "host": hosts}
    return {**filters, **period._asdict()} if target.server else {}


def _worst_first(alerts: Iterable[Record]) -> list[Record]:
    """Sort alerts by severity, then by the strength of their action, then by age."""
    return sorted(
        alerts, key=lambda alert: (-alert.rank, -action_rank(alert.values), alert.time_us)
    )


def _sink_remarks(answer: dict[str, Any]) -> list[str]:
    """Describe the sinks' problems, which a health check mentions but does not count as faults."""
    remarks = [f"the sink {name} is failing" for name in answer.get("failing", ())]
    lost = (alert for alert in decode(answer["alerts"]) if alert.tags.get("rule") == RECORDS_LOST)
    return remarks + [f"records were lost by {alert.tags['id']}" for alert in lost]


def _suppressed(alert_filter: AlertFilter, answer: dict[str, Any]) -> list[Record]:
    """Return the suppressed alerts that match a filter by GPU, rule or code.

    The filter may exclude the alert that suppresses them, and the fault would then go unreported.
    """
    is_narrow = alert_filter.gpus or alert_filter.rules or alert_filter.codes
    return _worst_first(select(alert_filter, answer.get("suppressed", []))) if is_narrow else []


def _faults_of_every_gpu(alert_filter: AlertFilter, answer: dict[str, Any]) -> list[Record]:
    """Return the critical alerts of the driver or a switch, which affect any GPU of `--gpu`."""
    if not alert_filter.gpus or not answer["gpus"]:
        return []
    alerts = select(alert_filter._replace(gpus=(), severity="critical"), answer["alerts"])
    shared = (alert for alert in alerts if alert.tags["entity"] in ("node", "nvswitch"))
    return _worst_first(alert for alert in shared if alert.tags.get("rule") != "gpu_missing")


def _summary(alert: Record) -> str:
    """Describe an alert in one line: where it is, its message and its action."""
    line = shorten(f"{text.subject(alert.tags)}: {alert.values.get('message', '')}", 400)
    action = alert.values.get("action", "none")
    line += "" if action == "none" else f" (action: {action})"
    return f"{line} (silenced)" if alert.values.get("silenced") else line


def _is_named_by(alert: Record, name: str) -> bool:
    """Return whether an argument of `clear` is the start of this alert's id, or names its GPU."""
    is_id = len(name) >= _SHORTEST_ID_PREFIX and str(alert.values["alert_id"]).startswith(
        name.lower()
    )
    return is_id or concerns_gpu(alert, name)


def _rule_and_code(alert: Record) -> str:
    return " ".join(filter(None, map(alert.tags.get, ("rule", "code"))))


def _since(alert: Record) -> str:
    """Return the local time at which the alert's fault began."""
    return text.local_time(int(alert.values.get("since_us", alert.time_us)))


def _message(alert: Record) -> str:
    """Return the alert's message. Add whether it has fired before, is silenced, or is taken on."""
    message = str(alert.values.get("message", "-"))
    if isinstance(earlier := alert.values.get("earlier"), int) and earlier:
        message += f" (has fired {counted(earlier, 'time')} before)"
    if isinstance(until_us := alert.values.get("silenced_until_us"), int):
        message += f" [silenced until {text.local_time(until_us)}]"
    if by := alert.values.get("acknowledged_by"):
        remark = alert.values.get("acknowledged_note")
        message += f" [{by} is on it: {remark}]" if remark else f" [{by} is on it]"
    return message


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
