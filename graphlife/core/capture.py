"""One capture: `prepare`, `begin`, the graph's work, and then `finish` or `discard`.

`CaptureBlock` makes these calls for `CaptureSession.capture`. For an external graph, which other
code captures, the device's patches make them.
"""

import collections
import contextlib
import contextvars
import functools
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

from graphlife.core import collector, events, faults
from graphlife.core.consensus.manifest import Item
from graphlife.core.device import Device, GraphBackend
from graphlife.core.errors import UsageError, summarize
from graphlife.core.graph import Graph, GraphRecord
from graphlife.core.interrupts import shielded, shielded_enter
from graphlife.core.ledger import Entry, Phase, ResourceInfo, Step, run_once
from graphlife.core.scope import Scope, current_scope


class _Naming:
    """One ``with`` block of `naming`."""

    def __init__(self, name: str) -> None:
        self.name = name


_naming = contextvars.ContextVar[_Naming | None]("graphlife_naming", default=None)


class _Running(NamedTuple):
    """What `begin` leaves on the record for `finish` or `discard`."""

    hooks: contextlib.ExitStack
    start_time: float
    channel_bytes: int


class CaptureBlock:
    def __init__(self, scope: Scope, label: str, pool: object) -> None:
        self._scope = scope
        self._label = label
        self._pool = pool
        self._record: GraphRecord

    @shielded_enter
    def __enter__(self) -> Graph:
        scope, label = self._scope, self._label
        if label in scope.graphs or (label in scope.reserved_labels and not scope.is_attempting):
            raise UsageError(f"{scope.name!r} already has a graph {label!r}. Use another label.")
        name = f"graph {label!r} of {scope.name!r}"
        backend = scope.device.new_graph(name, self._pool, scope.serial, scope.timeout)
        prepare(scope, f"graph {label!r}")
        scope.wait_for_device()
        self._record = begin(scope, label, backend)
        return self._record.graph

    @shielded
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._scope.capture is not self._record:  # its session ended first, and discarded it
            return
        if error is None:
            finish(self._scope, self._record)
        else:
            discard(self._scope, self._record, error)


def prepare(scope: Scope, what: str) -> None:
    """Raise if a capture cannot start now. Otherwise collect garbage ahead of it."""
    scope.require_idle(f"start {what}")
    scope.raise_if_failed()
    scope.collect_garbage_once()


def begin(scope: Scope, label: str, backend: GraphBackend) -> GraphRecord:
    """Enter the hooks and start to capture. If this raises, nothing is left to undo."""
    record = GraphRecord(label, scope.name, backend)
    events.info("capture.started", session=scope.name, graph=label)
    start = time.monotonic(), scope.channel_bytes
    faults.reach("capture.begin")
    with contextlib.ExitStack() as stack:
        stack.enter_context(collector.paused())
        for hook in scope.hooks:
            stack.enter_context(hook.around_capture(scope, record))
        backend.begin()
        scope.capture = record
        stack.callback(setattr, scope, "capture", None)
        record.attached[_Running] = _Running(stack.pop_all(), *start)
    for hook in scope.hooks:
        hook.capture_started(scope, record)
    return record


def finish(scope: Scope, record: GraphRecord) -> Entry:
    """End the capture and add the graph to the ledger and the manifest. Discard it on error."""
    backend = record.backend
    try:
        faults.reach("capture.end")
        record.allow_replays(backend.end())
    except BaseException as error:
        discard(scope, record, error)
        raise
    running: _Running = record.attached.pop(_Running)
    with running.hooks:
        for hook in scope.hooks:
            hook.capture_ended(scope, record)
        # Do not count channels that the capture opened: they have entries of their own.
        opened = scope.channel_bytes - running.channel_bytes
        driver_nbytes = max(0, backend.driver_nbytes - opened)
        entry = Entry(
            ResourceInfo("graph", record.label, backend.nbytes + driver_nbytes, scope.name),
            [Step(Phase.GRAPHS, lambda deadline: backend.reset())],
            retire=functools.partial(record.refuse_replays, "it was rolled back or closed"),
            subject=record,
            on_close=record.on_end,
        )
        scope.add(entry)
        record.set_entry(entry)
        scope.graphs[record.label] = record
        scope.graph_count += 1
        if not scope.is_watch:  # which never votes
            scope.manifest.extend(items := _items(scope, record))
            record.groups = tuple({item.ranks for item in items[1:]})
    record.on_end.append(record.attached.clear)
    events.info(
        "capture.finished",
        seconds=time.monotonic() - running.start_time,
        driver_nbytes=driver_nbytes,
        collectives=collections.Counter(call.text for call in record.collectives),
        holds=sorted(record.held),
        session=scope.name,
        graph=record.label,
    )
    record.collectives.clear()
    record.torch_calls.clear()
    collector.collect_if_nearly_due()
    return entry


def _items(scope: Scope, record: GraphRecord) -> list[Item]:
    """Return the graph's part of the manifest: itself, and then its collectives in order."""
    name = f"graph {record.label!r}"
    calls = sorted([*record.torch_calls, *enumerate(record.collectives)], key=lambda call: call[0])
    return [Item(name, scope.ranks), *(Item(f"{c.text} in {name}", c.ranks) for _, c in calls)]


def discard(scope: Scope, record: GraphRecord, error: BaseException) -> None:
    """End a capture that failed with ``error``. A failure of the clean-up becomes a note on it."""
    events.info("capture.failed", error=summarize(error), session=scope.name, graph=record.label)
    record.refuse_replays("its capture failed")
    running: _Running = record.attached.pop(_Running)
    with running.hooks, contextlib.ExitStack() as stack:
        for hook in scope.hooks:
            stack.enter_context(hook.around_discard(scope, record))
        try:
            record.backend.abort()
        except RuntimeError as failure:
            error.add_note(f"The capture of {record.label!r} could not be undone: {failure}")
            scope.mark_failed(failure)
    run_once(record.on_end)
    record.attached.clear()


def locate(device: Device, what: str, resource: str) -> tuple[Scope | None, GraphRecord | None]:
    """Return the scope in which ``what`` is called now, and the graph that captures the call."""
    scope = current_scope()
    if not device.is_capturing():
        return scope, None
    if scope is None or scope.capture is None:
        raise UsageError(
            f"{what} is being captured outside any CaptureSession of this thread, so nothing "
            f"would keep {resource} alive. Open one around the capture."
        )
    return scope, scope.capture


def external_label(scope: Scope) -> str:
    """Return a label that ranks agree on, however many earlier external graphs each has dropped."""
    if (block := _naming.get()) is None:
        labels = (f"foreign/{number}" for number in itertools.count(scope.graph_count))
    else:
        name = block.name
        numbers = itertools.count(scope.name_counts[name] + 1)
        labels = (f"{name}#{number}" if number > 1 else name for number in numbers)
        scope.name_counts[name] += 1
    return next(label for label in labels if label not in scope.graphs)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Label the external graphs captured in this block ``name``, ``name#2``, and so on.

    They are the pieces of one step.
    """
    token = _naming.set(_Naming(name))
    try:
        yield
    finally:
        _naming.reset(token)


def without_number(name: str) -> str:
    """Return ``name`` without the ``#2`` that tells a repeat, or a later piece, from the first."""
    return name.partition("#")[0]


def naming_of(label: str) -> object:
    """Return what is the same for all pieces of a step, or None if no `naming` gave ``label``."""
    block = _naming.get()
    return block if block is not None and block.name == without_number(label) else None
