"""Counts the V2 runner's steps, and adds the workers' metrics to the front end's."""

from typing import Any

from graphlife.engine.hook_points import Function, OnEveryStep
from graphlife.engine.serving import Reason, metrics
from graphlife_vllm.checks import key_of
from graphlife_vllm.rank import WorkerState, states

_UNCAPTURED = "boot/target"
"""The owner of an engine's steps if it has captured nothing, as with ``--enforce-eager``."""


@OnEveryStep
def count_step(original: Function) -> Function:
    """Wrap the choice of a batch's graph, once the data-parallel engines have agreed on it."""

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        chosen = original(*args, **kwargs)
        if states and (state := states[-1]).serving.is_counting and state.batch.is_live:
            manager = args[0] if args else kwargs["cudagraph_manager"]
            tokens = args[2] if len(args) > 2 else kwargs["num_tokens"]
            if manager is not None and tokens:
                _count(state, manager, tokens, chosen[0])
        return chosen

    return dispatch


@OnEveryStep
def end_step(original: Function) -> Function:
    """Wrap the sampling, in which a draft model runs its steps."""

    def sample_tokens(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            if states:
                states[-1].serving.end_step()

    return sample_tokens


def _count(state: WorkerState, manager: Any, tokens: int, descriptor: Any) -> None:
    owner, largest = state.captured.get(manager, (_UNCAPTURED, 0))
    mode, serving = descriptor.cg_mode.name, state.serving
    if mode == "NONE":
        reason = Reason.TOO_LARGE if 0 < largest < tokens else Reason.NO_GRAPH
        serving.begin_eager(owner, reason)
        return
    if (graph := state.checks.find(key_of(manager, descriptor))) is not None and graph.is_retired:
        serving.begin_eager(owner, Reason.RETIRED)
    else:
        serving.count_replay(owner, mode_of(manager, descriptor), tokens, descriptor.num_tokens)


def mode_of(manager: Any, descriptor: Any) -> str:
    mode: str = descriptor.cg_mode.name.lower()
    return "breakable" if mode == "piecewise" and manager.use_breakable_cg else mode


def add_metrics(original: Function) -> Any:
    metrics.serve(registry := original())
    return registry
