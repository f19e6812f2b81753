"""One graph on its way into the ledger, whether graphlife or other code drives the capture."""

import collections
import contextlib
import contextvars
import ctypes
import itertools
import time
from collections.abc import Callable, Iterator
from types import TracebackType

from graphlife.core import collector, events, faults, hooks
from graphlife.core.consensus.manifest import Item, Ranks
from graphlife.core.device import Device, GraphBackend
from graphlife.core.errors import UsageError, summarize
from graphlife.core.graph import Alarm, Graph
from graphlife.core.interrupts import shielded, shielded_enter
from graphlife.core.ledger import Entry, Phase, ResourceInfo, Step, run_once
from graphlife.core.scope import Scope, current_scope

followers: list[Callable[["Capture"], contextlib.AbstractContextManager[object]]] = []
"""What the layers above enter around each capture."""

_foreign_name = contextvars.ContextVar[str | None]("graphlife_foreign_name", default=None)


def prepare(scope: Scope, what: str) -> None:
    """Refuse a capture that cannot start, and get the process ready for one that can."""
    scope.require_idle(f"start {what}")
    scope.raise_if_failed()
    scope.collect_once()


def external_label(scope: Scope) -> str:
    """A label that ranks agree on, however many earlier foreign graphs each has dropped."""
    if (name := _foreign_name.get()) is None:
        labels = (f"foreign/{number}" for number in itertools.count(len(scope.graphs)))
    else:
        numbers = itertools.count(scope.name_counts[name] + 1)
        labels = (f"{name}#{number}" if number > 1 else name for number in numbers)
        scope.name_counts[name] += 1
    return next(label for label in labels if label not in scope.graphs)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Label the foreign graphs that are captured inside ``name``, ``name#2``, and so on."""
    token = _foreign_name.set(name)
    try:
        yield
    finally:
        _foreign_name.reset(token)


def locate(device: Device, what: str, needs: str) -> tuple[Scope | None, "Capture | None"]:
    """Who owns a call that ``what`` makes now, and which graph it goes into."""
    scope = current_scope()
    if not device.is_capturing():
        return scope, None
    if scope is None or scope.capture is None:
        raise UsageError(
            f"{what} is being captured outside any CaptureSession of this thread, so nothing "
            f"would keep {needs} alive. Open one around the capture."
        )
    return scope, scope.capture


class Capture:
    """A running capture. Its collectives join the manifest only if it finishes.

    Attributes:
        on_end: Run when the capture fails, or else when its graph leaves the ledger.
        entry: Its graph's, if it has finished.
        nccl_words: What its NCCL kernels were passed. ``None`` unless the audit has read it.
    """

    def __init__(self, scope: Scope, label: str, backend: GraphBackend) -> None:
        self.graph = Graph(label, scope.name)
        self.scope = scope
        self.backend = backend
        self.on_end: list[Callable[[], object]] = []
        self.entry: Entry | None = None
        self.nccl_arguments: set[int] | None = None
        self._audit: hooks.CaptureAudit
        self._items = [Item(f"graph {label!r}", scope.ranks)]
        self._calls: dict[str, int] = collections.defaultdict(int)
        self._alarms: list[Alarm] = []
        self._fields = {"session": scope.name, "graph": label}
        self._running = contextlib.ExitStack()
        self._began = 0.0
        self._channel_bytes = scope.channel_bytes()

    @property
    def label(self) -> str:
        return self.graph.label

    @property
    def is_running(self) -> bool:
        return self.scope.capture is self

    def note(self, text: str, ranks: Ranks) -> None:
        self._calls[text] += 1
        self._items.append(Item(f"{text} in graph {self.label!r}", ranks))

    def guard(self, word: ctypes.c_uint32, check: Callable[[], None]) -> None:
        """Have each replay call ``check`` first, once ``word`` is set."""
        if all(word is not known for known, _ in self._alarms):
            self._alarms.append((word, check))

    def begin(self) -> None:
        events.info("capture.started", **self._fields)
        self._began = time.monotonic()
        faults.reach("capture.begin")
        with contextlib.ExitStack() as stack:
            stack.enter_context(collector.paused())
            for follow in followers:
                stack.enter_context(follow(self))
            self.backend.begin()
            self.scope.capture = self
            stack.callback(setattr, self.scope, "capture", None)
            self._running = stack.pop_all()
        self._audit = hooks.auditor.follow(self)

    def finish(self) -> Entry:
        try:
            faults.reach("capture.end")
            launch = self.backend.end(self._audit.read)
        except BaseException as error:
            self.discard(error)
            raise
        graph, backend = self.graph, self.backend
        graph._launch, graph._alarms[:], graph._pool = launch, self._alarms, backend.pool
        with self._running:
            self._audit.settle()
            # A channel that the capture opened has an entry of its own.
            opened = self.scope.channel_bytes() - self._channel_bytes
            driver_nbytes = max(0, backend.driver_nbytes - opened)
            nbytes = backend.nbytes + driver_nbytes
            entry = self.entry = Entry(
                ResourceInfo("graph", self.label, nbytes, self.scope.name),
                [Step(Phase.GRAPHS, lambda deadline: backend.reset())],
                retire=lambda: graph._refuse("it was rolled back or closed"),
                subject=graph,
                on_close=self.on_end,
            )
            self.scope.add(entry)
            self.scope.graphs[self.label] = (graph, entry)
            self.scope.manifest += self._items
        events.info(
            "capture.finished",
            seconds=time.monotonic() - self._began,
            driver_nbytes=driver_nbytes,
            collectives=self._calls,
            holds=sorted(graph._held),
            **self._fields,
        )
        return entry

    def discard(self, error: BaseException) -> None:
        """End a failed capture. Trouble with that becomes a note on ``error``."""
        events.info("capture.failed", error=summarize(error), **self._fields)
        self.graph._refuse("its capture failed")
        with self._running, self._audit.abandoning():
            try:
                self.backend.abort()
            except RuntimeError as trouble:
                error.add_note(f"The capture of {self.label!r} could not be undone: {trouble}")
                self.scope.mark_failed(trouble)
        run_once(self.on_end)


class CaptureBlock:
    """The context manager behind `CaptureSession.capture`."""

    def __init__(self, scope: Scope, label: str, pool: object) -> None:
        self._scope = scope
        self._label = label
        self._pool = pool
        self._capture: Capture

    @shielded_enter
    def __enter__(self) -> Graph:
        scope, label = self._scope, self._label
        if label in scope.graphs:
            raise UsageError(f"{scope.name!r} already has a graph {label!r}. Use another label.")
        backend = scope.device.backend(scope, self._pool)
        prepare(scope, f"graph {label!r}")
        scope.wait_for_device()
        capture = Capture(scope, label, backend)
        capture.begin()
        self._capture = capture
        return capture.graph

    @shielded
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._capture.is_running:  # its CaptureSession ended first, and discarded it
            return
        if error is None:
            self._capture.finish()
        else:
            self._capture.discard(error)
