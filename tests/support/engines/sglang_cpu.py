"""Lets the real SGLang run its CUDA graph runner without a GPU.

What stands in here lies below SGLang: graphlife's CPU graphs for CUDA's, attention in plain torch
for Triton's, and nothing for the packages that need a GPU.
"""

import contextlib
import functools
import importlib.machinery
import os
import sys
import types

import torch

import graphlife
from tests.support.engines import sglang_chains

ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TRITON_INTERPRET": "1",
}
_MOST_TOKENS = 64


def _absent(name):
    def refuse(*args, **kwargs):
        raise RuntimeError(f"{name} needs SGLang's compiled kernels")

    if name.startswith("__"):
        raise AttributeError(name)
    return refuse


def _provide(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])


class _Graph:
    def replay(self):
        """As on a GPU, a collective that gives up during this replay raises nothing."""
        self.recorded._checks.run()
        with contextlib.suppress(graphlife.ChannelBroken):
            self.recorded._launch()

    def reset(self):
        pass


@contextlib.contextmanager
def _capture(cuda_graph, pool, **ignored):
    owner = graphlife.current_session()
    with owner.capture(f"shape/{len(owner.graphs)}", pool=pool) as cuda_graph.recorded:
        yield


def _nothing(*args, **kwargs):
    return contextlib.nullcontext()


@functools.cache
def mend_transformers():
    """Call it before importing the transformers that comes with SGLang."""
    sys.modules["kernels"] = None  # too new for that of 0.5.17
    for name in () if torch.version.cuda else ("nms", "qnms"):  # torchvision is built for CUDA
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def make_importable():
    """Call it before importing SGLang."""
    os.environ.update(ENVIRONMENT)
    mend_transformers()
    for name in ("sgl_kernel", "sgl_kernel.kvcacheio"):
        _provide(name, __getattr__=_absent)
    vars(sys.modules["sgl_kernel"]).update(sglang_chains.KERNELS)
    verbs = dict.fromkeys(("region", "disable", "pause", "resume"), _nothing)
    saver = types.SimpleNamespace(**verbs, cuda_graph=_capture, enabled=True)
    _provide("torch_memory_saver", torch_memory_saver=saver, configure_subprocess=_nothing)


def _tokens_of(batch):
    """Each token's request, and the length that it sees."""
    ends, counts = batch.seq_lens, getattr(batch, "extend_seq_lens", None)
    if batch.forward_mode.is_target_verify():
        counts = torch.full_like(ends, batch.spec_info.draft_token_num)
        ends = ends + counts
    lengths = torch.cat([*map(torch.arange, ends - counts + 1, ends + 1)])
    return torch.stack([batch.req_pool_indices.repeat_interleave(counts), lengths])


