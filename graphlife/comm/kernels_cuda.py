"""Builds and launches ``kernels/*.cu``. The ctypes structures mirror the C++ ones."""

import math
from ctypes import Structure, c_char, c_float, c_uint32, c_uint64, c_void_p
from importlib import resources
from typing import cast

import torch
from torch import Tensor

from graphlife.comm import layout
from graphlife.comm.backend import PROBE_TOKEN, Base, Call, Norm
from graphlife.comm.channel import HEADER_BYTES, MAX_RANKS, STATE_OFFSET, Failure
from graphlife.comm.layout import PACK_BYTES, Grid, Layout
from graphlife.comm.schedules import Schedule
from graphlife.comm.symmetric_buffer import SymmetricBuffer
from graphlife.core.deadline import Deadline
from graphlife.core.errors import GraphlifeError
from graphlife.core.storages import dtype_name
from graphlife.devices.cuda.compiler import compile_cubin
from graphlife.devices.cuda.driver import outside_capture
from graphlife.devices.cuda.memory import MappedFlags
from graphlife.devices.cuda.modules import load_module
from graphlife.devices.cuda.streams import await_service, service_stream
from graphlife.devices.status_flags import DESCRIPTION_BYTES

_Argument = Structure | c_uint64 | Tensor | None
_ONE_WARP = Grid(blocks=1, threads=32, span=0, cells=0)
_ONE_BLOCK = _ONE_WARP._replace(threads=layout.MAX_THREADS)


class _Comm(Structure):
    _fields_ = (
        ("regions", c_void_p * MAX_RANKS),
        ("local", c_void_p),
        ("status", c_void_p),
        ("timeout_ns", c_uint64),
        ("recv_bytes", c_uint64),
        ("send_bytes", c_uint64),
        ("tag", c_uint32),
    )


class _Description(Structure):
    _fields_ = (("text", c_char * DESCRIPTION_BYTES),)


class _SumShape(Structure):
    _fields_ = (
        ("packs", c_uint32),
        ("span", c_uint32),
        ("cells", c_uint32),
        ("row_packs", c_uint32),
        ("eps", c_float),
    )


class _FastDivisor(Structure):
    _fields_ = (("inverse", c_uint64), ("value", c_uint32))


class _HeadsShape(Structure):
    _fields_ = (
        ("row_packs", _FastDivisor),
        ("heads", _FastDivisor),
        ("input", c_uint64 * 2),
        ("output", c_uint64 * 2),
        ("lse", c_uint64 * 2),
        ("packs", c_uint32),
        ("cells", c_uint32),
        ("log2_of_base", c_float),
    )


def sources() -> dict[str, str]:
    folder = resources.files(__package__).joinpath("kernels")
    return {f.name: f.read_text() for f in folder.iterdir() if f.name.endswith((".cu", ".cuh"))}


def build(source: str, architecture: str, world: int, rank: int) -> bytes:
    constants = {
        "WORLD": world,
        "RANK": rank,
        "MAX_THREADS": layout.MAX_THREADS,
        "MAX_BLOCKS": layout.MAX_BLOCKS,
        "MAX_RANKS": MAX_RANKS,
        "HEADER_BYTES": HEADER_BYTES,
        "STATE_OFFSET": STATE_OFFSET,
        "DESCRIPTION_BYTES": DESCRIPTION_BYTES,
        "PROBE_TOKEN": PROBE_TOKEN,
        **{failure.name: failure.value for failure in Failure},
    }
    options = [f"-D{name}={value}" for name, value in constants.items()]
    return compile_cubin(source, sources(), architecture, options)


def _kind(call: Call, grid: Grid) -> str:
    return f"small_{call.schedule}" if grid.is_small else call.schedule


