"""Holds the flags and the message printing that several commands share."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import click

# These are the levels of `logging`, which is not imported here because it would slow `--help`.
_WARNING, _ERROR = 30, 40

DEFAULT_SERVER = "http://127.0.0.1:9410"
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


class Target(NamedTuple):
    """This says whom a command asks: the server at this URL, or else an agent."""

    socket: Path | None = None
    server: str = ""
    is_from_environment: bool = False
    """No flag has named the server. Only `$GPUSTREAM_SERVER` has."""


def server_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--server` to a command that only the server can answer, which is given the URL."""
    return click.option(
        "--server",
        metavar="URL",
        is_flag=False,
        flag_value="",
        default="",
        callback=lambda context, parameter, text: _server_url(text),
        help=f"The cluster's server.  [default: $GPUSTREAM_SERVER, or else {DEFAULT_SERVER}]",
    )(command)


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--socket` and `--server` to a command, which is given the `target` that they choose."""

    @functools.wraps(command)
    def choose(socket: Path | None, server: str | None, **others: Any) -> None:
        source = click.get_current_context().get_parameter_source("socket")
        if server is not None and source == click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError("--socket and --server cannot be combined")
        if server is not None or (not socket and os.environ.get("GPUSTREAM_SERVER")):
            return command(target=Target(None, _server_url(server), server is None), **others)
        return command(target=Target(socket), **others)

    return click.option(
        "--server",
        metavar="[URL]",
        is_flag=False,
        flag_value="",
        help="Ask the cluster's server instead of this node's agent. $GPUSTREAM_SERVER does the "
        f"same, unless a socket is named.  [default URL: $GPUSTREAM_SERVER, or {DEFAULT_SERVER}]",
    )(socket_option(choose))


def _server_url(given: str | None) -> str:
    """Return the URL of `--server`, or of its variable, or the default one."""
    from urllib.parse import urlsplit

    text = (given or os.environ.get("GPUSTREAM_SERVER") or DEFAULT_SERVER).strip()
    try:
        url = urlsplit(text)
        is_plain = not (url.username or url.password or url.query) and url.port != 0
        if url.scheme in ("http", "https") and url.hostname and is_plain and len(text.split()) == 1:
            return text
    except ValueError:
        pass
    hint = "--server" if given else "$GPUSTREAM_SERVER"
    raise click.BadParameter("expected a URL such as http://head:9410", param_hint=hint)


def time_option(
    flag: str, description: str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a flag for a time in the past. The command is given microseconds, or None."""
    parse = parsed_by("parse_past")

    def convert(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
        from gpustream.units import past_time_us

        return None if text is None else past_time_us(parse(context, parameter, text))

    return click.option(flag, f"{flag[2:]}_us", metavar="TIME", callback=convert, help=description)


def require_order(since_us: int | None, until_us: int | None) -> None:
    """Refuse a period that ends before it begins."""
    if since_us is not None and until_us is not None and since_us > until_us:
        raise click.UsageError("--since must be earlier than --until")


def checked_host_lists(
    context: click.Context, parameter: click.Parameter, lists: tuple[str, ...]
) -> tuple[str, ...]:
    """Refuse a malformed list of hosts. This is a flag's callback."""
    if lists:
        from gpustream.alerts.selection import select_hosts

        try:
            select_hosts(lists)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None
    return lists


def host_option(description: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return the flag `--host`."""
    return click.option(
        "--host",
        "hosts",
        metavar="HOSTS",
        multiple=True,
        callback=checked_host_lists,
        help=f"{description}, such as n01, 'n[01-04,07]' or 'gpu-*'. May be repeated.",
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
