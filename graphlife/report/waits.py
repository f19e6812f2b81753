"""Who waits for whom, and what became of a rank that stopped logging."""

import collections
from collections.abc import Iterator

from graphlife.report import fmt
from graphlife.report.model import Problem, Wait
from graphlife.report.process import Process
from graphlife.report.runs import Run
from graphlife.report.schema import Event

_SAME_NAMES = "Make every rank open the same sessions, by the same names, in the same order."


def waits(run: Run) -> list[Wait]:
    """Those that ran out, then those that last."""
    ran_out: dict[str, Wait] = {}
    for process in run.processes:
        for trouble in process.troubles.values():
            event = trouble.event
            if event.absent and event.purpose and process.rank not in event.absent:
                new = Wait([], [*event.absent], event.session, event.purpose, 0.0)
                wait = ran_out.setdefault(event.ballot, new)
                wait.ranks.append(process.rank)
                wait.seconds = max(wait.seconds or 0.0, trouble.waited)
    lasting: dict[str, Wait] = {}
    for rank, vote in _votes(run).items():
        new = Wait([], [*vote.ranks], vote.session, vote.purpose, None)
        lasting.setdefault(vote.ballot, new).ranks.append(rank)
    for wait in lasting.values():
        wait.awaited = sorted({*wait.awaited} - {*wait.ranks})
    return [*ran_out.values(), *lasting.values()]


def absence(run: Run, rank: int, session: str, missed: str, time: float | None) -> Problem:
    """``rank`` has ``missed`` something at ``time``, or is missing it still."""
    if (process := run.ranks.get(rank)) is None:
        story = "it has no log here"
        remedy = f"See whether rank {rank} started, and pass its log too."
    elif time is not None and process.end - process.ahead > time:
        story = f"it was {process.position(time + process.ahead)}, and went on later"
        is_elsewhere = story.startswith("it was in the vote")
        remedy = _SAME_NAMES if is_elsewhere else "If it is only slow, raise the timeout."
    else:
        fate = "died, hangs or is at work" if time is None else "died or hangs"
        story, remedy = f"its log ends {process.position()}, so it {fate}", _where(process)
    return Problem("absent", rank, session, f"rank {rank} {missed}: {story}.", remedy)


def was_waiting(run: Run, rank: int, time: float) -> bool:
    """Whether ``rank`` was held up in a vote of its own then, which it came out of."""
    if (process := run.ranks.get(rank)) is None:
        return False
    votes = (span for span in process.spans if span.kind == "vote" and span.outcome)
    return any(vote.start <= time + process.ahead <= vote.end for vote in votes)


def unexplained(run: Run, blamed: set[int | None]) -> Iterator[Problem]:
    """Of ranks that are awaited or have stopped, and are not ``blamed`` already."""
    votes, told = _votes(run), set(blamed)
    lasting = [wait for wait in waits(run) if wait.seconds is None]
    for wait in lasting:
        for rank in sorted({*wait.awaited} - votes.keys() - told):
            told.add(rank)
            missed = f"has not reached {wait.purpose} of {wait.session!r}"
            yield absence(run, rank, wait.session, missed, None)
    if lasting and all(votes.keys() >= {*wait.awaited} for wait in lasting):
        yield _deadlock(lasting)

    stopped = collections.defaultdict(list)
    for process in sorted(silent(run), key=_progress):
        if process.rank not in told:
            stopped[process.position()].append(process)
    for position, (first, *others) in stopped.items():
        session = next(reversed(first.open), "")
        if others:
            ranks = fmt.ranks(process.rank for process in (first, *others))
            text = f"the logs of {ranks} end {position}, so they died, hang or are still at work."
        else:
            text = f"the log of rank {first.rank} ends {position}, so it died, hangs or is at work."
        yield Problem("unfinished", None if others else first.rank, session, text, _where(first))


def silent(run: Run) -> list[Process]:
    """Those that stop in the middle of a transaction, and wait for nobody in a vote."""
    votes = _votes(run)
    return [p for rank, p in sorted(run.ranks.items()) if p.is_unfinished and rank not in votes]


def _votes(run: Run) -> dict[int, Event]:
    """A rank whose peers have read the outcome is not waiting, but gone."""
    votes = {rank: process.vote for rank, process in sorted(run.ranks.items()) if process.vote}
    ballots = {vote.ballot for vote in votes.values()}
    decided = {b for b in ballots if any(b in process.decisions for process in run.ranks.values())}
    return {rank: vote for rank, vote in votes.items() if vote.ballot not in decided}


def _deadlock(lasting: list[Wait]) -> Problem:
    if any(wait.awaited for wait in lasting):
        places = (f"{fmt.ranks(w.ranks)} in {w.purpose} of {w.session!r}" for w in lasting)
        text = f"the ranks wait for one another: {', and '.join(places)}."
        return Problem("mismatch", None, lasting[0].session, text, _SAME_NAMES)
    wait = lasting[0]
    text = f"all ranks have voted on {wait.purpose} of {wait.session!r}, and none has an answer."
    return Problem("store", None, wait.session, text, "See whether the store's host has stopped.")


def _progress(process: Process) -> int:
    """The rank that is furthest behind is most likely the one that the others wait for."""
    return sum(2 if span.outcome else 1 for span in process.spans)


def _where(process: Process) -> str:
    return (
        f"If pid {process.pid} on {process.host} lives, `py-spy dump --pid {process.pid}` shows "
        "where. If not, see its exit status, and `dmesg` for the out-of-memory killer."
    )
