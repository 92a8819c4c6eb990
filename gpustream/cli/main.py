"""Commands and flags. Each command imports what it needs, which keeps `--help` instant."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpustream.cli.drop_ins import dcgm_exporter, rdc
from gpustream.cli.history_commands import export, profile
from gpustream.cli.job_commands import job
from gpustream.cli.usage import DRIVER, fail, json_option, parsed_by, run_options, socket_option
from gpustream.errors import GpustreamError

if TYPE_CHECKING:
    from gpustream.pipeline.config import Pipeline

_DEMO = Path(__file__).with_name("demo.yaml")
_DEFAULT_PIPELINE = b"""
    sources: [{type: auto, required: true}, {type: kernel_log}]
    transforms: [{type: health}]
    sinks: [{type: stdout}]
"""


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GpustreamError as error:
            fail(f"gpustream: {error}", 1)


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


def _load(path: Path | None) -> "Pipeline":
    from dataclasses import replace

    from gpustream.pipeline import config
    from gpustream.pipeline.problems import BadPipeline

    try:
        if path:
            pipeline = config.load(path)
        else:
            pipeline = replace(config.parse(_DEFAULT_PIPELINE, Path("default")), state_dir=None)
    except BadPipeline as error:
        fail(str(error), 2)
    for warning in pipeline.warnings:
        click.echo(warning, err=True)
    return pipeline


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpustream", message="%(prog)s %(version)s")
def main() -> None:
    """Stream NVIDIA and AMD GPU telemetry through rates and alerts into InfluxDB and Kafka.

    Exit status: 0; 1 for a failure at run time; 2 for bad usage or a bad pipeline; 3 when
    `alerts --check` finds an alert firing.
    """


@main.command()
@click.argument("pipeline", type=click.Path(path_type=Path, readable=False), required=False)
@run_options
def run(pipeline: Path | None, duration: float | None, log_level: str) -> None:
    """Run a pipeline until it is stopped.

    With no PIPELINE file, print every GPU once a second, with events and alerts.
    """
    import signal

    hang_ups: list[int] = []
    if pipeline:  # before the slow imports, or an early reload would end the process
        signal.signal(signal.SIGHUP, lambda number, _: hang_ups.append(number))
    from gpustream.cli import lifecycle

    lifecycle.run(lambda: _load(pipeline), duration, log_level, hang_ups)


@main.command()
@run_options
@click.pass_context
def demo(context: click.Context, duration: float | None, log_level: str) -> None:
    """Run a short pipeline on simulated GPUs."""
    context.invoke(run, pipeline=_DEMO, duration=duration, log_level=log_level)


@main.command()
@click.argument("pipeline", type=click.Path(path_type=Path, readable=False))
def validate(pipeline: Path) -> None:
    """Check a pipeline, using no GPU and no network."""
    from gpustream.wording import counted, printable

    loaded = _load(pipeline)
    transforms = len(loaded.transforms) + sum(len(b.transforms) for b in loaded.branches)
    parts = (
        counted(len(loaded.sources), "source"),
        counted(transforms, "transform"),
        counted(len(loaded.branches), "sink"),
    )
    click.echo(printable(f"{pipeline} is valid: {', '.join(parts)}"))


@main.command()
@click.option(
    "--driver",
    type=DRIVER,
    default="auto",
    show_default=True,
    help="Where to look.",
)
@json_option
def devices(driver: str, as_json: bool) -> None:
    """List the GPUs here, and the fields that work on each."""
    from gpustream.cli import devices

    devices.show(driver, as_json)


@main.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@json_option
def fields(names: tuple[str, ...], as_json: bool) -> None:
    """List the catalog of fields.

    A NAME is a set (default, errors, profiling, switches, all, links, processes) or a field,
    under its own, DCGM's or RDC's name.
    """
    from gpustream.cli import fields
    from gpustream.errors import UnknownName

    try:
        fields.show(names, as_json)
    except UnknownName as error:
        fail(f"gpustream: {error}", 2)


@main.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False, allow_dash=True))
@click.option("--host", help="The node's name, if the log has none.  [default: this machine's]")
@click.option(
    "--timezone",
    metavar="ZONE",
    callback=parsed_by("parse_zone"),
    help="For times that have none: UTC, Europe/Oslo, +02:00.  [default: this machine's]",
)
@click.option(
    "--boot-time",
    metavar="TIME",
    callback=parsed_by("parse_moment"),
    help="For times since the boot: as `uptime -s` prints it, or seconds since 1970.",
)
@click.option(
    "--year",
    type=click.IntRange(1970, 2261),
    help="For dates that have none.  [default: the latest that the file's age allows]",
)
@click.option("--user-lines", is_flag=True, help="Take lines that programs wrote to /dev/kmsg too.")
@json_option
def scan(file: Path, host: str | None, user_lines: bool, as_json: bool, **given: Any) -> None:
    """List the GPU and NvSwitch faults in a saved kernel log.

    FILE is from dmesg, journalctl, syslog or /dev/kmsg, and may be compressed; - is stdin.
    """
    from gpustream import node
    from gpustream.cli import scan
    from gpustream.wording import printable

    host = printable(host or node.default_host())
    missing = scan.Missing(host, given["timezone"], given["boot_time"], given["year"])
    scan.show(file, missing, user_lines, as_json)


@main.command()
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


@main.command()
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


@main.command()
@click.argument(
    "files",
    metavar="FILE...",
    nargs=-1,
    required=True,
    type=click.Path(path_type=Path, readable=False),
)
@json_option
def test(files: tuple[Path, ...], as_json: bool) -> None:
    """Run rule tests: records go through a pipeline's transforms, and the alerts are compared."""
    from gpustream.cli import rule_tests
    from gpustream.pipeline.problems import BadPipeline

    try:
        sys.exit(rule_tests.run(files, as_json))
    except BadPipeline as error:
        fail(str(error), 2)


@main.command()
@click.option("--fields", "with_fields", is_flag=True, help="List each field too.")
@socket_option
@json_option
def status(with_fields: bool, socket: Path | None, as_json: bool) -> None:
    """Show the running agent's sources, queues and costs."""
    from gpustream.cli import status

    status.show(socket, with_fields, as_json)


@main.command()
@socket_option
def reload(socket: Path | None) -> None:
    """Have the running agent read its pipeline file again, as SIGHUP does."""
    from gpustream.cli import status

    if error := status.reload(socket):
        fail(f"{error}\ngpustream: not reloaded; the old pipeline runs on", 2)


@main.command()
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


@main.command()
@socket_option
def resume(socket: Path | None) -> None:
    """Have the running agent take the GPUs back."""
    from gpustream.cli import status

    status.resume(socket)


for _command in (
    job,
    profile,
    export,
    dcgm_exporter.command,
    rdc.prometheus_command,
    rdc.rest_command,
):
    main.add_command(_command)
