"""Declares the `gpustream job` commands and their flags."""

import sys
from pathlib import Path

import click

from gpustream.cli.usage import (
    DRIVER,
    Target,
    json_option,
    parsed_by,
    socket_option,
    target_options,
)

_gpus_option = click.option(
    "--gpus",
    metavar="LIST",
    help="The job's GPUs, with commas between them, by index, UUID or PCI address. Give a MIG "
    "instance by its UUID or as GPU.INSTANCE, such as 0.3.",
)
_id_argument = click.argument("job_id", metavar="ID")


@click.group()
def job() -> None:
    """Measure each job's GPU time, energy and errors.

    All these commands but `run` need a running agent whose pipeline has the `jobs` transform.
    `list` and `show` can ask the cluster's server instead.
    """


@job.command()
@_id_argument
@_gpus_option
@click.option("--user", default="", help="The user who owns the job.")
@click.option("--scheduler", default="", help="The scheduler that runs the job, such as slurm.")
@click.option("--account", default="", help="The account to which the job is charged.")
@click.option("--partition", default="", help="The partition or queue in which the job runs.")
@click.option(
    "--exclusive",
    is_flag=True,
    help="End any earlier job of the same --scheduler that is still counted on these GPUs.",
)
@socket_option
@json_option
def start(
    job_id: str,
    gpus: str | None,
    exclusive: bool,
    socket: Path | None,
    as_json: bool,
    **owner_tags: str,
) -> None:
    """Start counting a job's GPU usage in the running agent.

    ID is any name that you choose for the job. The job has all GPUs, unless --gpus names some.
    """
    from gpustream.cli import jobs

    jobs.start(socket, job_id, gpus, owner_tags, exclusive, as_json)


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
@target_options
@json_option
def show(job_id: str, target: Target, as_json: bool) -> None:
    """Print a job's totals, and a row for each of its GPUs.

    With --server, the totals are over all the job's hosts, and each host has a row.

    POWER and UTIL are means, P95 is the 95th percentile of the utilisation, and MEMORY is the peak.
    SLOWED is the time for which the GPU was throttled. ECC and XIDS count the memory errors and the
    Xid events during the job. SEEN is the share of the job's time for which there are samples.
    """
    from gpustream.cli import jobs

    jobs.show(target, job_id, as_json)


@job.command("list")
@click.option("--running", is_flag=True, help="List only the jobs that are running.")
@click.option("--user", default="", help="List only this user's jobs.")
@click.option(
    "--limit",
    type=click.IntRange(1, 100_000),
    default=200,
    show_default=True,
    help="The most jobs to list from a server.",
)
@target_options
@json_option
def list_jobs(running: bool, user: str, limit: int, target: Target, as_json: bool) -> None:
    """List the running jobs and those that ended recently.

    UTIL is the mean utilisation, MEMORY is the peak, and XIDS counts the Xid events during the job.
    """
    from gpustream.cli import jobs

    jobs.show_all(target, running, user, limit, as_json)


@job.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@_gpus_option
@click.option(
    "--csv",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    help="Save the samples in this file, as CSV.",
)
@click.option(
    "--interval",
    metavar="DURATION",
    default="200ms",
    show_default=True,
    callback=parsed_by("parse_duration"),
    help="The time between two samples.",
)
@click.option(
    "--driver",
    type=DRIVER,
    default="auto",
    show_default=True,
    help="The driver through which to read the GPUs.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON lines.")
def run(
    command: tuple[str, ...],
    gpus: str | None,
    csv: Path | None,
    interval: float,
    driver: str,
    as_json: bool,
) -> None:
    """Run a command and report its GPU usage, without an agent.

    The report goes to stderr, and the exit status is the command's. Without --gpus, the GPUs that
    are counted are those that CUDA_VISIBLE_DEVICES, HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES
    leave visible.
    """
    from gpustream.cli import job_run

    if not 0.01 <= interval <= 10:
        raise click.BadParameter("must be from 10ms to 10s", param_hint="--interval")
    sys.exit(job_run.run(command, gpus, csv, interval, driver, as_json))
