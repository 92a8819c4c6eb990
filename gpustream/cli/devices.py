"""`gpustream devices`."""

import logging
from collections import defaultdict
from typing import Any

import anyio
import click

from gpustream.cli.fields import describe_field
from gpustream.cli.logs import logging_to_stderr
from gpustream.cli.output import print_json, print_table
from gpustream.fields.catalog import CATALOG, LEAST_PROFILING_INTERVAL
from gpustream.formats.text import format_value, part_name
from gpustream.records import Record
from gpustream.watch.engine import Engine
from gpustream.watch.gpus import connect
from gpustream.wording import printable

_STATUSES = ("ok", "unsupported", "denied", "failed", "needs_reset")
_SHOWN = ("gpu_util_percent", "memory_used_bytes", "power_watts", "temperature_celsius")
# For the fields that are worked out from two readings, or that take a second to read.
_PATIENCE_SECONDS = 1.8


def show(driver: str, as_json: bool) -> None:
    logging.getLogger("gpustream.watch.status_log").disabled = True  # the report says it all
    with logging_to_stderr("warning"):
        gpus = anyio.run(_survey, driver)
    if as_json:
        print_json(gpus)
        return
    rows = (
        _row(one)
        for gpu in gpus
        for one in (gpu, *gpu["parts"])
        if one["tags"]["entity"] not in ("link", "process")
    )
    print_table(("GPU", "MODEL", "ID", "PCI", "STATE", "UTIL%", "MEMORY", "WATTS", "TEMP"), rows)
    notes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for gpu in gpus:
        kind = "GPU" if gpu["tags"]["entity"] == "gpu" else "NvSwitch"
        notes[kind, _note(gpu)].append(gpu["tags"]["index"])
    for (kind, note), indexes in notes.items():
        click.echo(f"\n{kind} {','.join(indexes)}: {note}")


async def _survey(driver: str) -> list[dict[str, Any]]:
    async with (
        connect(driver) as gpus,
        gpus.watch(CATALOG, interval=LEAST_PROFILING_INTERVAL) as watch,
    ):
        with anyio.move_on_after(_PATIENCE_SECONDS):
            while not all(map(_is_settled, gpus.engines)):
                watch.since_last_call()
                await watch.wait_new()
        # A late GPU changes its id.
        while not {sample.tags["id"] for sample in watch.latest()} >= {*watch.statistics().gpus}:
            watch.since_last_call()
            await watch.wait_new()
        latest, past = watch.latest(), watch.since()
        return [_report(one, tags, latest, past) for one in gpus.engines for tags in one.gpus]


def _is_settled(engine: Engine) -> bool:
    statuses, problems = engine.notices.statuses, engine.notices.problems
    waiting = CATALOG.keys() - {"up"}
    return all(
        gpu["id"] in problems or waiting <= statuses[gpu["id"]].keys() for gpu in engine.gpus
    )


def _report(
    engine: Engine, tags: dict[str, str], latest: list[Record], past: list[Record]
) -> dict[str, Any]:
    def values_of(sample: Record) -> dict[str, Any]:
        """Not every field is in every sample."""
        own = (one.values for one in past if one.series == sample.series and sample.values["up"])
        return {name: value for values in own for name, value in values.items()} | sample.values

    family = {tags["id"]}
    parts = []
    for sample in latest:
        if sample.tags.get("parent") in family:
            family.add(sample.tags["id"])
            parts.append({"tags": sample.tags, "values": values_of(sample)})
    return {
        "tags": tags,
        "driver": engine.driver,
        "versions": engine.versions,
        "problem": engine.notices.problems.get(tags["id"]),
        "values": values_of(next(one for one in latest if one.tags["id"] == tags["id"])),
        "fields": engine.notices.statuses[tags["id"]],
        "parts": parts,
    }


def _row(device: dict[str, Any]) -> list[str]:
    tags, values = device["tags"], device["values"]
    names = [tags.get(tag, "-") for tag in ("index", "model", "id", "pci")]
    if "parent" in tags:
        kind = "MIG" if tags["entity"] == "mig" else "partition"
        names = [part_name(tags), f"  {kind} {tags.get('profile', '')}", tags["id"], ""]
    elif tags["entity"] == "nvswitch":
        names[1] = "NvSwitch"
        values = {name.removeprefix("switch_"): value for name, value in values.items()}
    return [
        *names,
        "up" if values["up"] else "DOWN",
        *(format_value(name, values[name]) if name in values else "-" for name in _SHOWN),
    ]


def _note(gpu: dict[str, Any]) -> str:
    lines = [f"{gpu['driver']} ({gpu['versions']})"]
    if gpu["problem"]:
        lines.append(f"  down: {gpu['problem']}")
    for status in _STATUSES:
        names = [name for name in CATALOG if gpu["fields"].get(name) == status]
        if status == "unsupported" and gpu["driver"] != "simulated":  # but for other drivers' own
            names = [n for n in names if gpu["driver"] in describe_field(CATALOG[n])["drivers"]]
        if names:
            lines.append(f"  {status}: {', '.join(names)}")
    return "\n".join(map(printable, lines))
