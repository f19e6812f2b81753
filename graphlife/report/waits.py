"""Finds who waits for whom, and what became of a rank that stopped logging."""

import collections
from collections.abc import Iterator

from graphlife.report import fmt
from graphlife.report.model import Diagnosis, Wait
from graphlife.report.process import Process
from graphlife.report.runs import Run
from graphlife.report.schema import Event

_MAX_PIDS = 8
_SAME_NAMES = "Make every rank open the same sessions, by the same names, in the same order."


def find(run: Run) -> list[Wait]:
    """Return the waits that timed out, and then those that are still pending."""
    timed_out: dict[str, Wait] = {}
    for process in run.processes:
        for incident in process.incidents.values():
            event = incident.event
            if event.absent and event.purpose and process.rank not in event.absent:
                new = Wait([], [*event.absent], event.session, event.purpose, 0.0)
                wait = timed_out.setdefault(event.ballot, new)
                wait.ranks.append(process.rank)
                wait.seconds = max(wait.seconds or 0.0, incident.waited)
    pending: dict[str, Wait] = {}
    for rank, vote in _pending_votes(run).items():
        new = Wait([], [*vote.ranks], vote.session, vote.purpose, None)
        pending.setdefault(vote.ballot, new).ranks.append(rank)
    for wait in pending.values():
        wait.awaited = sorted({*wait.awaited} - {*wait.ranks})
    return [*timed_out.values(), *pending.values()]


def absent_rank(run: Run, rank: int, session: str, missed: str, time: float | None) -> Diagnosis:
    """Explain why ``rank`` ``missed`` something at ``time``, which is None if peers still wait."""
    if (process := run.ranks.get(rank)) is None:
        detail = "it has no log here"
        remedy = f"See whether rank {rank} started, and pass its log too."
    elif time is not None and process.end - process.skew > time:
        detail = f"it was {process.position(time + process.skew)}, and went on later"
        is_elsewhere = detail.startswith("it was in the vote")
        remedy = _SAME_NAMES if is_elsewhere else "If it is only slow, raise the timeout."
    else:
        guess = "died, hangs or is at work" if time is None else "died or hangs"
        detail, remedy = f"its log ends {process.position()}, so it {guess}", _remedy(process)
    return Diagnosis("absent", rank, session, f"rank {rank} {missed}: {detail}.", remedy)


def was_waiting(run: Run, rank: int, time: float) -> bool:
    """Return whether ``rank`` was itself waiting at ``time``, in a vote that later ended."""
    if (process := run.ranks.get(rank)) is None:
        return False
    votes = (span for span in process.spans if span.kind == "vote" and span.outcome)
    return any(vote.start <= time + process.skew <= vote.end for vote in votes)


def diagnose_stopped(run: Run, blamed: set[int | None]) -> Iterator[Diagnosis]:
    """Diagnose the ranks that are awaited or stopped mid-session, except those ``blamed``."""
    votes, reported = _pending_votes(run), set(blamed)
    pending = [wait for wait in find(run) if wait.seconds is None]
    for wait in pending:
        for rank in sorted({*wait.awaited} - votes.keys() - reported):
            reported.add(rank)
            missed = f"has not reached {wait.purpose} of {wait.session!r}"
            yield absent_rank(run, rank, wait.session, missed, None)
    if pending and all(votes.keys() >= {*wait.awaited} for wait in pending):
        yield _deadlock(pending)

    stopped = collections.defaultdict(list)
    for process in sorted(run.ranks.values(), key=lambda p: (_progress(p), p.rank)):
        if process.is_unfinished and process.rank not in votes and process.rank not in reported:
            stopped[process.position()].append(process)
    for position, (first, *others) in stopped.items():
        session = next(reversed(first.open), "")
        if others:
            ranks = fmt.ranks(process.rank for process in (first, *others))
            text = f"the logs of {ranks} end {position}, so they died, hang or are still at work."
        else:
            text = f"the log of rank {first.rank} ends {position}, so it died, hangs or is at work."
        remedy = _compare_stacks([first, *others]) if others else _remedy(first)
        yield Diagnosis("unfinished", None if others else first.rank, session, text, remedy)


def _pending_votes(run: Run) -> dict[int, Event]:
    """Return the vote that each rank waits in. If peers have read its result, the rank is gone."""
    votes = {rank: process.vote for rank, process in sorted(run.ranks.items()) if process.vote}
    keys = {vote.ballot for vote in votes.values()}
    decided = {key for key in keys if any(key in p.vote_results for p in run.ranks.values())}
    return {rank: vote for rank, vote in votes.items() if vote.ballot not in decided}


def _deadlock(pending: list[Wait]) -> Diagnosis:
    if any(wait.awaited for wait in pending):
        places = (f"{fmt.ranks(w.ranks)} in {w.purpose} of {w.session!r}" for w in pending)
        text = f"the ranks wait for one another: {', and '.join(places)}."
        return Diagnosis("mismatch", None, pending[0].session, text, _SAME_NAMES)
    wait = pending[0]
    text = f"all ranks have voted on {wait.purpose} of {wait.session!r}, and none has an answer."
    return Diagnosis("store", None, wait.session, text, "See whether the store's host has stopped.")


def _progress(process: Process) -> int:
    """Measure how far a rank got. The others most likely wait for the one furthest behind."""
    return sum(2 if span.outcome else 1 for span in process.spans)


def _remedy(process: Process) -> str:
    return (
        f"If pid {process.pid} on {process.host} lives, `py-spy dump --pid {process.pid}` shows "
        "where. If not, see its exit status, and `dmesg` for the out-of-memory killer."
    )


def _compare_stacks(processes: list[Process]) -> str:
    pids = "; ".join(f"rank {p.rank} is pid {p.pid} on {p.host}" for p in processes[:_MAX_PIDS])
    return (
        f"Compare their stacks, from `py-spy dump --pid PID`: {pids}. Those in a collective wait "
        "for one that is elsewhere, or gone."
    )
