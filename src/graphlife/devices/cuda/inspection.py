"""Reads from a graph under capture every word that could be an address."""

import ctypes
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np
import numpy.typing as npt

from graphlife.devices.cuda import native, symbols
from graphlife.devices.cuda.driver import DriverError, call, cu
from graphlife.devices.cuda.native import Words, peek

_LOWEST_ADDRESS = 1 << 32
_FEW = 512
_NCCL_KERNEL = re.compile(r"nccl(Dev|Sym\w*Dev)?Kernel")
_INVALID_VALUE = int(cu.CUresult.CUDA_ERROR_INVALID_VALUE)
_TYPE = cu.CUgraphNodeType
_POINTERLESS = {
    int(getattr(_TYPE, f"CU_GRAPH_NODE_TYPE_{name}"))
    for name in ("EMPTY", "WAIT_EVENT", "EVENT_RECORD", "HOST", "MEM_ALLOC", "MEM_FREE")
}
_LAUNCH = np.dtype(  # CUDA_KERNEL_NODE_PARAMS_v2
    {
        "names": ["function", "arguments", "extra"],
        "formats": [np.int64] * 3,
        "offsets": [0, 40, 48],
        "itemsize": 72,
    }
)

_Layout = tuple[tuple[int, int], ...]
"""The offset and size of each parameter of a kernel."""


class Witness(NamedTuple):
    """What points at a buffer. It is certain if the word cannot be padding or a number."""

    kernel: str
    is_certain: bool


class _Kernel(NamedTuple):
    """The words of each parameter, over all nodes that launch one kernel."""

    symbol: str
    layout: _Layout
    arguments: list[tuple[int, Words]]


@attrs.define
class Reading:
    """The words of one graph, child graphs included.

    Attributes:
        operands: What copy and fill nodes point at, and which of the two.
        gaps: What could not be read.
    """

    nodes: int = 0
    operands: dict[int, str] = attrs.Factory(dict)
    gaps: set[str] = attrs.Factory(set)
    kernels: list[_Kernel] = attrs.Factory(list)

    def addresses(self) -> set[int]:
        """Most that lie in no allocation are the host's, left in a parameter's padding."""
        words = _words_of(self.kernels)
        words = np.sort(words[(words >= _LOWEST_ADDRESS) & (words < native.HIGHEST_ADDRESS)])
        return {*_thinned(words[:, None]).tolist(), *self.operands}

    def nccl_words(self) -> set[int]:
        """What NCCL's kernels were passed: their buffers, unless one kernel has very many."""
        return set(_words_of(k for k in self.kernels if _NCCL_KERNEL.search(k.symbol)).tolist())

    def witness(self, start: int, nbytes: int) -> Witness:
        """The best evidence that the graph points into this range. It is slow, and seldom asked."""
        return max(self._witnesses(start, start + nbytes), key=lambda found: found.is_certain)

    def _witnesses(self, start: int, end: int) -> Iterator[Witness]:
        for symbol, layout, arguments in self.kernels:
            for parameter, words in arguments:
                if ((words >= start) & (words < end)).any():
                    is_pointer = symbols.is_pointer(symbol, tuple(n for _, n in layout), parameter)
                    yield Witness(symbols.readable(symbol), is_pointer)
        yield from (Witness(kind, True) for at, kind in self.operands.items() if start <= at < end)


def read_capture(stream: int) -> Reading:
    """What ``stream`` has captured so far; nothing if that capture is invalidated."""
    reading = Reading()
    status, state, _, graph, *_ = cu.cuStreamGetCaptureInfo(stream)
    is_active = state == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    if status == cu.CUresult.CUDA_SUCCESS and is_active:
        _read_graph(int(graph), reading)
    return reading


def _words_of(kernels: Iterable[_Kernel]) -> Words:
    parts = [words for kernel in kernels for _, words in kernel.arguments]
    return np.concatenate([np.zeros(0, np.int64), *parts], axis=None)


def _read_graph(graph: int, reading: Reading) -> None:
    count = ctypes.c_size_t()
    native.call("cuGraphGetNodes", graph, None, ctypes.byref(count))
    if not count.value:
        return
    nodes = np.empty(count.value, np.int64)
    native.call("cuGraphGetNodes", graph, nodes.ctypes.data, ctypes.byref(count))
    reading.nodes += len(nodes)
    # Nearly all are kernels, so asking each for its type first would double the calls.
    launches = np.zeros(len(nodes), _LAUNCH)
    ask = native.function("cuGraphKernelNodeGetParams_v2", 2)
    is_kernel = np.array([*map(ask, nodes.tolist(), native.slots(launches))]) == 0
    functions = launches["function"] * is_kernel
    # Nothing is cached by handle: once a module is unloaded, another kernel may get its handles.
    jobs = [
        functools.partial(_read_kernel, function, launches, np.flatnonzero(functions == function))
        for function in set(functions.tolist()) - {0}
    ]
    jobs += (functools.partial(_read_other, node) for node in nodes[functions == 0].tolist())
    for job in jobs:
        try:
            job(reading)
        except DriverError as error:
            reading.gaps.add(error.args[0])


