"""Runs vLLM's captures as transactions, with an owner for each graph manager."""

import contextlib
import functools
from typing import Any

from graphlife.engine import Hook, label, naming
from graphlife_vllm import releases
from graphlife_vllm.rank import Rank, its_own, latest, parallel_state

_OWNERS = {
    "ModelCudaGraphManager": "target",
    "SpeculatorCudaGraphManager": "draft",
    "DFlashCudaGraphManager": "draft",
    "DecoderReplayCudaGraphManager": "decoder-replay",
}
_DRAFTS = {"prefill_cudagraph_manager": "draft-prefill", "decode_cudagraph_manager": "draft-decode"}
"""By the speculator's field: the draft's first step, and its later ones."""

_VARIANTS = {
    "num_active_loras": ("lora", 0),
    "num_ubatches": ("ubatches", 1),
    "num_speculative_tokens": ("steps", 0),
}
"""Fields of a batch descriptor, each with its word in a label, and the value that needs none."""


def _transaction(
    here: Rank, name: str, *, disposable: bool = False
) -> contextlib.AbstractContextManager[None]:
    """Data-parallel engines capture each other's all-to-alls, but each sleeps on its own."""
    return here.engine.transaction(
        name,
        here.everyone,
        parallel_state().get_tp_group().cpu_group,
        disposable=disposable,
        stages_sleep_apart=here.config.parallel_config.data_parallel_size > 1,
    )


def _begin(here: Rank) -> contextlib.AbstractContextManager[None]:
    """A profile's transaction starts only with its capture, since ranks may skip an empty one."""
    if here.profile is None:
        return _transaction(here, "boot")
    here.profile.enter_context(_transaction(here, "profile", disposable=True))
    return contextlib.nullcontext()


def _capture_model(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    with _begin(here):
        return original(*args, **kwargs)


def _capture_as_runner(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    """The V1 runner captures target and draft in turns, so they have one owner."""
    with _begin(here), here.engine.owner("runner"):
        return original(*args, **kwargs)


def _profile(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    """A profile that captures nothing sees no channel, so the boot's are added to any."""
    with contextlib.ExitStack() as here.profile:
        here.profile.callback(setattr, here, "profile", None)
        estimate = original(*args, **kwargs)
    return estimate + _most_managers(here) * here.engine.channel_bytes


def _most_managers(here: Rank) -> int:
    state = getattr(here.worker().model_runner, "model_state", None)
    drafts = len(_DRAFTS) * (here.config.speculative_config is not None)
    has_encoder = bool(here.config.compilation_config.cudagraph_mm_encoder)
    return 1 + drafts + has_encoder + (getattr(state, "replay_cudagraphs", None) is not None)


def _profile_as_runner(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    return _profile(here, _capture_as_runner, here, original, *args, **kwargs)


def _label(mode: str, descriptor: Any) -> str:
    variants = (
        f"{word}{value}"
        for field, (word, plain) in _VARIANTS.items()
        if (value := getattr(descriptor, field, plain)) != plain
    )
    return label(mode, descriptor.num_tokens, *variants)


def _owner_of(here: Rank, manager: Any) -> str:
    speculator = getattr(here.worker().model_runner, "speculator", None)
    for field, value in getattr(speculator, "__dict__", {}).items():
        if value is manager:
            return _DRAFTS.get(field, "draft")
    classes = [kind.__name__ for kind in type(manager).__mro__]
    return next(filter(None, map(_OWNERS.get, classes)), classes[0])


def _capture_manager(
    here: Rank, original: Hook, manager: Any, create_forward_fn: Hook, *args: Any, **kw: Any
) -> Any:
    """vLLM asks for each batch's forward pass, and then captures it. That names its graphs."""

    def create(descriptor: Any, *args: Any, **kwargs: Any) -> Hook:
        mode = descriptor.cg_mode.name
        mode = "breakable" if mode == "PIECEWISE" and manager.use_breakable_cg else mode
        named.close()
        named.enter_context(naming(_label(mode, descriptor)))
        forward = create_forward_fn(descriptor, *args, **kwargs)
        return functools.partial(here.engine.settled, forward)

    with here.engine.owner(_owner_of(here, manager)), contextlib.ExitStack() as named:
        return original(manager, create, *args, **kw)


def _capture_one_as_runner(
    here: Rank, original: Hook, runner: Any, desc: Any, *args: Any, **kwargs: Any
) -> Any:
    mode = (args[0] if args else kwargs["cudagraph_runtime_mode"]).name
    mode = "breakable" if mode == "PIECEWISE" and releases.is_breakable() else mode
    with naming(_label(mode, desc)):
        return original(runner, desc, *args, **kwargs)


def _capture_encoder(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    with here.engine.owner("encoder"):
        return original(*args, **kwargs)


def _capture_budget(
    here: Rank,
    original: Hook,
    manager: Any,
    token_budget: int,
    path: str = "default",
    *args: Any,
    **kwargs: Any,
) -> Any:
    with naming(label("full", token_budget, path != "default" and path)):
        return original(manager, token_budget, path, *args, **kwargs)


def _end_breakable(original: Hook, capture: Any, kind: Any, error: Any, traceback: Any) -> Any:
    """vLLM ends the segment of a failed capture too. That fails, and would hide the first error."""
    try:
        return original(capture, kind, error, traceback)
    except Exception as second:
        if error is None:
            raise
        error.add_note(f"Ending the breakable graph then failed too: {second}")
        return None


def _workspace(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    """vLLM frees a buffer that it outgrows, so each graph keeps the one that it used."""
    buffer = original(*args, **kwargs)
    if buffer is not None:
        here.engine.keep_scratch("vLLM's", buffer)
    return buffer


HOOKS: dict[str, Hook] = {
    "capture_model": its_own(_capture_model),
    "profile": its_own(_profile),
    "v1_capture_model": its_own(_capture_as_runner),
    "v1_profile": its_own(_profile_as_runner),
    "v1_capture_one": latest(_capture_one_as_runner),
    "capture_encoder": latest(_capture_encoder),
    "capture_budget": latest(_capture_budget),
    "end_breakable": _end_breakable,
    "v1_dummy_run": latest(lambda here, *args, **kwargs: here.engine.settled(*args, **kwargs)),
    "capture_manager": latest(_capture_manager),
    "custom_capture": latest(lambda here, *args: here.engine.guarding(*args)),
    "workspace": latest(_workspace),
}
