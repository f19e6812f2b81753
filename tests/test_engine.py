"""The lifecycle that adapters share, driven directly. test_vllm.py drives it from an engine."""

import weakref

import pytest
import torch
import torch.distributed as dist
from helpers import communicator, part, total

from graphlife import CaptureAborted, StaleGraph, current_session, live_resources
from graphlife.adapters import Engine, Natives, Settings

pytestmark = pytest.mark.cpu


def start(me):
    return Engine(Settings(timeout=60), me.device, Natives(list, print))


def test_an_engine_boots_sleeps_and_closes(run):
    @run(2)
    def _(me):
        engine, x, results = start(me), part(me), {}
        engine.adopt(reduce := communicator(me))
        assert engine.channel_bytes == sum(resource.nbytes for resource in live_resources()) > 0
        with engine.transaction("boot", me.group, me.group):
            for name in ("target", "draft", "draft"):
                with engine.owner(name):
                    with current_session().capture("decode") as graph:
                        results[graph] = reduce.all_reduce(x)
                    engine.settle()
                    engine.meet("the end of a manager")
        owners = [resource.owner for resource in live_resources() if resource.kind == "graph"]
        assert owners == ["boot/target", "boot/draft", "boot/draft#2"]
        assert engine.pause(["weights"]) == {"weights"}
        assert engine.pause(["weights", "cache"]) == {"cache"}
        for tag in ("cache", "weights"):
            with pytest.raises(StaleGraph, match="suspended"):
                graph.replay()
            engine.wake([tag])
        for graph, result in results.items():
            graph.replay()
            assert torch.equal(result, total(me))
        engine.close()


def test_pipeline_stages_capture_their_own_graphs_and_fail_together(run):
    @run(2)
    def _(me):
        engine, stage = start(me), [dist.new_group([rank]) for rank in range(2)][me.rank]

        def boot(fails):
            with engine.transaction("boot", me.group, stage):
                for number in range(1 + me.rank):
                    with current_session().capture(f"piece/{number}"):
                        pass
                if fails and me.rank == 1:
                    raise KeyError

        with pytest.raises(KeyError if me.rank else CaptureAborted):
            boot(fails=True)
        assert live_resources() == []
        boot(fails=False)
        assert [resource.owner for resource in live_resources()] == ["boot/stage"] * (1 + me.rank)
        engine.close()


def test_scratch_is_kept_as_long_as_the_graph_that_used_it(run):
    @run(env={"GRAPHLIFE_AUDIT": "off"})
    def _(me):
        engine, scratch = start(me), torch.zeros(8)
        reference = weakref.ref(scratch)
        with engine.transaction("boot", me.group, me.group):
            boot = current_session()
            engine.keep_scratch("scratch", scratch)
            assert boot.resources == []
            mark = boot.checkpoint()
            with boot.capture("decode"):
                engine.keep_scratch("scratch", scratch)
                engine.keep_scratch("scratch", scratch)
            del scratch
            assert reference() is not None
            assert [resource.kind for resource in boot.resources] == ["workspace", "graph"]
            boot.rollback(mark)
            assert reference() is None
        engine.close()
