"""What the definitions of several commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import click

DRIVER = click.Choice(["auto", "nvml", "amdsmi", "dcgm", "simulated"])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON lines.")
socket_option = click.option(
    "--socket",
    type=click.Path(path_type=Path, readable=False),
    envvar="GPUSTREAM_SOCKET",
    help="The agent's socket. Found unaided if only one agent runs.",
)


def fail(message: str, status: int) -> NoReturn:
    from gpustream.wording import printable

    click.echo("\n".join(map(printable, message.split("\n"))), err=True)
    sys.exit(status)


def parsed_by(parser: str) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    def parse(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
        from pkgutil import resolve_name

        try:
            return None if text is None else resolve_name(f"gpustream.units:{parser}")(text)
        except ValueError as error:
            raise click.BadParameter(f"{text!r}: {error}") from None

    return parse


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
        show_default=True,
        help="The least that is logged, on stderr.",
    )(command)
    return click.option(
        "--for",
        "duration",
        metavar="DURATION",
        callback=parsed_by("parse_duration"),
        help="Stop after, say, 30s.",
    )(command)
