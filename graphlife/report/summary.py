"""Builds the `Report` of one run."""

import collections
from collections.abc import Iterator, Sequence

from graphlife.report import fmt, serving, totals, usage, verdict, waits
from graphlife.report.flights import Flights
from graphlife.report.model import Diagnosis, RankRow, Report, RunRow
from graphlife.report.reading import LogFile
from graphlife.report.runs import Run, together
from graphlife.report.schema import ReportError

_NOTABLE_SKEW = 0.5


def summarize(
    runs: list[Run], logs: Sequence[LogFile], flights: Flights, number: int | None
) -> Report:
    """Report on run ``number``, counted from 1, or else on the `_default_runs`."""
    found = {run: verdict.problems(run) for run in runs}
    rows = {run: _run_row(n, run, found[run]) for n, run in enumerate(runs, 1)}
    if number is None:
        first, *others = _default_runs(runs, found)
    elif 1 <= number <= len(runs):
        first, others = runs[number - 1], []
    else:
        raise ReportError(f"there is no run {number}. Pass 1 to {len(runs)}, or none for the last.")
    report = _report(first, found[first], rows[first])
    report.runs = [*rows.values()]
    report.replicas = [_report(run, found[run], rows[run]) for run in others]
    if report.ok and (doubt := next(filter(None, map(LogFile.doubt, logs)), None)):
        raise ReportError(f"what could be read shows nothing wrong, but {doubt}")
    if report.ok and others:
        report.verdict = f"nothing is wrong in any of {len(others) + 1} replicas."
    if number is None and (last := runs[-1]) not in (first, *others):
        report.notes.append(
            f"Run {rows[last].number} began later, but the logs do not show that it has replaced "
            f"this one. If it has, pass --run {rows[last].number}."
        )
    report.skipped[:0] = dict.fromkeys(
        filter(None, [*map(LogFile.skipped, logs), *flights.skipped])
    )
    if unshown := len(runs) - len(others) - 1:
        report.skipped.append(f"{fmt.counted(unshown, 'other run')}; choose one with --run")
    return report


def _default_runs(runs: list[Run], found: dict[Run, list[Diagnosis]]) -> list[Run]:
    """Choose the last runs that were alive together, with those that failed first.

    An earlier failure comes before them if its ranks were not started again, as a pipeline stage's.
    """
    groups, restarts = together(runs), dict[int, float]()
    chosen = groups[-1]

    def was_restarted(run: Run) -> bool:
        starts = [restarts[rank] for rank in run.ranks if rank in restarts]
        return bool(starts) and not run.may_be_alive(min(starts))

    for group in reversed(groups):
        if any(found[run] and not was_restarted(run) for run in group):
            chosen = group
            break
        restarts |= {rank: run.start for run in group for rank, p in run.ranks.items() if p.spans}
    return sorted(chosen, key=lambda run: not found[run])


def _report(run: Run, problems: list[Diagnosis], row: RunRow) -> Report:
    ranks = [run.ranks[rank] for rank in sorted(run.ranks)] if run.has_events else []
    return Report(
        ok=not problems,
        verdict=row.verdict,
        problems=problems,
        waits=waits.find(run),
        warnings=verdict.warnings(run),
        repeats=verdict.repeats(run),
        skipped=[*_skipped(run)],
        notes=[*_notes(run)],
        run=row.number,
        runs=[],
        ranks=[RankRow(p.rank, p.host, p.pid, p.events, p.skew, p.position()) for p in ranks],
        owners=totals.owners(ranks),
        modes=totals.modes(ranks),
        graphs=totals.graphs(ranks),
        missing=totals.missing(ranks),
        resources=totals.resources(ranks),
        serving=serving.rows(run),
        uses=usage.uses(ranks),
        eager=usage.eager(ranks),
    )


def _run_row(number: int, run: Run, problems: list[Diagnosis]) -> RunRow:
    healthy = f"nothing is wrong on {fmt.ranks(run.ranks)}.{serving.evidence(run)}"
    text = problems[0].text if problems else healthy
    start, seconds = (run.start, run.last_seen - run.start) if run.has_events else (None, None)
    return RunRow(number, start, seconds, sorted(run.ranks), text)


def _skipped(run: Run) -> Iterator[str]:
    if run.missing:
        yield f"{fmt.ranks(run.missing)}: no log"
    for process in run.processes:
        if lost := process.lost_events:
            yield f"rank {process.rank}: {fmt.counted(lost, 'event')} not in these logs"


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
        if process.flight is None and (sessions := process.unclosed()):
            unclosed[", ".join(map(repr, sessions))].append(rank)
    for names, ranks in unclosed.items():
        yield (
            f"The end of {names} was not seen on {fmt.ranks(ranks)}: the log is the same "
            "whether a process still serves, was stopped or has died. It has no flight record."
        )
    if run.guessed:
        yield f"No shared decision ties {fmt.ranks(run.guessed)} to this run: only the times do."
    for rank, process in sorted(run.ranks.items()):
        if abs(process.skew) >= _NOTABLE_SKEW:
            offset, way = fmt.duration(abs(process.skew)), "ahead" if process.skew > 0 else "behind"
            yield f"The clock of rank {rank} is {offset} {way}, and its times are corrected."
