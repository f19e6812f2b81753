"""Groups processes into runs, and aligns their clocks."""

import collections
import functools
import pickle
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from graphlife.report.flights import Flights
from graphlife.report.process import Process, signature_of
from graphlife.report.reading import LogFile
from graphlife.report.schema import Event, ReportError

_NEIGHBOURS = 16  # more than the runs that start together, such as data-parallel replicas
_QUIET_SECONDS = 3600


class Run:
    """The processes of one start of a program.

    Attributes:
        bystanders: Processes with a rank's number that took part in nothing, such as a launcher.
        has_events: False if it was built from printed messages, which have no times.
        guessed: The ranks that were put in this run by their times alone.
    """

    def __init__(self, process: Process, *, has_events: bool = True) -> None:
        self.ranks = {process.rank: process}
        self.bystanders: list[Process] = []
        self.has_events = has_events
        self.guessed: set[int] = set()
        self.start, self.end = process.start, process.end
        self._peers = set(process.peers)
        self._vote_keys = {key for key, vote in process.vote_results.items() if vote.decider}

    @property
    def processes(self) -> list[Process]:
        return [self.ranks[rank] for rank in sorted(self.ranks)] + self.bystanders

    @property
    def missing(self) -> set[int]:
        return self._peers - self.ranks.keys()

    @property
    def last_seen(self) -> float:
        return max([self.end, *(p.last_seen - p.skew for p in self.ranks.values() if p.flight)])

    def may_be_alive(self, time: float) -> bool:
        """Return whether it may still serve then, since a process that serves logs little."""
        if all(process.flight for process in self.ranks.values()):
            return time <= self.last_seen
        return time - self.end < _QUIET_SECONDS and all(p.unclosed() for p in self.ranks.values())

    def overlaps(self, other: "Run") -> bool:
        return self.start <= other.end and other.start <= self.end

    def can_merge(self, other: "Run") -> bool:
        """Return whether both may be one run. Separate results of one vote mean two attempts."""
        if self.ranks.keys() & other.ranks.keys() or self._vote_keys & other._vote_keys:
            return False
        is_awaited = self._peers & other.ranks.keys() or other._peers & self.ranks.keys()
        return bool(is_awaited) or self.overlaps(other)

    def merge(self, other: "Run") -> None:
        for rank, process in other.ranks.items():
            if self.ranks.setdefault(rank, process) is not process:
                self.bystanders.append(process)
        self.guessed |= other.guessed
        self._peers |= other._peers
        self._vote_keys |= other._vote_keys
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)

    def align_clocks(self) -> None:
        """Set each rank's skew. Ranks read the result of an agreed vote within milliseconds."""
        first, *others = sorted(self.ranks.values(), key=lambda p: (not p.vote_results, p.rank))
        reference = _agreement_times(first)
        for process in others:
            mine = _agreement_times(process)
            gaps = [time - reference[key] for key, time in mine.items() if key in reference]
            apart = max(process.start - first.end, first.start - process.end)
            if gaps:
                process.skew = median(gaps)
            elif process.rank in first.peers and apart > first.timeout > 0:
                process.skew = process.start - first.start
            reference = {key: time - process.skew for key, time in mine.items()} | reference
        self.start = min(process.start - process.skew for process in self.ranks.values())
        self.end = max(process.end - process.skew for process in self.ranks.values())


def load(logs: Sequence[LogFile], flights: Flights) -> list[Run]:
    """Read the logs, and return their runs, oldest first."""
    processes = {process.key: process for process in _processes(logs)}
    for key, flight in flights.by_process.items():
        if key in processes:
            processes[key].flight = flight
        else:
            flights.skipped.append(f"{flight.name}: all, since its process has no events here")
    if processes:
        runs = _join_by_time(_join_by_votes([p for p in processes.values() if p.spans]))
        for run in runs:
            run.align_clocks()
        runs += _attach_idle([p for p in processes.values() if not p.spans], runs)
        return _with_printed_run(sorted(runs, key=lambda run: run.start), logs)
    if printed := _from_printed(message for log in logs for message in log.printed):
        return [printed]
    advice = "Start the program with GRAPHLIFE_LOG_DIR set to a folder, or to - for its own output."
    advice = next(filter(None, map(LogFile.doubt, logs)), advice)
    names = ", ".join(dict.fromkeys(log.file.name for log in logs[:5])) or "the flight records"
    raise ReportError(f"there are no events in {names}. {advice}")


def together(runs: list[Run]) -> list[list[Run]]:
    """Group the runs, which are oldest first, into those that were alive at the same time."""
    groups: list[list[Run]] = []
    end = float("-inf")
    for run in runs:
        if run.has_events and run.start <= end:
            groups[-1].append(run)
        else:
            groups.append([run])
        end = max(end, run.last_seen) if run.has_events else float("-inf")
    return groups


def _processes(logs: Sequence[LogFile]) -> list[Process]:
    found: dict[str, Process] = {}
    for event in _in_sequence(event for log in logs for event in log.events()):
        if (process := found.get(event.process)) is None:
            process = found[event.process] = Process(event)
        process.add(event)
    return sorted(found.values(), key=lambda process: process.start)


