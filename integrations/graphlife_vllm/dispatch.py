"""Offers each all-reduce and DCP exchange to our kernels. What they decline goes on in vLLM."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from graphlife.engine.dispatch import OTHER_STAGE, Geometry, base_of
from graphlife.engine.features import FUSED_NORM
from graphlife.engine.hook_points import Function, is_wrapped
from graphlife_vllm import fused_norm
from graphlife_vllm.rank import WorkerState, envs, parallel_state


def enable(state: WorkerState) -> None:
    config, tp_group = state.config, parallel_state().get_tp_group()
    parallel, compilation = config.parallel_config, config.compilation_config

    def all_reduce() -> str | None:
        is_fused = compilation.mode and compilation.pass_config.fuse_allreduce_rms
        bypasses = ["the calls that vLLM fuses with a norm"] if is_fused else []
        return state.dispatch.enable_all_reduce(tp_group, tp_group.device_communicator, bypasses)

    def dcp() -> str | None:
        group = parallel_state().get_dcp_group()
        per_request = 1 + getattr(config.speculative_config, "num_speculative_tokens", 0)
        tokens = config.scheduler_config.max_num_seqs * per_request
        if len(bypasses := _dcp_bypasses(config)) == 2:
            return f"vLLM keeps {' and '.join(bypasses)}"
        comm, geometries = group.device_communicator, _geometries(config)
        return state.dispatch.enable_dcp(group, comm, tp_group, tokens, geometries, bypasses)

    obstacles = {
        "micro-batches run on several threads": parallel.use_ubatching,
        "elastic expert parallelism replaces its groups": parallel.enable_elastic_ep,
        "batch invariance needs one algorithm for all sizes": envs().VLLM_BATCH_INVARIANT,
        OTHER_STAGE: not parallel_state().get_pp_group().is_last_rank,
    }
    is_wanted = FUSED_NORM in state.features.on and tp_group.world_size > 1
    state.dispatch.enable(obstacles, all_reduce, dcp)
    if is_wanted and (reason := fused_norm.enable(state, tp_group)):
        state.features.switch_off(FUSED_NORM, reason)


def _attention_layers(config: Any) -> Iterator[Any]:
    for layer in config.compilation_config.static_forward_context.values():
        if all(hasattr(layer, field) for field in ("impl", "num_heads", "head_size")):
            yield layer


def _geometries(config: Any) -> Iterator[Geometry]:
    """MLA's output is its latent. For an all-to-all, vLLM may project that to a value first."""
    for layer in _attention_layers(config):
        latent = getattr(layer, "kv_lora_rank", None)
        yield layer.num_heads, layer.head_size, latent or layer.head_size
        if getattr(getattr(layer, "dcp_manager", None), "v_up_proj_combine", None):
            yield layer.num_heads, layer.v_head_dim, layer.v_head_dim


def _dcp_bypasses(config: Any) -> list[str]:
    """Name the MLA calls that use multicast or prefill context parallelism instead."""
    found = (getattr(layer, "dcp_manager", None) for layer in _attention_layers(config))
    managers = list(filter(None, found))
    methods = (getattr(each.combine, "func", None) for each in managers)
    merges = (getattr(method, "__func__", method) for method in methods)
    bypasses = {
        "MLA's query gather": any(each.query_gather != each._gather_query for each in managers),
        "MLA's merge": not all(map(is_wrapped, merges)),
    }
    return [what for what, is_true in bypasses.items() if is_true]


def combine(
    find_mask: Callable[[], Function],
    state: WorkerState,
    original: Function,
    cp_attn_out: Tensor,
    cp_attn_lse: Tensor,
    cp_group: Any,
    ctx: object = None,
    return_lse: bool = False,
    is_lse_base_on_e: bool = True,
    *more: Any,
    **options: Any,
) -> Any:
    if not more and options.keys() <= {"seq_lens", "query_start_loc", "out"}:
        shards = options.get("seq_lens"), options.get("query_start_loc")
        operands = cp_attn_out, cp_attn_lse, is_lse_base_on_e, *shards
        if results := _merge(find_mask, state, cp_group, *operands):
            merged, lse = results
            if options.get("out") is not None:
                merged = options["out"].copy_(merged)
            return (merged, lse) if return_lse else merged
    known = cp_attn_out, cp_attn_lse, cp_group, ctx, return_lse, is_lse_base_on_e
    return original(*known, *more, **options)


def direct_combine(
    find_mask: Callable[[], Function],
    state: WorkerState,
    original: Function,
    manager: Any,
    direct_workspace: object,
    partial_output: Tensor,
    partial_lse: Tensor,
    is_lse_base_on_e: bool,
    seq_lens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    **options: Any,
) -> Any:
    """Wrap MLA's merge over symmetric memory."""
    operands = partial_output, partial_lse, is_lse_base_on_e, seq_lens, query_start_loc
    results = None if options else _merge(find_mask, state, manager.group, *operands)
    return results[0] if results else original(manager, direct_workspace, *operands, **options)


def _merge(
    find_mask: Callable[[], Function],
    state: WorkerState,
    group: Any,
    out: Tensor,
    lse: Tensor,
    is_lse_base_on_e: bool,
    seq_lens: Tensor | None,
    query_start_loc: Tensor | None,
) -> tuple[Tensor, Tensor] | None:
    lse = lse.squeeze(-1) if lse.ndim == 3 else lse  # as FlashMLA's is
    if not (exchange := state.dispatch.for_merge(group.device_communicator, out, lse)):
        return None
    if seq_lens is not None and query_start_loc is not None and lse.is_cuda:
        from graphlife_vllm.empty_shards import masked

        lse = masked(lse, seq_lens, query_start_loc)
    elif seq_lens is not None:
        lse = lse.clone()
        find_mask()(lse, seq_lens, query_start_loc)
    return exchange.lse_reduce(out, lse, base=base_of(is_lse_base_on_e), return_lse=True)
