"""The audit's part in each capture, commit and release."""

import contextlib
import functools
import importlib
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol, cast

import attrs
import torch

from graphlife.audit import leaks, references
from graphlife.audit.buffers import TraceResult
from graphlife.audit.references import GraphReferences, examine
from graphlife.core import events, keepalive
from graphlife.core.capture import Capture
from graphlife.core.device import Device
from graphlife.core.errors import summarize
from graphlife.core.findings import Finding
from graphlife.core.hooks import SleepState
from graphlife.core.ledger import Entry
from graphlife.core.scope import Scope
from graphlife.core.settings import Mode

_logged_gaps: set[str] = set()


class _Trace(Protocol):
    def read(self) -> None: ...

    def settle(self) -> TraceResult: ...

    def abandon(self) -> TraceResult: ...


class _Tracer(Protocol):
    """The module `graphlife.audit.cuda` or `graphlife.audit.cpu`."""

    Trace: Callable[[Capture], _Trace]
    SleepState: Callable[[Sequence[Scope]], SleepState]

    def guard(self, survivors: list[GraphReferences]) -> Callable[[], None]: ...

    def bytes_in(self, pools: Collection[Any]) -> int: ...

    def losses(self, scope: Scope) -> list[Finding]: ...


def _tracer(device: Device) -> _Tracer:
    return _tracer_for(device.name)


@functools.cache
def _tracer_for(name: torch.device) -> _Tracer:
    # Imported on first use, so that the CPU device needs none of NVIDIA's packages.
    return cast(_Tracer, importlib.import_module(f"graphlife.audit.{name.type}"))


