"""Learns which parts of a step's result have the batch as their first dimension."""

from typing import Any

from torch import Tensor


class BatchedLeaves:
    """A part counts if it has had the batch's length at every size that was seen.

    Args:
        sizes: How many sizes the step has. One cannot tell a batch from a part of the same length,
            so `is_known` waits for a second, if there is one.
    """

    def __init__(self, sizes: int) -> None:
        self._needed = min(2, sizes)
        self._seen: set[int] = set()
        self._is_batched: list[bool] = []
        self.is_known = False

    def observe(self, rows: int, leaves: list[Any]) -> None:
        found = [isinstance(x, Tensor) and x.shape[:1] == (rows,) for x in leaves]
        earlier = self._is_batched if self._seen else found
        self._is_batched = [old and new for old, new in zip(earlier, found, strict=False)]
        self._seen.add(rows)
        self.is_known = len(self._seen) >= self._needed

    def first_rows(self, leaves: list[Any], n: int) -> list[Any]:
        if len(leaves) != len(self._is_batched):
            return leaves
        return [x[:n] if cut else x for x, cut in zip(leaves, self._is_batched, strict=True)]
