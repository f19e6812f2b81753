"""What went wrong in a run, with the likeliest cause first."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from graphlife.report import fmt, waits
from graphlife.report.model import Kind, Problem, Remark, Repeat
from graphlife.report.process import Process, Span, Trouble, is_within, root_of
from graphlife.report.runs import Run

_FEW = 8  # of one topic, which are told one by one

# How gloo, NCCL and the store say that a peer has gone.
_LOST_PEER = re.compile(
    r"connection (closed|reset)|broken pipe|remote process exited|store does not answer"
    r"|Dist(Network|Store|Backend)Error|timed out waiting",
    re.IGNORECASE,
)


class _Sighting(NamedTuple):
    time: float
    process: Process
    trouble: Trouble


def problems(run: Run) -> list[Problem]:
    """Errors in the order of their coming; ranks that stopped; errors overcome; leaks."""
    found: list[Problem] = []
    overcome: list[Problem] = []
    for group in _stories(run):
        if _is_problem(group) and not _is_a_failures_wake(run, group):
            problem = _problem(run, group)
            (overcome if _is_overcome(problem, group[0]) else found).append(problem)
    for problem in overcome:
        problem.text = f"{problem.text.rstrip('.')}. A later attempt succeeded."
    errors = [problem for problem in found if problem.kind != "leak"]
    stopped = list(waits.unexplained(run, {p.rank for p in errors if p.kind == "absent"}))
    if errors and stopped and _LOST_PEER.search(errors[0].text):
        errors.insert(0, stopped.pop(0))
    return [*errors, *stopped, *overcome, *(p for p in found if p.kind == "leak"), *_leaks(run)]


def warnings(run: Run) -> list[Remark]:
    """The audit's come first."""
    found = ((group, group[0].trouble) for group in _stories(run) if not _is_problem(group))
    remarks = (Remark(_ranks(group), t.event.event, t.event.message, t.topic) for group, t in found)
    return sorted(remarks, key=lambda remark: remark.event != "audit.finding")


def repeats(run: Run) -> list[Repeat]:
    """The topics that some rank has many troubles of."""
    witnesses = collections.defaultdict(list)
    for process in run.processes:
        for topic in process.topics:
            witnesses[topic].append(process)
    found = []
    for topic, processes in witnesses.items():
        subjects = [process.topics[topic] for process in processes]
        if max(map(len, subjects)) > _FEW:
            graphs = dict.fromkeys(graph for pairs in subjects for graph, _ in pairs)
            buffers = max(len({buffer for _, buffer in pairs if buffer}) for pairs in subjects)
            found.append(Repeat(topic, sorted({p.rank for p in processes}), [*graphs], buffers))
    return found


def _stories(run: Run) -> list[list[_Sighting]]:
    """Each trouble with all that ranks retell of it, oldest first."""
    sightings = [
        _Sighting(trouble.time - process.ahead, process, trouble)
        for process in run.processes
        for trouble in process.troubles.values()
    ]
    stories: dict[tuple[str, str | None], list[_Sighting]] = collections.defaultdict(list)
    first_failed: dict[str, str] = {}
    for sighting in sorted(sightings, key=lambda sighting: sighting.time):
        gist, root = sighting.trouble.gist, sighting.trouble.failed_in
        is_new = root and first_failed.setdefault(gist, root) != root
        stories[gist, root if is_new else None].append(sighting)
    return list(stories.values())


def _ranks(group: list[_Sighting]) -> list[int]:
    return sorted({sighting.process.rank for sighting in group})


def _is_problem(group: list[_Sighting]) -> bool:
    """A watched program that replayed an orphan would have read freed memory without us."""
    return any(
        trouble.event.level != "warning"
        or trouble.event.kind == "leaked"
        or (trouble.event.kind == "orphaned" and process.faults)
        for _, process, trouble in group
    )


def _is_a_failures_wake(run: Run, group: list[_Sighting]) -> bool:
    """A rank that fails leaves its channels, which breaks them for those who wait there."""
    time, _, trouble = group[0]
    event = trouble.event
    if event.cause != "peer_left" or event.peer is None or event.peer not in run.ranks:
        return False
    peer = run.ranks[event.peer]
    if not run.is_timed:
        return any(its.event.event == "session.failed" for its in peer.troubles.values())
    spans = peer.attempts(root_of(event.session)) + peer.attempts(event.session)
    return any(s.outcome == "failed" and s.start <= time + peer.ahead <= s.end for s in spans)


def _is_overcome(problem: Problem, first: _Sighting) -> bool:
    if problem.kind == "leak" or not (attempts := first.process.attempts(problem.session)):
        return False
    last = attempts[-1]
    return last.start > first.trouble.time and last.outcome in ("committed", "discarded")


