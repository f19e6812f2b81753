"""One live step as a check sees it: the ways to run it, and what it changes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import attrs
import torch
from torch import Tensor

Result = TypeVar("Result")
State = Tensor | torch.Generator


@attrs.frozen
class Padding(Generic[Result]):
    """Lets a check find out whether the real rows depend on the padded ones.

    Attributes:
        eager: Runs the step on the real rows alone.
        real: How many rows are real.
        size: How many there are with the padded ones.
    """

    eager: Callable[[], Result]
    real: int
    size: int


@attrs.frozen(kw_only=True)
class Step(Generic[Result]):
    """A check runs each of these several times, and restores ``state`` in between.

    Attributes:
        replay: Launches the graph.
        eager: Runs the same code at the same padded size, with no graph.
        real_rows: Returns the parts of a result that must be right.
        state: All that the step changes in a way that must not happen twice. It is compared
            whole, so leave out padded rows that hold garbage.
        spare_bytes: The device memory that an eager run needs. Without it, the check is put off.
        can_capture: Whether a capture of ``eager`` is safe now, and should equal the graph.
    """

    replay: Callable[[], Result]
    eager: Callable[[], Result]
    real_rows: Callable[[Result], Sequence[Tensor]]
    state: Sequence[State] = ()
    padding: Padding[Result] | None = None
    spare_bytes: int = 0
    can_capture: bool = True


class Snapshot:
    """Copies of some tensors and generators, to go back to."""

    def __init__(self, state: Iterable[State]) -> None:
        originals = [_unexpanded(each) if isinstance(each, Tensor) else each for each in state]
        self.tensors = [each for each in originals if isinstance(each, Tensor)]
        self._copies = copies_of(self.tensors)
        self._generators = [(g, g.get_state()) for g in originals if not isinstance(g, Tensor)]

    def restore(self) -> None:
        with torch.inference_mode():
            for tensor, copy in zip(self.tensors, self._copies, strict=True):
                tensor.copy_(copy)
        for generator, state in self._generators:
            generator.set_state(state)


def copies_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    with torch.inference_mode():
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _unexpanded(tensor: Tensor) -> Tensor:
    """Undo an ``expand``, since torch refuses to write into such a view."""
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
