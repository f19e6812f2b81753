"""Late capture and skipping in vLLM's own runner and graph managers, on graphlife's CPU graphs."""

import gc
import importlib.util
import logging
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import graphlife
from graphlife.engine.features import BY_SIZE
from graphlife.testing import InjectedFault, inject
from graphlife_vllm import by_size, capture
from tests.integrations.vllm.test_checks import with_a_copy
from tests.integrations.vllm.test_hook_points import OFFLINE, ON_CPU, unbuilt
from tests.integrations.vllm.test_updates import imported  # noqa: F401
from tests.support.engines.vllm_cpu import find
from tests.support.engines.vllm_sizes import SizedEngine
from tests.support.forks import forked
from tests.support.runners import is_capturing

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="a fork cannot use a GPU")

LAZY = {"GRAPHLIFE": "1", "GRAPHLIFE_CAPTURE": "lazy"}
SKIP = {"GRAPHLIFE": "1", "GRAPHLIFE_ON_ERROR": "skip"}


def graphs():
    return [(each.owner, each.name) for each in graphlife.live_resources() if each.kind == "graph"]


def ways(engine, count, steps, is_decode=True):
    """The mode of each step, whose results must be right."""
    found = []
    for step in range(1, steps + 1):
        mode, results = engine.serve([*range(3, 3 + count)], [step] * count, is_decode)
        assert results == [*range(3 + step, 3 + step + count)]
        found.append(mode)
    return found


def lines_of(boot):
    lines, logger = [], logging.getLogger("vllm.graphlife")
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    return boot(), lines


def test_a_size_runs_eagerly_once_and_then_by_its_graph_in_any_order():
    @forked(**LAZY)
    def _():
        engine = SizedEngine()
        _, lines = lines_of(lambda: engine.boot(warm_up=lambda: ways(engine, 4, 2)))
        assert graphs() == [] and not engine.state.by_size.due
        assert "no graph on rank 0; boot/target captures 6 of its sizes at first use" in lines[0]
        gc.freeze()
        frozen = gc.get_freeze_count()
        for count in (1, 3):
            assert ways(engine, count, 3) == ["NONE", "FULL", "FULL"]
        assert ways(engine, 2, 2, is_decode=False) == ["NONE", "PIECEWISE"]
        assert ways(engine, 1, 2) == ways(engine, 4, 2) == ["FULL"] * 2
        assert graphs() == [("boot/target", name) for name in ("full/1", "full/4", "piecewise/2")]
        assert gc.get_freeze_count() > frozen / 2 and gc.isenabled()
        assert not find("vllm.v1.worker.workspace:current_workspace_manager")().is_locked()
        assert [each.verify() for each in engine.state.boots.sessions] == [[]]
        engine.state.shutdown.close()
        assert graphlife.live_resources() == []


def test_a_late_graph_is_checked_against_eager():
    @forked(**LAZY)
    def _():
        engine = SizedEngine(fault=with_a_copy).boot()
        assert ways(engine, 4, 3) == ["NONE", "FULL", "FULL"]
        assert [each.is_retired for each in engine.state.checks._graphs.values()] == [True]


def test_late_graphs_sleep_and_follow_a_weight_update():
    @forked(**LAZY)
    def _():
        engine = SizedEngine().boot()
        assert ways(engine, 1, 2) + ways(engine, 2, 1) == ["NONE", "FULL", "NONE"]
        engine.state.sleep.pause(["weights"])
        with pytest.raises(graphlife.StaleGraph, match="suspended"):
            engine.serve([3], [1])
        engine.state.sleep.wake(None)
        assert ways(engine, 2, 1) == ways(engine, 1, 1) == ["FULL"]

        assert ways(engine, 4, 1) == ["NONE"]  # its capture is due as the update comes
        engine.state.updates.announce()
        engine.model.weight = torch.nn.Parameter(torch.tensor(2.0), requires_grad=False)
        found = [engine.serve([3], [1]) for _ in range(2)]
        assert found == [("NONE", [7]), ("FULL", [7])]
        assert graphs() == [("recapture/target", "full/1")]


