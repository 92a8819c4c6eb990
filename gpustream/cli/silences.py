"""Implements `gpustream silence`, by asking an agent or the server."""

from typing import Any

import click
import msgspec

from gpustream.alerts.selection import AlertFilter
from gpustream.alerts.silences import Silence
from gpustream.cli.alert_filters import require_valid
from gpustream.cli.client import connect
from gpustream.cli.output import print_json, print_table
from gpustream.cli.usage import Target, note
from gpustream.formats.text import local_time
from gpustream.wording import counted, printable, shorten


def begin(target: Target, wanted: dict[str, Any], as_json: bool) -> None:
    """Put a silence in force, and say which pagers it does not reach."""
    client = connect(target)
    # A silence for a misspelt rule or GPU would stop no page, and nobody would know until too late.
    require_valid(
        client,
        AlertFilter(
            gpus=wanted["gpus"],
            rules=wanted["rules"],
            hosts=wanted["hosts"] if target.server else (),
        ),
        [],
    )
    answer = client.demand("/v1/silences", wanted)
    silence, effects = msgspec.convert(answer["silence"], Silence), answer.get("effects", {})
    if as_json:
        print_json([silence])
    else:
        line = f"Silenced {_scope(silence)} until {local_time(silence.until_us)}."
        if effects:
            line += f" That covers {counted(effects['alerts'], 'firing alert')} now."
        click.echo(printable(f"{line} Its id is {silence.id}."))
    if not answer["is_kept"]:
        note("this agent keeps no state, so the silence ends if the agent stops")
    if hosts := effects.get("unknown_hosts"):
        note(f"the server has never heard of {hosts}")
    if hosts := effects.get("paging_hosts"):
        note(f"these hosts page directly, so run `gpustream silence` on them too: {hosts}")
    if pipelines := effects.get("paging_pipelines"):
        note(
            "these pipelines page directly, and honour only a silence that is set on the nodes: "
            + ", ".join(pipelines)
        )


def show(target: Target, as_json: bool) -> None:
    """Print the silences that are in force."""
    silences = msgspec.convert(connect(target).ask("/v1/silences")["silences"], list[Silence])
    if as_json:
        print_json(silences)
    elif silences:
        print_table(
            ("ID", "UNTIL", "BY", "SET ON", "COVERS", "REASON"),
            (
                [
                    *(each.id, local_time(each.until_us), each.by, each.node or "the server"),
                    *(_scope(each), each.reason),
                ]
                for each in silences
            ),
        )
    else:
        click.echo("No silence is in force.")


def end(target: Target, name: str, as_json: bool) -> None:
    """End the silence whose id begins with `name`."""
    answer = connect(target).demand("/v1/silences/end", {"id": name})
    silence = msgspec.convert(answer["silence"], Silence)
    if as_json:
        print_json([silence])
    else:
        click.echo(printable(f"Ended the silence of {_scope(silence)} ({silence.reason})."))


def _scope(silence: Silence) -> str:
    """Say which alerts a silence covers, as in "the rule xid on GPU 3 of n01"."""
    what = f"the rule {', '.join(silence.rules)}" if silence.rules else "every alert"
    where = shorten(",".join(silence.hosts), 200) or "every host"
    return (
        f"{what} on GPU {', '.join(silence.gpus)} of {where}"
        if silence.gpus
        else f"{what} on {where}"
    )
