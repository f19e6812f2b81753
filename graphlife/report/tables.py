"""Turns a report into the sentences and tables that both the terminal and the page show."""

import collections
import datetime
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from graphlife.report import fmt, labels
from graphlife.report.fmt import duration, size
from graphlife.report.model import (
    GraphRow,
    LaunchRow,
    MissingRow,
    ModeRow,
    Repeat,
    Report,
    RunRow,
    UseRow,
    Wait,
)

_MAX_LINES = 8
_MAX_UNGROUPED = 20
_ENDINGS = {
    "closed": "all closed",
    "running": "still running",
    "exited": "exited, not closed",
    "closing": "in the shutdown",
    "cut": "with no shutdown",
    "faulted": "after a device fault",
}
_PROGRESS = {"queued": " (not begun)", "running": " (not finished)", "unknown": " (end not seen)"}


class Line(NamedTuple):
    label: str
    text: str


class Table(NamedTuple):
    """The first ``text_columns`` hold text and the rest figures. The page collapses a detail."""

    title: str
    text_columns: int
    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    is_detail: bool = False


def headline(report: Report) -> Line:
    return Line("OK" if report.ok else report.problems[0].kind.upper(), report.verdict)


def lines(report: Report) -> Iterator[Line]:
    """Yield the lines below the headline."""
    if report.problems and report.problems[0].remedy:
        yield Line("Next", report.problems[0].remedy)
    yield from _capped("Waiting", [*map(_wait, report.waits)])
    problems = [(problem.text, problem.topic) for problem in report.problems]
    yield from _capped("Also", [*_without_repeats(problems, report.repeats)][1:])
    warnings = [(f"on {fmt.ranks(w.ranks)}, {w.text}", w.topic) for w in report.warnings]
    yield from _capped("Warning", [*_without_repeats(warnings, report.repeats)])
    yield from _capped("No graph", [*map(_missing, report.missing)])
    yield from _capped("Padding", [_padding(row) for row in report.uses if row.better_sizes])
    yield from _capped("Skipped", report.skipped)
    yield from _capped("Note", report.notes)


def replica_headline(replica: Report) -> Line:
    label, text = headline(replica)
    return Line(f"Replica in run {replica.run}, {label}", text)


def tables(report: Report, limit: int, detail_limit: int) -> Iterator[Table]:
    """Return the tables that have rows, cut to ``limit`` rows, or a detail to ``detail_limit``."""
    return (table for table in _tables(report, limit, detail_limit) if table.rows)


def _tables(report: Report, limit: int, detail_limit: int) -> Iterator[Table]:
    def title(name: str, rows: Sequence[object], which: str, limit: int = limit) -> str:
        return name if len(rows) <= limit else f"{name}: the {which} {limit} of {len(rows):,}"

    places_of = {replica.run: "as below" for replica in report.replicas} | {report.run: "as above"}
    runs = [_run(row, places_of.get(row.number)) for row in report.runs[-limit:] if row.start]
    header = "run", "started (UTC)", "lasted", "ranks", "verdict"
    yield Table(title("Runs", report.runs, "last"), 5, header, runs)

    places = collections.defaultdict(list)
    for rank in report.ranks:
        places[rank.host, rank.position].append(rank.rank)
    ends = [(fmt.numbers(ranks), *place) for place, ranks in places.items()]
    yield Table(title("Ranks", ends, "first"), 3, ("ranks", "host", "log ends"), ends[:limit])

    yield from _serving_tables(report, title, limit)

    owners = [
        (
            *(row.owner, ", ".join(row.states), f"{row.graphs:,}", f"{row.resources:,}"),
            *map(size, (row.peak_bytes, row.held_bytes)),
            *map(duration, (row.open_seconds, row.capture_seconds, row.vote_seconds)),
        )
        for row in report.owners[:limit]
    ]
    columns = "owner state graphs resources peak held open capturing voting"
    yield Table(title("Owners", report.owners, "first"), 2, tuple(columns.split()), owners)

    has_driver = any(row.driver_nbytes for row in report.modes)
    costs = "nodes", "memory", *["of it driver's"] * has_driver, "capture"
    if is_grouped := len(report.graphs) > max(_MAX_UNGROUPED, len(report.modes)):
        modes = [
            (
                *(row.owner, row.mode, labels.size_range(row.sizes), f"{row.graphs:,}"),
                *_costs(row, has_driver),
            )
            for row in report.modes[:limit]
        ]
        name = title("Graphs by mode", report.modes, "slowest")
        yield Table(name, 3, ("owner", "mode", "sizes", "graphs", *costs), modes)
    shown = detail_limit if is_grouped else limit
    graphs = [(row.owner, row.graph, *_costs(row, has_driver)) for row in report.graphs[:shown]]
    name = title("Graphs", report.graphs, "slowest", shown)
    yield Table(name, 2, ("owner", "graph", *costs), graphs, is_detail=is_grouped)

    resources = [
        (r.kind, f"{r.recorded:,}", size(r.recorded_bytes), f"{r.held:,}", size(r.held_bytes))
        for r in report.resources[:limit]
    ]
    header = "kind", "recorded", "size", "held", "size"
    yield Table(title("Resources", report.resources, "first"), 1, header, resources)


