"""Temporary wrappers around another library's methods."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Method = Callable[..., Any]


class _Patch(NamedTuple):
    original: Method
    patched: Method
    stored: object
    """What the host itself held. For a pybind11 class, only that binds to an instance."""


class Patches:
    """Wraps methods while anybody needs them, and leaves in place what was wrapped on top."""

    def __init__(self, wrappers: dict[tuple[object, str], Method]) -> None:
        self._wrappers = wrappers
        self._installed: dict[tuple[object, str], _Patch] = {}
        self._users: set[object] = set()
        self._lock = threading.RLock()  # a finaliser may leave while this thread enters

    def original(self, host: object, name: str) -> Method:
        return self._installed[host, name].original

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        unpatch = self.apply()
        try:
            yield
        finally:
            unpatch()

    def apply(self) -> Callable[[], None]:
        """Install the wrappers if need be, and return what ends this use of them."""
        user = object()
        with self._lock:
            self._users.add(user)
            for (host, name), wrapper in self._wrappers.items():
                if (host, name) not in self._installed:
                    self._install(host, name, wrapper)
        return functools.partial(self._leave, user)

    def _leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            for (host, name), (_, patched, stored) in list(self._installed.items()):
                if not self._users and getattr(host, name) is patched:
                    setattr(host, name, stored)
                    del self._installed[host, name]

    def _install(self, host: object, name: str, wrapper: Method) -> None:
        original, stored = getattr(host, name), inspect.getattr_static(host, name)
        is_native = isinstance(host, type) and not inspect.isfunction(original)
        inner = _called_as(name, original) if is_native else original

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(inner, *args, **kwargs)

        setattr(host, name, patched)
        self._installed[host, name] = _Patch(inner, patched, stored)


def _called_as(name: str, method: Method) -> Method:
    """pybind11 takes a wrapper for an override and calls it again, unless it is its caller."""

    def forward(self: object, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    forward.__code__ = forward.__code__.replace(co_name=name)
    return forward
