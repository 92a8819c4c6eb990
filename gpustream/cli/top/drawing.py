"""A scene as lines of text that fit a terminal."""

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


class Screen(NamedTuple):
    width: int
    height: int | None = None
    """None has room for everything."""
    skipped: int = 0
    """Rows of GPUs, scrolled past."""
    hides_gpus: bool = False


class Drawing(NamedTuple):
    lines: list[Text]
    skipped: int


def draw(scene: Scene, screen: Screen) -> Drawing:
    names = _names(scene)
    sections = [_troubles(scene, names), _jobs(scene, names), _processes(scene, names)]
    head = [_title(scene), *_health(scene)]
    gpus = [] if screen.hides_gpus else _table(scene, names, screen.width)
    skipped = 0
    if screen.height is not None:
        head[0].append(
            "  a: alerts  q: quit" * (head[0].cell_len + 20 <= screen.width), "not bold dim"
        )
        room = max(screen.height - len(head), 2)
        own = max(room - min(len(sections[0]), _LEAST_ALERT_LINES), 2)
        if len(gpus) > own:
            gpus = _tiles(scene, names, screen.width)
        if len(gpus) > own:
            skipped = max(0, min(screen.skipped, len(gpus) - own))
            shown = f"rows {skipped + 1}-{skipped + own - 1} of {len(gpus) - 1}; arrows scroll"
            gpus = [_line(shown, "reverse"), *gpus[1 + skipped : own + skipped]]
        sections = _shortened(sections, room - len(gpus))
    lines = [*head, *gpus, *(line for section in sections for line in section)][: screen.height]
    for line in lines:
        line.rstrip()
        line.truncate(screen.width, overflow="ellipsis")
    return Drawing(lines, skipped)


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _cell(text: str, width: int) -> str:
    cell = Text(printable(text))
    cell.truncate(width, overflow="ellipsis", pad=True)
    return cell.plain if width else ""


def _names(scene: Scene) -> dict[tuple[str, str], str]:
    """What each GPU and slice is called, by host and id."""
    gpus = scene.gpus
    with_host, with_vendor = (len({g.tags.get(t) for g in gpus}) > 1 for t in ("host", "vendor"))
    names = {}
    for one in (*gpus, *scene.of("mig"), *scene.of("partition")):
        tags = one.tags
        own = tags.get("vendor", "?")[0] * with_vendor + tags.get("index", "?")
        names[tags["host"], tags["id"]] = printable(f"{tags['host']}:" * with_host + own)
    return names


def _title(scene: Scene) -> Text:
    agent = next((c for c in scene.overview.components if c.tags["role"] == "agent"), None)
    if scene.problem or not agent:
        return _line(scene.problem or "opening the GPUs...", "bold red" if scene.problem else "")
    gpus, watts = scene.gpus, [number(gpu, "power_watts") for gpu in scene.gpus]
    name = agent.tags["id"].removeprefix("agent/")
    facts = [
        f"{agent.tags['host']} ({name})",
        "GPUs RELEASED"
        if agent.values.get("released")
        else counted(len(gpus) + scene.overview.left_out, "GPU"),
        *[f"the first {len(gpus)} shown"] * bool(scene.overview.left_out),
        *[f"{sum(filter(None, watts)):,.0f} W"] * any(watts),
        counted(len(scene.overview.alerts), "alert"),
        *["SIMULATED"] * any("simulated" in gpu.tags for gpu in gpus),
    ]
    return _line("  ".join(facts), "bold")


def _health(scene: Scene) -> list[Text]:
    sinks = [one for one in scene.overview.components if one.tags["role"] == "sink"]
    line = Text("sinks:")
    for sink in sorted(sinks, key=lambda one: not one.values.get("failing")):
        values = sink.values
        is_failing = bool(values.get("failing") or values.get("problem"))
        counts = {book: values[f"records_{book}"] for book in ("queued", "dropped", "rejected")}
        shown = [
            f"{n:,} {book}" for book, n in counts.items() if n and (is_failing or book != "queued")
        ]
        state = ", ".join(["FAILING" if is_failing else "ok", *shown])
        style = "bold red" if is_failing else "yellow" if shown else "green"
        line.append_text(_line(f" {sink.tags['id']} {state} ", style))
    return [line] if sinks else []


def _figures(gpu: Record) -> list[str]:
    util, used, watts, celsius = (number(gpu, name) for name in TRENDS)
    total = number(gpu, "memory_total_bytes")
    whole = f"/{total / 2**30:.0f}" if total else ""
    return [
        "-" if util is None else f"{util:.0f}%",
        "-" if used is None else f"{used / 2**30:.1f}{whole}",
        "-" if watts is None else f"{watts:.0f}W",
        "-" if celsius is None else f"{celsius:.0f}C",
    ]


def _spark(scene: Scene, gpu: Record, name: str, width: int) -> str:
    """On a fixed scale, so that a steady value is a level line and rows can be compared."""
    values = scene.trend(gpu, name)[-width:] if width else []
    limits = {"memory_used_bytes": "memory_total_bytes", "power_watts": "power_limit_watts"}
    top = (
        number(gpu, limits[name]) or max(filter(None, values), default=1) if name in limits else 100
    )
    return sparkline(values, 0, top).rjust(width)


