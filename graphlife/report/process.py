"""Folds the events of one process, as they are read, into spans, resources and incidents."""

import collections
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from graphlife.report.flights import Flight
from graphlife.report.schema import Event

RETAINED = "pinned"  # the kind of a storage that graphlife keeps alive for a graph

_CHECK = "check against eager"  # an adapter's feature
_ADDRESS = re.compile(r"0x[0-9a-f]{8,}")
_GRAPH = re.compile(r"(?:graph|capture of) '(.*?)'")
_FIGURE = re.compile(r"[0-9][0-9.]*(?: (?:[KMG]iB|bytes))?")
_RELAY_PREFIX = re.compile(
    r"(on rank \d+, |rank \d+ failed with )?(ChannelBroken: |UsageError: |StaleGraph: [^:]*: )?"
)


class Span(msgspec.Struct, gc=False):
    """A session, a capture or a wait in a vote. ``outcome`` is empty if the log ends in it."""

    kind: Literal["session", "capture", "vote"]
    session: str
    name: str
    start: float
    end: float = float("inf")
    outcome: str = ""
    nodes: int = 0
    nbytes: int = 0
    driver_nbytes: int | None = None
    holds: tuple[int, ...] = ()


class LoggedResource(msgspec.Struct, gc=False):
    owner: str
    kind: str
    name: str
    nbytes: int
    start: float
    end: float | None = None


class VoteResult(msgspec.Struct, gc=False):
    decider: str | None
    time: float
    is_agreed: bool


class Incident(msgspec.Struct, gc=False):
    """A warning, an error or a vote to roll back, as one process logged it.

    Attributes:
        signature: Its text, normalized so that all events and ranks that relay one error match.
        waited: Seconds spent in the vote that it ended.
        topic: A key shared by incidents that differ only in graph, buffer or kernel, or empty.
    """

    event: Event
    signature: str
    time: float
    graph: str = ""
    waited: float = 0.0
    topic: str = ""

    @property
    def failed_root(self) -> str:
        """The outermost session that failed with this, if any. Each gets its own diagnosis."""
        return root_of(self.event.session) if self.event.event == "session.failed" else ""


