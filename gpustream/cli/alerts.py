"""`gpustream alerts` and `gpustream clear`."""

import re
from collections.abc import Callable, Iterable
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
_LEAST_ID = 4
_AS_IN_TOP = re.compile(r"(?:([^:]+):)?([an]?)([0-9]{1,6})")
_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")


class Selection(NamedTuple):
    severity: str = "info"
    gpus: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    codes: tuple[str, ...] = ()

    def among(self, items: Any) -> list[Record]:
        return [alert for alert in _records(items) if self.holds(alert)]

    def mistakes(self, answer: dict[str, Any], alerts: list[Record]) -> list[str]:
        """Describe each filter that can match nothing, and so would say "no alert" for ever.

        `answer` is the agent's, and `alerts` are any that it has on record.
        """
        devices = [*answer["gpus"], *(alert.tags for alert in alerts)]
        found = [
            f"the agent has no GPU {name!r}; {_known_gpus(answer['gpus'])}"
            for name in self.gpus
            if not any(_is_on(tags, name) for tags in devices)
        ]
        rules = [*(answer["rules"] or ()), *(alert.tags.get("rule", "") for alert in alerts)]
        found += [
            f"the agent has no rule {name!r}; {hint(name, rules, 'see its pipeline')}"
            for name in self.rules
            if answer["rules"] and name not in rules
        ]
        codes = [code for own in table().values() for code in own if not code.isdigit()]
        codes += [alert.tags.get("code", "") for alert in alerts]
        return found + [
            f"no fault has the code {code!r}; {hint(code, codes, 'an Xid is written as a number')}"
            for code in self.codes
            if answer["rules"] and not _NUMBER.fullmatch(code) and code not in codes
        ]

    def require_valid(self, client: Client, alerts: list[Record]) -> None:
        if self.gpus or self.rules or self.codes:
            answer = client.ask("/v1/alerts")
            # An agent behind Kafka has no list of GPUs, so any name of a GPU may come up there.
            gpus = self.gpus if answer["gpus"] else tuple(filterfalse(_could_name_a_gpu, self.gpus))
            known = alerts + _records(answer["alerts"])
            if mistakes := self._replace(gpus=gpus).mistakes(answer, known):
                raise GpustreamError("; ".join(mistakes))

    def holds(self, alert: Record) -> bool:
        tags = alert.tags
        return (
            alert.rank >= SEVERITIES.index(self.severity)
            and (not self.gpus or any(_concerns(alert, gpu) for gpu in self.gpus))
            and (not self.rules or tags.get("rule") in self.rules)
            and (not self.codes or tags.get("code") in self.codes)
        )


def show(socket: Path | None, selection: Selection, as_json: bool) -> None:
    selection.require_valid(client := Client(socket), [])
    answer = client.ask("/v1/alerts")
    alerts = _worst_first(selection.among(answer["alerts"]))
    if as_json:
        click.echo(jsonl.encode_lines(alerts), nl=False)
    elif alerts:
        _print_table(("ID", "SEVERITY", "SINCE"), alerts, lambda a: [a.tags["severity"], _since(a)])
    else:
        click.echo(
            "No alert is firing." if selection == Selection() else "No firing alert matches."
        )
    for alert in () if alerts else _suppressed(selection, answer):
        note(f"another alert stands for this one: {_summary(alert)}")
    for spot in answer["blind"]:
        note(f"a fault could go unseen: {spot}")
    for sink in answer.get("failing", ()):
        note(f"the sink {sink} is failing; see `gpustream status`")


def show_history(socket: Path | None, selection: Selection, as_json: bool) -> None:
    past = _records((client := Client(socket)).ask("/v1/alerts/history")["alerts"])
    selection.require_valid(client, past)
    records = list(filter(selection.holds, past))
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
    selection.require_valid(client := Client(socket), [])
    for line in client.lines("/v1/alerts/follow" + "?history" * history):
        if selection.holds(alert := jsonl.decode(line)):
            click.echo(encode([alert]), nl=False)


