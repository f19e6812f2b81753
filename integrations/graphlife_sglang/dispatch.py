"""Offers each all-reduce and DCP exchange to our kernels. What they decline goes on in SGLang."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphlife.engine import Hook, base_of
from graphlife.engine.features import ALL_REDUCE
from graphlife_sglang.rank import Rank, once_started, parallel_state


def connect(here: Rank, option: Callable[[str], Any], model: Any) -> None:
    def connect_dcp() -> str | None:
        group = parallel_state().get_dcp_group() if option("dcp_size") > 1 else None
        geometry = geometry_of(model, parallel_state().get_attn_tp_group().world_size)
        requests = option("max_running_requests")
        tokens = requests and requests * (option("speculative_num_draft_tokens") or 1)
        return here.dispatch.connect_dcp(group, group, here.stage, tokens, [geometry])

    def connect_sum() -> str | None:
        reason = here.dispatch.connect_sum(here.stage, here.stage)
        if option("flashinfer_allreduce_fusion_backend"):
            here.dispatch.note_bypass(ALL_REDUCE, "the calls that SGLang fuses with a norm")
        return reason

    obstacles = {
        "multiplexing runs prefill and decode at once": option("enable_pdmux"),
        "deterministic inference needs one algorithm for all sizes": option(
            "enable_deterministic_inference"
        ),
        "a restored graph would have no channel": option("cuda_graph_persistence"),
    }
    here.dispatch.connect(obstacles, connect_sum, connect_dcp)


def geometry_of(model: Any, ranks: int) -> tuple[int, int, int]:
    """MLA's output is its latent."""
    heads = model.get_num_attention_heads(ranks)
    if model.attention_arch.name == "MLA":
        return heads, model.kv_lora_rank + model.qk_rope_head_dim, model.kv_lora_rank
    return heads, model.head_dim, model.v_head_dim


def _outline(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Enough to ask for a route, so that no copy is made for a call that is declined."""
    return torch.empty((), dtype=dtype, device=device).expand(shape)


@once_started
def _all_reduce(here: Rank, original: Hook, group: Any, input_: Tensor, *a: Any, **k: Any) -> Any:
    total = here.dispatch.all_reduce(group, input_)
    return original(group, input_, *a, **k) if total is None else total


@once_started
def _all_gather(
    here: Rank,
    original: Hook,
    group: Any,
    input_: Tensor,
    dim: int = -1,
    output_tensor_list: list[Tensor] | None = None,
) -> Any:
    gathered = None if output_tensor_list else here.dispatch.all_gather(group, input_, dim)
    return original(group, input_, dim, output_tensor_list) if gathered is None else gathered


@once_started
def _gather_mla(
    here: Rank, original: Hook, q_nope_out: Tensor, q_pe: Tensor, *more: Any, **options: Any
) -> Any:
    """A query that SGLang casts on its way stays with SGLang, which has its own rounding."""
    *rows, latent = q_nope_out.shape
    dtype = torch.promote_types(q_nope_out.dtype, q_pe.dtype)
    both = _outline((*rows, latent + q_pe.shape[-1]), dtype, q_pe.device)
    is_cast = any(extra not in (None, q_pe.dtype) for extra in (*more, *options.values()))
    exchange = None if is_cast else here.dispatch.gatherer(parallel_state().get_dcp_group(), both)
    if exchange is None:
        return original(q_nope_out, q_pe, *more, **options)
    gathered = exchange.all_gather_heads(torch.cat([q_nope_out, q_pe], dim=-1))
    return tuple(gathered.tensor_split([latent], dim=-1))


@once_started
def _merge_mha(
    here: Rank,
    original: Hook,
    cp_attn_out: Tensor,
    cp_attn_lse: Tensor,
    cp_group: Any,
    return_lse: bool = False,
) -> Any:
    """Triton's outputs are in fp32. They travel in the model's dtype, in which they end up."""
    narrowed = _outline(cp_attn_out.shape, here.dtype, cp_attn_out.device)
    is_fp32 = cp_attn_out.dtype == torch.float32
    exchange = here.dispatch.merger(cp_group, narrowed, cp_attn_lse) if is_fp32 else None
    if exchange is None:
        return original(cp_attn_out, cp_attn_lse, cp_group, return_lse)
    out = cp_attn_out.to(here.dtype)
    merged, lse = exchange.lse_reduce(out, cp_attn_lse, base="e", return_lse=True)
    return (merged.float(), lse) if return_lse else merged.float()


@once_started
def _merge_mla(
    here: Rank,
    original: Hook,
    cp_attn_out: Tensor,
    cp_attn_lse: Tensor,
    cp_group: Any,
    ctx: object = None,
    is_lse_base_on_e: bool = False,
) -> Any:
    """Its result has the heads first."""
    if (exchange := here.dispatch.merger(cp_group, cp_attn_out, cp_attn_lse)) is None:
        return original(cp_attn_out, cp_attn_lse, cp_group, ctx, is_lse_base_on_e)
    base = base_of(is_lse_base_on_e)
    return exchange.lse_reduce(cp_attn_out, cp_attn_lse, base=base, head_major=True).transpose(0, 1)


@once_started
def _merge_a2a(
    here: Rank,
    original: Hook,
    cp_attn_out: Tensor,
    cp_attn_lse: Tensor,
    cp_group: Any,
    is_lse_base_on_e: bool = True,
    *more: Any,
    **options: Any,
) -> Any:
    if (exchange := here.dispatch.merger(cp_group, cp_attn_out, cp_attn_lse)) is None:
        return original(cp_attn_out, cp_attn_lse, cp_group, is_lse_base_on_e, *more, **options)
    return exchange.lse_reduce(cp_attn_out, cp_attn_lse, base=base_of(is_lse_base_on_e))


HOOKS = {
    "all_reduce": _all_reduce,
    "compiled_all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "gather_mla": _gather_mla,
    "merge_mha": _merge_mha,
    "merge_mla": _merge_mla,
    "merge_a2a": _merge_a2a,
}
