"""Builds the `Report` of one run."""

import collections
from collections.abc import Iterator, Sequence

from graphlife.report import fmt, totals, verdict, waits
from graphlife.report.model import Diagnosis, RankRow, Report, RunRow
from graphlife.report.reading import LogFile
from graphlife.report.runs import Run
from graphlife.report.schema import ReportError

_NOTABLE_SKEW = 0.5


def summarize(runs: list[Run], logs: Sequence[LogFile], number: int | None) -> Report:
    """Report on run ``number``, counted from 1, or on `_default_run` if it is None."""
    found = [verdict.problems(run) for run in runs]
    if number is None:
        number = _default_run(runs, found)
    elif not 1 <= number <= len(runs):
        raise ReportError(f"there is no run {number}. Pass 1 to {len(runs)}, or none for the last.")
    run, problems = runs[number - 1], found[number - 1]
    rows = [_run_row(n, each, found[n - 1]) for n, each in enumerate(runs, 1)]
    ranks = [run.ranks[rank] for rank in sorted(run.ranks)] if run.has_events else []
    return Report(
        ok=not problems,
        verdict=rows[number - 1].verdict,
        problems=problems,
        waits=waits.find(run),
        warnings=verdict.warnings(run),
        repeats=verdict.repeats(run),
        skipped=[*filter(None, map(LogFile.skipped, logs)), *_skipped(run, len(runs))],
        notes=[*_notes(run)],
        run=number,
        runs=rows,
        ranks=[RankRow(p.rank, p.host, p.pid, p.events, p.skew, p.position()) for p in ranks],
        owners=totals.owners(ranks),
        modes=totals.modes(ranks),
        graphs=totals.graphs(ranks),
        missing=totals.missing(ranks),
        resources=totals.resources(ranks),
    )


def _default_run(runs: list[Run], found: list[list[Diagnosis]]) -> int:
    """Choose the last run, unless one failed and was not restarted, such as a replica or stage."""
    restarted: set[int] = set()
    for number, run in reversed([*enumerate(runs, 1)]):
        if found[number - 1] and (run.overlaps(runs[-1]) or restarted.isdisjoint(run.ranks)):
            return number
        restarted.update(run.ranks)
    return len(runs)


def _run_row(number: int, run: Run, problems: list[Diagnosis]) -> RunRow:
    text = problems[0].text if problems else f"nothing is wrong on {fmt.ranks(run.ranks)}."
    start, seconds = (run.start, run.end - run.start) if run.has_events else (None, None)
    return RunRow(number, start, seconds, sorted(run.ranks), text)


def _skipped(run: Run, runs: int) -> Iterator[str]:
    if run.missing:
        yield f"{fmt.ranks(run.missing)}: no log"
    for process in run.processes:
        if lost := process.lost_events:
            yield f"rank {process.rank}: {fmt.counted(lost, 'event')} not in these logs"
    if runs > 1:
        yield f"{fmt.counted(runs - 1, 'other run')}; choose one with --run"


def _notes(run: Run) -> Iterator[str]:
    if not run.has_events:
        yield (
            "This run has no events, so this is from graphlife's warnings and errors alone, taken "
            "for one run. For more, set GRAPHLIFE_LOG_DIR to a folder, or to -."
        )
    elif not any(process.spans for process in run.processes):
        yield "No session or capture was logged. If the program failed, it did so before the first."
    if checked := {graph for process in run.processes for graph in process.checked}:
        yield f"{fmt.counted(len(checked), 'graph')} equalled the eager step in a live check."
    for state in dict.fromkeys(filter(None, (p.check_state for p in run.processes))):
        yield f"The check against eager {state}."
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
        if abs(process.skew) >= _NOTABLE_SKEW:
            offset, way = fmt.duration(abs(process.skew)), "ahead" if process.skew > 0 else "behind"
            yield f"The clock of rank {rank} is {offset} {way}, and its times are corrected."
