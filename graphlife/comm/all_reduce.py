"""``OneShotAllReduce``: a sum over ranks, alone or fused with a residual and an RMS norm."""

import math
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from graphlife import _torch_compat
from graphlife.comm import formulas
from graphlife.comm.backend import Norm
from graphlife.comm.communicator import LARGEST_CALL, Communicator, Route
from graphlife.comm.fallback import SUMMABLE, CallSite, Fallback
from graphlife.comm.gradients import tracked, without_gradient
from graphlife.comm.layout import PACK_BYTES
from graphlife.comm.operators import new_sum
from graphlife.comm.packing import is_packed, packed
from graphlife.comm.schedules import Operation
from graphlife.core.deadline import DEFAULT_TIMEOUT
from graphlife.core.errors import UsageError
from graphlife.core.storages import describe, dtype_name
from graphlife.devices.selection import DeviceLike

_SUM = Operation.ALL_REDUCE


class OneShotAllReduce(Communicator):
    """A low-latency sum over 2 to 8 ranks of one host, safe to capture in graphs.

    Each ``CaptureSession`` that calls it gets a channel of its own. What the kernel cannot take
    goes to ``torch.distributed``. Making, calling and closing it are collective.

    Args:
        group: The ranks that sum, and the fallback. On GPUs, only NCCL can be captured.
        max_bytes: The largest tensor for the kernel, which sets the size of each channel. The
            measured cutoff lowers it, and is its default. With no cutoff, that is 256 KiB.
        device: By default the current GPU, else the CPU.
        transport: ``"peer"`` memory, ``"host"`` memory, or ``"auto"`` for the first that works.
        timeout: Seconds that a call waits for a peer before its channel breaks.
    """

    _KIND = "all_reduce"
    _DTYPES: ClassVar = {_SUM: (torch.float16, torch.bfloat16, torch.float32)}

    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        max_bytes: int | None = None,
        device: DeviceLike | None = None,
        transport: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        is_size = type(max_bytes) is int and 0 <= max_bytes <= LARGEST_CALL
        if max_bytes is not None and not is_size:
            raise UsageError(
                f"max_bytes of OneShotAllReduce is {max_bytes!r}. Pass an int from 0 to 2**30."
            )
        settings: dict[str, object] = {"max_bytes": max_bytes}
        super().__init__(group, device, transport, timeout, settings, {_SUM: max_bytes})

    def route(self, x: Tensor) -> Route:
        """Return where a sum of ``x`` goes. Only dtype and size count, so ranks agree."""
        self._check_summable(x)
        return self._route(_SUM, x)

    def all_reduce(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Sum ``x`` over the group, into ``out`` if given. ``x`` changes only if it is ``out``.

        The kernel adds in fp32 and in rank order, so all ranks get the same bits.

        Raises:
            ChannelBroken: A call on this channel gave up on a peer, or met another call, and its
                result is NaN. On a GPU, it is a later call, replay or `close` that raises.
        """
        self._check_summable(x)
        if out is not None:
            self._check_out(x, out)
        if not torch.compiler.is_compiling():
            total = self._all_reduce(x, out)
        else:
            total = torch.ops.graphlife.all_reduce(self._token, self._name, x.detach())
            if out is not None:
                out.detach().copy_(total)
        if out is None:
            return without_gradient(self._name, total, x)
        if tracked(x, out) and not _is_parameter(out):
            out.copy_(without_gradient(self._name, total.detach(), x, out))
        return out

    def all_reduce_add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Return ``(normed, new_residual)``, in one launch for a decode batch. No argument changes.

        ``new_residual`` has the bits of ``all_reduce(x) + residual``. ``normed`` is its RMS norm
        over the last dimension times ``weight``, worked out in fp32.
        """
        self._check_tensor(x, "x")
        if not x.ndim or not x.is_floating_point() or x.itemsize == 1:
            raise self._refuse(x, "x", "floats of 16 bits or more, in at least one dimension")
        self._check_like(x, residual, "residual")
        self._check_tensor(weight, "weight")
        if weight.shape != x.shape[-1:] or weight.dtype != x.dtype:
            raise self._refuse(weight, "weight", f"{describe(x.dtype, x.shape[-1:])}, a row of x")
        if not isinstance(eps, int | float) or not 0 <= eps < math.inf:
            raise UsageError(f"eps of {self._name!r} is {eps!r}. Pass a number, 0 or more.")
        operands = x.detach(), residual.detach(), weight.detach(), float(eps)
        if torch.compiler.is_compiling():
            fused = torch.ops.graphlife.all_reduce_add_rms_norm
            normed, total = fused(self._token, self._name, *operands)
        else:
            normed, total = self._all_reduce_add_rms_norm(*operands)
        return (
            without_gradient(self._name, normed, x, residual, weight),
            without_gradient(self._name, total, x, residual),
        )

    def _all_reduce(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is not None:
            self._check_shift(x, out)
        result, route = new_sum(x) if out is None else out, self._route(_SUM, x)
        with self._calling("", x, route) as site:
            self._sum(site, route, x.detach(), result.detach())
        return result

    def _all_reduce_add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        route, total = self._route(_SUM, x), new_sum(x)
        with self._calling(f" with norm (eps {eps})", x, route) as site:
            if route.backend == "fallback" or not x.numel() or weight.nbytes % PACK_BYTES:
                self._sum(site, route, x, total)
                return formulas.rms_norm(total.add_(residual), weight, eps), total
            x, norm = packed(x), Norm(packed(residual), packed(weight), eps, new_sum(x))
            with self._on_channel(site, _SUM, x) as call:
                self._kernels.all_reduce(call, x, total, norm)
            return norm.normed, total

    def _sum(self, site: CallSite, route: Route, x: Tensor, out: Tensor) -> None:
        if route.backend == "fallback" or not x.numel():
            total = out if out.is_contiguous() else new_sum(x)
            with self._off_channel(site, _SUM, x, total) as fallback:
                if x.numel():
                    fallback.all_reduce(site, x, total)
        else:
            source = packed(x)
            total = out if is_packed(out) else new_sum(source)
            with self._on_channel(site, _SUM, x) as call:
                self._kernels.all_reduce(call, source, total)
        if total is not out:
            out.copy_(total.view(-1)[: x.numel()].view(x.shape))

    def _connect(self, fallback: Fallback, site: CallSite) -> None:
        fallback.all_reduce(site, *torch.zeros(2, 1, device=self._device.name))

    def _check_summable(self, x: Tensor) -> None:
        self._check_tensor(x, "x")
        if x.dtype not in SUMMABLE:
            raise self._refuse(x, "x", f"one of {', '.join(map(dtype_name, SUMMABLE))}")

    def _check_like(self, x: Tensor, other: Tensor, role: str) -> None:
        self._check_tensor(other, role)
        if other.shape != x.shape or other.dtype != x.dtype:
            raise self._refuse(other, role, f"{describe(x.dtype, x.shape)}, like x")

    def _check_out(self, x: Tensor, out: Tensor) -> None:
        self._check_like(x, out, "out")
        if _may_overlap_itself(out):
            raise UsageError(f"out of {self._name!r} overlaps itself. Pass x, or separate memory.")
        if out is not x and tracked(x) and _is_parameter(out):
            raise UsageError(
                f"out of {self._name!r} is a leaf that requires grad, so backward() would miss "
                "the gradient of x. Pass another out, or call it under torch.no_grad()."
            )

    def _check_shift(self, x: Tensor, out: Tensor) -> None:
        """Refuse a partial overlap, unless strides make the sum go through a copy anyway."""
        is_shifted = 0 < abs(out.data_ptr() - x.data_ptr()) < x.nbytes
        if is_shifted and x.is_contiguous() and out.is_contiguous():
            raise UsageError(
                f"out of {self._name!r} overlaps part of x. Pass x, or separate memory."
            )


def _may_overlap_itself(tensor: Tensor) -> bool:
    """Return False only if each dimension steps over all that those of smaller strides reach."""
    if tensor.is_contiguous():
        return False
    steps = [(n, step) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
    return any(
        step <= sum((n - 1) * s for j, (n, s) in enumerate(steps) if j != i and s <= step)
        for i, (_, step) in enumerate(steps)
    )


def _is_parameter(tensor: Tensor) -> bool:
    """Return whether it is a leaf that requires grad, or a view of one. Those take no history."""
    base = _torch_compat.base_of(tensor)
    return tensor.requires_grad and (tensor.is_leaf or base.is_leaf)
