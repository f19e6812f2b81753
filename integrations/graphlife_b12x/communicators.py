"""Gives b12x's two pools the calls of graphlife's communicators, which are also their fallback."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch.distributed as dist
from torch import Tensor

import graphlife
from graphlife import UsageError
from graphlife_b12x import releases
from graphlife_b12x.pool import DeviceLike, Pool


class AllReduce(Pool[graphlife.OneShotAllReduce]):
    """b12x's one-shot all-reduce, with a channel for each ``CaptureSession`` that calls it.

    Making, calling and closing it are collective. A call's ``plan`` is b12x's, if it takes one.

    Args:
        group: The ranks that sum.
        device: By default the current GPU, else the CPU.
        timeout: Seconds for each wait for peers. Calls in a session use that session's.
        options: For b12x's ``OneshotAllReducePool``, such as ``max_size``.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        device: DeviceLike = None,
        timeout: float = 120.0,
        **options: Any,
    ) -> None:
        fallback = graphlife.OneShotAllReduce
        super().__init__(releases.ALL_REDUCE, group, device, timeout, options, fallback)

    def all_reduce(self, x: Tensor, *, plan: object = None) -> Tensor:
        """The sum of ``x`` over the group. ``x`` is left alone."""
        if self._fallback is not None:
            return self._fallback.all_reduce(x)
        total: Tensor = self._call("all_reduce", {"x": x}, lambda: {"out": x.shape}, plan)
        return total

    def all_reduce_add_rms_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, plan: object = None
    ) -> tuple[Tensor, Tensor]:
        """``(normed, new_residual)``: the sum plus ``residual``, and first its RMS norm."""
        if self._fallback is not None:
            return self._fallback.all_reduce_add_rms_norm(x, residual, weight, eps)

        def outputs() -> dict[str, Sequence[int]]:
            if (rows := math.prod(x.shape[:-1])) > releases.MAX_FUSED_ROWS:
                raise UsageError(
                    f"x of {self._name!r} has {rows} rows, and b12x fuses at most "
                    f"{releases.MAX_FUSED_ROWS}. Split it, or call all_reduce() and then the norm."
                )
            return {"out": x.shape, "residual_out": x.shape}

        inputs = {"x": x, "residual": residual, "weight": weight}
        normed, total = self._call(
            "all_reduce_fused_add_rms_norm", inputs, outputs, plan, epsilon=eps
        )
        return normed, total


class DcpExchange(Pool[graphlife.DcpExchange]):
    """b12x's DCP gather and merge, with a channel for each ``CaptureSession`` that calls it.

    Making, calling and closing it are collective. A call's ``plan`` is b12x's, if it takes one.

    Args:
        group: The ranks that share the keys.
        max_tokens: The largest batch.
        num_heads: The heads of all ranks together.
        head_dim: The length of a head's output.
        query_dim: The length of a head's query; by default ``head_dim``.
        device: By default the current GPU, else the CPU.
        timeout: Seconds for each wait for peers. Calls in a session use that session's.
        options: The others of b12x's ``DcpAllToAllPool``, such as ``max_concurrent_channels``.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        max_tokens: int,
        num_heads: int,
        head_dim: int,
        query_dim: int | None = None,
        device: DeviceLike = None,
        timeout: float = 120.0,
        **options: Any,
    ) -> None:
        sizes: Any = {"max_tokens": max_tokens, "num_heads": num_heads, "head_dim": head_dim}
        fallback = functools.partial(graphlife.DcpExchange, **sizes, query_dim=query_dim)
        geometry = {
            "max_batch_size": max_tokens,
            "total_heads": num_heads,
            "head_dim": head_dim,
            "query_head_dim": head_dim if query_dim is None else query_dim,
        }
        if twice := sorted(geometry.keys() & options.keys()):
            raise UsageError(
                f"b12x dcp does not take {', '.join(twice)}. Pass max_tokens, num_heads and "
                "query_dim, as for graphlife.DcpExchange."
            )
        super().__init__(releases.DCP, group, device, timeout, geometry | options, fallback)
        self._gathered = (num_heads, geometry["query_head_dim"])
        self._merged = (num_heads // group.size(), head_dim)

    def all_gather_heads(self, q: Tensor, *, plan: object = None) -> Tensor:
        """Every rank's ``[B, H/N, query_dim]`` as ``[B, H, query_dim]``, in rank order."""
        if self._fallback is not None:
            return self._fallback.all_gather_heads(q)
        gathered: Tensor = self._call(
            "all_gather_heads", {"q": q}, lambda: {"out": (*q.shape[:1], *self._gathered)}, plan
        )
        return gathered

    def lse_reduce(
        self, out: Tensor, lse: Tensor, *, base: Literal["e", "2"], plan: object = None
    ) -> Tensor:
        """Merge ``[B, H, head_dim]`` by its fp32 ``[B, H]`` into this rank's heads."""
        if self._fallback is not None:
            return self._fallback.lse_reduce(out, lse, base=base)
        if base not in ("e", "2"):
            raise UsageError(f"base of {self._name!r} is {base!r}. Pass 'e' or '2'.")
        merged: Tensor = self._call(
            "lse_reduce_scatter",
            {"out": out, "lse": lse},
            lambda: {"out": (*out.shape[:1], *self._merged)},
            plan,
            is_lse_base_on_e=base == "e",
        )
        return merged
