"""`gpustream job`: its commands and flags."""

import sys
from pathlib import Path

import click

from gpustream.cli.usage import DRIVER, json_option, parsed_by, socket_option

_gpus_option = click.option(
    "--gpus",
    metavar="LIST",
    help="Indexes, UUIDs or PCI addresses; a MIG instance by its UUID or as GPU.INSTANCE.",
)
_id_argument = click.argument("job_id", metavar="ID")


@click.group()
def job() -> None:
    """Count what each job uses of the GPUs."""


@job.command()
@_id_argument
@_gpus_option
@click.option("--user", default="", help="Whose job it is.")
@click.option("--scheduler", default="", help="What runs it, such as slurm.")
@click.option("--exclusive", is_flag=True, help="End any job of that scheduler left on its GPUs.")
@socket_option
@json_option
def start(
    job_id: str,
    gpus: str | None,
    user: str,
    scheduler: str,
    exclusive: bool,
    socket: Path | None,
    as_json: bool,
) -> None:
    """Start counting a job in the running agent.

    It has all GPUs, unless --gpus says which.
    """
    from gpustream.cli import jobs

    jobs.start(socket, job_id, gpus, {"user": user, "scheduler": scheduler}, exclusive, as_json)


@job.command()
@_id_argument
@socket_option
@json_option
def stop(job_id: str, socket: Path | None, as_json: bool) -> None:
    """Stop counting a job, and print its totals."""
    from gpustream.cli import jobs

    jobs.stop(socket, job_id, as_json)


@job.command()
@_id_argument
@socket_option
@json_option
def show(job_id: str, socket: Path | None, as_json: bool) -> None:
    """Print a job's totals, and a row for each of its GPUs."""
    from gpustream.cli import jobs

    jobs.show(socket, job_id, as_json)


@job.command("list")
@click.option("--running", is_flag=True, help="Leave out those that have ended.")
@socket_option
@json_option
def list_jobs(running: bool, socket: Path | None, as_json: bool) -> None:
    """List the jobs that have ended lately, and those that run."""
    from gpustream.cli import jobs

    jobs.show_all(socket, running, as_json)


@job.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@_gpus_option
@click.option(
    "--csv",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    help="Save the samples in this file.",
)
@click.option(
    "--interval",
    metavar="DURATION",
    default="200ms",
    show_default=True,
    callback=parsed_by("parse_duration"),
    help="Between samples.",
)
@click.option(
    "--driver",
    type=DRIVER,
    default="auto",
    show_default=True,
    help="Where the GPUs are read.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the bill as JSON lines.")
def run(
    command: tuple[str, ...],
    gpus: str | None,
    csv: Path | None,
    interval: float,
    driver: str,
    as_json: bool,
) -> None:
    """Run a command, print its GPU bill on stderr, and exit with its status. Needs no agent.

    Without --gpus, it counts those that CUDA_VISIBLE_DEVICES and ROCm's variables leave visible.
    """
    from gpustream.cli import job_run

    if not 0.01 <= interval <= 10:
        raise click.BadParameter("must be from 10ms to 10s", param_hint="--interval")
    sys.exit(job_run.run(command, gpus, csv, interval, driver, as_json))
