"""Declares the commands about a whole cluster, and their flags."""

from pathlib import Path
from typing import Any

import click

from gpustream.cli.usage import (
    Target,
    checked_host_lists,
    host_option,
    json_option,
    parsed_by,
    require_order,
    run_options,
    server_option,
    target_options,
    time_option,
)

_FILE = click.Path(path_type=Path, readable=False)


@click.command()
@click.option(
    "--listen",
    metavar="ADDRESS",
    default="127.0.0.1:9410",
    show_default=True,
    help="The address for agents, commands and browsers. Give :PORT for every interface.",
)
@click.option(
    "--state-dir",
    metavar="FOLDER",
    type=_FILE,
    help="The folder for the database.  [default: as for a pipeline named server]",
)
@click.option("--brokers", metavar="LIST", help="Also read from these Kafka brokers.")
@click.option("--topic", multiple=True, help="The topic to read. May be repeated.")
@click.option("--tls-cert", metavar="FILE", type=_FILE, help="Serve HTTPS with this certificate.")
@click.option("--tls-key", metavar="FILE", type=_FILE, help="The certificate's private key.")
@click.option(
    "--demo", is_flag=True, help="Make up 64 nodes with a month of history. Keep nothing."
)
@click.option(
    "--print-pipeline",
    is_flag=True,
    help="Print the equivalent pipeline file, to which you can add pagers, and exit.",
)
@run_options
def server(**flags: Any) -> None:
    """Serve the state and the history of a whole cluster.

    Agents reach it with a `server` sink, or through Kafka. People open its address in a browser, or
    use the commands that take --server.

    On any address but loopback it needs two tokens in its environment: $GPUSTREAM_AGENT_TOKEN, with
    which agents can only send, and $GPUSTREAM_TOKEN, for people.
    """
    from gpustream.cli import server_plan
    from gpustream.cli.drop_ins.common import launch

    launch(lambda: server_plan.make(flags), flags)


@click.command()
@click.argument("hosts", metavar="[HOSTS]...", nargs=-1, callback=checked_host_lists)
@click.option(
    "--needs-action",
    is_flag=True,
    help="Only the nodes that are critical or silent, or that need a reset, a reboot or a repair.",
)
@click.option("--hostlist", is_flag=True, help="Print only the names, as in n[01-04,07].")
@click.option(
    "--forget",
    is_flag=True,
    help="Forget the HOSTS, which are retired. This ends their alerts, and keeps their history.",
)
@server_option
@json_option
def nodes(
    hosts: tuple[str, ...],
    needs_action: bool,
    hostlist: bool,
    forget: bool,
    server: str,
    as_json: bool,
) -> None:
    """List the cluster's nodes, with their health.

    HOSTS are names or lists, such as n01, 'n[01-04,07]' or 'gpu-*'. STATUS is ok, warning,
    critical, unknown, silent (its heartbeats have stopped) or stopped (its agent has said goodbye).
    ACTION is the strongest that any of the node's faults calls for.
    """
    from gpustream.cli import cluster

    if hostlist and as_json:
        raise click.UsageError("--hostlist and --json cannot be combined")
    if not forget:
        cluster.show_nodes(server, hosts, needs_action, hostlist, as_json)
    elif not hosts or needs_action or hostlist:
        raise click.UsageError(
            "--forget needs HOSTS, and takes neither --needs-action nor --hostlist"
        )
    else:
        cluster.forget(server, hosts, as_json)


@click.command()
@click.option(
    "--by",
    type=click.Choice(["host", "serial"]),
    default="host",
    show_default=True,
    help="Rank nodes, or follow each GPU from slot to slot by its serial number.",
)
@time_option("--until", "Rank them as they stood at this time, such as 2026-03-28 or 30d (ago).")
@click.option(
    "--limit", type=click.IntRange(1, 1000), default=50, show_default=True, help="How many to list."
)
@server_option
@json_option
def offenders(by: str, until_us: int | None, limit: int, server: str, as_json: bool) -> None:
    """Rank the nodes or GPUs that keep failing, the worst first.

    A critical fault scores 3 and a warning 1, and each counts half as much after 30 days. CAME BACK
    counts the faults that returned after a reset, a reboot or a move. This ranks what has happened,
    and predicts nothing.
    """
    from gpustream.cli import cluster

    cluster.show_offenders(server, by, until_us, limit, as_json)