class CudaKernels:
    """Implements `graphlife.comm.backend.Kernels`."""

    schedules: tuple[Schedule, ...] = tuple(Schedule)
    is_worth_tuning = True

    def __init__(self, source: str, index: int, world: int, rank: int, timeout: float) -> None:
        major, minor = torch.cuda.get_device_capability(index)
        if major < 8:
            raise GraphlifeError(f"compute capability {major}.{minor} is below 8.0")
        self._module = load_module(index, build(source, f"sm_{major}{minor}", world, rank))
        self._index = index
        self._world = world
        self._timeout = timeout

    def all_reduce(self, call: Call, x: Tensor, total: Tensor, norm: Norm | None = None) -> None:
        packs, row_packs = x.nbytes // PACK_BYTES, norm.weight.nbytes // PACK_BYTES if norm else 0
        fused = norm and layout.fused_grid(call.schedule, self._world, packs, row_packs)
        grid = fused or layout.grid(call.schedule, self._world, packs)
        shape = _SumShape(packs, grid.span, grid.cells, row_packs, norm.eps if norm else 0)
        dtype, kind = dtype_name(x.dtype), _kind(call, grid)
        more = (norm.residual, norm.weight, norm.normed) if norm else ()
        if fused:
            self._exchange(f"all_reduce_norm_{kind}_{dtype}", call, grid, shape, x, total, *more)
            return
        self._exchange(f"all_reduce_{kind}_{dtype}", call, grid, shape, x, total)
        if norm:
            by_row = layout.norm_grid(packs, row_packs)
            self._launch(f"norm_{dtype}", call, by_row, shape, total, *more)

    def all_gather_heads(self, call: Call, q: Tensor, gathered: Tensor) -> None:
        grid, shape = self._heads(call, q, gathered)
        self._exchange(f"all_gather_heads_{_kind(call, grid)}", call, grid, shape, q, gathered)

    def lse_reduce(
        self, call: Call, out: Tensor, lse: Tensor, base: Base, merged: Tensor, merged_lse: Tensor
    ) -> None:
        grid, shape = self._heads(call, out, merged)
        shape.lse, shape.log2_of_base = lse.stride(), math.log2(math.e if base == "e" else 2)
        name = f"lse_reduce_{_kind(call, grid)}_{dtype_name(out.dtype)}"
        wanted = merged_lse if merged_lse.numel() else None
        self._exchange(name, call, grid, shape, out, lse, merged, wanted)

    def compare(self, call: Call, *results: Tensor) -> None:
        self._exchange("compare", call, _ONE_WARP)

    def spoil(self, call: Call, *results: Tensor) -> None:
        comm = self._comm(call.channel.buffer, call.layout)
        for result in results:
            if result.numel():
                self._launch("spoil", call, _ONE_BLOCK, comm, result, c_uint64(result.nbytes))

    def write_probe(self, buffer: SymmetricBuffer) -> None:
        self._probe("write", buffer)

    def read_probe(self, buffer: SymmetricBuffer) -> list[int]:
        self._probe("read", buffer)
        return [peer for peer in range(self._world) if buffer.flags.error.value >> peer & 1]

    def _heads(self, call: Call, source: Tensor, result: Tensor) -> tuple[Grid, _HeadsShape]:
        per_pack = PACK_BYTES // source.itemsize
        heads, row_packs = min(source.shape[1], result.shape[1]), source.shape[2] // per_pack
        packs = len(source) * heads * row_packs
        grid = layout.grid(call.schedule, self._world, packs)
        divisors = ((-(-(1 << 63) // value), value) for value in (row_packs, heads))
        strides = ((t.stride(0) // per_pack, t.stride(1) // per_pack) for t in (source, result))
        return grid, _HeadsShape(*divisors, *strides, (0, 0), packs, grid.cells)

    def _comm(self, buffer: SymmetricBuffer, sizes: Layout, tag: int = 0) -> _Comm:
        regions = buffer.regions
        return _Comm(
            tuple(region.address for region in regions),
            regions[buffer.index].local,
            cast(MappedFlags, buffer.flags).address,
            round(self._timeout * 1e9),
            sizes.recv_bytes,
            sizes.send_bytes,
            tag,
        )

    def _exchange(self, name: str, call: Call, grid: Grid, *arguments: _Argument) -> None:
        comm = self._comm(call.channel.buffer, call.layout, call.identity.tag)
        self._launch(name, call, grid, comm, *arguments, _Description(call.identity.description))

    def _launch(self, name: str, call: Call, grid: Grid, *arguments: _Argument) -> None:
        pointers = (c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments)
        values = [c_void_p(None) if value is None else value for value in pointers]
        stream = call.channel.buffer.scope.device.stream()
        self._module.launch(f"graphlife_{name}", *grid[:2], stream, values, early=True)

    def _probe(self, step: str, buffer: SymmetricBuffer) -> None:
        stream = service_stream(self._index).cuda_stream
        comm = self._comm(buffer, Layout(0, 0))
        with outside_capture(self._index):
            self._module.launch(f"graphlife_probe_{step}", 1, 32, stream, [comm], early=False)
            await_service(self._index, Deadline(self._timeout), f"a test {step} between GPUs")
