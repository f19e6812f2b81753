"""Reads from a CUDA graph every word that could be an address."""

import bisect
import ctypes
import functools
import itertools
import re
import struct
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from graphlife.core.device import Launch
from graphlife.devices.cuda import native, symbols
from graphlife.devices.cuda.driver import DriverError, call, cu
from graphlife.devices.cuda.native import HIGHEST_ADDRESS, MEMORY

_LOWEST_ADDRESS = 1 << 32
_NCCL_KERNEL = re.compile(r"nccl(Dev|Sym\w*Dev)?Kernel")
_INVALID_VALUE = int(cu.CUresult.CUDA_ERROR_INVALID_VALUE)
_TYPE = cu.CUgraphNodeType
_POINTERLESS = {
    int(getattr(_TYPE, f"CU_GRAPH_NODE_TYPE_{name}"))
    for name in ("EMPTY", "WAIT_EVENT", "EVENT_RECORD", "HOST", "MEM_ALLOC", "MEM_FREE")
}
_LAUNCH = struct.Struct("Q32xQQ16x")  # func, kernelParams and extra of CUDA_KERNEL_NODE_PARAMS_v2
_WORD = struct.Struct("Q")
_OPTIONS = struct.Struct("4Q")
_NO_WORDS = np.zeros(0, np.int64)


class PointerSource(NamedTuple):
    """The kernel that points at a buffer, and whether the word cannot be padding or a number."""

    kernel: str
    is_certain: bool


_UNKNOWN_SOURCE = PointerSource("memory that the audit cannot read", False)


