"""Runs vLLM's captures as transactions, with an owner for each graph manager."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from graphlife_vllm.rank import Hook, Rank, device_communicators, its_own, latest, parallel_state

_OWNERS = {
    "ModelCudaGraphManager": "target",
    "SpeculatorCudaGraphManager": "draft",
    "DFlashCudaGraphManager": "draft",
}
_MOST_DRAFTS = 2


@contextlib.contextmanager
def _transaction(here: Rank, name: str, *, disposable: bool = False) -> Iterator[None]:
    state, parallel = parallel_state(), here.config.parallel_config
    stage = state.get_tp_group().cpu_group
    # Data-parallel engines sleep, and change in number, without one another.
    is_one_engine = parallel.data_parallel_size == 1 and not parallel.enable_elastic_ep
    everyone = state.get_world_group().cpu_group if is_one_engine else stage
    with here.engine.transaction(name, everyone, stage, disposable=disposable):
        for group, communicator in device_communicators():
            for field, backend in vars(communicator).items():
                if field.endswith("_comm") and not getattr(backend, "disabled", backend is None):
                    here.engine.keep("communicator", f"{group}/{type(backend).__name__}", backend)
        yield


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
        return functools.partial(_settled, here, create_forward_fn(*args, **kwargs))

    classes = [kind.__name__ for kind in type(manager).__mro__]
    with here.engine.owner(next(filter(None, map(_OWNERS.get, classes)), classes[0])):
        return original(manager, create, *args, **kw)


def _settled(here: Rank, forward: Hook, *args: Any, **kwargs: Any) -> Any:
    """A warm-up's NCCL may wait for a rank that has failed, and vLLM's next wait would not end."""
    result = forward(*args, **kwargs)
    here.engine.settle()
    return result


@contextlib.contextmanager
def _custom_capture(here: Rank, original: Hook, communicator: Any) -> Iterator[None]:
    """On its way out it trades handles in a collective, unless it is disabled."""
    was_disabled = communicator.disabled
    try:
        with original(communicator):
            try:
                yield
                if not was_disabled:
                    here.engine.meet("the registration of the custom all-reduce's buffers")
            except BaseException:
                communicator.disabled = True
                raise
    finally:
        communicator.disabled = was_disabled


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
    "v1_dummy_run": latest(_settled),
    "capture_manager": latest(_capture_manager),
    "custom_capture": latest(_custom_capture),
    "workspace": latest(_workspace),
}
