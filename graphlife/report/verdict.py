"""Diagnoses what went wrong in a run, with the likeliest cause first."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from graphlife.report import fmt, serving, waits
from graphlife.report.model import Diagnosis, DiagnosisKind, Repeat, WarningRow
from graphlife.report.process import Incident, Process, Span, is_within, root_of
from graphlife.report.runs import Run

_MAX_LISTED = 8  # more incidents of one topic than this are summarized

# How gloo, NCCL, the store and an adapter say that a peer has gone.
_LOST_PEER = re.compile(
    r"connection (closed|reset)|broken pipe|remote process exited|store does not answer"
    r"|Dist(Network|Store|Backend)Error|timed out waiting|died, so the channels",
    re.IGNORECASE,
)


class _Occurrence(NamedTuple):
    """An incident in one process, with its time by the run's clock."""

    time: float
    process: Process
    incident: Incident


def problems(run: Run) -> list[Diagnosis]:
    """Return errors by time, then stopped ranks, then errors that a retry got past, then leaks."""
    found: list[Diagnosis] = []
    recovered: list[Diagnosis] = []
    for group in _group_incidents(run):
        if _is_problem(group) and not _follows_peer_failure(run, group):
            problem = _diagnose(run, group)
            (recovered if _succeeded_later(problem, group[0]) else found).append(problem)
    for problem in recovered:
        problem.text = f"{problem.text.rstrip('.')}. A later attempt succeeded."
    errors = [problem for problem in found if problem.kind != "leak"]
    stopped = list(waits.diagnose_stopped(run, {p.rank for p in errors if p.kind == "absent"}))
    # Of a rank that died before it served, its log says more than a monitor.
    booting = {each.rank for each in stopped} - serving.served(run)
    errors = [each for each in errors if not (each.kind == "died" and each.rank in booting)]
    if errors and stopped and _LOST_PEER.search(errors[0].text):
        errors.insert(0, stopped.pop(0))
    if not stopped and all(each.kind != "absent" for each in errors):
        errors += serving.problems(run)
    cause = next((each for each in errors if each.kind in ("crash", "died")), None)
    if cause and _LOST_PEER.search(errors[0].text):
        errors.sort(key=lambda each: each is not cause)
    return [*errors, *stopped, *recovered, *(p for p in found if p.kind == "leak"), *_leaks(run)]


def warnings(run: Run) -> list[WarningRow]:
    """Return the incidents that are not problems, the audit's first."""
    rows = []
    for group in _group_incidents(run):
        if not _is_problem(group):
            event, topic = group[0].incident.event, group[0].incident.topic
            rows.append(WarningRow(_ranks(group), event.event, event.message, topic))
    return sorted(rows, key=lambda row: row.event != "audit.finding")


def repeats(run: Run) -> list[Repeat]:
    """Return the topics that have many incidents on some rank."""
    by_topic = collections.defaultdict(list)
    for process in run.processes:
        for topic in process.topics:
            by_topic[topic].append(process)
    found = []
    for topic, processes in by_topic.items():
        subjects = [process.topics[topic] for process in processes]
        if max(map(len, subjects)) > _MAX_LISTED:
            graphs = dict.fromkeys(graph for pairs in subjects for graph, _ in pairs)
            buffers = max(len({buffer for _, buffer in pairs if buffer}) for pairs in subjects)
            buffers = max(buffers, *(process.summed_buffers[topic] for process in processes))
            found.append(Repeat(topic, sorted({p.rank for p in processes}), [*graphs], buffers))
    return found


def _group_incidents(run: Run) -> list[list[_Occurrence]]:
    """Group each incident with its copies from other events and ranks, oldest first."""
    occurrences = [
        _Occurrence(incident.time - process.skew, process, incident)
        for process in run.processes
        for incident in process.incidents.values()
    ]
    groups: dict[tuple[str, str | None], list[_Occurrence]] = collections.defaultdict(list)
    first_failed: dict[str, str] = {}
    for each in sorted(occurrences, key=lambda each: each.time):
        signature, root = each.incident.signature, each.incident.failed_root
        is_new = root and first_failed.setdefault(signature, root) != root
        groups[signature, root if is_new else None].append(each)
    return list(groups.values())


