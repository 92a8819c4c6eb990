"""How the commands that report print their results."""

from collections.abc import Iterable, Sequence

import click
import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpustream.wording import printable, printable_json


def print_json(items: Iterable[object]) -> None:
    for item in items:
        click.echo(printable_json(msgspec.json.encode(item)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    click.echo(table(headings, rows))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """On a terminal, long cells wrap. In a pipe, each row stays one line."""
    columns = [Column(heading, overflow="fold") for heading in headings]
    columns[0].no_wrap = True
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 10_000
    with console.capture() as capture:
        console.print(grid)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
