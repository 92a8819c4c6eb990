"""Implements `gpustream status`, `reload`, `release` and `resume`, by asking the running agent."""

from pathlib import Path

import click
import msgspec

from gpustream.cli.client import Client, agent_or_local_server
from gpustream.errors import GpustreamError
from gpustream.formats import jsonl
from gpustream.records import Record, Value
from gpustream.units import format_duration, format_size, format_span
from gpustream.wording import counted, printable

_SOURCE_HEADINGS = ("SOURCE", "RECORDS READ", "STATE")
_SINK_COUNTS = {
    "RECEIVED": "records_in",
    "WRITTEN": "records_written",
    "QUEUED": "records_queued",
    "DROPPED": "records_dropped",
    "REJECTED": "records_rejected",
}
_SINK_HEADINGS = ("SINK", *_SINK_COUNTS, "OLDEST QUEUED", "STATE")
_COST_HEADINGS = ("FIELDS", "WATCHERS", "INTERVAL", "CACHE", "TOTAL READ TIME", "LAST READ TIME")


def show(socket: Path | None, with_fields: bool, as_json: bool) -> None:
    """Print a summary of the agent, and tables of its sources, its sinks and its fields' costs."""
    samples = msgspec.convert(
        agent_or_local_server(socket).ask("/v1/status")["samples"], list[Record]
    )
    if as_json:
        click.echo(jsonl.encode_lines(samples), nl=False)
        return
    from gpustream.cli.output import print_table  # This is late, as rich is slow to load.

    def with_roles(*roles: str) -> list[Record]:
        return [sample for role in roles for sample in samples if sample.tags["role"] == role]

    click.echo("\n".join(map(printable, _headlines(with_roles("agent")[0]))))
    costs = with_roles("fields", "group")
    if with_fields:
        costs += with_roles("field")
    for headings, rows in (
        (_SOURCE_HEADINGS, list(map(_source_row, with_roles("source")))),
        (_SINK_HEADINGS, list(map(_sink_row, with_roles("sink")))),
        (_COST_HEADINGS, list(map(_cost_row, costs))),
    ):
        if rows:
            click.echo()
            print_table(headings, rows)


def reload(socket: Path | None) -> str | None:
    """Ask the agent to reload its pipeline file. Return why it refused the file, if it did.

    Raise GpustreamError if the file was accepted, but a source could not be opened.
    """
    answer = agent_or_local_server(socket).ask("/v1/reload", {})
    if problems := answer.get("problems"):
        raise GpustreamError("\n  ".join(["reloaded, but these sources are down:", *problems]))
    if not answer["error"]:
        click.echo("Reloaded.")
    error: str | None = answer["error"]
    if error and "environment variable" in error:
        error += (
            "\nThe agent keeps the environment that it was started with; restart it to change that."
        )
    return error


def release(socket: Path | None, seconds: float) -> None:
    """Ask the agent to close the GPUs for at most this long."""
    if error := Client(socket).ask("/v1/release", {"seconds": seconds})["error"]:
        raise GpustreamError(error)
    click.echo(f"The GPUs are free until `gpustream resume`, or for {format_duration(seconds)}.")


def resume(socket: Path | None) -> None:
    """Ask the agent to open the GPUs again."""
    answer = Client(socket).ask("/v1/resume", {})
    if answer["error"]:
        raise GpustreamError(answer["error"])
    click.echo(
        "Watching the GPUs."
        if answer["open"]
        else "The driver is not open yet; `gpustream status` shows when it is."
    )


def _headlines(agent: Record) -> list[str]:
    """Return the lines above the tables: the agent's own figures, and then its problems."""
    values = agent.values
    uptime, cpu = float(values["uptime_seconds"]), float(values["cpu_seconds"])
    facts = [
        f"up {_duration_text(uptime)}",
        f"CPU time {cpu:.1f}s",
        f"memory {format_size(float(values.get('resident_bytes', 0)))}",
        f"{counted(int(values['alerts_firing']), 'alert')} firing",
    ]
    if downtime := values.get("downtime_seconds"):
        facts.append(f"earlier downtime {_duration_text(downtime)} in total")
    lines = [f"{_component_name(agent)} on {agent.tags['host']}: {', '.join(facts)}"]
    if values["released"]:
        lines.append(
            "The GPUs are released, so they are not sampled. `gpustream resume` ends that."
        )
    if stops := values.get("unclean_stops"):
        lines.append(
            f"The agent has stopped abruptly {counted(int(stops), 'time')}, as after a kill or a "
            "power cut. The samples just before such a stop may have been lost."
        )
    if "storage_error" in values:
        lines.append(str(values["storage_error"]))
    if "reload_error" in values:
        lines += [
            "The last reload failed, so the old pipeline is still running:",
            *str(values["reload_error"]).splitlines(),
        ]
    return lines


def _component_name(sample: Record) -> str:
    role, name = sample.tags["role"], sample.tags["id"]
    return name if role == "sink" else name.removeprefix(f"{role}/")


def _duration_text(seconds: Value) -> str:
    return format_span(float(seconds))


def _source_row(sample: Record) -> list[str]:
    values = sample.values
    facts = [str(values.get("problem", "ok"))]
    if "assigned_partitions" in values:
        facts.append(counted(int(values["assigned_partitions"]), "partition"))
    if "lag_records" in values:
        facts.append(f"lag of {counted(int(values['lag_records']), 'record')}")
    if values.get("records_skipped"):
        facts.append(f"{counted(int(values['records_skipped']), 'record')} skipped")
    if values.get("polls_missed"):
        facts.append(f"{counted(int(values['polls_missed']), 'poll')} missed")
    if values.get("lines_left_out"):
        facts.append(f"{counted(int(values['lines_left_out']), 'line')} left out")
    return [_component_name(sample), f"{values['records_in']:,}", "; ".join(facts)]


def _sink_row(sample: Record) -> list[str]:
    values = sample.values
    state = str(values.get("problem", "failing" if values.get("failing") else "ok"))
    if lag := values.get("lag_records"):
        state += f"; {counted(int(lag), 'message')} behind in Kafka"
    if values["records_damaged"]:
        state += f"; {values['records_damaged']:,} of the dropped records were damaged on disk"
    if deleted := values.get("dead_letters_deleted"):
        state += f"; {deleted:,} of the rejected records have been deleted from the dead letters"
    if "last_error" in values:
        age = _duration_text(values["last_error_age_seconds"])
        state += f"; last error {age} ago: {values['last_error']}"
    oldest = _duration_text(values["oldest_age_seconds"]) if values["records_queued"] else "-"
    return [
        _component_name(sample),
        *(f"{values[name]:,}" for name in _SINK_COUNTS.values()),
        oldest,
        state,
    ]


def _cost_row(sample: Record) -> list[str]:
    """Return the row that shows what it costs to read a field, a group or all fields."""
    values, role = sample.values, sample.tags["role"]
    return [
        {"fields": "all fields", "group": f"group {_component_name(sample)}"}.get(
            role, _component_name(sample)
        ),
        str(values["watchers"]),
        format_duration(float(values["interval_seconds"])),
        format_size(float(values["cache_bytes"])),
        *(_duration_text(values[name]) for name in ("read_seconds", "latest_read_seconds")),
    ]
