"""Sorts processes into runs, and sets their clocks against one another."""

import collections
import functools
from collections.abc import Iterable, Sequence
from statistics import median

from graphlife.report.process import Process, gist_of
from graphlife.report.reading import Source
from graphlife.report.schema import Event, Unreadable

_NEIGHBOURS = 16  # runs that start together, such as data-parallel replicas, are fewer


class Run:
    """The processes of one start of a program.

    Attributes:
        helpers: Those that share a rank's number and took part in nothing, such as a launcher.
        is_timed: Whether it is made from events, and not from lines for people.
        guessed: Ranks that only their times put here.
    """

    def __init__(self, process: Process, *, is_timed: bool = True) -> None:
        self.ranks = {process.rank: process}
        self.helpers: list[Process] = []
        self.is_timed = is_timed
        self.guessed: set[int] = set()
        self.start, self.end = process.start, process.end
        self._peers = set(process.peers)
        self._ballots = {ballot for ballot, each in process.decisions.items() if each.decider}

    @property
    def processes(self) -> list[Process]:
        return [self.ranks[rank] for rank in sorted(self.ranks)] + self.helpers

    @property
    def missing(self) -> set[int]:
        return self._peers - self.ranks.keys()

    def overlaps(self, other: "Run") -> bool:
        return self.start <= other.end and other.start <= self.end

    def suits(self, other: "Run") -> bool:
        """Two that have each settled the same ballot, unknown to the other, are two attempts."""
        if self.ranks.keys() & other.ranks.keys() or not self._ballots.isdisjoint(other._ballots):
            return False
        is_awaited = self._peers & other.ranks.keys() or other._peers & self.ranks.keys()
        return bool(is_awaited) or self.overlaps(other)

    def absorb(self, other: "Run") -> None:
        for rank, process in other.ranks.items():
            if self.ranks.setdefault(rank, process) is not process:
                self.helpers.append(process)
        self.guessed |= other.guessed
        self._peers |= other._peers
        self._ballots |= other._ballots
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)

    def align(self) -> None:
        """Ranks hear of an agreement within milliseconds of one another."""
        first, *others = sorted(self.ranks.values(), key=lambda p: (not p.decisions, p.rank))
        heard = _agreements(first)
        for process in others:
            mine = _agreements(process)
            gaps = [time - heard[ballot] for ballot, time in mine.items() if ballot in heard]
            apart = max(process.start - first.end, first.start - process.end)
            if gaps:
                process.ahead = median(gaps)
            elif process.rank in first.peers and apart > first.timeout > 0:
                process.ahead = process.start - first.start
            heard = {ballot: time - process.ahead for ballot, time in mine.items()} | heard
        self.start = min(process.start - process.ahead for process in self.ranks.values())
        self.end = max(process.end - process.ahead for process in self.ranks.values())


def load(sources: Sequence[Source]) -> list[Run]:
    """Oldest first."""
    if processes := _processes(sources):
        runs = _join_by_time(_join_by_decisions([p for p in processes if p.spans]))
        for run in runs:
            run.align()
        runs += _attach([p for p in processes if not p.spans], runs)
        return _with_untold(sorted(runs, key=lambda run: run.start), sources)
    if told := _from_remarks(remark for source in sources for remark in source.remarks):
        return [told]
    raise Unreadable(
        f"there are no events in {', '.join(str(source.path) for source in sources[:5])}. Start "
        "the program with GRAPHLIFE_LOG_DIR set to a folder, or to - for its own output."
    )


def _processes(sources: Sequence[Source]) -> list[Process]:
    """What an earlier file had is passed over, so a log may come with its copy."""
    found: dict[str, Process] = {}
    for source in sources:
        read_until = {key: process.sequence for key, process in found.items()}
        for event in source.events():
            key = event.process or f"{event.host}/{event.pid}"
            if (process := found.get(key)) is None:
                process = found[key] = Process(key, event)
            elif event.sequence is not None and event.sequence <= read_until.get(key, -1):
                continue
            process.take(event)
    return list(found.values())