class Process:
    """What one process did. All times are by its own clock.

    Attributes:
        skew: Seconds by which its clock is ahead of the run's.
        peers: The ranks that it has shared a session or a vote with.
        open: The open sessions by name, outermost first.
        states: The latest state of each session.
        vote: The ``vote.cast`` event whose result it is waiting for.
        signatures: Those of all its incidents, also of the ones that were dealt with.
        summed_buffers: For each topic, the most buffers that one summary has counted.
        topics: For each topic, the (graph, buffer) pairs of its incidents, oldest first.
        kept: The ``resource.kept`` events of resources that were never released, by serial.
        checked: The graphs that have equalled their eager step, as (session, label).
        check_state: What its engine's boot line says of the check against eager, if anything.
        missing: Why each size has no graph, by (session, label). Empty if it has not been used.
        flight: Its flight record, if the files have it.
        dropped: When the program dropped each session that it had not closed.
    """

    def __init__(self, first: Event) -> None:
        self.key, self.host, self.pid, self.rank = first.process, first.host, first.pid, first.rank
        self.start = self.end = first.time
        self.skew = self.timeout = 0.0
        self.events = self.faults = 0
        self.sequence = -1
        self.peers: set[int] = set()
        self.spans: list[Span] = []
        self.open: dict[str, Span] = {}
        self.states: dict[str, str] = {}
        self.vote: Event | None = None
        self.vote_results: dict[str, VoteResult] = {}
        self.resources: dict[int, LoggedResource] = {}
        self.incidents: dict[tuple[str, str, str], Incident] = {}
        self.signatures: set[str] = set()
        self.topics: dict[str, dict[tuple[str, str], None]] = collections.defaultdict(dict)
        self.summed_buffers: collections.Counter[str] = collections.Counter()
        self.kept: dict[int, Event] = {}
        self.checked: set[tuple[str, str]] = set()
        self.check_state = ""
        self.dropped: dict[str, float] = {}
        self.missing: dict[tuple[str, str], str] = {}
        self.session_ranks: dict[str, tuple[int, ...]] = {}
        self.flight: Flight | None = None
        self._alarm: Incident | None = None
        self._incidents_before_size = 0
        self._attempts: dict[str, list[Span]] = {}
        self._rollback_outcome: dict[str, str] = {}
        self._capture: Span | None = None
        self._vote_span: Span | None = None
        self._failure: Incident | None = None

    @property
    def is_unfinished(self) -> bool:
        return bool(self.open or self.vote or self._capture)

    @property
    def has_alarm(self) -> bool:
        """Whether its monitor has logged a device fault, or a stall that has not ended."""
        return self._alarm is not None

    @property
    def dead_peer(self) -> int | None:
        """The rank whose death its monitor has logged."""
        event = self._alarm.event if self._alarm else None
        return event.culprit if event and event.cause == "dead" else None

    @property
    def last_seen(self) -> float:
        """The time of its last event, or of its flight record if that is later."""
        return max(self.end, self.flight.status.time) if self.flight else self.end

    @property
    def lost_events(self) -> int:
        """The number of its events that the logs lack, up to the last one that they have."""
        return max(0, self.sequence + 1 - self.events)

    def add(self, event: Event) -> None:
        self.events += 1
        self.rank, self.end = event.rank, event.time  # the rank is 0 until the group is made
        if event.sequence is not None and event.sequence > self.sequence:
            self.sequence = event.sequence
        if handle := _HANDLERS.get(event.event):
            handle(self, event)
        elif event.level != "info":
            self._add_with_topic(event, event.message)

    def position(self, time: float = sys.float_info.max) -> str:
        """Say where the process was at ``time``, in words that can follow "it was"."""
        earlier = [span for span in self.spans if span.start <= time]
        if not (span := next((s for s in reversed(earlier) if s.end > time), None)):
            return "outside any session"
        if span.kind == "capture":
            return f"in the capture of graph {span.name!r} of {span.session!r}"
        if span.kind == "vote":
            return f"in the vote on {span.name} of {span.session!r}"
        if not span.outcome and self._rollback_outcome.get(span.session) in ("failed", "aborted"):
            return f"in the rollback of {span.session!r}"
        graphs = (s for s in reversed(earlier) if s.kind == "capture" and s.start >= span.start)
        after = next((f"after graph {graph.name!r}" for graph in graphs), "before any graph")
        return f"in {span.session!r}, {after}"

    def attempts(self, session: str) -> list[Span]:
        return self._attempts.get(session, [])

    def has_committed(self, session: str) -> bool:
        return any(span.outcome == "committed" for span in self.attempts(root_of(session)))

    def graphs(self) -> list[Span]:
        """Return the finished captures, oldest first."""
        return [s for s in self.spans if s.kind == "capture" and s.outcome == "finished"]

    def unclosed(self) -> list[str]:
        """Return the outermost sessions that are in use and hold resources when the log ends."""
        held = {root_of(r.owner) for r in self.resources.values() if r.end is None}
        in_use = (name for name in held if self.states.get(name) in ("committed", "suspended"))
        return sorted(name for name in in_use if self.attempts(name) and name not in self.dropped)

    def memory_changes(self) -> Iterator[tuple[float, str, int]]:
        """Yield (time, owner, bytes) for each change. Retained tensors count as the program's."""
        taken = [r for r in self.resources.values() if r.nbytes and r.kind != RETAINED]
        changes = [(r.start, r.owner, r.nbytes) for r in taken]
        changes += ((r.end, r.owner, -r.nbytes) for r in taken if r.end is not None)
        return iter(sorted(changes, key=operator.itemgetter(0)))

    def _begin(self, kind: Literal["session", "capture", "vote"], name: str, event: Event) -> Span:
        self.spans.append(Span(kind, sys.intern(event.session), sys.intern(name), event.time))
        return self.spans[-1]

    def _add_incident(self, event: Event, text: str) -> Incident:
        new = Incident(event, sys.intern(signature_of(text)), event.time)
        self.signatures.add(new.signature)
        return self.incidents.setdefault((event.event, new.signature, new.failed_root), new)

    def _add_with_topic(self, event: Event, text: str) -> None:
        """Add an incident, and list it under its topic if it is about a graph."""
        incident, named = self._add_incident(event, text), _GRAPH.search(event.message)
        if not (graph := event.graph or (named[1] if named else "")):
            return
        what = event.kind or _FIGURE.sub("N", _GRAPH.sub("a graph", incident.signature))
        topic = sys.intern(f"{event.level} {event.event} in {event.session!r}: {what}")
        incident.topic = incident.topic or topic
        address = _ADDRESS.search(event.buffer)  # only a buffer's first findings have its name
        buffer = address[0] if address else event.buffer
        self.topics[topic][sys.intern(graph), sys.intern(buffer)] = None
        if event.labels:  # a summary of many findings
            self.topics[topic].update(((sys.intern(label), ""), None) for label in event.labels)
            self.summed_buffers[topic] = max(self.summed_buffers[topic], event.buffers)

    def _session_opened(self, event: Event) -> None:
        self._end_session(event, "unknown")
        self.open[event.session] = self._begin("session", event.session, event)
        self._attempts.setdefault(event.session, []).append(self.open[event.session])
        self.states[event.session], self.timeout = "open", event.timeout
        self._rollback_outcome[event.session] = "discarded" if event.disposable else "rolled back"
        self.peers.update(event.ranks)
        self.session_ranks[event.session] = event.ranks

    def _session_changed(self, event: Event) -> None:
        state = event.event.removeprefix("session.").replace("resumed", "committed")
        self.states[event.session] = state
        outcome = self._rollback_outcome.get(event.session) if state == "rolled_back" else None
        self._end_session(event, outcome or state)
        if state == "rolled_back":
            self.missing = {k: why for k, why in self.missing.items() if k[0] != event.session}

    def _end_session(self, event: Event, outcome: str) -> None:
        """End the session's span, and any inside it whose own last event was lost."""
        if self._vote_span and is_within(self._vote_span.session, event.session):
            self._end_vote(event, "unknown")
        if self._capture and is_within(self._capture.session, event.session):
            self._end_capture(event, "unknown")
        for name in [name for name in self.open if is_within(name, event.session)]:
            span = self.open.pop(name)
            span.end, span.outcome = event.time, outcome if name == event.session else "unknown"

    def _session_failed(self, event: Event) -> None:
        self._rollback_outcome[event.session] = "failed"
        self._failure = self._add_incident(event, event.error)
        if capture := self.incidents.pop(("capture.failed", self._failure.signature, ""), None):
            self._failure.graph = self._failure.graph or capture.event.graph

    def _session_aborted(self, event: Event) -> None:
        self._rollback_outcome[event.session] = "aborted"
        self._add_incident(event, event.error)

    def _capture_started(self, event: Event) -> None:
        self._end_capture(event, "unknown")
        self._capture = self._begin("capture", event.graph, event)

    def _audit_finished(self, event: Event) -> None:
        if self._capture:
            self._capture.nodes = event.nodes

    def _capture_finished(self, event: Event) -> None:
        if self._capture:
            self._capture.holds, self._capture.driver_nbytes = event.holds, event.driver_nbytes
        self._end_capture(event, "finished")

    def _capture_failed(self, event: Event) -> None:
        """Add an incident, unless a session's failure covers it. Under a watch, none does."""
        is_rolling_back = self._rollback_outcome.get(event.session) in ("failed", "aborted")
        if not is_rolling_back and not event.error.startswith("CaptureAborted"):
            event.level = "warning" if event.session in self.open else "error"
            event.message = f"graph {event.graph!r} of {event.session!r} failed with {event.error}"
            self._add_with_topic(event, event.error)
        self._end_capture(event, "failed")

    def _end_capture(self, event: Event, outcome: str) -> None:
        if span := self._capture:
            span.end, span.outcome, self._capture = event.time, outcome, None

    def _vote_cast(self, event: Event) -> None:
        self._end_vote(event, "unknown")
        self.vote, self._vote_span = event, self._begin("vote", event.purpose, event)
        self.peers.update(event.ranks)

    def _vote_ended(self, event: Event) -> None:
        result = VoteResult(event.decider, event.time, event.agreed)
        self.vote_results[sys.intern(event.ballot)] = result
        if not event.agreed:
            incident = self._add_incident(event, event.reason)
            if self.vote and not incident.waited:
                incident.waited = event.time - self.vote.time
            if self._failure and self._failure.signature != incident.signature:
                self._failure.time = event.time + 1e-6  # the store saw another failure first
            self._failure = None
        self._end_vote(event, "agreed" if event.agreed else "refused")
        if event.agreed and event.purpose == "the commit":  # the next event may be cut off
            self.states[event.session] = "committed"
            self._end_session(event, "committed")

    def _end_vote(self, event: Event, outcome: str) -> None:
        if span := self._vote_span:
            span.end, span.outcome, self._vote_span, self.vote = event.time, outcome, None, None

    def _resource_recorded(self, event: Event) -> None:
        names = sys.intern(event.session), sys.intern(event.kind), sys.intern(event.name)
        self.resources[event.serial] = LoggedResource(*names, event.nbytes, event.time)
        if event.kind == "graph" and self._capture:
            self._capture.nbytes = event.nbytes

    def _resource_released(self, event: Event) -> None:
        self.kept.pop(event.serial, None)
        if resource := self.resources.get(event.serial):
            resource.end = event.time

    def _resource_kept(self, event: Event) -> None:
        self.kept[event.serial] = event

    def _session_dropped(self, event: Event) -> None:
        self.dropped[event.session] = event.time

    def _graphs_dropped(self, event: Event) -> None:
        """Forget the findings that an engine has dealt with, by dropping its stale graphs."""
        for key, incident in list(self.incidents.items()):
            if incident.event.event == "audit.finding" and incident.event.kind != "leaked":
                del self.incidents[key]
                self.topics.pop(incident.topic, None)
        self.missing.clear()
        self._add_incident(event, event.message)

    def _sizes_deferred(self, event: Event) -> None:
        self.missing.update(((event.session, label), "") for label in event.labels)

    def _size_started(self, event: Event) -> None:
        self._incidents_before_size = len(self.incidents)

    def _size_captured(self, event: Event) -> None:
        self.missing.pop((event.session, event.graph), None)

    def _size_rolled_back(self, event: Event) -> None:
        """Put this event in the place of the failed capture and votes that have led to it."""
        newer = max(0, len(self.incidents) - self._incidents_before_size)
        for key in [*itertools.islice(reversed(self.incidents), newer)]:
            if key[0].startswith(("capture.", "vote.")) or self.incidents[key].event.is_stale:
                self.topics.pop(self.incidents.pop(key).topic, None)
        self.missing[event.session, event.graph] = event.reason
        self._add_with_topic(event, event.message)

    def _graph_checked(self, event: Event) -> None:
        self.checked.add((sys.intern(event.session), sys.intern(event.graph)))

    def _adapter_hooked(self, event: Event) -> None:
        if reason := (event.off or {}).get(_CHECK):
            self.check_state = f"is off: {reason}"
        else:
            details = (event.details or {}).get(_CHECK)
            self.check_state = f"is on ({details})" if details else ""

    def _alarm_raised(self, event: Event) -> None:
        self._alarm = self._add_incident(event, event.message)
        self._alarm.event = event  # an earlier one with the same words may have ended

    def _stall_ended(self, event: Event) -> None:
        if (stall := self._alarm) and stall.event.event == "stall.found":
            stall.event.level, self._alarm = "warning", None
            stall.event.message = f"{stall.event.message.partition('. ')[0]}. Then {event.message}"

    def _watch_finished(self, event: Event) -> None:
        self.faults += event.faults


