"""What one process did, gathered from its events as they pass."""

import collections
import operator
import re
import sys
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from graphlife.report.schema import Event

PINNED = "pinned"

_ADDRESS = re.compile(r"0x[0-9a-f]{8,}")
_GRAPH = re.compile(r"(?:graph|capture of) '(.*?)'")
_FIGURE = re.compile(r"[0-9][0-9.]*(?: (?:[KMG]iB|bytes))?")
_RETOLD = re.compile(
    r"(on rank \d+, |rank \d+ failed with )?(ChannelBroken: |UsageError: |StaleGraph: [^:]*: )?"
)


class Span(msgspec.Struct, gc=False):
    """A session, a capture or the wait in a vote. Without an ``outcome``, the log ends in it."""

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


class Resource(msgspec.Struct, gc=False):
    owner: str
    kind: str
    name: str
    nbytes: int
    start: float
    end: float | None = None


class Decision(msgspec.Struct, gc=False):
    decider: str | None
    time: float
    is_agreed: bool


class Trouble(msgspec.Struct, gc=False):
    """A warning, an error or a decision to roll back.

    Attributes:
        gist: The same for an error and for what other events and ranks retell of it.
        waited: Seconds in the vote that it ended.
        topic: The same for those that differ only in graph, buffer or kernel. Else empty.
    """

    event: Event
    gist: str
    time: float
    graph: str = ""
    waited: float = 0.0
    topic: str = ""

    @property
    def failed_in(self) -> str:
        """The outermost session, if it failed of this. One error in two of them is two problems."""
        return root_of(self.event.session) if self.event.event == "session.failed" else ""


