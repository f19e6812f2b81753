"""Rewinds torch's default generators, unless another thread may have drawn from them.

All threads share those generators, and torch does not say which one drew. A thread that has used
no processor time cannot have, so they are rewound only if no other Python thread has run.
"""

import threading
import time
from collections.abc import Sequence
from typing import Any

import torch

from graphlife.core import events
from graphlife.core.deadline import THREAD_NAME
from graphlife.core.patches import Method, Patches

_threads_started = 0


def _start(original: Method, thread: threading.Thread, *args: Any, **kwargs: Any) -> Any:
    global _threads_started
    _threads_started += thread.name != THREAD_NAME
    return original(thread, *args, **kwargs)


counting_threads = Patches({(threading.Thread, "start"): _start}).applied
"""A `RandomState` needs it, since a thread that has started and ended leaves no other trace."""


class RandomState:
    """The state of some generators, to go back to.

    Args:
        has_peers: Whether other ranks roll back too. Ranks that sample alike must stay in step, so
            they rewind whatever their threads did, unless they have voted to `keep` the state.
    """

    def __init__(self, generators: Sequence[torch.Generator], has_peers: bool) -> None:
        self._generators, self._has_peers = generators, has_peers
        self._others = _work_of_other_threads()
        self._saved = self._read()
        self._is_kept = False

    def can_rewind(self) -> bool:
        """Return whether no other thread would get a number twice."""
        return all(map(torch.equal, self._read(), self._saved)) or self._is_alone()

    def take_back_own_draws(self) -> list[torch.Generator]:
        """Rewind and return the generators from which this thread has drawn.

        If other threads have run, that is assumed of a GPU's generator, and not of the CPU's.
        """
        is_alone, drawn = self._is_alone(), []
        for generator, now, saved in zip(self._generators, self._read(), self._saved, strict=True):
            if not now.equal(saved) and (is_alone or generator.device.type != "cpu"):
                generator.set_state(saved)
                drawn.append(generator)
        return drawn

    def keep(self) -> None:
        self._is_kept = True

    def restore(self, session: str) -> None:
        if self._is_kept or not (self._has_peers or self.can_rewind()):
            events.info("random.kept", session=session)
            return
        for generator, now, saved in zip(self._generators, self._read(), self._saved, strict=True):
            if not now.equal(saved):
                generator.set_state(saved)
        self._others = _work_of_other_threads()

    def _is_alone(self) -> bool:
        return _work_of_other_threads() == self._others

    def _read(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators]


def _work_of_other_threads() -> tuple[int, dict[int, int | None]]:
    """Return a value that changes whenever another of the program's threads runs."""
    threads = (thread for thread in threading.enumerate() if thread.name != THREAD_NAME)
    others = {thread.native_id or 0 for thread in threads} - {0, threading.get_native_id()}
    return _threads_started, {other: _processor_time(other) for other in others}


def _processor_time(native_id: int) -> int | None:
    """Return None if the thread has ended, where ``pthread_getcpuclockid`` could crash."""
    try:
        return time.clock_gettime_ns(~native_id << 3 | 6)  # Linux's number for a thread's clock
    except OSError:
        return None
