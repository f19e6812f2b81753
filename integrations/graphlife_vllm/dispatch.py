"""Offers each all-reduce and DCP exchange to our kernels. What they decline goes on in vLLM."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from graphlife.engine import Hook, base_of
from graphlife.engine.features import ALL_REDUCE, DCP
from graphlife_vllm import releases
from graphlife_vllm.rank import Rank, latest, parallel_state


def connect(here: Rank) -> None:
    config, stage = here.config, parallel_state().get_tp_group()
    parallel, variables = config.parallel_config, importlib.import_module("vllm.envs")

    def connect_dcp() -> str | None:
        group = parallel_state().get_dcp_group()
        per_request = 1 + getattr(config.speculative_config, "num_speculative_tokens", 0)
        tokens = config.scheduler_config.max_num_seqs * per_request
        via = group.device_communicator
        if len(bypasses := _dcp_bypasses(config)) == 2:
            return f"vLLM keeps {' and '.join(bypasses)}"
        reason = here.dispatch.connect_dcp(group, via, stage, tokens, _geometries(config))
        for bypass in bypasses:
            here.dispatch.note_bypass(DCP, bypass)
        return reason

    def connect_sum() -> str | None:
        reason = here.dispatch.connect_sum(stage, stage.device_communicator)
        compilation = config.compilation_config
        if compilation.mode and compilation.pass_config.fuse_allreduce_rms:
            here.dispatch.note_bypass(ALL_REDUCE, "the calls that vLLM fuses with a norm")
        return reason

    obstacles = {
        "micro-batches run on several threads": parallel.use_ubatching,
        "elastic expert parallelism replaces its groups": parallel.enable_elastic_ep,
        "batch invariance needs one algorithm for all sizes": variables.VLLM_BATCH_INVARIANT,
    }
    here.dispatch.connect(obstacles, connect_sum, connect_dcp)


def _attention_layers(config: Any) -> Iterator[Any]:
    for layer in config.compilation_config.static_forward_context.values():
        if all(hasattr(layer, field) for field in ("impl", "num_heads", "head_size")):
            yield layer


def _geometries(config: Any) -> Iterator[tuple[int, int, int]]:
    """MLA's output is its latent. For an all-to-all, vLLM may project that to a value first."""
    for layer in _attention_layers(config):
        latent = getattr(layer, "kv_lora_rank", None)
        yield layer.num_heads, layer.head_size, latent or layer.head_size
        if getattr(getattr(layer, "dcp_manager", None), "v_up_proj_combine", None):
            yield layer.num_heads, layer.v_head_dim, layer.v_head_dim


def _dcp_bypasses(config: Any) -> list[str]:
    """MLA layers may have chosen symmetric memory, or prefill context parallelism's own way."""
    found = (getattr(layer, "dcp_manager", None) for layer in _attention_layers(config))
    managers = list(filter(None, found))
    ours = releases.SEAMS["combine"].find(), releases.SEAMS["combine_a2a"].find()
    bypasses = {
        "MLA's query gather": any(each.query_gather != each._gather_query for each in managers),
        "MLA's merge": any(getattr(each.combine, "func", None) not in ours for each in managers),
    }
    return [what for what, is_so in bypasses.items() if is_so]


@functools.cache
def _mask() -> Any:
    return releases.SEAMS["mask"].find()


def _all_reduce(here: Rank, original: Hook, communicator: Any, input_: Tensor) -> Any:
    total = here.dispatch.all_reduce(communicator, input_)
    return original(communicator, input_) if total is None else total


def _all_gather(
    here: Rank, original: Hook, communicator: Any, input_: Tensor, dim: int = -1
) -> Any:
    gathered = here.dispatch.all_gather(communicator, input_, dim)
    return original(communicator, input_, dim) if gathered is None else gathered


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
    lse = cp_attn_lse.squeeze(-1) if cp_attn_lse.ndim == 3 else cp_attn_lse  # as FlashMLA's is
    exchange = here.dispatch.merger(cp_group.device_communicator, cp_attn_out, lse)
    if exchange is None or more or options.keys() - {"seq_lens", "query_start_loc", "out"}:
        known = cp_attn_out, cp_attn_lse, cp_group, ctx, return_lse, is_lse_base_on_e
        return original(*known, *more, **options)

    if options.get("seq_lens") is not None:
        lse = lse.clone()
        _mask()(lse, options["seq_lens"], options.get("query_start_loc"))
    merged, lse = exchange.lse_reduce(
        cp_attn_out, lse, base=base_of(is_lse_base_on_e), return_lse=True
    )
    if options.get("out") is not None:
        merged = options["out"].copy_(merged)
    return (merged, lse) if return_lse else merged


HOOKS = {
    "all_reduce": latest(_all_reduce),
    "all_gather": latest(_all_gather),
    "combine": latest(_combine),
    "combine_a2a": latest(_combine),
}
