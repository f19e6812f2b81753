"""One graph: the record that graphlife keeps of it, and the handle that its user replays."""

import ctypes
import functools
from collections.abc import Callable, Collection
from typing import NoReturn, Protocol, TypeVar

from graphlife.core import ledger
from graphlife.core.attachments import Attachments
from graphlife.core.consensus.manifest import Item, Ranks
from graphlife.core.device import GraphBackend
from graphlife.core.errors import StaleGraph, UsageError

_T = TypeVar("_T")
_Check = Callable[[], None]
_ALWAYS = ctypes.c_uint32(1)

_live: dict["GraphRecord", None] = {}


class ReplayChecks:
    """The checks before each replay of a graph, whoever launches it. A check refuses by raising.

    Each check has a flag, and runs only while that is set. A kernel can set a flag in host memory,
    so a healthy replay reads one word for each check and makes no CUDA call.
    """

    __slots__ = ("_flags", "_pairs")

    def __init__(self) -> None:
        self._flags: dict[_Check, ctypes.c_uint32] = {}
        self._pairs: tuple[tuple[_Check, ctypes.c_uint32], ...] = ()

    def run(self, *_: object) -> None:
        """Run the checks that are due. Arguments are ignored, so this can be a hook of torch's."""
        for check, flag in self._pairs:
            if flag.value:
                check()

    def add(self, check: _Check, flag: ctypes.c_uint32 = _ALWAYS, *, first: bool = False) -> None:
        """Add ``check``, unless it is there already."""
        self._set({check: flag} | self._flags if first else self._flags | {check: flag})

    def remove(self, check: _Check) -> None:
        self._set({other: flag for other, flag in self._flags.items() if other != check})

    def replace_all(self, check: _Check) -> None:
        self._set({check: _ALWAYS})

    def _set(self, flags: dict[_Check, ctypes.c_uint32]) -> None:
        self._flags, self._pairs = flags, tuple(flags.items())


class LaunchObserver(Protocol):
    """Told of each launch whose checks have passed. Both methods can be hooks of torch's."""

    def before(self, *_: object) -> None: ...

    def after(self, *_: object) -> None:
        """Run once the launch is queued, or has failed."""


class Graph:
    """A captured graph, which replays for as long as everything that it points at is alive.

    It comes from `CaptureSession.capture` or `CaptureSession.graphs`.
    """

    __slots__ = ("__weakref__", "_checks", "_label", "_launch", "_session")

    def __init__(self, label: str, session: str) -> None:
        self._label = label
        self._session = session
        self._checks = ReplayChecks()
        self._launch: Callable[[], None] = _refusal(label, session, "its capture has not finished")

    @property
    def label(self) -> str:
        return self._label

    def replay(self) -> None:
        """Run the graph on the current stream.

        Raises:
            StaleGraph: It is suspended, or was rolled back, closed or dropped.
            ChannelBroken: An earlier collective on one of its channels gave up.
        """
        self._checks.run()
        self._launch()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError(
            f"cannot copy or pickle graph {self._label!r} of {self._session!r}, which works on "
            "the memory that it captured. Share this object, or capture another graph."
        )

    def __repr__(self) -> str:
        return f"<Graph {self._label!r} of {self._session!r}>"


class GraphRecord:
    """All that graphlife knows of one graph, own or external, from its capture to its release.

    Attributes:
        entry: Its line in the ledger. It is None until the capture has succeeded.
        on_end: Run when the capture fails, or else when the graph leaves the ledger.
        held: The serials of the ledger entries that it points at, for the log.
        collectives: Its calls of graphlife's communicators, until they join the scope's manifest.
        torch_calls: The same for torch's, each with the number of ``collectives`` before it.
        groups: The ranks of each group in those calls.
        attached: The hooks' own data about this graph. It is dropped after ``on_end`` has run.
    """

    def __init__(self, label: str, session: str, backend: GraphBackend) -> None:
        self.label = label
        self.owner = session
        self.backend = backend
        self.graph = Graph(label, session)
        self.checks = self.graph._checks
        self.entry: ledger.Entry | None = None
        self.on_end: list[Callable[[], object]] = []
        self.held: set[int] = set()
        self.collectives: list[Item] = []
        self.torch_calls: list[tuple[int, Item]] = []
        self.groups: Collection[Ranks] = ()
        self.can_replay = False
        self.observer: LaunchObserver | None = None
        self.attached = Attachments()

    def __str__(self) -> str:
        return f"graph {self.label!r} of {self.owner!r}"

    @property
    def is_live(self) -> bool:
        return self.entry is not None and self.entry.is_live

    def set_entry(self, entry: ledger.Entry) -> None:
        """List it in `live_graphs` until ``entry``, which runs ``on_end``, is closed."""
        self.entry, _live[self] = entry, None
        self.on_end.insert(0, self._unlist)

    def _unlist(self) -> None:
        del _live[self]

    def allow_replays(self, launch: Callable[[], None]) -> None:
        self.graph._launch, self.can_replay = launch, True

    def observe_launches(self, observer: LaunchObserver) -> None:
        """Call it before the graph is live. The hooks on an external graph then call it."""
        self.observer = observer
        if not self.backend.is_external:
            self.graph._launch = functools.partial(launch_observed, observer, self.graph._launch)

    def refuse_replays(self, why: str) -> None:
        """Make every replay from now on raise `StaleGraph`."""
        refuse = self.graph._launch = _refusal(self.label, self.owner, why)
        self.checks.replace_all(refuse)
        self.can_replay = False


def launch_observed(observer: LaunchObserver | None, launch: Callable[[], _T]) -> _T:
    if observer is None:
        return launch()
    observer.before()
    try:
        return launch()
    finally:
        observer.after()


def live_graphs() -> list[GraphRecord]:
    """Return the record of every graph in this process's ledger, oldest first."""
    return list(_live.copy())  # a finaliser may end one at any time


def count_live_graphs() -> int:
    return len(_live)


def _refusal(label: str, session: str, why: str) -> Callable[[], NoReturn]:
    def refuse() -> NoReturn:
        raise StaleGraph(
            f"graph {label!r} of {session!r} cannot replay: {why}. "
            "Capture it in an open CaptureSession, and replay that."
        )

    return refuse
