"""`gpustream status`, `reload`, `release` and `resume`."""

from pathlib import Path

import click
import msgspec

from gpustream.cli.client import Client
from gpustream.errors import GpustreamError
from gpustream.formats import jsonl
from gpustream.records import Record, Value
from gpustream.units import format_duration, format_size, format_span
from gpustream.wording import counted, printable

_BOOKS = ("in", "written", "queued", "dropped", "rejected")


def show(socket: Path | None, with_fields: bool, as_json: bool) -> None:
    samples = msgspec.convert(Client(socket).ask("/v1/status")["samples"], list[Record])
    if as_json:
        click.echo(jsonl.encode_lines(samples), nl=False)
        return
    from gpustream.cli.output import print_table  # rich is slow to load

    def of(*roles: str) -> list[Record]:
        return [sample for role in roles for sample in samples if sample.tags["role"] == role]

    click.echo("\n".join(map(printable, _headlines(of("agent")[0]))))
    costs = of("fields", "group", *["field"] * with_fields)
    for headings, rows in (
        (("SOURCE", "RECORDS", "STATE"), [_source(sample) for sample in of("source")]),
        (("SINK", *map(str.upper, _BOOKS), "OLDEST", "STATE"), list(map(_sink, of("sink")))),
        (("WATCHED", "WATCHERS", "INTERVAL", "CACHE", "READ", "LATEST"), list(map(_cost, costs))),
    ):
        if rows:
            click.echo()
            print_table(headings, rows)


def reload(socket: Path | None) -> str | None:
    """Returns what is wrong with the file."""
    answer = Client(socket).ask("/v1/reload", {})
    if problems := answer.get("problems"):
        raise GpustreamError("\n  ".join(["reloaded, but these sources are down:", *problems]))
    if not answer["error"]:
        click.echo("Reloaded.")
    error: str | None = answer["error"]
    return error


def release(socket: Path | None, seconds: float) -> None:
    if error := Client(socket).ask("/v1/release", {"seconds": seconds})["error"]:
        raise GpustreamError(error)
    click.echo(f"The GPUs are free until `gpustream resume`, or for {format_duration(seconds)}.")


def resume(socket: Path | None) -> None:
    answer = Client(socket).ask("/v1/resume", {})
    if answer["error"]:
        raise GpustreamError(answer["error"])
    click.echo(
        "Watching the GPUs." if answer["open"] else "Opening the driver; see `gpustream status`."
    )


def _headlines(agent: Record) -> list[str]:
    values = agent.values
    uptime, cpu = float(values["uptime_seconds"]), float(values["cpu_seconds"])
    facts = [
        f"up {_span(uptime)}",
        f"CPU {cpu:.1f}s",
        f"memory {format_size(float(values.get('resident_bytes', 0)))}",
        f"{counted(int(values['alerts_firing']), 'alert')} firing",
    ]
    if downtime := values.get("downtime_seconds"):
        facts.append(f"down for {_span(downtime)} in all")
    lines = [f"{_name(agent)} on {agent.tags['host']}: {', '.join(facts)}"]
    if values["released"]:
        lines.append("The GPUs are released.")
    if stops := values.get("unclean_stops"):
        lines.append(
            f"It has stopped uncleanly {counted(int(stops), 'time')}, as by a kill or a power cut, "
            "which can cost the last samples."
        )
    if "storage_error" in values:
        lines.append(str(values["storage_error"]))
    if "reload_error" in values:
        lines += ["The last reload failed:", *str(values["reload_error"]).splitlines()]
    return lines


def _name(sample: Record) -> str:
    role, name = sample.tags["role"], sample.tags["id"]
    return name if role == "sink" else name.removeprefix(f"{role}/")


def _span(seconds: Value) -> str:
    return format_span(float(seconds))


def _source(sample: Record) -> list[str]:
    values = sample.values
    facts = [str(values.get("problem", "ok"))]
    if "assigned_partitions" in values:
        facts.append(counted(int(values["assigned_partitions"]), "partition"))
    if "lag_records" in values:
        facts.append(f"lag {values['lag_records']:,}")
    if values.get("records_skipped"):
        facts.append(f"{values['records_skipped']:,} skipped")
    if values.get("polls_missed"):
        facts.append(f"{counted(int(values['polls_missed']), 'poll')} missed")
    if values.get("lines_left_out"):
        facts.append(f"{counted(int(values['lines_left_out']), 'line')} left out")
    return [_name(sample), f"{values['records_in']:,}", "; ".join(facts)]


def _sink(sample: Record) -> list[str]:
    values = sample.values
    state = str(values.get("problem", "failing" if values.get("failing") else "ok"))
    if values["records_damaged"]:
        state += f"; {values['records_damaged']:,} of the dropped were damaged on disk"
    if deleted := values.get("dead_letters_deleted"):
        state += f"; {deleted:,} of the rejected are no longer in the dead letters"
    if "last_error" in values:
        state += (
            f"; last error {_span(values['last_error_age_seconds'])} ago: {values['last_error']}"
        )
    oldest = _span(values["oldest_age_seconds"]) if values["records_queued"] else "-"
    return [_name(sample), *(f"{values['records_' + book]:,}" for book in _BOOKS), oldest, state]


def _cost(sample: Record) -> list[str]:
    values, role = sample.values, sample.tags["role"]
    return [
        {"fields": "all fields", "group": f"group {_name(sample)}"}.get(role, _name(sample)),
        str(values["watchers"]),
        format_duration(float(values["interval_seconds"])),
        format_size(float(values["cache_bytes"])),
        *(_span(values[name]) for name in ("read_seconds", "latest_read_seconds")),
    ]
