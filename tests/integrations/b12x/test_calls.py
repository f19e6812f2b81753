"""What the adapter settles about a call before b12x launches a kernel that waits for ever."""

import contextlib
import contextvars
import importlib.util
from unittest import mock

import pytest
import torch

from graphlife import CaptureAborted, CaptureSession, UsageError
from tests.support.helpers import refused, session

if not importlib.util.find_spec("b12x"):
    pytest.skip("needs b12x: run `make test-b12x`", allow_module_level=True)

from graphlife_b12x.channel import Channel
from tests.support.b12x_channels import MAX_SIZE, RELEASE, TAKES_PLANS, Kernels, Rig, fails


def launches(rig):
    return sum(kernels.launches for kernels in rig.made)


@pytest.mark.cpu
def test_bad_calls_are_refused_and_change_nothing(run):
    @run(2)
    def _(me):
        rig, x = Rig(me), torch.ones(8)
        with refused("x of 'b12x all_reduce#0' is <class 'list'>"):
            rig.reduce.all_reduce([1])
        with refused("base of 'b12x dcp#1' is 2"):
            rig.exchange.lse_reduce(x, x, base=2)
        with refused("refuses all_reduce on 'b12x all_reduce#0/eager#0'.* fit the pool"):
            rig.sum(torch.ones(MAX_SIZE))
        with refused("refuses all_reduce .*'plan'"):
            rig.reduce.all_reduce(x, plan=None if TAKES_PLANS else "needless")
        with refused("could not roll back together"), CaptureSession("alone", device=me.device):
            rig.reduce.warmup()
        with session(me) as boot:
            with refused("Call warmup"), boot.capture("cold"):
                rig.reduce.all_reduce(x)
            with refused("during a capture"), boot.capture("closing"):
                rig.reduce.close()
            with refused("outside any CaptureSession"), boot.capture("ownerless"):
                contextvars.Context().run(rig.sum, x)
            replay = rig.capture(boot)
        with refused("Close that first"):
            rig.reduce.close()
        replay()
        boot.close()
        rig.close()
        rig.close()
        with refused("is closed. Make a new AllReduce"):
            rig.reduce.warmup()


@pytest.mark.cpu
def test_ranks_that_capture_different_calls_do_not_commit(run):
    @run(2)
    def _(me):
        rig, x = Rig(me), torch.ones(2, 8)
        both = r"epsilon=1.0\) in graph 'step' and rank 1 has .*epsilon=2.0"
        with pytest.raises(CaptureAborted, match=both), session(me) as boot:
            plan = rig.plan(rig.reduce)
            with boot.capture("step"):
                rig.reduce.all_reduce_add_rms_norm(x, x, x[0], 1.0 + me.rank, plan=plan)
        rig.close()


@pytest.mark.cpu
def test_a_call_that_one_rank_cannot_make_is_launched_by_none(run):
    @run(2)
    def _(me):
        rig, x = Rig(me), torch.ones(8)
        with session(me) as boot:
            plan = rig.plan(rig.reduce)
            cases = [
                (x.to("meta"), plan, "x is on meta, not cpu"),
                (x, None if TAKES_PLANS else "needless", "'plan'"),
            ]
            if TAKES_PLANS:
                cases.append((x, Kernels(me.group), "another channel's"))
            for odd, odd_plan, text in cases:
                with fails(me, 1, text, UsageError):
                    rig.reduce.all_reduce(odd if me.rank else x, plan=odd_plan if me.rank else plan)
            with pytest.MonkeyPatch.context() as patch, fails(me, 1, "no memory"):
                if me.rank == 1:
                    full = mock.Mock(side_effect=torch.OutOfMemoryError("no memory"))
                    patch.setattr(torch.Tensor, "new_empty", full)
                rig.sum(x)
            rows = torch.ones(37, 8)
            with refused("x of 'b12x all_reduce#0' has 37 rows, .* at most 36. Split it"):
                rig.reduce.all_reduce_add_rms_norm(rows, rows, x, 0.5, plan=plan)
            assert not launches(rig)
            rig.reduce.all_reduce_add_rms_norm(rows[:36], rows[:36], x, 0.5, plan=plan)
            rig.check(rig.step())
        boot.close()
        rig.close()


