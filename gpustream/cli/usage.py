"""What the definitions of several commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import click

_WARNING, _ERROR = 30, 40  # logging's, which `--help` need not wait for

DRIVER = click.Choice(["auto", "nvml", "amdsmi", "dcgm", "simulated"])

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON lines.")
socket_option = click.option(
    "--socket",
    type=click.Path(path_type=Path, readable=False),
    envvar="GPUSTREAM_SOCKET",
    help="The agent's socket. Found unaided if only one agent runs.",
)


class Running(NamedTuple):
    """The flags of every command that runs a pipeline."""

    duration: float | None
    log_level: str
    log_format: str


def note(text: str) -> None:
    from gpustream.wording import printable

    warn(printable(f"gpustream: {text}"))


def warn(message: str) -> None:
    _say(message, _WARNING)


def fail(message: str, status: int) -> NoReturn:
    _say(message, _ERROR)
    sys.exit(status)


def _say(message: str, level: int) -> None:
    from gpustream.wording import printable

    context = click.get_current_context(silent=True)
    if context and context.meta.get("log_format") == "json":
        from gpustream.cli.logs import json_line

        click.echo(json_line(level, message), err=True)
    else:
        click.echo("\n".join(map(printable, message.split("\n"))), err=True)


def _note_log_format(context: click.Context, parameter: click.Parameter, form: str) -> str:
    context.meta["log_format"] = form
    return form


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
        "--log-format",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
        show_default=True,
        envvar=["GPUSTREAM_LOG_FORMAT", "DCGM_EXPORTER_LOG_FORMAT"],
        callback=_note_log_format,
        help="With json, each line has a time, a level and a message.",
    )(command)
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
