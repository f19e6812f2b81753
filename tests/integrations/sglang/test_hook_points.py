"""The adapter against the real SGLang wheel, without a GPU: loading, hook points, NCCL's policy."""

import contextlib
import functools
import importlib
import importlib.util
import json
import logging
import os
import sys
from types import SimpleNamespace

import pytest
import torch

from graphlife import CaptureSession, GraphlifeError, StaleGraph, current_session
from graphlife.cli.doctor import engines
from graphlife.core.capture import external_label
from graphlife.engine.communicators import EngineCommunicators
from graphlife.engine.features import BY_SIZE, CHECK, FeatureSet
from graphlife.engine.hook_points import is_wrapped
from graphlife.engine.rank import RankState
from graphlife.engine.settings import EngineSettings
from graphlife_sglang import by_size, capture, coverage, dispatch, rank, releases, steps
from graphlife_sglang.graphs import SchedulerGraphs
from graphlife_sglang.rank import srt
from tests.support import snapshots
from tests.support.engines import sglang_cpu
from tests.support.forks import forked
from tests.support.helpers import list_as_installed

if not importlib.util.find_spec("sglang"):
    pytest.skip("needs SGLang: run `make test-sglang`", allow_module_level=True)

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="a fork cannot use a GPU")

IS_OLD = releases.installed() == "0.5.17"
HOOK_POINTS = {}
EVERYTHING = {"GRAPHLIFE": "1", "GRAPHLIFE_ALL_REDUCE": "1", "GRAPHLIFE_DCP": "1"}
EVERYTHING["GRAPHLIFE_CAPTURE"] = "lazy"
NAME, COVERS = "NCCL_GRAPH_REGISTER", {"SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"}
SAVER = {"enable_memory_saver": True, "disable_prefill_cuda_graph": True}
DP_ATTENTION = {"enable_dp_attention": True, "dp_size": 2} if IS_OLD else {"attn_dp_size": 2}
LORA = {"variant_label": "lora"}
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}


@pytest.fixture(scope="module", autouse=True)
def imported():
    environment = dict(os.environ)
    sglang_cpu.make_importable()
    every = releases.ENTRIES | releases.HOOK_POINTS
    HOOK_POINTS.update({name: point for name, point in every.items() if point.is_needed()})
    yield
    os.environ.clear()
    os.environ.update(environment)


def load():
    srt("plugins").load_plugins()


def hook():
    return importlib.import_module("graphlife_sglang.plugin").ADAPTER.install(
        EngineSettings.from_environment()
    )


def hooked():
    return {
        name
        for name, point in HOOK_POINTS.items()
        if not point.missing_reason() and is_wrapped(point.find())
    }


def launch(folder, **options):
    """What SGLang's launcher does before it spawns."""
    (folder / "config.json").write_text(json.dumps(LLAMA))
    usual = {"device": "cuda", "attention_backend": "triton", "mem_fraction_static": 0.5}
    arguments = srt("server_args").ServerArgs(str(folder), **usual | options)
    if not IS_OLD:
        arguments.resolve_once()
    load()
    arguments.check_server_args()
    return arguments


def shape_key(size, **variants):
    return srt("model_executor.runner.shape_key").ShapeKey(size, **variants)


def start_a_rank():
    features, communicators = FeatureSet("SGLang", False, []), EngineCommunicators(list, print)
    rank.current = RankState(EngineSettings(), features, torch.device("cpu"), communicators)
    rank.current.tolerances, rank.current.captured = {}, {}


def warnings():
    found = []
    for name in ("graphlife", "sglang.graphlife"):
        logging.getLogger(name).addFilter(lambda record: found.append(record.getMessage()))
    return found


def test_installed_but_off_it_does_nothing():
    @forked(GRAPHLIFE="")
    def _():
        load()
        assert hooked() == set() and "graphlife_sglang.plugin" not in sys.modules


def test_the_doctor_finds_every_hook_point():
    (check,) = engines.hook_points("sglang")
    assert check.status == "ok" and check.text.startswith(f"SGLang {releases.installed()}: ")


def test_the_snapshot_is_what_this_release_has():
    assert snapshots.differences("sglang") == {}


