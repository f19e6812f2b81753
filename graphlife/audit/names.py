"""Names a tensor as the program knows it, such as ``layers.0.weight``."""

import collections
import contextlib
import gc

import torch
from torch import Tensor
from torch.nn import Module

from graphlife import _torch_compat
from graphlife.audit import heap
from graphlife.core.storages import storage_in
from graphlife.devices.cpu.graph import is_alias

_MOST_SEARCHES = 3  # for tensors outside any module, each of which takes a walk of the heap


class Names:
    """One search of the heap, for all the findings of one examination."""

    def __init__(self) -> None:
        self._searches_left = _MOST_SEARCHES
        self._holders: dict[int, list[tuple[Module, str]]] = collections.defaultdict(list)
        self._tensors: dict[int, list[Tensor]] = collections.defaultdict(list)  # by storage
        for found in heap.instances_of(Module, Tensor):
            if isinstance(found, Module):
                for name, member in _torch_compat.members_of(found):
                    self._holders[id(member)].append((found, name))
            elif not is_alias(found) and (storage := storage_in(found)) is not None:
                self._tensors[id(storage)].append(found)

    def of(
        self, subject: Module | Tensor | torch.UntypedStorage, path: tuple[str, ...] = ()
    ) -> list[str]:
        """Return the names of ``subject``, or of what the attributes ``path`` lead to from it."""
        if isinstance(subject, Module):
            return [self._qualified(subject, *path)]
        tensors = [subject] if isinstance(subject, Tensor) else self._tensors[id(subject)]
        slots = [slot for tensor in tensors for slot in self._holders[id(tensor)]]
        if slots or not tensors or not self._searches_left:
            return sorted({self._qualified(*slot, *path) for slot in slots})
        self._searches_left -= 1
        return _variables_of(tensors)

    def _qualified(self, module: Module, *path: str) -> str:
        """Prefix ``path`` with the names of the modules around ``module``, up to the outermost."""
        seen = {id(module)}
        while outer := [slot for slot in self._holders[id(module)] if id(slot[0]) not in seen]:
            module, name = outer[0]
            seen.add(id(module))
            path = path if name == _torch_compat.COMPILED_MODULE else (name, *path)
        return ".".join(path)


def prefixed(names: list[str], description: str) -> str:
    """Put up to three names before a buffer's description. A flat buffer may have hundreds."""
    return f"{' or '.join(map(repr, names[:3]))}, {description}" if names else description


def _variables_of(tensors: list[Tensor]) -> list[str]:
    """Return the attributes, globals and keys under which the program keeps these tensors."""
    ids, found = set(map(id, tensors)), set()
    for holder in gc.get_referrers(*tensors):
        with contextlib.suppress(AttributeError):  # a list, a cell or the like has no names
            fields = holder if type(holder) is dict else object.__getattribute__(holder, "__dict__")
            found |= {k for k, v in list(fields.items()) if id(v) in ids and type(k) is str}
    return sorted(found)