class Kernel:
    """Where a kernel's launches keep the parameters that can hold an address.

    Attributes:
        length: How many words `listed` and `packed` give.
    """

    def __init__(self, function: int, symbol: str) -> None:
        layout = _layout(function)
        self.symbol = symbol
        self.is_nccl = _NCCL_KERNEL.search(symbol) is not None
        self._sizes = tuple(size for _, size in layout)
        self._table = struct.Struct(f"{len(layout)}Q")
        self._wide = [
            (parameter, offset, size // 8 * 8)
            for parameter, (offset, size) in enumerate(layout)
            if size >= 8 and offset % 8 == 0
        ]
        self._extent = max((at + size for _, at, size in self._wide), default=0)
        self._ends = [*itertools.accumulate(size // 8 for _, _, size in self._wide)]
        self.length = self._ends[-1] if self._ends else 0

    def listed(self, table: int) -> list[memoryview]:
        """Return the words of a launch that passes a table of pointers to its parameters."""
        starts = self._table.unpack_from(MEMORY, table)
        return [MEMORY[starts[n] : starts[n] + size] for n, _, size in self._wide]

    def numbers(self, table: int) -> list[bytes]:
        """Return the parameters of such a launch that are as large as one number."""
        sized = zip(self._table.unpack_from(MEMORY, table), self._sizes, strict=True)
        return [bytes(MEMORY[start : start + size]) for start, size in sized if size in (4, 8)]

    def packed(self, extra: int) -> list[bytes | memoryview]:
        """Return those of a launch that passes all parameters in one buffer, as cuBLAS does."""
        key, value, other_key, other = _OPTIONS.unpack_from(MEMORY, extra) if extra else (0,) * 4
        options = {key: value, other_key: other}
        start = options.get(cu.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT)
        length_at = options.get(cu.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT)
        if not start or not length_at:
            raise DriverError("a kernel's arguments are passed in an unknown way")
        (length,) = _WORD.unpack_from(MEMORY, length_at)  # it may end before its last parameter
        buffer = MEMORY[start : start + length // 8 * 8]
        if length >= self._extent:
            return [buffer[at : at + size] for _, at, size in self._wide]
        return [bytes(buffer[at : at + size]).ljust(size, b"\0") for _, at, size in self._wide]

    def source_of(self, word: int) -> PointerSource:
        parameter = self._wide[bisect.bisect(self._ends, word)][0]
        is_pointer = symbols.is_pointer(self.symbol, self._sizes, parameter)
        return PointerSource(symbols.readable(self.symbol), is_pointer)


_kernels: weakref.WeakValueDictionary[tuple[int, bytes], Kernel] = weakref.WeakValueDictionary()
"""The kernels that some graph launches. Once a module is unloaded, others may get its handles."""


class GraphNodes:
    """The words of one graph, child graphs included.

    Attributes:
        operands: What copy and fill nodes point at, and which of the two.
        gaps: What the driver would not tell.
        error: What else cut the reading short. The words are then unknown.
        only_nccl: Whether the arguments of all other kernels were skipped.
        numbers: Each launch's `Kernel.numbers`, if they were asked for.
    """

    def __init__(self, only_nccl: bool = False, with_numbers: bool = False) -> None:
        self.only_nccl = only_nccl
        self.numbers: list[list[bytes]] | None = [] if with_numbers else None
        self.error: Exception | None = None
        self.count = 0
        self.operands: dict[int, str] = {}
        self.gaps: set[str] = set()
        self._launched: list[Kernel] = []
        self._words = _NO_WORDS  # those in the range of addresses
        self._positions = _NO_WORDS  # of these, among the words of all launches

    def addresses(self) -> set[int]:
        """Return every word that could be an address. Many are leftovers in padding."""
        return {*self._words.tolist(), *self.operands}

    def nccl_arguments(self) -> set[int]:
        """Return what NCCL's kernels were passed: their buffers, unless one has very many."""
        if not any(is_nccl := [kernel.is_nccl for kernel in self._launched]):
            return set()
        lengths = [kernel.length for kernel in self._launched]
        return set(self._words[np.repeat(is_nccl, lengths)[self._positions]].tolist())

    def launches(self) -> list[Launch]:
        """Return the kernels that take a pointer, each with its `numbers`."""
        found = []
        for kernel, numbers in itertools.zip_longest(self._launched, self.numbers or ()):
            values = (int.from_bytes(each, "little") for each in numbers or ())
            texts = (
                "an address" if _LOWEST_ADDRESS <= v < HIGHEST_ADDRESS else hex(v) for v in values
            )
            found.append(Launch(symbols.readable(kernel.symbol), tuple(texts)))
        return found

    def source_of(self, start: int, nbytes: int) -> PointerSource:
        """Return the best evidence that the graph points into this range. It is slow."""
        found = self._sources(start, start + nbytes)
        return max(found, key=lambda each: each.is_certain, default=_UNKNOWN_SOURCE)

    @functools.cached_property
    def _firsts(self) -> list[int]:
        """The position of each launch's first word."""
        return [0, *itertools.accumulate(kernel.length for kernel in self._launched)]

    def _sources(self, start: int, end: int) -> Iterator[PointerSource]:
        firsts = self._firsts
        places: dict[tuple[Kernel, int], None] = {}
        for position in self._positions[(self._words >= start) & (self._words < end)].tolist():
            launch = bisect.bisect(firsts, position) - 1
            places[self._launched[launch], position - firsts[launch]] = None
        yield from (kernel.source_of(word) for kernel, word in places)
        yield from (
            PointerSource(kind, True) for at, kind in self.operands.items() if start <= at < end
        )


def read_graph(
    find_graph: Callable[[], int], *, only_nccl: bool = False, with_numbers: bool = False
) -> GraphNodes:
    """Read the ``CUgraph`` that ``find_graph`` gives. What the driver refuses becomes a gap."""
    nodes = GraphNodes(only_nccl, with_numbers)
    parts: list[bytes | memoryview] = []
    try:
        _read_nodes(find_graph(), nodes, parts)
    except DriverError as error:
        nodes.gaps.add(error.args[0])
    except Exception as error:  # noqa: BLE001 - the driver's internals must not fail a capture
        nodes.error = error
    words = np.frombuffer(b"".join(parts), np.int64)
    (nodes._positions,) = ((words >= _LOWEST_ADDRESS) & (words < HIGHEST_ADDRESS)).nonzero()
    nodes._words = words[nodes._positions]
    return nodes


def capturing_graph(stream: int) -> int:
    """Return the ``CUgraph`` into which ``stream`` is capturing."""
    status, state, _, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DriverError(f"cuStreamGetCaptureInfo failed with {status.name}")
    if state != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        raise DriverError("the stream was not capturing as its graph was read")
    return int(graph)


def last_kernel(stream: int) -> tuple[int, int] | None:
    """Return the node and function of the one kernel that a captured launch would follow."""
    status, state, _, _, nodes, *_ = cu.cuStreamGetCaptureInfo(stream)
    is_capturing = state == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    if status != cu.CUresult.CUDA_SUCCESS or not is_capturing or len(nodes) != 1:
        return None
    node, launch = int(nodes[0]), ctypes.create_string_buffer(_LAUNCH.size)
    if native.function("cuGraphKernelNodeGetParams_v2", 2)(node, launch):
        return None  # it is another kind of node
    return node, _LAUNCH.unpack(launch)[0]


def _read_nodes(graph: int, nodes: GraphNodes, parts: list[bytes | memoryview]) -> None:
    launch, kernels = ctypes.create_string_buffer(_LAUNCH.size), dict[int, Kernel]()
    ask, into = native.function("cuGraphKernelNodeGetParams_v2", 2), ctypes.addressof(launch)
    for node in _nodes_of(graph):
        nodes.count += 1
        try:
            # Nearly all are kernels, so asking each for its type first would double the calls.
            function, table, extra = (0, 0, 0) if ask(node, into) else _LAUNCH.unpack(launch)
            if not function:
                _read_other(node, nodes, parts)
                continue
            kernel = kernels.get(function) or kernels.setdefault(function, _kernel(function))
            if kernel.length and (kernel.is_nccl or not nodes.only_nccl):
                parts += kernel.listed(table) if table else kernel.packed(extra)
                nodes._launched.append(kernel)
                if nodes.numbers is not None:
                    nodes.numbers.append(kernel.numbers(table) if table else [])
        except DriverError as error:
            nodes.gaps.add(error.args[0])


def _nodes_of(graph: int) -> list[int]:
    count = ctypes.c_size_t()
    native.call("cuGraphGetNodes", graph, None, ctypes.byref(count))
    nodes = ctypes.create_string_buffer(8 * count.value)
    if count.value:
        native.call("cuGraphGetNodes", graph, nodes, ctypes.byref(count))
    return memoryview(nodes.raw).cast("Q").tolist()


def _read_other(node: int, nodes: GraphNodes, parts: list[bytes | memoryview]) -> None:
    found = ctypes.c_int()
    native.call("cuGraphNodeGetType", node, ctypes.byref(found))
    kind = found.value
    if kind == _TYPE.CU_GRAPH_NODE_TYPE_MEMCPY:
        copy, host = call(cu.cuGraphMemcpyNodeGetParams, node), cu.CUmemorytype.CU_MEMORYTYPE_HOST
        source = copy.srcHost if copy.srcMemoryType == host else copy.srcDevice
        target = copy.dstHost if copy.dstMemoryType == host else copy.dstDevice
        nodes.operands[int(source) + copy.srcXInBytes] = "memcpy"
        nodes.operands[int(target) + copy.dstXInBytes] = "memcpy"
    elif kind == _TYPE.CU_GRAPH_NODE_TYPE_MEMSET:
        nodes.operands[int(call(cu.cuGraphMemsetNodeGetParams, node).dst)] = "memset"
    elif kind == _TYPE.CU_GRAPH_NODE_TYPE_GRAPH:
        _read_nodes(int(call(cu.cuGraphChildGraphNodeGetGraph, node)), nodes, parts)
    elif kind not in _POINTERLESS:
        names = {int(known): known.name for known in _TYPE}
        nodes.gaps.add(f"nodes of type {names.get(kind, kind)} cannot be read")


def _kernel(function: int) -> Kernel:
    name = ctypes.c_char_p()
    native.call("cuFuncGetName", ctypes.byref(name), function)
    key = function, name.value or b""
    if (kernel := _kernels.get(key)) is None:
        kernel = _kernels[key] = Kernel(function, key[1].decode())
    return kernel


def _layout(function: int) -> list[tuple[int, int]]:
    """Return each parameter's offset and size. The driver tells their number only by refusing."""
    ask = native.function("cuFuncGetParamInfo", 4)
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    into = ctypes.addressof(offset), ctypes.addressof(size)
    layout: list[tuple[int, int]] = []
    while not (status := ask(function, len(layout), *into)):
        layout.append((offset.value, size.value))
    if status != _INVALID_VALUE:
        raise DriverError(f"cuFuncGetParamInfo failed with error {status}")
    return layout
