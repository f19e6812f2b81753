"""Calls each DCP function of SGLang in a scheduler, through our hook and without it."""

import inspect
import json
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.engines.watching import epochs


def _calls(group, layer, device):
    """Rank 1 has no keys for the first token. The second size is above the channel's."""
    from sglang.srt.layers.dcp import comm

    heads = layer.tp_q_head_num
    torch.manual_seed(group.rank)
    for tokens in (3, 5):
        out = torch.randn(tokens, 2 * heads, layer.v_head_dim, device=device).half()
        lse = 3 * torch.randn(tokens, 2 * heads, device=device)
        if group.rank_in_group == 1:
            out[0], lse[0] = 0, -torch.inf
        q = out[:, :heads].contiguous()
        yield "gather", tokens, type(group).all_gather, (group, q, 1), {}
        yield "gather MLA", tokens, comm.all_gather_q_for_mla_decode, q.split([48, 16], -1), {}
        for with_lse in (False, True):
            arguments = out.float() * 1.0003, lse, group, with_lse  # between two values of fp16
            yield f"MHA {with_lse=}", tokens, comm.cp_lse_ag_out_rs_mha, arguments, {}
        for merge in (comm.cp_lse_ag_out_rs_mla, comm.dcp_a2a_lse_reduce):
            for base in ({}, {"is_lse_base_on_e": True}, {"is_lse_base_on_e": False}):
                yield f"{merge.__name__} {base}", tokens, merge, (out, lse, group), base


def _results(function, arguments, options):
    copies = (each.clone() if torch.is_tensor(each) else each for each in arguments)
    results = function(*copies, **options)
    return results if isinstance(results, tuple) else (results,)


def compare_dcp(scheduler):
    from sglang.srt.distributed.parallel_state import get_dcp_group

    from graphlife_sglang.rank import current

    device, rows = current.dispatch._device, []
    layer = scheduler.tp_worker.model_runner.model.model.layers[0].self_attn.attn
    for name, tokens, hooked, *call in _calls(get_dcp_group(), layer, device):
        before = epochs(current)
        theirs = _results(inspect.unwrap(hooked), *call)
        between = epochs(current)
        pairs = list(zip(theirs, _results(hooked, *call), strict=True))
        forms = [[[str(t.dtype), [*t.shape], t.is_contiguous()] for t in pair] for pair in pairs]
        error = torch.cat([(a.float() - b.float()).flatten() for a, b in pairs]).abs().max().item()
        ran = [before != between, between != epochs(current)]
        rows.append({"name": name, "tokens": tokens, "forms": forms, "error": error, "ran": ran})
    Path(f"dcp-{dist.get_rank()}.json").write_text(json.dumps(rows))
