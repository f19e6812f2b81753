"""Prints a report to the terminal."""

import rich.table
from rich.console import Console
from rich.text import Text

from graphlife.report import tables
from graphlife.report.fmt import printable
from graphlife.report.model import Report

_MAX_ROWS, _MAX_DETAIL_ROWS = 20, 5
_REDIRECTED_WIDTH = 200


def show(report: Report) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    _show_run(console, report, tables.headline(report))
    for replica in report.replicas:
        console.print()
        _show_run(console, replica, tables.replica_headline(replica))


def _show_run(console: Console, report: Report, headline: tables.Line) -> None:
    _print(console, headline, "bold green" if report.ok else "bold red")
    for line in tables.lines(report):
        _print(console, line, "bold")
    for table in tables.tables(report, _MAX_ROWS, _MAX_DETAIL_ROWS):
        grid = rich.table.Table(box=None, padding=(0, 0, 0, 2), header_style="dim")
        for number, name in enumerate(table.header):
            is_text = number < table.text_columns
            grid.add_column(name, justify="left" if is_text else "right", overflow="fold")
        for row in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(f"\n{table.title}", "bold"), grid)


def _print(console: Console, line: tables.Line, style: str) -> None:
    console.print(Text.assemble((f"{line.label}: ", style), printable(line.text)), soft_wrap=True)
