"""vLLM's real compiler passes and layers hand an all-reduce and its norm to our fused kernel."""

import importlib.util
import pkgutil
from types import SimpleNamespace

import pytest
import torch

from graphlife.engine.features import FUSED_NORM
from graphlife_vllm import fused_norm, rank, releases
from tests.support.helpers import part, total

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

from tests.integrations.vllm.test_hook_points import OFFLINE, ON_CPU, start_a_rank, unbuilt

pytestmark = pytest.mark.cpu

find = pkgutil.resolve_name
HIDDEN, TOKENS, EPS = 64, 8, 1e-5
NORMS = "all-reduces with their norm"
OUR_SUM = {"GRAPHLIFE": "1", "GRAPHLIFE_ALL_REDUCE": "1"} | ON_CPU | OFFLINE
OUR_SUM["GRAPHLIFE_ALL_REDUCE_MAX"] = str(TOKENS * HIDDEN * 4)


def start(me):
    """Return the state of a rank, and its tensor-parallel group."""
    config = find("vllm.config:VllmConfig")(device_config=find("vllm.config:DeviceConfig")("cpu"))
    compilation = config.compilation_config
    compilation.mode, compilation.backend = find("vllm.config:CompilationMode")(3), "inductor"
    compilation.compile_ranges_endpoints = [100]
    groups = rank.parallel_state()
    group = groups._TP = groups.GroupCoordinator([[0, 1]], me.rank, "gloo", False, group_name="tp")
    base = find("vllm.distributed.device_communicators.base_device_communicator")
    via = base.DeviceCommunicatorBase(group.cpu_group, me.device, group.device_group)
    via.all_reduce = lambda x, in_place=via.all_reduce: in_place(x.clone())  # as that for CUDA
    via.vllm_config, group.device_communicator = config, via
    state = start_a_rank(via)
    assert state.dispatch.enable_all_reduce(group, via) is None
    return state, group


def enable_fusion(state, group):
    config = state.config
    config.model_config = SimpleNamespace(get_hidden_size=lambda: HIDDEN, dtype=torch.float32)
    try:
        return fused_norm.enable(state, group)
    finally:
        config.model_config = None


def compiled(backend, function, compile_range):
    """As vLLM's back end compiles one piece of a model for one range of sizes."""
    options = {backend.pass_key: backend.inductor_config[backend.pass_key], "fx_graph_cache": False}

    def run(*arguments):
        torch.compiler.reset()
        with find("vllm.compilation.passes.inductor_pass:pass_context")(compile_range):
            return torch.compile(function, fullgraph=True, dynamic=True, options=options)(
                *arguments
            )

    return run


def norm_of(x, weight):
    return torch.nn.functional.rms_norm(x, [HIDDEN], weight, EPS)


def test_compiled_code_calls_the_fused_kernel_only_where_it_is_the_same(run):
    @run(2, env=OUR_SUM, timeout=600, leaks=True)
    @torch.inference_mode()
    def _(me):
        (state, group), ops = start(me), find("vllm.ir:ops")
        backend = find("vllm.compilation.backends:VllmBackend")(state.config)  # with the model
        assert enable_fusion(state, group) is None
        backend.configure_post_pass()
        type(backend.pass_manager.fix_functionalization).__call__ = lambda *_: None  # needs CUDA
        assert state.features.details[FUSED_NORM] == f"up to {TOKENS} tokens"
        small, large = state.config.compilation_config.get_compile_ranges()
        assert (small.end, large.end) == (TOKENS, 100)

        def reduce(x):
            return torch.ops.vllm.all_reduce(x, group_name=group.unique_name)

        def fusable(x, residual, weight):
            own_layers = ops.fused_add_rms_norm(reduce(x), residual, weight, EPS)
            added = residual[None] + reduce(2 * x).view(1, -1, HIDDEN)  # as transformers' layers do
            return *own_layers, ops.rms_norm(added, weight, EPS)[0], added[0]

        def others(x, residual, weight):
            shared = reduce(x)
            sums = (
                shared + residual,
                reduce(2 * x) + residual[:1],
                reduce(4 * x).add(residual, alpha=2),
            )
            return shared, *(ops.rms_norm(each, weight, EPS) for each in sums)

        def check(function, compile_range, tokens, fused):
            shape, before = (tokens, HIDDEN), state.dispatch._taken[NORMS]
            residual, weight = part(me, shape, 1, rank=0), part(me, HIDDEN, 2, rank=0)
            found = compiled(backend, function, compile_range)(part(me, shape), residual, weight)
            whole = total(me, shape)
            if function is fusable:
                first, second = whole + residual, 2 * whole + residual
                expected = norm_of(first, weight), first, norm_of(second, weight), second
            else:
                sums = whole + residual, 2 * whole + residual[:1], 4 * whole + 2 * residual
                expected = whole, *(norm_of(each, weight) for each in sums)
            torch.testing.assert_close(found, expected)
            assert state.dispatch._taken[NORMS] - before == fused

        check(fusable, small, TOKENS, fused=2)
        check(fusable, small, TOKENS + 1, fused=0)  # as a draft with wider rows would be
        check(fusable, large, TOKENS, fused=0)
        check(others, small, TOKENS, fused=0)
        rank.states.pop().shutdown.close()