@click.command()
@click.option(
    "--by",
    type=click.Choice(["user", "account", "namespace"]),
    default="user",
    show_default=True,
    help="Whose usage to add up.",
)
@time_option("--since", "Count from this time, such as 2026-03-01 or 30d (ago).  [default: always]")
@time_option("--until", "Count up to this time.  [default: now]")
@click.option(
    "--sort",
    type=click.Choice(["hours", "idle"]),
    default="hours",
    show_default=True,
    help="Put first whoever has used the most GPU hours, or left the most of them idle.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of text.")
@server_option
@json_option
def usage(
    by: str,
    since_us: int | None,
    until_us: int | None,
    sort: str,
    as_csv: bool,
    server: str,
    as_json: bool,
) -> None:
    """Add up the cluster's GPU hours, idle hours and energy.

    Idle hours include the time for which a job was stalled. A job that lies partly in the period
    counts in proportion to its time there. A job whose node died counts up to its last record.
    """
    from gpustream.cli import cluster

    if as_csv and as_json:
        raise click.UsageError("--csv and --json cannot be combined")
    require_order(since_us, until_us)
    cluster.show_usage(server, by, (since_us, until_us), sort == "idle", as_csv, as_json)


@click.command()
@click.argument("alert_ids", metavar="ALERT_ID...", nargs=-1, required=True)
@click.option("--note", default="", help="What you are doing about it, or a ticket's number.")
@server_option
@json_option
def ack(alert_ids: tuple[str, ...], note: str, server: str, as_json: bool) -> None:
    """Mark that you are dealing with an alert.

    The first four characters of an id are enough. The id of a page for many alerts marks them all.
    This stops no page; `gpustream silence` does that.
    """
    from gpustream.cli import cluster

    cluster.acknowledge(server, alert_ids, note, as_json)


@click.command()
@host_option("Silence only these hosts")
@click.option(
    "--gpu",
    "gpus",
    multiple=True,
    help="Silence only this GPU, by index, UUID, serial number or PCI address. May be repeated.",
)
@click.option("--rule", "rules", multiple=True, help="Silence only this rule. May be repeated.")
@click.option(
    "--for",
    "seconds",
    metavar="DURATION",
    callback=parsed_by("parse_duration"),
    help="How long the silence lasts, such as 2h.",
)
@click.option("--reason", help="Why, for whoever reads the list.")
@click.option("--list", "is_list", is_flag=True, help="List the silences that are in force.")
@click.option("--end", metavar="ID", help="End this silence now.")
@target_options
@json_option
def silence(is_list: bool, end: str | None, target: Target, as_json: bool, **wanted: Any) -> None:
    """Stop the pages for a while, as during maintenance.

    A silenced alert still fires, is stored and listed, and fails `alerts --check`. If it is still
    firing when the silence ends, it pages then. A silence outlives a reboot.

    One that is set on a node holds for that node's pagers, and for those behind Kafka or on the
    server. One that is set with --server holds for the server's pagers.
    """
    from gpustream.cli import silences

    is_new = any(value not in (None, ()) for value in wanted.values())
    if is_list + (end is not None) + is_new > 1:
        raise click.UsageError("give only one of --list, --end and the flags of a new silence")
    if is_list:
        silences.show(target, as_json)
    elif end is not None:
        silences.end(target, end, as_json)
    elif not wanted["seconds"] or not (wanted["reason"] or "").strip():
        raise click.UsageError("a silence needs --for and --reason; or give --list or --end")
    elif target.is_from_environment and not (wanted["hosts"] or wanted["gpus"] or wanted["rules"]):
        raise click.UsageError(
            "$GPUSTREAM_SERVER is set, so this would silence the whole cluster; name the hosts "
            "with --host, which may be '*'"
        )
    else:
        silences.begin(target, wanted, as_json)


COMMANDS = server, nodes, offenders, usage, ack, silence
