"""Holds the flags and the message printing that several commands share."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import click

# These are the levels of `logging`, which is not imported here because it would slow `--help`.
_WARNING, _ERROR = 30, 40

DRIVER = click.Choice(["auto", "nvml", "amdsmi", "dcgm", "simulated"])

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print JSON lines instead of text."
)
socket_option = click.option(
    "--socket",
    type=click.Path(path_type=Path, readable=False),
    envvar="GPUSTREAM_SOCKET",
    help="The agent's control socket. Needed if several agents are running, or if the "
    "socket is not in one of the usual folders.",
)


class Running(NamedTuple):
    """This holds the flags that every command which runs a pipeline takes."""

    duration: float | None
    log_level: str
    log_format: str


def note(text: str) -> None:
    """Print a one-line remark on stderr, after the program's name."""
    from gpustream.wording import printable

    warn(printable(f"gpustream: {text}"))


def warn(message: str) -> None:
    """Print a warning on stderr."""
    _print_message(message, _WARNING)


def fail(message: str, status: int) -> NoReturn:
    """Print an error on stderr, and exit with this status."""
    _print_message(message, _ERROR)
    sys.exit(status)


def _print_message(message: str, level: int) -> None:
    """Print to stderr in the format of `--log-format`, with control characters escaped."""
    from gpustream.wording import printable

    context = click.get_current_context(silent=True)
    if context and context.meta.get("log_format") == "json":
        from gpustream.cli.logs import json_line

        click.echo(json_line(level, message), err=True)
    else:
        click.echo("\n".join(map(printable, message.split("\n"))), err=True)


def _remember_log_format(context: click.Context, parameter: click.Parameter, form: str) -> str:
    """Store `--log-format` in the context, where `_print_message` can find it."""
    context.meta["log_format"] = form
    return form


def parsed_by(parser: str) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    """Return a click callback that parses a flag's value with this function of `units`.

    The function is given by name, so that it is imported only when the command runs.
    """

    def parse(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
        from pkgutil import resolve_name

        try:
            return None if text is None else resolve_name(f"gpustream.units:{parser}")(text)
        except ValueError as error:
            raise click.BadParameter(f"{text!r}: {error}") from None

    return parse


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--for`, `--log-level` and `--log-format` to a command."""
    command = click.option(
        "--log-format",
        type=click.Choice(["text", "json"], case_sensitive=False),
        default="text",
        show_default=True,
        envvar=["GPUSTREAM_LOG_FORMAT", "DCGM_EXPORTER_LOG_FORMAT"],
        callback=_remember_log_format,
        help="The format of the log. With json, each line is an object with a time, a level and "
        "a message.",
    )(command)
    command = click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
        show_default=True,
        help="Log messages of this level and above, to stderr.",
    )(command)
    return click.option(
        "--for",
        "duration",
        metavar="DURATION",
        callback=parsed_by("parse_duration"),
        help="Stop after this long, such as 30s or 5m.",
    )(command)
