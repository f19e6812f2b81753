"""Several ranks check a graph together, retire it together, and never hang in a check."""

import os
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from graphlife import ChannelBroken, OneShotAllReduce, StaleGraph
from tests.support.helpers import (
    SHORT,
    await_both_devices,
    backend_for,
    python,
    session,
    wait_for,
)
from tests.support.runners import is_capturing, logged, rows, running, summing


@pytest.mark.parametrize("by", ["graphlife", "torch", "none"])
def test_if_one_rank_differs_all_retire_the_graph(run, device, tmp_path, by):
    """The fault comes after the sum, so the other rank's own graph is right."""

    @run(2, backend=backend_for(device))
    def _(me):
        x, box, events = rows(me), SimpleNamespace(by=0), logged(me, tmp_path)
        with summing(me, by) as add, running(me, lambda x: add(x) + box.by, x, sizes=(2, 4)) as go:
            for n in (4, 3, 8) * 5:
                assert torch.equal(go(n), x[:n] * 2)
            assert go.sizes == (2, 4)
            box.by = me.rank
            for n in (2, 1, 2):
                assert torch.equal(go(n), x[:n] * 2 + me.rank) and go.sizes == (4,)
        (event,) = events("graph.diverged")
        assert "on rank 1, its result is 2 at [0, 0], not 3" in event["message"]
        assert "on rank 1, the step seems to pass" in event["explanation"]
        assert [event["replay"] for event in events("graph.checked")] == [1, 2, 9]

    report = python("-m", "graphlife", "report", tmp_path, status=1).stdout
    assert report.count("differs from its eager step") == 1


def test_strict_checks_raise_on_all_ranks(run):
    @run(2)
    def _(me):
        x, box, options = rows(me), SimpleNamespace(by=0), {"check": "strict"}
        with (
            summing(me, "graphlife") as add,
            running(me, lambda x: add(x) + box.by, x, options=options) as decode,
        ):
            box.by = me.rank
            with pytest.raises(StaleGraph, match="on rank 1"):
                decode()


def test_ranks_in_different_graphs_are_each_named(run, device, tmp_path):
    @run(3, backend=backend_for(device))
    def _(me):
        logged(me, tmp_path)
        with summing(me, "torch") as add, running(me, add, rows(me), sizes=(1, 2, 4)) as decode:
            dist.barrier()
            for _ in range(2):
                with pytest.raises(ChannelBroken) as raised:
                    decode(1 << me.rank)
                for rank in range(3):
                    assert f"rank {rank} is in graph 'decode/{1 << rank}'" in str(raised.value)

    verdict = python("-m", "graphlife", "report", tmp_path, status=1).stdout.splitlines()[0]
    assert "the ranks are in different graphs" in verdict


def test_a_rank_that_is_in_another_graph_and_at_no_check_is_named_by_the_kernel(run):
    @run(2)
    def _(me):
        x = rows(me)
        with summing(me, "graphlife") as add:
            with session(me) as boot:
                target, draft = (boot.runner(name, add, x) for name in ("target", "draft"))
            target()
            with pytest.raises(ChannelBroken, match=r"'target'.*'draft'|'draft'.*'target'"):
                (target if me.rank else draft)().tolist()
                target()
            boot.close()


def test_a_rank_that_never_comes_is_named(run, tmp_path):
    """Rank 1 launches the graph past its runner, so that rank 0's replay can end."""

    @run(2)
    def _(me):
        with summing(me, "graphlife") as add:
            with session(me, timeout=SHORT) as boot:
                decode = boot.runner("decode", add, rows(me))
            if me.rank:
                boot.graphs["decode"].replay()
                wait_for(tmp_path / "raised")
            else:
                with pytest.raises(ChannelBroken, match="rank 1 did not come to the check") as got:
                    decode()
                assert got.value.rank == 1
                (tmp_path / "raised").touch()
            boot.close()


def test_a_slow_rank_is_waited_for(run, tmp_path):
    @run(2)
    def _(me):
        x, events = rows(me), logged(me, tmp_path)
        with summing(me, "graphlife") as add, running(me, lambda x: add(x.add_(1)), x) as decode:
            time.sleep(1.5 * me.rank)
            assert torch.equal(decode(), (rows(me) + 1) * 2) and torch.equal(x, rows(me) + 1)
        assert len(events("graph.checked")) == 1


def test_a_check_that_only_one_rank_wants_does_not_stop_the_ranks(run, tmp_path):
    @run(2)
    def _(me):
        x, events = rows(me), logged(me, tmp_path)
        with summing(me, "graphlife") as add, running(me, add, x, options={"timeout": 8}) as decode:
            for replay in range(1, 11):
                if (replay, me.rank) == (3, 0):
                    decode.check()
                assert torch.equal(decode(), x * 2)
        assert [event["replay"] for event in events("graph.checked")] == [1, 9]
        assert len(events("check.missed")) == (0 if me.rank else 2)


def test_a_step_with_no_collective_may_run_on_each_rank_as_it_likes(run):
    @run(2)
    def _(me):
        x, box, options = rows(me), SimpleNamespace(by=0), {"timeout": SHORT}
        with running(me, lambda x: x + box.by, x, sizes=(2, 4), options=options) as decode:
            box.by, n = me.rank, 2 + 2 * me.rank
            for _ in range(12 + me.rank):
                assert torch.equal(decode(n), x[:n] + me.rank)
            assert decode.sizes == ((2,) if me.rank else (2, 4))
            dist.barrier()


def test_such_a_step_goes_on_when_the_stores_host_has_left(run, tmp_path):
    @run(2, may_die=[0], leaks=True)
    def _(me):
        x = rows(me)
        with running(me, torch.neg, x, options={"timeout": SHORT}) as decode:
            decode()
            await_both_devices(me, tmp_path)
            if me.rank == 0:
                os._exit(0)
            assert all(torch.equal(decode(), -x) for _ in range(12))


def test_only_the_group_of_the_steps_collectives_checks_together(run, tmp_path):
    @run(4)
    def _(me):
        pair, _ = dist.new_subgroups(2)
        x, events, n = rows(me), logged(me, tmp_path), 2 + me.rank // 2 * 2
        box, reduce = SimpleNamespace(by=0), OneShotAllReduce(pair, device=me.device)
        with running(me, lambda x: reduce.all_reduce(x) + box.by, x, sizes=(2, 4)) as decode:
            box.by = int(me.rank == 3)
            assert torch.equal(decode(n), x[:n] * 2 + box.by)
            assert decode.sizes == ((2, 4) if me.rank < 2 else (2,))
        reduce.close()
        assert events("check.missed") == []


def test_an_error_in_one_ranks_eager_run_reaches_the_others_at_once(run):
    @run(2)
    def _(me):
        failing = []
        with summing(me, "graphlife") as add:

            def step(x):
                total = add(x)
                if failing and not is_capturing():
                    raise KeyError("planted")
                return total

            with running(me, step, rows(me)) as decode:
                failing += [True] * me.rank
                with pytest.raises(KeyError if me.rank else ChannelBroken, match="planted"):
                    decode()
