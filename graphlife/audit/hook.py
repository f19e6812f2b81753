"""The audit's part in each capture, commit and release."""

import contextlib
import functools
import importlib
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Protocol, cast

import attrs
import torch

from graphlife.audit import footprint, leftovers
from graphlife.audit.footprint import Footprint, examine
from graphlife.audit.targets import Traced
from graphlife.core import events
from graphlife.core.auditing import Finding, Mode, Slumber
from graphlife.core.capture import Capture
from graphlife.core.device import Device
from graphlife.core.errors import summarize
from graphlife.core.ledger import Entry
from graphlife.core.owner import Owner
from graphlife.resources import holds

_logged_gaps: set[str] = set()


class _Trace(Protocol):
    def read(self) -> None: ...

    def settle(self) -> Traced: ...

    def abandon(self) -> Traced: ...


class _Tracer(Protocol):
    """The module `graphlife.audit.cuda` or `graphlife.audit.cpu`."""

    Trace: Callable[[Capture], _Trace]
    Slumber: Callable[[Sequence[Owner]], Slumber]

    def guard(self, survivors: list[Footprint]) -> Callable[[], None]: ...

    def bytes_in(self, pools: Collection[Any]) -> int: ...

    def losses(self, owner: Owner) -> list[Finding]: ...


def _tracer(device: Device) -> _Tracer:
    return _tracer_for(device.name)


@functools.cache
def _tracer_for(name: torch.device) -> _Tracer:
    # Imported on first use, so that the CPU device needs none of NVIDIA's packages.
    return cast(_Tracer, importlib.import_module(f"graphlife.audit.{name.type}"))


@contextlib.contextmanager
def _harmless(owner: Owner, what: str) -> Iterator[None]:
    """The audit leans on internals of torch and the driver, and must never be why a boot fails."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - logged
        message = f"the audit failed on {what}, and goes on without it: {summarize(error)}"
        events.error("audit.failed", message, session=owner.name, trace=traceback.format_exc())


def _guard(owner: Owner, devices: set[Device], survivors: list[Footprint]) -> Callable[[], None]:
    """Call it before graphs are reset, and its result right after."""
    what = f"the reset of graphs of {owner.name!r}"
    rescues: list[Callable[[], None]] = []
    with _harmless(owner, what):
        rescues += (_tracer(device).guard(survivors) for device in devices if survivors)

    def rescue_all() -> None:
        with _harmless(owner, what):
            for rescue in rescues:
                rescue()

    return rescue_all


class _CaptureAudit:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._trace: _Trace | None = None
        if capture.owner.audit is not Mode.OFF:
            with self._harmless():
                self._trace = _tracer(capture.owner.device).Trace(capture)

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
                Footprint(self._capture, traced)

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        trace, self._trace = self._trace, None
        owner = self._capture.owner
        rescue = _guard(owner, {owner.device}, footprint.live())
        yield
        rescue()
        if trace is not None:
            with self._harmless():
                self._remember(trace.abandon())

    def _harmless(self) -> contextlib.AbstractContextManager[None]:
        return _harmless(self._capture.owner, f"graph {self._capture.label!r}")

    def _remember(self, traced: Traced) -> None:
        owner, label = self._capture.owner, self._capture.label
        if not owner.is_watch:  # which never rolls back
            leftovers.remember(leftovers.made_by(owner, label, traced.outputs, traced.pools))

    def _log(self, traced: Traced) -> None:
        fields = {"session": self._capture.owner.name, "graph": self._capture.label}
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

    def verify(self, owner: Owner) -> list[Finding]:
        losses = (loss for inner in owner.tree() for loss in _tracer(inner.device).losses(inner))
        return [*examine(_within(owner)), *leftovers.findings(owner), *losses]

    def veto(self, owner: Owner) -> Finding | None:
        """The outermost commit looks at all graphs, but is refused only for its own."""
        with _harmless(owner, f"the commit of {owner.name!r}"):
            is_kept = not any(outer.is_disposable for outer in owner.lineage())
            if examine(_within(owner) if owner.parent else footprint.live()) and is_kept:
                for finding in filter(footprint.is_fatal, examine(_within(owner))):
                    footprint.blame(finding)
                    return finding
        return None

    def slumber(self, owners: Sequence[Owner]) -> Slumber:
        # Only a GPU's memory can be paused, and one slumber serves all GPUs.
        sleepers = [owner for owner in owners if owner.device.name.type == "cuda"] or owners
        return _tracer(sleepers[0].device).Slumber(sleepers)

    @contextlib.contextmanager
    def releasing(
        self, owners: Sequence[Owner], entries: list[Entry], undone_since: int | None
    ) -> Iterator[Callable[[], None]]:
        owner = owners[0]
        what = f"the release of {owner.name!r}"
        devices = {inner.device for outer in owners for inner in outer.tree()}
        going = {id(entry.subject) for entry in entries}
        survivors = [other for other in footprint.live() if id(other.graph) not in going]
        measure: Callable[[], None] | None = None
        with _harmless(owner, what):
            made = leftovers.take(owners, undone_since or -1)
            if undone_since is not None and (made or owner.audit is not Mode.OFF):
                measure = _measurement(owner, devices, made + _workspaces(owner, entries))
        yield _guard(owner, devices, survivors)
        if measure is not None:
            with _harmless(owner, what):
                measure()
                examine(footprint.live())


def _within(owner: Owner) -> list[Footprint]:
    graphs = (graph for inner in owner.tree() for graph, _ in list(inner.graphs.values()))
    return [found for graph in graphs if (found := footprint.of(graph))]


def _workspaces(owner: Owner, entries: list[Entry]) -> list[leftovers.Made]:
    going = {entry for entry in entries if entry.info.kind == holds.WORKSPACE}
    sightings = [hold.seen for hold in holds.storage_holds() if hold.entry in going]
    return [leftovers.made_by(owner, "", sightings, set())] if sightings else []


def _measurement(
    owner: Owner, devices: set[Device], undone: list[leftovers.Made]
) -> Callable[[], None]:
    """Returns what reports, after a rollback, how much came back and what did not."""
    before = sum(device.reserved_bytes() for device in devices)

    def measure() -> None:
        leftovers.discard(undone)
        leaks = [finding for made in undone for finding in made.findings()]
        pools = {pool for made in undone for pool in made.pools}
        pools.difference_update(*(other.pools for other in footprint.live()))
        events.info(
            "rollback.measured",
            session=owner.name,
            returned=max(0, before - sum(device.reserved_bytes() for device in devices)),
            kept=max(_tracer(device).bytes_in(pools) for device in devices),
            leaked=sum(finding.nbytes for finding in leaks),
        )
        if leaks:
            largest = max(leaks, key=lambda finding: finding.nbytes)
            rest = sum(finding.nbytes for finding in leaks) - largest.nbytes
            more = f" So it is with {len(leaks) - 1} more, of {rest} bytes." if rest else ""
            footprint.log(attrs.evolve(largest, message=largest.message + more))

    return measure
