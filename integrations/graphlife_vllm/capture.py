"""Runs vLLM's captures as transactions, with an owner for each graph manager."""

import contextlib
import functools
from typing import Any

from graphlife.adapters import Hook
from graphlife_vllm.rank import Rank, its_own, latest, parallel_state

_OWNERS = {
    "ModelCudaGraphManager": "target",
    "SpeculatorCudaGraphManager": "draft",
    "DFlashCudaGraphManager": "draft",
}
_MOST_DRAFTS = 2


def _transaction(
    here: Rank, name: str, *, disposable: bool = False
) -> contextlib.AbstractContextManager[None]:
    state, parallel = parallel_state(), here.config.parallel_config
    stage = state.get_tp_group().cpu_group
    # Data-parallel engines sleep, and change in number, without one another.
    is_one_engine = parallel.data_parallel_size == 1 and not parallel.enable_elastic_ep
    everyone = state.get_world_group().cpu_group if is_one_engine else stage
    return here.engine.transaction(name, everyone, stage, disposable=disposable)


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
    owners = 1 + _MOST_DRAFTS * (here.config.speculative_config is not None)
    return estimate + owners * here.engine.channel_bytes


def _profile_as_runner(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    return _profile(here, _capture_as_runner, here, original, *args, **kwargs)


def _capture_manager(
    here: Rank, original: Hook, manager: Any, create_forward_fn: Hook, *args: Any, **kw: Any
) -> Any:
    def create(*args: Any, **kwargs: Any) -> Hook:
        return functools.partial(here.engine.settled, create_forward_fn(*args, **kwargs))

    classes = [kind.__name__ for kind in type(manager).__mro__]
    with here.engine.owner(next(filter(None, map(_OWNERS.get, classes)), classes[0])):
        return original(manager, create, *args, **kw)


def _workspace(here: Rank, original: Hook, *args: Any, **kwargs: Any) -> Any:
    """vLLM frees a buffer that it outgrows, so each graph keeps the one that it used."""
    buffer = original(*args, **kwargs)
    if buffer is not None:
        here.engine.keep_scratch("vLLM's", buffer)
    return buffer


HOOKS = {
    "capture_model": its_own(_capture_model),
    "profile": its_own(_profile),
    "v1_capture_model": its_own(_capture_as_runner),
    "v1_profile": its_own(_profile_as_runner),
    "v1_dummy_run": latest(lambda here, *args, **kwargs: here.engine.settled(*args, **kwargs)),
    "capture_manager": latest(_capture_manager),
    "custom_capture": latest(lambda here, *args: here.engine.guarding(*args)),
    "workspace": latest(_workspace),
}
