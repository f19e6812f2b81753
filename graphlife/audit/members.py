"""The members of modules and of tensor subclasses, and the methods that rebind them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch

MODULE_APPLY = torch.nn.Module, "_apply"
SWAP_TENSORS = torch._C, "_swap_tensor_impl"
CLEAR_CUBLAS_SCRATCH = [
    (torch._C, name) for name in ["_cuda_clearCublasWorkspaces"] if hasattr(torch._C, name)
]
"""Empty in a build without CUDA."""

COMPILED_MODULE = "_orig_mod"
"""The attribute under which ``torch.compile`` keeps the module that it was given."""

_REGISTRIES = "_parameters", "_buffers", "_modules"


def members_of(owner: object) -> Iterator[tuple[str, Any]]:
    """Yield a module's own tensors and submodules, or the tensors that a subclass wraps."""
    if isinstance(owner, torch.nn.Module):
        fields = dict(vars(owner))
        yield from (pair for pair in fields.items() if issubclass(type(pair[1]), torch.Tensor))
        for registry in _REGISTRIES:
            yield from list(fields.get(registry, {}).items())
    elif _python_dispatch.is_traceable_wrapper_subclass(owner):
        yield from ((name, getattr(owner, name)) for name in owner.__tensor_flatten__()[0])


def member_of(owner: object, name: str) -> object:
    """Return one of `members_of`, or None. It runs no property of a module's."""
    if not isinstance(owner, torch.nn.Module):
        return getattr(owner, name, None) if isinstance(owner, torch.Tensor) else None
    fields = vars(owner)
    if issubclass(type(found := fields.get(name)), torch.Tensor):
        return found
    for registry in _REGISTRIES:
        if name in fields.get(registry, ()):
            return fields[registry][name]
    return None
