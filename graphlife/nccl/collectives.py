"""Tells on which NCCL groups a capture issued collectives, sends or receives."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch.distributed import ProcessGroup

from graphlife import _torch_compat
from graphlife.core.patches import Method, Patches
from graphlife.core.scope import Scope, State

_Backends = dict[ProcessGroup, Any]


class _Listener:
    """Notes each group that is used, by its pre-hook or, before torch 2.14, by its counter."""

    def __init__(self, until: contextlib.ExitStack) -> None:
        self.used: set[ProcessGroup] = set()
        self._until = until
        self._hooked: set[ProcessGroup] = set()
        self._counts: dict[ProcessGroup, int] = {}
        if not _torch_compat.HAS_PRE_HOOKS:
            until.enter_context(_patches.applied())

    def start(self, backends: _Backends) -> None:
        self.used.clear()
        if not _torch_compat.HAS_PRE_HOOKS:
            self._counts = {g: _torch_compat.collective_count(b) for g, b in backends.items()}
            return
        group: Any
        for group in backends.keys() - self._hooked:
            group.register_pre_hook(id(self), functools.partial(self._note, group))
            self._until.callback(group.unregister_pre_hook, id(self))
            self._hooked.add(group)

    def stop(self, backends: _Backends) -> list[ProcessGroup]:
        for group, count in self._counts.items():
            if _torch_compat.collective_count(backends[group]) != count:
                self.used.add(group)
        return [group for group in backends if group in self.used]

    def _note(self, group: ProcessGroup, _: object) -> None:
        self.used.add(group)


_listeners: dict[Scope, _Listener] = {}


@contextlib.contextmanager
def noting(scope: Scope, backends: _Backends) -> Iterator[list[ProcessGroup]]:
    """Yield a list that gets the groups used within the block, once that has ended well.

    torch does not lock a group's hooks against other threads' collectives, so they are set once for
    an open session. They do not stay for a watch, where each eager collective would pay for them.
    """
    root, used = scope.root, list[ProcessGroup]()
    with contextlib.ExitStack() as block:
        if (listener := _listeners.get(root)) is None:
            until = root.while_open if root.state is State.OPEN and not root.is_watch else block
            listener = _listeners[root] = _Listener(until)
            until.callback(_listeners.pop, root)
        listener.start(backends)
        yield used
        used += listener.stop(backends)


def _message(original: Method, group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    for listener in list(_listeners.values()):
        listener.used.add(group)
    return original(group, *args, **kwargs)


_patches = Patches({(ProcessGroup, "send"): _message, (ProcessGroup, "recv"): _message})
