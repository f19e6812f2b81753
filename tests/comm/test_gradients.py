"""A collective has no gradient, so a backward pass through one raises."""

import contextlib

import pytest
import torch

from tests.support.helpers import communicator, exchange, part, refused

HALF = torch.float16


def operations(me, reduce, dcp):
    """Each takes two rows of 64, and returns one result that depends on them."""
    rows, weight = part(me, (2, 64), 1, HALF), part(me, 64, 2, HALF)
    heads, lse = rows.view(2, 4, 16), part(me, (2, 4), 3)
    norm = reduce.all_reduce_add_rms_norm

    def into_out(x):
        reduce.all_reduce(x, out := torch.empty_like(rows))
        return out

    def in_place(x):
        reduce.all_reduce(y := x * 1, y)
        return y

    def over_history(x):
        reduce.all_reduce(rows, out := x * 1)
        return out

    return [
        reduce.all_reduce,
        into_out,
        in_place,
        over_history,
        lambda x: norm(x, rows, weight, 1e-6)[0],
        lambda x: norm(rows, x, weight, 1e-6)[1],
        lambda x: norm(rows, rows, x[0], 1e-6)[0],
        lambda x: dcp.all_gather_heads(x.view(4, 2, 16)),
        lambda x: dcp.lse_reduce(x.view(2, 4, 16), lse, base="e", head_major=True),
        lambda x: dcp.lse_reduce(heads, x[:, :4].float(), base="e", return_lse=True)[1],
    ]


@pytest.mark.parametrize("mode", ["eager", "aot_eager"])
@pytest.mark.parametrize("route", ["kernel", "fallback"])
def test_backward_raises_and_forward_works(run, route, mode):
    @run(2, timeout=600)
    def _(me):
        reduce = communicator(me, max_bytes=1024 if route == "kernel" else 0)
        dcp = exchange(me, max_tokens=4 if route == "kernel" else 1)
        is_repeat = (route, mode) == ("fallback", "aot_eager")  # the compiler never sees a route
        for operation in operations(me, reduce, dcp)[:: 7 if is_repeat else 1]:

            def step(x, operation=operation):
                return operation(x).mul_(2).sum() + x.sum()  # x also has a gradient of its own

            x = part(me, (2, 64), dtype=HALF).requires_grad_()
            with torch.no_grad():
                expected = step(x)
            torch.compiler.reset()
            loss = (step if mode == "eager" else torch.compile(step, backend=mode, fullgraph=True))(
                x
            )
            assert torch.equal(loss, expected)
            with refused("backward.. has reached a result of '(all_reduce|dcp)#"):
                loss.backward()
        reduce.close()
        dcp.close()


def test_backward_raises_in_generated_code(run):
    @run(2, timeout=600)
    def _(me):
        with contextlib.closing(communicator(me)) as reduce:
            step = torch.compile(lambda x: reduce.all_reduce(x) + x, fullgraph=True, dynamic=True)
            y = step(torch.ones(8, device=me.device, requires_grad=True))
            assert y.eq(3).all()
            with refused("has no gradient"):
                y.sum().backward()


def test_what_needs_no_gradient_of_the_collective_is_left_alone(run):
    @run(2)
    def _(me):
        with contextlib.closing(communicator(me)) as reduce:
            weight = torch.ones(8, device=me.device, requires_grad=True)
            (reduce.all_reduce(weight.detach()) * weight).sum().backward()
            assert weight.grad.eq(2).all()
            with torch.no_grad():
                assert not reduce.all_reduce(weight).requires_grad
            assert reduce.all_reduce(weight, weight).is_leaf and weight.eq(2).all()
            with refused("out of .* is a leaf that requires grad"):
                reduce.all_reduce(weight * 2, weight)
