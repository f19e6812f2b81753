"""Offers an engine's all-reduces and DCP (decode context parallel) exchanges to our kernels."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphlife.comm.all_reduce import OneShotAllReduce
from graphlife.comm.backend import Base
from graphlife.comm.dcp import DcpExchange
from graphlife.comm.gradients import without_gradient as without_gradient  # for b12x's calls
from graphlife.comm.schedules import DEFAULT_CUTOFF, Operation
from graphlife.core.scope import current_scope
from graphlife.devices.selection import resolve
from graphlife.engine.features import ALL_REDUCE, DCP, FeatureSet, first_reason
from graphlife.engine.settings import EngineSettings
from graphlife.monitor.steps import count_call

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MAX_TOKENS = 256
"""Caps the DCP batch, because a channel grows with it and every session has one."""

OTHER_STAGE = "another pipeline stage sends the tokens, and would not learn of a broken collective"

_REDUCES, _GATHERS, _MERGES = "all-reduces", "DCP gathers", "DCP merges"
_NORMS = "all-reduces with their norm"
_LABELS = {_REDUCES: "all_reduce", _GATHERS: "dcp_gather", _MERGES: "dcp_merge"}

Geometry = tuple[int, int, int]
"""This rank's number of heads, the length of a query, and the length of an output."""

Enabler = Callable[[], str | None]
"""Enables a feature, or returns why it stays off."""


def base_of(is_lse_base_on_e: bool) -> Base:
    return "e" if is_lse_base_on_e else "2"


