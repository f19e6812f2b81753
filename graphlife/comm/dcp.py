"""``DcpExchange``: the two collectives around attention whose keys are sharded over ranks."""

from typing import ClassVar, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from graphlife.comm.backend import Base
from graphlife.comm.communicator import Communicator, Route
from graphlife.comm.fallback import CallSite, Fallback
from graphlife.comm.gradients import without_gradient
from graphlife.comm.layout import PACK_BYTES
from graphlife.comm.operators import new_gathered, new_merged
from graphlife.comm.packing import with_packed_rows
from graphlife.comm.schedules import Operation
from graphlife.core.consensus.store_group import store_group_of
from graphlife.core.deadline import DEFAULT_TIMEOUT
from graphlife.core.errors import UsageError
from graphlife.devices.selection import DeviceLike

_GATHER, _MERGE = Operation.ALL_GATHER_HEADS, Operation.LSE_REDUCE
_HALVES = (torch.float16, torch.bfloat16)
_UNALIGNED = Route("fallback", f"a head is not a multiple of {PACK_BYTES} bytes")


class DcpExchange(Communicator):
    """Decode context parallelism over 2 to 8 ranks of one host, safe to capture in graphs.

    Each ``CaptureSession`` that calls it gets a channel of its own. What the kernels cannot take
    goes to ``torch.distributed``. Making, calling and closing it are collective.

    Args:
        group: The ranks that share the keys, and the fallback. On GPUs, only NCCL can be captured.
        max_tokens: The largest batch for the kernels, which sets the size of each channel.
        num_heads: The heads of all ranks together.
        head_dim: The length of a head's output.
        query_dim: The length of a head's query; by default ``head_dim``.
        device: By default the current GPU, else the CPU.
        transport: ``"peer"`` memory, ``"host"`` memory, or ``"auto"`` for the first that works.
        timeout: Seconds that a call waits for a peer before its channel breaks.
    """

    _KIND = "dcp"
    _DTYPES: ClassVar = {
        _GATHER: (*_HALVES, torch.float8_e4m3fn, torch.float8_e5m2),
        _MERGE: _HALVES,
    }

    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        max_tokens: int,
        num_heads: int,
        head_dim: int,
        query_dim: int | None = None,
        device: DeviceLike | None = None,
        transport: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        query_dim = head_dim if query_dim is None else query_dim
        settings: dict[str, object] = {
            "max_tokens": max_tokens,
            "num_heads": num_heads,
            "head_dim": head_dim,
            "query_dim": query_dim,
        }
        for name, value in settings.items():
            if type(value) is not int or value < 1:
                raise UsageError(f"{name} of DcpExchange is {value!r}. Pass an int, 1 or more.")
        world = len(store_group_of(group, "DcpExchange").ranks)
        if num_heads % world:
            raise UsageError(
                f"num_heads of DcpExchange is {num_heads}, which {world} ranks cannot share "
                "equally. Count the heads of all ranks, or use another group."
            )
        self._max_tokens = max_tokens
        self._too_many = Route("fallback", f"the batch is above max_tokens={max_tokens}")
        self._rows = {_GATHER: (num_heads // world, query_dim), _MERGE: (num_heads, head_dim)}
        capacities: dict[Operation, int | None] = {
            operation: max_tokens * self._token_bytes(operation) for operation in self._rows
        }
        super().__init__(group, device, transport, timeout, settings, capacities)

    def route(self, x: Tensor) -> Route:
        """Return where ``x`` goes. Its shape tells whether it is a ``q`` or an ``out``."""
        self._check_tensor(x, "x")
        for operation, rows in self._rows.items():
            if x.shape[1:] == rows:
                return self._route(operation, x)
        raise self._refuse(x, "x", f"a q, {self._shape(_GATHER)}, or an out, {self._shape(_MERGE)}")

    def all_gather_heads(self, q: Tensor) -> Tensor:
        """Gather ``[B, H/N, query_dim]`` into ``[B, H, query_dim]``, in rank order, bit for bit.

        Raises:
            ChannelBroken: A call on this channel gave up on a peer, or met another call, and its
                result is NaN. On a GPU, it is a later call, replay or `close` that raises.
        """
        self._check_rows(q, "q", _GATHER)
        operands = q.detach(), self._world
        if torch.compiler.is_compiling():
            gathered = torch.ops.graphlife.all_gather_heads(self._token, self._name, *operands)
        else:
            gathered = self._all_gather_heads(*operands)
        return without_gradient(self._name, gathered, q)

    @overload
    def lse_reduce(
        self,
        out: Tensor,
        lse: Tensor,
        *,
        base: Base,
        return_lse: Literal[False] = False,
        head_major: bool = False,
    ) -> Tensor: ...

    @overload
    def lse_reduce(
        self,
        out: Tensor,
        lse: Tensor,
        *,
        base: Base,
        return_lse: Literal[True],
        head_major: bool = False,
    ) -> tuple[Tensor, Tensor]: ...

    def lse_reduce(
        self,
        out: Tensor,
        lse: Tensor,
        *,
        base: Base,
        return_lse: bool = False,
        head_major: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Merge the ranks' attention over their shards into ``[B, H/N, head_dim]``, our heads.

        A shard whose LSE is not finite is empty, and is skipped whatever its output holds. If all
        are empty, the result is zero and its LSE minus infinity.

        Args:
            out: ``[B, H, head_dim]`` over this rank's keys, in any layout. It is left alone.
            lse: ``[B, H]`` in fp32: the log-sum-exp (LSE), or log of each softmax's denominator.
            base: The base of that logarithm, ``"e"`` or ``"2"``. Attention backends differ.
            return_lse: Also return the LSE over all keys, ``[B, H/N]`` in the same base.
            head_major: Lay the result out so that its ``transpose(0, 1)`` is contiguous.
        """
        self._check_rows(out, "out", _MERGE)
        if not out.is_floating_point() or out.itemsize == 1:
            raise self._refuse(out, "out", "floats of 16 bits or more")
        self._check_tensor(lse, "lse")
        if lse.shape != out.shape[:2] or lse.dtype != torch.float32:
            raise self._refuse(lse, "lse", f"float32{list(out.shape[:2])}, one for each row of out")
        if base not in ("e", "2"):
            raise UsageError(f"the base of {self._name!r} is {base!r}. Pass the string 'e' or '2'.")
        operands = out.detach(), lse.detach(), base, self._world, bool(return_lse), bool(head_major)
        if torch.compiler.is_compiling():
            merged, merged_lse = torch.ops.graphlife.lse_reduce(self._token, self._name, *operands)
        else:
            merged, merged_lse = self._lse_reduce(*operands)
        merged = without_gradient(self._name, merged, out, lse)
        return (merged, without_gradient(self._name, merged_lse, lse)) if return_lse else merged

    def _all_gather_heads(self, q: Tensor, world: int) -> Tensor:
        route, gathered = self._route(_GATHER, q), new_gathered(q, world)
        with self._calling(" gather", q, route) as site:
            if len(q) and route.backend == "kernel":
                q = with_packed_rows(q)
                with self._on_channel(site, _GATHER, q) as call:
                    self._kernels.all_gather_heads(call, q, gathered)
            else:
                with self._off_channel(site, _GATHER, q, gathered) as fallback:
                    if len(q):
                        fallback.all_gather_heads(site, q, gathered)
        return gathered

    def _lse_reduce(
        self, out: Tensor, lse: Tensor, base: Base, world: int, return_lse: bool, head_major: bool
    ) -> tuple[Tensor, Tensor]:
        route, results = self._route(_MERGE, out), new_merged(out, world, return_lse, head_major)
        with self._calling(f" merge in base {base}", out, route) as site:
            if len(out) and route.backend == "kernel":
                out = with_packed_rows(out)
                with self._on_channel(site, _MERGE, out) as call:
                    self._kernels.lse_reduce(call, out, lse, base, *results)
            else:
                with self._off_channel(site, _MERGE, out, *results) as fallback:
                    if len(out):
                        fallback.lse_reduce(site, out, lse, base, *results)
        return results

    def _route(self, operation: Operation, x: Tensor) -> Route:
        if self._disabled_reason is None and x.shape[0] > self._max_tokens:
            return self._too_many
        route = super()._route(operation, x)
        if route.backend == "kernel" and x.shape[2] * x.element_size() % PACK_BYTES:
            return _UNALIGNED
        return route

    def _largest_batches(self) -> list[int]:
        """Return the most tokens of 16 bits that the kernels gather, and that they merge."""
        return [self._limits[op] // self._token_bytes(op) for op in self._rows]

    def _token_bytes(self, operation: Operation) -> int:
        heads, dim = self._rows[operation]
        return heads * dim * torch.float16.itemsize

    def _connect(self, fallback: Fallback, site: CallSite) -> None:
        rows = torch.zeros(self._world, 1, dtype=torch.uint8, device=self._device.name)
        fallback.all_gather(site, rows[0])
        fallback.all_to_all(site, rows)

    def _check_rows(self, x: Tensor, role: str, operation: Operation) -> None:
        self._check_tensor(x, role)
        if x.shape[1:] != self._rows[operation]:
            raise self._refuse(x, role, self._shape(operation))

    def _shape(self, operation: Operation) -> str:
        return "[tokens, {}, {}]".format(*self._rows[operation])
