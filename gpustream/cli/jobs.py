"""The `job` commands that talk to the agent."""

import os
from pathlib import Path
from typing import Any

import click
import msgspec

from gpustream.cli import job_report
from gpustream.cli.client import PATIENCE_SECONDS, Client
from gpustream.cli.output import print_json
from gpustream.cli.usage import note
from gpustream.errors import GpustreamError
from gpustream.jobs.job_events import LONGEST_NAME
from gpustream.records import Record
from gpustream.wording import printable, shorten


def device_names(text: str) -> list[str]:
    if not (names := [name.strip() for name in _text(text, "--gpus").split(",") if name.strip()]):
        raise click.BadParameter("names no GPU", param_hint="--gpus")
    return names


def start(
    socket: Path | None,
    job_id: str,
    gpus: str | None,
    about: dict[str, str],
    is_exclusive: bool,
    as_json: bool,
) -> None:
    body: dict[str, Any] = {key: _text(text, f"--{key}") for key, text in about.items()}
    body |= {} if gpus is None else {"devices": device_names(gpus), "strict": True}
    answer, records = _ask(socket, "start", job_id, body | {"exclusive": is_exclusive})
    if not records:
        raise GpustreamError("a transform kept the `job_start` event from `jobs`")
    if as_json:
        print_json(records[:1])
    else:
        news = "Started" if answer["changed"] else "Already running:"
        click.echo(printable(f"{news} {job_id} on {job_report.devices(records[1:])}."))


def stop(socket: Path | None, job_id: str, as_json: bool) -> None:
    answer, records = _ask(socket, "stop", job_id, {"wait_seconds": PATIENCE_SECONDS - 1})
    if not records:
        note(f"{_unknown(job_id)}, so there is nothing to stop")
        return
    if records[0].values["state"] != "ended":
        note("it is stopped; these totals are not final until the next samples have come")
    elif not answer["changed"]:
        note("it had ended already")
    if as_json:
        print_json(records[:1])
    else:
        click.echo(job_report.bill(records))


def show(socket: Path | None, job_id: str, as_json: bool) -> None:
    if not (records := _ask(socket, "show", job_id, {})[1]):
        raise GpustreamError(_unknown(job_id))
    if as_json:
        print_json(records)
    else:
        click.echo(job_report.bill(records))


def show_all(socket: Path | None, only_running: bool, as_json: bool) -> None:
    jobs = _records(Client(socket).ask("/v1/jobs"))
    jobs = [job for job in jobs if job.values["state"] == "running" or not only_running]
    if as_json:
        print_json(jobs)
    else:
        click.echo(job_report.overview(jobs) if jobs else "No jobs.")


def _ask(
    socket: Path | None, verb: str, job_id: str, body: dict[str, Any]
) -> tuple[dict[str, Any], list[Record]]:
    if not job_id.strip():
        raise click.BadParameter("is empty", param_hint="ID")
    body = body | {"job_id": _text(job_id, "ID")}
    answer = Client(socket).ask(f"/v1/jobs/{verb}", body)
    return answer, _records(answer)


def _records(answer: dict[str, Any]) -> list[Record]:
    if error := answer.get("error"):
        raise GpustreamError(error)
    return msgspec.convert(answer["records"], list[Record])


def _text(given: str, name: str) -> str:
    text = os.fsencode(given).decode(errors="backslashreplace")
    if len(text) > (limit := LONGEST_NAME * (16 if name == "--gpus" else 1)):
        raise click.BadParameter(f"can have at most {limit} characters", param_hint=name)
    return text


def _unknown(job_id: str) -> str:
    return f"the agent knows no job {shorten(job_id, 80)!r}"