def test_the_draft_is_captured_apart_one_size_a_step_and_spares_the_requests_blocks():
    @forked(**LAZY)
    def _():
        engine = SizedEngine(draft="in steps").boot()
        draft, table, seen = engine.draft, engine.blocks.block_tables[0].gpu, []
        draft.model.register_forward_hook(
            lambda *_: None if is_capturing() else seen.append(table.tolist())
        )
        managers = draft.prefill_cudagraph_manager, draft.decode_cudagraph_manager

        def step():
            target, _ = engine.serve([1, 2, 3], [2, 1, 1])
            return [target, *(each.dispatch(3, 4, 1, 0).cg_mode.name for each in managers)]

        assert [step() for _ in range(4)] == [
            ["NONE", "NONE", "NONE"],
            ["FULL", "NONE", "NONE"],
            ["FULL", "NONE", "FULL"],
            ["FULL", "FULL", "FULL"],
        ]
        assert seen and all(rows == [[0]] * 4 for rows in seen) and table.tolist() == [[7]] * 4
        owners = [owner for owner, _ in graphs()]
        assert owners == ["boot/target", "boot/draft-decode", "boot/draft-prefill"]
        engine.step([1, 2], [2, 1])
        assert engine.propose() == ([[4, 11, 26], [4, 10, 23]], [4, 3])

        engine.serve([1], [1])  # the target has no graph, and so pads no metadata for the draft's
        assert managers[0].dispatch(1, 1, 1, 0).cg_mode.name == "NONE"


@pytest.mark.cpu
@pytest.mark.parametrize("env", [LAZY, SKIP], ids=["late", "at boot"])
def test_both_ranks_skip_the_sizes_for_which_one_has_no_memory(run, env):
    """It runs out ahead of a collective in one size's warm-up, and in another's capture."""

    @run(2, env=env | ON_CPU | OFFLINE, timeout=300)
    def _(me):
        engine = SizedEngine()

        def forward_hook(model, args, options):
            size = len(options["input_ids"])
            is_there = size == 4 or (size == 2 and is_capturing())
            if me.rank and graphlife.current_session() and is_there:
                torch.empty(1 << 50)
            dist.all_reduce(torch.zeros(size))

        engine.model.register_forward_pre_hook(forward_hook, with_kwargs=True)
        _, lines = lines_of(engine.boot)
        assert ways(engine, 4, 3) == ways(engine, 3, 3, is_decode=False) == ["NONE"] * 3
        assert ways(engine, 2, 3) == ["NONE"] * 3
        assert ways(engine, 1, 3)[1:] == ["FULL"] * 2
        assert ways(engine, 2, 3, is_decode=False)[1:] == ["PIECEWISE"] * 2
        assert [each.num_tokens for each in engine.manager.graphs] == [1]
        assert env is LAZY or "boot/target has skipped piecewise/4, full/4, full/2" in lines[0]
        engine.state.shutdown.close()


def test_pieces_that_were_rolled_back_are_captured_again_once_there_is_room():
    def out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory")

    @forked(**LAZY)
    def _():
        engine = SizedEngine().boot()
        with inject("vote", out_of_memory):
            assert set(ways(engine, 2, 257, is_decode=False)) == {"NONE"} and graphs() == []
        assert ways(engine, 2, 2, is_decode=False) == ["PIECEWISE"] * 2
        assert graphs() == [("boot/target", "piecewise/2")]


def test_a_size_stays_eager_if_its_graph_would_take_the_room_of_eager_steps():
    @forked(**LAZY)
    def _():
        engine = SizedEngine()
        engine.worker.peak_activation_memory = 1 << 50
        assert ways(engine.boot(), 1, 3) == ["NONE"] * 3 and graphs() == []
        assert not engine.state.boots.has_failed  # which would cost the custom all-reduce