def _serving_tables(report: Report, title: Callable[..., str], limit: int) -> Iterator[Table]:
    alike = collections.defaultdict(list)
    for row in report.serving:
        last = _launch(row.last_launches[-1]) if row.last_launches else ""
        alike[_ENDINGS[row.ending], last, f"{row.replays:,}", f"{row.eager_steps:,}"].append(
            row.rank
        )
    rows = [(fmt.numbers(ranks), *cells) for cells, ranks in alike.items()]
    header = "ranks", "record ends", "last launch", "replays", "eager steps"
    yield Table(title("Serving", rows, "first"), 3, header, rows[:limit])

    if not report.ok:
        launches = [
            (str(row.rank), _clock(each.time), _launch(each))
            for row in sorted(report.serving, key=lambda row: row.rank != report.problems[0].rank)
            for each in row.last_launches
        ]
        name = title("Last launches", launches, "first")
        yield Table(name, 3, ("rank", "time (UTC)", "launch"), launches[:limit])

    uses = [
        (
            *(row.owner, row.mode, _which(row.replays), _which(row.unused)),
            *(f"{sum(row.replays.values()):,}", _share(row, row.padding) if row.rows else ""),
        )
        for row in report.uses[:limit]
    ]
    columns = "owner", "mode", "used", "never used", "replays", "padding"
    yield Table(title("Use of graphs", report.uses, "busiest"), 4, columns, uses)

    eager = [(row.owner, row.reason.replace("_", " "), f"{row.steps:,}") for row in report.eager]
    name = title("Eager steps", eager, "commonest")
    yield Table(name, 2, ("owner", "reason", "steps"), eager[:limit])


def _launch(row: LaunchRow) -> str:
    what = f"{row.owner}/{row.graph}, replay" if row.graph else f"{row.owner}, eager step"
    return f"{what} {row.count:,}{_PROGRESS.get(row.progress, '')}"


def _clock(time: float) -> str:
    return f"{datetime.datetime.fromtimestamp(time, datetime.UTC):%H:%M:%S.%f}"[:-3]


def _which(graphs: Collection[str]) -> str:
    return labels.size_range(labels.sizes_of(graphs)) or (f"{len(graphs):,}" if graphs else "")


def _share(row: UseRow, padding: int) -> str:
    return f"{padding / (row.rows + padding):.0%}"


def _padding(row: UseRow) -> str:
    sizes, is_few = row.better_sizes, len(row.better_sizes) <= _MAX_UNGROUPED
    which = f"sizes {', '.join(map(str, sizes))}" if is_few else f"{len(sizes)} sizes in --json"
    return (
        f"{_share(row, row.padding)} of the rows in the {row.mode} graphs of {row.owner!r}. With "
        f"the {which}, it would have been {_share(row, row.better_padding or 0)}."
    )


def _costs(row: GraphRow | ModeRow, has_driver: bool) -> tuple[str, ...]:
    driver = "" if row.driver_nbytes is None else size(row.driver_nbytes)
    return f"{row.nodes:,}", size(row.nbytes), *[driver] * has_driver, duration(row.seconds)


def _run(row: RunRow, place: str | None) -> tuple[str, ...]:
    start = datetime.datetime.fromtimestamp(row.start or 0, datetime.UTC)
    verdict = place or row.verdict[:80] + "..." * (len(row.verdict) > 80)
    lasted = duration(row.seconds or 0)
    return str(row.number), f"{start:%Y-%m-%d %H:%M:%S}", lasted, fmt.numbers(row.ranks), verdict


def _missing(row: MissingRow) -> str:
    is_few = len(row.graphs) <= _MAX_UNGROUPED // 2
    which = ", ".join(row.graphs if is_few else labels.describe(row.graphs))
    why = row.reason.partition(":")[0] or "capture is lazy, and none of them has had its turn"
    return f"{which} of {row.owner!r}, since {why}."


def _wait(wait: Wait) -> str:
    verb = "waits" if len(wait.ranks) == 1 else "wait"
    verb = verb if wait.seconds is None else f"waited {duration(wait.seconds)}"
    awaited = fmt.ranks(wait.awaited) if wait.awaited else "the store"
    return f"{fmt.ranks(wait.ranks)} {verb} for {awaited} in {wait.purpose} of {wait.session!r}."


def _without_repeats(texts: list[tuple[str, str]], repeats: list[Repeat]) -> Iterator[str]:
    """Yield the texts. For a repeated topic, yield only the first text and a summary."""
    repeated, summarized = {repeat.topic: repeat for repeat in repeats}, set()
    for text, topic in texts:
        if topic not in summarized:
            yield text
            if topic in repeated:
                summarized.add(topic)
                yield _repeat_summary(repeated[topic])


def _repeat_summary(repeat: Repeat) -> str:
    buffers = f"{fmt.counted(repeat.buffers, 'buffer')} in " * bool(repeat.buffers)
    graphs = fmt.counted(len(repeat.graphs), "graph")
    modes = ", ".join(labels.describe(repeat.graphs))
    return f"the same goes for {buffers}{graphs} on {fmt.ranks(repeat.ranks)}: {modes}."


def _capped(label: str, texts: list[str]) -> Iterator[Line]:
    yield from (Line(label, text) for text in texts[:_MAX_LINES])
    if rest := texts[_MAX_LINES:]:
        yield Line(label, f"{len(rest):,} more, which --json lists.")
