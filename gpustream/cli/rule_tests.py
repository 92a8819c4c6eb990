"""`gpustream test`."""

from collections.abc import Iterable
from pathlib import Path

import click
import msgspec

from gpustream.cli.logs import logging_to_stderr
from gpustream.config import loader
from gpustream.errors import GpustreamError
from gpustream.records import Record
from gpustream.ruletest import cases, inputs
from gpustream.ruletest import run as trial
from gpustream.units import format_duration
from gpustream.wording import counted, printable, printable_json

_MOST_SHOWN = 50


def run(files: Iterable[Path], as_json: bool) -> int:
    """Returns the exit status. Raises BadPipeline before any test has run."""
    suites = [(path, cases.load(path)) for path in files]
    for pipeline in dict.fromkeys(suite.pipeline for _, suite in suites):
        for warning in loader.load(pipeline, with_sinks=False).warnings:
            click.echo(warning, err=True)
    with logging_to_stderr("warning"):
        passed = [
            _run_one(path, case, suite.pipeline, as_json)
            for path, suite in suites
            for case in suite.tests
        ]
    if not as_json:
        click.echo(f"{counted(len(passed), 'test')}, {passed.count(False)} failed")
    return int(not all(passed))


def _run_one(path: Path, case: cases.Case, pipeline: Path, as_json: bool) -> bool:
    result, error = trial.Result([], [], []), None
    try:
        result = trial.run(case, loader.load(pipeline, with_sinks=False))
    except GpustreamError as failure:
        error = str(failure)
    passed = not (error or result.missing or result.unexpected)
    missing = [{k: v for k, v in vars(one).items() if v is not None} for one in result.missing]
    if as_json:
        report = {"file": str(path), "name": case.name, "passed": passed, "error": error}
        click.echo(
            printable_json(
                msgspec.json.encode(report | {"missing": missing, "unexpected": result.unexpected})
            )
        )
        return passed
    lines = [f"{'ok  ' if passed else 'FAIL'}  {case.name}"]
    if error:
        lines.append(f"      {error}")
    elif not passed:
        lines.append(f"      --- expected by {path}")
        lines.append("      +++ raised")
        lines += (f"      - {_flow(one)}" for one in missing)
        unexpected = set(map(id, result.unexpected))
        shown = result.alerts if len(result.alerts) <= _MOST_SHOWN else result.unexpected
        for alert in shown[:_MOST_SHOWN]:
            mark = "+" if id(alert) in unexpected else " "
            lines.append(f"      {mark} {_flow(_facts(alert))}  # {alert.values.get('message')}")
        if len(shown) > _MOST_SHOWN:
            lines.append(f"      + and {len(shown) - _MOST_SHOWN:,} more")
    click.echo("\n".join(map(printable, lines)))
    return passed


def _facts(alert: Record) -> dict[str, object]:
    """As an expectation of it would be written."""
    tags = alert.tags
    facts = {**tags, **alert.values, "at": round((alert.time_us - inputs.START_US) / 1e6, 3)}
    facts["gpu"] = tags["index"] if "index" in tags and tags["entity"] == "gpu" else tags["id"]
    names = ("rule", "state", "code", "gpu", "severity", "action", "count", "reason", "at")
    return {name: facts[name] for name in names if name in facts}


def _flow(facts: dict[str, object]) -> str:
    def show(value: object) -> str:
        if isinstance(value, float):
            return format_duration(value)
        return repr(value) if set(str(value)) & set(":,{}[]#") else str(value)

    return f"{{{', '.join(f'{name}: {show(value)}' for name, value in facts.items())}}}"