def test_the_pass_is_in_the_key_of_vllms_cache_and_keeps_a_users_own(run):
    @run(2, env=OUR_SUM, timeout=300)
    def _(me):
        state, group = start(me)
        compilation = state.config.compilation_config
        key = getattr(compilation, "compile_factors", None) or compilation.compute_hash
        compilation.compile_ranges_endpoints = [TOKENS]
        stock = key()
        assert enable_fusion(state, group) is None and key() != stock
        assert compilation.compile_ranges_endpoints == [TOKENS]
        assert "post_grad_custom_post_pass is taken" in enable_fusion(state, group)
        rank.states.pop().shutdown.close()


@pytest.mark.cuda
def test_the_pass_goes_ahead_of_flashinfers_only_where_it_is_faster(monkeypatch):
    """Importing vLLM's pass needs its CUDA kernels."""
    theirs = unbuilt("vllm.compilation.passes.fusion.allreduce_rms_fusion:AllReduceFusionPass")
    ours = find("graphlife_vllm.fusion:FusionPass")("tp:0", TOKENS)
    compilation = SimpleNamespace(inductor_compile_config={fused_norm._PASS_KEY: ours})

    def order(backend, quantization=None):
        workspace = SimpleNamespace(backend=backend)
        monkeypatch.setattr(find(rank.FLASHINFER), "_fi_ar_workspace", workspace)
        manager = find("vllm.compilation.passes.pass_manager:PostGradPassManager")()
        config = SimpleNamespace(compilation_config=compilation, quant_config=quantization)
        fused_norm.configure_passes(None, lambda *_: manager.add(theirs), manager, config)
        return manager.passes

    assert order("trtllm") == [ours, theirs]
    assert order("mnnvl") == order("trtllm", "fp8") == [theirs, ours]


def test_uncompiled_models_fuse_through_vllms_own_function(run):
    if not releases.HOOK_POINTS["all_reduce_norm"].is_needed():
        pytest.skip("this release has no such function")

    @run(2, env=OUR_SUM, timeout=300)
    @torch.inference_mode()
    def _(me):
        state, group = start(me)
        group.use_custom_op_call = False
        with find("vllm.config:set_current_vllm_config")(state.config, check_compile=False):
            norm = find("vllm.model_executor.layers.layernorm:RMSNorm")(HIDDEN, EPS)
        norm.weight.copy_(part(me, HIDDEN, 2, rank=0))
        for tokens in (TOKENS, TOKENS + 1):
            shape = tokens, HIDDEN
            residual = part(me, shape, 1, rank=0)
            added = total(me, shape) + residual
            found = releases.HOOK_POINTS["all_reduce_norm"].find()(part(me, shape), residual, norm)
            torch.testing.assert_close(found, (norm_of(added, norm.weight), added))
        assert state.dispatch.count_calls() == {"all-reduces": 1, NORMS: 1}
        rank.states.pop().shutdown.close()
