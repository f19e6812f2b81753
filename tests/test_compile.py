"""The collectives inside ``torch.compile``."""

import pytest
import torch
from helpers import communicator, exchange, part, session, total

from graphlife import UsageError


def test_every_operation_compiles_whole_and_keeps_its_place(run, device):
    @run(2, timeout=600)
    def _(me):
        reduce, dcp, half = communicator(me), exchange(me), torch.float16
        weight, is_leader = part(me, 32, 9, half, rank=0), me.rank == 0

        def step(x, out):
            unused = reduce.all_reduce(x * 3)  # on rank 1, which must still take part
            reduce.all_reduce(x * 2, out)
            normed, residual = reduce.all_reduce_add_rms_norm(x, out, weight, 1e-6)
            q = dcp.all_gather_heads(normed.view(-1, 2, 16)) * 2
            merged, lse = dcp.lse_reduce(
                q, q[..., 0].float(), base="2", return_lse=True, head_major=True
            )
            plain = dcp.lse_reduce(q, q[..., 1].float(), base="e")
            return (unused if is_leader else x) * 2, residual, merged * 2, lse, plain

        def check(results, x, out, seed):
            assert torch.equal(out, 2 * total(me, x.shape, seed, half))
            for found, expected in zip(results, step(x, out), strict=True):
                assert torch.equal(found, expected)

        compiled = torch.compile(step, fullgraph=True, dynamic=True)
        with session(me, disposable=True) as boot, torch.inference_mode():
            for tokens in (9, 3):  # the first is above max_tokens
                x = part(me, (tokens, 32), 0, half)
                check(compiled(x, out := torch.empty_like(x)), x, out, 0)
            if device == "cuda":  # the CPU device records operators, not generated code
                with boot.capture("step") as graph:
                    results = compiled(x, out)
                x.copy_(part(me, x.shape, 1, half))
                graph.replay()
                check(results, x, out, 1)
                del results


@pytest.mark.cpu
def test_a_compiled_call_after_close_is_refused(run):
    @run(2, timeout=600)
    def _(me):
        reduce = communicator(me)
        compiled = torch.compile(reduce.all_reduce, backend="aot_eager")
        assert torch.equal(compiled(part(me).requires_grad_()), total(me))
        reduce.close()
        with pytest.raises(UsageError, match="is closed"):
            compiled(part(me))
