"""What each live graph points at, and the findings when that memory is not as it was."""

from collections.abc import Iterable
from typing import Protocol

import attrs

from graphlife.audit.buffers import BufferRef, CheckCache, Retained, TraceResult
from graphlife.core import events
from graphlife.core.errors import StaleGraph
from graphlife.core.findings import Finding, FindingKind
from graphlife.core.graph import GraphRecord, live_graphs
from graphlife.core.scope import Scope
from graphlife.core.settings import Mode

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


class Observer(Protocol):
    def captured(self, graph: "GraphReferences") -> None: ...

    def found(self, finding: Finding, *, is_fault: bool) -> None: ...

    def ended(self, graph: "GraphReferences") -> None: ...


observers: list[Observer] = []
disarmed: set["GraphReferences"] = set()
"""The watched graphs whose next replay is not checked."""


def live() -> list["GraphReferences"]:
    return of(live_graphs())


def of(records: Iterable[GraphRecord]) -> list["GraphReferences"]:
    """Return the references of those of these graphs that were audited."""
    return [found for record in records if (found := record.attached.find(GraphReferences))]


def is_dangling(finding: Finding) -> bool:
    return finding.kind in ("freed", "moved")


def is_fatal(finding: Finding) -> bool:
    return is_dangling(finding) and finding.is_proven


def examine(graphs: Iterable["GraphReferences"]) -> list[Finding]:
    """Return these graphs' findings, log the new ones, and guard each with a dangling pointer."""
    graphs, now = [each for each in graphs if not each.pauses], CheckCache()
    buffers: set[BufferRef] = set().union(*(graph.uses for graph in graphs))
    faults = {buffer: kind for buffer in buffers if (kind := buffer.fault(now))}
    if not faults:
        return []
    return [finding for graph in graphs for finding in graph.report(faults, now)]


def report_fault(finding: Finding) -> None:
    for observer in tuple(observers):
        observer.found(finding, is_fault=True)


class GraphReferences:
    """The buffers that one graph points at. It attaches itself to the graph's record.

    Attributes:
        is_armed: Whether its next replay is checked.
        pauses: The sleeps that cover it. While there are any, it is not examined.
    """

    def __init__(self, scope: Scope, record: GraphRecord, traced: TraceResult) -> None:
        self.scope = scope
        self.record = record
        self.nodes = traced.nodes
        self.uses = traced.uses
        self._is_pooled = traced.is_pooled
        self._source_of = traced.source_of
        self.pools = traced.pools
        self.borrowed = traced.borrowed
        self.unattributed = traced.unattributed
        self.is_armed = False
        self.pauses: set[object] = set()
        self._is_strict = self.scope.audit is Mode.STRICT
        self._findings: dict[tuple[BufferRef, FindingKind], Finding] = {}
        record.attached[GraphReferences] = self
        record.on_end.insert(0, self._end)  # while its storages are still retained
        if self._is_strict:
            self.check_next_replay()
        for observer in tuple(observers):
            observer.captured(self)

    def check_next_replay(self) -> None:
        if not self.is_armed:
            self.is_armed = True
            self.record.checks.add(self._before_replay)

    def displaced(self) -> list[Finding]:
        """Return the findings on resized storages. This is safe in a finaliser."""
        retained = (buffer for buffer in self.uses if isinstance(buffer, Retained))
        now = CheckCache(is_brief=True)
        keys = ((each, kind) for each in retained if (kind := each.displacement()))
        return [self._findings.get(key) or self._finding(*key, now) for key in keys]

    def report(self, faults: dict[BufferRef, FindingKind], now: CheckCache) -> list[Finding]:
        findings = []
        for buffer in sorted(self.uses & faults.keys(), key=lambda buffer: buffer.address):
            key = buffer, faults[buffer]
            if key not in self._findings:
                self._findings[key] = self._finding(*key, now)
                log(self._findings[key])
            findings.append(self._findings[key])
        if any(map(is_fatal, findings)):
            self.check_next_replay()
        return findings

    def _finding(self, buffer: BufferRef, kind: FindingKind, now: CheckCache) -> Finding:
        (kernel, is_certain), name = self._source_of(buffer), buffer.describe(now)
        scope, label = self.scope.name, self.record.label
        message = (
            f"graph {label!r} of {scope!r} {'points' if is_certain else 'seems to point'} at "
            f"{name}, {_EXPLANATIONS[kind]}. The pointer is in {kernel}."
        )
        is_stale = is_certain and kind != "orphaned"
        return Finding(
            kind, scope, label, kernel, name, buffer.nbytes, is_certain, message, is_stale
        )

    def _before_replay(self) -> None:
        findings = examine([self])
        is_watched, current = self.scope.is_watch, set(findings)
        for (buffer, _), finding in self._findings.items() if findings else ():
            # A watched program usually runs without us, and then nothing keeps an orphan.
            needs_us = is_watched and finding.is_proven and not self._is_pooled(buffer.address)
            if finding in current and (is_fatal(finding) or needs_us):
                report_fault(finding)
        if self._is_strict or not is_watched:
            for finding in filter(is_dangling if self._is_strict else is_fatal, findings):
                raise StaleGraph(f"cannot replay: {finding.message}")
        if not self._is_strict:
            self.is_armed = False
            self.record.checks.remove(self._before_replay)
            if is_watched and self.record.is_live:
                disarmed.add(self)

    def _end(self) -> None:
        disarmed.discard(self)
        for observer in tuple(observers):
            observer.ended(self)
        self.uses.clear()


def log(finding: Finding) -> None:
    fields = attrs.asdict(finding)
    fields["session"] = fields.pop("owner")
    (events.error if is_fatal(finding) else events.warning)("audit.finding", **fields)
    for observer in tuple(observers):
        observer.found(finding, is_fault=False)
