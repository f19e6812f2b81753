"""Our mask of empty DCP shards gives what vLLM's gives."""

import importlib.util
import pkgutil

import pytest
import torch

from graphlife_vllm import releases

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)


@pytest.mark.cuda
@pytest.mark.parametrize("sequences", [0, 1, 5, 256, 700])
@pytest.mark.parametrize("heads", [1, 12, 128])
def test_the_mask_equals_vllms(sequences, heads):
    if not (point := releases.HOOK_POINTS["mask"]).is_needed():
        pytest.skip("this release has no such mask")
    theirs = point.find()
    ours = pkgutil.resolve_name("graphlife_vllm.empty_shards:masked")
    torch.manual_seed(sequences)
    seq_lens = torch.randint(3, (sequences,), dtype=torch.int32, device="cuda")
    queries = torch.randint(4, (sequences + 1,), device="cuda")
    starts = (queries.cumsum(0) - queries[0]).int()
    tokens = int(starts[-1]) + 3  # the last are padding
    rows = torch.randn(tokens, heads, device="cuda")
    for lse in (rows, rows.T.contiguous().T):
        before, expected = lse.clone(), lse.clone()
        theirs(expected, seq_lens, starts)
        assert torch.equal(ours(lse, seq_lens, starts), expected)
        assert torch.equal(lse, before)
