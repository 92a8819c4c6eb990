"""Implements `gpustream test`, which runs rule tests and prints how each failure differs."""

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

_MOST_ALERTS_SHOWN = 50


def run(files: Iterable[Path], as_json: bool) -> int:
    """Run every case in these files, and return the exit status.

    If any file is invalid, BadPipeline is raised before the first case runs.
    """
    suites = [(path, cases.load(path)) for path in files]
    for pipeline in dict.fromkeys(suite.pipeline for _, suite in suites):
        for warning in loader.load(pipeline, with_sinks=False).warnings:
            click.echo(warning, err=True)
    with logging_to_stderr("warning"):
        passed = [
            _run_case(path, case, suite.pipeline, as_json)
            for path, suite in suites
            for case in suite.tests
        ]
    if not as_json:
        click.echo(f"{counted(len(passed), 'test')}, {passed.count(False)} failed")
    return 0 if all(passed) else 1


def _run_case(path: Path, case: cases.Case, pipeline: Path, as_json: bool) -> bool:
    """Run one case on a fresh pipeline, print its result, and return whether it passed."""
    result, error = trial.Result([], [], []), None
    try:
        result = trial.run(case, loader.load(pipeline, with_sinks=False))
    except GpustreamError as failure:
        error = str(failure)
    passed = not (error or result.missing or result.unexpected)
    missing = [
        {name: value for name, value in vars(expected).items() if value is not None}
        for expected in result.missing
    ]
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
        lines += (f"      - {_yaml_mapping(expected)}" for expected in missing)
        unexpected = set(map(id, result.unexpected))
        shown = result.alerts if len(result.alerts) <= _MOST_ALERTS_SHOWN else result.unexpected
        for alert in shown[:_MOST_ALERTS_SHOWN]:
            mark = "+" if id(alert) in unexpected else " "
            expectation = _yaml_mapping(_as_expectation(alert))
            lines.append(f"      {mark} {expectation}  # {alert.values.get('message')}")
        if len(shown) > _MOST_ALERTS_SHOWN:
            lines.append(f"      + and {len(shown) - _MOST_ALERTS_SHOWN:,} more")
    click.echo("\n".join(map(printable, lines)))
    return passed


def _as_expectation(alert: Record) -> dict[str, object]:
    """Return the entry of `expect` that would match this alert."""
    tags = alert.tags
    facts = {**tags, **alert.values, "at": round((alert.time_us - inputs.START_US) / 1e6, 3)}
    facts["gpu"] = tags["index"] if "index" in tags and tags["entity"] == "gpu" else tags["id"]
    names = ("rule", "state", "code", "gpu", "severity", "action", "count", "reason", "at")
    return {name: facts[name] for name in names if name in facts}


def _yaml_mapping(facts: dict[str, object]) -> str:
    """Format an expectation as one line of YAML, which can be pasted into a test."""

    def show(value: object) -> str:
        if isinstance(value, float):
            return format_duration(value)
        return repr(value) if set(str(value)) & set(":,{}[]#") else str(value)

    return f"{{{', '.join(f'{name}: {show(value)}' for name, value in facts.items())}}}"
