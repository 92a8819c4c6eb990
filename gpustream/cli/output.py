"""Prints the results of commands, as tables or as JSON lines."""

from collections.abc import Iterable, Sequence

import click
import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpustream.wording import printable, printable_json


def print_json(items: Iterable[object]) -> None:
    """Print each item as one line of JSON that is safe to show on a terminal."""
    for item in items:
        click.echo(printable_json(msgspec.json.encode(item)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table on stdout, laid out as by `table`."""
    click.echo(table(headings, rows))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay out a table as text. Long cells wrap on a terminal, but in a pipe each row is a line."""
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