def _in_sequence(events: Iterable[Event]) -> Iterator[Event]:
    """Yield each process's events once and in order, though logs are copied, rotated or reversed.

    An event that comes early waits as a pickle, which takes a third of the memory.
    """
    expected: dict[str, int] = {}
    early: dict[str, dict[int, bytes]] = collections.defaultdict(dict)
    for event in events:
        key = event.process = event.process or f"{event.host}/{event.pid}"
        if event.sequence is None:
            yield event
        elif event.sequence > (number := expected.get(key, 0)):
            early[key][event.sequence] = pickle.dumps(event)
        elif event.sequence == number:
            yield event
            while (number := number + 1) in early[key]:
                yield pickle.loads(early[key].pop(number))
            expected[key] = number
    for waiting in early.values():
        yield from (pickle.loads(waiting.pop(number)) for number in sorted(waiting))


def _with_printed_run(runs: list[Run], logs: Sequence[LogFile]) -> list[Run]:
    """Add a run for printed problems that match no event, since its events were not logged."""
    signatures = {each for run in runs for p in run.processes for each in p.signatures}

    @functools.cache
    def is_logged(text: str) -> bool:
        """A collector may have cut the message short, or put further columns behind it."""
        others = (each for each in signatures if each)
        return text in signatures or any(s.startswith(text) or text.startswith(s) for s in others)

    unlogged = [
        (log, event)
        for log in logs
        for event in log.printed
        if event.level != "warning" or event.event == "graph.diverged" or event.kind == "leaked"
        if not is_logged(signature_of(event.error or event.message))
    ]
    if not (printed := _from_printed(event for _, event in unlogged)):
        return runs
    is_older = all(log.file.modified < runs[-1].start for log, _ in unlogged)
    return [printed, *runs] if is_older else [*runs, printed]


def _from_printed(messages: Iterable[Event]) -> Run | None:
    found: dict[str, Process] = {}
    for position, message in enumerate(messages):
        message.time = message.serial = position
        found.setdefault(message.process, Process(message)).add(message)
    runs = [Run(process, has_events=False) for process in found.values()]
    for other in runs[1:]:
        runs[0].merge(other)
    return runs[0] if runs else None


def _agreement_times(process: Process) -> dict[str, float]:
    return {key: vote.time for key, vote in process.vote_results.items() if vote.is_agreed}


def _join_by_votes(processes: list[Process]) -> list[Run]:
    """Merge processes that read a result from the same decider, which proves them one run."""
    runs: dict[str, Run] = {}
    for process in processes:
        deciders = (vote.decider for vote in process.vote_results.values() if vote.decider)
        keys = {process.key, *deciders}
        run, *others = *dict.fromkeys(runs[key] for key in keys if key in runs), Run(process)
        for other in others:
            run.merge(other)
        if len(others) > 1:
            keys.update(key for key, known in runs.items() if known in others)
        runs.update(dict.fromkeys(keys, run))
    return list(dict.fromkeys(runs.values()))


def _join_by_time(runs: list[Run]) -> list[Run]:
    """Merge ranks that share no vote's result by their start times, the nearest first."""
    offsets = _start_offsets(process for run in runs for process in run.ranks.values())
    starts = {run: min(p.start - offsets[rank] for rank, p in run.ranks.items()) for run in runs}
    ordered = sorted(runs, key=starts.__getitem__)
    pairs = [(a, b) for n, a in enumerate(ordered) for b in ordered[n + 1 : n + 1 + _NEIGHBOURS]]
    merged_into: dict[Run, Run] = {}
    for a, b in sorted(pairs, key=lambda pair: starts[pair[1]] - starts[pair[0]]):
        while a in merged_into or b in merged_into:
            a, b = merged_into.get(a, a), merged_into.get(b, b)
        if a is not b and a.can_merge(b):
            a, b = sorted((a, b), key=lambda run: (-len(run.ranks), min(run.ranks)))
            a.guessed.update(b.ranks)
            a.merge(b)
            merged_into[b] = a
    return [run for run in runs if run not in merged_into]


def _start_offsets(processes: Iterable[Process]) -> dict[int, float]:
    """Estimate each rank's skew. Ranks that started equally often pair their starts in order."""
    starts = collections.defaultdict(list)
    for process in sorted(processes, key=lambda process: process.start):
        starts[process.rank].append(process.start)
    first = starts[min(starts)] if starts else []
    return {
        rank: median(map(float.__sub__, times, first)) if len(times) == len(first) else 0.0
        for rank, times in starts.items()
    }


def _attach_idle(idle: list[Process], runs: list[Run]) -> list[Run]:
    """Add each process to the first run that ends after its start. Return runs of the rest."""
    late: list[Run] = []
    by_end = sorted(runs, key=lambda run: run.end)
    for process in sorted(idle, key=lambda process: process.start):
        if run := next((run for run in by_end if run.end >= process.start), None):
            if process.rank in run.missing:
                run.ranks[process.rank] = process
            else:
                run.bystanders.append(process)
        elif late:
            late[0].merge(Run(process))
        else:
            late.append(Run(process))
    return late