def _with_untold(runs: list[Run], sources: Sequence[Source]) -> list[Run]:
    """An error that was printed, and is in no event, is of a run whose events were not logged."""
    gists = {t.gist for run in runs for process in run.processes for t in process.troubles.values()}

    @functools.cache
    def is_logged(printed: str) -> bool:
        return printed in gists or any(gist.startswith(printed) for gist in gists)

    untold = [
        (source, remark)
        for source in sources
        for remark in source.remarks
        if remark.level != "warning" and not is_logged(gist_of(remark.error or remark.message))
    ]
    if not (told := _from_remarks(remark for _, remark in untold)):
        return runs
    is_older = all(source.written() < runs[-1].start for source, _ in untold)
    return [told, *runs] if is_older else [*runs, told]


def _from_remarks(remarks: Iterable[Event]) -> Run | None:
    found: dict[str, Process] = {}
    for position, remark in enumerate(remarks):
        remark.time = remark.serial = position
        found.setdefault(remark.process, Process(remark.process, remark)).take(remark)
    runs = [Run(process, is_timed=False) for process in found.values()]
    for other in runs[1:]:
        runs[0].absorb(other)
    return runs[0] if runs else None


def _agreements(process: Process) -> dict[str, float]:
    return {ballot: each.time for ballot, each in process.decisions.items() if each.is_agreed}


def _join_by_decisions(processes: list[Process]) -> list[Run]:
    """Processes that read a decision of the same process are of one run, for certain."""
    runs: dict[str, Run] = {}
    for process in processes:
        keys = {process.key, *filter(None, (each.decider for each in process.decisions.values()))}
        run, *others = *dict.fromkeys(runs[key] for key in keys if key in runs), Run(process)
        for other in others:
            run.absorb(other)
        if len(others) > 1:
            keys.update(key for key, its in runs.items() if its in others)
        runs.update(dict.fromkeys(keys, run))
    return list(dict.fromkeys(runs.values()))


def _join_by_time(runs: list[Run]) -> list[Run]:
    """For ranks that never got as far as a decision. The nearest are joined first."""
    shifts = _shifts(process for run in runs for process in run.ranks.values())
    starts = {run: min(p.start - shifts[rank] for rank, p in run.ranks.items()) for run in runs}
    ordered = sorted(runs, key=starts.__getitem__)
    pairs = [(a, b) for n, a in enumerate(ordered) for b in ordered[n + 1 : n + 1 + _NEIGHBOURS]]
    absorbed: dict[Run, Run] = {}
    for a, b in sorted(pairs, key=lambda pair: starts[pair[1]] - starts[pair[0]]):
        while a in absorbed or b in absorbed:
            a, b = absorbed.get(a, a), absorbed.get(b, b)
        if a is not b and a.suits(b):
            a, b = sorted((a, b), key=lambda run: (-len(run.ranks), min(run.ranks)))
            a.guessed.update(b.ranks)
            a.absorb(b)
            absorbed[b] = a
    return [run for run in runs if run not in absorbed]


def _shifts(processes: Iterable[Process]) -> dict[int, float]:
    """Where two ranks have started equally often, their starts pair up in order."""
    starts = collections.defaultdict(list)
    for process in sorted(processes, key=lambda process: process.start):
        starts[process.rank].append(process.start)
    usual = starts[min(starts)] if starts else []
    return {
        rank: median(map(float.__sub__, its, usual)) if len(its) == len(usual) else 0.0
        for rank, its in starts.items()
    }


def _attach(idle: list[Process], runs: list[Run]) -> list[Run]:
    """Each goes to the first run that had not ended when it began. Returns runs of the rest."""
    late: list[Run] = []
    by_end = sorted(runs, key=lambda run: run.end)
    for process in sorted(idle, key=lambda process: process.start):
        if run := next((run for run in by_end if run.end >= process.start), None):
            if process.rank in run.missing:
                run.ranks[process.rank] = process
            else:
                run.helpers.append(process)
        elif late:
            late[0].absorb(Run(process))
        else:
            late.append(Run(process))
    return late