def _mark(scene: Scene, gpu: Record) -> tuple[str, str]:
    """A sign that needs no colour, and a style."""
    ranks = [one.rank for one in scene.overview.alerts if one.series == gpu.series]
    return ("!", _STYLES[SEVERITIES[max(ranks)]]) if ranks else (" ", "")


def _table(scene: Scene, names: dict[tuple[str, str], str], width: int) -> list[Text]:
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
        sparks = [_spark(scene, gpu, name, spark_width) for name in TRENDS]
        rest = " DOWN" if gpu.values.get("up") == 0 else cells(_figures(gpu), sparks)
        model = gpu.tags.get("model", "").removeprefix("NVIDIA ").removeprefix("AMD Instinct ")
        mark, style = _mark(scene, gpu)
        lines.append(row(names[gpu.tags["host"], gpu.tags["id"]], mark, model, rest, style))
        lines[-1].highlight_regex(f"[{SPARKS}]+", "" if style else "cyan")
    return lines


def _tiles(scene: Scene, names: dict[tuple[str, str], str], width: int) -> list[Text]:
    """Several GPUs to a row, each with the same figures but no trends."""
    name_width = max(map(cell_len, names.values()))
    across = max(1, (width + 1) // (name_width + _TILE_WIDTH + 1))
    gpus = scene.gpus
    heading = f"{'#':>{name_width}}  U%  M%    W   C|"
    lines = [Text(heading * across, "reverse"), *(Text() for _ in range(0, len(gpus), across))]
    for place, gpu in enumerate(gpus):
        util, used, watts, celsius = (number(gpu, name) for name in TRENDS)
        total = number(gpu, "memory_total_bytes")
        figures = (util, 100 * used / total if used is not None and total else None, watts, celsius)
        shown = ["-" if one is None else f"{one:.0f}" for one in figures]
        rest = "{:>3} {:>3} {:>4} {:>3}".format(*shown) if gpu.values.get("up") != 0 else "DOWN"
        mark, style = _mark(scene, gpu)
        name = names[gpu.tags["host"], gpu.tags["id"]].rjust(name_width)
        lines[1 + place % math.ceil(len(gpus) / across)].append(f"{name}{mark}{rest:16}|", style)
    return lines


def _troubles(scene: Scene, names: dict[tuple[str, str], str]) -> list[Text]:
    lines = []
    for alert in sorted(scene.overview.alerts, key=lambda one: -one.rank):
        tags, values = alert.tags, alert.values
        name = names.get((tags["host"], tags["id"]), tags.get("index"))
        where, severity = f"GPU {name}" if name else tags["id"], tags.get("severity", "")
        rule = " ".join(filter(None, (tags.get("rule"), tags.get("code"))))
        action = f" [{values['action']}]" if values.get("action", "none") != "none" else ""
        text = f"{severity.upper()} {where} {rule}{action}: {values.get('message', '')}"
        lines.append(_line(text, _STYLES.get(severity, "")))
    sinks = (one for one in scene.overview.components if one.values.get("failing"))
    lines += [_line(f"SINK {s.tags['id']}: {s.values.get('last_error', '')}", "red") for s in sinks]
    lines += [_line(f"BLIND {spot}", "yellow") for spot in scene.overview.blind]
    return [_line("TROUBLE", "reverse"), *lines] if lines else []


def _jobs(scene: Scene, names: dict[tuple[str, str], str]) -> list[Text]:
    rows = []
    for job in scene.overview.jobs:
        devices = str(job.values.get("devices", "")).split(",")
        gpus = ",".join(dict.fromkeys(names.get((job.tags["host"], one), "?") for one in devices))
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
    if not scene.overview.watches_processes and scene.gpus:
        return [_line("processes: the agent does not watch them; --direct does", "dim")]
    rows = []
    for one in sorted(scene.of("process"), key=lambda p: -(number(p, "process_memory_bytes") or 0)):
        tags, size = one.tags, number(one, "process_memory_bytes")
        gpu = names.get((tags["host"], tags.get("parent", "")), "?")
        memory = "-" if size is None else format_size(size)
        who = tags.get("process_id", "-"), tags.get("user", "-")
        rows.append((*who, gpu, memory, tags.get("process_name", "-")))
    return _section(("PROCESS", "USER", "GPU", "MEMORY", "NAME"), rows)


def _section(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Text]:
    columns = zip(headings, *rows, strict=True)
    widths = [min(32, max(cell_len(printable(cell)) for cell in own)) for own in columns]
    lines = ["  ".join(map(_cell, row, widths)) for row in (headings, *rows)]
    return [Text(lines[0], "reverse"), *map(Text, lines[1:])] if rows else []


def _shortened(sections: list[list[Text]], room: int) -> list[list[Text]]:
    """Trouble comes first. Of the rest, each keeps a line while there is room, if only a count."""
    shortened = []
    for at, section in enumerate(sections):
        own = max(
            room - sum(map(bool, sections[at + 1 :])), min(room, 1 if at else _LEAST_ALERT_LINES)
        )
        if len(section) > own:
            heading = f"{section[0].plain.rstrip()}  ({len(section) - own} more)" if own else ""
            section = [Text(heading, "reverse"), *section[1:]][: max(own, 0)]
        shortened.append(section)
        room -= len(section)
    return shortened
