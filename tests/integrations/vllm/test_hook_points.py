"""The adapter against the real vLLM wheel, without a GPU: loading, and every hook point."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import json
import logging
import pkgutil
from types import SimpleNamespace

import pytest
import torch

from graphlife import CaptureSession, GraphlifeError, current_session
from graphlife.cli.doctor import engines
from graphlife.core.capture import external_label
from graphlife.engine.hook_points import HookPoint, is_wrapped
from graphlife.engine.settings import EngineSettings
from graphlife_vllm import dispatch, plugin, rank, releases
from tests.support import snapshots
from tests.support.engines import turns
from tests.support.forks import forked
from tests.support.helpers import python

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="a fork cannot use a GPU")

HOOK_POINTS = {}
DCP_OPS = "vllm.v1.attention.ops.dcp"
ON_CPU = {"TRITON_INTERPRET": "1", "VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
EVERYTHING = {"GRAPHLIFE": "1", "GRAPHLIFE_ALL_REDUCE": "1", "GRAPHLIFE_DCP": "1"}
EVERYTHING["GRAPHLIFE_CAPTURE"] = "lazy"


@pytest.fixture(scope="module", autouse=True)
def imported():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        HOOK_POINTS.update(
            {name: point for name, point in releases.HOOK_POINTS.items() if point.is_needed()}
        )
        yield


def load():
    pkgutil.resolve_name("vllm.plugins:load_general_plugins")()


def hook():
    return plugin.ADAPTER.install(EngineSettings.from_environment())


def start_a_rank(worker):
    rank.states.append(rank.WorkerState(EngineSettings.from_environment(), worker, hook().copy()))
    return rank.states[-1]


def hooked():
    return {
        name
        for name, point in HOOK_POINTS.items()
        if not point.missing_reason() and is_wrapped(point.find())
    }


def rename_wake_up():
    del pkgutil.resolve_name("vllm.v1.worker.gpu_worker:Worker").wake_up


def after_loading(answer, **env):
    """In a process that has imported nothing else."""
    load = "import json, sys, torch, vllm.plugins; vllm.plugins.load_general_plugins()"
    base = "from vllm.v1.worker.worker_base import WorkerWrapperBase as Base"
    is_hooked = "'graphlife' in Base.init_device.__code__.co_filename"
    done = python("-c", f"{load}; {base}; print(json.dumps([{is_hooked}, {answer}]))", env=env)
    return json.loads(done.stdout.splitlines()[-1])


def test_installed_but_off_it_does_nothing():
    answer = "'graphlife_vllm' in sys.modules, 'graphlife' in sys.modules"
    assert after_loading(answer, GRAPHLIFE="") == [False, True, False]


def test_loading_imports_no_worker_and_starts_no_cuda():
    answer = "'vllm.v1.worker.gpu_worker' in sys.modules, torch.cuda.is_initialized()"
    assert after_loading(answer, **EVERYTHING) == [True, False, False]


def test_the_doctor_counts_the_hook_points_and_names_what_is_missing():
    @forked(VLLM_PLUGINS="other")
    def _():
        (whole,) = engines.hook_points("vllm")
        assert (
            whole.status == "ok"
            and f"{len(HOOK_POINTS) + 1} of {len(HOOK_POINTS) + 1} hook points" in whole.text
        )
        rename_wake_up()
        count, sleep = engines.hook_points("vllm")
        assert "install vLLM 0.26.0" in count.remedy and "Worker.wake_up is missing" in sleep.text
        assert "VLLM_PLUGINS=other keeps the plugin out" in next(engines.installed()).text


def test_the_snapshot_is_what_this_release_has():
    assert snapshots.differences("vllm") == {}


def test_every_hook_point_is_there_and_is_hooked():
    @forked(**EVERYTHING)
    def _():
        backend = importlib.import_module("vllm.v1.attention.backends.flash_attn")
        load()
        found = hook()
        assert found.off == found.unknown == {}
        only_called = {"abort_nccl", "mask", "make_workspace", "unlock", "has_workspace"}
        only_called.add("compiler_pass")
        assert HOOK_POINTS.keys() - hooked() <= only_called
        assert backend.cp_lse_ag_out_rs is HOOK_POINTS["combine"].find()


def test_the_decode_benchmark_takes_each_wrapper_off_and_puts_it_back():
    @forked(GRAPHLIFE="1", GRAPHLIFE_ALL_REDUCE="1")
    def _():
        load(), hook()
        before, turns.checked_graphs = hooked(), lambda: [SimpleNamespace(_replay_start_hooks={})]
        with turns.keeping("vllm", "no check"):
            assert {"step", "all_reduce"} <= hooked() and "full" in before - hooked()
        with turns.keeping("vllm", "none"):
            assert hooked() == set()
        assert hooked() == before


def test_a_hook_point_that_has_changed_is_named_and_only_its_feature_stays_off():
    @forked(GRAPHLIFE="on")
    def _():
        rename_wake_up()
        manager = pkgutil.resolve_name("vllm.v1.worker.workspace:WorkspaceManager")
        manager._ensure_workspace_size = lambda self, lane, nbytes: None
        off = hook().off
        assert off.keys() == {"sleep", "workspace"}
        assert "Worker.wake_up is missing" in off["sleep"]
        assert "takes (self, lane, nbytes), not (self, required_bytes)" in off["workspace"]
        assert "capture_model" in hooked() and not {"sleep", "all_reduce"} & hooked()


def test_in_strict_mode_it_stops_the_boot():
    @forked(GRAPHLIFE="1", GRAPHLIFE_STRICT="true")
    def _():
        rename_wake_up()
        with pytest.raises(GraphlifeError) as raised:
            hook()
        assert "sleep: vllm.v1.worker.gpu_worker:Worker.wake_up is missing" in str(raised.value)


def test_a_bad_setting_stops_vllms_loader():
    @forked(GRAPHLIFE="maybe")
    def _():
        with pytest.raises(GraphlifeError, match=r"GRAPHLIFE is 'maybe'. It accepts 1, true"):
            load()


@pytest.mark.cpu
def test_the_dispatch_hooks_give_the_results_of_vllms_own_functions(run):
    @run(2, env=EVERYTHING | ON_CPU)
    def _(me):
        from triton.runtime.interpreter import InterpretedFunction
        from vllm.distributed.device_communicators import base_device_communicator as base
        from vllm.distributed.parallel_state import GroupCoordinator

        InterpretedFunction.constexprs = property(  # vLLM counts those of a compiled kernel
            lambda kernel: [t for t in kernel.fn.__annotations__.values() if "constexpr" in str(t)]
        )
        group = GroupCoordinator([[0, 1]], me.rank, "gloo", use_device_communicator=False)
        via = base.DeviceCommunicatorBase(group.cpu_group, me.device, group.device_group)
        group.device_communicator, group.use_custom_op_call = via, False
        points, state = releases.HOOK_POINTS, start_a_rank(via)
        assert state.dispatch.enable_all_reduce(group, via) is None
        assert state.dispatch.enable_dcp(group, via, group, 4, [(2, 64, 64)]) is None

        torch.manual_seed(me.rank)
        out, lse = torch.randn(3, 4, 64).half(), 3 * torch.randn(3, 4)
        q = out[:, :2].contiguous()
        assert torch.equal(points["all_gather"].find()(via, q, 1), via.all_gather(q, 1))
        assert torch.equal(points["all_reduce"].find()(via, q), via.all_reduce(q.clone()))
        variants = [{}, {"is_lse_base_on_e": False}]
        if points["mask"].is_needed():  # rank 1 has no keys for the second request
            starts, lengths = torch.tensor([0, 1, 3]), torch.tensor([5, 1 - me.rank])
            variants.append({"seq_lens": lengths, "query_start_loc": starts})
        ours = points["combine"].find()
        for options in ({"return_lse": True, **variant} for variant in variants):
            expected = inspect.unwrap(ours)(out.clone(), lse.clone(), group, **options)
            for shaped in (lse, lse[..., None]):
                # Without its gather, vLLM's function could not stand in for our kernel.
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(group, "all_gather", None)
                    found = ours(out, shaped, group, **options)
                torch.testing.assert_close(found, expected, atol=4e-3, rtol=0)
        rank.states.pop().shutdown.close()


@pytest.mark.cpu
def test_mlas_projected_and_direct_merges_take_our_kernel(run):
    if not HookPoint("", f"{DCP_OPS}:dcp_a2a_v_up_proj_lse_reduce").locate():
        pytest.skip("this release projects only after the merge")

    @run(3, env=EVERYTHING | ON_CPU)
    def _(me):
        from vllm.distributed.parallel_state import GroupCoordinator

        group = GroupCoordinator([[0, 1, 2]], me.rank, "gloo", use_device_communicator=False)
        via = group.device_communicator = group
        state, ops = start_a_rank(via), importlib.import_module(DCP_OPS)

        manager = ops.MLADCPManager.__new__(ops.MLADCPManager)
        vars(manager).update(group=group, device=me.device, use_a2a=True, padded_num_heads=None)
        vars(manager).update(max_num_tokens=16, num_ubatches=1)
        manager.combine = manager._init_combine(2, 64, torch.float16, True, False)
        manager.query_gather = manager._init_query_gather(2, 80, torch.float16)
        sizes = {"num_heads": 2, "head_size": 80, "kv_lora_rank": 64, "v_head_dim": 16}
        layers = {"mla": SimpleNamespace(impl=None, dcp_manager=manager, **sizes)}
        config = SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context=layers))
        assert dispatch._dcp_bypasses(config) == []
        assert not state.dispatch.enable_dcp(group, via, group, 16, dispatch._geometries(config))

        torch.manual_seed(0)
        projection, mine = torch.randn(6, 64, 16).half() / 8, slice(2 * me.rank, 2 * me.rank + 2)
        group.device_group = None  # so that vLLM's all-to-all cannot stand in for our kernel
        for tokens in (1, 16):
            outs, lses = torch.randn(3, tokens, 6, 64).half(), torch.randn(3, tokens, 6)
            found = torch.empty(tokens, 2 * 16).half()
            manager.v_up_proj_combine(outs[me.rank], lses[me.rank], projection, found)
            merged = (lses.softmax(0)[..., None] * outs).sum(0)
            expected = torch.einsum("bhl,hlv->bhv", merged, projection.float())[:, mine]
            torch.testing.assert_close(found.float(), expected.flatten(1), atol=1e-2, rtol=0)
        assert state.dispatch._taken["DCP merges"] == 2

        manager.combine = functools.partial(
            manager._direct_workspace_combine, None, is_lse_base_on_e=True
        )
        assert dispatch._dcp_bypasses(config) == []
        is_empty = torch.tensor([False, me.rank == 1])  # rank 1 has no keys for the last token
        shards = {"seq_lens": 5 * ~is_empty, "query_start_loc": torch.tensor([0, 15, 16])}
        found = manager.combine(outs[me.rank], lses[me.rank], **shards)
        lses[1, 15] = -torch.inf
        merged = (lses.softmax(0)[..., None] * outs).sum(0)
        torch.testing.assert_close(found.float(), merged[:, mine], atol=1e-2, rtol=0)

        manager.use_a2a = False
        manager.combine = manager._init_combine(2, 64, torch.float16, True, use_pcp=True)
        assert dispatch._dcp_bypasses(config) == ["MLA's merge"]
        rank.states.pop().shutdown.close()


def unbuilt(path, **fields):
    """An object of vLLM's class, without the constructor that needs a GPU."""
    kind = pkgutil.resolve_name(path)
    vars(made := kind.__new__(kind)).update(fields)
    return made


