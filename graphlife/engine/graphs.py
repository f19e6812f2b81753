"""What an adapter does for a graph that the engine captures with its own code."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from graphlife.core import keepalive
from graphlife.core.capture import naming
from graphlife.core.consensus.manifest import Item
from graphlife.core.graph import ReplayChecks, launch_observed
from graphlife.core.ledger import ResourceInfo
from graphlife.core.scope import current_scope, innermost


def label_of(mode: str, size: int, *variants: object) -> str:
    """Return a label like ``full/16`` or ``piecewise/64/lora2``, less empty variants."""
    return "/".join([mode.lower(), str(size), *map(str, filter(None, variants))])


def labeled(mode: str, size: int, *variants: object) -> contextlib.AbstractContextManager[None]:
    """Give the graphs inside that label."""
    return naming(label_of(mode, size, *variants))


@contextlib.contextmanager
def outside_sessions() -> Iterator[None]:
    """Keep the graphs inside out of the open sessions, so that ranks may differ in them."""
    token = innermost.set(None)
    try:
        yield
    finally:
        innermost.reset(token)


def last_graph_launcher() -> Callable[[Callable[[], Any]], Any]:
    """Return what checks and records a launch of the last graph that bypasses its ``replay()``."""
    scope = current_scope()
    last = next(reversed(scope.graphs.values()), None) if scope else None
    checks, observer = (last.checks, last.observer) if last else (ReplayChecks(), None)

    def launch(original: Callable[[], Any]) -> Any:
        checks.run()
        return launch_observed(observer, original)

    return launch


def compare_at_commit(call: str, group: ProcessGroup) -> None:
    """Have the commit require that the group's ranks all make ``call`` here in their graphs."""
    if (scope := current_scope()) is not None and (capture := scope.capture) is not None:
        members = scope.store_group.ranks_of(group)
        if ranks := tuple(rank for rank in scope.ranks if rank in members):
            capture.collectives.append(Item(call, ranks))


def retain_workspace(name: str, buffer: Tensor) -> None:
    """Keep ``buffer`` alive as long as the graph that is being captured, if there is one."""
    if (scope := current_scope()) is None or (capture := scope.capture) is None:
        return
    key, where = (scope, id(buffer)), f"{name} at {buffer.data_ptr():#x}"
    info = ResourceInfo(keepalive.WORKSPACE, where, buffer.nbytes, scope.name)
    with keepalive.lock:
        kept = keepalive.find(key) or keepalive.KeepAlive(key, info, scope, [buffer].clear)
        kept.retain_for(capture)
