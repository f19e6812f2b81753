"""Misuse raises UsageError and changes nothing: each test goes on to a good result."""

import contextlib
import types

import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureSession, OneShotAllReduce, StaleGraph, configure_logging
from tests.support.helpers import communicator, names, part, refused, session, total


def test_misuse_of_an_open_session(run):
    @run()
    def _(me):
        x = torch.zeros(4, device=me.device)
        with session(me, "other") as other:
            foreign = other.checkpoint()
        with session(me) as boot:
            mark = boot.checkpoint()
            later = boot.checkpoint()
            boot.rollback(mark)
            with boot.capture("a") as graph:
                x.add_(1)
                with refused("while graph 'a' is being captured"):
                    boot.rollback(mark)
                for misuse in (boot.close, other.close, boot.checkpoint):
                    with refused("while graph 'a' is being captured"):
                        misuse()
                for block in (boot.capture("b"), CaptureSession("inner")):
                    with refused("while graph 'a' is being captured"), block:
                        pass
                with pytest.raises(StaleGraph, match="has not finished"):
                    graph.replay()
                x.add_(1)
            with refused("already has a graph 'a'"), boot.capture("a"):
                pass
            with refused("entered before"), boot:
                pass
            for checkpoint in (foreign, later, None):
                with refused("not one of 'boot'"):
                    boot.rollback(checkpoint)
            with refused("while it is open"):
                boot.close()
            with CaptureSession("inner"), refused("not the innermost"), boot.capture("b"):
                pass
        assert (boot.state, other.state, names(boot.resources)) == ("committed", "committed", ["a"])
        graph.replay()
        assert x.tolist() == [2] * 4
        boot.close()


def test_a_session_that_is_not_open_takes_nothing():
    boot = CaptureSession("boot", device="cpu")
    with refused("not open"):
        boot.defer("undo", print)
    with boot:
        pass
    with refused("is committed"):
        boot.defer("undo", print)
    with refused("is committed"), boot.capture("late"):
        pass
    with refused("entered before"), boot:
        pass
    assert (boot.state, boot.resources) == ("committed", [])


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"name": ""}, "name"),
        ({"name": 3}, "name"),
        ({"group": "tp"}, "group"),
        ({"device": "gpu"}, "device"),
        ({"device": "meta"}, "not supported"),
        ({"device": "cuda:99"}, "GPUs"),
        *(({"timeout": t}, "timeout") for t in (0, -1, "5", True, float("inf"), float("nan"))),
    ],
)
def test_bad_session_arguments(options, match):
    with refused(match):
        CaptureSession(**{"name": "boot", **options})


def test_bad_resources():
    table = types.SimpleNamespace(kind="table", name="t", nbytes=1, release=lambda: None)
    with CaptureSession("boot", device="cpu", disposable=True) as boot:
        boot.record(table)
        with refused("released twice"):
            boot.record(table)
        with refused("cannot record"):
            boot.record(object())
        with refused("Pass a callable"):
            boot.defer("undo", None)
        with refused("log folder"):
            configure_logging(3)
        assert names(boot.resources) == ["t"]


def test_a_session_that_ends_around_an_open_one_rolls_both_back():
    inner = CaptureSession("inner")
    with refused("'boot/inner' was still open"), CaptureSession("boot", device="cpu") as boot:
        inner.__enter__().defer("undo", lambda: None)
    inner.__exit__(None, None, None)
    assert (boot.state, inner.state, boot.resources) == ("rolled_back", "rolled_back", [])


def test_groups_that_do_not_fit(run):
    @run(3)
    def _(me):
        pair, reduce = dist.new_group([0, 1]), communicator(me)
        if me.rank == 2:
            with refused("that this rank belongs to"):
                CaptureSession("pair", group=pair)
        else:
            with CaptureSession("pair", group=pair, device=me.device) as outer:
                with refused(r"ranks \[0, 1, 2\], but 'pair'"), session(me, "wider"):
                    pass
                with refused(r"spans ranks \[0, 1, 2\]"):
                    reduce.all_reduce(part(me))
            assert outer.state == "committed"
        assert torch.equal(reduce.all_reduce(part(me)), total(me))
        reduce.close()


def test_bad_calls_of_a_communicator(run):
    @run(2)
    def _(me):
        x, buffer = part(me), torch.zeros(96, device=me.device)
        elsewhere = "cpu" if me.device.type == "cuda" else "meta"
        with contextlib.closing(communicator(me)) as reduce, session(me, disposable=True) as boot:
            if me.rank == 0:  # alone, so anything that a refused call did would upset the vote
                for arguments, match in [
                    ((x.to(elsewhere),), f"x is on {elsewhere}"),
                    ((x, x.to(elsewhere)), f"out is on {elsewhere}"),
                    ((x, x.half()), r"Pass float32\[64\], like x"),
                    ((x, x[:8]), r"Pass float32\[64\], like x"),
                    ((buffer[:64], buffer[32:]), "overlaps"),
                    ((x, buffer[:1].expand(64)), "overlaps"),
                    (([1.0],), "dense tensor"),
                ]:
                    with refused(match):
                        reduce.all_reduce(*arguments)
                for arguments, match in [
                    ((x, x[:8], x, 0.1), "residual .* like x"),
                    ((x, x, x[:8], 0.1), "weight .* a row of x"),
                    ((x, x, x.half(), 0.1), "weight .* a row of x"),
                    ((x, x, x.to(elsewhere), 0.1), f"weight is on {elsewhere}"),
                    ((x.int(), x.int(), x.int(), 0.1), "Pass floats"),
                    ((x[0], x[0], x[0], 0.1), "at least one dimension"),
                    *(((x, x, x, eps), "eps") for eps in (-1, None, float("nan"))),
                ]:
                    with refused(match):
                        reduce.all_reduce_add_rms_norm(*arguments)
                assert boot.resources == []
            reduce.warmup()
            with refused("while 'boot' has a channel"):
                reduce.close()
            assert torch.equal(reduce.all_reduce(x), total(me))
        with refused("is closed"):
            reduce.all_reduce(x)


def test_bad_communicator_arguments(run):
    @run(2)
    def _(me):
        for options in ({"max_bytes": -1}, {"max_bytes": "64KB"}, {"transport": "x"}):
            with refused(next(iter(options))):
                communicator(me, **options)
        with refused("group"):
            OneShotAllReduce(None)
        with refused("1024.* on rank 0, but .*2048.* on rank 1"):
            communicator(me, max_bytes=1024 << me.rank)
        with contextlib.closing(communicator(me)) as reduce:
            assert torch.equal(reduce.all_reduce(part(me)), total(me))
