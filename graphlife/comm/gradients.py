"""Makes ``backward()`` raise at a collective's result. Else the gradient would just be missing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphlife.core.errors import UsageError


# An operator, since torch.compile traces the backward pass as it compiles the forward one.
@torch.library.custom_op("graphlife::refuse_gradient", mutates_args=())
def _refuse(
    gradient: Tensor, communicator: str, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    raise UsageError(
        f"backward() has reached a result of {communicator!r}, which has no gradient. Use a "
        "differentiable collective of torch's, or detach the input."
    )


@_refuse.register_fake
def _(gradient: Tensor, communicator: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, communicator: str, result: Tensor, source: Tensor) -> Tensor:
        context.communicator, context.shape, context.dtype = (
            communicator,
            source.shape,
            source.dtype,
        )
        # Autograd would make the result itself a view, which its user could not change in place.
        return result.clone() if torch.compiler.is_compiling() else result.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor]:
        refusal = _refuse(gradient, context.communicator, context.shape, context.dtype)
        return None, gradient if context.needs_input_grad[1] else None, refusal


def tracked(*tensors: Tensor) -> list[Tensor]:
    """Return those of ``tensors`` whose use autograd would record now."""
    return [tensor for tensor in tensors if tensor.requires_grad] if torch.is_grad_enabled() else []


def without_gradient(communicator: str, result: Tensor, *inputs: Tensor) -> Tensor:
    """Return ``result``, such that a backward pass from it to any of ``inputs`` raises."""
    for source in tracked(*inputs):
        result = _NoGradient.apply(communicator, result, source)  # type: ignore[no-untyped-call]
    return result
