"""The demo's model: a small decoder with random weights, split over ranks by head and channel."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

VOCABULARY = 256
WINDOW = 32
WIDTH = 128
LAYERS = 4

_HEADS = 8
_HEAD_DIM = WIDTH // _HEADS


class Decoder:
    """Predicts the next token at every position of a window. It keeps no cache."""

    def __init__(
        self, rank: int, world_size: int, device: torch.device, reduce: Callable[[Tensor], Tensor]
    ) -> None:
        generator = torch.Generator().manual_seed(0)

        def weight(*shape: int, scale: float) -> Tensor:
            return (torch.randn(shape, generator=generator) * scale).to(device)

        def shard(*shape: int, scale: float) -> Tensor:
            return weight(*shape, scale=scale).tensor_split(world_size)[rank].clone()

        self._reduce = reduce
        self._tokens = weight(VOCABULARY, WIDTH, scale=1)
        self._positions = weight(WINDOW, WIDTH, scale=1)
        self._head = weight(WIDTH, VOCABULARY, scale=1)
        self._layers = [
            (
                shard(_HEADS, WIDTH, 3 * _HEAD_DIM, scale=0.1),
                shard(_HEADS, _HEAD_DIM, WIDTH, scale=0.05),
                shard(4 * WIDTH, WIDTH, scale=0.1),
                shard(4 * WIDTH, WIDTH, scale=0.015),
            )
            for _ in range(LAYERS)
        ]

    def __call__(self, window: Tensor, layers: int = LAYERS) -> Tensor:
        x = self._tokens[window] + self._positions
        for qkv, out, up, down in self._layers[:layers]:
            query, key, value = (_normed(x) @ qkv).chunk(3, dim=-1)
            heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
            x = x + self._reduce((heads @ out).sum(0))
            x = x + self._reduce(functional.silu(_normed(x) @ up.T) @ down)
        return (_normed(x) @ self._head).argmax(-1)


def _normed(x: Tensor) -> Tensor:
    return functional.rms_norm(x, (WIDTH,))
