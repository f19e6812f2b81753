"""Runs vLLM's captures as transactions, with an owner for each graph manager."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphlife import current_session
from graphlife_vllm.rank import Rank, device_communicators, parallel_state

Original = Callable[..., Any]

_OWNERS = {"ModelCudaGraphManager": "target", "SpeculatorCudaGraphManager": "draft"}
_OWNERS["DFlashCudaGraphManager"] = "draft"
_MOST_DRAFTS = 2


@contextlib.contextmanager
def _transaction(here: Rank, name: str, *, disposable: bool = False) -> Iterator[None]:
    if current_session() is not None:  # a profile calls capture_model()
        yield
        return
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


def _capture_model(here: Rank, original: Original, *args: Any, **kwargs: Any) -> Any:
    with _transaction(here, "boot"):
        return original(*args, **kwargs)


def _profile(here: Rank, original: Original, *args: Any, **kwargs: Any) -> Any:
    """A profile that captures nothing sees no channel, so the boot's are added to any."""
    with _transaction(here, "profile", disposable=True):
        estimate = original(*args, **kwargs)
    owners = 1 + _MOST_DRAFTS * (here.config.speculative_config is not None)
    return estimate + owners * here.engine.channel_bytes


def _as_runner(hook: Callable[..., Any]) -> Callable[..., Any]:
    """The V1 runner captures target and draft in turns, so they have one owner."""

    def hooked(here: Rank, original: Original, *args: Any, **kwargs: Any) -> Any:
        def owned() -> Any:
            with here.engine.owner("runner"):
                return original(*args, **kwargs)

        return hook(here, owned)

    return hooked


def _capture_manager(
    here: Rank, original: Original, manager: Any, create_forward_fn: Original, *args: Any, **kw: Any
) -> Any:
    def create(*args: Any, **kwargs: Any) -> Original:
        return functools.partial(_settled, here, create_forward_fn(*args, **kwargs))

    classes = [kind.__name__ for kind in type(manager).__mro__]
    with here.engine.owner(next(filter(None, map(_OWNERS.get, classes)), classes[0])):
        return original(manager, create, *args, **kw)


def _settled(here: Rank, forward: Original, *args: Any, **kwargs: Any) -> Any:
    """A warm-up's NCCL may wait for a rank that has failed, and vLLM's next wait would not end."""
    result = forward(*args, **kwargs)
    here.engine.settle()
    return result


@contextlib.contextmanager
def _custom_capture(here: Rank, original: Original, communicator: Any) -> Iterator[None]:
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


def _workspace(here: Rank, original: Original, *args: Any, **kwargs: Any) -> Any:
    """vLLM frees a buffer that it outgrows, so each graph's owner keeps the one that it used."""
    buffer = original(*args, **kwargs)
    if buffer is not None and current_session() and torch.cuda.is_current_stream_capturing():
        here.engine.keep("workspace", f"vLLM's at {buffer.data_ptr():#x}", buffer, buffer.nbytes)
    return buffer


HOOKS: dict[str, Callable[..., Any]] = {
    "capture_model": _capture_model,
    "capture_manager": _capture_manager,
    "profile": _profile,
    "custom_capture": _custom_capture,
    "workspace": _workspace,
    "v1_capture_model": _as_runner(_capture_model),
    "v1_profile": _as_runner(_profile),
    "v1_dummy_run": _settled,
}
