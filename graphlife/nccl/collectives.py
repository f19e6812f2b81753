"""Detects on which NCCL groups a capture issued collectives, sends or receives."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.distributed import ProcessGroup

from graphlife import _torch_compat
from graphlife.core.patches import Method, Patches
from graphlife.core.scope import Scope, State

_Backends = dict[ProcessGroup, Any]


class _Listener:
    """Collects the groups in use, until ``lifetime`` is closed.

    Before torch 2.14 there are no pre-hooks, so it compares each group's count of collectives. That
    count misses ``send`` and ``recv``, which are patched instead.
    """

    def __init__(self, lifetime: contextlib.ExitStack) -> None:
        self.used: set[ProcessGroup] = set()
        self._lifetime = lifetime
        self._hooked: set[ProcessGroup] = set()
        self._counts: dict[ProcessGroup, int] = {}
        if not _torch_compat.HAS_PRE_HOOKS:
            lifetime.enter_context(_patches.applied())

    def start(self, backends: _Backends) -> None:
        self.used.clear()
        if not _torch_compat.HAS_PRE_HOOKS:
            self._counts = {g: _torch_compat.collective_count(b) for g, b in backends.items()}
            return
        group: Any
        for group in backends.keys() - self._hooked:
            group.register_pre_hook(id(self), lambda _, group=group: self.used.add(group))
            self._lifetime.callback(group.unregister_pre_hook, id(self))
            self._hooked.add(group)

    def stop(self, backends: _Backends) -> list[ProcessGroup]:
        for group, count in self._counts.items():
            if _torch_compat.collective_count(backends[group]) != count:
                self.used.add(group)
        return [group for group in backends if group in self.used]


_listeners: dict[Scope, _Listener] = {}


@contextlib.contextmanager
def tracking(scope: Scope, backends: _Backends) -> Iterator[list[ProcessGroup]]:
    """Yield a list, and fill it with the groups that the block has used, unless the block raises.

    An open session sets its hooks only once, since torch does not lock them against other threads'
    collectives. A watch removes them after each capture, or every eager collective would pay.
    """
    root, used = scope.root, list[ProcessGroup]()
    with contextlib.ExitStack() as block:
        if (listener := _listeners.get(root)) is None:
            lifetime = root.while_open if root.state is State.OPEN and not root.is_watch else block
            listener = _listeners[root] = _Listener(lifetime)
            lifetime.callback(_listeners.pop, root)
        listener.start(backends)
        yield used
        used += listener.stop(backends)


def _send_or_recv(original: Method, group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    for listener in list(_listeners.values()):
        listener.used.add(group)
    return original(group, *args, **kwargs)


_patches = Patches({(ProcessGroup, "send"): _send_or_recv, (ProcessGroup, "recv"): _send_or_recv})
