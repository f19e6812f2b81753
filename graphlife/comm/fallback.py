"""Runs what the kernels cannot take on the process group's own collectives."""

import datetime
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from graphlife import _torch_compat
from graphlife.comm import formulas, identity
from graphlife.comm.backend import Base
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.device import Device
from graphlife.core.errors import ChannelBroken, UsageError, summarize
from graphlife.core.graph import GraphRecord
from graphlife.core.identity import global_rank
from graphlife.core.scope import Scope
from graphlife.core.storages import as_bytes
from graphlife.devices.cpu.graph import enqueue

SUMMABLE = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.complex64, torch.complex128),
)
"""The dtypes that both NCCL and gloo can sum, on every GPU."""


class CallSite(NamedTuple):
    """A call's description for the manifest, its scope, and the graph that is capturing it."""

    text: str
    scope: Scope | None
    capture: GraphRecord | None


class Fallback:
    """``backend`` names the group's backend for the device, if any. Every NCCL is "nccl".

    ``ranks`` are in the group's order. A caller first calls `meet`. One that has no channel's lock
    to keep other threads out holds ``lock``.
    """

    def __init__(
        self, group: dist.ProcessGroup, ranks: Ranks, device: Device, timeout: float
    ) -> None:
        self.lock = threading.Lock()
        self._group = group
        self._ranks = ranks
        self._device = device
        self._timeout = timeout
        self._captured: weakref.WeakKeyDictionary[Scope, set[str]] = weakref.WeakKeyDictionary()
        backend = _torch_compat.backend_of(group, device.name.type)
        is_nccl = isinstance(backend, _torch_compat.NCCL_BACKENDS)
        self.backend: str | None = "nccl" if is_nccl else backend and backend.name()
        self.can_be_captured = is_nccl or (backend is not None and device.name.type == "cpu")

    def require_usable(self, name: str, reason: str, site: CallSite) -> None:
        device = self._device.name
        is_via_host = self.backend == "gloo" and device.type == "cuda"
        if len(self._ranks) > 1 and (self.backend is None or (is_via_host and site.capture)):
            raise UsageError(
                f"{name!r} must use torch.distributed here ({reason}), but its group cannot "
                f"{'capture' if self.backend else 'send'} tensors on {device}. "
                f"Give it a {'gloo' if device.type == 'cpu' else 'NCCL'} group."
            )

    def meet(self, site: CallSite) -> None:
        """Vote in a session, since a rank that enters a collective alone cannot be called back.

        Ranks also vote before they capture each new size, for which NCCL may connect an algorithm.
        """
        text, scope, capture = site
        if scope is None or len(self._ranks) == 1:
            return
        if capture is None or text not in self._captured.get(scope, ()):
            step = text if capture is None else f"the capture of {text}"
            scope.agree(step, ranks=tuple(sorted(self._ranks)), compare=False)
            if capture is not None:
                self._captured.setdefault(scope, set()).add(text)

    def compare(self, site: CallSite, call: identity.Identity, *results: Tensor) -> None:
        """Raise unless every rank makes this call. gloo would end the process over another size.

        This is for a communicator that has no channels. It reads the identities on the host, so it
        leaves out NCCL's calls, for which the host must not wait.
        """
        text, scope, capture = site
        is_on_gpu = self.backend == "nccl" or (capture and self._device.name.type == "cuda")
        if len(self._ranks) == 1 or self.backend is None or is_on_gpu:
            return
        ours, where = call.tag.to_bytes(4) + call.description, "a replay" if capture else None
        timeout = min(self._timeout, scope.timeout) if scope and capture else self._timeout
        gather = functools.partial(_torch_compat.all_gather_single, self._group)

        def run(*results: Tensor) -> None:
            row = torch.frombuffer(bytearray(ours), dtype=torch.uint8).to(self._device.name)
            rows, options = (
                row.new_empty(len(self._ranks), len(row)),
                _torch_compat.AllgatherOptions(),
            )
            self._issue(text, where, timeout, options, gather, rows.view(-1), row)
            for peer, theirs in zip(self._ranks, map(bytes, rows.tolist()), strict=True):
                if theirs != ours:
                    formulas.spoil(*results)
                    sides = peer, theirs[4:], self._ranks[self._group.rank()], call.description
                    raise ChannelBroken(f"{identity.difference(*sides)}. {identity.REMEDY}.", peer)

        enqueue("graphlife_compare", run, *results)

    def all_reduce(self, site: CallSite, x: Tensor, total: Tensor) -> None:
        """This and the next two take the arguments of `graphlife.comm.backend.Kernels`."""
        total.copy_(x.contiguous())
        if len(self._ranks) > 1:
            real = torch.view_as_real(total) if total.is_complex() else total
            self._run(site, _torch_compat.AllreduceOptions(), self._group.allreduce, [real])

    def all_gather_heads(self, site: CallSite, q: Tensor, gathered: Tensor) -> None:
        formulas.join_heads(self.all_gather(site, as_bytes(q)), gathered)

    def lse_reduce(
        self, site: CallSite, out: Tensor, lse: Tensor, base: Base, *results: Tensor
    ) -> None:
        parts = self.all_to_all(site, formulas.split_heads(out, lse, len(self._ranks)))
        formulas.merge_shards(parts, base, *results)

    def all_gather(self, site: CallSite, row: Tensor) -> Tensor:
        """Return every rank's flat ``row``, stacked."""
        if len(self._ranks) == 1:
            return row.unsqueeze(0)
        rows = row.new_empty(len(self._ranks), len(row))
        gather = functools.partial(_torch_compat.all_gather_single, self._group)
        self._run(site, _torch_compat.AllgatherOptions(), gather, rows.view(-1), row)
        return rows

    def all_to_all(self, site: CallSite, rows: Tensor) -> Tensor:
        """Send each rank its row, and return the one from each."""
        if len(self._ranks) == 1:
            return rows
        received = torch.empty_like(rows)
        options = _torch_compat.AllToAllOptions()
        self._run(site, options, self._group.alltoall_base, received, rows, [], [])
        return received

    def _run(self, site: CallSite, options: Any, start: Callable[..., Any], *args: object) -> None:
        has_timeout = site.capture is None and self.backend != "nccl"  # nccl2 would end the process
        self._issue(site.text, None, self._timeout if has_timeout else None, options, start, *args)

    def _issue(
        self,
        text: str,
        where: str | None,
        timeout: float | None,
        options: Any,
        start: Callable[..., Any],
        *args: object,
    ) -> None:
        options.asyncOp = False
        if timeout is not None:
            options.timeout = datetime.timedelta(seconds=timeout)
        try:
            with self._device.setting_up():  # NCCL connects at its first call, even a captured one
                work = start(*args, options)
        except RuntimeError as error:
            error.add_note(f"It was raised by {text}, on rank {global_rank()}.")
            raise
        try:
            if work is not None:
                work.wait()
        except RuntimeError as error:
            raise ChannelBroken(
                f"{text} failed in {where or self.backend}: {summarize(error)}. Check that every "
                "rank makes the same calls, then make a new process group."
            ) from error