class Dispatch:
    """Holds graphlife's communicators, each under the ``engine_comm`` whose calls it takes.

    Enabling is collective, and every reason to leave a feature off is the same on all ranks. The
    boot line names the ``bypasses``: calls that never reach our wrappers. When an offer returns
    None, the engine runs the call itself. A ``group`` is the engine's ``GroupCoordinator``.
    """

    def __init__(self, settings: EngineSettings, device: torch.device, features: FeatureSet):
        self.communicators: list[OneShotAllReduce | DcpExchange] = []
        self.channel_bytes = 0  # for each session
        self.max_bytes = settings.all_reduce_max_bytes
        self._options: dict[str, Any] = {"device": device, "timeout": settings.timeout}
        self._device = device
        self._is_capturing = resolve(device, "the engine").is_capturing
        self._features = features
        self._all_reduces: dict[object, OneShotAllReduce] = {}
        self._gathers: dict[tuple[object, tuple[int, ...]], DcpExchange] = {}
        self._merges: dict[tuple[object, tuple[int, ...]], DcpExchange] = {}
        self._taken: collections.Counter[str] = collections.Counter()

    def enable(self, obstacles: Mapping[str, object], all_reduce: Enabler, dcp: Enabler) -> None:
        """Enable each feature that is wanted, unless one of ``obstacles`` is true."""
        obstacle = first_reason(obstacles)
        for feature, enable in ((ALL_REDUCE, all_reduce), (DCP, dcp)):
            is_due = feature in self._features.on and feature not in self._features.details
            if is_due and (reason := obstacle or enable()):
                self._features.switch_off(feature, reason)

    def enable_all_reduce(
        self, group: Any, engine_comm: object, bypasses: Sequence[str] = ()
    ) -> str | None:
        if group.world_size == 1:
            return "there is one tensor-parallel rank"
        # A cutoff is measured against NCCL, and tells nothing of the engine's custom all-reduce.
        has_custom = not getattr(getattr(engine_comm, "ca_comm", None), "disabled", True)
        max_bytes = self.max_bytes or (DEFAULT_CUTOFF if has_custom else None)
        reduce = OneShotAllReduce(group.device_group, max_bytes=max_bytes, **self._options)
        if reason := self._adopt_or_close(reduce, ()):
            return reason
        self._all_reduces[engine_comm] = reduce
        kib = reduce._limits[Operation.ALL_REDUCE] / 1024
        self._describe(ALL_REDUCE, f"{group.world_size} ranks, up to {kib:g} KiB", bypasses)
        return None

    def enable_dcp(
        self,
        group: Any,
        engine_comm: object,
        tp_group: Any,
        tokens: int | None,
        geometries: Iterable[Geometry],
        bypasses: Sequence[str] = (),
    ) -> str | None:
        if group is None or group.world_size == 1:
            return "there is one decode-context-parallel rank"
        if not set(group.ranks) <= set(tp_group.ranks):  # only those capture the same graphs
            return "its group reaches beyond the tensor-parallel group"
        if group.world_size < tp_group.world_size:
            return (
                "the rank that sends tokens would not learn of a broken exchange in another group"
            )
        tokens = min(tokens or _MAX_TOKENS, _MAX_TOKENS)
        reason: str | None = "the model has no attention layer"
        for heads, query_dim, head_dim in sorted(set(geometries)):
            rows = heads * group.world_size, head_dim
            exchange = DcpExchange(
                group.device_group,
                max_tokens=tokens,
                num_heads=rows[0],
                head_dim=head_dim,
                query_dim=query_dim,
                **self._options,
            )
            if not (reason := self._adopt_or_close(exchange, rows)):
                self._gathers[engine_comm, (heads, query_dim)] = exchange
                self._merges[engine_comm, rows] = exchange
        if not self._merges:
            return reason
        sizes = (each._largest_batches() for each in self._merges.values())
        gather, merge = map(min, zip(*sizes, strict=True))
        most = (
            f"{merge} tokens" if gather == merge else f"{gather} tokens to gather, {merge} to merge"
        )
        self._describe(DCP, f"{group.world_size} ranks, up to {most}", bypasses)
        return None

    def adopt(self, communicator: OneShotAllReduce | DcpExchange) -> None:
        """Keep it, and open its eager channel now, so that the engine's memory profile sees it."""
        communicator._names_threads = False
        self.communicators.append(communicator)
        self.channel_bytes += communicator._open_channel()

    def check(self) -> None:
        """Raise `ChannelBroken` if a collective has given up. Any thread may call it.

        It reads host memory only, so call it once a step's result has reached the host.
        """
        for communicator in self.communicators:
            for channel in tuple(communicator._channels._open.values()):
                channel.check()

    def count_calls(self) -> dict[str, int]:
        """Count the calls that our kernels have taken, for each feature that is on."""
        on = self._features.on
        kinds = [_REDUCES] * (ALL_REDUCE in on) + [_GATHERS, _MERGES] * (DCP in on)
        kinds += [_NORMS] * bool(self._taken[_NORMS])  # some models have none
        return {kind: self._taken[kind] for kind in kinds}

    def all_reduce(self, engine_comm: object, x: Tensor) -> Tensor | None:
        reduce = self._all_reduces.get(engine_comm) if x.dtype in _FLOATS else None
        return reduce.all_reduce(x) if reduce and self._takes(reduce, x, _REDUCES) else None

    def all_reduce_add_rms_norm(
        self, engine_comm: object, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor] | None:
        """A declined call is not counted, since its all-reduce is offered next."""
        reduce = self._all_reduces.get(engine_comm) if x.dtype in _FLOATS else None
        is_alike = x.dtype == residual.dtype == weight.dtype and x.device == weight.device
        fits = is_alike and residual.shape == x.shape and weight.shape == x.shape[-1:]
        if not (reduce and fits and self._can_take(reduce, x)):
            return None
        self._count(_REDUCES, is_taken=True)
        self._taken[_NORMS] += 1
        return reduce.all_reduce_add_rms_norm(x, residual, weight, eps)

    def all_gather(self, engine_comm: object, q: Tensor, dim: int) -> Tensor | None:
        exchange = self.for_gather(engine_comm, q) if dim in (1, -2) else None
        return exchange.all_gather_heads(q) if exchange else None

    def for_gather(self, engine_comm: object, q: Tensor) -> DcpExchange | None:
        exchange = self._gathers.get((engine_comm, q.shape[1:]))
        return exchange if exchange and self._takes(exchange, q, _GATHERS) else None

    def for_merge(self, engine_comm: object, out: Tensor, lse: Tensor) -> DcpExchange | None:
        exchange = self._merges.get((engine_comm, out.shape[1:]))
        fits = lse.dtype == torch.float32 and lse.shape == out.shape[:2]
        return exchange if exchange and fits and self._takes(exchange, out, _MERGES) else None

    def _describe(self, feature: str, details: str, bypasses: Sequence[str]) -> None:
        self._features.details[feature] = ", but not ".join([details, *bypasses])

    def _adopt_or_close(
        self, communicator: OneShotAllReduce | DcpExchange, rows: tuple[int, ...]
    ) -> str | None:
        empty = torch.empty(0, *rows, dtype=torch.float16, device=self._device)
        route = communicator.route(empty)
        if route.backend != "kernel" or not communicator._has_channels:
            communicator.close()
            return route.reason if route.backend != "kernel" else "NCCL is faster at every size"
        self.adopt(communicator)
        return None

    def _takes(self, communicator: OneShotAllReduce | DcpExchange, x: Tensor, kind: str) -> bool:
        self._count(kind, is_taken := self._can_take(communicator, x))
        return is_taken

    def _can_take(self, communicator: OneShotAllReduce | DcpExchange, x: Tensor) -> bool:
        fits = x.device == self._device and communicator.route(x).backend == "kernel"
        # A capture outside any session cannot open a channel.
        return fits and (current_scope() is not None or not self._is_capturing())

    def _count(self, kind: str, is_taken: bool) -> None:
        self._taken[kind] += is_taken
        count_call((_LABELS[kind], is_taken))
