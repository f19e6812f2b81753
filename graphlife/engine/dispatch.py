"""Offers an engine's all-reduces and DCP exchanges to our kernels."""

import collections
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from graphlife.comm.all_reduce import OneShotAllReduce
from graphlife.comm.backend import Base
from graphlife.comm.dcp import DcpExchange
from graphlife.core import events
from graphlife.core.identity import global_rank
from graphlife.engine.boots import Engine
from graphlife.engine.features import ALL_REDUCE, CAPTURE, DCP
from graphlife.engine.hook_points import Survey

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_TOKENS = 256
"""A channel grows with the batch, and every owner has one."""

_SUMS, _GATHERS, _MERGES = "all-reduces", "DCP gathers", "DCP merges"

Geometry = tuple[int, int, int]
"""This rank's heads, and the lengths of a query and an output."""

Attempt = Callable[[], str | None]
"""Connects a feature, or returns why not."""


def base_of(is_lse_base_on_e: bool) -> Base:
    return "e" if is_lse_base_on_e else "2"


class Group(Protocol):
    """The ``GroupCoordinator`` of vLLM or SGLang."""

    world_size: int
    ranks: list[int]
    device_group: ProcessGroup


class Dispatch:
    """Connecting is collective, and every reason to leave a feature off is the same on all ranks.

    A ``via`` is the engine's object whose calls are taken. Where an offer gives ``None``, the call
    goes on in the engine.
    """

    def __init__(self, engine: Engine, features: Survey) -> None:
        self._engine = engine
        self._features = features
        self._sums: dict[object, OneShotAllReduce] = {}
        self._gathers: dict[tuple[object, tuple[int, ...]], DcpExchange] = {}
        self._merges: dict[tuple[object, tuple[int, ...]], DcpExchange] = {}
        self._taken: collections.Counter[str] = collections.Counter()

    def connect(self, obstacles: Mapping[str, object], sums: Attempt, dcp: Attempt) -> None:
        """Make each attempt that is wanted, unless one of ``obstacles`` is true."""
        obstacle = next((reason for reason, holds in obstacles.items() if holds), None)
        for feature, attempt in ((ALL_REDUCE, sums), (DCP, dcp)):
            is_due = feature in self._features.on and feature not in self._features.details
            if is_due and (reason := obstacle or attempt()):
                self._features.switch_off(feature, reason)

    def connect_sum(self, group: Group, via: object) -> str | None:
        if group.world_size == 1:
            return "there is one tensor-parallel rank"
        most = self._engine.settings.all_reduce_max_bytes
        reduce = OneShotAllReduce(group.device_group, max_bytes=most, **self._options())
        if reason := self._adopt(reduce, ()):
            return reason
        self._sums[via] = reduce
        self._features.details[ALL_REDUCE] = f"{group.world_size} ranks"
        return None

    def connect_dcp(
        self,
        group: Group | None,
        via: object,
        stage: Group,
        tokens: int | None,
        geometries: Iterable[Geometry],
    ) -> str | None:
        """Only the ranks of a ``stage`` capture the same graphs."""
        if group is None or group.world_size == 1:
            return "there is one decode-context-parallel rank"
        if not set(group.ranks) <= set(stage.ranks):
            return "its group reaches beyond the tensor-parallel group"
        tokens = min(tokens or _MOST_TOKENS, _MOST_TOKENS)
        reason: str | None = "the model has no attention layer"
        for heads, query_dim, head_dim in sorted(set(geometries)):
            rows = heads * group.world_size, head_dim
            exchange = DcpExchange(
                group.device_group,
                max_tokens=tokens,
                num_heads=rows[0],
                head_dim=head_dim,
                query_dim=query_dim,
                **self._options(),
            )
            if not (reason := self._adopt(exchange, rows)):
                self._gathers[via, (heads, query_dim)] = self._merges[via, rows] = exchange
        if not self._merges:
            return reason
        self._features.details[DCP] = f"{group.world_size} ranks, up to {tokens} tokens"
        return None

    def note_bypass(self, feature: str, what: str) -> None:
        """Say in the line at boot which calls of a connected feature never come to our hooks."""
        if feature in self._features.details:
            self._features.details[feature] += f", but not {what}"

    def announce_use(self, logger: logging.Logger) -> None:
        """Log what the boot has captured, and how many of its calls our kernels took."""
        on, graphs = self._features.on, self._engine.count_graphs()
        if CAPTURE not in on:
            return
        kinds = [_SUMS] * (ALL_REDUCE in on) + [_GATHERS, _MERGES] * (DCP in on)
        calls = {kind: self._taken[kind] for kind in kinds}
        events.info("adapter.booted", graphs=graphs, calls=calls)
        held = ", ".join(f"{count} in {scope}" for scope, count in graphs.items())
        taken = ", ".join(f"{count} {kind}" for kind, count in calls.items())
        logger.log(
            logging.INFO if graphs and all(calls.values()) else logging.WARNING,
            "graphlife holds %s on rank %d%s",
            f"{graphs.total()} graphs ({held})" if graphs else "no graph",
            global_rank(),
            f"; in the boot its kernels took {taken}" if calls else "",
        )

    def all_reduce(self, via: object, x: Tensor) -> Tensor | None:
        reduce = self._sums.get(via) if x.dtype in _FLOATS else None
        return reduce.all_reduce(x) if reduce and self._takes(reduce, x, _SUMS) else None

    def all_gather(self, via: object, q: Tensor, dim: int) -> Tensor | None:
        exchange = self.gatherer(via, q) if dim in (1, -2) else None
        return exchange.all_gather_heads(q) if exchange else None

    def gatherer(self, via: object, q: Tensor) -> DcpExchange | None:
        exchange = self._gathers.get((via, q.shape[1:]))
        return exchange if exchange and self._takes(exchange, q, _GATHERS) else None

    def merger(self, via: object, out: Tensor, lse: Tensor) -> DcpExchange | None:
        exchange = self._merges.get((via, out.shape[1:]))
        fits = lse.dtype == torch.float32 and lse.shape == out.shape[:2]
        return exchange if exchange and fits and self._takes(exchange, out, _MERGES) else None

    def _options(self) -> dict[str, Any]:
        return {"device": self._engine.device, "timeout": self._engine.settings.timeout}

    def _adopt(
        self, communicator: OneShotAllReduce | DcpExchange, rows: tuple[int, ...]
    ) -> str | None:
        nothing = torch.empty(0, *rows, dtype=torch.float16, device=self._engine.device)
        if (route := communicator.route(nothing)).backend != "kernel":
            communicator.close()
            return route.reason
        self._engine.adopt(communicator)
        return None

    def _takes(self, communicator: OneShotAllReduce | DcpExchange, x: Tensor, kind: str) -> bool:
        fits = x.device == self._engine.device and communicator.route(x).backend == "kernel"
        is_taken = fits and self._engine.can_communicate()
        self._taken[kind] += is_taken
        return is_taken
