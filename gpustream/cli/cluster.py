"""Implements `gpustream nodes`, `offenders`, `usage` and `ack`, by asking the cluster's server."""

import click

from gpustream import hostlist
from gpustream.cli.alert_filters import decode
from gpustream.cli.client import ServerClient
from gpustream.cli.output import print_json, print_table
from gpustream.cli.usage import note
from gpustream.errors import GpustreamError
from gpustream.formats import csv, text
from gpustream.wording import counted, printable, shorten

_USAGE_FIGURES = ("gpu_hours", "idle_gpu_hours", "energy_kwh", "jobs")


def show_nodes(
    server: str, hosts: tuple[str, ...], needs_action: bool, as_hostlist: bool, as_json: bool
) -> None:
    """Print a row for each node, or their names as one list."""
    answer = ServerClient(server).ask("/v1/nodes", host=hosts, needs_action=needs_action)
    if not (rows := answer["nodes"]) and hosts and not needs_action:
        raise GpustreamError(f"the server knows no host {shorten(','.join(hosts), 200)}")
    if as_hostlist:
        _print_hostlist([row["host"] for row in rows])
    elif as_json:
        print_json(rows)
    elif rows:
        print_table(
            ("HOST", "STATUS", "ACTION", "ALERTS", "GPUS", "LAST SEEN", "REASON"),
            (
                [
                    *(str(row[key]) for key in ("host", "status", "action", "alerts", "gpus")),
                    *(text.local_time(row["last_seen_us"]), row["reason"]),
                ]
                for row in rows
            ),
        )
    else:
        click.echo("No node needs action." if needs_action else "The server knows no node.")
    # A full list shows each node's own reason, so it needs only the server's.
    for spot in answer["own_blind"] + (answer["blind"] if needs_action or not rows else []):
        note(f"a fault could be going unnoticed: {spot}")


def forget(server: str, hosts: tuple[str, ...], as_json: bool) -> None:
    """Have the server forget some hosts."""
    names = ServerClient(server).ask("/v1/nodes/forget", {"hosts": hosts})["hosts"]
    if as_json:
        print_json({"host": name} for name in names)
    else:
        click.echo(printable(f"Forgot {hostlist.compress(names)}. The history is kept."))


def show_offenders(server: str, by: str, until_us: int | None, limit: int, as_json: bool) -> None:
    """Print the ranking of the hosts or GPUs with the most faults."""
    answer = ServerClient(server).ask("/v1/offenders", by=by, until_us=until_us, limit=limit)
    if as_json:
        return print_json(answer["offenders"])
    if not answer["offenders"]:
        return click.echo("No fault is on record.")
    places = "serials" if by == "host" else "slots"
    return print_table(
        (by.upper(), "SCORE", "FAULTS", "CAME BACK", "LATEST", "KINDS", places.upper()),
        (
            [
                *(row[by], f"{row['score']:.1f}", str(row["faults"]), str(row["came_back"] or "-")),
                text.local_time(row["last_us"]),
                shorten(", ".join(f"{kind} ({n})" for kind, n in row["kinds"].items()), 100),
                shorten(", ".join(row[places]), 100),
            ]
            for row in answer["offenders"]
        ),
    )


def show_usage(
    server: str,
    by: str,
    period: tuple[int | None, int | None],
    idle_first: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Print what each user, account or namespace has used."""
    since_us, until_us = period
    rows = ServerClient(server).ask("/v1/usage", by=by, since_us=since_us, until_us=until_us)[
        "usage"
    ]
    if idle_first:
        rows.sort(key=lambda row: -row["idle_gpu_hours"])
    if as_json:
        print_json(rows)
    elif as_csv:
        keys = by, *_USAGE_FIGURES
        click.echo(csv.encode_table(keys, ([row[key] for key in keys] for row in rows)), nl=False)
    elif rows:
        print_table(
            (by.upper(), "GPU HOURS", "IDLE GPU HOURS", "IDLE", "ENERGY kWh", "JOBS"),
            (
                [
                    *(
                        row[by] or "(none)",
                        f"{row['gpu_hours']:,.1f}",
                        f"{row['idle_gpu_hours']:,.1f}",
                    ),
                    f"{row['idle_gpu_hours'] / (row['gpu_hours'] or 1):.0%}",
                    *(f"{row['energy_kwh']:,.1f}", f"{row['jobs']:,}"),
                ]
                for row in rows
            ),
        )
    else:
        click.echo("No job ran in that period.")


def acknowledge(server: str, alert_ids: tuple[str, ...], remark: str, as_json: bool) -> None:
    """Mark that this user is dealing with some alerts."""
    answer = ServerClient(server).ask("/v1/ack", {"alert_ids": alert_ids, "note": remark})
    if as_json:
        return print_json(answer["alerts"])
    first, *others = decode(answer["alerts"])
    line = f"{first.values['acknowledged_by']} is on {first.values['alert_id']}"
    line += f" ({text.subject(first.tags)}: {shorten(str(first.values.get('message', '')), 200)})"
    return click.echo(
        printable(line + (f", and {counted(len(others), 'more alert')}" if others else ""))
    )


def _print_hostlist(names: list[str]) -> None:
    """Print hosts as one list, which is likely to be put into a command such as `scontrol`."""
    for name in names:
        if not hostlist.is_plain_name(name):
            note(f"{shorten(name, 80)!r} is left out, since such a name is not safe in a command")
    if listed := hostlist.compress(filter(hostlist.is_plain_name, names)):
        click.echo(listed)