def test_options_are_read_as_sglang_has_resolved_them(tmp_path):
    @forked(GRAPHLIFE="1")
    def _():
        arguments = launch(tmp_path, device=None)
        assert releases.option(arguments, "device") == "cpu"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, None),
        ({"tp_size": 2}, None),
        ({"tp_size": 2, **DP_ATTENTION}, "ranks exchange tokens"),
        ({"pp_size": 2}, "with --pp-size, a stage"),
        ({"kv_canary": "log"}, "with --kv-canary, a step runs hooks"),
    ],
)
def test_the_check_is_off_where_a_step_cannot_run_twice(tmp_path, options, words):
    @forked(GRAPHLIFE="1")
    def _():
        option = functools.partial(releases.option, launch(tmp_path, **options))
        config = srt("configs.model_config").ModelConfig(str(tmp_path))
        features = FeatureSet("SGLang", False, [CHECK])
        coverage.review_options(features, option, SimpleNamespace(model_config=config, model=None))
        assert words in features.off[CHECK] if words else features.on == [CHECK]


@pytest.mark.parametrize(
    ("options", "off", "words"),
    [
        ({}, None, None),
        ({"tp_size": 2}, None, None),
        ({"tp_size": 2, **DP_ATTENTION}, "capture by size", "the same padding"),
        ({"kv_canary": "log"}, "late capture", "with --kv-canary"),
        ({"enable_torch_compile": True}, "late capture", "torch.compile"),
    ],
)
def test_graphs_are_captured_at_boot_where_late_capture_is_not_safe(tmp_path, options, off, words):
    @forked(GRAPHLIFE="1", GRAPHLIFE_CAPTURE="lazy")
    def _():
        option = functools.partial(releases.option, launch(tmp_path, **options))
        config = srt("configs.model_config").ModelConfig(str(tmp_path))
        features, settings = (
            FeatureSet("SGLang", False, [BY_SIZE]),
            EngineSettings.from_environment(),
        )
        state = RankState(settings, features, torch.device("cpu"), EngineCommunicators(list, print))
        state.option = option
        by_size.enable(state, SimpleNamespace(model_config=config, model=None))
        assert state.by_size.policy.is_lazy == (off is None) == (BY_SIZE in features.on)
        assert off is None or (words in features.off[off] and "at boot" in features.off[off])


def test_breakable_graphs_that_are_captured_apart_share_one_output_of_the_largest_size():
    @forked(GRAPHLIFE="1")
    def _():
        module = srt("model_executor.runner_backend.breakable_cuda_graph_backend")
        backend, buffers = object.__new__(module.BreakableCudaGraphBackend), []
        state = SimpleNamespace(by_size_rows=64, outputs={})
        for size in (4, 16):
            backend._shared_output_buffer = None  # as each call of capture() leaves it
            by_size.share_output(state, backend, torch.ones(size, 8))
            buffers.append(backend._shared_output_buffer)
        assert buffers[0] is buffers[1] and buffers[0].shape == (64, 8)


def test_every_hook_point_is_there_and_is_hooked():
    @forked(**EVERYTHING)
    def _():
        backend = srt("layers.attention.triton_backend")
        load()
        assert hooked() == releases.ENTRIES.keys()
        found = hook()
        assert found.off == found.unknown == {}
        only_called = {"attention", "free_memory", "capture_mode", "is_capture_mode"}
        assert HOOK_POINTS.keys() - hooked() == only_called
        assert backend.cp_lse_ag_out_rs_mha is releases.HOOK_POINTS["merge_mha"].find()
        for name in ("eagle_draft", "eagle_draft_extend"):
            module = srt(f"speculative.{name}_cuda_graph_runner")
            (runner,) = (
                v for k, v in vars(module).items() if k.startswith("EAGLE") and "Runner" in k
            )
            assert runner.capture is releases.HOOK_POINTS["decode"].find()


def test_a_hook_point_that_has_changed_is_named_and_only_its_feature_stays_off():
    def change():
        del srt("managers.scheduler").Scheduler.release_host_resources
        srt("layers.dcp.comm").cp_lse_ag_out_rs_mla = lambda out, lse: None

    @forked(**EVERYTHING)
    def _():
        change()
        off = hook().off
        assert off.keys() == {"shutdown", "DCP"} and "takes (out, lse), not (" in off["DCP"]
        assert "Scheduler.release_host_resources is missing" in off["shutdown"]
        assert {"boot", "all_reduce"} <= hooked() and "merge_mha" not in hooked()

    @forked(**EVERYTHING, GRAPHLIFE_STRICT="true")
    def _():
        change()
        with pytest.raises(GraphlifeError, match=r"shutdown: .*release_host_resources is missing"):
            hook()


