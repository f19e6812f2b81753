"""On real models, the audit finds every weight and raises no alarm."""

import gc

import pytest
import torch

from graphlife import configure_logging, live_resources, watch
from tests.support.helpers import capture_in, logged, session

ARCHITECTURES = ("llama", "qwen3", "gemma2", "phi", "gpt2", "gpt_neox", "opt", "bert")


def pinned(resources):
    return {int(r.name.split()[-1], 16) for r in resources if r.kind == "pinned" and "[" in r.name}


def missed(model, resources):
    found = pinned(resources)
    return [name for name, weight in model.named_parameters() if weight.data_ptr() not in found]


def test_transformers_architectures(run, tmp_path):
    @run(timeout=600)
    @torch.no_grad()
    def _(me):
        from transformers import AutoConfig, AutoModel

        configure_logging(tmp_path)
        sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 512}
        counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        dtypes = (torch.bfloat16, torch.float32) if me.device.type == "cuda" else (torch.float32,)
        tokens = torch.randint(512, (4, 16), device=me.device)
        for name in ARCHITECTURES:
            config = AutoConfig.for_model(name, use_cache=False, **sizes, **counts)
            for dtype in dtypes:
                model = AutoModel.from_config(config).to(me.device, dtype).eval()
                with session(me, name) as boot:
                    for batch in (tokens, tokens[:1, :1]):
                        expected = model(batch)[0]  # stale pointers to it must raise no alarm
                        with boot.capture(str(batch.shape)) as graph:
                            output = model(batch)[0]
                        graph.replay()
                        torch.testing.assert_close(output, expected, atol=0.1, rtol=0.05)
                        del expected, output
                gc.collect()
                assert (missed(model, boot.resources), boot.verify()) == ([], []), (name, dtype)
                boot.close()

    assert logged(tmp_path, "audit.finding") == logged(tmp_path, "audit.narrowed") == []


def perceptron():
    layers = (torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.LayerNorm(512))
    return torch.nn.Sequential(*layers, torch.nn.Linear(512, 64)).cuda()


@pytest.mark.cuda
@pytest.mark.parametrize("how", ["captured", "reduce-overhead", "reduce-overhead, watched"])
def test_a_compiled_model(run, tmp_path, how):
    @run(timeout=600, leaks="watched" in how, env={"TORCHINDUCTOR_COMPILE_THREADS": "1"})
    @torch.no_grad()
    def _(me):
        configure_logging(tmp_path)
        model = perceptron()
        compiled = torch.compile(model, mode=None if how == "captured" else "reduce-overhead")
        x = torch.randn(8, 256, device="cuda")
        with watch(strict=True) if "watched" in how else session(me) as auditor:
            if how == "captured":
                compiled(x)
                graph, y = capture_in(auditor, "own", "step", lambda: compiled(x))
                graph.replay()
            else:
                for _ in range(4):  # it warms up, then captures, then replays
                    x = torch.randn_like(x)
                    y = compiled(x)
        torch.testing.assert_close(y, model(x), atol=1e-2, rtol=1e-2)
        assert (missed(model, live_resources()), auditor.verify()) == ([], [])
        auditor.close()

    assert max(event["nodes"] for event in logged(tmp_path, "audit.finished")) >= 3
    assert logged(tmp_path, "audit.finding") == logged(tmp_path, "audit.narrowed") == []
