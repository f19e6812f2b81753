"""Counts the calls of torch's that can make a graph stale, so that a healthy replay need not look.

torch has no hook for a resize or for ``tensor.data = new``, and its hooks for a module's
registrations miss a ``del`` and a plain attribute. So those methods are wrapped.
"""

import time
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from graphlife import _torch_compat
from graphlife.audit.bindings import Rebinding
from graphlife.audit.buffers import CheckCache
from graphlife.core.patches import Method, Patches
from graphlife.core.storages import address_of, storage_in

count = 0
"""A graph is checked at its next replay if this has changed since its last check."""

_BLOCKS_LIFETIME = 30.0  # seconds, after which a block that an extension has freed is noticed

_blocks: tuple[CheckCache, float] | None = None
_has_changed_tensors = False


def note() -> None:
    """Have every graph checked at its next replay."""
    global count
    count += 1


def take_changed_tensors() -> bool:
    """Return whether a tensor was resized or rebound since the last call."""
    global _has_changed_tensors
    has_changed, _has_changed_tensors = _has_changed_tensors, False
    return has_changed


def blocks() -> CheckCache:
    """Return a cache of the allocator's blocks, which take milliseconds to list."""
    global _blocks
    if (known := _blocks) is None or time.monotonic() > known[1]:
        known = _blocks = CheckCache(), time.monotonic() + _BLOCKS_LIFETIME
    return known[0]


def forget_blocks() -> None:
    global _blocks
    _blocks = None


def note_freed_blocks() -> None:
    """Like `note`, where torch may have freed a block with no tensor, such as cuBLAS's scratch."""
    forget_blocks()
    note()


def _note_changed_tensor() -> None:
    global _has_changed_tensors
    _has_changed_tensors = True
    note()


def _rebind(rebindings: list[Rebinding], method: Method, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    finally:
        if [each for each in rebindings if each.finish()]:
            _note_changed_tensor()


def _set_member(method: Method, module: Module, /, name: str, *args: Any, **kwargs: Any) -> Any:
    if not (kwargs or _may_rebind(module, name, *args)):
        return method(module, name, *args, **kwargs)
    return _rebind([Rebinding(module, name)], method, module, name, *args, **kwargs)


def _may_rebind(module: Module, name: object, new: object = None, *_: object) -> bool:
    """Return False for an attribute that neither is nor becomes a tensor or a submodule."""
    return isinstance(name, str) and (
        issubclass(type(new), (Tensor, Module)) or _torch_compat.member_of(module, name) is not None
    )


def _convert(method: Method, module: Module, *args: Any, **kwargs: Any) -> Any:
    """Wrap what ``Module.to`` calls for each submodule. It assigns buffers past ``__setattr__``."""
    tensors = (name for name, each in _torch_compat.members_of(module) if isinstance(each, Tensor))
    own = (name for name in tensors if name not in vars(module))
    return _rebind([Rebinding(module, name) for name in own], method, module, *args, **kwargs)


def _set_attribute(method: Method, tensor: Tensor, name: str, value: object) -> Any:
    if name != "data":
        return method(tensor, name, value)
    return _rebind([Rebinding(tensor)], method, tensor, name, value)


def _set_storage(method: Method, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _rebind([Rebinding(tensor)], method, tensor, *args, **kwargs)


def _swap(function: Method, first: Tensor, second: Tensor) -> Any:
    return _rebind([Rebinding(first), Rebinding(second)], function, first, second)


def _resize(method: Method, owner: Tensor | torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    if not (before := _extent(owner)):
        return method(owner, *args, **kwargs)
    try:
        return method(owner, *args, **kwargs)
    finally:
        if _extent(owner) != before:
            _note_changed_tensor()


def _extent(owner: Tensor | torch.UntypedStorage) -> tuple[int | None, int] | None:
    """Return the address and size of a storage that has memory."""
    storage = storage_in(owner) if isinstance(owner, Tensor) else owner
    if storage is None or storage.device.type == "meta" or not storage.nbytes():
        return None
    return address_of(storage), storage.nbytes()


def _free_scratch(function: Method) -> None:
    function()
    note_freed_blocks()


def _unless_traced(wrapper: Method) -> Method:
    """Have Dynamo trace torch's own method, so that compiled code is as it is without graphlife."""

    def choose(method: Method, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return method(*args, **kwargs)
        return wrapper(method, *args, **kwargs)

    return choose


_WRAPPERS: dict[tuple[object, str], Method] = {
    (Module, "__setattr__"): _set_member,
    (Module, "__delattr__"): _set_member,
    (Module, "register_parameter"): _set_member,
    (Module, "register_buffer"): _set_member,
    (Module, "add_module"): _set_member,
    (torch.nn.ModuleDict, "__delitem__"): _set_member,
    _torch_compat.MODULE_APPLY: _convert,
    (Tensor, "__setattr__"): _set_attribute,
    (Tensor, "set_"): _set_storage,
    _torch_compat.SWAP_TENSORS: _swap,
    (Tensor, "resize_"): _resize,
    (Tensor, "resize_as_"): _resize,
    (torch.UntypedStorage, "resize_"): _resize,
    **dict.fromkeys(_torch_compat.CLEAR_CUBLAS_SCRATCH, _free_scratch),
}

patches = Patches({target: _unless_traced(wrapper) for target, wrapper in _WRAPPERS.items()})