def signature_of(text: str) -> str:
    prefix = _RELAY_PREFIX.match(text)
    first = text[prefix.end() if prefix else 0 :].partition(" In all, buffers: ")[0]
    return _ADDRESS.sub("0x", first.rstrip("."))


def root_of(owner: str) -> str:
    return owner.partition("/")[0]


def is_within(owner: str, session: str) -> bool:
    return f"{owner}/".startswith(f"{session}/")


_STATES = "committed", "rolled_back", "closed", "broken", "suspended", "resumed"
_VOTE_ENDS = "decided", "unknown", "vetoed", "skipped"
_HANDLERS: dict[str, Callable[[Process, Event], None]] = {
    "session.opened": Process._session_opened,
    **{f"session.{state}": Process._session_changed for state in _STATES},
    "session.failed": Process._session_failed,
    "session.aborted": Process._session_aborted,
    "session.dropped": Process._session_dropped,
    "capture.started": Process._capture_started,
    "audit.finished": Process._audit_finished,
    "capture.finished": Process._capture_finished,
    "capture.failed": Process._capture_failed,
    "vote.cast": Process._vote_cast,
    **{f"vote.{end}": Process._vote_ended for end in _VOTE_ENDS},
    "resource.recorded": Process._resource_recorded,
    "resource.released": Process._resource_released,
    "resource.kept": Process._resource_kept,
    "sizes.deferred": Process._sizes_deferred,
    "size.started": Process._size_started,
    "size.captured": Process._size_captured,
    "size.skipped": Process._size_rolled_back,
    "size.refused": Process._size_rolled_back,
    "adapter.dropped": Process._graphs_dropped,
    "adapter.hooked": Process._adapter_hooked,
    "graph.checked": Process._graph_checked,
    "stall.found": Process._alarm_raised,
    "stall.ended": Process._stall_ended,
    "device.faulted": Process._alarm_raised,
    "watch.finished": Process._watch_finished,
}
