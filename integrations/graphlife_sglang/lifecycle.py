"""Follows a scheduler through the release of its memory, and its shutdown."""

from typing import Any

from graphlife.engine import Hook
from graphlife_sglang import rank
from graphlife_sglang.rank import Rank, once_started


@once_started
def _pause(here: Rank, original: Hook, saver: Any, tag: str) -> Any:
    """A tag that covers no memory need never be resumed, so the graphs do not wait for it."""
    if tag != "cuda_graph" or here.has_pausable_pool:
        here.engine.pause([tag])
    return original(saver, tag)


@once_started
def _resume(here: Rank, original: Hook, saver: Any, tag: str) -> Any:
    result = original(saver, tag)
    here.engine.wake([tag])
    return result


@once_started
def _shutdown(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    return rank.forget(here).close_before(lambda: original(*args, **kwargs))


HOOKS = {"pause": _pause, "resume": _resume, "shutdown": _shutdown}
