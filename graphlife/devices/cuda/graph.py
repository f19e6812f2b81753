"""The capture of a CUDA graph, and the kind that graphlife drives and owns."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from graphlife import _torch_compat
from graphlife.core.device import Launch
from graphlife.core.errors import UsageError
from graphlife.devices.cuda import allocator, repair
from graphlife.devices.cuda.allocator import Pool, Usage
from graphlife.devices.cuda.nodes import GraphNodes, capturing_graph, read_graph
from graphlife.devices.cuda.streams import CaptureStreams

# The driver tells only the whole GPU's free memory. It takes about 5 KiB for a node, in steps of
# 2 MiB, so a loss far beyond that is another process's, or a library's that was loaded meanwhile.
_MOST_FOR_A_GRAPH = 8 << 20
_MOST_FOR_A_NODE = 32 << 10


class OwnTorchGraph(torch.cuda.CUDAGraph):
    """A graph of graphlife's own, which the patches for external graphs let through."""


def as_pool(pool: object) -> Pool | None:
    match pool.id if isinstance(pool, torch.cuda.MemPool) else pool:
        case None:
            return None
        case (int(first), int(second)):
            return first, second
    raise UsageError(
        f"the pool of a graph is {pool!r}. Pass torch.cuda.graph_pool_handle() or a MemPool."
    )


class CudaGraph:
    """What own and external captures share. Each is a `graphlife.core.device.GraphBackend`.

    Attributes:
        pool: Where it allocates. A pool of its own is known only once the capture has ended.
        nodes: Read as the capture ends, for the audit and for the tracking of NCCL.
        is_audited: Set by the audit, which needs every kernel's arguments and not only NCCL's.
        other_pools: Those that it entered with ``use_mem_pool``, and that torch keeps for it.
        usage: The allocator's totals as the capture began; once it has ended, as it ended.
    """

    is_external = False

    def __init__(self, index: int, pool: object) -> None:
        self.nbytes = self.driver_nbytes = 0
        self.pool = as_pool(pool)
        self.nodes = GraphNodes()
        self.is_audited = False
        self.other_pools: list[Pool] = []
        self.stream: torch.cuda.Stream
        self.usage: Usage
        self._index = index
        self._free = 0
        self._is_end_tried = False

    def nccl_arguments(self) -> set[int] | None:
        return None if self.nodes.error else self.nodes.nccl_arguments()

    def launches(self) -> list[Launch]:
        return self.nodes.launches()

    def _begin_capture(self, begin: Callable[[Any], None]) -> None:
        self.usage = allocator.usage(self._index)
        self._free, _ = torch.cuda.mem_get_info(self._index)
        self.pool = repair.begin_capture(begin, self.pool)

    def _end_capture(self, graph: Any, end: Callable[[], None]) -> None:
        """Call ``end``, which is ``capture_end`` or ``capture_end_pre``, and read the nodes."""
        is_own = isinstance(graph, OwnTorchGraph)  # an engine has too many graphs to keep more of
        read = functools.partial(read_graph, only_nccl=not self.is_audited, with_numbers=is_own)

        def read_ended(graph: Any) -> None:
            self.nodes = read(graph.raw_cuda_graph)

        if _torch_compat.HAS_GRAPH_HOOKS:
            unread, self._is_end_tried = self.nodes, True
            with graph.register_capture_end_hook(read_ended):
                end()
            if self.nodes is unread:  # capture_end_pre runs no hook
                read_ended(graph)
            self.other_pools = [pool for pool in graph.pools() if pool != graph.pool()]
        else:  # torch destroys the CUgraph as the capture ends
            self.nodes = read(lambda: capturing_graph(self.stream.cuda_stream))
            self._is_end_tried = True
            end()
        self.pool = graph.pool()
        before, self.usage = self.usage, allocator.usage(self._index)
        reserved = self.usage.reserved - before.reserved
        taken = self._free - torch.cuda.mem_get_info(self._index)[0] - reserved
        is_ours = 0 <= taken <= _MOST_FOR_A_GRAPH + _MOST_FOR_A_NODE * self.nodes.count
        # Not all of `reserved`: torch 2.16 takes a segment for random states, and gives it back.
        self.nbytes = max(0, self.usage.pooled - before.pooled)
        self.driver_nbytes = taken if is_ours else 0

    def _abandon_capture(self, graph: torch.cuda.CUDAGraph, end: Callable[[], None]) -> None:
        repair.abandon_capture(graph, end, self.stream, self.pool, self._is_end_tried)


class OwnCudaGraph(CudaGraph):
    def __init__(self, index: int, streams: CaptureStreams, scope: Hashable, pool: object) -> None:
        super().__init__(index, pool)
        self._streams = streams
        self._key: Hashable = self.pool or scope
        self._on_stream = contextlib.ExitStack()
        self._graph: OwnTorchGraph

    def begin(self) -> None:
        allocator.empty_caches()  # once a capture runs, the allocator cannot free them for room
        self.stream = self._streams.borrow(self._key)
        try:
            self._on_stream.enter_context(torch.cuda.stream(self.stream))
            graph = self._graph = OwnTorchGraph()
            # Thread-local, so that CUDA calls of other threads neither fail nor spoil the capture.
            self._begin_capture(
                lambda pool: graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            )
        except BaseException:
            self._on_stream.close()
            self._streams.give_back(self._key)
            raise

    def end(self) -> Callable[[], None]:
        torch.cuda.set_stream(self.stream)
        self._end_capture(self._graph, self._graph.capture_end)
        self._on_stream.close()
        return functools.partial(_torch_compat.launcher(self._graph), self._graph)

    def abort(self) -> None:
        with self._on_stream:
            self._abandon_capture(self._graph, self._graph.capture_end)
        self._forget()

    def reset(self) -> None:
        self._graph.reset()
        self.nodes = GraphNodes()
        self._forget()

    def _forget(self) -> None:
        del self._graph  # the generator keeps device memory until its last graph object is gone
        self._streams.give_back(self._key)
