"""Weight updates and broken steps, in a small engine of this file's own."""

import contextlib
import gc
import logging
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from graphlife import CaptureAborted, ChannelBroken, current_session, live_resources
from graphlife.engine.communicators import EngineCommunicators
from graphlife.engine.features import FeatureSet
from graphlife.engine.rank import RankState
from graphlife.engine.settings import EngineSettings
from graphlife.engine.wrappers import custom_all_reduce_capture
from graphlife.testing import inject
from tests.support.boots import logging_to, report
from tests.support.helpers import SHORT, communicator, group_of_its_own, part, synchronize


class Engine:
    """It sums ``weight * scale`` over the ranks of ``stage``, and is its own `EngineGraphs`."""

    def __init__(self, me, stage=None, timeout=60):
        features, communicators = (
            FeatureSet("an engine", True, []),
            EngineCommunicators(list, print),
        )
        self.state = RankState(EngineSettings(timeout=timeout), features, me.device, communicators)
        self.world, self.stage, self.groups = me.group, stage or me.group, [me.group]
        self.model = nn.Sequential(nn.Linear(4, 4, bias=False, device=me.device))
        self.model.requires_grad_(False)[0].weight.fill_(1)
        self.backend = SimpleNamespace(scale=torch.ones(4, device=me.device))
        self.reduce = communicator(SimpleNamespace(group=self.stage, device=me.device))
        self.state.dispatch.adopt(self.reduce)
        self.requests, self.why_not, self.captures, self.is_compiled = 0, None, 0, True
        self.capture()
        self.state.updates.remember([self.model])

    def forward(self):
        return self.reduce.all_reduce(self.model[0].weight.float() * self.backend.scale)

    def step(self):
        """Returns the result, and whether a graph gave it."""
        if self.state.updates.is_due():
            self.state.updates.before_step(self)
        if self.graph is None:
            return self.forward()[0, 0].item(), False
        self.graph.replay()
        return self.result[0, 0].item(), True

    def rebind(self, value, dtype=torch.float32):
        new = torch.full_like(self.model[0].weight, value, dtype=dtype)
        self.model[0].weight = nn.Parameter(new, requires_grad=False)

    def is_idle(self):
        return not self.requests

    def obstacle(self):
        return self.why_not

    def serve_eagerly(self):
        self.graph = self.result = None

    def stop_compiled_code(self):
        self.is_compiled = False

    def capture(self):
        boots, self.captures = self.state.boots, self.captures + 1
        with (
            boots.transaction(self.state.recapture.transaction_name, self.world, self.stage),
            boots.nested_session("target"),
            current_session().capture("decode") as self.graph,
        ):
            self.result = self.forward()


def said():
    lines = []
    logging.getLogger("graphlife").addFilter(lambda record: lines.append(record.getMessage()))
    return lines


@pytest.mark.parametrize("audit", ["on", "off"])
def test_one_ranks_rebinding_makes_all_capture_again_and_a_copy_is_free(run, tmp_path, audit):
    @run(2, env={"GRAPHLIFE_AUDIT": audit, **logging_to(tmp_path)})
    def _(me):
        engine, lines = Engine(me), said()
        engine.state.updates.announce()
        engine.model[0].weight.fill_(2)
        assert (engine.step(), engine.captures, lines) == ((4, True), 1, [])
        assert not engine.state.updates.is_due()

        for value in (3, 4, 5):  # buckets
            engine.state.updates.announce()
            if me.rank == 1:
                engine.rebind(value)
        assert (engine.step(), engine.captures) == ((7, True), 2)
        (dropped,) = (line for line in lines if "adapter.dropped" in line)
        assert "on rank 1, " in dropped and "0.weight" in dropped
        engine.state.updates.announce()
        assert (engine.step(), engine.captures, engine.is_compiled) == ((7, True), 2, True)
        engine.state.shutdown.close()

    found = report(tmp_path)
    assert found.ok and "0.weight" in found.warnings[0]["text"]


def test_ten_updates_keep_no_old_weight_and_no_more_resources(run):
    @run(2)
    def _(me):
        engine, old, counts = Engine(me), [], set()
        for value in range(10):
            old.append(weakref.ref(engine.model[0].weight.untyped_storage()))
            engine.state.updates.announce()
            engine.rebind(value)
            assert engine.step() == (2 * value, True)
            counts.add((len(live_resources()), len(engine.state.boots.sessions)))
        assert len(counts) == 1 and not any(reference() for reference in old)
        engine.state.shutdown.close()


def test_a_weight_that_is_put_back_before_the_next_step_costs_no_recapture(run):
    @run()
    def _(me):
        engine = Engine(me)
        kept = engine.model[0].weight
        engine.state.updates.announce()
        engine.rebind(3)
        engine.state.updates.announce()
        engine.model[0].weight = kept.copy_(engine.model[0].weight)
        assert (engine.step(), engine.captures) == ((3, True), 1)
        engine.state.shutdown.close()


def test_a_tensor_outside_the_model_counts_only_if_the_update_has_dropped_it(run):
    @run()
    def _(me):
        engine = Engine(me)
        engine.state.updates.announce()
        engine.backend.scale = engine.backend.scale * 5
        assert (engine.step(), engine.captures) == ((5, True), 2)
        engine.backend.scale = engine.backend.scale.clone()  # as a cache does while serving
        engine.state.updates.announce()
        assert (engine.step(), engine.captures) == ((5, True), 2)
        engine.state.shutdown.close()


