"""`gpustream profile` and `gpustream export`: their flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gpustream.cli.usage import json_option, parsed_by

_PAST = "A time such as '2025-03-28 15:02', or how long ago, such as 10m."


def _input_options(command: Callable[..., None]) -> Callable[..., None]:
    past: dict[str, Any] = {"metavar": "TIME", "callback": parsed_by("parse_past")}
    for add in reversed(
        (
            click.argument(
                "file",
                type=click.Path(path_type=Path, readable=False, allow_dash=True),
                required=False,
            ),
            click.option("--prometheus", metavar="URL", help="Read this server, and not a FILE."),
            click.option("--since", help=f"{_PAST}  [default: 1h for Prometheus]", **past),
            click.option("--until", help="Likewise.", **past),
            click.option(
                "--instance",
                "instances",
                multiple=True,
                help="Only this instance of Prometheus's, or this host of a FILE.",
            ),
            click.option(
                "--gpu",
                "gpus",
                multiple=True,
                help="Only this GPU: an index, a UUID or a PCI address.",
            ),
            click.option(
                "--token-file", type=click.Path(path_type=Path), help="Prometheus's bearer token."
            ),
            click.option(
                "--columns",
                metavar="LIST",
                help="The names of a CSV log's columns, in place of any header that it has.",
            ),
            click.option(
                "--interval",
                metavar="DURATION",
                callback=parsed_by("parse_duration"),
                help="For a log with no times.",
            ),
            click.option(
                "--gpu-count",
                type=click.IntRange(1, 1024),
                help="For a log whose rows do not name their GPU.",
            ),
            click.option(
                "--timezone",
                metavar="ZONE",
                callback=parsed_by("parse_zone"),
                help="For times that have none.  [default: this machine's]",
            ),
            click.option("--host", help="For a log that names none.  [default: this machine's]"),
        )
    ):
        command = add(command)
    return command


@click.command()
@_input_options
@click.option(
    "--field",
    help="The one to find a cycle in.  [default: memory_util_percent, else GPU use, else power]",
)
@click.option(
    "--plot",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Draw it in this file, such as out.png.",
)
@json_option
def profile(field: str | None, plot: Path | None, as_json: bool, **flags: Any) -> None:
    """Tell whether each GPU's load repeats, and how busy it was.

    FILE is a recording of gpustream's or a log of nvidia-smi, dcgmi or amd-smi; - is stdin.
    """
    from gpustream.cli import history, profile

    profile.show(history.History(**flags), field, plot, as_json)


@click.command()
@_input_options
@click.option("--field", "fields", multiple=True, help="Only this field or set.")
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(path_type=Path, file_okay=False),
    default=".",
    help="The folder to write in.  [default: the current one]",
)
def export(fields: tuple[str, ...], out: Path, **flags: Any) -> None:
    """Write history as a CSV file for each host and GPU.

    FILE is a recording of gpustream's or a log of nvidia-smi, dcgmi or amd-smi; - is stdin.
    """
    from gpustream.cli import export, history

    export.write(history.History(**flags), fields, out)
