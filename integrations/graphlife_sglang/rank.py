"""The scheduler of this process, and its groups."""

import ctypes
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from graphlife import CaptureSession
from graphlife.engine import Dispatch, Engine, Hook, Natives, Settings, Survey
from graphlife_sglang import releases

logger = logging.getLogger("sglang.graphlife")


@attrs.define(eq=False)
class Rank:
    """What the hooks share.

    Attributes:
        stage: The tensor-parallel group. Pipeline stages get a request one after the other, so
            they could not wait for one another's votes.
        dtype: The model's.
        owners: By graph runner.
        stream: From the first recapture on, that of the graphs which were last replaced.
    """

    engine: Engine
    dispatch: Dispatch
    stage: Any
    dtype: torch.dtype
    has_pausable_pool: bool
    owners: weakref.WeakKeyDictionary[Any, CaptureSession] = attrs.Factory(
        weakref.WeakKeyDictionary
    )
    stream: Any = None


current: Rank | None = None


def start(settings: Settings, features: Survey, model_runner: Any, has_pausable_pool: bool) -> Rank:
    global current
    is_gpu = model_runner.device == "cuda"
    device = torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")
    engine = Engine(settings, device, Natives(_groups, _abort))
    stage = parallel_state().get_tp_group()
    current = Rank(engine, Dispatch(engine, features), stage, model_runner.dtype, has_pausable_pool)
    return current


def forget(here: Rank) -> Engine:
    global current
    current = None
    return here.engine


def once_started(hook: Hook) -> Hook:
    """Compiled code keeps SGLang's own operators, which come to a hook when they run."""

    def hooked(original: Hook, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or current is None:
            return original(*args, **kwargs)
        return hook(current, original, *args, **kwargs)

    return hooked


def parallel_state() -> Any:
    return releases.module("distributed.parallel_state")


def _groups() -> Iterator[tuple[str, Any]]:
    for name, reference in list(parallel_state()._groups.items()):
        if (group := reference()) is not None:
            yield name, group


def _abort(communicator: Any) -> None:
    """SGLang's binding has no such call, so it is made on the library that SGLang has loaded."""
    torch.cuda.set_device(communicator.device)  # else this thread would make a context on GPU 0
    nccl = communicator.nccl
    abort = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("ncclCommAbort", nccl.lib))
    nccl.NCCL_CHECK(abort(communicator.comm))
