"""Measures how far two results are apart, and judges that by the noise between eager runs."""

import itertools
import math
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from graphlife.core.storages import as_bytes, describe

_Results = Sequence[Tensor]

_NOISE_MARGIN = 8
_LEAST_TOLERANCE = 1e-6
_LEAST_ACROSS_SIZES = 1e-3
_ROUNDINGS_IF_REORDERED = 16
_MOST_FLIPPED = 0.5  # the share of whole numbers, such as tokens, that another size may change


def are_identical(found: _Results, expected: _Results) -> bool:
    return len(found) == len(expected) and all(map(_is_identical, found, expected))


class Tolerance:
    """The noise of each of a step's tensors, as the largest `_distance` between its eager runs.

    Args:
        may_reorder: The graph may add numbers in another fixed order than the eager step does.
    """

    def __init__(self, may_reorder: bool = False) -> None:
        self._roundings = _ROUNDINGS_IF_REORDERED if may_reorder else 1
        self._noise: dict[int, float] = {}

    @property
    def noise(self) -> float:
        return max(self._noise.values(), default=0.0)

    def learn(self, *runs: _Results) -> None:
        for first, second in itertools.combinations(runs, 2):
            for n, (one, other) in enumerate(zip(first, second, strict=False)):
                self._noise[n] = max(self._noise.get(n, 0.0), _distance(one, other))

    def is_unbounded(self, sample: _Results) -> bool:
        """Return whether the noise is so large that any result would pass."""
        return any(_NOISE_MARGIN * self._noise.get(n, 0.0) > 1 for n in self._judged(sample))

    def excess(self, found: _Results, expected: _Results) -> tuple[int, str] | None:
        """Return the position of the first tensor that is beyond tolerance, and how it differs."""
        if len(found) != len(expected):
            return 0, f"is one of {len(found)} tensors, not of {len(expected)}"
        distances = [*itertools.starmap(_distance, zip(found, expected, strict=True))]
        for n in self._judged(expected, distances):
            least = self._roundings * _rounding(expected[n])
            if distances[n] > max(least, _NOISE_MARGIN * self._noise.get(n, 0.0)):
                return n, _difference(found[n], expected[n])
        return None

    def excess_across_sizes(
        self, found: _Results, expected: _Results, is_random: bool
    ) -> tuple[int, str] | None:
        """Like `excess`, against a run of another batch size, which picks other kernels.

        Tensors of another shape are skipped. Of a random step, only NaN and infinities count.
        """
        for n, (one, other) in enumerate(zip(found, expected, strict=False)):
            if not _is_alike(one, other):
                continue
            if not (rounding := _rounding(other)):
                limit = math.inf if is_random else _MOST_FLIPPED
            elif is_random:
                limit = sys.float_info.max
            else:
                limit = max(_ROUNDINGS_IF_REORDERED * rounding, _LEAST_ACROSS_SIZES)
            if _distance(one, other) > max(limit, _NOISE_MARGIN * self._noise.get(n, 0.0)):
                return n, _difference(one, other)
        return None

    def _judged(self, sample: _Results, distances: Sequence[float] = ()) -> list[int]:
        """Leave out whole numbers where floats are noisy, since a rounding can flip an argmax."""
        floats = [n for n, tensor in enumerate(sample) if _rounding(tensor)]
        is_noisy = any(self._noise.get(n) or (distances and distances[n]) for n in floats)
        return floats if is_noisy else [*range(len(sample))]


def _rounding(tensor: Tensor) -> float:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return max(torch.finfo(tensor.dtype).eps, _LEAST_TOLERANCE) if is_inexact else 0.0


def _is_alike(found: Tensor, expected: Tensor) -> bool:
    return (found.dtype, found.shape) == (expected.dtype, expected.shape)


def _is_identical(found: Tensor, expected: Tensor) -> bool:
    return _is_alike(found, expected) and torch.equal(as_bytes(found), as_bytes(expected))


def _distance(found: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of floats, or the share of whole numbers that differ."""
    if not _is_alike(found, expected):
        return math.inf
    if _is_identical(found, expected):
        return 0.0
    errors = _errors(found, expected)
    return float(errors.max() if _rounding(expected) else errors.mean())


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Return each element's error. One near zero is measured against a typical element."""
    if not _rounding(expected):
        return (found != expected).float()
    found, expected = (t.float() if t.itemsize < 4 else t for t in (found, expected))
    size = expected.abs()
    typical = size.where(size.isfinite() & (size > 0), math.nan).nanmedian().nan_to_num(0)
    errors = ((found - expected).abs() / (size + typical)).nan_to_num(math.inf, math.inf)
    return errors.masked_fill((found == expected) | (found.isnan() & expected.isnan()), 0)


def _difference(found: Tensor, expected: Tensor) -> str:
    if not _is_alike(found, expected):
        one, other = (describe(tensor.dtype, tensor.shape) for tensor in (found, expected))
        return f"is {one}, not {other}"
    worst = _errors(found, expected).argmax()
    index = [int(each) for each in torch.unravel_index(worst, found.shape)] if found.ndim else []
    one, other = (f"{tensor[tuple(index)].item():.7g}" for tensor in (found, expected))
    return f"is {one}{f' at {index}' if index else ''}, not {other}"
