"""Declares the commands that talk to a running agent, and their flags."""

import sys
from collections.abc import Callable
from pathlib import Path

import click

from gpustream.cli.usage import (
    DRIVER,
    Target,
    fail,
    host_option,
    json_option,
    parsed_by,
    require_order,
    socket_option,
    target_options,
    time_option,
)
from gpustream.errors import NoAgent


def _selection_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the filters that `alerts` and `clear` share, and their other common flags."""
    for flag, name, description in (
        ("--code", "codes", "Only alerts with this fault code, such as 79 for Xid 79."),
        ("--rule", "rules", "Only alerts of the rule with this name."),
        (
            "--gpu",
            "gpus",
            "Only alerts on this GPU, given by index, UUID, serial number or PCI address.",
        ),
    ):
        option = click.option(flag, name, multiple=True, help=f"{description} May be repeated.")
        command = option(command)
    return host_option("Only alerts of these hosts")(target_options(json_option(command)))


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Keep printing alerts as they fire and resolve.")
@click.option("--history", is_flag=True, help="Also list resolved alerts, and how each ended.")
@click.option(
    "--check",
    is_flag=True,
    help="Print one line for a health check. It begins with OK (exit status 0), WARNING or "
    "CRITICAL (3), or UNKNOWN (1) if the agent does not answer or could be missing a fault.",
)
@click.option(
    "--severity",
    type=click.Choice(["info", "warning", "critical"], case_sensitive=False),
    help="Only alerts of this severity or above.  [default: info; warning for --check]",
)
@time_option("--since", "List the history from this time, such as '2026-03-28 22:00' or 12h (ago).")
@time_option("--until", "List the history up to this time.")
@click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    default=1000,
    show_default=True,
    help="The most alerts to list from a server's history.",
)
@_selection_options
def alerts(
    follow: bool,
    history: bool,
    check: bool,
    severity: str | None,
    since_us: int | None,
    until_us: int | None,
    limit: int,
    target: Target,
    as_json: bool,
    **filters: tuple[str, ...],
) -> None:
    """List the firing alerts of this node or of the cluster, the worst first.

    ID is what `gpustream clear` and `gpustream ack` take. RULE is the rule that fired, with the
    fault's code if it has one. COUNT is how many times the fault has occurred during this alert.
    ACTION is what to do about it.
    """
    from gpustream.alerts.selection import AlertFilter
    from gpustream.cli import alerts

    history = history or since_us is not None or until_us is not None
    if check and (follow or history):
        raise click.UsageError("--check cannot be combined with --follow or --history")
    if follow and until_us is not None:
        raise click.UsageError("--follow cannot be combined with --until")
    require_order(since_us, until_us)
    period = alerts.Period(since_us, until_us, limit)
    alert_filter = AlertFilter(severity or ("warning" if check else "info"), **filters)
    if check:
        sys.exit(alerts.check(target, alert_filter, as_json))
    if follow:
        alerts.follow(target, alert_filter, period if history else None, as_json)
    elif history:
        alerts.show_history(target, alert_filter, period, as_json)
    else:
        alerts.show(target, alert_filter, as_json)


@click.command()
@click.argument("names", metavar="[ALERT_ID|GPU]...", nargs=-1)
@_selection_options
def clear(
    names: tuple[str, ...], target: Target, as_json: bool, **filters: tuple[str, ...]
) -> None:
    """Resolve alerts whose fault you have dealt with.

    Name each alert by its ID, of which the first four characters are enough, or name a GPU to clear
    all its alerts. With no argument and no filter, every firing alert is cleared.

    An alert whose fault is still present is not cleared, and the exit status is then 1. A server
    clears only the alerts of agents that have stopped, are silent or send no heartbeats.
    """
    from gpustream.alerts.selection import AlertFilter
    from gpustream.cli import alerts

    sys.exit(alerts.clear(target, names, AlertFilter("info", **filters), as_json))


@click.command()
@click.option("--fields", "with_fields", is_flag=True, help="Also show the cost of each field.")
@socket_option
@json_option
def status(with_fields: bool, socket: Path | None, as_json: bool) -> None:
    """Show the state of the running agent's sources and sinks.

    Each record that a sink has RECEIVED is in one of four columns: WRITTEN (delivered), QUEUED
    (waiting), DROPPED (lost, as when the queue was full) or REJECTED (refused by the destination).
    The last table shows the memory and the time that reading the GPUs takes.
    """
    from gpustream.cli import status

    status.show(socket, with_fields, as_json)


@click.command()
@socket_option
def reload(socket: Path | None) -> None:
    """Make the running agent read its pipeline file again.

    SIGHUP does the same. If the file is invalid, the old pipeline keeps running, and the exit
    status is 2.
    """
    from gpustream.cli import status

    if error := status.reload(socket):
        fail(f"{error}\ngpustream: not reloaded; the old pipeline is still running", 2)


@click.command()
@click.option(
    "--for",
    "seconds",
    metavar="DURATION",
    default="1h",
    show_default=True,
    callback=parsed_by("parse_duration"),
    help="Take the GPUs back after this long, if nobody has run `gpustream resume`.",
)
@socket_option
def release(seconds: float, socket: Path | None) -> None:
    """Make the agent close the GPUs, so that they can be reset.

    There are no samples until you run `gpustream resume`, or the time of --for is over.
    """
    from gpustream.cli import status

    if not seconds:
        raise click.BadParameter("must be more than 0", param_hint="--for")
    status.release(socket, seconds)


@click.command()
@socket_option
def resume(socket: Path | None) -> None:
    """Make the agent open the GPUs again after `release`."""
    from gpustream.cli import status

    status.resume(socket)


@click.command()
@click.option("--direct", is_flag=True, help="Read the GPUs directly, even if an agent is running.")
@click.option("--driver", type=DRIVER, help="Read the GPUs through this driver. Implies --direct.")
@click.option(
    "--interval",
    metavar="DURATION",
    default="1s",
    show_default=True,
    callback=parsed_by("parse_duration"),
    help="The time between two updates of the screen.",
)
@click.option(
    "--once", is_flag=True, help="Print one screen and exit. This is the default in a pipe."
)
@target_options
@json_option
def top(
    direct: bool,
    driver: str | None,
    interval: float,
    once: bool,
    target: Target,
    as_json: bool,
) -> None:
    """Watch the GPUs, processes, jobs, alerts and sinks.

    This shows what the running agent sees, or reads the GPUs directly if there is no agent. With
    --server it shows the whole cluster. Press q
    to quit, the arrow keys to scroll, and a to hide or show the GPUs, which makes room for the
    alerts.
    """
    from gpustream.cli.client import connect
    from gpustream.cli.top import feeds, terminal

    if not 0.1 <= interval <= 3600:
        raise click.BadParameter("must be from 100ms to 1h", param_hint="--interval")
    try:
        client = None if direct or driver else connect(target)
        if client and not client.is_server:
            client.ask("/v1/status")
    except NoAgent:
        if target.socket:
            raise
        client = None
    feed = feeds.from_agent(client) if client else feeds.from_gpus(driver or "auto", interval)
    terminal.show(feed, interval, once, as_json)


@click.command()
@click.argument("name", metavar="GPU|ALERT_ID")
@click.option(
    "-o",
    "--output",
    metavar="FILE.html",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    help="Write the report to this file.",
)
@socket_option
@json_option
def report(name: str, output: Path | None, socket: Path | None, as_json: bool) -> None:
    """Write what happened around a fault, and what a return needs.

    The report is one HTML file, made from the running agent's flight recorder. Name an alert by its
    id, or a GPU by its index, UUID, serial number or PCI address. The GPU may be lost by now. For a
    stalled job, give the job's id. With --json, the records are printed.
    """
    from gpustream.cli import report

    if not output and not as_json:
        raise click.UsageError("give -o FILE.html, or --json")
    report.write(socket, name, output, as_json)


COMMANDS = alerts, clear, report, status, top, reload, release, resume
