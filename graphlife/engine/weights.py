"""Remembers where a model's tensors were when its graphs were captured. It keeps none alive."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


class _Place(NamedTuple):
    address: int
    layout: object  # a parameter's dtype, shape and strides


class Weights:
    def __init__(self, models: Iterable[nn.Module] = ()) -> None:
        self._models = [(weakref.ref(model), _places(model)) for model in models]

    def again(self) -> "Weights":
        """Return the same models' tensors as they are now."""
        return Weights(model for reference, _ in self._models if (model := reference()) is not None)

    def changes(self) -> tuple[list[str], list[str]]:
        """Name the tensors that have moved, and the parameters that have another layout."""
        moved, reshaped = [], []
        for reference, before in self._models:
            now = {} if (model := reference()) is None else _places(model)
            for name, old in before.items():
                new = now.get(name)
                if new is None or new.address != old.address:
                    moved.append(name)
                if new is not None and old.layout and new.layout and new.layout != old.layout:
                    reshaped.append(name)
        return moved, reshaped


def _places(model: nn.Module) -> dict[str, _Place]:
    """Include plain attributes, such as the matrices that MLA derives from its parameters."""
    places = {}
    for prefix, module in model.named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        tensors = {**vars(module), **dict(module.named_buffers(recurse=False)), **parameters}
        for name, tensor in tensors.items():
            if (
                isinstance(tensor, Tensor)
                and tensor.layout == torch.strided
                and not is_lazy(tensor)
            ):
                layout = name in parameters and (tensor.dtype, tensor.shape, tensor.stride())
                places[f"{prefix}.{name}".lstrip(".")] = _Place(tensor.data_ptr(), layout)
    return places
