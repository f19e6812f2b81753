"""The collectives inside ``torch.compile``."""

import gc

import pytest
import torch

from graphlife import UsageError, live_resources
from tests.support.helpers import communicator, exchange, part, session, total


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
def test_calls_of_two_communicators_keep_their_order(run):
    """To save memory, the compiler would run the second first, but only on rank 0."""

    @run(2, timeout=600)
    def _(me):
        first, second, is_leader = communicator(me), communicator(me), me.rank == 0

        def step(wide, square):
            p, q = first.all_reduce(wide), second.all_reduce(square)
            return p, q @ wide @ wide.T if is_leader else q

        inputs = torch.ones(64, 512), torch.ones(64, 64)
        with session(me, disposable=True), torch.inference_mode():
            expected = step(*inputs)
            torch.testing.assert_close(torch.compile(step, fullgraph=True)(*inputs), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_routes_can_be_asked_for_in_compiled_code(run, dynamic):
    @run(2, timeout=600)
    def _(me):
        reduce, dcp = communicator(me, max_bytes=1024), exchange(me)

        def routes(x):
            return x + 1, [(made.route(x).backend, made.route(x).reason) for made in (reduce, dcp)]

        compiled = torch.compile(routes, fullgraph=True, dynamic=dynamic, backend="eager")
        for tokens, dtype in [(2, torch.float16), (40, torch.float16), (2, torch.int32)]:
            x = part(me, (tokens, 2, 16), dtype=dtype)
            assert compiled(x)[1] == routes(x)[1]


@pytest.mark.cpu
def test_compiled_code_without_guards_cannot_use_a_closed_communicator(run):
    @run(2, timeout=600)
    def _(me):
        made, options = [communicator(me)], {"guard_filter_fn": lambda found: [False] * len(found)}
        compiled = torch.compile(lambda x: made[0].all_reduce(x), options=options)
        assert torch.equal(compiled(part(me)), total(me))
        made[0].close()
        with pytest.raises(UsageError, match="is closed"):
            compiled(part(me))
        assert live_resources() == []
        made[0] = communicator(me)
        gc.collect()
        with pytest.raises(UsageError, match=r"all_reduce#0.* no longer exists"):
            compiled(part(me))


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