def _ranks(group: list[_Occurrence]) -> list[int]:
    return sorted({each.process.rank for each in group})


def _is_problem(group: list[_Occurrence]) -> bool:
    """Return True for an error, a leak, a wrong graph, or an orphan replayed under a watch.

    Without graphlife, that replay would have read freed memory.
    """
    return any(
        incident.event.level != "warning"
        or incident.event.kind == "leaked"
        or incident.event.event == "graph.diverged"
        or (incident.event.kind == "orphaned" and process.faults)
        for _, process, incident in group
    )


def _follows_peer_failure(run: Run, group: list[_Occurrence]) -> bool:
    """Return whether a channel broke only because a peer failed or gave up, and so left it."""
    time, _, incident = group[0]
    event = incident.event
    if event.cause != "peer_left" or event.peer is None or event.peer not in run.ranks:
        return False
    peer = run.ranks[event.peer]
    others = [other.event for other in peer.incidents.values()]
    channel = event.name, event.session
    if any(other.cause == "timeout" and (other.name, other.session) == channel for other in others):
        return True
    if not run.has_events:
        return any(other.event == "session.failed" for other in others)
    spans = peer.attempts(root_of(event.session)) + peer.attempts(event.session)
    return any(s.outcome == "failed" and s.start <= time + peer.skew <= s.end for s in spans)


def _succeeded_later(problem: Diagnosis, first: _Occurrence) -> bool:
    if problem.kind in ("leak", "diverged") or not (
        attempts := first.process.attempts(problem.session)
    ):
        return False
    last = attempts[-1]
    return last.start > first.incident.time and last.outcome in ("committed", "discarded")


def _diagnose(run: Run, group: list[_Occurrence]) -> Diagnosis:
    """Build the diagnosis from the most informative event in the group."""
    by_event = collections.defaultdict(list)
    for each in group:
        by_event[each.incident.event.event].append(each)
    if matches := by_event["audit.finding"]:
        is_leak = matches[0].incident.event.kind == "leaked"
        return _from_message("leak" if is_leak else "dangling", matches)
    if matches := by_event["graph.diverged"]:
        return _from_message("diverged", matches)
    if matches := by_event["device.faulted"]:
        return _from_message("crash", matches)
    if matches := by_event["stall.found"]:
        event = matches[0].incident.event
        return Diagnosis(serving.kind_of(event.cause), event.culprit, event.session, event.message)
    if matches := by_event["check.failed"]:
        event = matches[0].incident.event
        kind: DiagnosisKind = "mismatch" if event.culprit is None else "absent"
        return Diagnosis(kind, event.culprit, event.session, event.message)
    if matches := by_event["size.refused"]:
        event = matches[0].incident.event
        return Diagnosis("error", event.culprit, event.session, event.message)
    if matches := by_event["channel.broken"]:
        time, event = matches[0].time, matches[0].incident.event
        if (peer := event.peer) is not None:
            missed = f"broke channel {event.name!r} of {event.session!r}"
            if event.cause in ("mismatch", "other_size"):
                text = f"on {fmt.ranks(_ranks(matches))}, {event.message}"
                return Diagnosis("mismatch", None, event.session, text)
            if not run.has_events:
                text = f"rank {peer} {missed}: {event.message.partition('broken: ')[2]}"
                return Diagnosis("absent", peer, event.session, text)
            return waits.absent_rank(run, peer, event.session, missed, time)
    if matches := by_event["communicator.refused"]:
        return Diagnosis("mismatch", None, "", matches[0].incident.event.message)
    if matches := by_event["session.failed"]:
        return _from_failure(matches)
    if matches := [each for each in group if each.incident.event.level == "error"]:
        return _from_message("error", matches)
    return _from_vote(run, min(group, key=lambda each: not each.incident.event.purpose))


