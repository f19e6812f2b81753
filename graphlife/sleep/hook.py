"""Stands guard over graphs whose memory torch_memory_saver pauses without a ``suspend()``."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from graphlife.audit import references
from graphlife.core.capture import Capture
from graphlife.core.errors import StaleGraph
from graphlife.core.graph import Graph
from graphlife.core.ledger import Entry
from graphlife.core.patches import Method, Patches
from graphlife.core.scope import State

if TYPE_CHECKING:
    from graphlife.sleep.pausable import PageMap, PausableMemory

_graphs: dict[Graph, Entry] = {}
_wary: dict[Graph, tuple["PausableMemory", contextlib.ExitStack]] = {}


@contextlib.contextmanager
def follow(capture: Capture) -> Iterator[None]:
    yield
    scope, graph, entry = capture.scope, capture.graph, capture.entry
    saver = getattr(sys.modules.get("torch_memory_saver"), "TorchMemorySaver", None)
    if saver and entry and scope.device.name.type == "cuda" and not scope.is_watch:
        unpatch = _patches_of(saver).apply()
        _graphs[graph] = entry
        entry.on_close += (lambda: _graphs.pop(graph), lambda: _wary.pop(graph, None), unpatch)


@functools.cache
def _patches_of(saver: type) -> Patches:
    return Patches({(saver, "pause"): _pause, (saver, "resume"): _resume})


def _pause(original: Method, *args: Any, **kwargs: Any) -> Any:
    awake = [
        (entry.scope, graph)
        for graph, entry in _graphs.copy().items()
        if entry.scope and entry.scope.state is not State.SUSPENDED and graph not in _wary
    ]
    if not awake:
        return original(*args, **kwargs)
    from graphlife.sleep.pausable import pausable_memory_of

    needs = pausable_memory_of(awake, _page_map())
    try:
        return original(*args, **kwargs)
    finally:
        now = _page_map()
        for each in needs:
            if each.absence(now):
                _refuse_replays(each)


def _resume(original: Method, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if _wary:
        now = _page_map()
        awake = [needs for needs, _ in _wary.copy().values() if not needs.absence(now)]
        for needs in awake:
            if needs.footprint is not None:
                needs.footprint.pauses.discard(needs)
            if not needs.staleness(now):
                _wary.pop(needs.graph)[1].close()
        references.examine(needs.footprint for needs in awake if needs.footprint is not None)
    return result


def _refuse_replays(needs: "PausableMemory") -> None:
    def check() -> None:
        now = _page_map()
        if absence := needs.absence(now):
            raise StaleGraph(f"cannot replay: {absence}. Resume the memory saver first.")
        if staleness := needs.staleness(now):
            raise StaleGraph(f"cannot replay: {staleness}")

    refusing = contextlib.ExitStack()
    refusing.enter_context(needs.graph._checking(check))
    _wary[needs.graph] = needs, refusing
    if needs.footprint is not None:
        needs.footprint.pauses.add(needs)


def _page_map() -> "PageMap":
    from graphlife.sleep.pausable import PageMap  # only CUDA needs NVIDIA's packages

    return PageMap()