@contextlib.contextmanager
def booting():
    """Yields a list, and what adds the owner and label that a graph would get now."""
    worker = unbuilt("vllm.v1.worker.gpu_worker:Worker", device=torch.device("cpu"))
    start_a_rank(worker)
    names = []

    def note(*args, **kwargs):
        owner = current_session()._scope
        names.append((owner.name, external_label(owner)))

    with CaptureSession("boot", device="cpu"):
        yield names, note


def test_the_v1_runners_graphs_are_named_by_mode_and_size():
    if "v1_capture_one" not in HOOK_POINTS:
        pytest.skip("this release has no V1 runner")

    @forked(GRAPHLIFE="1")
    def _():
        modes = pkgutil.resolve_name("vllm.config:CUDAGraphMode")
        batch = pkgutil.resolve_name("vllm.forward_context:BatchDescriptor")
        with booting() as (names, note):
            runner = unbuilt("vllm.v1.worker.gpu_model_runner:GPUModelRunner", _dummy_run=note)
            capture = functools.partial(runner._warmup_and_capture, num_warmups=0)
            capture(batch(16), cudagraph_runtime_mode=modes.FULL)
            capture(batch(64, num_active_loras=2), modes.PIECEWISE)
        assert names == [("boot", "full/16"), ("boot", "piecewise/64/lora2")]