class Process:
    """Times are by its own clock.

    Attributes:
        ahead: Seconds by which that clock is ahead of the run's.
        peers: The ranks that it has shared a session or a vote with.
        open: The sessions that are, by name; outer ones first.
        states: The latest of each owner.
        vote: The ``vote.cast`` that it waits in.
        topics: The graphs and buffers that the troubles of each topic concern, oldest first.
        kept: The ``resource.kept`` of what was not released later, by serial.
        dropped: When the program let go of a session without closing it.
    """

    def __init__(self, key: str, first: Event) -> None:
        self.key, self.host, self.pid, self.rank = key, first.host, first.pid, first.rank
        self.start = self.end = first.time
        self.ahead = self.timeout = 0.0
        self.events = self.faults = 0
        self.sequence = -1
        self.peers: set[int] = set()
        self.spans: list[Span] = []
        self.open: dict[str, Span] = {}
        self.states: dict[str, str] = {}
        self.vote: Event | None = None
        self.decisions: dict[str, Decision] = {}
        self.resources: dict[int, Resource] = {}
        self.troubles: dict[tuple[str, str, str], Trouble] = {}
        self.topics: dict[str, dict[tuple[str, str], None]] = collections.defaultdict(dict)
        self.kept: dict[int, Event] = {}
        self.dropped: dict[str, float] = {}
        self._attempts: dict[str, list[Span]] = {}
        self._endings: dict[str, str] = {}
        self._capture: Span | None = None
        self._waiting: Span | None = None
        self._failure: Trouble | None = None

    @property
    def is_unfinished(self) -> bool:
        return bool(self.open or self.vote or self._capture)

    @property
    def lost(self) -> int:
        """How many of its events are not in the logs, those after the last one aside."""
        return max(0, self.sequence + 1 - self.events)

    def take(self, event: Event) -> None:
        self.events += 1
        self.rank, self.end = event.rank, event.time  # the rank is 0 until the group is made
        if event.sequence is not None and event.sequence > self.sequence:
            self.sequence = event.sequence
        if handle := _HANDLERS.get(event.event):
            handle(self, event)
        elif event.level != "info":
            self._note_repeatable(event, event.message)

    def position(self, time: float = sys.float_info.max) -> str:
        """Where it was then, as words that follow "it was"."""
        earlier = [span for span in self.spans if span.start <= time]
        if not (span := next((s for s in reversed(earlier) if s.end > time), None)):
            return "outside any session"
        if span.kind == "capture":
            return f"in the capture of graph {span.name!r} of {span.session!r}"
        if span.kind == "vote":
            return f"in the vote on {span.name} of {span.session!r}"
        if not span.outcome and self._endings.get(span.session) in ("failed", "aborted"):
            return f"in the rollback of {span.session!r}"
        graphs = (s for s in reversed(earlier) if s.kind == "capture" and s.start >= span.start)
        after = next((f"after graph {graph.name!r}" for graph in graphs), "before any graph")
        return f"in {span.session!r}, {after}"

    def attempts(self, session: str) -> list[Span]:
        return self._attempts.get(session, [])

    def graphs(self) -> list[Span]:
        """The finished captures, oldest first."""
        return [s for s in self.spans if s.kind == "capture" and s.outcome == "finished"]

    def unclosed(self) -> list[str]:
        """The outermost sessions that are in use as the log ends, and hold something."""
        held = {root_of(r.owner) for r in self.resources.values() if r.end is None}
        in_use = (name for name in held if self.states.get(name) in ("committed", "suspended"))
        return sorted(name for name in in_use if self.attempts(name) and name not in self.dropped)

    def memory(self) -> Iterator[tuple[float, str, int]]:
        """Each change in what an owner has taken. Pinned tensors are the program's, not its."""
        taken = [r for r in self.resources.values() if r.nbytes and r.kind != PINNED]
        changes = [(r.start, r.owner, r.nbytes) for r in taken]
        changes += ((r.end, r.owner, -r.nbytes) for r in taken if r.end is not None)
        return iter(sorted(changes, key=operator.itemgetter(0)))

    def _begin(self, kind: Literal["session", "capture", "vote"], name: str, event: Event) -> Span:
        self.spans.append(Span(kind, sys.intern(event.session), sys.intern(name), event.time))
        return self.spans[-1]

    def _note(self, event: Event, text: str) -> Trouble:
        trouble = Trouble(event, gist := sys.intern(gist_of(text)), event.time)
        return self.troubles.setdefault((event.event, gist, trouble.failed_in), trouble)

    def _note_repeatable(self, event: Event, text: str) -> None:
        """Note a trouble, and count it under its topic if it is about a graph."""
        trouble, named = self._note(event, text), _GRAPH.search(event.message)
        if not (graph := event.graph or (named[1] if named else "")):
            return
        what = event.kind or _FIGURE.sub("N", _GRAPH.sub("a graph", trouble.gist))
        topic = sys.intern(f"{event.level} {event.event} in {event.session!r}: {what}")
        trouble.topic = trouble.topic or topic
        address = _ADDRESS.search(event.buffer)  # only a buffer's first findings have its name
        buffer = address[0] if address else event.buffer
        self.topics[topic][sys.intern(graph), sys.intern(buffer)] = None

    def _opened(self, event: Event) -> None:
        self._end_session(event, "unknown")
        self.open[event.session] = self._begin("session", event.session, event)
        self._attempts.setdefault(event.session, []).append(self.open[event.session])
        self.states[event.session], self.timeout = "open", event.timeout
        self._endings[event.session] = "discarded" if event.disposable else "rolled back"
        self.peers.update(event.ranks)

    def _changed(self, event: Event) -> None:
        state = event.event.removeprefix("session.").replace("resumed", "committed")
        self.states[event.session] = state
        how = self._endings.get(event.session) if state == "rolled_back" else None
        self._end_session(event, how or state)

    def _end_session(self, event: Event, outcome: str) -> None:
        """What is still running within it has lost the line that ended it."""
        if self._waiting and is_within(self._waiting.session, event.session):
            self._end_vote(event, "unknown")
        if self._capture and is_within(self._capture.session, event.session):
            self._end_capture(event, "unknown")
        for name in [name for name in self.open if is_within(name, event.session)]:
            span = self.open.pop(name)
            span.end, span.outcome = event.time, outcome if name == event.session else "unknown"

    def _failed(self, event: Event) -> None:
        self._endings[event.session] = "failed"
        self._failure = self._note(event, event.error)
        if capture := self.troubles.pop(("capture.failed", self._failure.gist, ""), None):
            self._failure.graph = self._failure.graph or capture.event.graph

    def _aborted(self, event: Event) -> None:
        self._endings[event.session] = "aborted"
        self._note(event, event.error)

    def _capturing(self, event: Event) -> None:
        self._end_capture(event, "unknown")
        self._capture = self._begin("capture", event.graph, event)

    def _audited(self, event: Event) -> None:
        if self._capture:
            self._capture.nodes = event.nodes

    def _captured(self, event: Event) -> None:
        if self._capture:
            self._capture.holds, self._capture.driver_nbytes = event.holds, event.driver_nbytes
        self._end_capture(event, "finished")

    def _not_captured(self, event: Event) -> None:
        """It stands unless a session fails of it. Under a watch, no session can."""
        is_ending = self._endings.get(event.session) in ("failed", "aborted")
        if not is_ending and not event.error.startswith("CaptureAborted"):
            event.level = "warning" if event.session in self.open else "error"
            event.message = f"graph {event.graph!r} of {event.session!r} failed with {event.error}"
            self._note_repeatable(event, event.error)
        self._end_capture(event, "failed")

    def _end_capture(self, event: Event, outcome: str) -> None:
        if span := self._capture:
            span.end, span.outcome, self._capture = event.time, outcome, None

    def _cast(self, event: Event) -> None:
        self._end_vote(event, "unknown")
        self.vote, self._waiting = event, self._begin("vote", event.purpose, event)
        self.peers.update(event.ranks)

    def _decided(self, event: Event) -> None:
        self.decisions[sys.intern(event.ballot)] = Decision(event.decider, event.time, event.agreed)
        if not event.agreed:
            trouble = self._note(event, event.reason)
            trouble.waited = trouble.waited or (event.time - self.vote.time if self.vote else 0.0)
            if self._failure and self._failure.gist != trouble.gist:
                self._failure.time = event.time + 1e-6  # the store says that it came second
            self._failure = None
        self._end_vote(event, "agreed" if event.agreed else "refused")
        if event.agreed and event.purpose == "the commit":  # so its next line may be cut off
            self.states[event.session] = "committed"
            self._end_session(event, "committed")

    def _end_vote(self, event: Event, outcome: str) -> None:
        if span := self._waiting:
            span.end, span.outcome, self._waiting, self.vote = event.time, outcome, None, None

    def _recorded(self, event: Event) -> None:
        names = sys.intern(event.session), sys.intern(event.kind), sys.intern(event.name)
        self.resources[event.serial] = Resource(*names, event.nbytes, event.time)
        if event.kind == "graph" and self._capture:
            self._capture.nbytes = event.nbytes

    def _released(self, event: Event) -> None:
        self.kept.pop(event.serial, None)
        if resource := self.resources.get(event.serial):
            resource.end = event.time

    def _kept(self, event: Event) -> None:
        self.kept[event.serial] = event

    def _dropped(self, event: Event) -> None:
        self.dropped[event.session] = event.time

    def _watched(self, event: Event) -> None:
        self.faults += event.faults


def gist_of(text: str) -> str:
    retold = _RETOLD.match(text)
    return _ADDRESS.sub("0x", text[retold.end() if retold else 0 :].rstrip("."))


def root_of(owner: str) -> str:
    return owner.partition("/")[0]


def is_within(owner: str, session: str) -> bool:
    return f"{owner}/".startswith(f"{session}/")


_STATES = "committed", "rolled_back", "closed", "broken", "suspended", "resumed"
_HANDLERS: dict[str, Callable[[Process, Event], None]] = {
    "session.opened": Process._opened,
    **{f"session.{state}": Process._changed for state in _STATES},
    "session.failed": Process._failed,
    "session.aborted": Process._aborted,
    "session.dropped": Process._dropped,
    "capture.started": Process._capturing,
    "audit.finished": Process._audited,
    "capture.finished": Process._captured,
    "capture.failed": Process._not_captured,
    "vote.cast": Process._cast,
    **{f"vote.{end}": Process._decided for end in ("decided", "unknown", "vetoed", "skipped")},
    "resource.recorded": Process._recorded,
    "resource.released": Process._released,
    "resource.kept": Process._kept,
    "watch.finished": Process._watched,
}
