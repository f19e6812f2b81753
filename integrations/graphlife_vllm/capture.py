"""Runs vLLM's captures as transactions, with a nested session for each graph manager."""

import contextlib
import functools
from contextlib import AbstractContextManager
from typing import Any

from graphlife import current_session
from graphlife.engine.graphs import label_of, labeled, retain_workspace
from graphlife.engine.hook_points import Function
from graphlife.engine.serving import current_owner
from graphlife_vllm import by_size, checks
from graphlife_vllm.rank import WorkerState, envs, for_active_worker, for_worker, parallel_state
from graphlife_vllm.serving import mode_of

_SESSION_NAMES = {
    "ModelCudaGraphManager": "target",
    "SpeculatorCudaGraphManager": "draft",
    "DFlashCudaGraphManager": "draft",
    "DecoderReplayCudaGraphManager": "decoder-replay",
}
_DRAFTS = {"prefill_cudagraph_manager": "draft-prefill", "decode_cudagraph_manager": "draft-decode"}
"""Session names by the speculator's field: for the draft's first step, and for its later ones."""

_VARIANTS = {
    "num_active_loras": ("lora", 0),
    "num_ubatches": ("ubatches", 1),
    "num_speculative_tokens": ("steps", 0),
}
"""Fields of a batch descriptor, each with its word in a label, and the value that needs none."""


@for_worker
def capture_model(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    if state.late is not None:  # an attempt is open
        return original(*args, **kwargs)
    with _transaction(state):
        return by_size.boot(state, functools.partial(original, *args, **kwargs))


@for_worker
def profile(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    """Add the boot's channels to vLLM's estimate, since a profile may open none of them."""
    with contextlib.ExitStack() as state.profile:
        state.profile.callback(setattr, state, "profile", None)
        estimate = original(*args, **kwargs)
    return estimate + _max_managers(state) * state.dispatch.channel_bytes


@for_active_worker
def capture_manager(
    state: WorkerState,
    original: Function,
    manager: Any,
    create_forward_fn: Function,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Label each batch's graphs when vLLM asks for its forward pass, which it captures next."""

    def label_for(descriptor: Any) -> str:
        return label_of(mode_of(manager, descriptor), descriptor.num_tokens, *_variants(descriptor))

    def create(label: contextlib.ExitStack, descriptor: Any, *args: Any, **kwargs: Any) -> Function:
        label.close()
        label.enter_context(_labeled(mode_of(manager, descriptor), descriptor))
        label.enter_context(checks.capturing(state, owner, manager, descriptor))
        return functools.partial(forward, create_forward_fn(descriptor, *args, **kwargs))

    def forward(forward_fn: Function, *args: Any, **kwargs: Any) -> Any:
        result = state.votes.synchronize_after(forward_fn, *args, **kwargs)
        if state.by_size.policy:
            by_size.widen_outputs(manager, rows)
        return result

    def run() -> Any:
        with contextlib.ExitStack() as label:
            return original(manager, functools.partial(create, label), *args, **kwargs)

    state.managers.add(manager)
    owner = _session_name(state, manager)
    rows = max((d.num_tokens for ds in manager._capture_descs.values() for d in ds), default=0)
    if state.late is not None:
        wanted, descriptor = state.late
        return by_size.capture_only(manager, descriptor, run) if wanted is manager else None
    policy = state.by_size.policy
    with state.boots.nested_session(owner):
        state.captured[manager] = current_owner() or owner, rows
        is_by_size = policy.skips or (policy.is_lazy and state.profile is None)
        if is_by_size and current_session() is not None:
            return by_size.capture(state, manager, label_for, run)
        return run()


@for_worker
def v1_capture_model(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    """Open one session for target and draft, which the V1 runner captures in turns."""
    with _transaction(state), state.boots.nested_session("runner"):
        return original(*args, **kwargs)


def v1_profile(original: Function, *args: Any, **kwargs: Any) -> Any:
    return profile(functools.partial(v1_capture_model, original), *args, **kwargs)


def v1_capture_one(original: Function, runner: Any, desc: Any, *args: Any, **kwargs: Any) -> Any:
    mode = (args[0] if args else kwargs["cudagraph_runtime_mode"]).name
    mode = "breakable" if mode == "PIECEWISE" and envs().VLLM_USE_BREAKABLE_CUDAGRAPH else mode
    with _labeled(mode, desc):
        return original(runner, desc, *args, **kwargs)


@for_active_worker
def v1_dummy_run(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    return state.votes.synchronize_after(original, *args, **kwargs)


@for_active_worker
def capture_encoder(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    if state.late is not None:
        return None
    with state.boots.nested_session("encoder"):
        return original(*args, **kwargs)


def capture_budget(
    original: Function, self: Any, token_budget: int, path: str = "default", *args: Any, **kw: Any
) -> Any:
    with labeled("full", token_budget, path != "default" and path):
        return original(self, token_budget, path, *args, **kw)


def end_breakable(original: Function, capture: Any, kind: Any, error: Any, traceback: Any) -> Any:
    """Keep a failed capture's error. vLLM still ends the segment, which fails and would hide it."""
    try:
        return original(capture, kind, error, traceback)
    except Exception as second:
        if error is None:
            raise
        error.add_note(f"Ending the breakable graph then failed too: {second}")
        return None


def grow_workspace(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Retain the buffer for the graph that uses it, since vLLM frees one that it outgrows."""
    if (buffer := original(*args, **kwargs)) is not None:
        retain_workspace("vLLM's", buffer)
    return buffer


def _transaction(state: WorkerState) -> AbstractContextManager[None]:
    transaction = state.boots.transaction(
        state.recapture.transaction_name if state.profile is None else "profile",
        state.world,
        parallel_state().get_tp_group().cpu_group,
        disposable=state.profile is not None,
        # Data-parallel engines capture each other's all-to-alls, but each sleeps on its own.
        stages_sleep_apart=state.config.parallel_config.data_parallel_size > 1,
    )
    if state.profile is None:
        return transaction
    # It ends with the profile, but starts only here, since ranks may skip an empty profile.
    state.profile.enter_context(transaction)
    return contextlib.nullcontext()


def _max_managers(state: WorkerState) -> int:
    model_state = getattr(state.worker().model_runner, "model_state", None)
    drafts = len(_DRAFTS) * (state.config.speculative_config is not None)
    has_encoder = bool(state.config.compilation_config.cudagraph_mm_encoder)
    return 1 + drafts + has_encoder + (getattr(model_state, "replay_cudagraphs", None) is not None)


def _labeled(mode: str, descriptor: Any) -> AbstractContextManager[None]:
    return labeled(mode, descriptor.num_tokens, *_variants(descriptor))


def _variants(descriptor: Any) -> list[str]:
    return [
        f"{word}{value}"
        for field, (word, plain) in _VARIANTS.items()
        if (value := getattr(descriptor, field, plain)) != plain
    ]


def _session_name(state: WorkerState, manager: Any) -> str:
    speculator = getattr(state.worker().model_runner, "speculator", None)
    for field, value in getattr(speculator, "__dict__", {}).items():
        if value is manager:
            return _DRAFTS.get(field, "draft")
    classes = [kind.__name__ for kind in type(manager).__mro__]
    return next(filter(None, map(_SESSION_NAMES.get, classes)), classes[0])
