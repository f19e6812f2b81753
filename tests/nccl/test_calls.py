"""The commit compares the ``torch.distributed`` calls that the ranks have captured."""

import functools
import threading
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from graphlife import CaptureAborted, CaptureSession, _torch_compat
from graphlife.nccl import calls, collectives
from tests.support.helpers import backend_for, capture_in, communicator, session


def ones(me, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=me.device)


def functional(name, *arguments):
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(getattr(operators, name)(*arguments, dist.group.WORLD.group_name))


def functional_sum(x):
    return functional("all_reduce", x, "sum")


def differences(me, other, reduce):
    """For each kind, what the error must show, and each rank's call."""
    x, half, short = ones(me, 8), ones(me, 8, dtype=torch.float16), ones(me, 4)
    wide, call = ones(me, 16), functools.partial
    plain = call(dist.all_reduce, x)
    return {
        r"all_reduce \(sum\) of float32\[8\].*broadcast of": (plain, call(dist.broadcast, x, 0)),
        r"on group '0'.*on group '1'": (plain, call(plain, group=other)),
        r"float32\[8\].*float16\[8\]": (plain, call(dist.all_reduce, half)),
        r"float32\[8\].*float32\[4\]": (plain, call(dist.all_reduce, short)),
        r"\(sum\).*\(max\)": (plain, call(plain, ReduceOp.MAX)),
        r"root 0.*root 1": [call(dist.broadcast, x, root) for root in range(2)],
        r"all_reduce.*nothing more": (plain, lambda: None),
        r"all_gather of float32\[8\].*all_gather of float32\[4\]": (
            call(dist.all_gather_into_tensor, wide, x),
            call(dist.all_gather_into_tensor, x, short),
        ),
        r"with 4 elements from rank 0 to rank 1.*with 2 elements": (
            call(dist.all_to_all_single, wide[:8], x),
            call(dist.all_to_all_single, wide[:4], short),
        ),
        r"has torch.distributed.all_reduce.*has all_reduce#0": (
            lambda: (plain(), reduce.all_reduce(x)),
            lambda: (reduce.all_reduce(x), plain()),
        ),
    }


def test_ranks_that_capture_different_calls_do_not_commit(run, device, style):
    @run(2, backend=backend_for(device))
    def _(me):
        reduce = communicator(me)
        for difference, works in differences(me, dist.new_group(), reduce).items():
            for work in works if device == "cuda" else ():  # NCCL connects at each first call
                work()
            expected = f"first difference is entry .*{difference}.*"
            with pytest.raises(CaptureAborted, match=expected), session(me) as boot:
                reduce.warmup()
                capture_in(boot, style, "step", works[me.rank])
            assert boot.state == "rolled_back"
        reduce.close()


def test_functional_collectives_are_compared_and_run_only_in_a_replay(run, device):
    if device == "cuda" and not _torch_compat.HAS_PRE_HOOKS:
        pytest.skip("needs torch 2.14")

    @run(2, backend=backend_for(device))
    def _(me):
        x = ones(me, 8)
        functional_sum(x), functional_sum(x[:4])
        with pytest.raises(CaptureAborted, match=r"\[8\].*\[4\]"), session(me) as boot:
            capture_in(boot, "own", "step", lambda: functional_sum(x[: 8 >> me.rank]))
        with session(me) as boot:
            graph, y = capture_in(boot, "own", "step", lambda: functional_sum(x))
        x.fill_(me.rank + 2)
        graph.replay()
        assert y.tolist() == [5] * 8
        boot.close()


def rightly_different(me, pair):
    """Return the work of one of three ranks, and what it writes."""
    rank = me.rank
    mine = torch.full((2,), rank + 1.0, device=me.device)
    rows = [[2, 2, 2], [2, 1, 0], [2, 0, 3]][rank]
    splits = rows if rank else None  # those of rank 0 are even
    sent = torch.full((sum(rows),), rank + 1.0, device=me.device)
    got = {name: ones(me, 2) * 0 for name in ("scatter", "recv", "pair")}
    got |= {"all_to_all": sent * 0, "gather": ones(me, 3, 2) * 0}
    parts = list(ones(me, 3, 2).cumsum(0))

    def work():
        dist.all_to_all_single(got["all_to_all"], sent, splits, splits)
        dist.gather(mine, list(got["gather"]) if rank == 1 else None, dst=1)
        dist.scatter(got["scatter"], parts if rank == 2 else None, src=2)
        if rank == 0:
            dist.send(mine, 2)
        if rank == 2:
            dist.recv(got["recv"], 0)
        if rank < 2:
            dist.all_reduce(got["pair"].copy_(mine), group=pair)

    return work, got


