"""Stands in for the compiled kernels that SGLang speculates with, for drafts that are one chain."""

import torch


def _link(parents, chosen, lengths, mask, positions, index, child, sibling, topk, steps, width, _):
    index.copy_(torch.arange(index.numel()).view_as(index))
    child[:, :-1] = torch.arange(1, width)
    positions.copy_((lengths[:, None] + torch.arange(width)).flatten())


def _accept(*, predicts, accept_index, accept_token_num, candidates, target_predict, **links):
    correct = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    is_kept = torch.arange(candidates.shape[1]) <= correct[:, None]
    predicts[: target_predict.numel()] = target_predict.flatten()
    accept_index.copy_(links["retrive_index"].where(is_kept, -1))
    accept_token_num.copy_(correct)


def _take_slots(requests, table, starts, ends, out, _):
    rows = zip(requests, starts, ends, strict=True)
    out.copy_(torch.cat([table[request, start:end] for request, start, end in rows]))


def _take_draft_slots(requests, table, lengths, out, width, topk, steps):
    _take_slots(requests, table, lengths, lengths + steps, out, width)


def _give_slots(requests, table, starts, ends, slots, _):
    counts = (ends - starts).tolist()
    for request, start, part in zip(
        requests, starts, slots[: sum(counts)].split(counts), strict=True
    ):
        table[request, start : start + len(part)] = part


def _take_last(tokens, counts, out, width):
    out.copy_(tokens.view(-1, width)[torch.arange(len(counts)), counts - 1])


KERNELS = {
    "build_tree_kernel_efficient_cpu": _link,
    "verify_tree_greedy_cpu": _accept,
    "assign_extend_cache_locs_cpu": _take_slots,
    "assign_req_to_token_pool_cpu": _give_slots,
    "assign_draft_cache_locs_contiguous_cpu": _take_draft_slots,
    "fill_bonus_tokens_cpu": _take_last,
}
