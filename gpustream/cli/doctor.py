"""Implements `gpustream doctor`. It runs the check, and prints the findings and then a verdict."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import anyio
import click

from gpustream.cli.output import print_json
from gpustream.doctor import recording
from gpustream.doctor.examination import Examination, Settings
from gpustream.doctor.report import BlindRule, Comparison, DriverReport, Report, ToolReport
from gpustream.errors import GpustreamError, describe
from gpustream.records import Value
from gpustream.wording import counted, listed, printable

_MOST_DISAGREEMENTS = 30
_SLOWEST_CALLS = 3


def run(settings: Settings, record: Path | None, as_json: bool) -> int:
    """Run the check, save the driver's answers in `record` if it is given, and print the report.

    Return the exit status.
    """
    # The report covers all that would be logged.
    logging.getLogger("gpustream").addHandler(logging.NullHandler())
    if record:
        _write(record, "", "a")  # It is better to fail now than after the check.
    examination = Examination(settings)
    report = anyio.run(examination.run)
    if record:
        _write(record, recording.as_text(examination.recordings, report.version), "w")
    if as_json:
        print_json([report])
    else:
        click.echo("\n".join(map(printable, _report_lines(report, record))))
    return 1 if report.has_failed() else 0


def _write(path: Path, text: str, mode: str) -> None:
    """Write to the recording's file, and raise GpustreamError if that fails."""
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise GpustreamError(f"the recording cannot be written: {describe(error)}") from None


def _report_lines(report: Report, record: Path | None) -> Iterator[str]:
    """Yield the whole report. The verdict comes last, where a reader looks first."""
    for driver in report.drivers:
        yield from _driver_lines(driver)
        yield ""
    for name, why in report.unavailable.items():
        if name in report.broken or not report.drivers:
            yield f"{name} cannot be opened: {why}"
    if record:
        yield f"The recording is in {record}."
    elif report.status == "disagrees":
        yield "Please report this, with the file that `gpustream doctor --record FILE` writes."
    yield report.verdict


def _driver_lines(driver: DriverReport) -> Iterator[str]:
    """Yield the section of the report on one driver and its GPUs."""
    models = Counter(gpu.tags.get("model", "unknown model") for gpu in driver.gpus)
    boards = ", ".join(f"{count} x {model}" for model, count in models.items())
    yield f"{driver.driver}: {boards} ({driver.versions})"
    for gpu in driver.gpus:
        if gpu.problem:
            address = f" at {gpu.tags['pci']}" if "pci" in gpu.tags else ""
            yield f"  GPU {gpu.index}{address} could not be read: {gpu.problem}."
    yield from _tool_lines(driver.tool)
    yield from _cost_lines(driver)
    yield from _blind_lines(driver)


def _tool_lines(tool: ToolReport) -> Iterator[str]:
    """Yield the results of the comparison with nvidia-smi or amd-smi."""
    if not tool.is_installed:
        yield f"  {tool.name} is not installed, so no value was compared."
    elif tool.comparisons:
        fields = counted(len({comparison.field for comparison in tool.comparisons}), "field")
        line = f"  {fields} were compared with {tool.name}"
        if tool.not_compared:
            line += f"; {len(tool.not_compared)} more were not, as it gave no value for them"
        yield f"{line}."
    for problem in tool.problems:
        yield f"  Not compared: {problem.rstrip('.')}."
    # The same fault usually shows on every GPU and link, so one example of it is enough.
    by_field = defaultdict(list)
    for comparison in tool.disagreements():
        by_field[comparison.field, comparison.gpu if comparison.field == "up" else ""].append(
            comparison
        )
    for first, *others in list(by_field.values())[:_MOST_DISAGREEMENTS]:
        more = f" ({len(others)} more like it)" if others else ""
        yield f"  DISAGREES: {_disagreement(first, tool.name)}{more}."
    if len(by_field) > _MOST_DISAGREEMENTS:
        yield f"  {len(by_field) - _MOST_DISAGREEMENTS} more fields disagree; --json lists them."


def _disagreement(comparison: Comparison, tool: str) -> str:
    """Describe a value on which gpustream and the vendor's tool disagree."""
    if comparison.field == "up":
        lister, other = ("gpustream", tool) if comparison.gpustream else (tool, "gpustream")
        return f"{lister} lists GPU {comparison.gpu}, and {other} does not"
    place = f"GPU {comparison.gpu}" + (f" {comparison.part}" if comparison.part else "")
    ours = (
        " to ".join(_value_text(comparison.field, value) for value in comparison.gpustream)
        or "no value"
    )
    theirs = _value_text(comparison.field, comparison.tool[-1])
    return f"{comparison.field} of {place}: gpustream has {ours}, and {tool} has {theirs}"


def _value_text(field: str, value: Value) -> str:
    """Format a value for comparison by eye, with a bit mask in hexadecimal."""
    if isinstance(value, int) and field.endswith(("_mask", "_reasons")):
        return hex(value)
    return f"{value:.10g}" if isinstance(value, float) else repr(value)


def _cost_lines(driver: DriverReport) -> Iterator[str]:
    """Yield how long a poll takes, and which calls of the driver are the slowest."""
    if cost := driver.cost:
        wall = f"{_in_ms(cost.wall_seconds)} (at most {_in_ms(cost.longest_wall_seconds)})"
        cpu = "an unknown CPU time"
        if cost.cpu_seconds is not None:
            share = f"{cost.cpu_seconds:.2%} of a core"
            cpu = f"{_in_ms(cost.cpu_seconds)} of CPU, which at 1 s is {share}"
        yield f"  A poll of the default fields takes {wall} and {cpu}."
        if cost.wall_seconds > 1:
            yield "  That is longer than 1 s, so set a longer `interval` or watch fewer fields."
    # Leave out the calls that start the library or wait for events, because no poll makes them.
    repeated = [call for call in driver.calls if not re.search("init|event", call.function, re.I)]
    if slowest := repeated[:_SLOWEST_CALLS]:
        times = ", ".join(f"{call.function} {_in_ms(call.median_seconds)}" for call in slowest)
        yield f"  The slowest calls are {times}."
    for problem in driver.call_problems:
        yield f"  While the calls were timed, {problem}."


def _in_ms(seconds: float) -> str:
    milliseconds = 1000 * seconds
    return f"{milliseconds:.2g} ms" if milliseconds < 10 else f"{milliseconds:.0f} ms"


def _blind_lines(driver: DriverReport) -> Iterator[str]:
    """Yield the default rules that cannot fire here, grouped by cause, with any remedy."""

    def where(rule: BlindRule) -> str:
        return "" if len(rule.gpus) == len(driver.gpus) else f" on GPU {listed(rule.gpus)}"

    fixable, lacking = defaultdict(list), defaultdict(list)
    for rule in driver.blind_rules:
        if rule.kind == "fixable":
            heading = ("PARTLY BLIND" if rule.is_partial else "BLIND") + where(rule)
            fixable[heading, rule.why, rule.remedy].append(rule)
        elif rule.kind == "no_such_part":
            lacking[where(rule)].append(rule.rule)
    for place, rules in lacking.items():
        yield f"  The board reports nothing for these rules{place}: {', '.join(rules)}."
    for (heading, why, remedy), blind in fixable.items():
        names = ", ".join(dict.fromkeys(rule.rule for rule in blind))
        fields = ", ".join(dict.fromkeys(rule.field for rule in blind if rule.field))
        cause = f"{why} ({fields})" if fields else why
        yield f"  {heading}: {names}, because {cause}."
        yield f"    To fix it, {remedy}."
