"""Implements `gpustream report`, by asking the running agent for its evidence."""

from pathlib import Path

import click
import msgspec

from gpustream.cli.client import Client
from gpustream.errors import GpustreamError, describe
from gpustream.formats import jsonl
from gpustream.recorder.evidence import Evidence
from gpustream.wording import printable


def write(socket: Path | None, name: str, output: Path | None, as_json: bool) -> None:
    """Write the report to a file, or print its records, or both."""
    evidence = msgspec.convert(Client(socket).demand("/v1/evidence", {"name": name}), Evidence)
    if as_json:
        facts = [evidence.facts] if evidence.facts else []
        records = [*facts, *evidence.records, *evidence.jobs, *evidence.history]
        click.echo(jsonl.encode_lines(sorted(records, key=lambda record: record.time_us)), nl=False)
    if output:
        from gpustream.recorder.report import render

        try:
            output.write_text(render(evidence), encoding="utf-8")
        except OSError as error:
            raise GpustreamError(f"the report cannot be written: {describe(error)}") from None
        click.echo(printable(f"Wrote {output}."), err=as_json)
