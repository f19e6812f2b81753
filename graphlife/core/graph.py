"""A captured graph, as its user holds it."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import NoReturn

from graphlife.core.errors import StaleGraph

Alarm = tuple[ctypes.c_uint32, Callable[[], None]]
"""A word, and what each replay calls first while that word is set."""

ALWAYS = ctypes.c_uint32(1)


def check_alarms(alarms: list[Alarm], *_: object) -> None:
    """Do what `Graph.replay` does before it launches. A hook's own arguments are ignored."""
    for word, check in alarms:
        if word.value:
            check()


class Graph:
    """A graph that replays for as long as all that it points at is alive.

    It comes from `CaptureSession.capture` or `CaptureSession.graphs`.
    """

    __slots__ = ("__weakref__", "_alarms", "_held", "_label", "_launch", "_owner", "_pool")

    def __init__(self, label: str, scope: str) -> None:
        self._label = label
        self._scope = scope
        self._pool: object = None
        self._held: set[int] = set()  # the serials of the entries that it points at, for the log
        self._alarms: list[Alarm] = []  # changed only in place, since a foreign graph shares it
        self._launch: Callable[[], None]
        self._refuse("its capture has not finished")

    @property
    def label(self) -> str:
        return self._label

    def replay(self) -> None:
        """Run the graph on the current stream.

        Raises:
            StaleGraph: It is suspended, or was rolled back, closed or dropped.
            ChannelBroken: An earlier collective on one of its channels gave up.
        """
        for word, check in self._alarms:
            if word.value:
                check()
        self._launch()

    def __repr__(self) -> str:
        return f"<Graph {self._label!r} of {self._scope!r}>"

    @contextlib.contextmanager
    def _checking(self, check: Callable[[], None]) -> Iterator[None]:
        """While entered, each replay calls ``check`` before anything else."""
        alarm = (ALWAYS, check)
        self._alarms.insert(0, alarm)
        try:
            yield
        finally:
            if alarm in self._alarms:
                self._alarms.remove(alarm)

    def _refuse(self, why: str) -> None:
        message = f"graph {self._label!r} of {self._scope!r} cannot replay: {why}."

        def refuse() -> NoReturn:
            raise StaleGraph(f"{message} Capture it in an open CaptureSession, and replay that.")

        self._launch, self._alarms[:] = refuse, [(ALWAYS, refuse)]
