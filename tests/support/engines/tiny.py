"""Small random models with their drafts, and a check of tokens against transformers."""

import copy
import json

import torch
from safetensors.torch import save_file
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM, LlamaConfig, LlamaForCausalLM

PROMPTS = [[5], list(range(9, 20)), list(range(100, 140))]
TOKENS = 16
HIDDEN = 256
TOLERANCE = 0.05
"""In logits. Between two tokens that are closer than this, 16 bits may choose either."""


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


def write_update(folder):
    """Other weights for the Llama, in ``update``. Returns that model, in fp32."""
    torch.manual_seed(1)
    (model := _llama(2)).save_pretrained(folder / "update")
    return model.float().eval()


def write_deepseek(folder):
    """MLA and MoE, in sizes that 2 or 3 ranks can share. Returns the target, in fp32.

    The MTP draft is one more layer in the same checkpoint, which the configuration does not count.
    """
    torch.manual_seed(0)
    config = DeepseekV3Config(
        vocab_size=768,
        hidden_size=HIDDEN,
        intermediate_size=768,
        num_hidden_layers=3,
        num_attention_heads=24,
        num_key_value_heads=24,
        q_lora_rank=128,
        first_k_dense_replace=1,
        moe_intermediate_size=384,
        n_routed_experts=4,
        num_experts_per_tok=4,  # all, or else rounding could choose others than the reference does
        n_group=1,
        topk_group=1,
        initializer_range=0.05,
    )
    model = DeepseekV3ForCausalLM(config)
    draft, norm = model.model.layers[-1], model.model.norm
    draft.embed_tokens = copy.deepcopy(model.model.embed_tokens)
    draft.enorm, draft.hnorm = copy.deepcopy(norm), copy.deepcopy(norm)
    draft.eh_proj = torch.nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
    draft.shared_head = copy.deepcopy(torch.nn.ModuleDict({"norm": norm, "head": model.lm_head}))
    model.bfloat16().save_pretrained(folder / "target")
    del model.model.layers[-1]

    file = folder / "target" / "config.json"
    layers = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    file.write_text(json.dumps(json.loads(file.read_text()) | layers | routing))
    return model.float().eval()


@torch.no_grad()
def shortfall(reference, answers):
    """How far the worst token's logit is below the best that the reference gives there."""
    worst = 0.0
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = reference(torch.tensor([prompt + answer[:-1]])).logits[0, -TOKENS:]
        chosen = logits.gather(1, torch.tensor(answer)[:, None])[:, 0]
        worst = max(worst, (logits.amax(-1) - chosen).max().item())
    return worst