def test_an_update_while_half_awake_waits_for_the_rest(run):
    @run(2)
    def _(me):
        state = (engine := Engine(me)).state
        state.updates.announce()
        state.sleep.pause(["weights", "cache"])
        state.sleep.wake(["weights"])
        engine.rebind(3)
        state.updates.before_step(engine)
        assert engine.captures == 1
        state.sleep.wake(["cache"])
        assert engine.step() == (6, True)
        state.shutdown.close()


def test_it_serves_eagerly_until_no_request_is_in_flight_even_across_a_sleep(run):
    @run(2)
    def _(me):
        state = (engine := Engine(me)).state
        engine.requests = 1
        state.updates.announce()
        engine.rebind(3)
        assert [engine.step(), engine.step()] == [(6, False)] * 2
        assert {resource.owner for resource in live_resources()} == {"all_reduce#0/eager/0"}
        state.sleep.pause(["cache"])
        state.sleep.wake(None)
        engine.requests = 0
        assert engine.step() == (6, True)
        state.shutdown.close()


def test_after_a_failed_recapture_every_rank_serves_eagerly_and_says_why(run):
    @run(2)
    def _(me):
        engine, lines = Engine(me), said()
        engine.state.updates.announce()
        engine.rebind(3)
        with inject("capture.end", rank=1):
            assert engine.step() == (6, False)
        assert (engine.step(), engine.captures) == ((6, False), 2)
        (line,) = (line for line in lines if "error adapter.eager" in line)
        assert "injected at capture.end on rank 1" in line
        engine.state.shutdown.close()


def test_a_parameter_with_another_layout_stops_compiled_code_on_every_rank(run):
    @run(2)
    def _(me):
        engine = Engine(me)
        engine.state.updates.announce()
        engine.rebind(3, torch.float16 if me.rank else torch.float32)
        assert (engine.step(), engine.is_compiled) == ((6, True), False)
        engine.state.shutdown.close()


def test_pipeline_stages_capture_again_together(run):
    @run(2)
    def _(me):
        engine = Engine(me, group_of_its_own(me))
        engine.state.updates.announce()
        if me.rank == 0:
            engine.rebind(3)
        assert (engine.step(), engine.captures) == ((1 if me.rank else 3, True), 2)
        engine.state.shutdown.close()


def test_a_data_parallel_engine_drops_its_graphs_without_the_others(run):
    @run(2)
    def _(me):
        engine, lines = Engine(me, stage := group_of_its_own(me)), said()
        engine.groups, engine.why_not = [stage, stage], "the others would have to capture too"
        if me.rank == 0:
            engine.state.updates.announce()
            engine.rebind(3)
        assert engine.step() == ((1, True) if me.rank else (3, False))
        assert sum(engine.why_not in line for line in lines) == 1 - me.rank
        assert not engine.state.updates.is_due()
        dist.barrier()
        engine.state.shutdown.close()


def test_an_update_that_nothing_announced_is_mended_if_all_ranks_had_it_and_else_raises(run):
    @run(2)
    def _(me):
        engine = Engine(me)
        engine.rebind(3)
        assert engine.step() == (6, True)
        if me.rank == 0:
            engine.rebind(4)
            object.__setattr__(engine.state.votes, "_timeout", SHORT)
            with pytest.raises(CaptureAborted, match=r"the weight update.*rank 1"):
                engine.step()
        dist.barrier()
        engine.state.shutdown.close()


def test_a_harmless_call_that_only_one_rank_gets_makes_it_wait_for_no_other(run):
    @run(2)
    def _(me):
        engine = Engine(me, timeout=4 * SHORT)
        if me.rank == 0:
            engine.state.updates.announce(on_every_rank=False)
        assert engine.step() == (2, True) and not engine.state.updates.is_due()
        engine.state.shutdown.close()


def test_a_recapture_leaves_a_frozen_heap_frozen_and_the_custom_all_reduce_out(run):
    @run()
    def _(me):
        engine, custom, seen = Engine(me), SimpleNamespace(disabled=False), []
        capture = engine.capture

        def capture_with_custom():
            with custom_all_reduce_capture(engine.state, lambda _: torch.no_grad(), custom):
                seen.append(custom.disabled)
                capture()
                gc.unfreeze()  # as both engines do

        engine.capture = capture_with_custom
        gc.freeze()
        engine.rebind(3)
        assert engine.step() == (3, True)
        assert (seen, custom.disabled) == ([True], False) and gc.get_freeze_count()
        engine.state.shutdown.close()


@pytest.mark.parametrize("is_captured", [False, True])
def test_the_check_of_a_steps_output_raises_if_a_peer_missed_it(run, is_captured):
    @run(2)
    def _(me):
        state, x = Engine(me).state, part(me)
        state.dispatch.adopt(reduce := communicator(me, timeout=SHORT))
        with (
            state.boots.transaction("more", me.group, me.group),
            current_session().capture("sum") as graph,
        ):
            reduce.all_reduce(x)
        state.dispatch.check()
        if me.rank == 0:
            with contextlib.suppress(ChannelBroken):  # the CPU's kernels raise at once
                graph.replay() if is_captured else reduce.all_reduce(x)
            synchronize(me)
            with pytest.raises(ChannelBroken, match="rank 1"):
                state.dispatch.check()
        dist.barrier()
        state.shutdown.close()


@pytest.mark.cpu
def test_dcp_stays_off_where_a_broken_exchange_could_go_unseen(run):
    @run()
    def _(me):
        state = Engine(me).state
        dcp, tp = (SimpleNamespace(world_size=n, ranks=[*range(n)]) for n in (2, 4))
        assert "would not learn of a broken" in state.dispatch.enable_dcp(dcp, None, tp, 4, [])
        state.shutdown.close()
