"""Writes a report as one HTML file, which has no script and loads nothing."""

import collections
from typing import TextIO

import jinja2

from graphlife.report import charts, fmt, tables
from graphlife.report.model import Report
from graphlife.report.runs import Run

_MAX_RANKS = 32
_MAX_ROWS = 100


def write(report: Report, run: Run, file: TextIO) -> None:
    blamed = {problem.rank for problem in report.problems[:1]}
    chosen = sorted(run.ranks, key=lambda rank: (rank not in blamed, rank))[:_MAX_RANKS]
    processes = [run.ranks[rank] for rank in sorted(chosen) if run.ranks[rank].spans]
    axis, lanes = charts.Axis(run), charts.lanes(processes)
    owners = charts.largest_owners(processes)
    holdings = collections.defaultdict(list)
    for process in processes:
        holdings[charts.holdings(process)].append(process.rank)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("graphlife.report", "."),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").generate(
        fmt=fmt,
        report=report,
        headline=tables.headline(report),
        lines=tables.lines(report),
        tables=tables.tables(report, _MAX_ROWS, _MAX_ROWS),
        replicas=[
            (r, tables.replica_headline(r), tables.lines(r), tables.tables(r, _MAX_ROWS, _MAX_ROWS))
            for r in report.replicas
        ],
        blamed=blamed,
        unshown=max(0, len(run.ranks) - _MAX_RANKS),
        axis=axis,
        lanes=lanes,
        timelines={process.rank: charts.bars(process, axis, lanes) for process in processes},
        owners=owners,
        memories={process.rank: charts.memory(process, axis, owners) for process in processes},
        holdings={rows: ranks for rows, ranks in holdings.items() if rows},
    )
    file.writelines(page)


def _as_text(value: object) -> object:
    if isinstance(value, float):
        return round(value, 3)
    return fmt.printable(value) if type(value) is str else value
