"""The wrappers that both engines use: for a group's collectives, and for the custom all-reduce."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from graphlife.core import events
from graphlife.core.attempt import meet_before, warming_up
from graphlife.engine.hook_points import Function
from graphlife.engine.rank import RankState


def vote_first(original: Function, group: Any, *args: Any, **kwargs: Any) -> Any:
    """Wrap a collective, so that no rank enters it alone in the warm-up of a size."""
    if torch.compiler.is_compiling() or (scope := warming_up()) is None:
        return original(group, *args, **kwargs)
    tensor = next(each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
    tensor.new_empty(len(group.ranks) * tensor.numel())  # so that its result will find memory
    return meet_before(scope, group.ranks, lambda: original(group, *args, **kwargs))


def all_reduce(
    state: RankState, original: Function, comm: Any, input_: Any, *args: Any, **kwargs: Any
) -> Any:
    total = state.dispatch.all_reduce(comm, input_)
    return original(comm, input_, *args, **kwargs) if total is None else total


def all_gather(
    state: RankState, original: Function, comm: Any, input_: Any, dim: int = -1, *a: Any, **kw: Any
) -> Any:
    has_outputs = any(a) or any(kw.values())  # SGLang's output_tensor_list
    gathered = None if has_outputs else state.dispatch.all_gather(comm, input_, dim)
    return original(comm, input_, dim, *a, **kw) if gathered is None else gathered


@contextlib.contextmanager
def custom_all_reduce_capture(state: RankState, original: Function, custom: Any) -> Iterator[None]:
    """Wrap ``CustomAllreduce.capture()``, whose exit exchanges IPC handles unless it is disabled.

    The ranks vote first, and skip that collective after a failure. The buffers of the failed
    capture stay on its list, so it is also left out of later captures. So it is after a weight
    update: it never closes a handle, and would keep each set of graphs' memory mapped in its peers.
    """
    was_disabled, has_failed = custom.disabled, state.boots.has_failed
    is_again = state.recapture.has_run if state.by_size.policy else state.recapture.is_running
    custom.disabled = is_left_out = was_disabled or has_failed or is_again
    if is_left_out and not was_disabled and not state.has_left_out_custom:
        state.has_left_out_custom = bool(state.by_size.policy)  # or each size would warn
        why = "a capture failed" if has_failed else "it never frees what it registers"
        message = f"leaving the custom all-reduce out of these graphs, since {why}."
        events.warning("adapter.excluded", message)
    try:
        with original(custom):
            try:
                yield
                if not is_left_out:
                    state.votes.barrier("the registration of the custom all-reduce's buffers")
            except BaseException:
                custom.disabled = True
                raise
    finally:
        custom.disabled = was_disabled
