"""Temporary wrappers around another library's methods."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from graphlife import _torch_compat

Method = Callable[..., Any]


class _Patch(NamedTuple):
    original: Method
    patched: Method
    stored: object
    """The raw attribute, to put back. For a pybind11 class, only this binds to an instance."""


_INHERITED = object()


class Patches:
    """Keeps methods wrapped while it has users. A wrapper gets the original as its first argument.

    A patch stays in place if other code has since wrapped it in turn.
    """

    def __init__(self, wrappers: dict[tuple[object, str], Method]) -> None:
        self._wrappers = wrappers
        self._installed: dict[tuple[object, str], _Patch] = {}
        # Kept for the next use, since `torch.compile` would compile again for a new function.
        self._made: dict[tuple[object, str], _Patch] = {}
        self._users: set[object] = set()
        self._lock = threading.RLock()  # a finaliser may release while this thread applies

    def original(self, target: object, name: str) -> Method:
        return self._installed[target, name].original

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        unpatch = self.apply()
        try:
            yield
        finally:
            unpatch()

    def apply(self) -> Callable[[], None]:
        """Install the wrappers if need be, and return the function that ends this use of them."""
        user = object()
        with self._lock:
            self._users.add(user)
            for (target, name), wrapper in self._wrappers.items():
                if (target, name) not in self._installed:
                    self._install(target, name, wrapper)
        return functools.partial(self._release, user)

    def _release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            for (target, name), (_, patched, stored) in list(self._installed.items()):
                if not self._users and getattr(target, name) is patched:
                    if stored is _INHERITED:
                        delattr(target, name)
                    else:
                        setattr(target, name, stored)
                    del self._installed[target, name]

    def _install(self, target: object, name: str, wrapper: Method) -> None:
        original, stored = getattr(target, name), vars(target).get(name, _INHERITED)
        patch = self._made.get((target, name))
        if patch is None or patch.stored is not stored:
            is_native = isinstance(target, type) and not inspect.isfunction(original)
            inner = _called_as(name, original) if is_native else original
            patch = _Patch(inner, functools.wraps(original)(_patched(wrapper, inner)), stored)
        setattr(target, name, patch.patched)
        self._installed[target, name] = self._made[target, name] = patch


def _patched(wrapper: Method, inner: Method) -> Method:
    """Return a function with a code object of its own, by which Dynamo tells methods apart."""

    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(inner, *args, **kwargs)

    patched.__code__ = patched.__code__.replace()
    _torch_compat.never_compile(patched.__code__)
    return patched


def _called_as(name: str, method: Method) -> Method:
    """Return a function that calls ``method`` from a frame named ``name``.

    From any other frame, pybind11 takes our wrapper for an override and calls it again.
    """

    def forward(self: object, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace(co_name=name)
    return forward