@pytest.mark.cpu
def test_ranks_that_differ_in_eps_base_or_captures_launch_nothing(run):
    @run(2)
    def _(me):
        rig = Rig(me)
        mine = rig.inputs[me.rank]
        with pytest.raises(CaptureAborted, match=r"epsilon=1\).* while .*epsilon=-1"), session(me):
            tensors, eps = (mine.x, mine.residual, mine.weight), 1 - 2 * me.rank
            rig.reduce.all_reduce_add_rms_norm(*tensors, eps, plan=rig.plan(rig.reduce))
        with pytest.raises(CaptureAborted, match=r"on_e=True.* while .*on_e=False"), session(me):
            plan = rig.plan(rig.exchange)
            rig.exchange.lse_reduce(mine.out, mine.lse, base="e2"[me.rank], plan=plan)
        assert not launches(rig)

        is_stateless = RELEASE == "1.1.0"
        for is_refused in (False, True):
            outcome = pytest.raises(CaptureAborted, match=r"after a captured call.* while")
            with contextlib.nullcontext() if is_stateless else outcome, session(me) as boot:
                rig.reduce.warmup()
                mark = boot.checkpoint()
                with pytest.raises(RuntimeError, match="struck"), boot.capture("step"):
                    if me.rank == 0:
                        rig.sum(mine.x)
                    elif is_refused:
                        with refused("fit the pool"):
                            rig.sum(torch.ones(MAX_SIZE))
                    raise RuntimeError("struck")
                boot.rollback(mark)
                before = launches(rig)
                rig.sum(mine.x)
            assert launches(rig) == before + is_stateless
            boot.close()
        rig.close()


@pytest.mark.cpu
def test_any_strides_and_any_address_give_the_same_results(run):
    def transposed(x):
        return x.transpose(0, -1).contiguous().transpose(0, -1)

    def misaligned(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

    def spaced(x):
        return torch.stack([x, -x], dim=-1)[..., 0]

    @run(2)
    def _(me):
        rig = Rig(me)
        mine = vars(rig.inputs[me.rank])
        plain = dict(mine)
        with session(me) as boot:
            for layout in (transposed, misaligned, spaced):
                if me.rank == 1:
                    mine.update({name: layout(tensor) for name, tensor in plain.items()})
                rig.capture(boot, layout.__name__)()
            first = slice(None, None, 4 if me.rank else 1)
            out, lse, plan = plain["out"], plain["lse"], rig.plan(rig.exchange)
            one = rig.exchange.lse_reduce(out[first][:1], lse[:1], base="e", plan=plan)
            assert one.equal(rig.exchange.lse_reduce(out, lse, base="e", plan=plan)[:1])
        boot.close()
        rig.close()


@pytest.mark.cpu
def test_the_vote_on_a_call_leaves_nothing_behind(run):
    @run(2)
    def _(me):
        rig = Rig(me)
        with session(me) as boot:
            rig.step()
            owner = boot._entered
            before = [*owner.children], [*owner.manifest]
            torch.rand(1)
            random_state = torch.get_rng_state()
            rig.step()
            assert ([*owner.children], [*owner.manifest]) == before
            assert torch.get_rng_state().equal(random_state)
        boot.close()
        rig.close()


def test_a_stream_waits_only_for_another_in_the_same_capture():
    channel, left, right = Channel("forked", None), mock.Mock(), mock.Mock()
    for capture, stream in [(1, left), (1, left), (1, right), (2, left)]:
        channel.order_call(capture, stream)
    left.wait_stream.assert_not_called()
    right.wait_stream.assert_called_once_with(left)


@pytest.mark.cuda
@pytest.mark.skipif(RELEASE != "1.1.0", reason="only b12x 1.1.0 has kernels for any GPU")
def test_forked_streams_take_turns_on_a_channel(run):
    patience = 1500  # b12x compiles its kernels at first use

    @run(2, backend="nccl", timeout=patience)
    def _(me):
        rig = Rig(me, timeout=patience)
        parts = [torch.full([64], value, device=me.device) for value in (1.0, 10.0)]
        with session(me, timeout=patience) as boot:
            rig.sum(parts[0])
            for label in ("first", "second"):
                forks, sums = [torch.cuda.Stream(), torch.cuda.Stream()], []
                with boot.capture(label) as graph:
                    trunk = torch.cuda.current_stream()
                    for number, fork in enumerate(forks):
                        fork.wait_stream(trunk)
                        with torch.cuda.stream(fork):
                            if number == me.rank:  # unordered, the ranks would cross their calls
                                torch.cuda._sleep(200_000_000)
                            sums.append(rig.sum(parts[number]))
                    for fork in forks:
                        trunk.wait_stream(fork)
                graph.replay()
                assert [total.unique().tolist() for total in sums] == [[2], [20]]
        boot.close()
        rig.close()


@pytest.mark.cpu
def test_backward_through_a_result_raises(run):
    @run(2)
    def _(me):
        rig, x = Rig(me), torch.ones(8, requires_grad=True)
        y = rig.sum(x)
        assert y.eq(2).all()
        with refused("backward.. has reached a result of 'b12x all_reduce#0'"):
            (y + x).sum().backward()
        rig.close()
