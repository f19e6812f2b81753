"""The audit's part in each capture, commit and release."""

import contextlib
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol, cast

import attrs

from graphlife.audit import changes, cpu, leaks, references
from graphlife.audit.buffers import TraceResult
from graphlife.audit.references import GraphReferences, examine
from graphlife.core import events, keepalive
from graphlife.core.consensus.sequence import Abort
from graphlife.core.device import Device
from graphlife.core.errors import summarize
from graphlife.core.findings import Finding
from graphlife.core.graph import GraphRecord
from graphlife.core.hooks import Hook
from graphlife.core.ledger import Entry
from graphlife.core.scope import Scope
from graphlife.core.settings import Mode

_logged_gaps: set[str] = set()


class _Trace(Protocol):
    def finish(self) -> TraceResult: ...

    def abandon(self) -> TraceResult: ...


class _Tracer(Protocol):
    """The module `graphlife.audit.cuda` or `graphlife.audit.cpu`."""

    Trace: Callable[[Scope, GraphRecord], _Trace]

    def protect_shared_blocks(self, going: Collection[object]) -> Callable[[], None]: ...

    def bytes_in(self, pools: Collection[Any]) -> int: ...


def _tracer(device: Device) -> _Tracer:
    if device.name.type == "cpu":
        return cast(_Tracer, cpu)
    from graphlife.audit import cuda  # the CPU needs none of NVIDIA's packages

    return cast(_Tracer, cuda)


@contextlib.contextmanager
def _logging_errors(scope: Scope, what: str) -> Iterator[None]:
    """Log an error instead of raising it. The audit reads internals, and must not fail a boot."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - logged
        message = f"the audit failed on {what}, and goes on without it: {summarize(error)}"
        events.error("audit.failed", message, session=scope.name, trace=traceback.format_exc())


def _protect(
    scope: Scope, devices: set[Device], going: Collection[object] = ()
) -> Callable[[], None]:
    """Before the graphs ``going`` are reset, return what takes back blocks that others share."""
    what = f"the reset of graphs of {scope.name!r}"
    steps: list[Callable[[], None]] = []
    with _logging_errors(scope, what):
        steps += (_tracer(device).protect_shared_blocks(going) for device in devices)

    def take_all_back() -> None:
        with _logging_errors(scope, what):
            for take_back in steps:
                take_back()

    return take_all_back


class AuditHook(Hook[Scope]):
    """Traces each capture, refuses a commit with a stale graph, and measures rollbacks."""

    def while_open(self, scope: Scope) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if scope.audit is Mode.OFF else changes.patches.applied()

    def capture_started(self, scope: Scope, record: GraphRecord) -> None:
        if scope.audit is not Mode.OFF:
            record.on_end.append(changes.patches.apply())
            with _logging_errors(scope, f"graph {record.label!r}"):
                record.attached[_Trace] = _tracer(scope.device).Trace(scope, record)

    def capture_ended(self, scope: Scope, record: GraphRecord) -> None:
        if _Trace in record.attached:
            with _logging_errors(scope, f"graph {record.label!r}"):
                traced = record.attached.pop(_Trace).finish()
                leaks.remember(scope, record.label, traced.outputs, traced.pools)
                _log(record, traced)
                GraphReferences(scope, record, traced)

    @contextlib.contextmanager
    def around_discard(self, scope: Scope, record: GraphRecord) -> Iterator[None]:
        trace = record.attached.pop(_Trace, None)
        take_back = _protect(scope, {scope.device})
        yield
        take_back()
        if trace is not None:
            with _logging_errors(scope, f"graph {record.label!r}"):
                traced = trace.abandon()
                leaks.remember(scope, record.label, traced.outputs, traced.pools)

    def verify(self, scope: Scope) -> list[Finding]:
        return [*examine(_within(scope)), *leaks.findings(scope)]

    def before_commit(self, scope: Scope, graphs: list[GraphRecord]) -> None:
        """Examine the graphs. Only its own can refuse the commit; others refuse their replays."""
        fatal = None
        with _logging_errors(scope, f"the commit of {scope.name!r}"):
            if scope.parent is None:
                _examine_others()
            findings = examine(references.of(graphs))
            if not any(outer.is_disposable for outer in scope.lineage()):
                fatal = next((each for each in findings if each.is_stale), None)
        if fatal is not None:
            references.report_fault(fatal)
            rank = scope.store_group.rank
            raise scope.aborted(Abort(scope.path, rank, f"on rank {rank}, {fatal.message}"))

    @contextlib.contextmanager
    def around_release(
        self, scopes: Sequence[Scope], entries: list[Entry], undone_since: int | None
    ) -> Iterator[Callable[[], None]]:
        scope = scopes[0]
        what = f"the release of {scope.name!r}"
        devices = {device for outer in scopes for device in outer.devices}
        going = {entry.subject for entry in entries if isinstance(entry.subject, GraphRecord)}
        measure: Callable[[], None] | None = None
        with _logging_errors(scope, what):
            made = leaks.take(scopes, undone_since or -1)
            if undone_since is not None and (made or scope.audit is not Mode.OFF):
                measure = _measurement(scope, devices, made + _workspaces(scope, entries))
        yield _protect(scope, devices, going)
        if measure is not None:
            with _logging_errors(scope, what):
                measure()
                _examine_others()


def _log(record: GraphRecord, traced: TraceResult) -> None:
    fields = {"session": record.owner, "graph": record.label}
    for gap in sorted(traced.gaps - _logged_gaps):
        _logged_gaps.add(gap)
        message = f"the audit sees only part of what graphs point at: {gap}."
        events.warning("audit.narrowed", message, reason=gap, **fields)
    counts = {"nodes": traced.nodes, "buffers": len(traced.uses)}
    events.info("audit.finished", **counts, unattributed=traced.unattributed, **fields)


def _examine_others() -> None:
    """Log what a session has done to older graphs, and have each checked at its next replay."""
    changes.note_freed_blocks()
    if changes.take_changed_tensors():
        examine(references.live())


def _within(scope: Scope) -> list[GraphReferences]:
    return references.of(record for inner in scope.tree() for record in inner.live_graphs())


def _workspaces(scope: Scope, entries: list[Entry]) -> list[leaks.CaptureOutputs]:
    going = {entry for entry in entries if entry.info.kind == keepalive.WORKSPACE}
    retained = keepalive.retained_storages() if going else ()
    refs = [kept.seen for kept in retained if kept.entry in going]
    return [leaks.outputs_of(scope, "", refs, set())] if refs else []


def _measurement(
    scope: Scope, devices: set[Device], undone: list[leaks.CaptureOutputs]
) -> Callable[[], None]:
    """Return what logs, after a rollback, how much came back and what did not."""
    before = sum(device.reserved_bytes() for device in devices)

    def measure() -> None:
        leaks.discard(undone)
        leaked = [finding for made in undone for finding in made.findings()]
        pools = {pool for made in undone for pool in made.pools}
        if pools:
            pools.difference_update(*(other.pools for other in references.live()))
        events.info(
            "rollback.measured",
            session=scope.name,
            returned=max(0, before - sum(device.reserved_bytes() for device in devices)),
            kept=max(_tracer(device).bytes_in(pools) for device in devices),
            leaked=sum(finding.nbytes for finding in leaked),
        )
        if leaked:
            largest = max(leaked, key=lambda finding: finding.nbytes)
            rest = sum(finding.nbytes for finding in leaked) - largest.nbytes
            more = f" {len(leaked) - 1} more tensors ({rest} bytes) also leaked." if rest else ""
            references.log(attrs.evolve(largest, message=largest.message + more))

    return measure
