"""``OneShotAllReduce``: checks a call, routes it, and records it for the vote."""

import datetime
import os
import warnings
import weakref
from typing import Literal

import attrs
import torch
import torch.distributed as dist

from graphlife.comm.handshake import shake_hands
from graphlife.comm.one_shot import DTYPES, Kernel, Layout, dtype_name
from graphlife.comm.one_shot_cpu import CpuKernel
from graphlife.core import events
from graphlife.core.capture import Capture, locate
from graphlife.core.deadline import DEFAULT_TIMEOUT, checked_timeout
from graphlife.core.device import DeviceLike, resolve
from graphlife.core.errors import UsageError, summarize
from graphlife.core.identity import global_rank
from graphlife.core.interrupts import shielded
from graphlife.core.manifest import Item
from graphlife.core.owner import Owner
from graphlife.core.team import team_of
from graphlife.resources.channel import MAX_RANKS
from graphlife.resources.channels import Channels

_LARGEST_CUTOFF = 1 << 30


@attrs.frozen
class Route:
    """Where a call goes, and why."""

    backend: Literal["kernel", "fallback"]
    reason: str


_KERNEL = Route("kernel", "the kernel takes this dtype and size")


class OneShotAllReduce:
    """A low-latency sum over 2 to 8 ranks of one host, safe to capture in graphs.

    Each ``CaptureSession`` that calls it gets a channel of its own. What the kernel cannot take
    goes to ``torch.distributed``. Making, calling and closing it are collective.

    Args:
        group: The ranks that sum, and the fallback. On GPUs, only NCCL can be captured.
        max_bytes: The largest tensor for the kernel. It sets the size of each channel.
        device: By default the current GPU, else the CPU.
        transport: ``"auto"``: peer memory where every pair of ranks has it, else the fallback.
        timeout: Seconds that a call waits for a peer before its channel breaks.
    """

    @shielded
    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        max_bytes: int = 64 * 1024,
        device: DeviceLike | None = None,
        transport: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        whose = "OneShotAllReduce"
        if type(max_bytes) is not int or not 0 <= max_bytes <= _LARGEST_CUTOFF:
            raise UsageError(f"max_bytes of {whose} is {max_bytes!r}. Pass an int from 0 to 2**30.")
        if transport != "auto":
            raise UsageError(f"the transport of {whose} is {transport!r}. Pass 'auto'.")
        team = team_of(group, whose)
        self._group: dist.ProcessGroup | None = group
        self._ranks = tuple(sorted(team.ranks))
        self._device = resolve(device, whose)
        self._timeout = checked_timeout(timeout, whose)
        self._layout = Layout(len(team.ranks), max_bytes)
        self._logged_reasons: set[str] = set()
        self._is_connected = False

        self._kernel: Kernel
        trouble = self._load_kernel(team.ranks.index(team.rank))
        settings: dict[str, object] = {"max_bytes": max_bytes, "transport": transport}
        met = shake_hands("all_reduce", team, self._device, self._timeout, settings, trouble)
        self._name, self._obstacle = met.name, met.obstacle
        self._channels = Channels(
            met.name, team, self._device, self._layout.data_bytes, self._timeout
        )
        weakref.finalize(self, _warn_if_unclosed, met.name, self._channels)
        events.info("communicator.opened", name=met.name, ranks=team.ranks, max_bytes=max_bytes)

    def route(self, x: torch.Tensor) -> Route:
        """Where `all_reduce` sends ``x``. Only dtype and size count, so ranks agree."""
        self._check_tensor(x, "x")
        return self._route(x.dtype, x.nbytes)

    def all_reduce(self, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """The sum of ``x`` over the group, in ``out`` if given. ``x`` changes only as ``out``.

        The kernel adds in fp32 and in rank order, so all ranks get the same bits.

        Raises:
            ChannelBroken: A call on this channel gave up on a peer, and its result is NaN. On a
                GPU, calls are asynchronous, so it is a later call or replay that raises.
        """
        route = self.route(x)
        if out is not None:
            self._check_out(x, out)
        owner, capture = self._place()
        call = f"{self._name} of {dtype_name(x.dtype)}{list(x.shape)} by {route.backend}"
        if route.backend == "fallback":
            self._admit_fallback(route, capture)
        x = x.detach()
        is_direct = out is not None and out.is_contiguous()
        result = out.detach() if out is not None and is_direct else x.new_empty(x.shape)

        if route.backend == "fallback":
            self._fall_back(result.copy_(x), call, owner, capture)
        elif x.numel():
            channel = self._channels.for_call(owner)
            source = x.contiguous()
            channel.admit(capture)
            if capture is not None:
                capture.guard(channel.mailbox.error, channel.check)
            self._kernel.launch(channel, source, result)

        if owner is not None:
            if capture is not None:
                capture.note(call, self._ranks)
            else:
                owner.manifest.append(Item(call, self._ranks))
        if out is not None and not is_direct:
            out.detach().copy_(result)
        return result if out is None else out

    def warmup(self) -> None:
        """Do now what a first call would: open the current owner's channel, and connect NCCL."""
        self._require_open()
        owner, capture = self._place()
        probe = torch.zeros(1, dtype=torch.float16, device=self._device.name)
        if (route := self.route(probe)).backend == "kernel":
            self.all_reduce(probe)
        else:
            self._log_once(route)
        if capture is None and self._backend() == "nccl":
            self._fall_back(probe, f"the warm-up of {self._name}", owner, capture)

    @shielded
    def close(self) -> None:
        """Release the eager channels. Repeatable; close the sessions that use it first."""
        if self._device.is_capturing():
            raise UsageError(f"cannot close {self._name!r} during a capture. Close it afterwards.")
        self._channels.require_unused()
        was_open, self._group = self._group is not None, None
        self._channels.close()
        if was_open:
            events.info("communicator.closed", name=self._name)

    def __repr__(self) -> str:
        return f"<OneShotAllReduce {self._name!r} on {self._device.name}, ranks {self._ranks}>"

    def _load_kernel(self, rank: int) -> str | None:
        """Returns what went wrong, for all ranks to act on together."""
        device = self._device.name
        if not 2 <= self._layout.world <= MAX_RANKS:
            return f"it takes 2 to {MAX_RANKS} ranks, not {self._layout.world}"
        if device.type == "cpu":
            self._kernel = CpuKernel(self._layout, self._timeout)
            return None if hasattr(os, "memfd_create") else "shared memory needs Linux"
        from graphlife.comm.one_shot_cuda import CudaKernel

        try:
            self._kernel = CudaKernel(device.index, self._layout, rank, self._timeout)
        except RuntimeError as error:
            return summarize(error)
        return None

    def _route(self, dtype: torch.dtype, nbytes: int) -> Route:
        if self._obstacle is not None:
            return Route("fallback", self._obstacle)
        if dtype not in DTYPES:
            return Route("fallback", f"the kernel does not take {dtype_name(dtype)}")
        if nbytes > self._layout.max_bytes:
            return Route("fallback", f"the tensor is above max_bytes={self._layout.max_bytes}")
        return _KERNEL

    def _require_open(self) -> dist.ProcessGroup:
        if self._group is None:
            raise UsageError(f"{self._name!r} is closed. Make a new OneShotAllReduce.")
        return self._group

    def _check_tensor(self, tensor: torch.Tensor, role: str) -> None:
        self._require_open()
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise UsageError(f"{role} of {self._name!r} is {type(tensor)}. Pass a dense tensor.")
        if tensor.device != self._device.name:
            raise UsageError(
                f"{role} is on {tensor.device}, but {self._name!r} is on {self._device.name}. "
                "Move the tensor, or make the communicator with that device."
            )

    def _check_out(self, x: torch.Tensor, out: torch.Tensor) -> None:
        self._check_tensor(out, "out")
        if out.shape != x.shape or out.dtype != x.dtype:
            raise UsageError(
                f"out of {self._name!r} is {out.dtype}{list(out.shape)}, but x is "
                f"{x.dtype}{list(x.shape)}. Make them alike."
            )
        repeats = any(n > 1 and not step for n, step in zip(out.shape, out.stride(), strict=True))
        is_shifted = 0 < abs(out.data_ptr() - x.data_ptr()) < x.nbytes
        if repeats or (is_shifted and x.is_contiguous() and out.is_contiguous()):
            raise UsageError(
                f"out of {self._name!r} overlaps itself or part of x. Pass x, or separate memory."
            )

    def _place(self) -> tuple[Owner | None, Capture | None]:
        owner, capture = locate(self._device, repr(self._name), "its channel")
        if owner is None:
            return None, None
        if owner.device is not self._device or not set(self._ranks) <= set(owner.ranks):
            raise UsageError(
                f"{self._name!r} spans ranks {list(self._ranks)} on {self._device.name}, but "
                f"{owner.name!r} spans {list(owner.ranks)} on {owner.device.name}. Give the "
                "CaptureSession that device, and a group that holds those ranks."
            )
        return owner, capture

    def _backend(self) -> str | None:
        """The name of the group's backend for our device."""
        try:
            return self._require_open()._get_backend(self._device.name).name()
        except RuntimeError:
            return None

    def _admit_fallback(self, route: Route, capture: Capture | None) -> None:
        backend, device = self._backend(), self._device.name
        is_hosted = backend == "gloo" and device.type == "cuda"
        if len(self._ranks) > 1 and (backend is None or (is_hosted and capture is not None)):
            raise UsageError(
                f"{self._name!r} must use torch.distributed here ({route.reason}), but its group "
                f"cannot {'capture' if backend else 'reduce'} tensors on {device}. "
                f"Give it a {'gloo' if device.type == 'cpu' else 'NCCL'} group."
            )
        self._log_once(route)

    def _log_once(self, route: Route) -> None:
        if route.reason not in self._logged_reasons:
            self._logged_reasons.add(route.reason)
            events.info("route.fallback", name=self._name, reason=route.reason)

    def _fall_back(
        self, tensor: torch.Tensor, call: str, owner: Owner | None, capture: Capture | None
    ) -> None:
        if len(self._ranks) == 1:
            return
        if owner is not None and (capture is None or not self._is_connected):
            # Nothing can call a rank back out of the group's collective, so none enters alone.
            owner.agree(call, ranks=self._ranks, compare=False)
        options = dist.AllreduceOptions()
        options.asyncOp = False
        if capture is None:
            options.timeout = datetime.timedelta(seconds=self._timeout)
        group = self._require_open()
        try:
            with self._device.setting_up():  # NCCL connects at its first call, even a captured one
                work = group.allreduce([tensor], options)
            if work is not None:
                work.wait()
        except RuntimeError as error:
            error.add_note(f"It was raised by {call}, on rank {global_rank()}.")
            raise
        self._is_connected = True


def _warn_if_unclosed(name: str, channels: Channels) -> None:
    if channels.unreleased():
        warnings.warn(
            f"{name!r} was dropped with channels, which stay allocated. "
            "Call close() on every rank.",
            ResourceWarning,
            stacklevel=1,
        )