def give_graphs():
    """Call it in a scheduler. On the CPU, SGLang would compile the model instead of capturing."""
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.model_executor import model_runner
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

    @register_attention_backend("capturable")
    class Capturable(TorchNativeAttnBackend):
        """Like Triton's, it has buffers for graphs, makes new ones for each runner, and fills the
        newest before a replay."""

        def init_cuda_graph_state(self, max_bs, max_num_tokens):
            self.for_graphs = {"lengths": torch.ones(max_bs, dtype=torch.int64)}

        @functools.cached_property
        def for_tokens(self):
            """For the graphs that take several tokens from a request."""
            return torch.ones(2, _MOST_TOKENS, dtype=torch.int64)

        def get_cuda_graph_seq_len_fill_value(self):
            return 1

        def init_forward_metadata(self, batch):
            super().init_forward_metadata(batch)
            self.lengths, self.tokens = batch.seq_lens, None
            if batch.forward_mode.is_target_verify():
                self.tokens = _tokens_of(batch)

        def init_forward_metadata_out_graph(self, batch, in_capture=False):
            if not batch.forward_mode.is_decode():
                tokens, self.tokens = _tokens_of(batch), self.for_tokens.fill_(1)
                self.tokens[:, : tokens.shape[1]] = tokens
                return
            self.lengths = self.for_graphs["lengths"][: batch.batch_size]
            self.lengths.copy_(batch.seq_lens[: batch.batch_size])

        def _run_sdpa_forward_extend(self, q, *args, **options):
            if self.tokens is None:
                super()._run_sdpa_forward_extend(q, *args, **options)
                return
            requests, self.lengths = self.tokens[:, : len(q)]
            self._run_sdpa_forward_decode(q, *args[:4], requests, **options)

        def _run_sdpa_forward_decode(self, q, out, keys, values, slots, requests, *_, **options):
            slots = slots[requests].long()
            is_seen = torch.arange(slots.shape[1]) < self.lengths[:, None]
            k, v = (
                cache[slots].masked_fill(~is_seen[..., None, None], 0).transpose(1, 2).float()
                for cache in (keys, values)
            )
            scores = q[:, :, None].float() @ k.mT * options["scaling"]
            weights = scores.masked_fill(~is_seen[:, None, None], -torch.inf).softmax(-1)
            out.copy_((weights @ v)[:, :, 0])

    def capture_decode_graph(*, model_runner, **ignored):
        runner = None if model_runner.is_draft_worker else DecodeCudaGraphRunner(model_runner)
        return cuda_graph_setup.GraphCapture(
            runner=runner, memory_phase="decode", memory_usage_gb=0, capture_time=0
        )

    cuda_graph_setup.capture_decode_graph = model_runner.capture_decode_graph = capture_decode_graph
    torch.cuda.CUDAGraph, torch.cpu.graph, torch.cpu.graph_pool_handle = _Graph, _capture, object
    torch.cpu.is_current_stream_capturing = lambda: False  # so that no event is recorded


def give_prefill_graphs():
    """Call it after `give_graphs`. They are full ones, since the other kinds need CUDA streams."""
    from sglang.srt.model_executor.model_runner_components import cuda_graph_setup as setup
    from sglang.srt.model_executor.model_runner_components import layer_setup

    def capture_prefill_graph(*, model_runner, **ignored):
        names = "attention_layers", "moe_layers", "moe_fusions", "dsa_indexers"
        layers = layer_setup.compute_attention_and_moe_layers(model_runner.model.model)
        vars(model_runner).update(zip((*names, "mha_companion_layers"), layers, strict=True))
        runner = (
            None if model_runner.is_draft_worker else setup.PrefillCudaGraphRunner(model_runner)
        )
        return setup.GraphCapture(
            runner=runner, memory_phase="prefill", memory_usage_gb=0, capture_time=0
        )

    setup.capture_prefill_graph = capture_prefill_graph
    if hasattr(torch.ops.sglang, name := "unified_attention_with_output"):  # only for CUDA
        on_cuda = torch.library.get_kernel(f"sglang::{name}", "CUDA")
        torch.library.impl(f"sglang::{name}", "CPU")(
            functools.partial(on_cuda.call_boxed, torch.DispatchKeySet(torch.DispatchKey.CUDA))
        )


def give_speculation():
    """Call it after `give_graphs`. The target verifies by graphs, and the draft runs eagerly."""
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    MHATokenToKVPool._init_kv_copy_and_warmup = lambda pool: None  # only a tree moves its slots
    ForwardMode.is_cpu_graph = ForwardMode.is_cuda_graph
    DraftBackendFactory.create_draft_extend_backend = lambda factory: None


def give_dcp():
    """Call it in a scheduler. Only for GPUs does SGLang make that group, and these operators."""
    from sglang.srt.distributed import parallel_state

    def call(method, output, input, group_name):
        getattr(parallel_state._groups[group_name](), method)(output, input)

    parallel_state.is_cuda = lambda: True
    for name in ("reduce_scatter_tensor", "all_to_all_single"):
        setattr(parallel_state, f"reg_{name}", functools.partial(call, f"_{name}"))
