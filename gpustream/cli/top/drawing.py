"""Draws a scene as lines of text that fit a terminal. It does no I/O."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from gpustream.cli.top.scene import TRENDS, Scene, number
from gpustream.formats.text import SPARKS, sparkline
from gpustream.records import SEVERITIES, Record
from gpustream.units import format_size, format_span
from gpustream.wording import counted, printable

_STYLES = {"info": "cyan", "warning": "yellow", "critical": "bold red"}
_HEADINGS = ("UTIL", "MEMORY GiB", "POWER", "TEMP")
_FIGURE_WIDTHS = (4, 10, 5, 4)
_LEAST_ALERT_LINES = 5
_TILE_WIDTH = 17
_KEY_HINTS = "  a: alerts  q: quit"


class Screen(NamedTuple):
    """This describes the terminal's size, and what the user has chosen with the keys."""

    width: int
    height: int | None = None
    """This is the number of lines, or None if there is no limit."""
    skipped: int = 0
    """This many rows of GPUs have been scrolled past."""
    hides_gpus: bool = False


class Drawing(NamedTuple):
    """This holds the lines to show, and the scroll position, limited to the rows that exist."""

    lines: list[Text]
    skipped: int


def draw(scene: Scene, screen: Screen) -> Drawing:
    """Lay out the title, the sinks, the GPUs, the problems, the jobs and the processes.

    If the table of GPUs is too tall, they are shown side by side as tiles, and if those are too
    tall, they scroll. A few lines are always kept for the problems.
    """
    names = _device_names(scene)
    sections = [_problems(scene, names), _jobs(scene, names), _processes(scene, names)]
    head = [_title(scene), *_sink_line(scene)]
    gpus = [] if screen.hides_gpus else _table(scene, names, screen.width)
    skipped = 0
    if screen.height is not None:
        if head[0].cell_len + len(_KEY_HINTS) <= screen.width:
            head[0].append(_KEY_HINTS, "not bold dim")
        room = max(screen.height - len(head), 2)
        gpu_room = max(room - min(len(sections[0]), _LEAST_ALERT_LINES), 2)
        if len(gpus) > gpu_room:
            gpus = _tiles(scene, names, screen.width)
        if len(gpus) > gpu_room:
            skipped = max(0, min(screen.skipped, len(gpus) - gpu_room))
            shown = f"rows {skipped + 1}-{skipped + gpu_room - 1} of {len(gpus) - 1}; arrows scroll"
            gpus = [_line(shown, "reverse"), *gpus[1 + skipped : gpu_room + skipped]]
        sections = _shortened(sections, room - len(gpus))
    lines = [*head, *gpus, *(line for section in sections for line in section)][: screen.height]
    for line in lines:
        line.rstrip()
        line.truncate(screen.width, overflow="ellipsis")
    return Drawing(lines, skipped)


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _cell(text: str, width: int) -> str:
    """Pad or cut the text to exactly this width."""
    cell = Text(printable(text))
    cell.truncate(width, overflow="ellipsis", pad=True)
    return cell.plain if width else ""


def _has_several_hosts(scene: Scene) -> bool:
    """Return whether the GPUs and their alerts are on several hosts. A dead one has only alerts."""
    alerts = (alert for alert in scene.overview.alerts if alert.tags["entity"] != "component")
    return len({record.tags["host"] for record in (*scene.gpus, *alerts)}) > 1


def _device_names(scene: Scene) -> dict[tuple[str, str], str]:
    """Return the short name of each GPU, MIG instance and partition, keyed by host and id.

    The name is the index. If there are several hosts or vendors, the host or the vendor's initial
    comes before it.
    """
    has_several_hosts = _has_several_hosts(scene)
    has_several_vendors = len({gpu.tags.get("vendor") for gpu in scene.gpus}) > 1
    names = {}
    for device in (*scene.gpus, *scene.samples_of("mig"), *scene.samples_of("partition")):
        tags = device.tags
        name = tags.get("index", "?")
        if has_several_vendors:
            name = tags.get("vendor", "?")[0] + name
        if has_several_hosts:
            name = f"{tags['host']}:{name}"
        names[tags["host"], tags["id"]] = printable(name)
    return names


def _title(scene: Scene) -> Text:
    """Return the first line, which sums up the node or says why there is nothing to show."""
    overview, gpus = scene.overview, scene.gpus
    if scene.problem:
        return _line(scene.problem, "bold red")
    agent = next((part for part in overview.components if part.tags["role"] == "agent"), None)
    if not agent:
        return _line("opening the GPUs...")
    facts = [f"{agent.tags['host']} ({agent.tags['id'].removeprefix('agent/')})"]
    if overview.nodes is not None:
        facts.append(counted(overview.nodes, "node"))
    if agent.values.get("released"):
        facts.append("GPUs RELEASED")
    else:
        facts.append(counted(len(gpus) + overview.left_out, "GPU"))
    if overview.left_out:
        facts.append(f"the {'first' if overview.nodes is None else 'worst'} {len(gpus)} shown")
    if watts := sum(number(gpu, "power_watts") or 0 for gpu in gpus):
        facts.append(f"{watts:,.0f} W")
    facts.append(counted(len(overview.alerts), "alert"))
    if any("simulated" in gpu.tags for gpu in gpus):
        facts.append("SIMULATED")
    return _line("  ".join(facts), "bold")


