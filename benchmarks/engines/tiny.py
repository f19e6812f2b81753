"""A small random Llama with an EAGLE draft, and a check of tokens against transformers."""

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

PROMPTS = [[5], list(range(9, 20)), list(range(100, 140))]
TOKENS = 16
HIDDEN = 256
TOLERANCE = 0.05
"""In logits. Between two tokens that are closer than this, fp16 may choose either."""


def _llama(layers):
    """With one key head, two ranks must share the context to share the work."""
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=HIDDEN,
        intermediate_size=2 * HIDDEN,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=1,
        initializer_range=0.1,
    )
    return LlamaForCausalLM(config).half()


def write_models(folder, draft_architecture="LlamaForCausalLM", has_bias=False):
    """Returns the target, in fp32. Engines differ in what they want of the draft."""
    torch.manual_seed(0)
    target, draft = _llama(2), _llama(1)
    target.save_pretrained(folder / "target")
    draft.config.architectures = [draft_architecture]
    draft.config.save_pretrained(folder / "draft")
    without = ("norm.weight", "layers.0.input_layernorm.weight")
    weights = {name: w for name, w in draft.model.state_dict().items() if name not in without}
    weights["fc.weight"] = torch.randn(HIDDEN, 2 * HIDDEN, dtype=torch.float16) / 20
    if has_bias:
        weights["fc.bias"] = torch.zeros(HIDDEN, dtype=torch.float16)
    save_file(weights, folder / "draft" / "model.safetensors")
    return target.float().eval()


@torch.no_grad()
def shortfall(reference, answers):
    """How far the worst token's logit is below the best that the reference gives there."""
    worst = 0.0
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = reference(torch.tensor([prompt + answer[:-1]])).logits[0, -TOKENS:]
        chosen = logits.gather(1, torch.tensor(answer)[:, None])[:, 0]
        worst = max(worst, (logits.amax(-1) - chosen).max().item())
    return worst
