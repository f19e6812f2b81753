"""Temporary wrappers around another library's methods."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

Method = Callable[..., Any]


class Patches:
    """Wraps methods while anybody needs them, and leaves in place what was wrapped on top."""

    def __init__(self, wrappers: dict[tuple[type, str], Method]) -> None:
        self._wrappers = wrappers
        self._installed: dict[tuple[type, str], tuple[Method, Method]] = {}
        self._users = 0
        self._lock = threading.Lock()

    def original(self, cls: type, name: str) -> Method:
        return self._installed[cls, name][0]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            for (cls, name), wrapper in self._wrappers.items():
                if (cls, name) not in self._installed:
                    self._install(cls, name, wrapper)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                for (cls, name), (original, patched) in list(self._installed.items()):
                    if not self._users and getattr(cls, name) is patched:
                        setattr(cls, name, original)
                        del self._installed[cls, name]

    def _install(self, cls: type, name: str, wrapper: Method) -> None:
        original = getattr(cls, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(cls, name, patched)
        self._installed[cls, name] = (original, patched)