def _sink_line(scene: Scene) -> list[Text]:
    """Return a line with each sink's state, the failing ones first, or nothing if there is none."""
    sinks = [sink for sink in scene.overview.components if sink.tags["role"] == "sink"]
    line = Text("sinks:")
    for sink in sorted(sinks, key=lambda sink: not sink.values.get("failing")):
        values = sink.values
        is_failing = bool(values.get("failing") or values.get("problem"))
        counts = {
            outcome: values[f"records_{outcome}"] for outcome in ("queued", "dropped", "rejected")
        }
        shown = [
            f"{count:,} {outcome}"
            for outcome, count in counts.items()
            if count and (is_failing or outcome != "queued")
        ]
        state = ", ".join(["FAILING" if is_failing else "ok", *shown])
        style = "bold red" if is_failing else "yellow" if shown else "green"
        line.append_text(_line(f" {sink.tags['id']} {state} ", style))
    return [line] if sinks else []


def _figures(gpu: Record) -> list[str]:
    """Format a GPU's utilisation, memory, power and temperature."""
    util, used, watts, celsius = (number(gpu, name) for name in TRENDS)
    total = number(gpu, "memory_total_bytes")
    whole = f"/{total / 2**30:.0f}" if total else ""
    return [
        "-" if util is None else f"{util:.0f}%",
        "-" if used is None else f"{used / 2**30:.1f}{whole}",
        "-" if watts is None else f"{watts:.0f}W",
        "-" if celsius is None else f"{celsius:.0f}C",
    ]


def _trend_line(scene: Scene, gpu: Record, name: str, width: int) -> str:
    """Draw a field's trend on a fixed scale, so that a steady value is level and rows compare."""
    values = scene.trend(gpu, name)[-width:] if width else []
    limits = {"memory_used_bytes": "memory_total_bytes", "power_watts": "power_limit_watts"}
    top: float = 100
    if name in limits:
        top = number(gpu, limits[name]) or max(filter(None, values), default=1)
    return sparkline(values, 0, top).rjust(width)


def _alert_mark(scene: Scene, gpu: Record) -> tuple[str, str]:
    """Return the mark and the style for a GPU's worst alert. The mark works without colour."""
    rank = scene.worst_ranks.get(gpu.series)
    return (" ", "") if rank is None else ("!", _STYLES[SEVERITIES[rank]])


