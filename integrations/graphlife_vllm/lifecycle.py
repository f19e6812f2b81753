"""Follows a worker through loading, sleep and shutdown."""

from collections.abc import Callable, Iterable
from typing import Any

from graphlife.engine import Hook
from graphlife.engine.aborter import LAST_WAIT
from graphlife_vllm import dispatch, rank, releases
from graphlife_vllm.rank import Rank, its_own


def _load_model(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    dispatch.connect(here)
    here.features.announce(rank.logger)
    return result


def _warm_up(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    here.dispatch.announce_use(rank.logger)
    return result


def _pause(here: Rank, tags: Iterable[str], pause: Callable[[], Any]) -> Any:
    were_awake = here.engine.pause(tags)
    try:
        return pause()
    except ValueError:  # vLLM has refused on every rank, paused nothing, and will not wake up
        here.engine.wake(were_awake)
        raise


def _sleep(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    return _pause(here, releases.SLEEP_TAGS, lambda: original(*args, **kwargs))


def _discard(here: Rank, original: Hook, worker: Any, tags: Iterable[str]) -> Any:
    return _pause(here, tags, lambda: original(worker, tags))


def _wake_up(here: Rank, original: Hook, worker: Any, tags: list[str] | None = None) -> Any:
    result = original(worker, tags)
    here.engine.wake(tags)
    return result


def _shutdown(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    """Half of vLLM's grace period is left for its own clean-up, even if a peer hangs."""
    grace = releases.grace_period(here.config)
    timeout = LAST_WAIT if grace is None else max(grace / 2, 1)
    return rank.forget(here).close_before(lambda: original(*args, **kwargs), timeout)


HOOKS = {
    "load_model": its_own(_load_model),
    "warm_up": its_own(_warm_up),
    "sleep": its_own(_sleep),
    "discard": its_own(_discard),
    "wake_up": its_own(_wake_up),
    "shutdown": its_own(_shutdown),
}
