"""Implements `gpustream devices`, which lists the GPUs and the fields that work on each."""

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
_FIELDS_IN_TABLE = ("gpu_util_percent", "memory_used_bytes", "power_watts", "temperature_celsius")
# Some fields are computed from two readings, or take a second to read. They get this long.
_SLOW_FIELD_WAIT_SECONDS = 1.8


def show(driver: str, as_json: bool) -> None:
    """Print a table of the devices, and then the status of each field. Equal lists are merged."""
    # The report shows each field's status, so the log need not.
    logging.getLogger("gpustream.watch.status_log").disabled = True
    with logging_to_stderr("warning"):
        gpus = anyio.run(_read_every_field, driver)
    if as_json:
        print_json(gpus)
        return
    rows = (
        _row(device)
        for gpu in gpus
        for device in (gpu, *gpu["parts"])
        if device["tags"]["entity"] not in ("link", "process")
    )
    print_table(("GPU", "MODEL", "ID", "PCI", "STATE", "UTIL%", "MEMORY", "WATTS", "TEMP"), rows)
    notes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for gpu in gpus:
        kind = "GPU" if gpu["tags"]["entity"] == "gpu" else "NvSwitch"
        notes[kind, _field_statuses_text(gpu)].append(gpu["tags"]["index"])
    for (kind, note), indexes in notes.items():
        click.echo(f"\n{kind} {','.join(indexes)}: {note}")


async def _read_every_field(driver: str) -> list[dict[str, Any]]:
    """Watch the whole catalog for a moment, and return a report on each GPU and switch."""
    async with (
        connect(driver) as gpus,
        gpus.watch(CATALOG, interval=LEAST_PROFILING_INTERVAL) as watch,
    ):
        with anyio.move_on_after(_SLOW_FIELD_WAIT_SECONDS):
            while not all(map(_knows_every_status, gpus.engines)):
                watch.since_last_call()
                await watch.wait_new()
        # Wait for a sample under each GPU's present id. A GPU that opens late changes its id.
        while not {sample.tags["id"] for sample in watch.latest()} >= {*watch.statistics().gpus}:
            watch.since_last_call()
            await watch.wait_new()
        latest, past = watch.latest(), watch.since()
        return [
            _report(engine, tags, latest, past) for engine in gpus.engines for tags in engine.gpus
        ]


def _knows_every_status(engine: Engine) -> bool:
    """Return whether every field has been tried on each of the engine's GPUs that is not down."""
    statuses, problems = engine.status_log.statuses, engine.status_log.problems
    waiting = CATALOG.keys() - {"up"}
    return all(
        gpu["id"] in problems or waiting <= statuses[gpu["id"]].keys() for gpu in engine.gpus
    )


def _report(
    engine: Engine, tags: dict[str, str], latest: list[Record], past: list[Record]
) -> dict[str, Any]:
    """Return what `--json` prints for one GPU or switch, with its parts."""

    def values_of(sample: Record) -> dict[str, Any]:
        """Return a device's values, taking from earlier samples the fields that this one lacks."""
        history = (
            earlier.values
            for earlier in past
            if earlier.series == sample.series and sample.values["up"]
        )
        return {name: value for values in history for name, value in values.items()} | sample.values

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
        "problem": engine.status_log.problems.get(tags["id"]),
        "values": values_of(next(sample for sample in latest if sample.tags["id"] == tags["id"])),
        "fields": engine.status_log.statuses[tags["id"]],
        "parts": parts,
    }


def _row(device: dict[str, Any]) -> list[str]:
    """Return the table's row for a GPU, a switch, a MIG instance or a partition."""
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
        *(format_value(name, values[name]) if name in values else "-" for name in _FIELDS_IN_TABLE),
    ]


def _field_statuses_text(gpu: dict[str, Any]) -> str:
    """Describe a GPU's driver, and list its fields under their statuses."""
    lines = [f"{gpu['driver']} ({gpu['versions']})"]
    if gpu["problem"]:
        lines.append(f"  down: {gpu['problem']}")
    for status in _STATUSES:
        names = [name for name in CATALOG if gpu["fields"].get(name) == status]
        if status == "unsupported" and gpu["driver"] != "simulated":
            # Leave out the fields that only other drivers have.
            names = [
                name for name in names if gpu["driver"] in describe_field(CATALOG[name])["drivers"]
            ]
        if names:
            lines.append(f"  {status}: {', '.join(names)}")
    return "\n".join(map(printable, lines))
