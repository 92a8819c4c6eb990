"""Declares the top-level commands and their flags.

Each command imports what it needs when it runs, which keeps `--help` instant.
"""

import errno
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpustream.cli.hang_ups import HangUps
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
    sources: [{type: auto, required: true}, {type: kernel_log}, {type: rdma}]
    transforms: [{type: health}]
    sinks: [{type: stdout}]
"""


class _ErrorReportingGroup(click.Group):
    """This group of commands reports an expected failure in one line, without a traceback."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Return the command of this name, if there is one."""
        if cmd_name not in self.commands:
            self.commands.update(_commands_of_other_modules())
        return super().get_command(ctx, cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the names of all the commands."""
        self.commands.update(_commands_of_other_modules())
        return super().list_commands(ctx)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and exit with 1 if it raises GpustreamError."""
        try:
            return super().invoke(ctx)
        except GpustreamError as error:
            fail(f"gpustream: {error}", 1)

    def main(self, *arguments: Any, **options: Any) -> Any:
        """Run the program, and exit with 1 if its output, even that of `--help`, is unwritable."""
        try:
            try:
                return super().main(*arguments, **options)
            finally:
                if sys.stdout:
                    sys.stdout.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
                raise
            # Discard the rest of the output. Otherwise Python would try to write it again as it
            # exits, and print a second error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            if error.errno == errno.EPIPE:  # The reader has closed the pipe, as `head` does.
                sys.exit(1)
            fail(f"gpustream: the output cannot be written: {error.strerror}", 1)


def _commands_of_other_modules() -> dict[str, click.Command]:
    """Import the other commands. `run` does not need them, which saves an agent half a MiB."""
    from gpustream.cli import agent_commands, cluster_commands, history_commands, job_commands
    from gpustream.cli.drop_ins import dcgm_exporter, rdc

    commands = (
        *agent_commands.COMMANDS,
        *cluster_commands.COMMANDS,
        job_commands.job,
        history_commands.profile,
        history_commands.export,
        dcgm_exporter.command,
        rdc.prometheus_command,
        rdc.rest_command,
    )
    return {str(command.name): command for command in commands}


def _complete_field_name(
    context: click.Context, parameter: click.Parameter, prefix: str
) -> list[str]:
    """Return the names of sets and fields that begin with `prefix`, for shell completion."""
    from gpustream.fields.catalog import CATALOG, SETS

    return [name for name in (*SETS, *CATALOG) if name.startswith(prefix)]


def _load_pipeline(path: Path | None) -> "PipelineConfig":
    """Load this pipeline, or the default one, and print its warnings. Exit with 2 if it is bad."""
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


@click.group(cls=_ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpustream", message="%(prog)s %(version)s")
def main() -> None:
    """Stream NVIDIA and AMD GPU telemetry through rates and alerts into InfluxDB and Kafka.

    To try it without a GPU, run `gpustream demo`. For help on a command, run `gpustream COMMAND
    --help`.

    The exit status is 0 on success, 1 for a failure at run time, 2 for bad usage or an invalid
    pipeline, and 3 when `alerts --check` finds a firing alert.
    """


@main.command()
@click.argument("pipeline", type=click.Path(path_type=Path, readable=False), required=False)
@run_options
def run(pipeline: Path | None, **flags: Any) -> None:
    """Run a pipeline until it is stopped.

    PIPELINE is a YAML file of sources, transforms and sinks. Without it, print a sample of every
    GPU once a second, along with events and alerts.
    """
    hang_ups = HangUps(can_reload=bool(pipeline))
    from gpustream.cli import lifecycle

    lifecycle.run(lambda: _load_pipeline(pipeline), Running(**flags), hang_ups)


@main.command()
@run_options
@click.pass_context
def demo(context: click.Context, /, **flags: Any) -> None:
    """Run a short pipeline on simulated GPUs.

    It takes 12 seconds, and needs no hardware and no server.
    """
    context.invoke(run, pipeline=_DEMO, **flags)


@main.command()
@click.argument("pipeline", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--connect",
    is_flag=True,
    help="Also connect to each source and sink, without writing. Exit with 1 if any fails.",
)
@json_option
def validate(pipeline: Path, connect: bool, as_json: bool) -> None:
    """Check a pipeline file for mistakes.

    Without --connect, this uses no GPU and no network. The exit status is 2 if the file is invalid.
    """
    from gpustream.cli import validate
    from gpustream.runtime import state_owner

    loaded = validate.load_as_json(pipeline) if as_json else _load_pipeline(pipeline)
    if not as_json:
        # This is only a warning, because a new version of a file is often checked before it is put
        # in place.
        if conflict := state_owner.conflict(loaded):
            warn(f"it cannot be run from where it is: {conflict}")
        validate.summarise(pipeline, loaded)
    if connect:
        sys.exit(validate.connect(loaded, as_json))


@main.command()
@click.argument("of", type=click.Choice(["pipeline", "record"]), default="pipeline")
def schema(of: str) -> None:
    """Print the JSON Schema of pipeline files or of records.

    An editor can use the schema of pipeline files, which is the default, to complete and check
    them.
    """
    import json

    from gpustream.config import schema
    from gpustream.formats import record_schema

    click.echo(json.dumps((schema if of == "pipeline" else record_schema).schema(), indent=2))


@main.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell script that completes commands and flags.

    For example, put this in ~/.bashrc: eval "$(gpustream completion bash)"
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
    help="The driver through which to read the GPUs.",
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
    help="The driver through which to read the GPUs.",
)
@click.option(
    "--record",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="Save the driver's raw answers in this file, for a bug report. Serial numbers, UUIDs "
    "and names are left out.",
)
@click.option(
    "--polls",
    type=click.IntRange(1, 3600),
    default=10,
    show_default=True,
    help="The number of polls to time. They are a second apart.",
)
@click.option(
    "--tool-timeout",
    metavar="DURATION",
    default="30s",
    show_default=True,
    callback=parsed_by("parse_duration"),
    help="The time limit for all runs of nvidia-smi or amd-smi together.",
)
@click.option(
    "--kernel-log",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    default="/dev/kmsg",
    show_default=True,
    help="The kernel log to check. Give the one that the agent's `kernel_log` source reads.",
)
@json_option
def doctor(driver: str, record: Path | None, as_json: bool, **given: Any) -> None:
    """Check that gpustream reads this machine's GPUs correctly.

    The check changes nothing. It compares gpustream's values with those of nvidia-smi or amd-smi,
    times the driver, and lists the default alert rules that cannot fire here. The exit status is 1
    if a value disagrees, or if a GPU cannot be read.
    """
    from gpustream.cli import doctor
    from gpustream.doctor.examination import Settings

    drivers = ("nvml", "amdsmi") if driver == "auto" else (driver,)
    settings = Settings(
        drivers, given["polls"], given["tool_timeout"], given["kernel_log"], bool(record)
    )
    sys.exit(doctor.run(settings, record, as_json))


@main.command()
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=_complete_field_name)
@json_option
def fields(names: tuple[str, ...], as_json: bool) -> None:
    """List the fields that gpustream can read.

    Without a NAME, list them all. A NAME is a set (default, errors, profiling, switches, all,
    links, processes), whose fields are listed, or one field, whose details are shown. A field can
    be given by its name in gpustream, DCGM or RDC.
    """
    from gpustream.cli import fields
    from gpustream.errors import UnknownName

    try:
        fields.show(names, as_json)
    except UnknownName as error:
        fail(f"gpustream: {error}", 2)


