"""What each live graph points at, and the findings when that memory is not as it was."""

from collections.abc import Iterable
from typing import Any, Protocol

import attrs

from graphlife.audit import changes
from graphlife.audit.bindings import Binding, Bindings
from graphlife.audit.buffers import BufferRef, CheckCache, Output, Retained, TraceResult
from graphlife.core import events
from graphlife.core.errors import StaleGraph
from graphlife.core.findings import Finding, FindingKind
from graphlife.core.graph import GraphRecord, live_graphs
from graphlife.core.scope import Scope
from graphlife.core.settings import Mode

UNCHECKED_REPLAYS = 63
"""How many replays follow a check before the next, which finds what C++ code has resized."""

_MOST_LOGGED = 8  # of one examination's findings; more get a summary

_EXPLANATIONS: dict[FindingKind, str] = {
    "freed": "which has been freed. Keep it for as long as the graph, or capture the graph again",
    "moved": (
        "which has been resized, and so has moved. Give it its full size before the first "
        "capture, or take it from a graphlife.Workspace"
    ),
    "orphaned": (
        "which the program has dropped or replaced, so only graphlife keeps it. Write new values "
        "into it with copy_(), or capture the graph again"
    ),
}
_REPLACED = (
    "which the program has replaced with another tensor. Write new values into the old one with "
    "copy_(), or capture the graph again"
)


class Observer(Protocol):
    def captured(self, graph: "GraphReferences") -> None: ...

    def found(self, finding: Finding, *, is_fault: bool) -> None: ...

    def ended(self, graph: "GraphReferences") -> None: ...


observers: list[Observer] = []


def live() -> list["GraphReferences"]:
    return of(live_graphs())


def of(records: Iterable[GraphRecord]) -> list["GraphReferences"]:
    """Return the references of those of these graphs that were audited."""
    return [found for record in records if (found := record.attached.find(GraphReferences))]


def examine(graphs: Iterable["GraphReferences"]) -> list[Finding]:
    """Return these graphs' findings, and log the new ones. Stale graphs then refuse to replay."""
    awake, now = {each: each.buffers() for each in graphs if not each.pauses}, CheckCache()
    buffers: set[BufferRef] = set().union(*awake.values())
    faults = {buffer: kind for buffer in buffers if (kind := buffer.fault(now))}
    if not faults:
        return []
    new: list[Finding] = []
    found = [each for graph, own in awake.items() for each in graph.report(own, faults, now, new)]
    _log_all(new)
    return found


def report_fault(finding: Finding) -> None:
    for observer in tuple(observers):
        observer.found(finding, is_fault=True)