def test_attention_keeps_no_plan_for_a_batch_that_has_no_graph():
    @forked(**LAZY | {"GRAPHLIFE_CHECK": "off"})
    def _():
        engine, plans = SizedEngine(), []
        builder = engine.groups[0][0]
        builder.metadata_builders, builder.enable_cuda_graph = [builder], True
        engine.model.register_forward_hook(lambda *_: plans.append(builder.enable_cuda_graph))
        assert ways(engine.boot(), 3, 2) == ["NONE", "FULL"]
        assert plans == [False, True, True] and builder.enable_cuda_graph  # step, warm-up, capture


def test_with_the_audit_off_nothing_is_rolled_back_under_other_graphs():
    @forked(**LAZY | {"GRAPHLIFE_AUDIT": "off"})
    def _():
        assert "only the audit" in SizedEngine().boot().state.features.off[BY_SIZE]
        assert len(graphs()) == 6


def test_an_extensible_cache_is_sized_without_the_room_for_late_graphs():
    @forked(**LAZY)
    def _():
        engine, held = SizedEngine(), []
        engine.runner.extensible_kv_cache = SimpleNamespace(reserved_headroom_bytes=0)
        engine.boot(warm_up=lambda: held.append(engine.state.reservation.nbytes))
        assert held[0] > 0 and engine.state.reservation is None


@pytest.mark.parametrize("env", [LAZY, LAZY | SKIP], ids=["lazy", "both"])
def test_a_memory_profile_still_captures_its_samples(env):
    """Early releases have no profile, and so no limit on its full graphs."""

    @forked(**env)
    def _():
        engine, sampled = SizedEngine(), []
        has_limit = hasattr(engine.manager, "_max_full_descs_to_capture")
        engine.manager._max_full_descs_to_capture = 2 if has_limit else None
        by_size.enable(engine.state)

        def profile(runner):
            runner.capture_model()
            sampled.extend(name for _, name in graphs())
            return 0

        capture.profile(profile, engine.runner)
        pieces, full = [f"piecewise/{n}" for n in (4, 2, 1)], [f"full/{n}" for n in (4, 2, 1)]
        assert sampled == pieces + full[: 2 if has_limit else 3] and graphs() == []


def test_another_late_failure_ends_the_step_unless_it_is_skipped():
    @forked(**LAZY)
    def _():
        engine = SizedEngine().boot()
        with inject("capture.end"), pytest.raises(InjectedFault):
            ways(engine, 1, 2)

    @forked(**LAZY | SKIP)
    def _():
        engine = SizedEngine().boot()
        with inject("capture.end"):
            assert set(ways(engine, 1, 300)) == {"NONE"}


def test_a_deleted_engine_is_not_kept_for_its_late_captures():
    @forked(**LAZY)
    def _():
        engine = SizedEngine().boot()
        ways(engine, 1, 1)
        model = weakref.ref(engine.model)
        del engine
        gc.collect()
        gc.collect()
        assert model() is None


@pytest.mark.parametrize("env", [LAZY, LAZY | SKIP], ids=["lazy", "both"])
def test_where_late_capture_is_not_safe_it_captures_at_boot_and_says_why(env):
    @forked(**env)
    def _():
        engine = SizedEngine()
        layer = unbuilt("vllm.model_executor.layers.mamba.mamba_mixer2:MambaMixer2")
        engine.config.compilation_config.static_forward_context["mixer"] = layer
        features = engine.boot().state.features
        assert (
            "state in MambaMixer2), so graphs are captured at boot" in features.off["late capture"]
        )
        assert features.details.get(BY_SIZE) == (None if env is LAZY else "skipping failures")
        assert len(graphs()) == 6 and ways(engine, 3, 1) == ["FULL"]

    @forked(**env)
    def _():
        engine = SizedEngine()
        engine.config.parallel_config.data_parallel_size = 2
        by_size.enable(engine.state)
        assert "expect the same padding" in engine.state.features.off[BY_SIZE]
        assert not engine.state.by_size.policy
