"""The program destroys or aborts a process group itself."""

import pytest
import torch
import torch.distributed as dist

from graphlife import StaleGraph, configure_logging
from tests.support.helpers import (
    ENDS,
    SHORT,
    await_both_devices,
    backend_for,
    capture_sum,
    communicator,
    logged,
    lose_rank_1,
    part,
    register_a_pool,
    session,
)


@pytest.mark.parametrize("end", ENDS)
def test_ending_a_group_releases_the_graphs_that_hold_it_first(run, device, style, end, tmp_path):
    @run(2, backend=backend_for(device))
    def _(me):
        configure_logging(tmp_path)
        torchs, second, reduce = dict(vars(dist.ProcessGroup)), dist.new_group(), communicator(me)
        with session(me) as boot:
            reduce.warmup()
            kept = [
                capture_sum(me, boot, "a", None, style),
                capture_sum(me, boot, "b", second, style),
            ]
            register_a_pool(me)
        survivor, victim = boot.graphs.values()
        ENDS[end](second)
        with pytest.raises(StaleGraph):
            victim.replay()
        survivor.replay()
        assert kept[0][1].eq(2).all()
        ENDS[end]()
        assert not boot.graphs and vars(dist.ProcessGroup) == torchs
        boot.close()  # its channel needs only the store

    ended = [event["group"] for event in logged(tmp_path, "group.ending")]
    assert ended == ["group '1' of ranks [0, 1]", "group '0' of ranks [0, 1]"]


@pytest.mark.parametrize("end", ENDS)
def test_ending_a_group_that_no_graph_holds_releases_nothing(run, device, end, tmp_path):
    @run(2, backend=backend_for(device))
    def _(me):
        configure_logging(tmp_path)
        second = dist.new_group()
        with session(me) as boot:
            graph, result = capture_sum(me, boot)
        dist.all_reduce(part(me), group=second)
        await_both_devices(me, tmp_path)
        ENDS[end](second)
        graph.replay()
        assert result.eq(2).all()
        boot.close()

    assert logged(tmp_path, "group.ending") == logged(tmp_path, "group.aborted") == []


@pytest.mark.cpu
def test_a_group_written_in_python_ends_as_it_would_without_us(run):
    @run(2)
    def _(me):
        class Plain(dist.ProcessGroup):
            pass

        class Polite(dist.ProcessGroup):
            def abort(self):
                super().abort()
                return "aborted"

        with session(me) as boot:
            capture_sum(me, boot)
        Plain(0, 1).abort()
        Plain(0, 1).shutdown()
        assert Polite(0, 1).abort() == "aborted" and list(boot.graphs) == ["sum"]
        boot.close()


@pytest.mark.cuda
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("is_first_held", [True, False], ids=["held", "eager"])
def test_all_groups_end_although_the_stuck_one_comes_last(run, end, is_first_held, tmp_path):
    @run(2, backend="nccl", may_die=[1], leaks=True)
    def _(me):
        configure_logging(tmp_path)
        second = dist.new_group()
        with session(me, timeout=SHORT) as boot:
            kept = [capture_sum(me, boot, "a")]
            if is_first_held:
                kept.append(capture_sum(me, boot, "b", second))
        dist.all_reduce(part(me), group=second)
        for graph, _ in kept:
            graph.replay()
        lose_rank_1(me, tmp_path)
        kept[0][0].replay()  # NCCL's kernel now waits for ever
        ENDS[end]()
        assert not dist.is_initialized() and not boot.graphs
        assert torch.ones(1, device=me.device).item() == 1

    assert logged(tmp_path, "group.aborted")[-1]["group"] == "group '0' of ranks [0, 1]"