def test_a_hook_that_other_code_has_replaced_is_named_and_takes_its_feature_along():
    @forked(**EVERYTHING)
    def _():
        registry = srt("plugins.hook_registry")
        found, group = hook(), srt("distributed.parallel_state").GroupCoordinator
        registry.HookRegistry.register(releases.HOOK_POINTS["boot"].path.replace(":", "."), print)
        registry.HookRegistry.apply_hooks()
        found.check_wrappers()
        assert found.off == {}  # that one goes on to call ours
        group.barrier = lambda self: None
        found.check_wrappers()
        assert "other code has replaced sglang.srt.distributed" in found.off["capture"]
        assert found.off["all-reduce"] == found.off["DCP"] == "it needs capture"
        assert found.off["recapture"] == "it needs capture"


def test_the_launcher_says_so_if_the_schedulers_will_not_be_hooked(tmp_path):
    @forked(GRAPHLIFE="1")
    def _():
        load()
        srt("managers.scheduler").Scheduler.init_tp_model_worker = lambda self: None
        said = warnings()
        launch(tmp_path)
        assert any("start is off: other code has replaced" in line for line in said)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"GRAPHLIFE": "maybe"}, "GRAPHLIFE is 'maybe'. It accepts 1, true"),
        ({"GRAPHLIFE": "1", "GRAPHLIFE_STRICT": "1"}, "init_tp_model_worker is missing"),
    ],
)
def test_a_refusal_gets_past_the_loader_which_only_logs_exceptions(env, words):
    @forked(**env)
    def _():
        del srt("managers.scheduler").Scheduler.init_tp_model_worker
        with pytest.raises(SystemExit, match=words):
            load()


@pytest.mark.parametrize(
    ("options", "env", "ours"),
    [
        ({}, {}, None),
        (SAVER, {}, None),
        ({}, COVERS, None),
        (SAVER, COVERS, "0"),
        (SAVER | {"pp_size": 2}, COVERS, "0"),
        (SAVER | {"tp_size": 2}, COVERS, "0"),
        ({"pp_size": 2}, {}, None),
        ({"tp_size": 2}, {}, None),
        ({"tp_size": 2, **DP_ATTENTION}, {}, None),
        ({"tp_size": 2, "disable_cuda_graph": True, **DP_ATTENTION}, {}, None),
    ],
)
def test_the_policy_adds_a_pausable_pool_to_the_releases_own_rule(tmp_path, options, env, ours):
    has_graphs = "disable_cuda_graph" not in options
    theirs = "0" if not IS_OLD and "tp_size" in options and has_graphs else None
    for switch, expected in (("0", theirs), ("1", ours or theirs)):

        @forked(GRAPHLIFE=switch, **env)
        def _(expected=expected):
            said = warnings()
            launch(tmp_path, **options)
            assert (os.environ.get(NAME), said) == (expected, [])


def test_an_explicit_value_wins_with_a_warning(tmp_path):
    @forked(GRAPHLIFE="1", **COVERS, **{NAME: "1"})
    def _():
        said = warnings()
        launch(tmp_path, **SAVER)
        (line,) = said
        assert os.environ[NAME] == "1" and "although the graph pool is pausable" in line


@pytest.mark.parametrize("env", [COVERS, {}], ids=["pausable pool", "ordinary pool"])
def test_the_launcher_warns_of_a_memory_saver_that_cannot_free_the_pool(tmp_path, env):
    @forked(GRAPHLIFE="1", **env)
    def _():
        sys.path.insert(0, str(list_as_installed(tmp_path, "torch_memory_saver", "0.0.9.post1")))
        said = warnings()
        launch(tmp_path, **SAVER)
        assert ["0.0.9.post1 cannot free" in line for line in said] == [True] * len(env)


def test_mla_gathers_its_latent_with_the_rotary_part_and_merges_the_latent(tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_attention_heads": 16}
    model = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(model))

    @forked()
    def _():
        config = srt("configs.model_config").ModelConfig(str(tmp_path))
        assert dispatch.geometry_of(config, 2) == (8, 576, 512)


def test_code_that_is_compiled_keeps_sglangs_own_path():
    @forked(**EVERYTHING)
    def _():
        hook()
        kind = srt("distributed.parallel_state").GroupCoordinator
        group, x = kind.__new__(kind), torch.ones(4)
        group.world_size = 1
        rank.current = object()
        compiled = torch.compile(lambda x: group.all_reduce(x) + 1, fullgraph=True, backend="eager")
        assert torch.equal(compiled(x), x + 1)