@main.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False, allow_dash=True))
@click.option("--host", help="The host name for lines that have none.  [default: this machine's]")
@click.option(
    "--timezone",
    metavar="ZONE",
    callback=parsed_by("parse_zone"),
    help="The time zone for times that have none, such as UTC, Europe/Oslo or +02:00.  "
    "[default: this machine's]",
)
@click.option(
    "--boot-time",
    metavar="TIME",
    callback=parsed_by("parse_moment"),
    help="When the node booted, so that times since the boot can be shown as dates. Give it as "
    "`uptime -s` prints it, or in seconds since 1970.",
)
@click.option(
    "--year",
    type=click.IntRange(1970, 2261),
    help="The year for dates that have none.  "
    "[default: the latest that the file's modification time allows]",
)
@click.option(
    "--user-lines",
    is_flag=True,
    help="Also accept fault lines that a program wrote. By default only the kernel's lines count.",
)
@json_option
def scan(file: Path, host: str | None, user_lines: bool, as_json: bool, **given: Any) -> None:
    """List the GPU and NvSwitch faults in a saved kernel log.

    FILE is the output of dmesg or journalctl, a syslog file or a copy of /dev/kmsg, and may be
    compressed. Give - to read the standard input.

    Each device gets a table, the worst first. COUNT is how often a fault was logged, and ACTION is
    what to do about it. A time such as boot+170s counts from the boot, because the log has no
    dates. The exit status is 0 whether or not there are faults, and 1 if the log cannot be read.
    """
    from gpustream import node
    from gpustream.cli import scan
    from gpustream.wording import printable

    host = printable(host or node.default_host())
    missing = scan.LogContext(host, given["timezone"], given["boot_time"], given["year"])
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
    """Test alert rules against the cases in each FILE.

    Each case sends records through a pipeline's transforms, and compares the alerts with those that
    it expects. The exit status is 1 if a case fails.
    """
    from gpustream.cli import rule_tests
    from gpustream.config.errors import BadPipeline

    try:
        sys.exit(rule_tests.run(files, as_json))
    except BadPipeline as error:
        fail(str(error), 2)
