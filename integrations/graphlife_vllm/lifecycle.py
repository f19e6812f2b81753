"""Follows a worker through loading, sleep and shutdown."""

from collections.abc import Callable, Iterable
from typing import Any

from graphlife_vllm import dispatch, rank, releases
from graphlife_vllm.rank import Rank

Original = Callable[..., Any]


def _load_model(here: Rank, original: Original, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    dispatch.connect(here)
    here.announce()
    return result


def _pause(here: Rank, tags: Iterable[str], pause: Callable[[], Any]) -> Any:
    here.engine.suspend()
    here.paused.update(tags)
    return pause()


def _sleep(here: Rank, original: Original, *args: Any, **kwargs: Any) -> Any:
    return _pause(here, releases.SLEEP_TAGS, lambda: original(*args, **kwargs))


def _discard(here: Rank, original: Original, worker: Any, tags: Iterable[str]) -> Any:
    return _pause(here, tags, lambda: original(worker, tags))


def _wake_up(here: Rank, original: Original, worker: Any, tags: list[str] | None = None) -> Any:
    result = original(worker, tags)
    here.paused -= here.paused if tags is None else set(tags)
    if not here.paused:
        here.engine.resume()
    return result


def _shutdown(here: Rank, original: Original, *args: Any, **kwargs: Any) -> Any:
    """Before vLLM frees what the graphs point at, and destroys the groups that they hold."""
    try:
        rank.stop()
    finally:
        result = original(*args, **kwargs)
    return result


HOOKS: dict[str, Callable[..., Any]] = {
    "load_model": _load_model,
    "sleep": _sleep,
    "discard": _discard,
    "wake_up": _wake_up,
    "shutdown": _shutdown,
}
