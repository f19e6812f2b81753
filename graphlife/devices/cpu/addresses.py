"""Notices when memory that a CPU graph uses has moved.

A CUDA graph keeps the addresses that it captured. The tensors through which a CPU graph replays
would follow a resized storage instead, or read past its end.
"""

from typing import NamedTuple

from torch import Tensor, UntypedStorage

from graphlife.core.errors import StaleGraph
from graphlife.core.storages import describe


class Use(NamedTuple):
    """The first use of a storage in a graph. A storage made anew can get its old address back."""

    alias: Tensor
    operator: str
    address: int
    nbytes: int

    @classmethod
    def of(cls, alias: Tensor, operator: str) -> "Use":
        storage = alias.untyped_storage()
        return cls(alias, operator, storage.data_ptr(), storage.nbytes())


class Addresses:
    """Where a graph's storages were. It holds no storage, whose references the audit counts."""

    __slots__ = ("_addresses", "_aliases", "_graph", "_operators", "_sizes")

    def __init__(self, graph: str, uses: list[Use]) -> None:
        self._graph = graph
        self._aliases = tuple(use.alias for use in uses)
        self._operators = tuple(use.operator for use in uses)
        self._addresses = tuple(use.address for use in uses)
        self._sizes = tuple(use.nbytes for use in uses)

    def check(self) -> None:
        """Raise `StaleGraph` if one has moved. Unless one has, no loop runs in Python."""
        storages = tuple(map(Tensor.untyped_storage, self._aliases))
        addresses = tuple(map(UntypedStorage.data_ptr, storages))
        sizes = tuple(map(UntypedStorage.nbytes, storages))
        if addresses == self._addresses and sizes == self._sizes:
            return
        for index, alias in enumerate(self._aliases):
            if (addresses[index], sizes[index]) != (self._addresses[index], self._sizes[index]):
                tensor = f"{describe(alias.dtype, alias.shape)} at {self._addresses[index]:#x}"
                fate = "resized, and so has moved" if sizes[index] else "freed"
                raise StaleGraph(
                    f"{self._graph} cannot replay: {self._operators[index]} uses {tensor}, which "
                    f"has been {fate}. Leave its storage as it is, or capture the graph again."
                )
