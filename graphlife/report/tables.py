"""A report as sentences and tables, for both the terminal and the page."""

import collections
import datetime
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphlife.report import fmt, labels
from graphlife.report.fmt import duration, size
from graphlife.report.model import Repeat, Wait
from graphlife.report.summary import Report, RunRow
from graphlife.report.totals import GraphRow, ModeRow

_MOST_LINES = 8
_MOST_UNGROUPED = 20


class Line(NamedTuple):
    label: str
    text: str


class Table(NamedTuple):
    """The first ``names`` columns hold words, and the rest figures.

    One that ``is_detail`` only adds to the table before it, and the page folds it away.
    """

    title: str
    names: int
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    is_detail: bool = False


def headline(report: Report) -> Line:
    return Line("OK" if report.ok else report.problems[0].kind.upper(), report.verdict)


def lines(report: Report) -> Iterator[Line]:
    """What follows the headline."""
    if report.problems and report.problems[0].remedy:
        yield Line("Next", report.problems[0].remedy)
    yield from _some("Waiting", [*map(_wait, report.waits)])
    problems = [(problem.text, problem.topic) for problem in report.problems]
    yield from _some("Also", [*_folded(problems, report.repeats)][1:])
    warnings = [(f"on {fmt.ranks(w.ranks)}, {w.text}", w.topic) for w in report.warnings]
    yield from _some("Warning", [*_folded(warnings, report.repeats)])
    yield from _some("Skipped", report.skipped)
    yield from _some("Note", report.notes)


def tables(report: Report, most: int, most_details: int) -> Iterator[Table]:
    """Each with at most ``most`` rows, or ``most_details`` if it is a detail."""
    for table in _tables(report, most, most_details):
        if table.rows:
            yield table


def _tables(report: Report, most: int, most_details: int) -> Iterator[Table]:
    def title(name: str, rows: Sequence[object], which: str, most: int = most) -> str:
        return name if len(rows) <= most else f"{name}: the {which} {most} of {len(rows):,}"

    runs = [_run(row, row.number == report.run) for row in report.runs[-most:] if row.start]
    header = "run", "started (UTC)", "lasted", "ranks", "verdict"
    yield Table(title("Runs", report.runs, "last"), 5, header, runs)

    places = collections.defaultdict(list)
    for rank in report.ranks:
        places[rank.host, rank.position].append(rank.rank)
    ends = [(fmt.numbers(ranks), *place) for place, ranks in places.items()]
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

    has_driver = any(row.driver_nbytes for row in report.modes)
    costs = "nodes", "memory", *["of it driver's"] * has_driver, "capture"
    if is_grouped := len(report.graphs) > max(_MOST_UNGROUPED, len(report.modes)):
        modes = [
            (
                *(row.owner, row.mode, labels.size_range(row.sizes), f"{row.graphs:,}"),
                *_costs(row, has_driver),
            )
            for row in report.modes[:most]
        ]
        name = title("Graphs by mode", report.modes, "slowest")
        yield Table(name, 3, ("owner", "mode", "sizes", "graphs", *costs), modes)
    shown = most_details if is_grouped else most
    graphs = [(row.owner, row.graph, *_costs(row, has_driver)) for row in report.graphs[:shown]]
    name = title("Graphs", report.graphs, "slowest", shown)
    yield Table(name, 2, ("owner", "graph", *costs), graphs, is_detail=is_grouped)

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


def _costs(row: GraphRow | ModeRow, has_driver: bool) -> tuple[str, ...]:
    driver = "" if row.driver_nbytes is None else size(row.driver_nbytes)
    return f"{row.nodes:,}", size(row.nbytes), *[driver] * has_driver, duration(row.seconds)


def _run(row: RunRow, is_shown: bool) -> tuple[str, ...]:
    start = datetime.datetime.fromtimestamp(row.start or 0, datetime.UTC)
    verdict = "as above" if is_shown else row.verdict[:80] + "..." * (len(row.verdict) > 80)
    lasted = duration(row.seconds or 0)
    return str(row.number), f"{start:%Y-%m-%d %H:%M:%S}", lasted, fmt.numbers(row.ranks), verdict


def _wait(wait: Wait) -> str:
    verb = "waits" if len(wait.ranks) == 1 else "wait"
    verb = verb if wait.seconds is None else f"waited {duration(wait.seconds)}"
    awaited = fmt.ranks(wait.awaited) if wait.awaited else "the store"
    return f"{fmt.ranks(wait.ranks)} {verb} for {awaited} in {wait.purpose} of {wait.session!r}."


def _folded(texts: list[tuple[str, str]], repeats: list[Repeat]) -> Iterator[str]:
    """Yield the texts; but of a repeated topic only the first, and then its extent."""
    repeated, told = {repeat.topic: repeat for repeat in repeats}, set()
    for text, topic in texts:
        if topic not in told:
            yield text
            if topic in repeated:
                told.add(topic)
                yield _extent(repeated[topic])


def _extent(repeat: Repeat) -> str:
    buffers = f"{fmt.counted(repeat.buffers, 'buffer')} in " * bool(repeat.buffers)
    graphs, which = fmt.counted(len(repeat.graphs), "graph"), labels.describe(repeat.graphs)
    return f"the same goes for {buffers}{graphs} on {fmt.ranks(repeat.ranks)}: {', '.join(which)}."


def _some(label: str, texts: list[str]) -> Iterator[Line]:
    yield from (Line(label, text) for text in texts[:_MOST_LINES])
    if rest := texts[_MOST_LINES:]:
        yield Line(label, f"{len(rest):,} more, which --json lists.")
