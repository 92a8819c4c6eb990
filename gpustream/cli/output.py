"""Prints the results of commands, as tables or as JSON lines."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import click
import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gpustream.wording import printable, printable_json

# Wrapping takes about a millisecond for each row.
_MOST_WRAPPED_ROWS = 200


def print_json(items: Iterable[object]) -> None:
    """Print each item as one line of JSON that is safe to show on a terminal."""
    for item in items:
        click.echo(printable_json(msgspec.json.encode(item)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table on stdout, laid out as by `table`."""
    click.echo(table(headings, rows))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Lay out a table as text. Long cells wrap on a terminal, but in a pipe each row is a line."""
    cells = [list(map(printable, row)) for row in rows]
    console = Console()
    if not console.is_terminal or len(cells) > _MOST_WRAPPED_ROWS:
        return _unwrapped([headings, *cells])
    columns = [Column(heading, overflow="fold") for heading in headings]
    columns[0].no_wrap = True
    grid = Table(*columns, box=None, pad_edge=False)
    for row in cells:
        grid.add_row(*map(Text, row))
    with console.capture() as capture:
        console.print(grid)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _unwrapped(rows: list[Sequence[str]]) -> str:
    sized = [
        [(cell, len(cell) if cell.isascii() else cell_len(cell)) for cell in row] for row in rows
    ]
    widths = [max(size for _, size in column) for column in zip_longest(*sized, fillvalue=("", 0))]
    return "\n".join(
        "  ".join(
            cell + " " * (width - size) for (cell, size), width in zip(row, widths, strict=False)
        ).rstrip()
        for row in sized
    )
