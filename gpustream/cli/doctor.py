"""`gpustream doctor`: runs the check, and prints what it found with the verdict last."""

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
    """Return the exit status."""
    logging.getLogger("gpustream").addHandler(logging.NullHandler())  # The report says it all.
    if record:
        _write(record, "", "a")  # It is better to fail now than after the check.
    examination = Examination(settings)
    report = anyio.run(examination.run)
    if record:
        _write(record, recording.as_text(examination.recordings, report.version), "w")
    if as_json:
        print_json([report])
    else:
        click.echo("\n".join(map(printable, _lines(report, record))))
    return int(report.has_failed())


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise GpustreamError(f"the recording cannot be written: {describe(error)}") from None


def _lines(report: Report, record: Path | None) -> Iterator[str]:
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
    if not tool.is_installed:
        yield f"  {tool.name} is not installed, so no value was compared."
    elif tool.comparisons:
        fields = counted(len({one.field for one in tool.comparisons}), "field")
        rest = f"; {len(tool.not_compared)} more were not, as it gave no value for them"
        yield f"  {fields} were compared with {tool.name}{rest if tool.not_compared else ''}."
    for problem in tool.problems:
        yield f"  Not compared: {problem.rstrip('.')}."
    # The same fault usually shows on every GPU and link, so one example of it is enough.
    by_field = defaultdict(list)
    for one in tool.disagreements():
        by_field[one.field, one.gpu if one.field == "up" else ""].append(one)
    for first, *others in list(by_field.values())[:_MOST_DISAGREEMENTS]:
        more = f" ({len(others)} more like it)" if others else ""
        yield f"  DISAGREES: {_disagreement(first, tool.name)}{more}."
    if len(by_field) > _MOST_DISAGREEMENTS:
        yield f"  {len(by_field) - _MOST_DISAGREEMENTS} more fields disagree; --json lists them."


def _disagreement(one: Comparison, tool: str) -> str:
    if one.field == "up":
        lister, other = ("gpustream", tool) if one.gpustream else (tool, "gpustream")
        return f"{lister} lists GPU {one.gpu}, and {other} does not"
    place = f"GPU {one.gpu}" + (f" {one.part}" if one.part else "")
    own = " to ".join(_value(one.field, value) for value in one.gpustream) or "no value"
    theirs = _value(one.field, one.tool[-1])
    return f"{one.field} of {place}: gpustream has {own}, and {tool} has {theirs}"


def _value(field: str, value: Value) -> str:
    if isinstance(value, int) and field.endswith(("_mask", "_reasons")):
        return hex(value)
    return f"{value:.10g}" if isinstance(value, float) else repr(value)


def _cost_lines(driver: DriverReport) -> Iterator[str]:
    if cost := driver.cost:
        wall = f"{_ms(cost.wall_seconds)} (at most {_ms(cost.longest_wall_seconds)})"
        cpu = "an unknown CPU time"
        if cost.cpu_seconds is not None:
            cpu = (
                f"{_ms(cost.cpu_seconds)} of CPU, which at 1 s is {cost.cpu_seconds:.2%} of a core"
            )
        yield f"  A poll of the default fields takes {wall} and {cpu}."
        if cost.wall_seconds > 1:
            yield "  That is longer than 1 s, so set a longer `interval` or watch fewer fields."
    # No poll starts the library or waits for events.
    repeated = [one for one in driver.calls if not re.search("init|event", one.function, re.I)]
    if slowest := repeated[:_SLOWEST_CALLS]:
        times = ", ".join(f"{one.function} {_ms(one.median_seconds)}" for one in slowest)
        yield f"  The slowest calls are {times}."
    for problem in driver.call_problems:
        yield f"  While the calls were timed, {problem}."


def _ms(seconds: float) -> str:
    milliseconds = 1000 * seconds
    return f"{milliseconds:.2g} ms" if milliseconds < 10 else f"{milliseconds:.0f} ms"


def _blind_lines(driver: DriverReport) -> Iterator[str]:
    def where(rule: BlindRule) -> str:
        return "" if len(rule.gpus) == len(driver.gpus) else f" on GPU {listed(rule.gpus)}"

    mendable, lacking = defaultdict(list), defaultdict(list)
    for rule in driver.blind_rules:
        if rule.kind == "mendable":
            mendable[
                "PARTLY " * rule.is_partial + "BLIND" + where(rule), rule.why, rule.remedy
            ].append(rule)
        elif rule.kind == "no_such_part":
            lacking[where(rule)].append(rule.rule)
    for place, rules in lacking.items():
        yield f"  The board reports nothing for these rules{place}: {', '.join(rules)}."
    for (heading, why, remedy), blind in mendable.items():
        names = ", ".join(dict.fromkeys(one.rule for one in blind))
        fields = ", ".join(dict.fromkeys(one.field for one in blind if one.field))
        yield f"  {heading}: {names}, because {why}{fields and f' ({fields})'}."
        yield f"    To mend it, {remedy}."
