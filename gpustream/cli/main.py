"""Commands and flags. Each command imports what it needs, which keeps `--help` instant."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from gpustream.errors import GpustreamError

if TYPE_CHECKING:
    from gpustream.pipeline.config import Pipeline

_DEMO = Path(__file__).with_name("demo.yaml")
_DEFAULT_PIPELINE = b"{sources: [{type: auto}], sinks: [{type: stdout}]}"

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON lines.")


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GpustreamError as error:
            _fail(f"gpustream: {error}", 1)


def _fail(message: str, status: int) -> NoReturn:
    from gpustream.wording import printable

    click.echo("\n".join(map(printable, message.split("\n"))), err=True)
    sys.exit(status)


def _duration(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    from gpustream.units import parse_duration

    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(f"{text!r}: {error}") from None


def _run_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option(
        "--log-level",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
        show_default=True,
        help="The least that is logged, on stderr.",
    )(command)
    return click.option(
        "--for", "duration", metavar="DURATION", callback=_duration, help="Stop after, say, 30s."
    )(command)


def _load(path: Path | None) -> "Pipeline":
    from gpustream.pipeline import config
    from gpustream.pipeline.problems import BadPipeline

    try:
        pipeline = config.load(path) if path else config.parse(_DEFAULT_PIPELINE, Path("default"))
    except BadPipeline as error:
        _fail(str(error), 2)
    for warning in pipeline.warnings:
        click.echo(warning, err=True)
    return pipeline


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="gpustream", message="%(prog)s %(version)s")
def main() -> None:
    """Stream NVIDIA and AMD GPU telemetry through rates and alerts into InfluxDB and Kafka.

    Exit status: 0; 1 for a failure at run time; 2 for bad usage or a bad pipeline.
    """


@main.command()
@click.argument("pipeline", type=click.Path(path_type=Path, readable=False), required=False)
@_run_options
def run(pipeline: Path | None, duration: float | None, log_level: str) -> None:
    """Run a pipeline until it is stopped.

    With no PIPELINE file, print the default fields of every GPU once a second.
    """
    from gpustream.cli import lifecycle

    lifecycle.run(lambda: _load(pipeline), duration, log_level)


@main.command()
@_run_options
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
    type=click.Choice(["auto", "nvml", "amdsmi", "simulated"]),
    default="auto",
    show_default=True,
    help="Where to look.",
)
@_json_option
def devices(driver: str, as_json: bool) -> None:
    """List the GPUs here, and the fields that work on each."""
    from gpustream.cli import devices

    devices.show(driver, as_json)


@main.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@_json_option
def fields(names: tuple[str, ...], as_json: bool) -> None:
    """List the catalog of fields.

    A NAME is a set (default, errors, all) or a field, under its own, DCGM's or RDC's name.
    """
    from gpustream.cli import fields
    from gpustream.errors import UnknownName

    try:
        fields.show(names, as_json)
    except UnknownName as error:
        _fail(f"gpustream: {error}", 2)
