"""Commands and flags. Each command imports what it needs, which keeps `--help` instant."""

import errno
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpustream.cli import agent_commands
from gpustream.cli.drop_ins import dcgm_exporter, rdc
from gpustream.cli.hang_ups import HangUps
from gpustream.cli.history_commands import export, profile
from gpustream.cli.job_commands import job
from gpustream.cli.usage import (
    DRIVER,
    Running,
    fail,
    json_option,
    parsed_by,
    run_options,
    warn,
)
from gpustream.errors import GpustreamError

if TYPE_CHECKING:
    from gpustream.config.model import PipelineConfig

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

    def main(self, *arguments: Any, **options: Any) -> Any:
        """Report output that cannot be written in one line, also that of `--help`."""
        try:
            try:
                return super().main(*arguments, **options)
            finally:
                if sys.stdout:
                    sys.stdout.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
                raise
            # Or Python would try what is left of the output again, and say so, as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            if error.errno == errno.EPIPE:  # The reader has had enough, as `head` does.
                sys.exit(1)
            fail(f"gpustream: the output cannot be written: {error.strerror}", 1)


def _field_names(context: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    from gpustream.fields.catalog import CATALOG, SETS

    return [name for name in (*SETS, *CATALOG) if name.startswith(begun)]


def _load(path: Path | None) -> "PipelineConfig":
    from dataclasses import replace

    from gpustream.config import loader
    from gpustream.config.errors import BadPipeline

    try:
        if path:
            pipeline = loader.load(path)
        else:
            pipeline = replace(loader.parse(_DEFAULT_PIPELINE, Path("default")), state_dir=None)
    except BadPipeline as error:
        fail(str(error), 2)
    for warning in pipeline.warnings:
        warn(warning)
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
def run(pipeline: Path | None, **flags: Any) -> None:
    """Run a pipeline until it is stopped.

    With no PIPELINE file, print every GPU once a second, with events and alerts.
    """
    hang_ups = HangUps(can_reload=bool(pipeline))
    from gpustream.cli import lifecycle

    lifecycle.run(lambda: _load(pipeline), Running(**flags), hang_ups)


@main.command()
@run_options
@click.pass_context
def demo(context: click.Context, /, **flags: Any) -> None:
    """Run a short pipeline on simulated GPUs."""
    context.invoke(run, pipeline=_DEMO, **flags)


@main.command()
@click.argument("pipeline", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--connect",
    is_flag=True,
    help="Also try each source and sink, without writing. Exit 1 if one fails.",
)
@json_option
def validate(pipeline: Path, connect: bool, as_json: bool) -> None:
    """Check a pipeline. Without --connect, this uses no GPU and no network."""
    from gpustream.cli import validate
    from gpustream.runtime import state_owner

    loaded = validate.load_as_json(pipeline) if as_json else _load(pipeline)
    if not as_json:
        # It is no error, since a new version of a file is often checked before it is put in place.
        if conflict := state_owner.conflict(loaded):
            warn(f"it cannot be run from where it is: {conflict}")
        validate.summarise(pipeline, loaded)
    if connect:
        sys.exit(validate.connect(loaded, as_json))


@main.command()
@click.argument("of", type=click.Choice(["pipeline", "record"]), default="pipeline")
def schema(of: str) -> None:
    """Print the JSON Schema of a pipeline file, for editors, or of a record."""
    import json

    from gpustream.config import schema
    from gpustream.formats import record_schema

    click.echo(json.dumps((schema if of == "pipeline" else record_schema).schema(), indent=2))


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands and flags.

    In ~/.bashrc, for example: eval "$(gpustream completion bash)"
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(main, {}, "gpustream", "_GPUSTREAM_COMPLETE").source())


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
@click.option(
    "--driver",
    type=click.Choice(["auto", "nvml", "amdsmi"]),
    default="auto",
    show_default=True,
    help="Where to look.",
)
@click.option(
    "--record",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="Save the driver's raw answers for a bug report, without serials, UUIDs or names.",
)
@click.option(
    "--polls",
    type=click.IntRange(1, 3600),
    default=10,
    show_default=True,
    help="How many polls to time, one a second.",
)
@click.option(
    "--tool-timeout",
    metavar="DURATION",
    default="30s",
    show_default=True,
    callback=parsed_by("parse_duration"),
    help="How long all the runs of nvidia-smi or amd-smi may take together.",
)
@click.option(
    "--kernel-log",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    default="/dev/kmsg",
    show_default=True,
    help="The log that the agent's `kernel_log` source reads.",
)
@json_option
def doctor(driver: str, record: Path | None, as_json: bool, **given: Any) -> None:
    """Check gpustream against this machine's GPUs. It only reads.

    It compares the fields with nvidia-smi or amd-smi, times the driver, and lists the default
    rules that cannot fire here. Exit 1 on a disagreement, or if a GPU cannot be read.
    """
    from gpustream.cli import doctor
    from gpustream.doctor.examination import Settings

    drivers = ("nvml", "amdsmi") if driver == "auto" else (driver,)
    settings = Settings(
        drivers, given["polls"], given["tool_timeout"], given["kernel_log"], bool(record)
    )
    sys.exit(doctor.run(settings, record, as_json))


@main.command()
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=_field_names)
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
    from gpustream.config.errors import BadPipeline

    try:
        sys.exit(rule_tests.run(files, as_json))
    except BadPipeline as error:
        fail(str(error), 2)


for _command in (
    *agent_commands.COMMANDS,
    job,
    profile,
    export,
    dcgm_exporter.command,
    rdc.prometheus_command,
    rdc.rest_command,
):
    main.add_command(_command)
