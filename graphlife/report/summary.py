"""A report's content. ``--json`` prints it as it stands, so its names are a format."""

import collections
from collections.abc import Iterator, Sequence

import msgspec

from graphlife.report import fmt, totals, verdict, waits
from graphlife.report.model import Problem, Remark, Repeat, Wait
from graphlife.report.reading import Source
from graphlife.report.runs import Run
from graphlife.report.schema import Unreadable
from graphlife.report.totals import GraphRow, ModeRow, OwnerRow, ResourceRow

FORMAT_VERSION = 1

_NOTABLE_SKEW = 0.5


class RunRow(msgspec.Struct):
    number: int
    start: float | None
    seconds: float | None
    ranks: list[int]
    verdict: str


class RankRow(msgspec.Struct):
    rank: int
    host: str
    pid: int
    events: int
    clock_ahead: float
    position: str


class Report(msgspec.Struct, kw_only=True):
    graphlife_report: int = FORMAT_VERSION
    ok: bool
    verdict: str
    problems: list[Problem]
    waits: list[Wait]
    warnings: list[Remark]
    repeats: list[Repeat]
    skipped: list[str]
    notes: list[str]
    run: int
    runs: list[RunRow]
    ranks: list[RankRow]
    owners: list[OwnerRow]
    modes: list[ModeRow]
    graphs: list[GraphRow]
    resources: list[ResourceRow]


def summarize(runs: list[Run], sources: Sequence[Source], number: int | None) -> Report:
    """Of the run with that number, or else of `_foremost`."""
    found = [verdict.problems(run) for run in runs]
    if number is None:
        number = _foremost(runs, found)
    elif not 1 <= number <= len(runs):
        raise Unreadable(f"there is no run {number}. Pass 1 to {len(runs)}, or none for the last.")
    run, problems = runs[number - 1], found[number - 1]
    rows = [_run_row(n, each, found[n - 1]) for n, each in enumerate(runs, 1)]
    ranks = [run.ranks[rank] for rank in sorted(run.ranks)] if run.is_timed else []
    return Report(
        ok=not problems,
        verdict=rows[number - 1].verdict,
        problems=problems,
        waits=waits.waits(run),
        warnings=verdict.warnings(run),
        repeats=verdict.repeats(run),
        skipped=[*filter(None, map(Source.skipped, sources)), *_skipped(run, len(runs))],
        notes=[*_notes(run)],
        run=number,
        runs=rows,
        ranks=[RankRow(p.rank, p.host, p.pid, p.events, p.ahead, p.position()) for p in ranks],
        owners=totals.owners(ranks),
        modes=totals.modes(ranks),
        graphs=totals.graphs(ranks),
        resources=totals.resources(ranks),
    )


def _foremost(runs: list[Run], found: list[list[Problem]]) -> int:
    """The last run, unless one has failed that was not started again: a replica, or a stage."""
    restarted: set[int] = set()
    for number, run in reversed([*enumerate(runs, 1)]):
        if found[number - 1] and (run.overlaps(runs[-1]) or restarted.isdisjoint(run.ranks)):
            return number
        restarted.update(run.ranks)
    return len(runs)


def _run_row(number: int, run: Run, problems: list[Problem]) -> RunRow:
    text = problems[0].text if problems else f"nothing is wrong on {fmt.ranks(run.ranks)}."
    start, seconds = (run.start, run.end - run.start) if run.is_timed else (None, None)
    return RunRow(number, start, seconds, sorted(run.ranks), text)


def _skipped(run: Run, runs: int) -> Iterator[str]:
    if run.missing:
        yield f"{fmt.ranks(run.missing)}: no log"
    for process in run.processes:
        if process.lost:
            yield f"rank {process.rank}: {fmt.counted(process.lost, 'event')} not in these logs"
    if runs > 1:
        yield f"{fmt.counted(runs - 1, 'other run')}; choose one with --run"


def _notes(run: Run) -> Iterator[str]:
    if not run.is_timed:
        yield (
            "This run has no events, so this is from graphlife's warnings and errors alone, taken "
            "for one run. For more, set GRAPHLIFE_LOG_DIR to a folder, or to -."
        )
    elif not any(process.spans for process in run.processes):
        yield "No session or capture was logged. If the program failed, it did so before the first."
    unclosed = collections.defaultdict(list)
    for rank, process in run.ranks.items():
        if sessions := process.unclosed():
            unclosed[", ".join(map(repr, sessions))].append(rank)
    for names, ranks in unclosed.items():
        yield (
            f"The end of {names} was not seen on {fmt.ranks(ranks)}: the log is the same "
            "whether a process still serves, was stopped or has died."
        )
    if run.guessed:
        yield f"No shared decision ties {fmt.ranks(run.guessed)} to this run: only the times do."
    for rank, process in sorted(run.ranks.items()):
        if abs(process.ahead) >= _NOTABLE_SKEW:
            way = f"{fmt.duration(abs(process.ahead))} {'ahead' if process.ahead > 0 else 'behind'}"
            yield f"The clock of rank {rank} is {way}, and its times are corrected."
