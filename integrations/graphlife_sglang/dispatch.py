"""Offers each all-reduce and DCP exchange to our kernels. What they decline goes on in SGLang."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphlife.engine.dispatch import OTHER_STAGE, Geometry, base_of
from graphlife.engine.hook_points import Function
from graphlife_sglang.rank import SchedulerState, for_scheduler, parallel_state, srt

_NORM_VARIANTS = (
    "variance_size_override",
    "cast_x_before_out_mul",
    "fp32_residual",
    "override_orig_dtype",
)


def enable(state: SchedulerState, option: Callable[[str], Any], model: Any) -> None:
    def all_reduce() -> str | None:
        is_fused = option("flashinfer_allreduce_fusion_backend")
        bypasses = ["the calls that SGLang fuses with a norm"] if is_fused else []
        return state.dispatch.enable_all_reduce(state.tp_group, state.tp_group, bypasses)

    def dcp() -> str | None:
        group = parallel_state().get_dcp_group() if option("dcp_size") > 1 else None
        geometry = geometry_of(model, parallel_state().get_attn_tp_group().world_size)
        requests = option("max_running_requests")
        tokens = requests and requests * (option("speculative_num_draft_tokens") or 1)
        return state.dispatch.enable_dcp(group, group, state.tp_group, tokens, [geometry])

    is_deterministic = option("enable_deterministic_inference")
    obstacles = {
        "multiplexing runs prefill and decode at once": option("enable_pdmux"),
        "deterministic inference needs one algorithm for all sizes": is_deterministic,
        "a restored graph would have no channel": option("cuda_graph_persistence"),
        OTHER_STAGE: not parallel_state().get_pp_group().is_first_rank,
    }
    state.dispatch.enable(obstacles, all_reduce, dcp)


@for_scheduler
def before_attention(
    state: SchedulerState,
    original: Function,
    plan: Any,
    owed: Any,
    residual: Tensor,
    forward_batch: Any,
    post_residual_addition: Tensor | None,
    **options: Any,
) -> Any:
    """Fuse the sum that the previous layer has left, if SGLang's own kernels decline it."""
    results = original(plan, owed, residual, forward_batch, post_residual_addition, **options)
    is_plain = isinstance(owed, srt("layers.layer_boundary.output").UnreducedOutput)
    if results is not None or not is_plain:
        return results
    if post_residual_addition is not None or getattr(owed, "complete_sum", None):  # from 0.5.23
        return None
    return _sum_and_norm(state, owed.group, owed.partial, residual, plan.norm)


@for_scheduler
def before_mlp(
    state: SchedulerState,
    original: Function,
    plan: Any,
    hidden_states: Tensor,
    residual: Tensor,
    forward_batch: Any,
    **options: Any,
) -> Any:
    """Fuse the sum of the attention's output, if SGLang's own kernels decline it."""
    results = original(plan, hidden_states, residual, forward_batch, **options)
    if results is not None or not options.get("use_attn_tp_group", True):
        return results
    group = parallel_state().get_attn_tp_group()
    return _sum_and_norm(state, group, hidden_states, residual, plan.norm)


def _sum_and_norm(
    state: SchedulerState, group: Any, x: Tensor, residual: Tensor | None, norm: Any
) -> tuple[Tensor, Tensor] | None:
    """A norm that rounds in a way of its own stays a separate call."""
    if type(norm) is not srt("layers.layernorm").RMSNorm:
        return None
    if residual is None or not len(x) or any(getattr(norm, name, None) for name in _NORM_VARIANTS):
        return None
    operands = x, residual, norm.weight, norm.variance_epsilon
    return state.dispatch.all_reduce_add_rms_norm(group, *operands)


def geometry_of(model: Any, ranks: int) -> Geometry:
    heads = model.get_num_attention_heads(ranks)
    if model.attention_arch.name == "MLA":  # whose output is its latent
        return heads, model.kv_lora_rank + model.qk_rope_head_dim, model.kv_lora_rank
    return heads, model.head_dim, model.v_head_dim


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor that is enough to ask for a route, so a declined call costs no copy."""
    return torch.empty((), dtype=dtype, device=device).expand(shape)


@for_scheduler
def gather_mla(
    state: SchedulerState,
    original: Function,
    q_nope_out: Tensor,
    q_pe: Tensor,
    *more: Any,
    **options: Any,
) -> Any:
    """Gather both parts at once. A query to be cast stays with SGLang, for its rounding."""
    *rows, latent = q_nope_out.shape
    dtype = torch.promote_types(q_nope_out.dtype, q_pe.dtype)
    query = _placeholder((*rows, latent + q_pe.shape[-1]), dtype, q_pe.device)
    is_cast = any(extra not in (None, q_pe.dtype) for extra in (*more, *options.values()))
    group = None if is_cast else parallel_state().get_dcp_group()
    if group is None or (exchange := state.dispatch.for_gather(group, query)) is None:
        return original(q_nope_out, q_pe, *more, **options)
    gathered = exchange.all_gather_heads(torch.cat([q_nope_out, q_pe], dim=-1))
    return tuple(gathered.tensor_split([latent], dim=-1))


@for_scheduler
def merge_mha(
    state: SchedulerState,
    original: Function,
    cp_attn_out: Tensor,
    cp_attn_lse: Tensor,
    cp_group: Any,
    return_lse: bool = False,
) -> Any:
    """Send Triton's fp32 outputs in the model's dtype, to which SGLang casts them anyway."""
    narrowed = _placeholder(cp_attn_out.shape, state.dtype, cp_attn_out.device)
    is_fp32 = cp_attn_out.dtype == torch.float32
    exchange = state.dispatch.for_merge(cp_group, narrowed, cp_attn_lse) if is_fp32 else None
    if exchange is None:
        return original(cp_attn_out, cp_attn_lse, cp_group, return_lse)
    out = cp_attn_out.to(state.dtype)
    merged, lse = exchange.lse_reduce(out, cp_attn_lse, base="e", return_lse=True)
    return (merged.float(), lse) if return_lse else merged.float()


@for_scheduler
def merge_mla(
    state: SchedulerState,
    original: Function,
    cp_attn_out: Tensor,
    cp_attn_lse: Tensor,
    cp_group: Any,
    ctx: object = None,
    is_lse_base_on_e: bool = False,
) -> Any:
    """Return the heads first, as SGLang does."""
    if (exchange := state.dispatch.for_merge(cp_group, cp_attn_out, cp_attn_lse)) is None:
        return original(cp_attn_out, cp_attn_lse, cp_group, ctx, is_lse_base_on_e)
    base = base_of(is_lse_base_on_e)
    return exchange.lse_reduce(cp_attn_out, cp_attn_lse, base=base, head_major=True).transpose(0, 1)


@for_scheduler
def merge_a2a(
    state: SchedulerState,
    original: Function,
    cp_attn_out: Tensor,
    cp_attn_lse: Tensor,
    cp_group: Any,
    is_lse_base_on_e: bool = True,
    *more: Any,
    **options: Any,
) -> Any:
    if (exchange := state.dispatch.for_merge(cp_group, cp_attn_out, cp_attn_lse)) is None:
        return original(cp_attn_out, cp_attn_lse, cp_group, is_lse_base_on_e, *more, **options)
    return exchange.lse_reduce(cp_attn_out, cp_attn_lse, base=base_of(is_lse_base_on_e))