@contextlib.contextmanager
def _harmless(scope: Scope, what: str) -> Iterator[None]:
    """The audit leans on internals of torch and the driver, and must never be why a boot fails."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - logged
        message = f"the audit failed on {what}, and goes on without it: {summarize(error)}"
        events.error("audit.failed", message, session=scope.name, trace=traceback.format_exc())


def _guard(
    scope: Scope, devices: set[Device], survivors: list[GraphReferences]
) -> Callable[[], None]:
    """Call it before graphs are reset, and its result right after."""
    what = f"the reset of graphs of {scope.name!r}"
    rescues: list[Callable[[], None]] = []
    with _harmless(scope, what):
        rescues += (_tracer(device).guard(survivors) for device in devices if survivors)

    def rescue_all() -> None:
        with _harmless(scope, what):
            for rescue in rescues:
                rescue()

    return rescue_all


class _CaptureAudit:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._trace: _Trace | None = None
        if capture.scope.audit is not Mode.OFF:
            with self._harmless():
                self._trace = _tracer(capture.scope.device).Trace(capture)

    def read(self) -> None:
        if self._trace is not None:
            with self._harmless():
                self._trace.read()

    def settle(self) -> None:
        trace, self._trace = self._trace, None
        if trace is not None:
            with self._harmless():
                traced = trace.settle()
                del trace  # it holds every tensor
                self._remember(traced)
                self._log(traced)
                GraphReferences(self._capture, traced)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        trace, self._trace = self._trace, None
        scope = self._capture.scope
        rescue = _guard(scope, {scope.device}, references.live())
        yield
        rescue()
        if trace is not None:
            with self._harmless():
                self._remember(trace.abandon())

    def _harmless(self) -> contextlib.AbstractContextManager[None]:
        return _harmless(self._capture.scope, f"graph {self._capture.label!r}")

    def _remember(self, traced: TraceResult) -> None:
        scope, label = self._capture.scope, self._capture.label
        if not scope.is_watch:  # which never rolls back
            leaks.remember(leaks.made_by(scope, label, traced.outputs, traced.pools))

    def _log(self, traced: TraceResult) -> None:
        fields = {"session": self._capture.scope.name, "graph": self._capture.label}
        for gap in sorted(traced.gaps - _logged_gaps):
            _logged_gaps.add(gap)
            message = f"the audit sees only part of what graphs point at: {gap}."
            events.warning("audit.narrowed", message, reason=gap, **fields)
        events.info(
            "audit.finished",
            nodes=traced.nodes,
            buffers=len(traced.uses),
            unattributed=traced.unattributed,
            **fields,
        )


class Auditor:
    def follow(self, capture: Capture) -> _CaptureAudit:
        return _CaptureAudit(capture)

    def verify(self, scope: Scope) -> list[Finding]:
        losses = (loss for inner in scope.tree() for loss in _tracer(inner.device).losses(inner))
        return [*examine(_within(scope)), *leaks.findings(scope), *losses]

    def veto(self, scope: Scope) -> Finding | None:
        """The outermost commit looks at all graphs, but is refused only for its own."""
        with _harmless(scope, f"the commit of {scope.name!r}"):
            is_kept = not any(outer.is_disposable for outer in scope.lineage())
            if examine(_within(scope) if scope.parent else references.live()) and is_kept:
                for finding in filter(references.is_fatal, examine(_within(scope))):
                    references.blame(finding)
                    return finding
        return None

    def slumber(self, scopes: Sequence[Scope]) -> SleepState:
        # Only a GPU's memory can be paused, and one slumber serves all GPUs.
        sleepers = [scope for scope in scopes if scope.device.name.type == "cuda"] or scopes
        return _tracer(sleepers[0].device).SleepState(sleepers)

    @contextlib.contextmanager
    def releasing(
        self, scopes: Sequence[Scope], entries: list[Entry], undone_since: int | None
    ) -> Iterator[Callable[[], None]]:
        scope = scopes[0]
        what = f"the release of {scope.name!r}"
        devices = {inner.device for outer in scopes for inner in outer.tree()}
        going = {id(entry.subject) for entry in entries}
        survivors = [other for other in references.live() if id(other.graph) not in going]
        measure: Callable[[], None] | None = None
        with _harmless(scope, what):
            made = leaks.take(scopes, undone_since or -1)
            if undone_since is not None and (made or scope.audit is not Mode.OFF):
                measure = _measurement(scope, devices, made + _workspaces(scope, entries))
        yield _guard(scope, devices, survivors)
        if measure is not None:
            with _harmless(scope, what):
                measure()
                examine(references.live())


def _within(scope: Scope) -> list[GraphReferences]:
    graphs = (graph for inner in scope.tree() for graph, _ in list(inner.graphs.values()))
    return [found for graph in graphs if (found := references.of(graph))]


def _workspaces(scope: Scope, entries: list[Entry]) -> list[leaks.CaptureOutputs]:
    going = {entry for entry in entries if entry.info.kind == keepalive.WORKSPACE}
    sightings = [hold.seen for hold in keepalive.retained_storages() if hold.entry in going]
    return [leaks.made_by(scope, "", sightings, set())] if sightings else []


def _measurement(
    scope: Scope, devices: set[Device], undone: list[leaks.CaptureOutputs]
) -> Callable[[], None]:
    """Returns what reports, after a rollback, how much came back and what did not."""
    before = sum(device.reserved_bytes() for device in devices)

    def measure() -> None:
        leaks.discard(undone)
        leaks = [finding for made in undone for finding in made.findings()]
        pools = {pool for made in undone for pool in made.pools}
        pools.difference_update(*(other.pools for other in references.live()))
        events.info(
            "rollback.measured",
            session=scope.name,
            returned=max(0, before - sum(device.reserved_bytes() for device in devices)),
            kept=max(_tracer(device).bytes_in(pools) for device in devices),
            leaked=sum(finding.nbytes for finding in leaks),
        )
        if leaks:
            largest = max(leaks, key=lambda finding: finding.nbytes)
            rest = sum(finding.nbytes for finding in leaks) - largest.nbytes
            more = f" So it is with {len(leaks) - 1} more, of {rest} bytes." if rest else ""
            references.log(attrs.evolve(largest, message=largest.message + more))

    return measure