def _read_other(node: int, reading: Reading) -> None:
    found = ctypes.c_int()
    native.call("cuGraphNodeGetType", node, ctypes.byref(found))
    kind = found.value
    if kind == _TYPE.CU_GRAPH_NODE_TYPE_MEMCPY:
        copy, host = call(cu.cuGraphMemcpyNodeGetParams, node), cu.CUmemorytype.CU_MEMORYTYPE_HOST
        source = copy.srcHost if copy.srcMemoryType == host else copy.srcDevice
        target = copy.dstHost if copy.dstMemoryType == host else copy.dstDevice
        reading.operands[int(source) + copy.srcXInBytes] = "memcpy"
        reading.operands[int(target) + copy.dstXInBytes] = "memcpy"
    elif kind == _TYPE.CU_GRAPH_NODE_TYPE_MEMSET:
        reading.operands[int(call(cu.cuGraphMemsetNodeGetParams, node).dst)] = "memset"
    elif kind == _TYPE.CU_GRAPH_NODE_TYPE_GRAPH:
        _read_graph(int(call(cu.cuGraphChildGraphNodeGetGraph, node)), reading)
    elif kind not in _POINTERLESS:
        names = {int(known): known.name for known in _TYPE}
        reading.gaps.add(f"nodes of type {names.get(kind, kind)} cannot be read")


def _read_kernel(function: int, launches: npt.NDArray[Any], rows: Words, reading: Reading) -> None:
    name, layout = ctypes.c_char_p(), _layout(function)
    native.call("cuFuncGetName", ctypes.byref(name), function)
    tables, extras = launches["arguments"][rows], launches["extra"][rows]
    found = [*_listed(tables[tables != 0], layout), *_packed(extras[tables == 0], layout)]
    arguments = [(at, _thinned(words) if words.size > _FEW else words) for at, words in found]
    reading.kernels.append(_Kernel((name.value or b"").decode(), layout, arguments))


def _thinned(rows: Words) -> Words:
    """Most words are the same in each node as in the one before."""
    return np.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]], axis=None)


def _layout(function: int) -> _Layout:
    """The driver tells the number of parameters only by refusing the next."""
    ask = native.function("cuFuncGetParamInfo", 4)
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    into = ctypes.addressof(offset), ctypes.addressof(size)
    layout: list[tuple[int, int]] = []
    while not (status := ask(function, len(layout), *into)):
        layout.append((offset.value, size.value))
    if status != _INVALID_VALUE:
        raise DriverError(f"cuFuncGetParamInfo failed with error {status}")
    return tuple(layout)


def _listed(tables: Words, layout: _Layout) -> Iterator[tuple[int, Words]]:
    """Each parameter's words, for launches that pass a table of pointers to them."""
    if not len(tables):
        return
    starts = peek(tables, len(layout))
    by_count: dict[int, list[int]] = {}
    for parameter, (offset, size) in enumerate(layout):
        if size >= 8 and offset % 8 == 0:
            by_count.setdefault(size // 8, []).append(parameter)
    for count, parameters in by_count.items():  # most are one word long, and take one read together
        words = peek(starts.T[parameters].ravel(), count)
        yield from zip(parameters, words.reshape(len(parameters), -1, count), strict=True)


def _packed(extras: Words, layout: _Layout) -> Iterator[tuple[int, Words]]:
    """The same for launches that pass all parameters in one buffer, as cuBLAS does."""
    if not len(extras) or not layout:
        return
    options = peek(extras[extras != 0], 4)
    keys, values = options[:, 0::2], options[:, 1::2]
    starts = values[keys == cu.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT]
    lengths = values[keys == cu.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT]
    if not len(starts) == len(lengths) == len(extras):
        raise DriverError("a kernel's arguments are passed in an unknown way")
    length = int(peek(lengths, 1).min())  # a buffer may end before its last parameter does
    words = peek(starts, min(length, max(map(sum, layout))) // 8)
    for parameter, (offset, size) in enumerate(layout):
        if min(size, length - offset) >= 8 and offset % 8 == 0:
            yield parameter, words[:, offset // 8 : (offset + size) // 8]