def check(socket: Path | None, selection: Selection, as_json: bool) -> int:
    """Prints one line, and returns the exit status."""
    try:
        answer = Client(socket).ask("/v1/alerts")
        alerts, blind = _worst_first(selection.among(answer["alerts"])), answer["blind"]
        if not selection.rules:  # whoever names such a rule wants to hear of it
            alerts = list(filter(is_fault_of_node, alerts))
        remarks = _about_the_sinks(answer)
        blind += selection.mistakes(answer, _records(answer["alerts"]))
        alerts = alerts or _suppressed(selection, answer) or _of_every_gpu(selection, answer)
    except GpustreamError as error:
        alerts, blind, remarks = [], [str(error)], []
    if alerts:
        status, word = FIRING_STATUS, alerts[0].tags["severity"]
        # A milder alert may call for more, and whoever reads this line will do what it says.
        strongest = max(alerts, key=lambda alert: action_rank(alert.values))
        shown = [alerts[0]] if strongest is alerts[0] else [alerts[0], strongest]
        line, more = "; ".join(map(_summary, shown)), len(alerts) - len(shown)
        line += f", and {counted(more, 'more alert')}" if more else ""
    elif blind:
        status, word, line = 1, "unknown", shorten("; ".join(blind), 400)
    else:
        status, word, line = 0, "ok", f"no alert of severity {selection.severity} or above"
        line = f"{line} on the node" if remarks else line
    line = "; ".join([line, *remarks])
    if as_json:
        summary = {"status": word, "message": line, "alerts": alerts, "blind": blind}
        click.echo(printable_json(msgspec.json.encode(summary)))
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
    return sorted(alerts, key=lambda one: (-one.rank, -action_rank(one.values), one.time_us))


def _about_the_sinks(answer: dict[str, Any]) -> list[str]:
    """Return what a health check should mention, though it is no fault of the node."""
    remarks = [f"the sink {name} is failing" for name in answer.get("failing", ())]
    lost = (a for a in _records(answer["alerts"]) if a.tags.get("rule") == RECORDS_LOST)
    return remarks + [f"records were lost by {alert.tags['id']}" for alert in lost]


def _suppressed(selection: Selection, answer: dict[str, Any]) -> list[Record]:
    """Return the matching faults that are suppressed behind an alert which the filter excludes."""
    is_narrow = selection.gpus or selection.rules or selection.codes
    return _worst_first(selection.among(answer.get("suppressed", []))) if is_narrow else []


def _of_every_gpu(selection: Selection, answer: dict[str, Any]) -> list[Record]:
    """Return the critical faults of the driver or the fabric, from which no chosen GPU is safe."""
    if not selection.gpus or not answer["gpus"]:
        return []
    alerts = selection._replace(gpus=(), severity="critical").among(answer["alerts"])
    shared = (one for one in alerts if one.tags["entity"] in ("node", "nvswitch"))
    return _worst_first(one for one in shared if one.tags.get("rule") != "gpu_missing")


def _summary(alert: Record) -> str:
    line = shorten(f"{text.subject(alert.tags)}: {alert.values.get('message', '')}", 400)
    action = alert.values.get("action", "none")
    return line if action == "none" else f"{line} (action: {action})"


def _known_gpus(gpus: list[dict[str, str]]) -> str:
    indexes = list(dict.fromkeys(gpu["index"] for gpu in gpus))
    return f"its GPUs are {listed(indexes)}" if gpus else "it reads no GPU itself"


def _concerns(alert: Record, gpu: str) -> bool:
    """Return whether the alert is on this GPU, or is the node's and names the GPU as missing."""
    named = str(alert.values.get("devices", "")).split(",")
    return _is_on(alert.tags, gpu) or any(names_gpu(gpu, {"id": one}) for one in named if one)


def _is_on(tags: dict[str, str], gpu: str) -> bool:
    # `top` puts the host, and the vendor's initial, before an index where it has to.
    if (shown := _AS_IN_TOP.fullmatch(gpu)) and not names_gpu(gpu, tags):
        host, initial, gpu = shown.groups()
        if host not in (None, tags["host"]) or not tags.get("vendor", "").startswith(initial):
            return False
    # A switch has an index too, but a bare number means a GPU.
    is_gpu = tags["entity"] == "gpu"
    return tags["id"] == gpu or (names_gpu(gpu, tags) and (is_gpu or not gpu.isdigit()))


def _could_name_a_gpu(name: str) -> bool:
    return bool(_AS_IN_TOP.fullmatch(name)) or names_gpu(name, {"id": name})


def _goes_by(alert: Record, name: str) -> bool:
    is_id = len(name) >= _LEAST_ID and str(alert.values["alert_id"]).startswith(name.lower())
    return is_id or _concerns(alert, name)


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