class GraphReferences:
    """The buffers that one graph points at. It attaches itself to the graph's record.

    A replay checks them only if `changes` has counted something since their last check, and after
    every `UNCHECKED_REPLAYS`.

    Attributes:
        checked_at: What `changes` had counted at its last check.
        pauses: The sleeps that cover it. While there are any, it is not examined.
    """

    def __init__(self, scope: Scope, record: GraphRecord, traced: TraceResult) -> None:
        self.scope = scope
        self.record = record
        self.nodes = traced.nodes
        self.uses = traced.uses
        # A graph on the CPU checks its own.
        self._outputs = [*map(Output, traced.outputs)] if scope.is_cuda else []
        self._is_pooled = traced.is_pooled
        self._source_of = traced.source_of
        self.pools = traced.pools
        self.borrowed = traced.borrowed
        self.unattributed = traced.unattributed
        self.pauses: set[object] = set()
        self._findings: dict[tuple[BufferRef, FindingKind], Finding] = {}
        self._is_strict = scope.audit is Mode.STRICT
        self._allow_replays(changes.count)
        record.attached[GraphReferences] = self
        record.on_end.insert(0, self._end)  # while its storages are still retained
        record.checks.add(self._before_replay)
        changes.forget_blocks()
        for observer in tuple(observers):
            observer.captured(self)

    def buffers(self) -> list[BufferRef]:
        bindings = self.record.attached.find(Bindings) or ()
        return [*self.uses, *bindings, *self._outputs]

    def displaced(self) -> list[Finding]:
        """Return the findings on resized storages. This is safe in a finaliser."""
        retained = (buffer for buffer in self.uses if isinstance(buffer, Retained))
        keys = [(each, kind) for each in retained if (kind := each.displacement())]
        now = CheckCache({each: each.kept.entry.info.name for each, _ in keys})
        return [self._findings.get(key) or self._finding(*key, now) for key in keys]

    def report(
        self,
        buffers: list[BufferRef],
        faults: dict[BufferRef, FindingKind],
        now: CheckCache,
        new: list[Finding],
    ) -> list[Finding]:
        """Return a finding for each of its faulty ``buffers``. Add to ``new`` the first time."""
        faulty = [buffer for buffer in buffers if buffer in faults]
        replaced = {buffer.old for buffer in faulty if isinstance(buffer, Binding)}
        findings = []
        for buffer in sorted(faulty, key=lambda buffer: buffer.address):
            if buffer not in replaced:
                if (key := (buffer, faults[buffer])) not in self._findings:
                    self._findings[key] = self._finding(*key, now)
                    new.append(self._findings[key])
                findings.append(self._findings[key])
        if any(finding.is_stale for finding in findings):
            self._replays_left, self._is_known_stale = 0, True
        return findings

    def _finding(self, buffer: BufferRef, kind: FindingKind, now: CheckCache) -> Finding:
        is_replaced = isinstance(buffer, Binding)
        kernel, is_certain = self._source_of(buffer.old if isinstance(buffer, Binding) else buffer)
        scope, label, name = self.scope.name, self.record.label, now.describe(buffer)
        message = (
            f"graph {label!r} of {scope!r} {'points' if is_certain else 'seems to point'} at "
            f"{name}, {_REPLACED if is_replaced else _EXPLANATIONS[kind]}. "
            f"The pointer is in {kernel}."
        )
        is_stale = is_replaced or buffer.is_stale(now)
        nbytes = buffer.nbytes
        return Finding(kind, scope, label, kernel, name, nbytes, is_certain, message, is_stale)

    def _before_replay(self) -> None:
        if self._replays_left and self.checked_at == changes.count:
            self._replays_left -= 1
            return
        count, self._replays_left = changes.count, 0
        if self.pauses:
            return
        now = CheckCache() if self._is_strict or self._is_known_stale else changes.blocks()
        has_changed = self.checked_at != count or self._is_known_stale
        if self._is_strict or (self.scope.is_watch and has_changed):
            suspects = [buffer for buffer in self.buffers() if buffer.fault(now)]
        else:  # only a counted call can change the verdict on a binding
            buffers = self.buffers() if has_changed else [*self.uses, *self._outputs]
            suspects = [buffer for buffer in buffers if buffer.is_stale(now)]
        if suspects:
            self._refuse_if_stale(suspects)
        self._allow_replays(count)

    def _allow_replays(self, count: int) -> None:
        self.checked_at, self._replays_left = count, 0 if self._is_strict else UNCHECKED_REPLAYS
        self._is_known_stale = False

    def _refuse_if_stale(self, suspects: list[BufferRef]) -> None:
        now = CheckCache()
        faults = [(buffer, kind) for buffer in suspects if (kind := buffer.fault(now))]
        if not all(map(self._findings.__contains__, faults)):
            examine(live())  # so that a weight update gets one summary, and not one for each graph
        findings = {key[0]: self._findings[key] for key in faults if key in self._findings}
        if self.scope.is_watch:  # the program usually runs without us, and nothing keeps an orphan
            for buffer, finding in findings.items():
                if finding.is_proven and not self._is_pooled(buffer.address):
                    report_fault(finding)
        if stale := [finding for finding in findings.values() if finding.is_stale]:
            first = min(stale, key=lambda finding: finding.buffer)
            report_fault(first)
            more = f" verify() lists {len(stale) - 1} more." if len(stale) > 1 else ""
            raise StaleGraph(f"cannot replay: {first.message}{more}")

    def _end(self) -> None:
        for observer in tuple(observers):
            observer.ended(self)
        self.uses.clear()
        self._findings.clear()
        changes.note_freed_blocks()


def _log_all(findings: list[Finding]) -> None:
    """Log a few findings one by one, and many as one summary for each owner and kind."""
    if len(findings) <= _MOST_LOGGED:
        for finding in findings:
            log(finding)
        return
    alike: dict[object, list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.owner, finding.kind, finding.is_stale), []).append(finding)
    for group in alike.values():
        labels = [*dict.fromkeys(each.graph for each in group)]
        buffers = len({each.buffer for each in group})
        more = f" In all, buffers: {buffers}, graphs: {len(labels)}; verify() lists them."
        log(attrs.evolve(group[0], message=group[0].message + more), labels=labels, buffers=buffers)


def log(finding: Finding, **extent: object) -> None:
    fields: dict[str, Any] = attrs.asdict(finding) | extent
    fields["session"] = fields.pop("owner")
    (events.error if finding.is_stale else events.warning)("audit.finding", **fields)
    for observer in tuple(observers):
        observer.found(finding, is_fault=False)