def _table(scene: Scene, names: dict[tuple[str, str], str], width: int) -> list[Text]:
    """Return a heading and a row for each GPU, with its figures and their trends."""
    if not (gpus := scene.gpus):
        return []
    name_width = max(3, *map(cell_len, names.values()))
    model_width = max(0, min(24, (width - 60) // 2))
    spare = width - name_width - model_width - 2 - sum(_FIGURE_WIDTHS) - 2 * len(TRENDS)
    spark_width = max(0, spare // len(TRENDS))

    def row(name: str, mark: str, model: str, rest: str, style: str) -> Text:
        return Text(f"{_cell(name, name_width)}{mark} {_cell(model, model_width)}{rest}", style)

    def cells(figures: Sequence[str], sparks: Sequence[str]) -> str:
        parts = zip(figures, _FIGURE_WIDTHS, sparks, strict=True)
        return "".join(f" {text:>{size}} {spark:{spark_width}}" for text, size, spark in parts)

    lines = [row("GPU", " ", "MODEL", cells(_HEADINGS, [""] * len(TRENDS)), "reverse")]
    for gpu in gpus:
        sparks = [_trend_line(scene, gpu, name, spark_width) for name in TRENDS]
        rest = " DOWN" if gpu.values.get("up") == 0 else cells(_figures(gpu), sparks)
        model = gpu.tags.get("model", "").removeprefix("NVIDIA ").removeprefix("AMD Instinct ")
        mark, style = _alert_mark(scene, gpu)
        lines.append(row(names[gpu.tags["host"], gpu.tags["id"]], mark, model, rest, style))
        lines[-1].highlight_regex(f"[{SPARKS}]+", "" if style else "cyan")
    return lines


def _tiles(scene: Scene, names: dict[tuple[str, str], str], width: int) -> list[Text]:
    """Return a heading and rows of several GPUs each, with their figures but no trends."""
    name_width = max(map(cell_len, names.values()))
    across = max(1, (width + 1) // (name_width + _TILE_WIDTH + 1))
    gpus = scene.gpus
    heading = f"{'#':>{name_width}}  U%  M%    W   C|"
    lines = [Text(heading * across, "reverse"), *(Text() for _ in range(0, len(gpus), across))]
    for place, gpu in enumerate(gpus):
        util, used, watts, celsius = (number(gpu, name) for name in TRENDS)
        total = number(gpu, "memory_total_bytes")
        figures = (util, 100 * used / total if used is not None and total else None, watts, celsius)
        shown = ["-" if figure is None else f"{figure:.0f}" for figure in figures]
        rest = "{:>3} {:>3} {:>4} {:>3}".format(*shown) if gpu.values.get("up") != 0 else "DOWN"
        mark, style = _alert_mark(scene, gpu)
        name = names[gpu.tags["host"], gpu.tags["id"]].rjust(name_width)
        lines[1 + place % math.ceil(len(gpus) / across)].append(f"{name}{mark}{rest:16}|", style)
    return lines


def _problems(scene: Scene, names: dict[tuple[str, str], str]) -> list[Text]:
    """Return the section that lists the alerts, the failing sinks and the agent's blind spots."""
    lines, has_several_hosts = [], _has_several_hosts(scene)
    for alert in sorted(scene.overview.alerts, key=lambda alert: -alert.rank):
        tags, values = alert.tags, alert.values
        name = names.get((tags["host"], tags["id"]))
        if not name and (name := tags.get("index")) and has_several_hosts:
            name = f"{tags['host']}:{name}"
        where, severity = f"GPU {name}" if name else tags["id"], tags.get("severity", "")
        rule = " ".join(filter(None, (tags.get("rule"), tags.get("code"))))
        action = f" [{values['action']}]" if values.get("action", "none") != "none" else ""
        text = f"{severity.upper()} {where} {rule}{action}: {values.get('message', '')}"
        lines.append(_line(text, _STYLES.get(severity, "")))
    sinks = (part for part in scene.overview.components if part.values.get("failing"))
    lines += [
        _line(f"SINK {sink.tags['id']}: {sink.values.get('last_error', '')}", "red")
        for sink in sinks
    ]
    lines += [_line(f"BLIND {spot}", "yellow") for spot in scene.overview.blind]
    return [_line("PROBLEMS", "reverse"), *lines] if lines else []


def _jobs(scene: Scene, names: dict[tuple[str, str], str]) -> list[Text]:
    """Return the section that lists the running jobs."""
    rows = []
    for job in scene.overview.jobs:
        devices = str(job.values.get("devices", "")).split(",")
        gpus = ",".join(
            dict.fromkeys(names.get((job.tags["host"], device), "?") for device in devices)
        )
        if "hosts" in job.values:  # These are a server's totals.
            gpus = f"{job.values['gpus']} on {job.tags['host']}"
        util, joules = number(job, "gpu_util_avg_percent"), number(job, "energy_joules")
        rows.append(
            (
                *(job.tags["id"], job.tags.get("user", "-"), gpus),
                format_span(round(number(job, "duration_seconds") or 0)),
                "-" if util is None else f"{util:.0f}%",
                "-" if joules is None else f"{joules / 3.6e6:.3f} kWh",
            )
        )
    return _section(("JOB", "USER", "GPUS", "TIME", "UTIL", "ENERGY"), rows)


def _processes(scene: Scene, names: dict[tuple[str, str], str]) -> list[Text]:
    """Return the section that lists the processes, those with the most GPU memory first."""
    if scene.overview.nodes is not None:
        return []
    if not scene.overview.watches_processes and scene.gpus:
        return [_line("The agent does not watch processes. Use --direct to see them.", "dim")]
    rows = []
    for process in sorted(
        scene.samples_of("process"),
        key=lambda sample: -(number(sample, "process_memory_bytes") or 0),
    ):
        tags, size = process.tags, number(process, "process_memory_bytes")
        gpu = names.get((tags["host"], tags.get("parent", "")), "?")
        memory = "-" if size is None else format_size(size)
        who = tags.get("process_id", "-"), tags.get("user", "-")
        rows.append((*who, gpu, memory, tags.get("process_name", "-")))
    return _section(("PROCESS", "USER", "GPU", "MEMORY", "NAME"), rows)


def _section(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Text]:
    """Lay out rows in columns under their headings. Return nothing if there are no rows."""
    columns = zip(headings, *rows, strict=True)
    widths = [min(32, max(cell_len(printable(cell)) for cell in column)) for column in columns]
    lines = ["  ".join(map(_cell, row, widths)) for row in (headings, *rows)]
    return [Text(lines[0], "reverse"), *map(Text, lines[1:])] if rows else []


def _shortened(sections: list[list[Text]], room: int) -> list[list[Text]]:
    """Cut the sections down to `room` lines in all, and say in each heading how many were cut.

    The first section, the problems, has priority. While there is room, each later one keeps at
    least its heading.
    """
    shortened = []
    for position, section in enumerate(sections):
        allowed = max(
            room - sum(map(bool, sections[position + 1 :])),
            min(room, 1 if position else _LEAST_ALERT_LINES),
        )
        if len(section) > allowed:
            heading = (
                f"{section[0].plain.rstrip()}  ({len(section) - allowed} more)" if allowed else ""
            )
            section = [Text(heading, "reverse"), *section[1:]][: max(allowed, 0)]
        shortened.append(section)
        room -= len(section)
    return shortened
