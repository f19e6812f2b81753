"""A CUDA graph that graphlife captures and owns."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from graphlife.core.errors import UsageError
from graphlife.devices.cuda import repair
from graphlife.devices.cuda.allocator import Pool, empty_caches, reserved_bytes
from graphlife.devices.cuda.streams import CaptureStreams

_HAS_PLAIN_REPLAY = torch.__version__ < "2.14.0.dev0"


class OwnGraph(torch.cuda.CUDAGraph):
    """Tells the watch on foreign graphs that this one is already in the ledger."""


def launcher(graph: torch.cuda.CUDAGraph) -> Callable[[torch.cuda.CUDAGraph], None]:
    """What replays ``graph``. Skipping a wrapper that is known to do nothing pays for our check."""
    method = type(graph).replay
    is_torchs = method.__module__ == "torch.cuda.graphs" and not hasattr(method, "__wrapped__")
    is_bare = _HAS_PLAIN_REPLAY and getattr(graph, "_tracker", None) is None
    native: Any = torch._C._CUDAGraph.replay  # pybind11's wrapper, which cannot be hashed
    return getattr(native, "__func__", native) if is_torchs and is_bare else method


def as_pool(pool: object) -> Pool | None:
    match pool.id if isinstance(pool, torch.cuda.MemPool) else pool:
        case None:
            return None
        case (int(first), int(second)):
            return first, second
    raise UsageError(
        f"the pool of a graph is {pool!r}. Pass torch.cuda.graph_pool_handle() or a MemPool."
    )


class OwnRecording:
    def __init__(self, index: int, streams: CaptureStreams, owner: Hashable, pool: object) -> None:
        self.nbytes = 0
        self._index = index
        self._streams = streams
        self.pool = as_pool(pool)
        self._key: Hashable = self.pool or owner
        self._on_stream = contextlib.ExitStack()
        self._reserved_before = 0
        self.stream: torch.cuda.Stream
        self._graph: OwnGraph

    def begin(self) -> None:
        empty_caches()  # once a capture runs, the allocator cannot free them to make room
        self._reserved_before = reserved_bytes(self._index)
        self.stream = self._streams.borrow(self._key)
        try:
            self._on_stream.enter_context(torch.cuda.stream(self.stream))
            graph = self._graph = OwnGraph()
            # Thread-local, so that CUDA calls of other threads neither fail nor spoil the capture.
            self.pool = repair.begin_capture(
                lambda pool: graph.capture_begin(pool=pool, capture_error_mode="thread_local"),
                self.pool,
            )
        except BaseException:
            self._on_stream.close()
            self._streams.give_back(self._key)
            raise

    def end(self) -> Callable[[], None]:
        torch.cuda.set_stream(self.stream)
        self._graph.capture_end()
        self.pool = self._graph.pool()
        self._on_stream.close()
        self.nbytes = max(0, reserved_bytes(self._index) - self._reserved_before)
        return functools.partial(launcher(self._graph), self._graph)

    def abort(self) -> None:
        with self._on_stream:
            repair.abandon_capture(self._graph, self._graph.capture_end, self.stream)
        self._forget()

    def reset(self) -> None:
        self._graph.reset()
        self._forget()

    def _forget(self) -> None:
        del self._graph  # the generator keeps device memory until its last graph object is gone
        self._streams.give_back(self._key)
