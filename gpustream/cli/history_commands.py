"""Declares `gpustream profile` and `gpustream export`, and their flags."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gpustream.cli.usage import json_option, parsed_by


def _input_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the argument and the flags that choose which samples to read."""
    past: dict[str, Any] = {"metavar": "TIME", "callback": parsed_by("parse_past")}
    for add in reversed(
        (
            click.argument(
                "file",
                type=click.Path(path_type=Path, readable=False, allow_dash=True),
                required=False,
            ),
            click.option(
                "--prometheus",
                metavar="URL",
                help="Read from this Prometheus server instead of a FILE.",
            ),
            click.option(
                "--since",
                help="Start at this time, such as '2025-03-28 15:02', or this long ago, such as "
                "10m.  [default: 1h for Prometheus]",
                **past,
            ),
            click.option("--until", help="End at this time, or this long ago.", **past),
            click.option(
                "--instance",
                "instances",
                multiple=True,
                help="Only samples with this `instance` label in Prometheus, or of this host in a "
                "FILE. May be repeated.",
            ),
            click.option(
                "--gpu",
                "gpus",
                multiple=True,
                help="Only this GPU, given by index, UUID or PCI address. May be repeated.",
            ),
            click.option(
                "--token-file",
                type=click.Path(path_type=Path),
                help="A file that holds the bearer token for Prometheus.",
            ),
            click.option(
                "--columns",
                metavar="LIST",
                help="The names of a CSV log's columns, with commas between them. They replace any "
                "header that the log has.",
            ),
            click.option(
                "--interval",
                metavar="DURATION",
                callback=parsed_by("parse_duration"),
                help="The time between two samples, for a log that has no times.",
            ),
            click.option(
                "--gpu-count",
                type=click.IntRange(1, 1024),
                help="The number of GPUs, for a log whose rows do not name their GPU.",
            ),
            click.option(
                "--timezone",
                metavar="ZONE",
                callback=parsed_by("parse_zone"),
                help="The time zone for times that have none.  [default: this machine's]",
            ),
            click.option(
                "--host", help="The host name for a log that has none.  [default: this machine's]"
            ),
        )
    ):
        command = add(command)
    return command


@click.command()
@_input_options
@click.option(
    "--field",
    help="The field in which to look for a cycle.  "
    "[default: memory_util_percent, else GPU utilisation, else power]",
)
@click.option(
    "--plot",
    type=click.Path(path_type=Path, dir_okay=False),
    help="Also plot the field over time in this file, such as out.png.",
)
@json_option
def profile(field: str | None, plot: Path | None, as_json: bool, **flags: Any) -> None:
    """Show how busy each GPU was, and whether its load repeats.

    FILE is a gpustream recording, or a log of nvidia-smi, dcgmi or amd-smi. Give - to read the
    standard input.

    CYCLE is the period of the load, with a strength from 0 to 1. USE and PEAK are the mean and the
    highest utilisation, and MEMORY is the most that was in use.
    """
    from gpustream.cli import history, profile

    profile.show(history.HistoryQuery(**flags), field, plot, as_json)


@click.command()
@_input_options
@click.option(
    "--field",
    "fields",
    multiple=True,
    help="Write only this field or set of fields. May be repeated.",
)
@click.option(
    "--out",
    metavar="DIR",
    type=click.Path(path_type=Path, file_okay=False),
    default=".",
    help="The folder in which to write the files.  [default: the current one]",
)
def export(fields: tuple[str, ...], out: Path, **flags: Any) -> None:
    """Write past samples as one CSV file for each host and GPU.

    FILE is a gpustream recording, or a log of nvidia-smi, dcgmi or amd-smi. Give - to read the
    standard input.
    """
    from gpustream.cli import export, history

    export.write(history.HistoryQuery(**flags), fields, out)
