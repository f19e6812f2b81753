"""A report as sentences and tables, for both the terminal and the page."""

import collections
import datetime
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphlife.report import words
from graphlife.report.findings import Wait
from graphlife.report.summary import Report, RunRow
from graphlife.report.words import duration, size

_MOST_LINES = 8


class Line(NamedTuple):
    label: str
    text: str


class Table(NamedTuple):
    """The first ``names`` columns hold words, and the rest figures."""

    title: str
    names: int
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def headline(report: Report) -> Line:
    return Line("OK" if report.ok else report.problems[0].kind.upper(), report.verdict)


def lines(report: Report) -> Iterator[Line]:
    """What follows the headline."""
    if report.problems and report.problems[0].remedy:
        yield Line("Next", report.problems[0].remedy)
    yield from _some("Waiting", [*map(_wait, report.waits)])
    yield from _some("Also", [problem.text for problem in report.problems[1:]])
    yield from _some("Warning", [f"on {words.ranks(w.ranks)}, {w.text}" for w in report.warnings])
    yield from _some("Skipped", report.skipped)
    yield from _some("Note", report.notes)


def tables(report: Report, most: int) -> Iterator[Table]:
    """Each with at most ``most`` rows."""
    for table in _tables(report, most):
        if table.rows:
            yield table


def _tables(report: Report, most: int) -> Iterator[Table]:
    def title(name: str, rows: Sequence[object], which: str) -> str:
        return name if len(rows) <= most else f"{name}: the {which} {most} of {len(rows):,}"

    runs = [_run(row, row.number == report.run) for row in report.runs[-most:] if row.start]
    header = "run", "started (UTC)", "lasted", "ranks", "verdict"
    yield Table(title("Runs", report.runs, "last"), 5, header, runs)

    places = collections.defaultdict(list)
    for rank in report.ranks:
        places[rank.host, rank.position].append(rank.rank)
    ends = [(words.numbers(ranks), *place) for place, ranks in places.items()]
    yield Table(title("Ranks", ends, "first"), 3, ("ranks", "host", "log ends"), ends[:most])

    owners = [
        (
            *(row.owner, ", ".join(row.states), f"{row.graphs:,}", f"{row.resources:,}"),
            *map(size, (row.peak_bytes, row.held_bytes)),
            *map(duration, (row.open_seconds, row.capture_seconds, row.vote_seconds)),
        )
        for row in report.owners[:most]
    ]
    columns = "owner state graphs resources peak held open capturing voting"
    yield Table(title("Owners", report.owners, "first"), 2, tuple(columns.split()), owners)

    graphs = [
        (row.owner, row.graph, f"{row.nodes:,}", size(row.nbytes), duration(row.seconds))
        for row in report.graphs[:most]
    ]
    header = "owner", "graph", "nodes", "memory", "capture"
    yield Table(title("Graphs", report.graphs, "slowest"), 2, header, graphs)

    resources = [
        (
            row.kind,
            f"{row.recorded:,}",
            size(row.recorded_bytes),
            f"{row.held:,}",
            size(row.held_bytes),
        )
        for row in report.resources[:most]
    ]
    header = "kind", "recorded", "size", "held", "size"
    yield Table(title("Resources", report.resources, "first"), 1, header, resources)


def _run(row: RunRow, is_shown: bool) -> tuple[str, ...]:
    start = datetime.datetime.fromtimestamp(row.start or 0, datetime.UTC)
    verdict = "as above" if is_shown else row.verdict[:80] + "..." * (len(row.verdict) > 80)
    lasted = duration(row.seconds or 0)
    return str(row.number), f"{start:%Y-%m-%d %H:%M:%S}", lasted, words.numbers(row.ranks), verdict


def _wait(wait: Wait) -> str:
    verb = "waits" if len(wait.ranks) == 1 else "wait"
    verb = verb if wait.seconds is None else f"waited {duration(wait.seconds)}"
    awaited = words.ranks(wait.awaited) if wait.awaited else "the store"
    return f"{words.ranks(wait.ranks)} {verb} for {awaited} in {wait.purpose} of {wait.session!r}."


def _some(label: str, texts: list[str]) -> Iterator[Line]:
    yield from (Line(label, text) for text in texts[:_MOST_LINES])
    if rest := texts[_MOST_LINES:]:
        yield Line(label, f"{len(rest):,} more, which --json lists.")