def _from_message(kind: DiagnosisKind, matches: list[_Occurrence]) -> Diagnosis:
    """Quote the event's message, which includes its remedy."""
    _, process, incident = matches[0]
    text = f"on {fmt.ranks(_ranks(matches))}, {incident.event.message}"
    return Diagnosis(kind, process.rank, incident.event.session, text, topic=incident.topic)


def _from_failure(matches: list[_Occurrence]) -> Diagnosis:
    _, process, incident = matches[0]
    event, graph = (
        incident.event,
        f", capturing graph {incident.graph!r}," if incident.graph else "",
    )
    alike = [each for each in matches if each.incident.event.session == event.session]
    text = f"{fmt.ranks(_ranks(alike))} failed in {event.session!r}{graph} with {event.error}"
    remedy = f"The traceback is in the output of rank {process.rank}."
    if graphs := _graphs_before(process, incident):
        taken = fmt.size(sum(graph.nbytes for graph in graphs))
        remedy += f" It had captured {fmt.counted(len(graphs), 'graph')}, which took {taken}."
    if "out of memory" in event.error.lower():
        remedy += " Capture fewer or smaller batches, or give the KV cache less memory."
    return Diagnosis("error", process.rank, event.session, text, remedy)


def _graphs_before(process: Process, failure: Incident) -> list[Span]:
    """Return the graphs captured before ``failure`` in that attempt at the outermost session."""
    root, time = failure.failed_root, failure.event.time
    start = max((span.start for span in process.attempts(root) if span.start <= time), default=time)
    return [s for s in process.graphs() if start <= s.start <= time and is_within(s.session, root)]


def _from_vote(run: Run, each: _Occurrence) -> Diagnosis:
    """Diagnose a vote that failed on a rank that logged no error, or on no single rank."""
    event = each.incident.event
    if event.absent:
        missed = f"did not reach {event.purpose or 'a vote'} of {event.session!r} in time"
        rank = min(event.absent, key=lambda rank: waits.was_waiting(run, rank, each.time))
        return waits.absent_rank(run, rank, event.session, missed, each.time)
    kind: DiagnosisKind = "mismatch" if event.differs else "error"
    kind = "store" if event.event == "vote.unknown" else kind
    has_culprit = event.differs and event.culprit is not None
    lead = f"rank {event.culprit} is the odd one out. In" if has_culprit else "in"
    text = f"{lead} {event.session!r}, {event.reason or event.error}"
    return Diagnosis(kind, event.culprit, event.session, text)


def _leaks(run: Run) -> Iterator[Diagnosis]:
    """Diagnose kept resources and dropped sessions, each from the first rank that has it."""
    kept, dropped = collections.defaultdict(list), collections.defaultdict(list)
    for process in run.processes:
        if process.kept:
            kept[next(iter(process.kept.values())).session].append(process)
        for session in process.dropped:
            if _leaked_sizes(process, session):
                dropped[session].append(process)
    for session, (first, *others) in kept.items():
        oldest, *rest = first.kept.values()
        more = f" The same holds for {len(rest)} more." if rest else ""
        ranks = fmt.ranks(process.rank for process in (first, *others))
        text = f"{ranks} {'are' if others else 'is'} {oldest.message.rstrip('.')}.{more}"
        remedy = "Close it again once that is mended, or restart the process."
        yield Diagnosis("leak", first.rank, session, text, remedy)
    for session, (first, *others) in dropped.items():
        sizes = _leaked_sizes(first, session)
        what = f"{fmt.counted(len(sizes), 'resource')} of {fmt.size(sum(sizes))}"
        ranks = fmt.ranks(process.rank for process in (first, *others))
        text = f"{ranks} never closed {session!r}, which holds {what}."
        remedy = "Call its close() on every rank, or graphlife.shutdown()."
        yield Diagnosis("leak", first.rank, session, text, remedy)


def _leaked_sizes(process: Process, session: str) -> list[int]:
    """Return the size of each resource that a dropped session still holds."""
    return [
        resource.nbytes
        for serial, resource in process.resources.items()
        if resource.end is None and serial not in process.kept
        if resource.start <= process.dropped[session] and is_within(resource.owner, session)
    ]
