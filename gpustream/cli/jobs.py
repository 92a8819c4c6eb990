"""Implements `gpustream job start`, `stop`, `show` and `list`, by asking the running agent."""

import os
from pathlib import Path
from typing import Any

import click
import msgspec

from gpustream.cli import job_report
from gpustream.cli.client import TIMEOUT_SECONDS, Client, connect
from gpustream.cli.output import print_json
from gpustream.cli.usage import Target, note
from gpustream.errors import GpustreamError
from gpustream.jobs.job_events import LONGEST_NAME
from gpustream.records import Record
from gpustream.wording import printable, shorten


def device_names(text: str) -> list[str]:
    """Split the value of `--gpus` into names, and refuse an empty list."""
    names = [name.strip() for name in _checked_text(text, "--gpus").split(",") if name.strip()]
    if not names:
        raise click.BadParameter("names no GPU", param_hint="--gpus")
    return names


def start(
    socket: Path | None,
    job_id: str,
    gpus: str | None,
    owner_tags: dict[str, str],
    is_exclusive: bool,
    as_json: bool,
) -> None:
    """Ask the agent to start counting a job. `owner_tags` holds its user, scheduler and so on."""
    body: dict[str, Any] = {
        key: _checked_text(text, f"--{key}") for key, text in owner_tags.items()
    }
    if gpus is not None:
        body |= {"devices": device_names(gpus), "strict": True}
    answer, records = _ask(socket, "start", job_id, body | {"exclusive": is_exclusive})
    if not records:
        raise GpustreamError(
            "the job was not started, because an earlier transform dropped its `job_start` event "
            "before it reached `jobs`"
        )
    if as_json:
        print_json(records[:1])
    else:
        news = "Started" if answer["changed"] else "Already running:"
        click.echo(printable(f"{news} {job_id} on {job_report.device_list(records[1:])}."))


def stop(socket: Path | None, job_id: str, as_json: bool) -> None:
    """Ask the agent to stop counting a job, and print its totals. An unknown job is no error."""
    answer, records = _ask(socket, "stop", job_id, {"wait_seconds": TIMEOUT_SECONDS - 1})
    if not records:
        note(f"{_unknown_job_message(job_id)}, so there is nothing to stop")
        return
    if records[0].values["state"] != "ended":
        note("the job is stopped, but its totals are not final until the next samples arrive")
    elif not answer["changed"]:
        note("the job had already ended")
    if as_json:
        print_json(records[:1])
    else:
        click.echo(job_report.usage_report(records))


def show(target: Target, job_id: str, as_json: bool) -> None:
    """Print the totals of one job, and those of each of its devices, or on a server its hosts."""
    if target.server:
        answer = connect(target).ask("/v1/job", id=_checked_text(job_id, "ID"))
        records, report = _records(answer), job_report.cluster_report
        if others := answer["other_runs"]:
            note(f"this is the latest run; the server's page of the job has {others} more")
    elif records := _ask(target.socket, "show", job_id, {})[1]:
        report = job_report.usage_report
    else:
        raise GpustreamError(_unknown_job_message(job_id))
    if as_json:
        print_json(records)
    else:
        click.echo(report(records))


def show_all(target: Target, only_running: bool, user: str, limit: int, as_json: bool) -> None:
    """Print one row for each job that the agent knows, or for the latest that the server does."""
    query = {"running": only_running, "user": user, "limit": limit} if target.server else {}
    answer = connect(target).ask("/v1/jobs", **query)
    jobs = [job for job in _records(answer) if job.values["state"] == "running" or not only_running]
    jobs = [job for job in jobs if user in ("", job.tags.get("user"))]
    if as_json:
        print_json(jobs)
    else:
        click.echo(job_report.overview(jobs, bool(target.server)) if jobs else "No jobs.")
    if answer.get("is_cut"):
        note(f"these are the latest {limit:,} jobs; raise --limit for more")


def _ask(
    socket: Path | None, verb: str, job_id: str, body: dict[str, Any]
) -> tuple[dict[str, Any], list[Record]]:
    """Send a request about one job. Return the answer, and the records that it holds."""
    if not job_id.strip():
        raise click.BadParameter("is empty", param_hint="ID")
    body = body | {"job_id": _checked_text(job_id, "ID")}
    answer = Client(socket).ask(f"/v1/jobs/{verb}", body)
    return answer, _records(answer)


def _records(answer: dict[str, Any]) -> list[Record]:
    """Decode the records in an answer, or raise the error that it reports."""
    if error := answer.get("error"):
        raise GpustreamError(error)
    return msgspec.convert(answer["records"], list[Record])


def _checked_text(given: str, name: str) -> str:
    """Return an argument with its undecodable bytes escaped, and refuse one that is too long."""
    text = os.fsencode(given).decode(errors="backslashreplace")
    if len(text) > (limit := LONGEST_NAME * (16 if name == "--gpus" else 1)):
        raise click.BadParameter(f"can have at most {limit} characters", param_hint=name)
    return text


def _unknown_job_message(job_id: str) -> str:
    return f"the agent knows no job {shorten(job_id, 80)!r}"
