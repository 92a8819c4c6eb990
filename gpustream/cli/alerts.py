"""`gpustream alerts` and `gpustream clear`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import click
import msgspec

from gpustream.cli.client import Client
from gpustream.cli.usage import note
from gpustream.errors import GpustreamError
from gpustream.formats import jsonl, text
from gpustream.records import SEVERITIES, Record
from gpustream.watch.selectors import names_gpu
from gpustream.wording import counted, printable, shorten

FIRING_STATUS = 3
_LEAST_ID = 4


class Selection(NamedTuple):
    severity: str = "info"
    gpus: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()

    def among(self, items: Any) -> list[Record]:
        return [alert for alert in _records(items) if self.holds(alert)]

    def unwatched(self, gpus: list[dict[str, str]], rules: list[str] | None) -> list[str]:
        """A check on a mistyped name would pass for ever."""
        unknown = [
            f"GPU {name!r}" for name in self.gpus if not any(names_gpu(name, g) for g in gpus)
        ]
        unknown += [f"rule {name!r}" for name in self.rules if rules and name not in rules]
        return [f"the agent has no {what}" for what in unknown]

    def holds(self, alert: Record) -> bool:
        tags = alert.tags
        return (
            alert.rank >= SEVERITIES.index(self.severity)
            and (not self.gpus or any(_is_on(alert, gpu) for gpu in self.gpus))
            and (not self.rules or tags.get("rule") in self.rules)
            and (not self.codes or tags.get("code") in self.codes)
        )


def show(socket: Path | None, selection: Selection, as_json: bool) -> None:
    answer = Client(socket).ask("/v1/alerts")
    alerts = _worst_first(selection.among(answer["alerts"]))
    if as_json:
        click.echo(jsonl.encode_lines(alerts), nl=False)
    elif alerts:
        _print_table(("ID", "SEVERITY", "SINCE"), alerts, lambda a: [a.tags["severity"], _since(a)])
    else:
        click.echo("No alert is firing.")
    for spot in answer["blind"]:
        note(f"a fault could go unseen: {spot}")
    for sink in answer.get("failing", ()):
        note(f"the sink {sink} is failing; see `gpustream status`")


def show_history(socket: Path | None, selection: Selection, as_json: bool) -> None:
    records = selection.among(Client(socket).ask("/v1/alerts/history")["alerts"])
    if as_json:
        click.echo(jsonl.encode_lines(records), nl=False)
        return
    firings = {r.values["alert_id"]: r for r in reversed(records)}
    latest = {record.values["alert_id"]: record for record in records}

    def cells(alert: Record) -> list[str]:
        last = latest[alert.values["alert_id"]]
        ended = (
            f"{text.local_time(last.time_us)} {last.values['reason']}"
            if "reason" in last.values
            else ""
        )
        return [alert.tags["severity"], _since(alert), ended or "firing"]

    alerts = [
        last.with_values(last.values | {"message": firings[key].values.get("message", "")})
        for key, last in latest.items()
    ]
    if alerts:
        _print_table(("ID", "SEVERITY", "SINCE", "ENDED"), alerts, cells)
    else:
        click.echo("No alert is on record.")


def follow(socket: Path | None, selection: Selection, history: bool, as_json: bool) -> None:
    encode = jsonl.encode_lines if as_json else text.encode_lines
    for line in Client(socket).lines("/v1/alerts/follow" + "?history" * history):
        if selection.holds(alert := jsonl.decode(line)):
            click.echo(encode([alert]), nl=False)


def check(socket: Path | None, selection: Selection, as_json: bool) -> int:
    """Prints one line, and returns the exit status."""
    try:
        answer = Client(socket).ask("/v1/alerts")
        alerts, blind = _worst_first(selection.among(answer["alerts"])), answer["blind"]
        blind += selection.unwatched(answer["gpus"], answer["rules"])
    except GpustreamError as error:
        alerts, blind = [], [str(error)]
    if alerts:
        worst, more = alerts[0], len(alerts) - 1
        status, word = FIRING_STATUS, worst.tags["severity"]
        action = worst.values.get("action", "none")
        line = f"{text.subject(worst.tags)}: {worst.values.get('message', '')}"
        line = shorten(line, 400) + ("" if action == "none" else f" (action: {action})")
        line += f", and {counted(more, 'more alert')}" if more else ""
    elif blind:
        status, word, line = 1, "unknown", shorten("; ".join(blind), 400)
    else:
        status, word, line = 0, "ok", f"no alert of severity {selection.severity} or above"
    if as_json:
        summary = {"status": word, "message": line, "alerts": alerts, "blind": blind}
        click.echo(msgspec.json.encode(summary))
    else:
        click.echo(printable(f"{word.upper()}: {line}"))
    return status


def clear(socket: Path | None, names: tuple[str, ...], selection: Selection, as_json: bool) -> int:
    client = Client(socket)
    alerts = selection.among(client.ask("/v1/alerts")["alerts"])
    for name in names:
        if not any(_goes_by(alert, name) for alert in alerts):
            raise GpustreamError(f"no firing alert has the id or the GPU {name!r}")
    alerts = [a for a in alerts if not names or any(_goes_by(a, name) for name in names)]
    if not alerts:
        if selection != Selection():
            raise GpustreamError("no firing alert matches")
        click.echo("No alert is firing.", err=as_json)
        return 0
    body = {"alert_ids": [alert.values["alert_id"] for alert in alerts]}
    outcomes = client.ask("/v1/clear", body)["outcomes"]
    for outcome in outcomes:
        [alert] = _records([outcome["alert"]])
        name = f"{alert.values['alert_id']} ({text.subject(alert.tags)}, {_rule(alert)})"
        if outcome["refused"]:
            note(f"not cleared: {name}: {outcome['refused']}")
        else:
            click.echo(jsonl.encode(alert) if as_json else printable(f"cleared {name}"))
    return int(any(outcome["refused"] for outcome in outcomes))


def _records(items: Any) -> list[Record]:
    return msgspec.convert(items, list[Record])


def _worst_first(alerts: Iterable[Record]) -> list[Record]:
    return sorted(alerts, key=lambda alert: (-alert.rank, alert.time_us))


def _is_on(alert: Record, gpu: str) -> bool:
    # A switch has an index too, but a bare number means a GPU.
    is_gpu = alert.tags["entity"] == "gpu"
    return alert.tags["id"] == gpu or (names_gpu(gpu, alert.tags) and (is_gpu or not gpu.isdigit()))


def _goes_by(alert: Record, name: str) -> bool:
    is_id = len(name) >= _LEAST_ID and str(alert.values["alert_id"]).startswith(name.lower())
    return is_id or _is_on(alert, name)


def _rule(alert: Record) -> str:
    return " ".join(filter(None, map(alert.tags.get, ("rule", "code"))))


def _since(alert: Record) -> str:
    return text.local_time(int(alert.values.get("since_us", alert.time_us)))


def _print_table(
    headings: tuple[str, ...], alerts: list[Record], cells: Callable[[Record], list[str]]
) -> None:
    from gpustream.cli.output import print_table  # rich is slow to load, and a check is frequent

    rows = (
        [
            str(alert.values["alert_id"]),
            *cells(alert),
            " ".join(
                filter(
                    None, (text.subject(alert.tags), _address(alert.tags), text.job_of(alert.tags))
                )
            ),
            _rule(alert),
            *(str(alert.values.get(name, "-")) for name in ("count", "action", "message")),
        ]
        for alert in alerts
    )
    print_table((*headings, "WHERE", "RULE", "COUNT", "ACTION", "MESSAGE"), rows)


def _address(tags: dict[str, str]) -> str | None:
    return tags.get("pci") if "index" in tags or tags.get("pci") != tags["id"] else None