def test_encoder_graphs_have_an_owner_and_are_named_by_their_budget():
    @forked(GRAPHLIFE="1")
    def _():
        def prepare(*args):
            note()
            raise NotImplementedError  # the rest needs a GPU

        encoder = unbuilt(
            "vllm.v1.worker.encoder_cudagraph:EncoderCudaGraphManager",
            **dict.fromkeys(("max_batch_size", "max_frames_per_batch", "device", "dtype"), 1),
            config=SimpleNamespace(modalities=["image"], enable_dual_path_graph=False),
            model=SimpleNamespace(prepare_encoder_cudagraph_capture_inputs=prepare),
            token_budgets=[256],
            path_token_budgets={"default": [256]},
            budget_graphs={},
            _capture_axes=(),
        )
        with pytest.raises(NotImplementedError), booting() as (names, note):
            encoder.capture(graph_pool=None)
        assert names == [("boot/encoder", "full/256")]


def test_the_first_error_of_a_breakable_graph_is_not_hidden():
    @forked(GRAPHLIFE="1")
    def _():
        errors = [MemoryError(), AssertionError("a second end")] * 2

        def capture_end(graph):
            raise errors.pop(0)

        def capture():
            path = "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphCapture"
            with pkgutil.resolve_name(path)() as breakable:
                breakable.add_eager(print)

        verbs = {"capture_begin": lambda graph: None, "capture_end": capture_end}
        torch.cuda.CUDAGraph = type("FailingGraph", (), verbs)
        with pytest.raises(AssertionError):
            capture()
        hook()
        with pytest.raises(MemoryError, match="failed too: a second end"):
            capture()


def test_a_worker_without_an_nvidia_gpu_says_so_and_stops_a_strict_boot():
    def start():
        load()
        said = []
        logging.getLogger("vllm.graphlife").addFilter(lambda r: said.append(r.getMessage()))
        wrapper = unbuilt(
            "vllm.v1.worker.worker_base:WorkerWrapperBase",
            vllm_config=SimpleNamespace(device_config=SimpleNamespace(device_type="xpu")),
        )
        plugin._init_device(
            EngineSettings.from_environment(), lambda wrapper: said.append("started"), wrapper
        )
        return said

    @forked(GRAPHLIFE="1")
    def _():
        line, started = start()
        assert ": nothing; the device 'xpu' is unknown" in line and started == "started"

    @forked(GRAPHLIFE="1", GRAPHLIFE_STRICT="1")
    def _():
        with pytest.raises(GraphlifeError, match="does not know the device 'xpu'"):
            start()
