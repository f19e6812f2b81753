"""Refuses the replays of graphs whose memory torch_memory_saver pauses without a ``suspend()``."""

import functools
from typing import Any

from graphlife.audit import references
from graphlife.core.graph import live_graphs
from graphlife.core.patches import Method, Patches
from graphlife.core.scope import State, roots
from graphlife.sleep.pausable import PageMap, PausableMemory


@functools.cache
def patches_of(saver: type) -> Patches:
    return Patches({(saver, "pause"): _pause, (saver, "resume"): _resume})


def _pause(original: Method, *args: Any, **kwargs: Any) -> Any:
    """Pause, then add a replay check to each graph that has lost memory and has no guard yet."""
    scopes = (s for root in list(roots) for s in root.tree() if s.is_cuda and not s.is_watch)
    awake = (scope for scope in scopes if scope.state is not State.SUSPENDED)
    unguarded = [(s, r) for s in awake for r in s.live_graphs() if PausableMemory not in r.attached]
    if not unguarded:
        return original(*args, **kwargs)
    before = PageMap()
    graphs = [PausableMemory.of(scope, record, before) for scope, record in unguarded]
    try:
        return original(*args, **kwargs)
    finally:
        now = PageMap()
        for memory in graphs:
            if memory.record.is_live and memory.still_paused(now):
                memory.record.attached[PausableMemory] = memory
                memory.record.checks.add(memory.check_replay, first=True)
                for audited in references.of([memory.record]):
                    audited.pauses.add(memory)


def _resume(original: Method, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if paused := [*filter(None, (r.attached.find(PausableMemory) for r in live_graphs()))]:
        now = PageMap()
        resumed = [memory for memory in paused if not memory.still_paused(now)]
        for memory in resumed:
            for audited in references.of([memory.record]):
                audited.pauses.discard(memory)
            if not memory.stale_registration(now):  # else its replays stay refused
                memory.record.attached.pop(PausableMemory, None)
                memory.record.checks.remove(memory.check_replay)
        references.examine(references.of(memory.record for memory in resumed))
    return result
