"""``graphlife report``: a verdict on the logs of a run."""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import msgspec

from graphlife.report import page, reading, runs, summary, terminal, trace
from graphlife.report.fmt import printable
from graphlife.report.schema import Unreadable


def describe(options: argparse.ArgumentParser) -> None:
    options.epilog = (
        "Exit status: 0 if nothing is wrong, 1 if something is, 2 if there is no report."
    )
    where = "a log, a folder of logs, or - for standard input"
    options.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=where)
    options.add_argument("--run", type=int, metavar="N", help="of several runs (default: the last)")
    options.add_argument("--json", action="store_true", help="print it for a script")
    options.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    options.add_argument("--trace", type=Path, metavar="FILE", help="also write one for Perfetto")


def main(chosen: argparse.Namespace) -> int:
    try:
        sources = reading.sources(chosen.paths)
        for output in filter(None, (chosen.html, chosen.trace)):
            _refuse_to_overwrite(output, sources)
        found = runs.load(sources)
        report = summary.summarize(found, sources, chosen.run)
        run = found[report.run - 1]
        _write(chosen.html, functools.partial(page.write, report, run))
        _write(chosen.trace, functools.partial(trace.write, run))
    except Unreadable as error:
        print(f"graphlife: {printable(str(error))}", file=sys.stderr)
        return 2
    if chosen.json:
        print(json.dumps(msgspec.to_builtins(report), indent=1))
    else:
        terminal.show(report)
    return 0 if report.ok else 1


def _refuse_to_overwrite(output: Path, sources: list[reading.Source]) -> None:
    """As ``--html logs/*`` would."""
    is_read = output.resolve() in (source.path.resolve() for source in sources)
    if is_read or (reading.is_log(output) and output.exists()):
        raise Unreadable(f"{output} is a log, and would be overwritten. Name another file.")


def _write(path: Path | None, fill: Callable[[TextIO], None]) -> None:
    if path is None:
        return
    try:
        with path.open("w", encoding="utf-8") as file:
            fill(file)
    except OSError as error:
        raise Unreadable(f"cannot write {path}: {error.strerror}. Name another file.") from error