def test_an_error_between_the_segments_of_a_breakable_graph_is_not_hidden():
    @forked(GRAPHLIFE="1")
    def _():
        breakable = srt("model_executor.runner_backend_utils.breakable_cuda_graph")
        verbs = dict.fromkeys(("capture_begin", "capture_end"), lambda *args, **kwargs: None)
        torch.cuda.CUDAGraph = type("NoGraph", (), verbs)
        start_a_rank()

        def fail():
            raise MemoryError

        eagerly = breakable.eager_on_graph
        is_flag_first = releases.installed().startswith("0.")
        attention = eagerly(True)(fail) if is_flag_first else eagerly(fail, on_capture=fail)

        def capture_one(backend, shape_key, forward_fn):
            with breakable.BreakableCUDAGraphCapture(breakable.BreakableCUDAGraph()):
                forward_fn()

        with pytest.raises(AssertionError):
            capture_one(None, None, attention)
        with pytest.raises(MemoryError):
            HOOK_POINTS["breakable"].wrapper(capture_one, None, shape_key(4), attention)


def test_graphs_are_named_by_mode_size_and_variant():
    @forked(GRAPHLIFE="1")
    def _():
        start_a_rank()
        with CaptureSession("boot", device="cpu") as boot:
            labels = []
            for mode, key in [("full", shape_key(8)), ("breakable", shape_key(64, **LORA))]:
                HOOK_POINTS[mode].wrapper(
                    lambda *args: labels.append(external_label(boot._scope)), None, key, print
                )
        assert labels == ["full/8", "breakable/64/lora"]


def test_flashinfers_autotuning_runs_outside_the_transaction():
    @forked(GRAPHLIFE="1")
    def _():
        @contextlib.contextmanager
        def scope(*args, **options):
            yield current_session()

        start_a_rank()
        tune, tune_v2 = capture.autotune, capture.autotune_v2
        with CaptureSession("boot", device="cpu") as boot:
            for entered, expected in [
                (tune(scope, None, run_lm_head=False), None),
                (tune_v2(scope, mode="tune"), None),
                (tune_v2(scope, mode="replay"), boot),
            ]:
                with entered as session:
                    assert session is current_session() is expected
                assert current_session() is boot


def test_a_deduplicated_graph_is_checked_before_sglang_launches_it():
    @forked(GRAPHLIFE="1")
    def _():
        hook()
        start_a_rank()
        dedup = srt("model_executor.runner_backend.cuda_graph_dedup_mixin")
        registry = dedup.DedupedCudaGraphRegistry()
        dedup.graph_signature, registry.instantiate = str, int  # which would call the driver
        with CaptureSession("boot", device="cpu") as boot:
            with boot.capture("breakable/8"):
                pass
            graph = registry.register(SimpleNamespace(raw_cuda_graph=lambda: 1))
        boot.suspend()
        with pytest.raises(StaleGraph, match=r"'breakable/8'.*suspended"):
            graph.replay(stream=0)


def test_a_recapture_does_not_write_to_the_slots_of_the_last_batch():
    @forked(GRAPHLIFE="1")
    def _():
        share, seen = srt("model_executor.input_buffers").share_input_buffer, {}
        for name in ("out_cache_loc", "req_pool_indices", "seq_lens"):
            share(name, torch.full((2,), 7))

        def make_runners():
            for name in ("out_cache_loc", "req_pool_indices", "seq_lens"):
                seen[name] = share(name, torch.full((2,), 0)).tolist()

        SchedulerGraphs(
            SimpleNamespace(), SimpleNamespace(init_all_cuda_graphs=make_runners)
        ).capture()
        assert seen == {"out_cache_loc": [0, 0], "req_pool_indices": [0, 0], "seq_lens": [7, 7]}


def test_an_eager_pipeline_stage_drops_the_rows_that_the_previous_stages_graph_has_padded():
    @forked(GRAPHLIFE="1")
    def _():
        start_a_rank()
        batches = srt("model_executor.forward_batch_info")
        batch = srt("managers.schedule_batch").ScheduleBatch(
            reqs=[None] * 3,
            forward_mode=batches.ForwardMode.DECODE,
            spec_algorithm=srt("speculative.spec_info").SpeculativeAlgorithm.NONE,
        )
        padded = batches.PPProxyTensors({"hidden_states": torch.ones(4, 2)})
        for rank.current.recapture.has_dropped, rows in ((False, 4), (True, 3)):
            given = steps.run_batch(lambda *args: args[-1], None, batch, padded)
            assert len(given["hidden_states"]) == rows
