"""Fault injection by step and rank."""

import contextlib
from collections.abc import Callable, Iterator

from graphlife.core.errors import UsageError
from graphlife.core.faults import STEPS, hooks
from graphlife.core.identity import global_rank


class InjectedFault(RuntimeError):
    """What `inject` raises by default."""


@contextlib.contextmanager
def inject(
    step: str,
    action: Callable[[], object] | None = None,
    *,
    rank: int | None = None,
    skip: int = 0,
) -> Iterator[None]:
    """Inject one fault just before graphlife takes ``step``.

    Args:
        step: One of `STEPS`.
        action: Called at the step, say to sleep or to exit. By default `InjectedFault` is raised.
        rank: The global rank that gets the fault; by default every rank.
        skip: How many times the step runs normally before the fault.

    Raises:
        AssertionError: The block ended cleanly before the fault was due, so it tested nothing.
    """
    if step not in STEPS:
        raise UsageError(f"there is no step {step!r}. Pass one of: {', '.join(STEPS)}.")
    is_target = rank is None or rank == global_rank()
    seen = 0

    def hook(reached: str) -> None:
        nonlocal seen
        if reached != step or not is_target:
            return
        seen += 1
        if seen == skip + 1:
            if action is None:
                raise InjectedFault(f"injected at {step} on rank {global_rank()}")
            action()

    hooks.append(hook)
    try:
        yield
    finally:
        hooks.remove(hook)
    if is_target and seen <= skip:
        raise AssertionError(f"rank {global_rank()} reached {step} {seen} times: no fault was made")
