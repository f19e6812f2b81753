"""``graphlife report``: diagnoses a run from its logs."""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import msgspec

from graphlife.report import files, page, runs, summary, terminal, trace
from graphlife.report.flights import Flights
from graphlife.report.fmt import printable
from graphlife.report.reading import LOG_NAME, LogFile
from graphlife.report.schema import ReportError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 if nothing is wrong, 1 if something is, 2 if there is no report."
    )
    where = "a log, a folder or an archive of logs, or - for standard input"
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=where)
    parser.add_argument("--run", type=int, metavar="N", help="of several runs (default: the last)")
    parser.add_argument("--json", action="store_true", help="print it for a script")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="also write one for Perfetto")


def main(args: argparse.Namespace) -> int:
    try:
        for output in filter(None, (args.html, args.trace)):
            _refuse_to_overwrite(output, args.paths)
        with files.unpacked(args.paths) as found:
            flights = Flights(found)
            logs = [*map(LogFile, flights.logs)]
            all_runs = runs.load(logs, flights)
        report = summary.summarize(all_runs, logs, flights, args.run)
        run = all_runs[report.run - 1]
        _write(args.html, functools.partial(page.write, report, run))
        _write(args.trace, functools.partial(trace.write, run))
    except ReportError as error:
        print(f"graphlife: {printable(str(error))}", file=sys.stderr)
        return 2
    if args.json:
        print(json.dumps(msgspec.to_builtins(report), indent=1))
    else:
        terminal.show(report)
    return 0 if report.ok else 1


def _refuse_to_overwrite(output: Path, inputs: list[Path]) -> None:
    """Raise if ``output`` is a log, as it is when the shell expands ``--html logs/*``."""
    if not output.is_file():
        return
    with files.unpacked([output]) as found:
        has_events = any(any(log.events()) or log.printed for log in map(LogFile, found))
        has_events = has_events or not Flights(found).logs
    is_input = output.resolve() in map(Path.resolve, inputs)
    if has_events or is_input or LOG_NAME.search(output.name):
        raise ReportError(f"{output} is a log, and would be overwritten. Name another file.")


def _write(path: Path | None, fill: Callable[[TextIO], None]) -> None:
    if path is None:
        return
    try:
        with path.open("w", encoding="utf-8") as file:
            fill(file)
    except OSError as error:
        raise ReportError(f"cannot write {path}: {error.strerror}. Name another file.") from error
