"""Offers each all-reduce and DCP exchange to our kernels. What they decline goes on in vLLM."""

import importlib
from typing import Any, Literal

import torch
from torch import Tensor

from graphlife import DcpExchange, OneShotAllReduce
from graphlife_vllm import releases
from graphlife_vllm.rank import Hook, Rank, latest, parallel_state

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_TOKENS = 256
"""A channel grows with the batch, and every owner has one."""


def connect(here: Rank) -> None:
    """Collective. Every reason to leave a feature off is the same on all ranks."""
    for feature, make in ((releases.ALL_REDUCE, _connect_sum), (releases.DCP, _connect_dcp)):
        is_due = feature in here.features.on and feature not in here.details
        if is_due and (reason := _obstacle(here) or make(here)):
            here.features.switch_off(feature, reason)


def _obstacle(here: Rank) -> str | None:
    parallel = here.config.parallel_config
    if parallel.use_ubatching:
        return "micro-batches run on several threads"
    if parallel.enable_elastic_ep:
        return "elastic expert parallelism replaces its groups"
    if importlib.import_module("vllm.envs").VLLM_BATCH_INVARIANT:
        return "batch invariance needs one algorithm for all sizes"
    return None


def _connect_sum(here: Rank) -> str | None:
    group, engine = parallel_state().get_tp_group(), here.engine
    if group.world_size == 1:
        return "there is one tensor-parallel rank"
    reduce = OneShotAllReduce(
        group.device_group,
        max_bytes=engine.settings.all_reduce_max_bytes,
        device=engine.device,
        timeout=engine.settings.timeout,
    )
    route = engine.adopt(reduce).route(torch.empty(0, device=engine.device))
    if route.backend != "kernel":
        return route.reason
    here.reduce, here.reducing = reduce, group.device_communicator
    here.details[releases.ALL_REDUCE] = f"{group.world_size} ranks"
    return None


def _connect_dcp(here: Rank) -> str | None:
    state, engine, config = parallel_state(), here.engine, here.config
    group = state.get_dcp_group()
    if group.world_size == 1:
        return "there is one decode-context-parallel rank"
    if not set(group.ranks) <= set(state.get_tp_group().ranks):
        return "its group reaches beyond the tensor-parallel group"
    per_request = 1 + getattr(config.speculative_config, "num_speculative_tokens", 0)
    tokens = min(config.scheduler_config.max_num_seqs * per_request, _MOST_TOKENS)
    reason = "the model has no attention layer"
    for heads, query_dim, head_dim in _geometries(config):
        exchange = DcpExchange(
            group.device_group,
            max_tokens=tokens,
            num_heads=heads * group.world_size,
            head_dim=head_dim,
            query_dim=query_dim,
            device=engine.device,
            timeout=engine.settings.timeout,
        )
        rows = heads * group.world_size, head_dim
        route = exchange.route(torch.empty(0, *rows, dtype=torch.float16, device=engine.device))
        if route.backend == "kernel":
            here.gathers[heads, query_dim] = here.merges[rows] = engine.adopt(exchange)
        else:
            reason = route.reason
            exchange.close()
    if not here.merges:
        return reason
    here.gathering = group.device_communicator
    here.details[releases.DCP] = f"{group.world_size} ranks, up to {tokens} tokens"
    return None


def _geometries(config: Any) -> list[tuple[int, int, int]]:
    """This rank's heads, and the lengths of a query and an output. MLA's output is its latent."""
    layers = config.compilation_config.static_forward_context.values()
    return sorted(
        {
            (
                layer.num_heads,
                layer.head_size,
                getattr(layer, "kv_lora_rank", None) or layer.head_size,
            )
            for layer in layers
            if all(hasattr(layer, field) for field in ("impl", "num_heads", "head_size"))
        }
    )


def _takes(here: Rank, communicator: OneShotAllReduce | DcpExchange, x: Tensor) -> bool:
    is_usable = x.device == here.engine.device and here.engine.can_communicate()
    return is_usable and communicator.route(x).backend == "kernel"


def _all_reduce(here: Rank, original: Hook, communicator: Any, input_: Tensor) -> Any:
    reduce = here.reduce if communicator is here.reducing else None
    if reduce is not None and input_.dtype in _FLOATS and _takes(here, reduce, input_):
        return reduce.all_reduce(input_)
    return original(communicator, input_)


def _all_gather(
    here: Rank, original: Hook, communicator: Any, input_: Tensor, dim: int = -1
) -> Any:
    if communicator is here.gathering and dim in (1, -2):
        exchange = here.gathers.get(input_.shape[1:])
        if exchange is not None and _takes(here, exchange, input_):
            return exchange.all_gather_heads(input_)
    return original(communicator, input_, dim)


def _combine(
    here: Rank,
    original: Hook,
    cp_attn_out: Tensor,
    cp_attn_lse: Tensor,
    cp_group: Any,
    ctx: object = None,
    return_lse: bool = False,
    is_lse_base_on_e: bool = True,
    *more: Any,
    **options: Any,
) -> Any:
    is_ours = cp_group.device_communicator is here.gathering and cp_attn_lse.dtype == torch.float32
    exchange = here.merges.get(cp_attn_out.shape[1:]) if is_ours else None
    lse = cp_attn_lse.squeeze(-1) if cp_attn_lse.ndim == 3 else cp_attn_lse  # as FlashMLA's is
    is_understood = not more and options.keys() <= {"seq_lens", "query_start_loc", "out"}
    is_understood &= lse.shape == cp_attn_out.shape[:2]
    if exchange is None or not is_understood or not _takes(here, exchange, cp_attn_out):
        known = cp_attn_out, cp_attn_lse, cp_group, ctx, return_lse, is_lse_base_on_e
        return original(*known, *more, **options)

    if options.get("seq_lens") is not None:
        lse = lse.clone()
        mask = releases.seams(releases.installed())["mask"].find()
        mask(lse, options["seq_lens"], options.get("query_start_loc"))
    base: Literal["e", "2"] = "e" if is_lse_base_on_e else "2"
    merged, lse = exchange.lse_reduce(cp_attn_out, lse, base=base, return_lse=True)
    if options.get("out") is not None:
        merged = options["out"].copy_(merged)
    return (merged, lse) if return_lse else merged


HOOKS = {
    "all_reduce": latest(_all_reduce),
    "all_gather": latest(_all_gather),
    "combine": latest(_combine),
    "combine_a2a": latest(_combine),
}
