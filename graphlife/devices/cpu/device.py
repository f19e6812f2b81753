"""The CPU as a `graphlife.core.device.Device`. Work is done once issued, so nothing is queued."""

import contextlib
import ctypes
import gc
import mmap
import os
from collections.abc import Callable, Hashable, Mapping

import torch

from graphlife.core.deadline import Deadline
from graphlife.core.device import TRANSPORTS, Transport
from graphlife.core.graph import count_live_graphs
from graphlife.devices.cpu.graph import CpuGraph, capturing_cpu_graph
from graphlife.devices.cpu.memory import SharedMemory
from graphlife.devices.status_flags import HostFlags

_FEW_GRAPHS = 32


class _ImmediateWriter:
    def __init__(self, words: "ctypes.Array[ctypes.c_uint32]") -> None:
        self._words = words

    def is_capturing(self) -> bool:
        return capturing_cpu_graph() is not None

    def stream(self) -> int:
        return 0

    def write(self, stream: int, position: int, word: int) -> bool:
        self._words[position] = word
        return True


class CpuDevice:
    name = torch.device("cpu")
    transports: Mapping[str, Transport] = dict.fromkeys(TRANSPORTS, SharedMemory())
    capacity = mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES")
    _graphs_at_last_pass = 0

    def new_graph(self, name: str, pool: object, scope: Hashable, timeout: float) -> CpuGraph:
        return CpuGraph(name, timeout, pool)

    def new_pool(self) -> object:
        return object()

    def is_capturing(self) -> bool:
        return capturing_cpu_graph() is not None

    def setting_up(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def stream(self) -> int:
        return 0

    def is_stream_idle(self) -> bool:
        return True

    def wait_stream(self, stream: int) -> None:
        pass

    def synchronize(self, deadline: Deadline) -> None:
        pass

    def collect_garbage(self) -> None:
        """Collect as on a GPU. A pass visits every graph, so among many, wait until they double."""
        count = count_live_graphs()
        if not _FEW_GRAPHS <= self._graphs_at_last_pass <= count < 2 * self._graphs_at_last_pass:
            self._graphs_at_last_pass = count
            gc.collect()

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        return torch.UntypedStorage(nbytes, device=self.name)

    def record_stream(self, tensor: torch.Tensor) -> None:
        pass

    def reserved_bytes(self) -> int:
        return 0

    def reclaim(self) -> None:
        pass

    def generators(self) -> tuple[torch.Generator, ...]:
        return (torch.default_generator,)

    def save_stream(self) -> Callable[[], None]:
        return lambda: None

    def flags(self) -> HostFlags:
        return HostFlags()

    def stream_writer(self, words: "ctypes.Array[ctypes.c_uint32]") -> _ImmediateWriter:
        return _ImmediateWriter(words)

    def fault(self) -> str | None:
        return None
