"""`gpustream devices`."""

import logging
from collections import defaultdict
from typing import Any

import anyio
import click

from gpustream.cli.logs import logging_to_stderr
from gpustream.cli.output import print_json, print_table
from gpustream.fields.catalog import SETS
from gpustream.formats.text import format_value
from gpustream.records import Record
from gpustream.watch.gpus import connect
from gpustream.wording import printable

_STATUSES = ("ok", "unsupported", "denied", "failed")
_SHOWN = ("gpu_util_percent", "memory_used_bytes", "power_watts", "temperature_celsius")


def show(driver: str, as_json: bool) -> None:
    logging.getLogger("gpustream.watch.notices").disabled = True  # the report says it all
    with logging_to_stderr("warning"):
        gpus = anyio.run(_survey, driver)
    if as_json:
        print_json(gpus)
        return
    print_table(
        ("GPU", "MODEL", "ID", "PCI", "STATE", "UTIL%", "MEMORY", "WATTS", "TEMP"), map(_row, gpus)
    )
    notes: dict[str, list[str]] = defaultdict(list)
    for gpu in gpus:
        notes[_note(gpu)].append(gpu["tags"]["index"])
    for note, indexes in notes.items():
        click.echo(f"\nGPU {','.join(indexes)}: {note}")


async def _survey(driver: str) -> list[dict[str, Any]]:
    async with connect(driver) as gpus, gpus.watch("all", interval=0.15) as watch:
        # Some fields are worked out from two readings.
        samples: dict[str, Record] = {}
        while not samples.keys() >= set(watch.statistics().gpus):  # a late GPU changes its id
            watch.since_last_call()
            await watch.wait_new()
            samples = {sample.tags["id"]: sample for sample in watch.latest()}
        return [
            {
                "tags": tags,
                "driver": engine.driver,
                "versions": engine.versions,
                "problem": engine.notices.problems.get(tags["id"]),
                "values": samples[tags["id"]].values,
                "fields": engine.notices.statuses[tags["id"]],
            }
            for engine in gpus.engines
            for tags in engine.gpus
        ]


def _row(gpu: dict[str, Any]) -> list[str]:
    tags, values = gpu["tags"], gpu["values"]
    return [
        *(tags.get(tag, "-") for tag in ("index", "model", "id", "pci")),
        "up" if values["up"] else "DOWN",
        *(format_value(name, values[name]) if name in values else "-" for name in _SHOWN),
    ]


def _note(gpu: dict[str, Any]) -> str:
    lines = [f"{gpu['driver']} ({gpu['versions']})"]
    if gpu["problem"]:
        lines.append(f"  down: {gpu['problem']}")
    for status in _STATUSES:
        if names := [name for name in SETS["all"] if gpu["fields"].get(name) == status]:
            lines.append(f"  {status}: {', '.join(names)}")
    return "\n".join(map(printable, lines))
