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
    awake = [
        (scope, record)
        for root in list(roots)
        for scope in root.tree()
        if scope.is_cuda and not scope.is_watch and scope.state is not State.SUSPENDED
        for record in scope.live_graphs()
        if PausableMemory not in record.attached
    ]
    if not awake:
        return original(*args, **kwargs)
    before = PageMap()
    graphs = [PausableMemory.of(scope, record, before) for scope, record in awake]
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
        awake = [memory for memory in paused if not memory.still_paused(now)]
        for memory in awake:
            for audited in references.of([memory.record]):
                audited.pauses.discard(memory)
            if not memory.stale_registration(now):
                memory.record.attached.pop(PausableMemory, None)
                memory.record.checks.remove(memory.check_replay)
        references.examine(references.of(memory.record for memory in awake))
    return result
