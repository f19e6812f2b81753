"""A Hugging Face Llama-family model, split over ranks and fit to be captured in graphs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

FAMILIES = ("llama", "mistral")


class Layer:
    """This rank's query heads, the key and value heads that they read, and its part of the MLP."""

    def __init__(self, source, config, rank: int, world_size: int, device: torch.device) -> None:
        attention, mlp = source.self_attn, source.mlp
        heads = torch.arange(config.num_attention_heads).tensor_split(world_size)[rank]
        group_size = config.num_attention_heads // config.num_key_value_heads
        kv_heads, kv_of_head = (heads // group_size).unique(return_inverse=True)
        channels = torch.arange(config.intermediate_size).tensor_split(world_size)[rank]

        def rows(weight: Tensor, chosen: Tensor) -> Tensor:
            return weight.unflatten(0, (-1, attention.head_dim))[chosen].flatten(0, 1).to(device)

        self.head_dim = attention.head_dim
        self.kv_heads = len(kv_heads)
        self.kv_of_head = kv_of_head.to(device)
        self.query = rows(attention.q_proj.weight, heads)
        self.key = rows(attention.k_proj.weight, kv_heads)
        self.value = rows(attention.v_proj.weight, kv_heads)
        self.output = rows(attention.o_proj.weight.T, heads)
        self.gate = mlp.gate_proj.weight[channels].to(device)
        self.up = mlp.up_proj.weight[channels].to(device)
        self.down = mlp.down_proj.weight.T[channels].to(device)
        self.activation = mlp.act_fn
        self.attention_norm = source.input_layernorm.to(device)
        self.mlp_norm = source.post_attention_layernorm.to(device)

    def attend(self, x: Tensor, positions: Tensor, rotary, mask: Tensor, cache: Tensor) -> Tensor:
        def heads(weight: Tensor) -> Tensor:
            return (x @ weight.T).unflatten(-1, (-1, self.head_dim)).transpose(0, 1)

        def rotated(vectors: Tensor) -> Tensor:
            first, second = vectors.chunk(2, dim=-1)
            return vectors * rotary[0] + torch.cat((-second, first), dim=-1) * rotary[1]

        cache.index_copy_(2, positions, torch.stack((rotated(heads(self.key)), heads(self.value))))
        keys, values = cache.index_select(1, self.kv_of_head)
        query = rotated(heads(self.query))
        mixed = functional.scaled_dot_product_attention(query, keys, values, attn_mask=mask)
        return mixed.transpose(0, 1).flatten(1) @ self.output

    def feed_forward(self, x: Tensor) -> Tensor:
        return (self.activation(x @ self.gate.T) * (x @ self.up.T)) @ self.down


class ShardedLlama:
    """Two all-reduces a layer. The embedding and the output head are whole on every rank."""

    def __init__(
        self,
        source,
        rank: int,
        world_size: int,
        device: torch.device,
        max_length: int,
        all_reduce: Callable[[Tensor], Tensor],
    ) -> None:
        model, config = source.model, source.config
        self.all_reduce = all_reduce
        self.layers = [Layer(layer, config, rank, world_size, device) for layer in model.layers]
        self.embedding = model.embed_tokens.weight.to(device)
        self.head = source.lm_head.weight.to(device)
        self.norm = model.norm.to(device)
        self.slots = torch.arange(max_length, device=device)
        cos, sin = model.rotary_emb(source.lm_head.weight, torch.arange(max_length)[None])
        self.rotary = torch.cat((cos, sin)).to(device)

    def new_cache(self, layers: Sequence[int]) -> dict[int, Tensor]:
        """Keys and values for a model made of these layers."""
        return {
            index: self.head.new_zeros(2, layer.kv_heads, len(self.slots), layer.head_dim)
            for index, layer in enumerate(self.layers)
            if index in layers
        }

    def __call__(self, tokens: Tensor, positions: Tensor, cache: dict[int, Tensor]) -> Tensor:
        """The greedy next token after each of ``tokens``."""
        x = functional.embedding(tokens, self.embedding)
        rotary = self.rotary.index_select(1, positions)
        mask = self.slots <= positions[:, None]  # also hides what rejected guesses left behind
        for index, entries in cache.items():
            layer = self.layers[index]
            attended = layer.attend(layer.attention_norm(x), positions, rotary, mask, entries)
            x = x + self.all_reduce(attended)
            x = x + self.all_reduce(layer.feed_forward(layer.mlp_norm(x)))
        return (self.norm(x) @ self.head.T).argmax(-1)


def unsupported(config, world_size: int, max_length: int) -> str | None:
    """What keeps this code from computing the model exactly, if anything."""
    if config.model_type not in FAMILIES:
        return f"its type is {config.model_type}, not one of {', '.join(FAMILIES)}"
    if getattr(config, "attention_bias", False) or getattr(config, "mlp_bias", False):
        return "its projections have biases"
    if world_size > config.num_attention_heads:
        return f"it has only {config.num_attention_heads} heads for {world_size} ranks"
    limit = getattr(config, "sliding_window", None) or config.max_position_embeddings
    return f"it attends to {limit} tokens, not {max_length}" if max_length > limit else None