def _problem(run: Run, group: list[_Sighting]) -> Problem:
    """Told by the witness that knows most."""
    by_event = collections.defaultdict(list)
    for sighting in group:
        by_event[sighting.trouble.event.event].append(sighting)
    if witnesses := by_event["audit.finding"]:
        is_leak = witnesses[0].trouble.event.kind == "leaked"
        return _quoted("leak" if is_leak else "dangling", witnesses)
    if witnesses := by_event["channel.broken"]:
        time, _, trouble = witnesses[0]
        if (peer := trouble.event.peer) is not None:
            missed = f"broke channel {trouble.event.name!r} of {trouble.event.session!r}"
            if trouble.event.cause == "other_size":
                text = f"on {fmt.ranks(_ranks(witnesses))}, {trouble.event.message}"
                return Problem("mismatch", None, trouble.event.session, text)
            if not run.is_timed:
                text = f"rank {peer} {missed}: {trouble.event.message.partition('broken: ')[2]}"
                return Problem("absent", peer, trouble.event.session, text)
            return waits.absence(run, peer, trouble.event.session, missed, time)
    if witnesses := by_event["communicator.refused"]:
        return Problem("mismatch", None, "", witnesses[0].trouble.event.message)
    if witnesses := by_event["session.failed"]:
        return _failure(witnesses)
    if witnesses := [sighting for sighting in group if sighting.trouble.event.level == "error"]:
        return _quoted("error", witnesses)
    return _decision(run, min(group, key=lambda sighting: not sighting.trouble.event.purpose))


def _quoted(kind: Kind, witnesses: list[_Sighting]) -> Problem:
    """These messages have their remedy in them."""
    _, process, trouble = witnesses[0]
    text = f"on {fmt.ranks(_ranks(witnesses))}, {trouble.event.message}"
    return Problem(kind, process.rank, trouble.event.session, text, topic=trouble.topic)


def _failure(witnesses: list[_Sighting]) -> Problem:
    _, process, trouble = witnesses[0]
    event, graph = trouble.event, f", capturing graph {trouble.graph!r}," if trouble.graph else ""
    alike = [witness for witness in witnesses if witness.trouble.event.session == event.session]
    text = f"{fmt.ranks(_ranks(alike))} failed in {event.session!r}{graph} with {event.error}"
    remedy = f"The traceback is in the output of rank {process.rank}."
    if graphs := _graphs_before(process, trouble):
        taken = fmt.size(sum(graph.nbytes for graph in graphs))
        remedy += f" It had captured {fmt.counted(len(graphs), 'graph')}, which took {taken}."
    if "out of memory" in event.error.lower():
        remedy += " Capture fewer or smaller batches, or give the KV cache less memory."
    return Problem("error", process.rank, event.session, text, remedy)


def _graphs_before(process: Process, failure: Trouble) -> list[Span]:
    """Those of the same attempt at the outermost session."""
    root, time = failure.failed_in, failure.event.time
    start = max((span.start for span in process.attempts(root) if span.start <= time), default=time)
    return [s for s in process.graphs() if start <= s.start <= time and is_within(s.session, root)]


def _decision(run: Run, sighting: _Sighting) -> Problem:
    """Of a rank that logged nothing itself, or of no single rank."""
    event = sighting.trouble.event
    if event.absent:
        missed = f"did not reach {event.purpose or 'a vote'} of {event.session!r} in time"
        rank = min(event.absent, key=lambda rank: waits.was_waiting(run, rank, sighting.time))
        return waits.absence(run, rank, event.session, missed, sighting.time)
    kind: Kind = "mismatch" if event.differs else "error"
    kind = "store" if event.event == "vote.unknown" else kind
    lead = f"rank {event.culprit} is the odd one out. " * (
        event.differs and event.culprit is not None
    )
    where = f"{'In' if lead else 'in'} {event.session!r}"
    return Problem(
        kind, event.culprit, event.session, f"{lead}{where}, {event.reason or event.error}"
    )


def _leaks(run: Run) -> Iterator[Problem]:
    """Each in the words of the first rank that has it."""
    kept, dropped = collections.defaultdict(list), collections.defaultdict(list)
    for process in run.processes:
        if process.kept:
            kept[next(iter(process.kept.values())).session].append(process)
        for session in process.dropped:
            if _abandoned(process, session):
                dropped[session].append(process)
    for session, (first, *others) in kept.items():
        oldest, *rest = first.kept.values()
        more = f" So it is with {len(rest)} more." if rest else ""
        ranks = fmt.ranks(process.rank for process in (first, *others))
        text = f"{ranks} {'are' if others else 'is'} {oldest.message.rstrip('.')}.{more}"
        remedy = "Close it again once that is mended, or restart the process."
        yield Problem("leak", first.rank, session, text, remedy)
    for session, (first, *others) in dropped.items():
        sizes = _abandoned(first, session)
        what = f"{fmt.counted(len(sizes), 'resource')} of {fmt.size(sum(sizes))}"
        ranks = fmt.ranks(process.rank for process in (first, *others))
        text = f"{ranks} never closed {session!r}, which holds {what}."
        remedy = "Call its close() on every rank, or graphlife.shutdown()."
        yield Problem("leak", first.rank, session, text, remedy)


def _abandoned(process: Process, session: str) -> list[int]:
    """The bytes of each resource that a dropped session has left."""
    return [
        resource.nbytes
        for serial, resource in process.resources.items()
        if resource.end is None and serial not in process.kept
        if resource.start <= process.dropped[session] and is_within(resource.owner, session)
    ]
