"""Stands guard over graphs whose memory torch_memory_saver pauses without a ``suspend()``."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from graphlife.core.capture import Capture
from graphlife.core.errors import StaleGraph
from graphlife.core.graph import Graph
from graphlife.core.ledger import Entry
from graphlife.core.owner import State
from graphlife.devices.patches import Method, Patches

if TYPE_CHECKING:
    from graphlife.audit.cuda_needs import Needs

_graphs: dict[Graph, Entry] = {}
_wary: set[Graph] = set()


@contextlib.contextmanager
def follow(capture: Capture) -> Iterator[None]:
    yield
    owner, graph, entry = capture.owner, capture.graph, capture.entry
    saver = getattr(sys.modules.get("torch_memory_saver"), "TorchMemorySaver", None)
    if saver and entry and owner.device.name.type == "cuda" and not owner.is_watch:
        patched = contextlib.ExitStack()
        patched.enter_context(_patches_of(saver).applied())
        _graphs[graph] = entry
        entry.on_close += (lambda: _graphs.pop(graph), lambda: _wary.discard(graph), patched.close)


@functools.cache
def _patches_of(saver: type) -> Patches:
    return Patches({(saver, "pause"): _pause})


def _pause(original: Method, *args: Any, **kwargs: Any) -> Any:
    awake = [
        (entry.owner, graph)
        for graph, entry in _graphs.copy().items()
        if entry.owner and entry.owner.state is not State.SUSPENDED and graph not in _wary
    ]
    if not awake:
        return original(*args, **kwargs)
    from graphlife.audit.cuda_needs import PageMap, needs_of  # only CUDA needs NVIDIA's packages

    needs = needs_of(awake, PageMap())
    try:
        return original(*args, **kwargs)
    finally:
        now = PageMap()
        for each in needs:
            if each.absence(now):
                _check_until_awake(each)


def _check_until_awake(needs: "Needs") -> None:
    from graphlife.audit.cuda_needs import PageMap

    graph, asleep = needs.graph, contextlib.ExitStack()

    def check() -> None:
        now = PageMap()
        if absence := needs.absence(now):
            raise StaleGraph(f"cannot replay: {absence}. Resume the memory saver first.")
        if staleness := needs.staleness(now):
            raise StaleGraph(f"cannot replay: {staleness}")
        asleep.close()
        for word, other in list(graph._alarms):  # the replay's own loop skips one, now we are gone
            if word.value:
                other()

    asleep.enter_context(graph._checking(check))
    _wary.add(graph)
    asleep.callback(_wary.discard, graph)
    if needs.footprint is not None:
        needs.footprint.pauses.add(asleep)
        asleep.callback(needs.footprint.pauses.discard, asleep)
