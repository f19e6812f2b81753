"""Judges a graph's logits by those of SGLang's eager step, which uses other kernels.

An eager step has no padding, and the attention back ends split its sums in another way. So a
healthy graph is many roundings away from it, although each of the two repeats bit for bit.
"""

from typing import Any

import torch
from torch import Tensor

TOLERANCE = 0.2
"""The distance between two rows of logits that other kernels can explain, over a row's spread."""
COARSE_TOLERANCE = 0.5
"""The same where a rounding can choose another expert, or another quantized value."""


def tolerance_for(model_runner: Any) -> float:
    has_experts = any("experts" in name for name, _ in model_runner.model.named_modules())
    is_quantized = (
        model_runner.model_config.quantization or model_runner.kv_cache_dtype.itemsize < 2
    )
    return COARSE_TOLERANCE if has_experts or is_quantized else TOLERANCE


class Logits:
    """A step's ``real_rows``. A row within tolerance of the first run's counts as equal to it."""

    def __init__(self, rows: int, tolerance: float) -> None:
        self._rows, self._tolerance = rows, tolerance
        self._first: Tensor | None = None

    def __call__(self, output: Any) -> list[Tensor]:
        logits = output.next_token_logits[: self._rows].float()
        if self._first is None:
            self._first = logits.clone()  # the next run overwrites the graphs' shared buffer
        if logits.shape != self._first.shape:
            return [logits]
        is_close = _distances(self._first, logits) <= self._tolerance
        return [torch.where(is_close, self._first, logits)]


def _distances(found: Tensor, expected: Tensor) -> Tensor:
    """Return one for each row. It leaves out a shift of the whole row, as a softmax does."""
    is_masked = found.isneginf() & expected.isneginf()  # tokens that the model rules out

    def spread(values: Tensor) -> Tensor:
        mean = values.masked_fill(is_masked, torch.nan).nanmean(-1, keepdim=True)
        return (values - mean).masked_fill_(is_masked, 0).square_().sum(-1, keepdim=True).sqrt()

    return spread(found - expected) / spread(expected)
