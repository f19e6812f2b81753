"""A report for the terminal."""

import rich.table
from rich.console import Console
from rich.text import Text

from graphlife.report import tables
from graphlife.report.fmt import printable
from graphlife.report.summary import Report

_MOST_ROWS, _MOST_DETAILS = 20, 5
_WIDTH_OF_A_FILE = 200


def show(report: Report) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_FILE
    _print(console, tables.headline(report), "bold green" if report.ok else "bold red")
    for line in tables.lines(report):
        _print(console, line, "bold")
    for table in tables.tables(report, _MOST_ROWS, _MOST_DETAILS):
        grid = rich.table.Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
        for number, name in enumerate(table.header):
            grid.add_column(
                name, justify="left" if number < table.names else "right", overflow="fold"
            )
        for row in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(f"\n{table.title}", "bold"), grid)


def _print(console: Console, line: tables.Line, style: str) -> None:
    console.print(Text.assemble((f"{line.label}: ", style), printable(line.text)), soft_wrap=True)