def test_calls_whose_arguments_rightly_differ_commit(run, device, style):
    @run(3, backend=backend_for(device))
    def results(me):
        work, got = rightly_different(me, dist.new_group([0, 1]))
        work()
        with session(me) as boot:
            graph, _ = capture_in(boot, style, "step", work)
        for tensor in got.values():
            tensor.zero_()
        graph.replay()
        values = {name: tensor.flatten().tolist() for name, tensor in got.items()}
        boot.close()
        return values

    assert [got["all_to_all"] for got in results] == [
        [1, 1, 2, 2, 3, 3],
        [1, 1, 2],
        [1, 1, 3, 3, 3],
    ]
    assert [got["scatter"][0] for got in results] == [1, 2, 3]
    assert results[1]["gather"] == [1, 1, 2, 2, 3, 3]
    assert (results[2]["recv"], results[0]["pair"]) == ([1, 1], [3, 3])


def test_a_group_is_compared_among_the_ranks_that_it_shares_with_the_session(run, device):
    @run(3, backend=backend_for(device))
    def _(me):
        stage = [dist.new_group(ranks) for ranks in ([0, 1], [2])][me.rank // 2]
        across, x = dist.new_group([1, 2]), ones(me, 8)

        def work(size=8):
            dist.all_reduce(x[:size])
            if me.rank:
                dist.all_reduce(x, group=across)

        def boot_stages(size):
            with session(me, disposable=True), CaptureSession("stage", group=stage) as inner:
                capture_in(inner, "own", f"stage {me.rank // 2}", lambda: work(size))

        work(), work(4)
        boot_stages(8)
        with pytest.raises(CaptureAborted, match=r"rank 0 has .*\[8\].*rank 1 has .*\[4\]"):
            boot_stages(4 if me.rank == 1 else 8)


@pytest.mark.cpu
def test_what_cuda_captures_are_told_of_calls_is_alike_on_all_ranks(run):
    """The patches and hooks are the group's and not NCCL's, so gloo's eager calls can try them."""

    @run(3)
    def texts(me):
        pair, x, methods = dist.new_group([0, 1]), ones(me, 6), dict(vars(dist.ProcessGroup))
        work, _ = rightly_different(me, pair)
        record = types.SimpleNamespace(collectives=[], torch_calls=[])
        groups = [me.group, pair][: 1 + (me.rank < 2)]
        backends = {group: _torch_compat.backend_of(group, "cpu") for group in groups}
        with session(me) as boot, pytest.MonkeyPatch.context() as patch:
            scope, main = boot._scope, threading.current_thread()
            patch.setattr(scope.device, "is_capturing", lambda: threading.current_thread() is main)
            note = functools.partial(calls.note, scope, record)
            with collectives.tracking(scope, backends, note) as used:
                work()
                dist.all_reduce(x, ReduceOp.MAX)
                me.group.reduce(x, root=2, op=ReduceOp.MIN).wait()
                dist.all_gather(list(ones(me, 3, 6)), x)
                dist.all_gather_into_tensor(ones(me, 18), x)
                dist.reduce_scatter_tensor(ones(me, 2), x)
                dist.barrier()
                (eager := threading.Thread(target=dist.broadcast, args=(x, 0))).start()
                eager.join(60)
                functional_sum(x)
                rows = [[2, 2, 2], [2, 1, 0], [2, 0, 3]][me.rank]
                functional("all_to_all_single", x[: sum(rows)], rows, rows)
                functional("broadcast", x, 1)
            dist.all_reduce(x)
        assert used == groups and vars(dist.ProcessGroup) == methods
        return [
            (item.text.removeprefix("torch.distributed."), item.ranks)
            for _, item in record.torch_calls
        ]

    for rank, items in enumerate(texts):
        for peer in range(3):
            assert [i for i in items if peer in i[1]] == [i for i in texts[peer] if rank in i[1]]
    from_hooks = [
        "all_reduce of float32[6]",
        "all_to_all of float32",
        "broadcast of float32[6] with root 1",
    ]
    assert [text.removesuffix(" on group '0'") for text, _ in texts[2]] == [
        "all_to_all of float32",
        "all_to_all with 2 elements from rank 0 to rank 2 and 2 back",
        "all_to_all with 0 elements from rank 1 to rank 2 and 0 back",
        "gather of float32[2] with root 1",
        "scatter of float32[2] with root 2",
        "all_reduce (max) of float32[6]",
        "reduce (min) of float32[6] with root 2",
        "all_gather of float32[6], float32[6], float32[6]",
        "all_gather of float32[6]",
        "reduce_scatter (sum) of float32[6]",
        "barrier",
        *(from_hooks if _torch_compat.HAS_PRE_HOOKS else ()),
    ]


def test_uneven_parts_of_a_gather_or_a_scatter_are_described_alike():
    """Only NCCL takes them, and a rank's own part is then unlike its peers'."""
    parts = [torch.ones(1), torch.ones(2)]
    for own in parts:
        gather = calls.from_method("all_gather", ([parts], [own]), {})
        scatter = calls.from_method("reduce_scatter", (), {"input": parts, "output": own})
        assert calls._alike(gather) == calls._alike(scatter) == parts
