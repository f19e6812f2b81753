"""Detects the collectives, sends and receives that a CUDA capture issues on NCCL groups."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.distributed import ProcessGroup

from graphlife import _torch_compat
from graphlife.core.attempt import meet_before, warming_up
from graphlife.core.patches import Method, Patches
from graphlife.core.scope import Scope, State
from graphlife.nccl import calls
from graphlife.nccl.calls import Call

_Backends = dict[ProcessGroup, Any]
_OnCall = Callable[[ProcessGroup, Call], None]


class _Thread(threading.local):
    is_in_method = False


_thread = _Thread()


class _Listener:
    """Collects the groups in use and reports the captured calls, until ``lifetime`` is closed.

    Before torch 2.14 there are no pre-hooks, so it compares each group's count of collectives. That
    count misses ``send`` and ``recv``, which are patched instead.

    A pre-hook is not told the reduction, so the calls are read from the group's patched methods.
    The hook adds those that C++ makes, such as functional collectives.
    """

    def __init__(self, root: Scope, lifetime: contextlib.ExitStack) -> None:
        self.used: set[ProcessGroup] = set()
        self._lifetime = lifetime
        self._hooked: set[ProcessGroup] = set()
        self._counts: dict[ProcessGroup, int] = {}
        self._capture: tuple[Scope, _Backends, _OnCall] | None = None
        self._is_compared = len(root.ranks) > 1
        if not _torch_compat.HAS_PRE_HOOKS:
            lifetime.enter_context(_transfers.applied())
        if self._is_compared:
            lifetime.enter_context(_collectives.applied())

    def start(self, scope: Scope, backends: _Backends, on_call: _OnCall) -> None:
        self.used.clear()
        self._capture = (scope, backends, on_call) if self._is_compared else None
        if not _torch_compat.HAS_PRE_HOOKS:
            self._counts = {g: _torch_compat.collective_count(b) for g, b in backends.items()}
            return
        group: Any
        for group in backends.keys() - self._hooked:
            group.register_pre_hook(id(self), functools.partial(self._pre_hook, group))
            self._lifetime.callback(group.unregister_pre_hook, id(self))
            self._hooked.add(group)

    def stop(self) -> None:
        self._capture = None

    def used_among(self, backends: _Backends) -> list[ProcessGroup]:
        for group, count in self._counts.items():
            if _torch_compat.collective_count(backends[group]) != count:
                self.used.add(group)
        return [group for group in backends if group in self.used]

    def report(self, group: ProcessGroup, read: Callable[..., Call], *arguments: object) -> None:
        """Report a call if it is being captured. Another thread's may be running eagerly."""
        if (capture := self._capture) is not None:
            scope, backends, on_call = capture
            if group in backends and scope.device.is_capturing():
                on_call(group, read(*arguments))

    def _pre_hook(self, group: ProcessGroup, arguments: Any) -> None:
        self.used.add(group)
        if self._capture is not None and not _thread.is_in_method:
            operation = _torch_compat.HOOKED_COLLECTIVES.get(arguments.name.name)
            if operation is not None:
                self.report(group, calls.from_hook, operation, arguments)


_listeners: dict[Scope, _Listener] = {}


@contextlib.contextmanager
def tracking(scope: Scope, backends: _Backends, on_call: _OnCall) -> Iterator[list[ProcessGroup]]:
    """Yield a list, and fill it with the groups that the block has used, unless the block raises.

    An open session sets its hooks only once, since torch does not lock them against other threads'
    collectives. A watch removes them after each capture, or every eager collective would pay.
    """
    root, used = scope.root, list[ProcessGroup]()
    with contextlib.ExitStack() as block:
        if (listener := _listeners.get(root)) is None:
            lifetime = root.while_open if root.state is State.OPEN and not root.is_watch else block
            listener = _listeners[root] = _Listener(root, lifetime)
            lifetime.callback(_listeners.pop, root)
        block.callback(listener.stop)
        listener.start(scope, backends, on_call)
        yield used
        used += listener.used_among(backends)


def _send_or_recv(original: Method, group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    for listener in list(_listeners.values()):
        listener.used.add(group)
    return original(group, *args, **kwargs)


def _collective(
    operation: str, original: Method, group: ProcessGroup, /, *args: Any, **kwargs: Any
) -> Any:
    launch = functools.partial(original, group, *args, **kwargs)
    was_in_method, _thread.is_in_method = _thread.is_in_method, True
    try:
        scope = None if was_in_method else warming_up()
        work = meet_before(scope, scope.store_group.ranks_of(group), launch) if scope else launch()
    finally:
        _thread.is_in_method = was_in_method
    for listener in () if was_in_method else list(_listeners.values()):
        listener.report(group, calls.from_method, operation, args, kwargs)
    return work


_transfers = Patches({(ProcessGroup, "send"): _send_or_recv, (ProcessGroup, "recv"): _send_or_recv})
_collectives = Patches(
    {
        (ProcessGroup, name): functools.partial(_collective, operation)
        for name, operation in _torch_compat.COLLECTIVE_METHODS.items()
    }
)
intercepting = _collectives.applied
