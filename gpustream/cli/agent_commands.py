"""The flags of the commands that talk to a running agent."""

import sys
from collections.abc import Callable
from pathlib import Path

import click

from gpustream.cli.usage import DRIVER, fail, json_option, parsed_by, socket_option
from gpustream.errors import NoAgent


def _selection_options(command: Callable[..., None]) -> Callable[..., None]:
    for flag, what in (
        ("--code", "with this code, such as 79"),
        ("--rule", "of this rule"),
        ("--gpu", "on this GPU: an index, a UUID or a PCI address"),
    ):
        command = click.option(flag, f"{flag[2:]}s", multiple=True, help=f"Only those {what}.")(
            command
        )
    return socket_option(json_option(command))


@click.command()
@click.option("-f", "--follow", is_flag=True, help="Go on printing alerts as they fire and end.")
@click.option("--history", is_flag=True, help="List past alerts too.")
@click.option(
    "--check",
    is_flag=True,
    help="Print one line. Exit 3 if an alert is firing, and 1 if the agent is dead or blind.",
)
@click.option(
    "--severity",
    type=click.Choice(["info", "warning", "critical"], case_sensitive=False),
    help="The least that counts.  [default: info; warning for --check]",
)
@_selection_options
def alerts(
    follow: bool,
    history: bool,
    check: bool,
    severity: str | None,
    socket: Path | None,
    as_json: bool,
    **chosen: tuple[str, ...],
) -> None:
    """List the running agent's alerts."""
    from gpustream.cli import alerts

    if check and (follow or history):
        raise click.UsageError("--check does not go with --follow or --history")
    selection = alerts.Selection(severity or ("warning" if check else "info"), **chosen)
    if check:
        sys.exit(alerts.check(socket, selection, as_json))
    if follow:
        alerts.follow(socket, selection, history, as_json)
    else:
        (alerts.show_history if history else alerts.show)(socket, selection, as_json)


@click.command()
@click.argument("names", metavar="[ALERT_ID|GPU]...", nargs=-1)
@_selection_options
def clear(
    names: tuple[str, ...], socket: Path | None, as_json: bool, **chosen: tuple[str, ...]
) -> None:
    """Resolve alerts that have been dealt with: all of them, or those chosen.

    An alert whose condition still holds is refused, and the exit status is then 1.
    """
    from gpustream.cli import alerts

    sys.exit(alerts.clear(socket, names, alerts.Selection("info", **chosen), as_json))


@click.command()
@click.option("--fields", "with_fields", is_flag=True, help="List each field too.")
@socket_option
@json_option
def status(with_fields: bool, socket: Path | None, as_json: bool) -> None:
    """Show the running agent's sources, queues and costs."""
    from gpustream.cli import status

    status.show(socket, with_fields, as_json)


@click.command()
@socket_option
def reload(socket: Path | None) -> None:
    """Have the running agent read its pipeline file again, as SIGHUP does."""
    from gpustream.cli import status

    if error := status.reload(socket):
        fail(f"{error}\ngpustream: not reloaded; the old pipeline runs on", 2)


@click.command()
@click.option(
    "--for",
    "seconds",
    metavar="DURATION",
    default="1h",
    show_default=True,
    callback=parsed_by("parse_duration"),
    help="Take the GPUs back after this long, if nobody has said `resume`.",
)
@socket_option
def release(seconds: float, socket: Path | None) -> None:
    """Have the running agent let go of the GPUs, so that they can be reset."""
    from gpustream.cli import status

    if not seconds:
        raise click.BadParameter("must be more than 0", param_hint="--for")
    status.release(socket, seconds)


@click.command()
@socket_option
def resume(socket: Path | None) -> None:
    """Have the running agent take the GPUs back."""
    from gpustream.cli import status

    status.resume(socket)


@click.command()
@click.option("--direct", is_flag=True, help="Read the GPUs, though an agent is running.")
@click.option("--driver", type=DRIVER, help="Read the GPUs through this one. Implies --direct.")
@click.option(
    "--interval",
    metavar="DURATION",
    default="1s",
    show_default=True,
    callback=parsed_by("parse_duration"),
    help="Between two updates.",
)
@click.option("--once", is_flag=True, help="Print one screen, as it does into a pipe.")
@socket_option
@json_option
def top(
    direct: bool,
    driver: str | None,
    interval: float,
    once: bool,
    socket: Path | None,
    as_json: bool,
) -> None:
    """Watch the GPUs, their processes and jobs, alerts and sinks. q quits.

    It shows what the running agent sees, or reads the GPUs itself if there is none.
    """
    from gpustream.cli.client import Client
    from gpustream.cli.top import feeds, terminal

    if not 0.1 <= interval <= 3600:
        raise click.BadParameter("must be from 100ms to 1h", param_hint="--interval")
    try:
        client = None if direct or driver else Client(socket)
        if client:
            client.ask("/v1/status")
    except NoAgent:
        if socket:
            raise
        client = None
    feed = feeds.of_agent(client) if client else feeds.direct(driver or "auto", interval)
    terminal.show(feed, interval, once, as_json)


COMMANDS = alerts, clear, status, top, reload, release, resume
