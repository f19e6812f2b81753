"""Parameters, buffers and tensors that the program has rebound after a graph captured them.

Nothing is looked up at capture. A `Rebinding` goes around each assignment, while the old tensor is
still there, and leaves a `Binding` on the graphs that retain its storage. Their next replay judges
it, so a change that is undone by then does no harm.
"""

import functools
from collections.abc import Iterator
from typing import cast

import attrs
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from graphlife import _torch_compat
from graphlife.audit import names
from graphlife.audit.buffers import CheckCache, Retained
from graphlife.core import keepalive
from graphlife.core.findings import FindingKind
from graphlife.core.graph import GraphRecord
from graphlife.core.scope import current_scope
from graphlife.core.storages import as_bytes, storage_in

_Path = tuple[str, ...]

_rebound = WeakIdKeyDictionary()
"""The modules that have a binding. Any later assignment to one may change the verdict."""

_working = WeakIdKeyDictionary()
"""Each module's plain attributes that a capture has assigned: working state, and not weights."""


@attrs.frozen
class _Layout:
    """Which bytes a tensor stands for. A contiguous one has no ``stride``.

    The shape is not compared: a slice or a ``view`` of the same bytes is no other tensor.
    """

    address: int
    dtype: torch.dtype
    stride: tuple[int, ...] | None
    shape: tuple[int, ...] = attrs.field(eq=False)


@attrs.frozen
class Binding:
    """Where the program kept a tensor that graphs point at, before it put another there.

    Attributes:
        holder: A module, or the tensor whose ``data`` was replaced.
        path: The attributes that lead from ``holder`` to the tensor.
        is_plain: It is a module's ordinary attribute, and neither a parameter nor a buffer.
        was_dropped: Such an attribute was emptied or given another shape, as a cache's is.
    """

    holder: Module | Tensor = attrs.field(eq=id)
    path: _Path
    old: Retained
    layout: _Layout
    is_plain: bool
    was_dropped: bool = False

    @property
    def address(self) -> int:
        return self.old.address

    @property
    def nbytes(self) -> int:
        return self.old.nbytes

    def fault(self, now: CheckCache) -> FindingKind | None:
        return "orphaned" if self.is_stale(now) else None

    def is_stale(self, now: CheckCache) -> bool:
        """Return whether the tensor that is there now is not the one that the graph reads."""
        current = self.current()
        if self.old.kept.seen.is_current() and _layout_of(current) == self.layout:
            self.old.kept.take_back()
            return False
        if self.is_plain and _is_working_state(self.holder, self.path):
            return False
        return not self.was_dropped or self._has_other_values(current)

    def describe(self, now: CheckCache) -> str:
        found = now.once(names.Names).of(self.holder, self.path)
        return names.prefixed(found, self.old.kept.entry.info.name)

    def current(self) -> object:
        return _resolve(self.holder, self.path)

    def _has_other_values(self, current: object) -> bool:
        """Tell a new weight from a cache entry that was dropped, regrown or made again.

        The graph stays right with those, since it retains the old one.
        """
        storage, then, layout = self.old.kept.storage, self.layout, _layout_of(current)
        if storage is None or layout is None or self.old.displacement():
            return False
        if (layout.dtype, layout.shape) != (then.dtype, then.shape):
            return layout.shape == then.shape
        with _torch_compat.without_torch_function():
            old = torch.empty(0, dtype=then.dtype, device=storage.device)
            offset = (then.address - self.address) // then.dtype.itemsize
            old.set_(storage, offset, then.shape, then.stride or ())
            new = cast(Tensor, current).detach().to(old.device)
            return not torch.equal(as_bytes(old), as_bytes(new))


class Bindings(set[Binding]):
    """A graph's bindings, attached to its record."""


class Rebinding:
    """One change of a module's attribute ``name``, or else of the tensor ``holder`` itself.

    Make it before the change, and call `finish` after.
    """

    def __init__(self, holder: Module | Tensor, name: str | None = None) -> None:
        self._holder = holder
        self._path: _Path = () if name is None else (name,)
        old = _resolve(holder, self._path)
        is_plain = isinstance(old, Tensor) and name in vars(holder)
        self._before = [*_bindings_in(holder, self._path, old, is_plain, holder)]

    def finish(self) -> bool:
        """Leave bindings on the graphs, and return whether any graph has to be checked."""
        holder, path = self._holder, self._path
        is_set = isinstance(holder, Module) and _resolve(holder, path) is not None
        if is_set and path[0] in vars(holder):
            if _is_capturing():
                _working.setdefault(holder, set()).add(path)
            if _is_working_state(holder, path):
                return False
        changed = [each for each in self._before if _layout_of(each.current()) != each.layout]
        for binding in changed:
            _attach(binding)
        return bool(changed) or (is_set and holder in _rebound)


def _is_capturing() -> bool:
    if (scope := current_scope()) is not None:
        return scope.capture is not None
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _is_working_state(holder: Module | Tensor, path: _Path) -> bool:
    return isinstance(holder, Module) and path in _working.get(holder, ())


def _resolve(holder: object, path: _Path) -> object:
    return functools.reduce(_torch_compat.member_of, path, holder)


def _bindings_in(
    holder: Module | Tensor, path: _Path, value: object, is_plain: bool, *around: object
) -> Iterator[Binding]:
    """Yield a binding for each retained storage in a tensor, or in a module and its submodules."""
    if isinstance(value, Tensor) and (storage := storage_in(value)) is not None:
        for kept in keepalive.retainers_of(storage):
            if (layout := _layout_of(value)) is not None:
                yield Binding(holder, path, Retained(kept), layout, is_plain)
    for name, member in _torch_compat.members_of(value):
        if not any(member is outer for outer in around):  # a module may refer to its parent
            is_inner_plain = name in vars(value) if isinstance(value, Module) else is_plain
            yield from _bindings_in(holder, (*path, name), member, is_inner_plain, *around, value)


def _attach(binding: Binding) -> None:
    kept, layout = binding.old.kept, _layout_of(binding.current())
    if binding.is_plain and (layout is None or layout.shape != binding.layout.shape):
        binding = attrs.evolve(binding, was_dropped=True)
    for user in kept.users():
        if isinstance(user, GraphRecord):
            user.attached.setdefault(Bindings, Bindings()).add(binding)
    if isinstance(binding.holder, Module):
        _rebound[binding.holder] = None
    if not binding.is_plain:
        kept.let_go()  # its graphs are stale, and an update may have no room for two models


def _layout_of(tensor: object) -> _Layout | None:
    if not isinstance(tensor, Tensor) or storage_in(tensor) is None:
        return None
    with _torch_compat.without_torch_function():
        try:
            stride = None if tensor.is_contiguous() else tensor.stride()
            return _Layout(tensor.data_ptr(), tensor.dtype, stride, tuple(tensor.shape))
        except RuntimeError:  # a nested tensor has no shape, and a wrapper no address
            return None
